"""The Triton kernels of `markov.py`: one launch for each step.

A step's programs join their best tokens in one int64 for each row, by an atomic maximum. Its upper bits order as the
score does, and its lower 31 hold the target's id, inverted so that the lowest of equals wins.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels.pdl import chained, release, take_turn, wait
from fusegraph.kernels.sampling.scores_triton import key_of

BLOCK_ROWS, BLOCK_VOCAB = 16, 128
TOKEN_BITS = tl.constexpr(2**31 - 1)
TILE_ROW_BYTES = 512  # so that a tile fits the shared memory of every card


@triton.jit
def _token(best: tl.tensor, real: tl.tensor) -> tl.tensor:
    return (~tl.load(best, mask=real, other=-1, volatile=True) & TOKEN_BITS).to(tl.int32)


@triton.jit
def _tile(
    matrix: tl.tensor, rows: tl.tensor, first: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    inner = first + tl.arange(0, BLOCK)[None, :]
    cells = matrix + rows.to(tl.int64)[:, None] * RANK + inner
    return tl.load(cells, mask=inner < RANK, other=0.0, cache_modifier=".cg")


@triton.jit(do_not_specialize=["rows", "steps", "step", "anchors_stride"])
def _markov_step(
    logits: tl.tensor,
    anchors: tl.tensor,
    embedding: tl.tensor,
    weight: tl.tensor,
    token_ids: tl.tensor,
    bests: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    step: tl.tensor,
    anchors_stride: tl.tensor,
    VOCAB: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_VOCAB: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release(CHAINED)
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(1) * BLOCK_VOCAB + tl.arange(0, BLOCK_VOCAB)
    real, clamped, place = row < rows, tl.minimum(column, VOCAB - 1), row.to(tl.int64) * steps + step
    weights = _tile(weight, clamped, 0, RANK, BLOCK_RANK)
    token = clamped if token_ids is None else tl.load(token_ids + clamped, cache_modifier=".cg")
    wait(CHAINED)
    cells, inside = logits + place[None, :] * VOCAB + column[:, None], real[None, :] & (column < VOCAB)[:, None]
    own = tl.load(cells, mask=inside, other=0.0)
    if step == 0:
        before = tl.load(anchors + row * anchors_stride, mask=real, other=0)
    else:
        before = _token(bests + place - 1, real)
    bias = tl.dot(weights, _tile(embedding, before, 0, RANK, BLOCK_RANK).T, input_precision="ieee")
    for first in range(BLOCK_RANK, RANK, BLOCK_RANK):
        embedded = _tile(embedding, before, first, RANK, BLOCK_RANK)
        bias = tl.dot(_tile(weight, clamped, first, RANK, BLOCK_RANK), embedded.T, bias, input_precision="ieee")
    score = (own.to(tl.float32) + bias).to(own.dtype)
    tl.store(cells, score, mask=inside)
    upper = (key_of(score.to(tl.float32)).to(tl.int64) + 2**31) << 31
    packed = tl.where(inside, upper | (token ^ TOKEN_BITS)[:, None], 0)
    tl.atomic_max(bests + place, tl.max(packed, axis=0), mask=real, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def _markov_tokens(
    bests: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    take_turn(CHAINED)
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + place, _token(bests + place, place < count), mask=place < count)


def markov_drafts(
    logits: Tensor, anchors: Tensor, embedding: Tensor, weight: Tensor, token_ids: Tensor | None
) -> Tensor:
    assert logits.is_contiguous()
    (rows, steps, vocab), rank, options = logits.shape, weight.shape[1], chained(logits.device)
    block_rank = min(max(triton.next_power_of_2(rank), 16), TILE_ROW_BYTES // weight.itemsize)
    bests, drafts = logits.new_zeros(rows, steps, dtype=torch.int64), anchors.new_empty(rows, steps)
    for step in range(steps):
        _markov_step[triton.cdiv(rows, BLOCK_ROWS), triton.cdiv(vocab, BLOCK_VOCAB)](
            *(logits, anchors, embedding, weight, token_ids, bests, rows, steps, step, anchors.stride(0)),
            *(vocab, rank, BLOCK_ROWS, BLOCK_VOCAB, block_rank),
            **options,
            num_stages=1,
        )
    _markov_tokens[(triton.cdiv(rows * steps, 128),)](bests, drafts, rows * steps, 128, **options)
    return drafts
