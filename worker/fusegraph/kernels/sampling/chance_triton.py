"""The Triton kernels of `reference.top_chance`. They sum each vocabulary block, and then the blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels.pdl import chained, take_turn

BLOCK = 4096
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _sum_blocks(
    logits: tl.tensor,
    tops: tl.tensor,
    sums: tl.tensor,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(logits + token * STRIDE + at, mask=at < VOCAB, other=float("-inf")).to(tl.float32)
    top, part = tl.maximum(tl.max(score), LOWEST), token * tl.num_programs(1) + tl.program_id(1)
    tl.store(tops + part, top)
    tl.store(sums + part, tl.sum(tl.exp(score - top)))


@triton.jit
def _join_sums(tops: tl.tensor, sums: tl.tensor, out: tl.tensor, BLOCKS: tl.constexpr, CHAINED: tl.constexpr) -> None:
    take_turn(CHAINED)
    block = tl.arange(0, triton.next_power_of_2(BLOCKS))
    part = tl.program_id(0) * BLOCKS + block
    top = tl.load(tops + part, mask=block < BLOCKS, other=float("-inf"))
    total = tl.sum(tl.load(sums + part, mask=block < BLOCKS, other=0.0) * tl.exp(top - tl.max(top)))
    tl.store(out + tl.program_id(0), 1 / total)


def top_chance(logits: Tensor) -> Tensor:
    tokens, vocab = logits.shape
    blocks, options = triton.cdiv(vocab, BLOCK), chained(logits.device)
    tops, sums = (logits.new_empty(tokens, blocks, dtype=torch.float32) for _ in range(2))
    out = sums.new_empty(tokens)
    _sum_blocks[tokens, blocks](logits, tops, sums, logits.stride(0), vocab, BLOCK, **options, num_warps=8)
    _join_sums[(tokens,)](tops, sums, out, blocks, **options, num_warps=1)
    return out
