"""The merge of attention that was split among programs. It joins the parts, and any tail, by their log-sum-exp."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels.attention.common_triton import NOTHING, gather, load_query, score_scale, true_values
from fusegraph.kernels.attention.layout import Layout
from fusegraph.kernels.fp8 import as_bytes
from fusegraph.kernels.pdl import chained, take_turn

MAX_SPLITS, FEW_SPLITS, MERGED_PAIRS = 32, 4, 8
WARP_VALUES = 8 * 256  # of parts or of a tail: what fits the registers of a warp. Fewer warps are faster


@triton.jit(do_not_specialize=["splits", "tail_length"])
def _merge(
    queries: tl.tensor,
    pool: tl.tensor,
    cache_scales: tl.tensor,
    parts: tl.tensor,
    part_scores: tl.tensor,
    tails: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    tail_length: tl.tensor,
    L: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pair = token * L.heads + head
    dims = tl.arange(0, L.block_dim)
    in_head = dims < L.dim
    split = tl.arange(0, BLOCK_SPLITS)
    part = pair * splits + split
    score = tl.load(part_scores + part, mask=split < splits, other=float("-inf"))
    value = tl.load(parts + part[:, None] * L.dim + dims, mask=(split < splits)[:, None] & in_head, other=0.0)
    peak = tl.max(score)
    weight = tl.exp2(score - peak)
    total = tl.sum(value * weight[:, None], axis=0)
    mass = tl.sum(weight)
    if BLOCK_TAIL > 0:
        at = tl.arange(0, BLOCK_TAIL)
        slot = tl.load(tails + token * tail_length + at, mask=at < tail_length, other=-1)
        query = load_query(queries, pool, token + tl.arange(0, 1), head, tl.full([1], True, tl.int1), L)
        tail_score, tail_value = gather(query, pool + head // L.group * L.dim, slot, slot >= 0, L)
        tail_score = tl.where(slot >= 0, tail_score * score_scale(cache_scales, L), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(tail_score))
        tail_weight = tl.exp2(tail_score - new_peak)
        fade = tl.exp2(peak - new_peak)
        total = total * fade + true_values(tl.sum(tail_value * tail_weight[:, None], axis=0), cache_scales, L)
        mass = mass * fade + tl.sum(tail_weight)
    tl.store(out + pair * L.dim + dims, total / mass, mask=in_head)


@triton.jit(do_not_specialize=["pairs", "splits"])
def _merge_few(
    parts: tl.tensor,
    part_scores: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Few splits come of many pairs. With a program for each, starting the programs would take longest."""
    take_turn(CHAINED)
    pair = tl.program_id(0).to(tl.int64) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    first = tl.minimum(pair, pairs - 1) * splits
    end = first + splits
    peak = tl.load(part_scores + first)
    for split in tl.static_range(1, BLOCK_SPLITS):
        peak = tl.maximum(peak, tl.load(part_scores + first + split, mask=first + split < end, other=NOTHING))
    total = tl.zeros([BLOCK_PAIRS, BLOCK_D], tl.float32)
    mass = tl.zeros([BLOCK_PAIRS, 1], tl.float32)
    for split in tl.static_range(BLOCK_SPLITS):
        part = first + split
        weight = tl.exp2(tl.load(part_scores + part, mask=part < end, other=float("-inf")) - peak)
        total += weight * tl.load(parts + part * DIM + dims, mask=(part < end) & (dims < DIM), other=0.0)
        mass += weight
    tl.store(out + pair * DIM + dims, total / mass, mask=(pair < pairs) & (dims < DIM))


def empty_parts(out: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """Room for each split's mix of values, and for the logarithm of its weight."""
    tokens, heads, dim = out.shape
    parts = out.new_empty(tokens, heads, splits, dim, dtype=torch.float32)
    return parts, parts.new_empty(tokens, heads, splits)


def merge(
    query: Tensor,
    pool: Tensor,
    parts: Tensor,
    scores: Tensor,
    out: Tensor,
    layout: Layout,
    tail: Tensor | None = None,
    cache_scales: Tensor | None = None,
) -> None:
    tokens, heads, splits = scores.shape
    if tail is None and splits <= FEW_SPLITS:
        _merge_few[(triton.cdiv(tokens * heads, MERGED_PAIRS),)](
            parts,
            scores,
            out,
            tokens * heads,
            splits,
            layout.dim,
            layout.block_dim,
            MERGED_PAIRS,
            FEW_SPLITS,
            **chained(query.device),
        )
        return
    tail_length = 0 if tail is None else tail.shape[1]
    block_tail = tail_length and max(triton.next_power_of_2(tail_length), 8)
    block_splits = max(triton.next_power_of_2(splits), FEW_SPLITS)
    _merge[tokens, heads](
        query,
        as_bytes(pool),
        cache_scales,
        parts,
        scores,
        tail,
        out,
        splits,
        tail_length,
        layout,
        BLOCK_SPLITS=block_splits,
        BLOCK_TAIL=block_tail,
        **chained(query.device),
        num_warps=min(triton.cdiv(max(block_splits, block_tail) * layout.block_dim, WARP_VALUES), 4),
    )
