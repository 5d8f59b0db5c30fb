"""The Triton kernels of `reference.py`. They find each vocabulary block's best token, and then the best block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusegraph.core import step_plan as plan
from fusegraph.kernels.pdl import chained, take_turn
from fusegraph.kernels.sampling import reference as sampling
from fusegraph.kernels.sampling.noise_triton import ACCEPT, DRAFT, TARGET, gumbel, uniform
from fusegraph.kernels.sampling.scores_triton import (
    COLUMNS,
    RESAMPLES,
    TEMPERATURE,
    adjust,
    find_floors,
    key_of,
    locate,
    number,
    read,
    source_arguments,
)
from fusegraph.kernels.sampling.tables import SamplingTable

BLOCK = 4096
LEAST_RESIDUAL, NO_TOKEN = tl.constexpr(sampling.LEAST_RESIDUAL), tl.constexpr(plan.NO_TOKEN)


@triton.jit
def _keep_best(score: tl.tensor, at: tl.tensor, scores: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> None:
    best = tl.max(score)
    part = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + part, best)
    tl.store(tokens + part, tl.min(tl.where(score == best, at, VOCAB - 1)))


@triton.jit(do_not_specialize=["width", "tokens_stride", "masks_stride", "proposals_stride"])
def _sample_blocks(
    logits: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    all_settings: tl.tensor,
    tokens: tl.tensor,
    marks: tl.tensor,
    bias: tl.tensor,
    masks: tl.tensor,
    width: tl.tensor,
    tokens_stride: tl.tensor,
    masks_stride: tl.tensor,
    floors: tl.tensor,
    scales: tl.tensor,
    drafted: tl.tensor,
    proposals: tl.tensor,
    proposals_stride: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PROPOSALS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    source = locate(
        logits,
        rows,
        positions,
        offsets,
        all_settings,
        tokens,
        marks,
        bias,
        masks,
        width,
        tokens_stride,
        masks_stride,
        VOCAB,
    )
    settings, drafts, offset, position = source[1], source[5], source[6], source[7]
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logit = read(source, at, VOCAB)
    sound, score = logit < float("inf"), adjust(logit, source, at, VOCAB)
    temperature = number(settings, TEMPERATURE)
    if temperature > 0:
        kept = tl.where(key_of(score) >= tl.load(floors + token), score, float("-inf"))
        score = kept * (1 / temperature)
        if PROPOSALS:
            row = tl.load(rows + token // width).to(tl.int64)
            verified = tl.load(drafted + row)
            if offsets is None:
                verified = tl.minimum(verified, width - 1)
            if (tl.load(settings + RESAMPLES) != 0) & (offset < verified):
                peak, mass = tl.load(scales + 2 * token), tl.load(scales + 2 * token + 1)
                target = tl.exp((kept - peak) * (1 / temperature)) / mass
                proposal = tl.load(proposals + row * proposals_stride + offset * VOCAB + at, mask=at < VOCAB, other=0.0)
                draft = tl.load(drafts + offset)
                accepted = (at == draft) & (uniform(settings, ACCEPT, position, draft) * proposal < target)
                rest = tl.where(proposal > 0, target - proposal, target)  # the proposal may be NaN
                score = tl.where(accepted, float("inf"), tl.log(tl.maximum(rest, target * LEAST_RESIDUAL)))
        score += gumbel(settings, TARGET, position, at)
    # A logit that is NaN or infinite beats all others, since of equal scores the lowest id wins.
    _keep_best(tl.where(sound, score, float("inf")), tl.where(sound, at, NO_TOKEN), best_scores, best_tokens, VOCAB)


@triton.jit
def _draft_blocks(
    logits: tl.tensor,
    token_ids: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    all_settings: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    RANDOM: tl.constexpr,
    MAPPED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    token = tl.program_id(0)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(logits + token.to(tl.int64) * STRIDE + at, mask=at < VOCAB, other=float("-inf")).to(tl.float32)
    if RANDOM:
        settings = all_settings + tl.load(rows + token) * COLUMNS
        temperature = number(settings, TEMPERATURE)
        if temperature > 0:
            ids = tl.load(token_ids + at, mask=at < VOCAB, other=0) if MAPPED else at
            stream = tl.where(tl.load(settings + RESAMPLES) != 0, DRAFT, TARGET)
            score = score * (1 / temperature) + gumbel(settings, stream, tl.load(positions + token), ids)
    _keep_best(score, at, best_scores, best_tokens, VOCAB)


@triton.jit
def _best_block(
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    block = tl.arange(0, BLOCK)
    part = tl.program_id(0) * BLOCKS + block
    score = tl.load(best_scores + part, mask=block < BLOCKS, other=float("-inf"))
    token = tl.load(best_tokens + part, mask=block < BLOCKS, other=VOCAB - 1)
    # NaN equals nothing. A draft must still be a token, since the next step indexes the embedding with it.
    tl.store(out + tl.program_id(0), tl.min(tl.where(score == tl.max(score), token, VOCAB - 1)))


def _bests(logits: Tensor) -> tuple[Tensor, Tensor]:
    shape = len(logits), triton.cdiv(logits.shape[1], BLOCK)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _finish(bests: tuple[Tensor, Tensor], vocab: int) -> Tensor:
    tokens, blocks = bests[1].shape
    out = bests[1].new_empty(tokens)
    _best_block[(tokens,)](
        *bests, out, vocab, blocks, triton.next_power_of_2(blocks), **chained(out.device), num_warps=1
    )
    return out


def sample(
    logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable, offsets: Tensor | None = None
) -> Tensor:
    bests, vocab, proposals = _bests(logits), logits.shape[1], table.proposals
    _sample_blocks[tuple(bests[0].shape)](
        *source_arguments(logits, rows, positions, offsets, table),
        *find_floors(logits, rows, positions, table, offsets),
        *(table.drafted, proposals, 0 if proposals is None else proposals.stride(0)),
        *(*bests, vocab, BLOCK, proposals is not None),
        num_warps=8,
    )
    return _finish(bests, vocab)


def _draft(logits: Tensor, token_ids: Tensor | None, randomness: tuple[Tensor, Tensor, Tensor] | None) -> Tensor:
    bests, vocab = _bests(logits), logits.shape[1]
    _draft_blocks[tuple(bests[0].shape)](
        *(logits, token_ids, *(randomness or (None, None, None)), *bests),
        *(logits.stride(0), vocab, BLOCK, randomness is not None, token_ids is not None),
        **chained(logits.device),
        num_warps=8,
    )
    return _finish(bests, vocab)


def argmax(logits: Tensor) -> Tensor:
    return _draft(logits, None, None)


def draw(logits: Tensor, token_ids: Tensor | None, rows: Tensor, positions: Tensor, settings: Tensor) -> Tensor:
    return _draft(logits, token_ids, (rows, positions, settings))
