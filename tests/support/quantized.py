"""Quantized copies of a checkpoint, each with a twin that holds the same values in float32.

A format's own library writes both, where it has one that runs on a CPU: compressed-tensors, and auto-round for GPTQ and
AWQ. `fp8` is written by hand, and ModelOpt's files are those of compressed-tensors under ModelOpt's names.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from tests.support.checkpoints import smollm
from tests.support.packages import installed

AUTO_ROUND = "auto-round==0.16.1", "accelerate==1.16.0", "py-cpuinfo==9.0.0"
MODELOPT = (
    *("nvidia-modelopt==0.49.0", "accelerate==1.16.0", "omegaconf==2.4.0"),
    *("pulp==3.3.2", "nvidia-ml-py==13.620.70", "scipy==1.17.1"),
)
WEIGHTS = "model.safetensors"
# As in published checkpoints: the head, routers, gates and the vision tower.
PLAIN = r".*(head|\.(gate|shared_expert_gate|in_proj_[ab]|fc|eh_proj))|.*(visual|vision|multi_modal).*"
# Widths for tiny models that groups of 32 divide, and blocks of 64 do not. Two ranks cut some groups in half.
WIDTHS = {"hidden_size": 96, "intermediate_size": 160}
EXPERT_WIDTHS = WIDTHS | {"moe_intermediate_size": 96, "num_experts": 4}
HYBRID_WIDTHS = EXPERT_WIDTHS | {"shared_expert_intermediate_size": 32, "linear_value_head_dim": 16}


def matrices(tensors):
    """The weights of the linear layers, by their modules' names."""
    linear = {
        name: each for name, each in tensors.items() if each.dim() == 2 and re.fullmatch(r"(?!.*embed).*weight", name)
    }
    return {name.removesuffix(".weight"): each.float() for name, each in linear.items()}


def save(source, out, tensors, **config):
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    save_file({name: each.detach().contiguous() for name, each in tensors.items()}, out / WEIGHTS, {"format": "pt"})
    (out / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return out


def extremes(weight, rows, columns):
    """The least and the largest weight of each block."""
    padded = functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.view(len(padded) // rows, rows, -1, columns)
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def write_fp8(source, out, block=None, scale="weight_scale_inv", plain=PLAIN):
    """Like Qwen's and DeepSeek's, its config.json lists none of the modules that stay plain."""
    quantized, dequantized = load_file(source / WEIGHTS), load_file(source / WEIGHTS)
    for name, weight in matrices(quantized).items():
        if not re.fullmatch(plain, name):
            rows, columns = block or weight.shape
            scales = extremes(weight.abs(), rows, columns)[1] / 448
            spread = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
            codes = (weight / spread).to(torch.float8_e4m3fn)
            quantized |= {f"{name}.weight": codes, f"{name}.{scale}": scales if block else scales.squeeze()}
            dequantized[f"{name}.weight"] = codes.float() * spread
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block}
    return save(source, out / "quantized", quantized, quantization_config=declared), save(
        source, out / "float", dequantized
    )


@cache
def compressed_tensors():
    sys.path.append(str(installed("compressed-tensors==0.21.0", "loguru==0.7.3")))
    import compressed_tensors

    return compressed_tensors


def write_compressed(source, out, groups, ignore=(f"re:({PLAIN})$",)):
    """`groups` has a preset's name and changes to its `weights`, for each target."""
    library = compressed_tensors()
    schemes = {}
    for target, (preset, changes) in groups.items():
        scheme = schemes[target] = library.quantization.preset_name_to_scheme(preset, [target])
        scheme.weights = scheme.weights.model_copy(update=changes)
    tensors = load_file(source / WEIGHTS)
    model = _linear_layers(matrices(tensors))
    config = library.quantization.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
    library.quantization.apply_quantization_config(model, config)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "quantization_scheme")}
    with torch.no_grad():
        dequantized = tensors | {f"{name}.weight": _calibrate(layer) for name, layer in layers.items()}
    compressor = library.compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    for name, layer in layers.items():
        del tensors[f"{name}.weight"]
        tensors |= layer.state_dict(prefix=f"{name}.")
    compressor.update_config(save(source, out / "quantized", tensors))
    return out / "quantized", save(source, out / "float", dequantized)


