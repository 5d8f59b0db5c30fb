"""Rounding activations to FP8, for the tensor cores that multiply FP8 by FP8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels.fp8 import FP8, as_bytes
from fusegraph.kernels.fp8_triton import LARGEST, encode
from fusegraph.kernels.pdl import chained, take_turn
from fusegraph.kernels.quant.weight import padded

TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
BLOCK = 2048  # activations that a program rounds


@triton.jit
def _round_inputs(
    x: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    token, groups = tl.program_id(0).to(tl.int64), tl.cdiv(inputs, GROUP)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(x + token * inputs + column, mask=column < inputs, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), axis=1) / LARGEST, TINY)
    codes = encode(values * (1 / scale)[:, None])
    packed = codes.reshape(GROUPS, GROUP // 16, 2, 8).permute(0, 1, 3, 2).reshape(GROUPS, GROUP)
    tl.store(rounded + token * width + column, packed, mask=column < width)
    tl.store(scales + token * groups + group, scale, mask=group < groups)


def round_inputs(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """`round_to_fp8` for each `group` of a contiguous `[tokens, inputs]`, a power of two.

    The values are padded and ordered as `pack` does it to the weights, so that each meets its own.
    """
    (tokens, inputs), width = x.shape, padded(x.shape[1])
    groups, together = triton.cdiv(inputs, group), BLOCK // group
    rounded, scales = x.new_empty(tokens, width, dtype=FP8), x.new_empty(tokens, groups, dtype=torch.float32)
    _round_inputs[tokens, triton.cdiv(groups, together)](
        x,
        as_bytes(rounded),
        scales,
        inputs,
        width,
        GROUP=group,
        GROUPS=together,
        **chained(x.device),
    )
    return rounded, scales
