"""Finding and opening a checkpoint's weight files."""

import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fusegraph.errors import ModelUnavailable
from fusegraph.models.loader.file_names import INDEX, MASK_EMBEDDING, PICKLED, WEIGHTS, shard_names
from fusegraph.models.loader.json_files import read_json

FLOATS = ("F64", "F32", "F16", "BF16", "torch.float64", "torch.float32", "torch.float16", "torch.bfloat16")


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor as a checkpoint's file holds it."""

    dtype: str
    shape: list[int]
    read: Callable[[], Tensor]  # while the file is open
    read_part: Callable[[tuple[slice, ...]], Tensor]


def weight_files(folder: Path) -> list[Path]:
    files = _main_files(folder)
    return [*files, *folder.glob(MASK_EMBEDDING)] if files else []


def _main_files(folder: Path) -> list[Path]:
    # The order is transformers' own. A folder may also hold the same weights in another layout.
    if (single := folder / WEIGHTS).exists():
        return [single]
    if (folder / INDEX).exists():
        return [folder / name for name in shard_names(folder)]
    shards = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    return shards or list(folder.glob(PICKLED))


def tensor_names(folder: Path) -> frozenset[str]:
    """Before the shards are downloaded, the index speaks for them."""
    names: set[str] = set()
    paths = weight_files(folder)
    if (folder / INDEX).exists() and not all(path.exists() for path in paths):
        return frozenset(read_json(folder / INDEX)["weight_map"])
    for path in paths:
        with open_tensors(path) as tensors:
            names.update(tensors)
    return frozenset(names)


@contextmanager
def open_tensors(path: Path) -> Iterator[dict[str, Stored]]:
    """The file's tensors, in the order in which it holds them."""
    try:
        with path.open("rb") as raw:
            if raw.read(23) == b"version https://git-lfs":
                raise ModelUnavailable(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        if path.name in (PICKLED, MASK_EMBEDDING):
            yield _unpickle(path)
            return
        with safe_open(path, framework="pt") as file:

            def stored(name: str) -> Stored:
                header = file.get_slice(name)
                return Stored(header.get_dtype(), header.get_shape(), lambda: file.get_tensor(name), header.__getitem__)

            yield {name: stored(name) for name in file.offset_keys()}
    except FileNotFoundError:
        raise ModelUnavailable(f"{path} is missing from the checkpoint. Download or copy it again.") from None
    except SafetensorError as error:
        raise ModelUnavailable(f"{path} is truncated or damaged ({error}). Download or copy it again.") from None
    except OSError as error:
        raise ModelUnavailable(f"{path} cannot be read: {error.strerror or error}.") from None


def _unpickle(path: Path) -> dict[str, Stored]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        content = None
    if path.name == MASK_EMBEDDING:  # the vector alone, or beside the token's id
        vector = content.get("embedding") if isinstance(content, dict) else content
        content = {path.stem: vector.flatten()} if isinstance(vector, Tensor) else None
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise ModelUnavailable(f"{path} is truncated or damaged, or holds more than tensors. Its code is never run.")
    return {
        name: Stored(str(tensor.dtype), list(tensor.shape), tensor.detach, tensor.detach().__getitem__)
        for name, tensor in content.items()
    }
