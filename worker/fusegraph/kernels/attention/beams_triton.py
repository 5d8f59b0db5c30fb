"""Attention for beams. All of a search's beams are one block of queries over its prompt, on the tensor cores, and each
gathers its own few ancestors. At small batches both are shared out among programs."""

import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels import tuning
from fusegraph.kernels.attention.common_triton import (
    Softmax,
    first_page_seen,
    gather,
    load_query,
    own_split,
    scan_masking_edges,
    score_scale,
    start_softmax,
    store_softmax,
)
from fusegraph.kernels.attention.layout import LEAST_BLOCK, Layout
from fusegraph.kernels.attention.merge_triton import empty_parts, merge
from fusegraph.kernels.attention.reference import AttentionMetadata, AttentionOptions
from fusegraph.kernels.attention.tiles import count_splits, tile_for, tile_options
from fusegraph.kernels.fp8 import as_bytes
from fusegraph.kernels.tuning import AttentionTile

HOPPER_TILE, SMALL_TILE = AttentionTile(128, 64, 8, 3, 1), AttentionTile(64, 64, 4, 2, 2)


@triton.jit(do_not_specialize=["width", "table_stride", "ancestors_stride"])
def _branching(
    queries: tl.tensor,
    pool: tl.tensor,
    cache_scales: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    part_scores: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    contexts: tl.tensor,
    ancestors: tl.tensor,
    search_rows: tl.tensor,
    strides: tl.tensor,
    depths: tl.tensor,
    width: tl.tensor,
    table_stride: tl.tensor,
    ancestors_stride: tl.tensor,
    L: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    split, splits = tl.program_id(1), tl.num_programs(1)
    sequence, kv_head = tl.program_id(2) // L.kv_heads, tl.program_id(2) % L.kv_heads
    pair = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    real, beam = pair < width * L.group, pair // L.group
    token, head = (sequence * width + beam).to(tl.int64), kv_head * L.group + pair % L.group
    query = load_query(queries, pool, token, head, real, L)
    keys, scale = pool + kv_head * L.dim, score_scale(cache_scales, L)

    total, peak, mass = start_softmax(sinks, head, split == 0, L)
    stride, length = tl.load(strides + sequence), tl.load(depths + sequence)
    has_tail = real & (beam < stride)
    lineage = ancestors + tl.load(search_rows + sequence).to(tl.int64) * ancestors_stride + beam
    oldest = tl.maximum(length - L.window, 0) if L.window > 0 else 0
    for depth in tl.range(oldest + splits - 1 - split, length, splits, num_stages=1):
        score, value = gather(query, keys, tl.load(lineage + depth * stride, mask=has_tail, other=0), has_tail, L)
        score = tl.where(has_tail, score * scale, float("-inf"))
        new_peak = tl.maximum(peak, score)
        weight, fade = tl.exp2(score - new_peak), tl.exp2(peak - new_peak)
        total = total * fade[:, None] + value * weight[:, None]
        mass = mass * fade + weight
        peak = new_peak

    context = tl.load(contexts + sequence)
    pages = page_table + tl.load(rows + sequence).to(tl.int64) * table_stride
    newest = context + length - 1  # the position of every beam
    begin, end = own_split(first_page_seen(newest, L), context, tl.program_id(1), tl.num_programs(1), BLOCK_N)
    softmax, positions = Softmax(total, peak, mass), tl.zeros_like(pair) + newest
    softmax = scan_masking_edges(softmax, query, positions, keys, pages, begin, end, end, scale, L, BLOCK_N)
    store_softmax(softmax, parts, part_scores, (token * L.heads + head) * splits + split, real, cache_scales, L)


def attend_branches(
    query: Tensor, pool: Tensor, view: AttentionMetadata, options: AttentionOptions, out: Tensor
) -> None:
    layout = Layout.of(query, pool, options)
    assert view.branches is not None
    tokens, heads, _ = query.shape
    sequences, kv_heads = len(view.rows), pool.shape[2]
    width = tokens // sequences
    pairs = width * heads // kv_heads
    usual = HOPPER_TILE if tuning.of_device(query.device).card.is_hopper else SMALL_TILE
    tile = tile_for("beams", query, pool, usual, pairs)
    if max(pairs, LEAST_BLOCK) < tile.pairs:
        tile = SMALL_TILE._replace(pairs=16 if pairs <= 32 else 64, keys=min(tile.keys, 64))
    tiles = triton.cdiv(pairs, tile.pairs)
    splits = count_splits(query, layout, tile, sequences * kv_heads * tiles)
    parts, part_scores = empty_parts(out, splits) if splits > 1 else (out, None)
    _branching[tiles, splits, sequences * kv_heads](
        query,
        as_bytes(pool),
        options.cache_scales,
        options.sinks,
        parts,
        part_scores,
        view.page_table,
        view.rows,
        view.context,
        *view.branches,
        width,
        view.page_table.stride(0),
        view.branches.ancestors.stride(0),
        layout,
        **tile_options(tile),
    )
    if part_scores is not None:
        merge(query, pool, parts, part_scores, out, layout)
