"""The dense GEMM with a quantized weight.

With few tokens there are too few tiles to keep a GPU reading, so several programs split the inputs of each. The last of
them to arrive adds up their sums, always in the same order, and runs the epilogue. So it takes one launch, and gives
the same bits each time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels import tuning
from fusegraph.kernels.activation.reference import Activation
from fusegraph.kernels.gemm.operands import Operands
from fusegraph.kernels.pdl import prefetch, release, wait
from fusegraph.kernels.quant.common_triton import (
    launch_arguments,
    row_codes,
    store_strip,
    strip_count,
    strip_rows,
    tile_sums,
)
from fusegraph.kernels.quant.rounding_triton import round_inputs
from fusegraph.kernels.quant.tables import QuantizedTile
from fusegraph.kernels.quant.tiles import tile_for, triton_dense_tile
from fusegraph.kernels.quant.weight import QuantizedWeight

LINE_BYTES = tl.constexpr(128)
PREFETCHED_LINES = tl.constexpr(4)  # of each row
STRIPS_TOGETHER = tl.constexpr(8)  # that take the same tokens one after the other, so that L2 keeps both operands


@triton.jit
def _prefetch(codes: tl.tensor, real: tl.tensor, first: tl.tensor, width: tl.tensor, safe: tl.tensor) -> None:
    """Have L2 fetch the rows' codes from the element `first` on. `safe` is any address among the weights."""
    LINE: tl.constexpr = 8 * LINE_BYTES // codes.dtype.element_ty.primitive_bitwidth
    element = (first + tl.arange(0, PREFETCHED_LINES) * LINE)[None, :]
    prefetch(tl.where(real[:, None] & (element < width), codes[:, None] + element, safe))


@triton.jit(do_not_specialize=["tokens"])
def _quantized_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,  # [tiles, SPLITS, BLOCK_M, BLOCK_N]
    arrivals: tl.tensor,  # [tiles]
    tokens: tl.tensor,
    outputs: tl.tensor,
    out_stride: tl.tensor,
    weight: tl.tuple,
    VARIANT: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release(CHAINED)
    tile, split = tl.program_id(0), tl.program_id(1)
    strips, batches = strip_count(outputs, VARIANT, BLOCK_N), tl.cdiv(tokens, BLOCK_M)
    strip, batch = tl.swizzle2d(tile // batches, tile % batches, strips, batches, STRIPS_TOGETHER)
    row, real_row = strip_rows(strip, outputs, VARIANT, BLOCK_N)
    steps = tl.cdiv(weight.inputs, BLOCK_K)
    first_step, end_step = steps * split // SPLITS, steps * (split + 1) // SPLITS
    if CHAINED:
        codes, width = row_codes(weight, 0, row, VARIANT)
        _prefetch(codes, real_row, first_step * (BLOCK_K // VARIANT.codes_per_element), width, weight.codes)
    wait(CHAINED)

    token = (batch * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    real_token = token < tokens
    total = tile_sums(x, x_scales, token, real_token, weight, 0, row, real_row, first_step, end_step, VARIANT, BLOCK_K)
    if SPLITS > 1:
        SIZE: tl.constexpr = BLOCK_M * BLOCK_N
        partials += tile * SPLITS * SIZE + tl.arange(0, BLOCK_M)[None, :] * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        tl.store(partials + split * SIZE, total, mask=real_token[None, :])
        tl.debug_barrier()  # one thread announces the stores of all
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.store(arrivals + tile, 0)
        total = tl.zeros_like(total)
        for other in tl.static_range(SPLITS):
            total += tl.load(partials + other * SIZE, mask=real_token[None, :], other=0.0, cache_modifier=".cg")
    store_strip(out + token * out_stride, real_token, total, weight, 0, strip, outputs, VARIANT)


def multiply(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    activation: Activation | None,
    out: Tensor | None,
    arrivals: Tensor,
    tile: QuantizedTile,
) -> Tensor:
    """Run `quantized_linear` with that tile."""
    rows_per_output = 1 if activation is None else 2
    out = x.new_empty(len(x), weight.rows // rows_per_output) if out is None else out
    tokens, outputs = out.shape
    x, x_scales = round_inputs(x.contiguous(), tile.inputs) if tile.fp8 else (x.contiguous(), None)
    tiles = triton.cdiv(rows_per_output * outputs, tile.rows) * triton.cdiv(tokens, tile.tokens)
    splits = min(tile.splits, triton.cdiv(weight.inputs, tile.inputs)) if tiles <= len(arrivals) else 1
    partials = out.new_empty(tiles, splits, tile.tokens, tile.rows, dtype=torch.float32) if splits > 1 else None
    _quantized_gemm[tiles, splits](
        x,
        x_scales,
        out,
        partials,
        arrivals,
        tokens,
        outputs,
        out.stride(0),
        SPLITS=splits,
        **launch_arguments(weight, bias, activation, tile),
    )
    return out


def quantized_linear(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    activation: Activation | None,
    out: Tensor | None,
    arrivals: Tensor,
) -> Tensor:
    x = x.contiguous()
    tile = tile_for(len(x), x, weight, gated=activation is not None)
    if not isinstance(tile, QuantizedTile):
        from fusegraph.kernels.quant import hopper  # needs a CUDA build of torch

        if hopper.fits(operands := Operands.of(x, weight.codes, bias, activation, out), weight, tile):
            return hopper.multiply(operands, weight, tile)
        out, tile = operands.out, triton_dense_tile(len(x), weight, x.dtype, tuning.of_device(x.device).card)
    return multiply(x, weight, bias, activation, out, arrivals, tile)
