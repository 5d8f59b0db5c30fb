"""The Triton kernels of LoRA. The tokens are cut into tiles by adapter, as pairs are by expert.

So a program has one adapter, and unused slots cost nothing. It asks for its first weights before it waits for the last
kernel. Several programs split the inputs of `down`, and `up` adds their sums in a fixed order.
"""

import math
from itertools import pairwise
from typing import NamedTuple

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


class _Tiles(NamedTuple):
    """The tokens and inputs that a program of `_shrink` takes at a time, and the tokens and outputs for `_expand`."""

    shrink: tuple[int, int]
    expand: tuple[int, int]
    splits: int  # at most
    warps: tuple[int, int]  # of each kernel


# By the most tokens of a pass. Measured on an H100, with Qwen3-8B's projections and rank 16.
TILES = {
    4: _Tiles((16, 512), (16, 32), 32, (2, 1)),
    128: _Tiles((16, 512), (16, 128), 8, (2, 2)),
    1024: _Tiles((16, 256), (16, 128), 8, (2, 2)),
    math.inf: _Tiles((64, 128), (32, 128), 2, (4, 4)),
}
LEAST_RANK = 16  # that tensor cores take
WEIGHT_BYTES = 16 << 10  # the most that a program reads at a time


@triton.jit
def _inputs(
    rows: tl.tensor, real: tl.tensor, first: tl.tensor, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    at = (first + tl.arange(0, BLOCK_K))[None, :]
    return tl.load(rows[:, None] + at, mask=real[:, None] & (at < INPUTS), other=0.0)


@triton.jit
def _shrink(
    x: tl.tensor,
    down: tl.tensor,
    by_slot: SortedTokens,
    low: tl.tensor,  # [tokens, PROJECTIONS, SPLITS, BLOCK_R]
    X_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    SLOTS: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for a tile of tokens, one projection and one `SHARE` of the inputs."""
    release(CHAINED)
    slot, token, real = find_tile(by_slot.order, by_slot.counts, tl.program_id(0), 1 + SLOTS, BLOCK_M)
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
    place = (token * PROJECTIONS + projection) * SPLITS + split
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
    column = first + tl.arange(0, BLOCK_N)
    return projection, column, column < end


@triton.jit
def _add_term(total: tl.tensor, low: tl.tensor, real: tl.tensor, weights: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """`low` is where each token's sums begin."""
    split, rank = tl.arange(0, triton.next_power_of_2(SPLITS))[None, :, None], tl.arange(0, weights.shape[1])
    cells = low[:, None, None] + split * weights.shape[1] + rank[None, None, :]
    parts = tl.load(cells, mask=real[:, None, None] & (split < SPLITS), other=0.0)
    return tl.dot(tl.sum(parts, axis=1).to(weights.dtype), weights.T, total.to(tl.float32), input_precision="ieee")


@triton.jit
def _expand(
    low: tl.tensor,
    up: tl.tensor,
    by_slot: SortedTokens,
    projected: tl.tensor,
    out: tl.tensor,
    BOUNDS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLITS: tl.constexpr,
    SLOTS: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for a tile of tokens and a strip of outputs. With an activation, it also takes that strip's `up`."""
    release(CHAINED)
    GATED: tl.constexpr = ACTIVATION is not None
    OUTPUTS: tl.constexpr = BOUNDS[PROJECTIONS]
    slot, token, real = find_tile(by_slot.order, by_slot.counts, tl.program_id(0), 1 + SLOTS, BLOCK_M)
    if (slot < (0 if GATED else 1)) | (slot > SLOTS):
        wait(CHAINED)
        return
    projection, column, inside = _find_strip(tl.program_id(1), BOUNDS, PROJECTIONS, BLOCK_N)
    rank = tl.arange(0, BLOCK_R)[None, :]
    own = up + ((slot - 1).to(tl.int64) * OUTPUTS + column)[:, None] * RANK + rank
    stored = inside[:, None] & (rank < RANK) & (tl.full([1, 1], slot, tl.int32) > 0)
    weights = tl.load(own, mask=stored, other=0.0)
    of_up = tl.load(own + OUTPUTS // 2 * RANK, mask=stored, other=0.0) if GATED else weights
    wait(CHAINED)

    low += (token * PROJECTIONS + projection) * (SPLITS * BLOCK_R)
    adapted, inside = real & (tl.full([1], slot, tl.int32) > 0), real[:, None] & inside[None, :]
    cells = projected + token[:, None] * OUTPUTS + column[None, :]
    total = tl.load(cells, mask=inside, other=0.0)
    plain_up = tl.load(cells + OUTPUTS // 2, mask=inside, other=0.0) if GATED else total
    total = _add_term(total, low, adapted, weights, SPLITS)
    if GATED:
        total = activated(total, _add_term(plain_up, low + SPLITS * BLOCK_R, adapted, of_up, SPLITS), ACTIVATION)
    tl.store(out + token[:, None] * (OUTPUTS // 2 if GATED else OUTPUTS) + column[None, :], total, mask=inside)


def _tiles_for(tokens: int, block_r: int) -> _Tiles:
    """At a higher rank, the sums of many splits would not fit the registers of few warps."""
    tiles = next(each for most, each in TILES.items() if tokens <= most)
    return tiles if block_r == LEAST_RANK else tiles._replace(splits=min(tiles.splits, 8), warps=(4, 4))


def sort_tokens(own_slots: Tensor, slots: int) -> SortedTokens:
    return SortedTokens(*sort_by(own_slots, 1 + slots))


def add_adapters(projected: Tensor, x: Tensor, stacks: LoraStacks, tokens: SortedTokens, gated: bool) -> Tensor:
    require_type_of(x, down=stacks.down, up=stacks.up)
    slots, projections, rank, inputs = stacks.down.shape
    block_r = max(triton.next_power_of_2(rank), LEAST_RANK)
    tiles, longest = _tiles_for(len(x), block_r), max(WEIGHT_BYTES // (block_r * x.element_size()), 16)
    splits = min(triton.cdiv(inputs, tiles.shrink[1]), tiles.splits)
    most_tiles = SortedPairs(1 + slots, *tokens).most_tiles
    shape = {"SPLITS": splits, "SLOTS": slots, "PROJECTIONS": projections, "RANK": rank, "BLOCK_R": block_r}
    shape |= chained(x.device)

    height, depth = tiles.shrink[0], min(tiles.shrink[1], longest)
    low = x.new_empty(len(x), projections, splits, block_r, dtype=torch.float32)
    share = triton.cdiv(inputs, splits * depth) * depth
    _shrink[most_tiles(height), projections, splits](
        x, stacks.down, tokens, low, x.stride(0), inputs, share, height, depth, **shape, num_warps=tiles.warps[0]
    )

    height, width = tiles.expand[0], min(tiles.expand[1], longest)
    out = projected.new_empty(len(x), stacks.bounds[1]) if gated else projected
    strips = [triton.cdiv(end - first, width) for first, end in pairwise(stacks.bounds)]
    _expand[most_tiles(height), strips[0] if gated else sum(strips)](
        *(low, stacks.up, tokens, projected, out, stacks.bounds, SILU if gated else None, height, width),
        **shape,
        num_warps=tiles.warps[1],
    )
    return out
