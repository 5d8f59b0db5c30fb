"""A run of the tuner: compile every candidate, then time and check each, and write the card's tuned file.

A tile whose result is wrong ends the run. Under TRITON_INTERPRET=1 it all runs on the CPU, where times mean nothing.
"""

import json
import multiprocessing
import operator
import tempfile
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton

from fusegraph.cli.bench.local import fetch
from fusegraph.cli.bench.shapes import settings_for
from fusegraph.cli.tune import attention, delta, experts, gemm, quantized
from fusegraph.cli.tune.timing import ON_GPU, card
from fusegraph.errors import InvalidSettings
from fusegraph.kernels.tuning import MANY_ROWS, Tuning, files
from fusegraph.kernels.tuning.defaults import defaults_for
from fusegraph.models.config import ModelConfig
from fusegraph.models.parts.attention import with_kv_dtype
from fusegraph.models.registry import read_config
from fusegraph.runner.device import choose_device, cores

ROWS = sorted([1, 384, 640, 768, *(2**power for power in range(4, MANY_ROWS.bit_length()))])  # mixed steps lie between
COMPILER_BYTES = 4 << 30  # of the GPU's memory, for each process that compiles


class TunedFile:
    """The file that is being written. It is saved after each kind of kernel, and keeps what was not measured again."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / files.file_name(card().name)
        self._content: dict[str, Any] = files.read(self._path) if self._path.exists() else {"gpu": card().name}
        self.save()  # a folder that cannot be written fails now, and not after the measurements

    def tuning(self) -> Tuning:
        return files.refined_by(defaults_for(card()), self._path)

    def merged(self, section: str, key: str, found: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The section's entries, with `found` in place of those that have the same key."""
        return list({json.dumps(each[key]): each for each in (*self._content.get(section, ()), *found)}.values())

    def save(self, **sections: object) -> None:
        self._content.update(sections, torch=torch.__version__, triton=triton.__version__)
        partial = self._path.with_suffix(".partial")  # an engine may start meanwhile
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(_as_text(self._content), "utf-8")
            partial.replace(self._path)
        except OSError as error:
            raise InvalidSettings(f"Cannot write {self._path}: {error}. Name another place with --folder.") from error
        if sections:
            print(f"Wrote {self._path}", flush=True)


def _as_text(content: dict[str, Any]) -> str:
    """JSON with a line for each entry."""

    def text(value: Any) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[" + ",".join(f"\n  {json.dumps(entry)}" for entry in value) + "\n ]"

    return "{" + ",".join(f"\n {json.dumps(name)}: {text(value)}" for name, value in content.items()) + "\n}\n"


def tune(
    models: Sequence[str], kinds: Collection[str], rows: str | None, folder: Path | None, overrides: Sequence[str]
) -> None:
    row_counts = _parse_rows(rows)
    if ON_GPU and choose_device(None).type != "cuda":
        raise InvalidSettings("fusegraph tune measures a GPU, and none was found.")
    configs = [_config_of(model, overrides) for model in models]
    file = TunedFile(folder or files.own_folder())
    gemms = gemm.loads(configs, row_counts) if "gemm" in kinds else []
    attending = attention.loads(configs) if "attention" in kinds else []
    grouped = experts.loads(configs) if "experts" in kinds else []
    recurrent = delta.loads(configs) if "delta" in kinds else []
    of_formats = quantized.loads(configs, row_counts) if "quantized" in kinds else []
    if not (gemms or attending or grouped or recurrent or of_formats):
        raise InvalidSettings(f"These models have no kernels of the kind {' or '.join(kinds)}.")
    _compile(
        [
            *delta.compilations(recurrent),
            *attention.compilations(attending),
            *gemm.compilations(gemms),
            *experts.compilations(grouped),
            *quantized.compilations(of_formats),
        ]
    )

    for load in recurrent:
        section = "deltaPrefill" if load.prefill else "deltaRound"
        file.save(**{section: file.merged(section, "load", [delta.tune(load)])})
    if of_formats:
        file.save(quantized=file.merged("quantized", "load", [quantized.tune(load) for load in of_formats]))
    if grouped:
        file.save(experts=file.merged("experts", "load", [experts.tune(load) for load in grouped]))
    if gemms:
        found = file.merged("products", "product", list(gemm.tune(gemms)))
        file.save(products=found, dependentLaunch=card().can_chain and gemm.chaining_pays(found))
    if attending:
        found = [entry for load in attending if (entry := attention.tune(load, file.tuning()))]
        file.save(attention=file.merged("attention", "load", found))


def _parse_rows(typed: str | None) -> list[int]:
    if typed is None:
        return ROWS
    allowed = {str(count): count for count in ROWS}
    words = typed.replace(",", " ").split()
    if not words or not set(words) <= allowed.keys():
        raise InvalidSettings(f"--rows is {typed!r}, but takes some of {','.join(allowed)}.")
    return sorted({allowed[word] for word in words})


def _config_of(model: str, overrides: Sequence[str]) -> ModelConfig:
    with tempfile.TemporaryDirectory() as scratch:
        settings = settings_for(model, [*overrides, "model.weights=Random"], Path(scratch))
        config = read_config(fetch(settings).target, settings.model.quantization)
    return with_kv_dtype(config, settings.memory.kv_dtype)


def _compile(compilations: list[Callable[[], None]]) -> None:
    """Fills Triton's cache on disk, with a process for each core."""
    if ON_GPU:
        workers = max(min(cores(), torch.cuda.mem_get_info()[0] // COMPILER_BYTES), 1)
        print(f"Compiling {len(compilations)} candidates in {workers} processes", flush=True)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(operator.call, compilations))
