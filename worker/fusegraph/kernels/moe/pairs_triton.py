"""What every grouped GEMM of experts needs, whatever its weights' format: sorting, tiles, and the final sum.

A pair is a token and one of its experts, numbered `token * chosen + place`. The pairs are sorted by expert, and each
expert's are cut into tiles. A grid has room for the most tiles that any routing can need, and a program past the last
one returns at once, so an expert with no pair is never read. Each pair has its own row of results, and a token sums its
rows in a fixed order.

A few pairs seldom share an expert. Those are not sorted, which saves a launch: each is a tile of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels.moe.reference import Routes, Shared
from fusegraph.kernels.pdl import chained, take_turn

SUM_BLOCK = 512
EXPERTS_FOR_EACH_PAIR = 8  # from here on, at most one pair in 16 reads weights that another has read


class SortedPairs(NamedTuple):
    """The pairs of a step, sorted by expert."""

    experts: int
    order: Tensor  # [pairs] in int32. Without counts: each pair's expert
    counts: Tensor | None  # [experts] in int32: the pairs of each. None: they are too few to sort
    settled: bool = False  # a grouped GEMM has had them. It lets the next kernel start only once they are ready

    def most_tiles(self, block_m: int) -> int:
        """A bound on the tiles of `block_m` pairs, for any routing."""
        pairs = len(self.order)
        return pairs if self.counts is None else min(pairs, (pairs + self.experts * (block_m - 1)) // block_m)


@triton.jit(do_not_specialize=["pairs"])
def _sort_pairs(
    experts: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each expert: its pairs follow those of all lower ones."""
    take_turn(CHAINED)
    expert = tl.program_id(0)
    lower = tl.zeros([BLOCK], tl.int32)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        lower += (tl.load(experts + pair, mask=pair < pairs, other=expert) < expert).to(tl.int32)
    first = tl.sum(lower)
    end = first
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        own = tl.load(experts + pair, mask=pair < pairs, other=-1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), axis=0) - 1, pair, mask=own)
        end += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, end - first)


@triton.jit
def find_tile(
    order: tl.tensor, all_counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its `[BLOCK_M]` pairs in int64, and which of those are real. The others may still be read.

    Past the last tile, the expert is `EXPERTS` or more.
    """
    if all_counts is None:
        expert, real = tl.load(order + tile), tl.arange(0, BLOCK_M) == 0
        pair = tl.full([BLOCK_M], tile, tl.int32)
    else:
        index = tl.arange(0, triton.next_power_of_2(EXPERTS))
        counts = tl.load(all_counts + index, mask=index < EXPERTS, other=0)
        tiles = tl.cdiv(counts, BLOCK_M)
        earlier = tl.cumsum(tiles, axis=0) <= tile
        expert = tl.sum(earlier.to(tl.int32))
        rank = (tile - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
        real = rank < tl.load(all_counts + expert, mask=expert < EXPERTS, other=0)
        pair = tl.load(order + tl.sum(tl.where(earlier, counts, 0)) + rank, mask=real, other=0)
    return expert, pair.to(tl.int64), real


@triton.jit
def _sum_pairs(
    each: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    shared: tl.tensor,
    shared_gates: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros([BLOCK], tl.float32)
    for place in tl.static_range(CHOSEN):
        pair = token * CHOSEN + place
        total += tl.load(each + pair * WIDTH + columns, mask=inside, other=0.0).to(tl.float32) * tl.load(weights + pair)
    if shared is not None:
        values = tl.load(shared + token * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
        if shared_gates is not None:
            values *= tl.sigmoid(tl.load(shared_gates + token).to(tl.float32))
        total += values
    tl.store(out + token * WIDTH + columns, total, mask=inside)


def sort_pairs(routes: Routes, experts: int) -> SortedPairs:
    tokens, pairs = len(routes.experts), routes.experts.numel()
    if tokens == 1 or pairs * EXPERTS_FOR_EACH_PAIR <= experts:
        return SortedPairs(experts, routes.experts.flatten(), None)
    return SortedPairs(experts, *sort_by(routes.experts, experts))


def sort_by(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The stable order of contiguous int32 keys below `count`, and how often each occurs."""
    pairs = keys.numel()
    order, counts = keys.new_empty(pairs), keys.new_empty(count)
    # Each block waits for the one before it, so long prompts get large ones.
    block, warps = (256, 4) if pairs <= 256 else (1024, 8) if pairs <= 1024 else (4096, 16)
    _sort_pairs[(count,)](keys, order, counts, pairs, BLOCK=block, **chained(keys.device), num_warps=warps)
    return order, counts


def combine(each: Tensor, routes: Routes, shared: Shared | None) -> Tensor:
    """`reference.combine`. `each` is contiguous, with a row for each pair."""
    (tokens, chosen), width = routes.experts.shape, each.shape[-1]
    values, gates = shared or (None, None)
    out = each.new_empty(tokens, width)
    _sum_pairs[tokens, triton.cdiv(width, SUM_BLOCK)](
        each, routes.weights, out, values, gates, CHOSEN=chosen, WIDTH=width, BLOCK=SUM_BLOCK, **chained(out.device)
    )
    return out
