"""The Triton GEMMs, for so few rows that reading the weights is all the cost.

A program owns some outputs and sums over all inputs in float32, so the order of a sum is fixed. It asks for its first
weights before it waits for `x`. The sizes are arguments, so that one compilation serves every matrix.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels import tuning
from fusegraph.kernels.activation.reference import SILU
from fusegraph.kernels.activation.triton import silu_mul
from fusegraph.kernels.dtypes import require_type_of
from fusegraph.kernels.gemm import reference
from fusegraph.kernels.gemm.operands import Operands
from fusegraph.kernels.gemm.reference import outputs_of
from fusegraph.kernels.pdl import chained, release, wait
from fusegraph.kernels.tuning import Gemm, HopperTile, Tile

SMALLEST_DOT = 16


@triton.jit
def _weights(rows: tl.tensor, real: tl.tensor, first: tl.tensor, inputs: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    columns = (first + tl.arange(0, BLOCK_K))[None, :]
    return tl.load(
        rows[:, None] + columns, mask=real[:, None] & (columns < inputs), other=0.0, eviction_policy="evict_first"
    )


@triton.jit
def _finish(
    total: tl.tensor, up: tl.tensor, bias: tl.tensor, output: tl.tensor, outputs: tl.tensor, GATED: tl.constexpr
) -> tl.tensor:
    if bias is not None:
        total += tl.load(bias + output, mask=output < outputs, other=0.0).to(tl.float32)
        if GATED:
            up += tl.load(bias + outputs + output, mask=output < outputs, other=0.0).to(tl.float32)
    if GATED:
        total *= tl.sigmoid(total) * up
    return total


@triton.jit
def _one_row(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GATED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release(CHAINED)
    output = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    real = output < outputs
    own, own_up = weight + output.to(tl.int64) * inputs, weight + (outputs + output).to(tl.int64) * inputs
    tile = _weights(own, real, 0, inputs, BLOCK_K)
    tile_up = _weights(own_up, real, 0, inputs, BLOCK_K) if GATED else tile
    wait(CHAINED)

    total = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    up = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for first in range(0, inputs, BLOCK_K):
        columns = (first + tl.arange(0, BLOCK_K))[None, :]
        value = tl.load(x + columns, mask=columns < inputs, other=0.0).to(tl.float32)
        following = _weights(own, real, first + BLOCK_K, inputs, BLOCK_K)
        if GATED:
            following_up = _weights(own_up, real, first + BLOCK_K, inputs, BLOCK_K)
            up += tile_up.to(tl.float32) * value
            tile_up = following_up
        total += tile.to(tl.float32) * value
        tile = following
    tl.store(out + output, _finish(tl.sum(total, 1), tl.sum(up, 1), bias, output, outputs, GATED), mask=real)


@triton.jit
def _columns(x: tl.tensor, real: tl.tensor, first: tl.tensor, inputs: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    columns = (first + tl.arange(0, BLOCK_K))[:, None]
    return tl.load(x[None, :] + columns, mask=real[None, :] & (columns < inputs), other=0.0)


@triton.jit(do_not_specialize=["rows"])
def _few_rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    rows: tl.tensor,
    out_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GATED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The weights are the left operand, whose 64 rows are what Hopper's tensor cores want."""
    release(CHAINED)
    output = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    real = output < outputs
    own, own_up = weight + output.to(tl.int64) * inputs, weight + (outputs + output).to(tl.int64) * inputs
    tile = _weights(own, real, 0, inputs, BLOCK_K)
    tile_up = _weights(own_up, real, 0, inputs, BLOCK_K) if GATED else tile
    wait(CHAINED)

    row = tl.arange(0, BLOCK_M)
    value = _columns(x + row * inputs, row < rows, 0, inputs, BLOCK_K)
    total = tl.dot(tile, value, input_precision="ieee")
    up = tl.dot(tile_up, value, input_precision="ieee") if GATED else total
    for first in range(BLOCK_K, inputs, BLOCK_K):
        value = _columns(x + row * inputs, row < rows, first, inputs, BLOCK_K)
        total = tl.dot(_weights(own, real, first, inputs, BLOCK_K), value, total, input_precision="ieee")
        if GATED:
            up = tl.dot(_weights(own_up, real, first, inputs, BLOCK_K), value, up, input_precision="ieee")
    result = _finish(total, up, bias, output[:, None], outputs, GATED)
    tl.store(out + row[None, :] * out_stride + output[:, None], result, mask=real[:, None] & (row < rows)[None, :])


def multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gated: bool,
    tile: Tile | HopperTile | None,
    out: Tensor | None = None,
) -> Tensor:
    """Run the GEMM of `[rows, inputs]` with that tile, or else with cuBLAS. A gated one takes no `out`."""
    require_type_of(x, weight=weight)
    if isinstance(tile, HopperTile):
        from fusegraph.kernels.gemm import hopper  # needs a CUDA build of torch

        if hopper.fits(operands := Operands.of(x, weight, bias, SILU if gated else None, out), weight, tile):
            return hopper.multiply(operands, weight, tile)
        del operands  # its result's memory
    if not isinstance(tile, Tile):
        projected = reference.linear(x, weight, bias, out)
        return silu_mul(projected) if gated else projected
    (rows, inputs), outputs = x.shape, outputs_of(weight, gated)
    out = x.new_empty(rows, outputs) if out is None else out
    grid, arguments = (triton.cdiv(outputs, tile.outputs),), (x.contiguous(), weight, bias, out, outputs, inputs)
    options = {"BLOCK_N": tile.outputs, "BLOCK_K": tile.inputs, "GATED": gated, **chained(x.device)}
    options |= {"num_warps": tile.warps, "num_stages": tile.stages}
    if tile.outputs < SMALLEST_DOT:
        assert rows == 1
        _one_row[grid](*arguments, **options)
    else:
        _few_rows[grid](
            *arguments, rows, out.stride(0), BLOCK_M=max(triton.next_power_of_2(rows), SMALLEST_DOT), **options
        )
    return out


def tile_for(x: Tensor, weight: Tensor, gated: bool = False, rotated: bool = False) -> Tile | HopperTile | None:
    """The tile that was measured on this GPU for such a GEMM. None leaves it to cuBLAS."""
    if x.dim() != 2 or x.numel() == 0 or not weight.is_contiguous():
        return None
    types = tuning.types_of(x.dtype, weight.dtype)
    gemm = Gemm(len(x), outputs_of(weight, gated), weight.shape[1], gated, rotated, types)
    return tuning.of_device(x.device).tile(gemm)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    return multiply(x, weight, bias, False, tile_for(x, weight), out)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return multiply(x, weight, bias, True, tile_for(x, weight, gated=True))
