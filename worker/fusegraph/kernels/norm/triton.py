"""The Triton kernels of `reference.py`. A norm has one program for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels.pdl import chained, release, take_turn, wait

ADD_BLOCK = 2048


@triton.jit
def _add(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + token * x_stride + column, mask=column < width, other=0.0).to(tl.float32)
    total += tl.load(y + token * y_stride + column, mask=column < width, other=0.0).to(tl.float32)
    tl.store(out + token * out_stride + column, total, mask=column < width)


def add(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
    (tokens, width), strides = out.shape, (each.stride(0) for each in (x, y, out))
    _add[tokens, triton.cdiv(width, ADD_BLOCK)](x, y, out, *strides, width, ADD_BLOCK, **chained(x.device))
    return out


@triton.jit
def _normalized(value: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return value * tl.rsqrt(tl.sum(value * value) / WIDTH + eps)


@triton.jit
def _rms_norm(
    x: tl.tensor,
    inner: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release(CHAINED)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    factors = tl.load(weight + columns, mask=inside, other=0.0, cache_modifier=".cg").to(tl.float32)
    wait(CHAINED)
    value = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    if inner is not None:
        value = _normalized(value, eps, WIDTH) * tl.load(inner + columns, mask=inside, other=0.0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
        if scale is not None:
            value *= tl.load(scale).to(tl.float32)
        total = value.to(out.dtype.element_ty)
        tl.store(residual + at, total, mask=inside)
        value = total.to(tl.float32)
    tl.store(out + at, _normalized(value, eps, WIDTH) * factors, mask=inside)


def _launch(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    inner: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)
    _rms_norm[(x.numel() // width,)](
        x, inner, residual, scale, weight, out, eps, width, block, **chained(x.device), num_warps=warps
    )
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch(x, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch(x, weight, eps, residual)


def sandwich_rms_norm(
    x: Tensor, inner: Tensor | None, residual: Tensor, scale: Tensor | None, weight: Tensor, eps: float
) -> Tensor:
    return _launch(x, weight, eps, residual, inner, scale)
