"""The Triton kernels of LoRA. The tokens are cut into tiles by adapter, as pairs are by expert.

So a program has one adapter, and unused slots cost nothing. It asks for its first weights before it waits for the last
kernel. Several programs split the inputs of `down`, and `up` adds their sums in a fixed order.
"""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels.activation.reference import SILU
from fusegraph.kernels.activation.triton import activated
from fusegraph.kernels.dtypes import require_type_of
from fusegraph.kernels.lora.reference import LoraStacks, SortedTokens
from fusegraph.kernels.moe.pairs_triton import SortedPairs, find_tile, sort_by
from fusegraph.kernels.pdl import chained, release, wait

FEW_TOKENS, MANY_TOKENS = 128, 2048
WEIGHT_BYTES = 16 << 10  # the most that a program reads at a time
SPLIT_INPUTS, FEW_OUTPUTS = 512, 256  # of a program for few tokens


@triton.jit
def _inputs(
    rows: tl.tensor, real: tl.tensor, first: tl.tensor, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    at = (first + tl.arange(0, BLOCK_K))[None, :]
    return tl.load(rows[:, None] + at, mask=real[:, None] & (at < INPUTS), other=0.0)


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    x: tl.tensor,
    down: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    low: tl.tensor,  # [splits, projections, tokens, BLOCK_R]
    tokens: tl.tensor,
    X_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLOTS: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for a tile of tokens, one projection and one `SHARE` of the inputs."""
    release(CHAINED)
    slot, token, real = find_tile(order, counts, tl.program_id(0), 1 + SLOTS, BLOCK_M)
    if (slot == 0) | (slot > SLOTS):
        wait(CHAINED)
        return
    projection, split, rank = tl.program_id(1), tl.program_id(2), tl.arange(0, BLOCK_R)
    rows, begin = down + (((slot - 1).to(tl.int64) * PROJECTIONS + projection) * RANK + rank) * INPUTS, split * SHARE
    weights = _inputs(rows, rank < RANK, begin, INPUTS, BLOCK_K)
    wait(CHAINED)

    x += token * X_STRIDE
    total = tl.dot(_inputs(x, real, begin, INPUTS, BLOCK_K), weights.T, input_precision="ieee")
    for first in range(BLOCK_K, SHARE, BLOCK_K):
        weights = _inputs(rows, rank < RANK, begin + first, INPUTS, BLOCK_K)
        total = tl.dot(_inputs(x, real, begin + first, INPUTS, BLOCK_K), weights.T, total, input_precision="ieee")
    place = (split * PROJECTIONS + projection) * tokens + token
    tl.store(low + place[:, None] * BLOCK_R + rank[None, :], total, mask=real[:, None])


@triton.jit
def _find_strip(
    strip: tl.tensor, BOUNDS: tl.constexpr, PROJECTIONS: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each projection's outputs are cut into strips. Return a strip's projection, its outputs, and which are real."""
    projection, first, end = 0, 0, 0
    for index in tl.static_range(PROJECTIONS):
        projection = tl.where(strip >= 0, index, projection)
        first = tl.where(strip >= 0, BOUNDS[index] + strip * BLOCK_N, first)
        end = tl.where(strip >= 0, BOUNDS[index + 1], end)
        strip -= (BOUNDS[index + 1] - BOUNDS[index] + BLOCK_N - 1) // BLOCK_N
    column = (first + tl.arange(0, BLOCK_N))[None, :]
    return projection, column, column < end


@triton.jit
def _term(low: tl.tensor, real: tl.tensor, apart: tl.tensor, weights: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    summed = tl.zeros(low.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        summed += tl.load(low + split * apart, mask=real, other=0.0)
    return tl.dot(summed.to(weights.dtype), weights, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    low: tl.tensor,
    up: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    projected: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    BOUNDS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SLOTS: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for a tile of tokens and a strip of outputs. With an activation, it also takes that strip's `up`."""
    release(CHAINED)
    GATED: tl.constexpr = ACTIVATION is not None
    OUTPUTS: tl.constexpr = BOUNDS[PROJECTIONS]
    slot, token, real = find_tile(order, counts, tl.program_id(0), 1 + SLOTS, BLOCK_M)
    if (slot < (0 if GATED else 1)) | (slot > SLOTS):
        wait(CHAINED)
        return
    projection, column, inside = _find_strip(tl.program_id(1), BOUNDS, PROJECTIONS, BLOCK_N)
    rank = tl.arange(0, BLOCK_R)
    own = up + ((slot - 1).to(tl.int64) * OUTPUTS + column) * RANK + rank[:, None]
    stored = inside & (rank < tl.where(slot > 0, RANK, 0))[:, None]
    weights = tl.load(own, mask=stored, other=0.0)
    of_up = tl.load(own + OUTPUTS // 2 * RANK, mask=stored, other=0.0) if GATED else weights
    wait(CHAINED)

    low += (projection * tokens + token)[:, None] * BLOCK_R + rank[None, :]
    adapted, apart = (real & (tl.full([1], slot, tl.int32) > 0))[:, None], PROJECTIONS * tokens * BLOCK_R
    cells, inside = projected + token[:, None] * OUTPUTS + column, real[:, None] & inside
    total = tl.load(cells, mask=inside, other=0.0) + _term(low, adapted, apart, weights, SPLITS)
    if GATED:
        plain = tl.load(cells + OUTPUTS // 2, mask=inside, other=0.0)
        total = activated(total, plain + _term(low + tokens * BLOCK_R, adapted, apart, of_up, SPLITS), ACTIVATION)
    tl.store(out + token[:, None] * (OUTPUTS // 2 if GATED else OUTPUTS) + column, total, mask=inside)


def sort_tokens(own_slots: Tensor, slots: int) -> SortedTokens:
    return SortedTokens(*sort_by(own_slots, 1 + slots))


def add_adapters(projected: Tensor, x: Tensor, stacks: LoraStacks, tokens: SortedTokens, gated: bool) -> Tensor:
    require_type_of(x, down=stacks.down, up=stacks.up)
    slots, projections, rank, inputs = stacks.down.shape
    few, block_r = len(x) <= FEW_TOKENS, max(triton.next_power_of_2(rank), 16)
    block_m, longest = 16 if few else 64, max(WEIGHT_BYTES // (block_r * x.element_size()), 16)
    block_k, block_n = min(SPLIT_INPUTS if few else 128, longest), min(FEW_OUTPUTS if few else 128, longest)
    most_splits = max(1024 // block_r, 8) if few else 8 if len(x) <= MANY_TOKENS else 2
    splits, tiles = (
        min(triton.cdiv(inputs, SPLIT_INPUTS), most_splits),
        SortedPairs(1 + slots, *tokens).most_tiles(block_m),
    )
    shape = {"SLOTS": slots, "PROJECTIONS": projections, "RANK": rank, "BLOCK_M": block_m, "BLOCK_R": block_r}
    shape |= chained(x.device)

    low = x.new_empty(splits, projections, len(x), block_r, dtype=torch.float32)
    share = triton.cdiv(inputs, splits * block_k) * block_k
    _shrink[tiles, projections, splits](
        x, stacks.down, *tokens, low, len(x), x.stride(0), inputs, share, block_k, **shape
    )

    out = projected.new_empty(len(x), stacks.bounds[1]) if gated else projected
    strips = [triton.cdiv(end - first, block_n) for first, end in pairwise(stacks.bounds)]
    _expand[tiles, strips[0] if gated else sum(strips)](
        low,
        stacks.up,
        *tokens,
        projected,
        out,
        len(x),
        stacks.bounds,
        SILU if gated else None,
        splits,
        block_n,
        **shape,
    )
    return out
