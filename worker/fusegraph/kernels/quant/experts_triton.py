"""The grouped GEMMs of experts with quantized weights."""

import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels import tuning
from fusegraph.kernels.activation.reference import Activation
from fusegraph.kernels.gemm.operands import Operands
from fusegraph.kernels.moe.pairs_triton import SortedPairs, combine, find_tile, sort_pairs
from fusegraph.kernels.moe.reference import Routes, Shared
from fusegraph.kernels.pdl import wait_and_release
from fusegraph.kernels.quant.common_triton import launch_arguments, store_strip, strip_count, strip_rows, tile_sums
from fusegraph.kernels.quant.rounding_triton import round_inputs
from fusegraph.kernels.quant.tables import QuantizedTile
from fusegraph.kernels.quant.tiles import tile_for, triton_experts_tile
from fusegraph.kernels.quant.weight import QuantizedWeight
from fusegraph.kernels.tuning.tables import AnyQuantizedTile


@triton.jit
def _grouped_quantized_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    outputs: tl.tensor,
    weight: tl.tuple,
    VARIANT: tl.constexpr,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    wait_and_release(CHAINED)
    strips = strip_count(outputs, VARIANT, BLOCK_N)
    tile, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    expert, pair, real = find_tile(order, counts, tile, EXPERTS, BLOCK_M)
    if expert >= EXPERTS:
        return
    row, real_row = strip_rows(strip, outputs, VARIANT, BLOCK_N)
    steps = tl.cdiv(weight.inputs, BLOCK_K)
    total = tile_sums(
        x, x_scales, pair // PAIRS_PER_ROW, real, weight, expert, row, real_row, 0, steps, VARIANT, BLOCK_K
    )
    store_strip(out + pair * outputs, real, total, weight, expert, strip, outputs, VARIANT)


def multiply(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    by_expert: SortedPairs,
    activation: Activation | None,
    tile: AnyQuantizedTile | None = None,
) -> Tensor:
    """`[pairs, outputs]`, from a row of `x` for each token or for each pair. Unset, the tile is this card's."""
    pairs, outputs = len(by_expert.order), weight.rows if activation is None else weight.rows // 2
    tile = tile or tile_for(pairs, x, weight, gated=activation is not None)
    out = x.new_empty(pairs, outputs)
    if not isinstance(tile, QuantizedTile):
        from fusegraph.kernels.quant import hopper  # needs a CUDA build of torch

        if hopper.fits(operands := Operands(x, bias, activation, out, by_expert), weight, tile):
            return hopper.multiply(operands, weight, tile)
        tile = triton_experts_tile(pairs, weight, x.dtype, tuning.of_device(x.device).card)
    x, x_scales = round_inputs(x, tile.inputs) if tile.fp8 else (x, None)
    _grouped_quantized_gemm[(by_expert.most_tiles(tile.tokens) * triton.cdiv(weight.rows, tile.rows),)](
        x,
        x_scales,
        out,
        by_expert.order,
        by_expert.counts,
        outputs,
        EXPERTS=by_expert.experts,
        PAIRS_PER_ROW=pairs // len(x),
        **launch_arguments(weight, bias, activation, tile),
    )
    return out


def mix_quantized_experts(
    x: Tensor,
    routes: Routes,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    shared: Shared | None,
    activation: Activation,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    by_expert = sort_pairs(routes, len(down.codes))
    inner = multiply(x, gate_up, gate_up_bias, by_expert, activation)
    return combine(multiply(inner, down, down_bias, by_expert._replace(settled=True), None), routes, shared)
