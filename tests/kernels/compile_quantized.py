"""Like compile_all.py, for the quantized GEMMs: each kind of weight and each usual tile, at least once."""

import torch

from fusegraph.kernels.activation.reference import SILU, clamped_silu
from fusegraph.kernels.moe.reference import Routes
from fusegraph.kernels.ops import triton_ops
from fusegraph.kernels.quant.reference import new_arrivals
from tests.kernels import compile_all
from tests.kernels.quantized import random_weight

DENSE = [
    ("INT4 zeros", 1, SILU),
    ("NVFP4", 1, None),
    ("INT4", 32, None),
    ("FP8 blocks", 32, SILU),
    ("FP8 rows", 64, None),
    ("FP8 rows", 128, SILU),
    ("FP8 cut blocks", 128, None),
    ("INT4 zeros 128", 1024, SILU),
]
GROUPED = [("MXFP4", 1), ("FP8 blocks", 256)]


def launch_all(dtype):
    ops = triton_ops()
    for kind, tokens, activation in DENSE:
        x, weight = torch.zeros(tokens, 2048, dtype=dtype), random_weight(kind, (256, 2048), dtype)
        ops.quantized_linear(x, weight, x[0, :256] if activation else None, activation, None, new_arrivals(weight))
    for kind, tokens in GROUPED:
        x, routes = torch.zeros(tokens, 256, dtype=dtype), Routes(compile_all.ints(tokens, 2), torch.zeros(tokens, 2))
        gate_up, down = (random_weight(kind, (4, rows, 256), dtype) for rows in (512, 256))
        ops.mix_quantized_experts(x, routes, gate_up, down, None, clamped_silu(1.7, 7), x.new_zeros(4, 512), None)


if __name__ == "__main__":
    compile_all.main(launch_all)
