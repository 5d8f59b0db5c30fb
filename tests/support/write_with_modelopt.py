"""Has NVIDIA's ModelOpt export a checkpoint, and saves what its own classes make of the exported tensors.

It patches transformers, so it runs as a program of its own.
"""

import json
import sys
from copy import deepcopy
from pathlib import Path

import torch
from modelopt.torch import quantization
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def dequantized(tensors, name):
    codes, scale = tensors[name], tensors.get(f"{name}_scale")
    if scale is None:
        return codes
    if codes.dtype == torch.uint8:
        matrix = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        return matrix.dequantize(scale=scale, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16})
    matrix = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.dim() == 4:
        return matrix.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return matrix.dequantize(scale=scale.view(-1, 1))


def as_in_source(tensors, name, count):
    """Experts that the source has stacked are exported as a module each."""
    if name in tensors:
        return dequantized(tensors, name)
    experts, _, stack = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
    pieces = [[dequantized(tensors, f"{experts}.{index}.{part}.weight") for part in parts] for index in range(count)]
    return torch.stack([torch.cat(own) for own in pieces])


def main(source, out, preset, in_nvfp4):
    """The modules that match one of the globs `in_nvfp4` get those weights in place of the preset's."""
    with_tower = hasattr(AutoConfig.from_pretrained(source), "vision_config")
    model = (AutoModelForImageTextToText if with_tower else AutoModelForCausalLM).from_pretrained(
        source, dtype="float32"
    )
    recipe = deepcopy(getattr(quantization, preset))
    (nvfp4,) = (each["cfg"] for each in quantization.W4A16_NVFP4_CFG["quant_cfg"] if each.get("cfg"))
    for glob in json.loads(in_nvfp4):
        recipe["quant_cfg"] += [
            {"quantizer_name": f"{glob}weight_quantizer*", "cfg": nvfp4, "enable": True},
            {"quantizer_name": f"{glob}input_quantizer*", "enable": False},
        ]
    recipe["quant_cfg"] += [{"quantizer_name": glob, "enable": False} for glob in ("*visual*", "*vision*")]
    torch.manual_seed(0)
    quantization.quantize(model, recipe, lambda model: model(torch.randint(3, 300, (2, 48))))
    export_hf_checkpoint(model, export_dir=Path(out, "quantized"))

    exported, rounded = load_file(Path(out, "quantized", "model.safetensors")), {}
    for name, weight in load_file(Path(source, "model.safetensors")).items():
        rounded[name] = as_in_source(exported, name, len(weight)).contiguous()
        assert (rounded[name] - weight).norm() <= 0.15 * weight.norm(), name
    if "lm_head.weight_scale" in exported:  # also where the source ties it to the embedding
        rounded["lm_head.weight"] = dequantized(exported, "lm_head.weight")
    save_file(rounded, Path(out, "rounded.safetensors"))


if __name__ == "__main__":
    main(*sys.argv[1:])
