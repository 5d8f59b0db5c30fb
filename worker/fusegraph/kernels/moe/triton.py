"""The grouped GEMMs of experts whose weights have the activations' type."""

import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels import tuning
from fusegraph.kernels.activation.reference import SILU, Activation
from fusegraph.kernels.activation.triton import activated
from fusegraph.kernels.dtypes import require_type_of
from fusegraph.kernels.gemm.operands import Operands
from fusegraph.kernels.moe.pairs_triton import SortedPairs, combine, find_tile, sort_pairs
from fusegraph.kernels.moe.reference import Routes, Shared
from fusegraph.kernels.pdl import chained, wait_and_release
from fusegraph.kernels.tuning import ExpertGemm, HopperTile
from fusegraph.kernels.tuning.experts import triton_expert_tile, usual_expert_tile


@triton.jit
def _grouped_gemm(
    x: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    wait_and_release(CHAINED)
    GATED: tl.constexpr = ACTIVATION is not None
    ROWS: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS  # of an expert's matrix
    STRIPS: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    tile, strip = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS
    expert, pair, real = find_tile(order, counts, tile, EXPERTS, BLOCK_M)
    if expert >= EXPERTS:
        return

    # Rows and columns past the end repeat earlier ones, so that only the store needs a mask for them.
    column = (strip * BLOCK_N + tl.arange(0, BLOCK_N)) % ROWS
    if GATED:  # gate and up alternate, so one product makes both, and each thread holds both of an output
        column = column // 2 + column % 2 * OUTPUTS
    inner = tl.arange(0, BLOCK_K)
    rows = x + (pair // PAIRS_PER_ROW * INPUTS)[:, None] + inner[None, :]
    matrix = weights + expert.to(tl.int64) * (ROWS * INPUTS) + ((column * INPUTS)[None, :] + inner[:, None])
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        inside = (start + inner < INPUTS) | (INPUTS % BLOCK_K == 0)
        values = tl.load(rows + start, mask=inside[None, :], other=0.0)
        block = tl.load(matrix + start, mask=inside[:, None], other=0.0)
        total = tl.dot(values, block, total, input_precision="ieee")
    if biases is not None:
        total += tl.load(biases + expert * ROWS + column[None, :]).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(total, [BLOCK_M, BLOCK_N // 2, 2]))
        total = activated(gate, up, ACTIVATION)
    output = strip * total.shape[1] + tl.arange(0, total.shape[1])
    tl.store(out + pair[:, None] * OUTPUTS + output[None, :], total, mask=real[:, None] & (output < OUTPUTS)[None, :])


def mix_experts(
    x: Tensor,
    routes: Routes,
    gate_up: Tensor,
    down: Tensor,
    shared: Shared | None,
    activation: Activation = SILU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    require_type_of(x, gate_up=gate_up, down=down)
    pairs = sort_pairs(routes, len(down))
    inner = multiply(x, gate_up, gate_up_bias, pairs, activation)
    return combine(multiply(inner, down, down_bias, pairs._replace(settled=True), None), routes, shared)


def multiply(
    x: Tensor, weights: Tensor, biases: Tensor | None, by_expert: SortedPairs, activation: Activation | None
) -> Tensor:
    """`[pairs, outputs]`, from a row of `x` for each token or for each pair."""
    pairs, (experts, columns, inputs) = len(by_expert.order), weights.shape
    gated = activation is not None
    outputs, chosen = columns // 2 if gated else columns, tuning.of_device(x.device)
    gemm = ExpertGemm(experts, outputs, inputs, gated, pairs, tuning.types_of(x.dtype, weights.dtype))
    tile = chosen.expert_tile(gemm) or usual_expert_tile(gemm, chosen.card)
    out = x.new_empty(pairs, outputs)
    if isinstance(tile, HopperTile):
        from fusegraph.kernels.gemm import hopper  # needs a CUDA build of torch

        if hopper.fits(operands := Operands(x, biases, activation, out, by_expert), weights, tile):
            return hopper.multiply(operands, weights, tile)
        tile = triton_expert_tile(gemm, chosen.card)
    _grouped_gemm[(by_expert.most_tiles(tile.pairs) * triton.cdiv(columns, tile.columns),)](
        x,
        weights,
        biases,
        out,
        by_expert.order,
        by_expert.counts,
        EXPERTS=experts,
        INPUTS=inputs,
        OUTPUTS=outputs,
        PAIRS_PER_ROW=pairs // len(x),
        ACTIVATION=activation,
        BLOCK_M=tile.pairs,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.inputs,
        **chained(x.device),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
