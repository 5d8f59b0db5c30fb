"""The Triton kernels of attention in a round of many sequences, whose contexts may be very unequal.

A graph's grid is fixed, and a program for each sequence would make the step wait for the longest. So the grid has some
spare programs, which are dealt out by the lengths of the contexts. A sequence that gets several is cut into as many
parts, which a second kernel joins. Each program works out that plan before it waits for the last kernel.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels import tuning
from fusegraph.kernels.attention.common_triton import (
    store_softmax,
)
from fusegraph.kernels.attention.layout import Layout
from fusegraph.kernels.attention.merge_triton import FEW_SPLITS, MAX_SPLITS, MERGED_PAIRS
from fusegraph.kernels.attention.parts_triton import RoundView, attend_to_part, find_part
from fusegraph.kernels.attention.reference import AttentionMetadata, AttentionOptions
from fusegraph.kernels.attention.tiles import decode_tile, tile_options
from fusegraph.kernels.fp8 import as_bytes
from fusegraph.kernels.pdl import chained, release, wait

MOST_PARTS, PARTS_AT_ONCE = tl.constexpr(MAX_SPLITS), tl.constexpr(FEW_SPLITS)
LEAST_PART = tl.constexpr(128)  # keys


class Plan(NamedTuple):
    """For each sequence: its programs, and the parts that they write. A single program writes the result instead."""

    programs: tl.tensor
    parts: tl.tensor


@triton.jit
def _plan(
    contexts: tl.tensor,
    sequences: tl.tensor,
    filling: tl.tensor,
    places: tl.tensor,
    L: tl.constexpr,
    BLOCK_S: tl.constexpr,
    OVERLAY: tl.constexpr,
) -> Plan:
    """Each sequence gets its share of the `filling` programs, as far as the grid has `places`."""
    index = tl.arange(0, BLOCK_S)
    seen = tl.load(contexts + index, mask=index < sequences, other=0, cache_modifier=".cg")
    if L.window > 0:
        seen = tl.minimum(seen, L.window)
    fair = (seen * (filling / tl.maximum(tl.sum(seen), 1)) + 0.5).to(tl.int32)
    further = tl.maximum(tl.minimum(tl.minimum(fair, seen // LEAST_PART), MOST_PARTS) - 1, 0)
    first = (seen > 0 if OVERLAY else index < sequences).to(tl.int32)
    wanted = tl.maximum(tl.sum(further), 1)
    further = further * tl.minimum(places - tl.sum(first), wanted) // wanted
    return Plan(first + further, tl.where(further > 0, further + 1, 0))


@triton.jit(do_not_specialize=["sequences", "filling", "places", "width", "table_stride"])
def _balanced(
    queries: tl.tensor,
    pool: tl.tensor,
    cache_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_scores: tl.tensor,
    view: RoundView,
    sequences: tl.tensor,
    filling: tl.tensor,
    places: tl.tensor,
    width: tl.tensor,
    table_stride: tl.tensor,
    L: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_S: tl.constexpr,
    OVERLAY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release(CHAINED)
    tiles = tl.cdiv(width * L.group, BLOCK_M)
    kv_head, rest = tl.program_id(0) % L.kv_heads, tl.program_id(0) // L.kv_heads
    pair, place = rest % tiles * BLOCK_M + tl.arange(0, BLOCK_M), rest // tiles
    plan = _plan(view.contexts, sequences, filling, places, L, BLOCK_S, OVERLAY)
    ends = tl.cumsum(plan.programs, axis=0)
    earlier = ends <= place
    sequence = tl.sum(earlier.to(tl.int32))
    if sequence >= sequences:
        wait(CHAINED)
        return
    split = place - tl.sum(tl.where(earlier, plan.programs, 0))
    part = tl.sum(tl.where(earlier, plan.parts, 0)) + split
    splits = tl.sum(tl.where(tl.arange(0, BLOCK_S) == sequence, plan.programs, 0))
    own = find_part(view, table_stride, width, sequence, kv_head, pair, split, splits, L, BLOCK_N)

    wait(CHAINED and not OVERLAY)
    softmax = attend_to_part(own, queries, pool + kv_head * L.dim, cache_scales, sinks, split == 0, L, BLOCK_N)
    wait(CHAINED and OVERLAY)
    if splits == 1:
        store_softmax(softmax, out, None, own.token * L.heads + own.head, own.real, cache_scales, L)
    else:
        at = (part.to(tl.int64) * width + pair // L.group) * L.heads + own.head
        store_softmax(softmax, parts, part_scores, at, own.real, cache_scales, L)


@triton.jit(do_not_specialize=["sequences", "filling", "places", "pairs"])
def _join_parts(
    parts: tl.tensor,
    part_scores: tl.tensor,
    out: tl.tensor,
    contexts: tl.tensor,
    sequences: tl.tensor,
    filling: tl.tensor,
    places: tl.tensor,
    pairs: tl.tensor,
    L: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    OVERLAY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid's first axis counts only the sequences that were cut. Each has so many `pairs` of a token and a head."""
    release(CHAINED)
    counts = _plan(contexts, sequences, filling, places, L, BLOCK_S, OVERLAY).parts
    earlier = tl.cumsum((counts > 0).to(tl.int32), axis=0) <= tl.program_id(0)
    sequence, first = tl.sum(earlier.to(tl.int32)), tl.sum(tl.where(earlier, counts, 0))
    count = tl.sum(tl.where(tl.arange(0, BLOCK_S) == sequence, counts, 0))
    wait(CHAINED)
    if count > 0:
        pair = (tl.program_id(1) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS))[:, None]
        at = first.to(tl.int64) * pairs + tl.minimum(pair, pairs - 1)
        every, dims = tl.arange(0, MOST_PARTS)[None, :], tl.arange(0, L.block_dim)[None, :]
        scores = tl.load(part_scores + at + every * pairs, mask=every < count, other=float("-inf"))
        peak = tl.max(scores, axis=1)[:, None]
        mass = tl.sum(tl.exp2(scores - peak), axis=1)[:, None]
        COLUMNS: tl.constexpr = L.block_dim
        total = tl.zeros([BLOCK_PAIRS, COLUMNS], tl.float32)
        for start in range(0, count, PARTS_AT_ONCE):
            for offset in tl.static_range(PARTS_AT_ONCE):
                own, present = at + (start + offset) * pairs, tl.full([1, 1], start + offset, tl.int32) < count
                weight = tl.exp2(tl.load(part_scores + own, mask=present, other=float("-inf")) - peak)
                total += weight * tl.load(parts + own * L.dim + dims, mask=present & (dims < L.dim), other=0.0)
        results = out + (sequence.to(tl.int64) * pairs + pair) * L.dim + dims
        tl.store(results, total / mass, mask=(pair < pairs) & (dims < L.dim))


