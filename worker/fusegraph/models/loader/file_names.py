"""The names of a checkpoint's files. Unlike reading them, these need no torch."""

from pathlib import Path

from fusegraph.errors import ModelUnavailable
from fusegraph.models.loader.json_files import read_json

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"  # where NVIDIA's exports declare their quantization
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLED = "pytorch_model.bin"  # all that many EAGLE heads ship
MASK_EMBEDDING = "mask_embedding.pt"  # one more tensor of some DFlash heads, beside their weights
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def shard_names(folder: Path) -> list[str]:
    """The files that the folder's index names."""
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ModelUnavailable(f"{folder / INDEX} has no weight_map from tensor names to file names.")
    return sorted(set(files.values()))