def _linear_layers(weights):
    """A model of nothing else. transformers' own holds its experts in no linear layers, which the library needs."""
    model = nn.Module()
    for name, weight in weights.items():
        *parents, own = name.split(".")
        module = model
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, nn.Module())
            module = getattr(module, parent)
        module.add_module(own, nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
        getattr(module, own).weight = nn.Parameter(weight.clone())
    return model


def _calibrate(layer):
    """Give a layer the scales of its extremes, and return the weights that the library then rounds it to."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, numbers, overall = layer.weight, layer.quantization_scheme.weights, None
    for name, parameter in layer.named_parameters():
        if name.startswith("input_"):
            parameter.fill_(int(name.endswith("scale")))
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    whole = weight.shape if numbers.strategy == "tensor" else (1, numbers.group_size or weight.shape[1])
    scale, zero = calculate_qparams(*extremes(weight, *(numbers.block_structure or whole)), numbers, overall)
    layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
    layer.weight_zero_point.copy_(zero.view_as(layer.weight_zero_point))
    return fake_quantize(weight, layer.weight_scale, layer.weight_zero_point, numbers, global_scale=overall)


def _run_writer(name, packages, source, out, *arguments):
    """The program of that name writes the folder `quantized`, and the file of the weights that it stands for."""
    command = [sys.executable, "-P", Path(__file__).with_name(name), source, out, *arguments]
    out.mkdir(exist_ok=True)
    path = os.pathsep.join(filter(None, [str(installed(*packages)), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, cwd=out, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (config,) = (out / "quantized").rglob("config.json")
    rounded = load_file(out / "rounded.safetensors")
    tensors = {name: rounded[name] for name in load_file(source / WEIGHTS)}
    if "lm_head.weight_scale" in load_file(config.with_name(WEIGHTS)):
        head = {"lm_head.weight": rounded["lm_head.weight"]}
        return config.parent, save(source, out / "float", tensors | head, tie_word_embeddings=False)
    return config.parent, save(source, out / "float", tensors)


def write_modelopt(source, out, preset, in_nvfp4=()):
    return _run_writer("write_with_modelopt.py", MODELOPT, source, out, preset, json.dumps(in_nvfp4))


def write_rounded(source, out, kind, **options):
    return _run_writer("write_with_auto_round.py", AUTO_ROUND, source, out, smollm(), kind, json.dumps(options))


def writers(group=32, block=64):
    """Each takes a checkpoint's folder and an empty one, and returns the folders of the two copies."""

    def compressed(preset, **changes):
        return partial(write_compressed, groups={"Linear": (preset, changes)})

    # Each GEMM of attention, and the gate and `up`, then joins projections of two schemes.
    mixed = {"re:.*[kv]_proj$": ("FP8_DYNAMIC", {}), "re:.*[^.]\\.mlp\\.up_proj$": ("NVFP4A16", {})}
    mixed |= {"re:.*down_proj$": ("MXFP4A16", {}), "Linear": ("W4A16", {"group_size": group})}
    return {
        "fp8 blocks": partial(write_fp8, block=(block, block)),
        "fp8 tensor": partial(write_fp8, scale="weight_scale"),
        "CT FP8 tensor": compressed("FP8"),
        "CT FP8 channel": compressed("FP8_DYNAMIC"),
        "CT FP8 blocks": compressed("FP8_BLOCK", block_structure=[block, block]),
        "CT INT4": compressed("W4A16", group_size=group),
        "CT INT4 zeros": compressed("W4A16_ASYM", group_size=group),
        "CT INT4 channel": compressed("W4A16_ASYM", group_size=None, strategy="channel"),
        "CT NVFP4": compressed("NVFP4"),
        "CT MXFP4": compressed("MXFP4A16"),
        "CT mixed": partial(write_compressed, groups=mixed, ignore=["re:.*\\.gate$", "re:.*layers.1.*o_proj$"]),
        "ModelOpt FP8": partial(write_modelopt, preset="FP8_DEFAULT_CFG"),
        "ModelOpt FP8 channel": partial(write_modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        "ModelOpt NVFP4": partial(write_modelopt, preset="NVFP4_DEFAULT_CFG"),
        "ModelOpt mixed": partial(write_modelopt, preset="FP8_DEFAULT_CFG", in_nvfp4=["*mlp*_proj*", "*lm_head*"]),
        "GPTQ": partial(write_rounded, kind="auto_gptq", group_size=block, sym=True),
        "GPTQ zeros": partial(write_rounded, kind="auto_gptq", group_size=block, sym=False),
        "AWQ": partial(write_rounded, kind="auto_awq", group_size=group, sym=False),
    }


WRITERS = writers()
