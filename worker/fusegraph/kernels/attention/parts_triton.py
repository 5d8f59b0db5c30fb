"""One program's part of a round's attention: some pairs of one sequence and KV head, and a share of its context."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusegraph.kernels.attention.common_triton import (
    NEVER,
    PAGE,
    Softmax,
    first_page_seen,
    load_query,
    own_split,
    scan,
    score_scale,
    start_softmax,
)
from fusegraph.kernels.pdl import prefetch

LINE_BITS = tl.constexpr(1024)


class ContextPart(NamedTuple):
    """A tile's rows, and the positions from `begin` to `end` that it attends to."""

    token: tl.tensor
    head: tl.tensor
    real: tl.tensor
    positions: tl.tensor
    pages: tl.tensor  # the sequence's row of the page table
    begin: tl.tensor
    end: tl.tensor


class RoundView(NamedTuple):
    """A round's `AttentionMetadata`, as one argument of a kernel."""

    page_table: tl.tensor
    rows: tl.tensor
    contexts: tl.tensor
    positions: tl.tensor


@triton.jit
def find_part(
    view: RoundView,
    table_stride: tl.tensor,
    width: tl.tensor,
    sequence: tl.tensor,
    kv_head: tl.tensor,
    pair: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    L: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> ContextPart:
    """It reads only the view, and past the L1 cache, so it may come before the wait for the last kernel."""
    real, token = pair < width * L.group, (sequence * width + pair // L.group).to(tl.int64)
    context = tl.load(view.contexts + sequence, cache_modifier=".cg")
    pages = view.page_table + tl.load(view.rows + sequence, cache_modifier=".cg").to(tl.int64) * table_stride
    positions = tl.load(view.positions + token, mask=real, other=0, cache_modifier=".cg")
    first = first_page_seen(tl.min(tl.where(real, positions, NEVER)), L)
    begin, end = own_split(first, context, split, splits, BLOCK_N)
    return ContextPart(token, kv_head * L.group + pair % L.group, real, positions, pages, begin, end)


@triton.jit
def prefetch_first_block(part: ContextPart, keys: tl.tensor, L: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    LINE: tl.constexpr = LINE_BITS // keys.dtype.element_ty.primitive_bitwidth
    at = part.begin + tl.arange(0, BLOCK_N)
    page = tl.load(part.pages + at // PAGE, mask=at < part.end, other=0, cache_modifier=".cg")
    keys += (page.to(tl.int64) * PAGE + at % PAGE) * L.slot
    for first in tl.static_range(0, L.dim + L.rest, LINE):
        prefetch(keys + first)
        if L.rest == 0:
            prefetch(keys + L.kv_heads * L.dim + first)


@triton.jit
def attend_to_part(
    part: ContextPart,
    queries: tl.tensor,
    keys: tl.tensor,
    cache_scales: tl.tensor,
    sinks: tl.tensor,
    counts_sinks: tl.tensor,
    L: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Softmax:
    query, scale = load_query(queries, keys, part.token, part.head, part.real, L), score_scale(cache_scales, L)
    softmax = start_softmax(sinks, part.head, counts_sinks, L)
    result: Softmax = scan(
        softmax, query, part.positions, keys, part.pages, part.begin, part.end, scale, L, BLOCK_N, True
    )
    return result
