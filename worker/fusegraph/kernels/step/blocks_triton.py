"""The Triton kernels of `blocks.py`: one warp for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels.pdl import chained, take_turn
from fusegraph.kernels.step import blocks as reference
from fusegraph.kernels.step.blocks import DraftBlocks
from fusegraph.kernels.step.reference import Cursor, RowTable

ABSENT = tl.constexpr(reference.ABSENT)
BLOCK = 32  # tokens: a warp's worth, and more than any round has


@triton.jit(do_not_specialize=["size", "mask_token", "first_slot", "tokens_stride"])
def _read_blocks(
    tokens: tl.tensor,
    lengths: tl.tensor,
    ids: tl.tensor,
    ends: tl.tensor,
    out: DraftBlocks,
    size: tl.tensor,
    mask_token: tl.tensor,
    first_slot: tl.tensor,
    tokens_stride: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    index, offset = tl.program_id(0), tl.arange(0, BLOCK)
    row, inside, place = tl.load(ids + index).to(tl.int64), offset < size, index * size + offset
    anchor = tl.load(lengths + row) - 1
    tl.store(out.anchors + index, anchor)
    tl.store(out.context + index, tl.minimum(anchor, tl.load(ends + index)))
    token = tl.load(tokens + row * tokens_stride + anchor)
    tl.store(out.token_ids + place, tl.where(offset == 0, token, mask_token), mask=inside)
    tl.store(out.positions + place, anchor + offset, mask=inside)
    tl.store(out.slots + place, first_slot + place, mask=inside)
    cells, square = place[:, None] * size + offset[None, :], inside[:, None] & inside[None, :]
    tail = first_slot + place[None, :]
    tl.store(out.whole_tail + cells, tail, mask=square)
    tl.store(out.causal_tail + cells, tl.where(offset[None, :] > offset[:, None], ABSENT, tail), mask=square)


def read_blocks(table: RowTable, cursor: Cursor, size: int, mask_token: int, first_slot: int) -> DraftBlocks:
    assert size <= BLOCK
    ids, tokens = cursor.ids, len(cursor.ids) * size
    blocks = DraftBlocks(
        anchors=torch.empty_like(ids),
        context=torch.empty_like(ids),
        token_ids=ids.new_empty(tokens),
        positions=ids.new_empty(tokens),
        slots=ids.new_empty(tokens),
        whole_tail=ids.new_empty(tokens, size),
        causal_tail=ids.new_empty(tokens, size),
    )
    _read_blocks[(len(ids),)](
        *(table.tokens, table.length, ids, cursor.end, blocks),
        *(size, mask_token, first_slot, table.tokens.stride(0), BLOCK),
        **chained(ids.device),
        num_warps=1,
    )
    return blocks


@triton.jit(do_not_specialize=["steps", "tokens_stride", "confidence_stride"])
def _write_drafts(
    tokens: tl.tensor,
    lengths: tl.tensor,
    drafted: tl.tensor,
    ids: tl.tensor,
    drafts: tl.tensor,
    chances: tl.tensor,
    confidence: tl.tensor,
    steps: tl.tensor,
    tokens_stride: tl.tensor,
    confidence_stride: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    index, step = tl.program_id(0), tl.arange(0, BLOCK)
    row, inside, place = tl.load(ids + index).to(tl.int64), step < steps, index * steps + step
    following = tokens + row * tokens_stride + tl.load(lengths + row) + step
    tl.store(following, tl.load(drafts + place, mask=inside, other=0), mask=inside)
    tl.store(drafted + row, steps)
    if chances is not None:
        product = tl.cumprod(tl.load(chances + place, mask=inside, other=1.0), axis=0)
        tl.store(confidence + row * confidence_stride + step, product, mask=inside)


def write_drafts(table: RowTable, ids: Tensor, drafts: Tensor, chances: Tensor | None, confidence: Tensor) -> None:
    assert drafts.shape[1] <= BLOCK
    _write_drafts[(len(ids),)](
        *(table.tokens, table.length, table.drafted, ids, drafts.contiguous()),
        *(None if chances is None else chances.contiguous(), confidence),
        *(drafts.shape[1], table.tokens.stride(0), confidence.stride(0), BLOCK),
        **chained(ids.device),
        num_warps=1,
    )