def attend_balanced(
    query: Tensor, pool: Tensor, view: AttentionMetadata, options: AttentionOptions, out: Tensor, overlay: bool = False
) -> None:
    """With `overlay`, the last kernel was a prefill's attention over the same queries, and wrote `out` too.

    That kernel lets this one start only once the queries and the cache are ready. So this one runs beside it, waits
    for it just to store, and stores nothing for padding.
    """
    layout, (tokens, heads, dim) = Layout.of(query, pool, options), out.shape
    sequences, kv_heads = len(view.rows), pool.shape[2]
    width = tokens // sequences
    tile = decode_tile(query, pool, width)
    per_sequence = kv_heads * triton.cdiv(width * heads // kv_heads, tile.pairs)
    # The programs that fill the card, counted as `places` are: for one KV head and one tile.
    filling = max(tile.programs * tuning.of_device(query.device).card.processors // per_sequence, 1)
    places = max(
        sequences + filling // 3, filling + filling // 8
    )  # few more, since even an idle program takes its time
    most_parts = min(4 * filling // 3 + 1, sequences * MAX_SPLITS)  # a fair share of 1.5 is rounded up to 2
    parts = out.new_empty(most_parts, width * heads, dim, dtype=torch.float32)
    part_scores = parts.new_empty(parts.shape[:2])
    shared = {"L": layout, "BLOCK_S": max(triton.next_power_of_2(sequences), 256), "OVERLAY": overlay}
    _balanced[(places * per_sequence,)](
        query,
        as_bytes(pool),
        options.cache_scales,
        options.sinks,
        out,
        parts,
        part_scores,
        RoundView(view.page_table, view.rows, view.context, view.positions),
        sequences,
        filling,
        places,
        width,
        view.page_table.stride(0),
        **shared,
        **tile_options(tile),
        **chained(query.device),
    )
    _join_parts[min(most_parts // 2, sequences), triton.cdiv(width * heads, MERGED_PAIRS)](
        parts,
        part_scores,
        out,
        view.context,
        sequences,
        filling,
        places,
        width * heads,
        BLOCK_PAIRS=MERGED_PAIRS,
        **shared,
        **chained(query.device),
    )
