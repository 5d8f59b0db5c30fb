"""The Triton kernels of attention.

A tile's rows are (token, query head) pairs of one sequence and one KV head, so that a group's heads and a round's
drafts share each read of the cache. A round of few sequences splits each context among programs, to fill the GPU, and
`merge` joins the parts and the tail by their log-sum-exp. Larger rounds go to `balanced_triton.py`.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels import tuning
from fusegraph.kernels.attention.balanced_triton import attend_balanced
from fusegraph.kernels.attention.beams_triton import attend_branches
from fusegraph.kernels.attention.common_triton import (
    NEVER,
    first_page_seen,
    load_query,
    scan_masking_edges,
    score_scale,
    start_softmax,
    store_softmax,
)
from fusegraph.kernels.attention.layout import Layout
from fusegraph.kernels.attention.merge_triton import empty_parts, merge
from fusegraph.kernels.attention.parts_triton import RoundView, attend_to_part, find_part, prefetch_first_block
from fusegraph.kernels.attention.reference import PLAIN, AttentionMetadata, AttentionOptions
from fusegraph.kernels.attention.tiles import PREFILL_TILE, count_splits, decode_tile, load_of, tile_for, tile_options
from fusegraph.kernels.fp8 import as_bytes, require_cache_type
from fusegraph.kernels.pdl import chained, release, wait

FEW_SEQUENCES = 8  # that are all split alike


@triton.jit(do_not_specialize=["sequences", "tokens", "table_stride"])
def _ragged(
    queries: tl.tensor,
    pool: tl.tensor,
    cache_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    contexts: tl.tensor,
    all_positions: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    table_stride: tl.tensor,
    L: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % L.kv_heads
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // L.kv_heads  # late tiles see the most keys, so they go first
    # The padding after the last sequence counts as one more, with no context.
    index = tl.arange(0, BLOCK_S)
    firsts = tl.load(starts + index, mask=index <= sequences, other=tokens)
    counts = tl.load(starts + index + 1, mask=index < sequences, other=tokens) - firsts
    tiles = tl.cdiv(counts * L.group, BLOCK_M)
    earlier = tl.cumsum(tiles, axis=0) <= tile
    sequence = tl.sum(earlier.to(tl.int32))
    if sequence > sequences:
        return
    pair = (tile - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    real = pair < tl.sum(tl.where(index == sequence, counts, 0)) * L.group
    token = (tl.load(starts + sequence) + pair // L.group).to(tl.int64)
    head = kv_head * L.group + pair % L.group
    context = tl.load(contexts + sequence, mask=sequence < sequences, other=0)
    pages = page_table + tl.load(rows + sequence, mask=sequence < sequences, other=0).to(tl.int64) * table_stride

    query = load_query(queries, pool, token, head, real, L)
    positions = tl.load(all_positions + token, mask=real, other=0)
    earliest = tl.min(tl.where(real, positions, NEVER))
    begin, end = first_page_seen(earliest, L), tl.minimum(tl.max(positions) + 1, context)
    shared_end = tl.minimum(earliest + 1, end)

    keys, scale = pool + kv_head * L.dim, score_scale(cache_scales, L)
    softmax = start_softmax(sinks, head, True, L)
    softmax = scan_masking_edges(softmax, query, positions, keys, pages, begin, shared_end, end, scale, L, BLOCK_N)
    store_softmax(softmax, out, None, token * L.heads + head, real, cache_scales, L)


@triton.jit(do_not_specialize=["width", "table_stride"])
def _split(
    queries: tl.tensor,
    pool: tl.tensor,
    cache_scales: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    part_scores: tl.tensor,
    view: RoundView,
    width: tl.tensor,
    table_stride: tl.tensor,
    L: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release(CHAINED)
    kv_head, sequence = tl.program_id(0) % L.kv_heads, tl.program_id(0) // L.kv_heads
    pair, split, splits = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1), tl.num_programs(1)
    part = find_part(view, table_stride, width, sequence, kv_head, pair, split, splits, L, BLOCK_N)
    keys = pool + kv_head * L.dim
    if CHAINED:
        prefetch_first_block(part, keys, L, BLOCK_N)
    wait(CHAINED)

    softmax = attend_to_part(part, queries, keys, cache_scales, sinks, split == 0, L, BLOCK_N)
    at = (part.token * L.heads + part.head) * splits + split
    store_softmax(softmax, parts, part_scores, at, part.real, cache_scales, L)


def attend(query: Tensor, pool: Tensor, view: AttentionMetadata, options: AttentionOptions = PLAIN) -> Tensor:
    require_cache_type(query, pool, options.cache_scales)
    tokens, heads, dim = query.shape
    out = query.new_empty(tokens, heads, options.latent_dim or dim)
    kind = "beams" if view.branches else "decode" if view.starts is None else "prefill"
    decode = _attend_split if len(view.rows) <= FEW_SEQUENCES or view.tail is not None else attend_balanced
    launch = {"beams": attend_branches, "decode": decode, "prefill": _attend_ragged}[kind]
    if tuning.of_device(query.device).attends_on_hopper(load_of(kind, query, pool)):
        from fusegraph.kernels.attention import hopper  # needs a CUDA build of torch

        launch = hopper.attend if hopper.fits(query, pool, view, options) else launch
    launch(query, pool, view, options, out)
    return out


def attend_mixed(
    query: Tensor, pool: Tensor, prompts: AttentionMetadata, round: AttentionMetadata, options: AttentionOptions = PLAIN
) -> Tensor:
    out, own = attend(query, pool, prompts, options), slice(-len(round.positions), None)
    attend_balanced(query[own], pool, round, options, out[own], overlay=True)
    return out


def _attend_ragged(
    query: Tensor, pool: Tensor, view: AttentionMetadata, options: AttentionOptions, out: Tensor
) -> None:
    layout = Layout.of(query, pool, options)
    tokens, heads, _ = query.shape
    sequences, kv_heads = len(view.rows), pool.shape[2]
    pairs = tokens * heads // kv_heads
    tile = tile_for("prefill", query, pool, PREFILL_TILE, pairs)
    tiles = triton.cdiv(pairs, tile.pairs) + sequences
    _ragged[(tiles * kv_heads,)](
        query,
        as_bytes(pool),
        options.cache_scales,
        options.sinks,
        out,
        view.page_table,
        view.rows,
        view.context,
        view.positions,
        view.starts,
        sequences,
        tokens,
        view.page_table.stride(0),
        layout,
        **tile_options(tile),
        BLOCK_S=max(triton.next_power_of_2(sequences + 1), 64),
    )


def _attend_split(query: Tensor, pool: Tensor, view: AttentionMetadata, options: AttentionOptions, out: Tensor) -> None:
    layout = Layout.of(query, pool, options)
    tokens, heads, _ = query.shape
    sequences, kv_heads = len(view.rows), pool.shape[2]
    width = tokens // sequences
    tile = decode_tile(query[:sequences], pool, width)  # a wide round needs no more splits than a plain step
    tiles = triton.cdiv(width * heads // kv_heads, tile.pairs)
    splits = count_splits(query, layout, tile, sequences * kv_heads * tiles)
    parts, part_scores = empty_parts(out, splits) if splits > 1 or view.tail is not None else (out, None)
    _split[sequences * kv_heads, splits, tiles](
        query,
        as_bytes(pool),
        options.cache_scales,
        options.sinks,
        parts,
        part_scores,
        RoundView(view.page_table, view.rows, view.context, view.positions),
        width,
        view.page_table.stride(0),
        layout,
        **tile_options(tile),
        **chained(query.device),
    )
    if part_scores is not None:
        merge(query, pool, parts, part_scores, out, layout, view.tail, options.cache_scales)
