"""The Triton kernels of `conv.py`: one program for a tile of tokens and channels."""

import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels.attention.reference import AttentionMetadata
from fusegraph.kernels.gdn.common_triton import (
    SAVES,
    beam_entries,
    is_padding,
    locate,
    most_tiles,
    round_folds,
    saved_after,
    saved_to,
    standing,
    state_entry,
)
from fusegraph.kernels.gdn.spans import Tails
from fusegraph.kernels.pdl import chained, release, wait

BLOCK_TOKENS, BLOCK_CHANNELS = 16, 128


@triton.jit
def inputs_at(
    x: tl.tensor,
    before: tl.tensor,
    at: tl.tensor,
    wanted: tl.tensor,
    position: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """A sequence's inputs at offsets `at` from its token at `position`. The negative ones lie below `before`."""
    new = tl.load(x + at.to(tl.int64) * X_STRIDE, mask=wanted & (at >= 0), other=0.0)
    old = tl.load(before + at * CHANNELS, mask=wanted & (at < 0) & (at >= -position), other=0.0)
    return tl.where(at >= 0, new, old)


@triton.jit(do_not_specialize=["sequences", "tokens", "share"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    folded: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    contexts: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    share: tl.tensor,
    X_STRIDE: tl.constexpr,
    HISTORY_STRIDE: tl.constexpr,
    FOLDED_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_S: tl.constexpr,
    RAGGED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A tile is at least REACH tokens, so only a sequence's first tile reads the history. It alone writes it, too."""
    release(CHAINED)
    wait(CHAINED and RAGGED)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    place = tl.arange(0, BLOCK_T)[:, None]
    if RAGGED:
        spare = (tl.program_id(0) * BLOCK_T + place).to(tl.int64)
        padding = is_padding(spare, starts, sequences, tokens) & (channel < CHANNELS)
        tl.store(out + spare * CHANNELS + channel, 0.0, mask=padding)
        sequence, first, count, offset = locate(starts, sequences, tl.program_id(0), BLOCK_T, BLOCK_S)
    else:
        sequence, first, count, offset = tl.program_id(0), tl.program_id(0) * share, share, 0
    if count > 0:
        live = tl.load(contexts + sequence) > 0
        entry = state_entry(table, rows, sequence)
        slot, position = tl.load(entry).to(tl.int64), tl.load(positions + first)
        kept = standing(position, tl.load(folded + slot * FOLDED_STRIDE), WIDTH)
        inside = (offset + place < count) & (channel < CHANNELS)
        wanted = (offset + place < tl.where(live, count, 0)) & (channel < CHANNELS)
        own = x + first.to(tl.int64) * X_STRIDE + channel
        own_history = history + slot * HISTORY_STRIDE + channel
        before = own_history + (kept + REACH) * CHANNELS

        wait(CHAINED and not RAGGED)
        newest = tl.load(own + (offset + place).to(tl.int64) * X_STRIDE, mask=wanted, other=0.0)
        taps = weight + channel * (REACH + 1)
        total = newest.to(tl.float32) * tl.load(taps + REACH, mask=channel < CHANNELS, other=0.0).to(tl.float32)
        for tap in tl.static_range(REACH):
            at = offset + place + (tap - REACH)
            value = inputs_at(own, before, at, wanted, position, X_STRIDE, CHANNELS)
            total += value.to(tl.float32) * tl.load(taps + tap, mask=channel < CHANNELS, other=0.0).to(tl.float32)
        token = (first + offset + place).to(tl.int64)
        tl.store(out + token * CHANNELS + channel, total * tl.sigmoid(total), mask=inside)

        if live & (offset == 0):
            lasting = (place < REACH) & (channel < CHANNELS)
            oldest = place - REACH
            if RAGGED:
                for save in tl.static_range(SAVES):
                    after = saved_after(entry, save, position)
                    due = lasting & (place < tl.where((after > 0) & (after <= count), REACH, 0))
                    inputs = inputs_at(own, before, oldest + after, due, position, X_STRIDE, CHANNELS)
                    target = history + saved_to(entry, save) * HISTORY_STRIDE + channel
                    tl.store(target + place * CHANNELS, inputs, mask=due)
                oldest += count
            window = inputs_at(own, before, oldest, lasting, position, X_STRIDE, CHANNELS)
            tl.debug_barrier()  # other threads read the rows that this one overwrites
            if not RAGGED:  # a round that does not fold stores the window where it was, and its inputs behind that
                own_history += tl.where(round_folds(position, kept, share, WIDTH), 0, kept) * CHANNELS
                tl.store(own_history + (REACH + place) * CHANNELS, newest, mask=inside)
            tl.store(own_history + place * CHANNELS, window, mask=lasting)


@triton.jit(do_not_specialize=["first_slot", "width", "ancestors_stride"])
def _convolve_beams(
    x: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    inputs: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    ancestors: tl.tensor,
    search_rows: tl.tensor,
    strides: tl.tensor,
    depths: tl.tensor,
    slots: tl.tensor,
    first_slot: tl.tensor,
    width: tl.tensor,
    ancestors_stride: tl.tensor,
    X_STRIDE: tl.constexpr,
    HISTORY_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    search = tl.program_id(2)
    beam = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    token = (search * width + beam).to(tl.int64)
    stride, depth = tl.load(strides + search), tl.load(depths + search)
    own = beam_entries(slots + search * width, first_slot, beam, width, stride, depth)
    live = (own > 0) & (channel < CHANNELS)
    lineage = ancestors + tl.load(search_rows + search).to(tl.int64) * ancestors_stride
    prompt = history + tl.load(state_entry(table, rows, search)).to(tl.int64) * HISTORY_STRIDE + channel

    newest = tl.load(x + token * X_STRIDE + channel, mask=live, other=0.0)
    taps = weight + channel * (REACH + 1)
    total = newest.to(tl.float32) * tl.load(taps + REACH, mask=channel < CHANNELS, other=0.0).to(tl.float32)
    for tap in tl.static_range(REACH):
        level = depth - 1 + (tap - REACH)
        entry = beam_entries(lineage + level * stride, first_slot, beam, width, stride, level + 1)
        new = tl.load(inputs + entry * CHANNELS + channel, mask=live & (entry > 0), other=0.0)
        shared = channel < tl.where((level < 0) & (depth > 0), CHANNELS, 0)
        old = tl.load(prompt + (REACH + level) * CHANNELS, mask=shared, other=0.0)
        value = new.to(tl.float32) + old.to(tl.float32)
        total += value * tl.load(taps + tap, mask=channel < CHANNELS, other=0.0).to(tl.float32)
    result = tl.where(live, total * tl.sigmoid(total), 0.0)
    tl.store(out + token * CHANNELS + channel, result, mask=(beam < width) & (channel < CHANNELS))
    tl.store(inputs + own * CHANNELS + channel, newest, mask=live)


def convolve(x: Tensor, weight: Tensor, history: Tensor, folded: Tensor, view: AttentionMetadata) -> Tensor:
    (tokens, channels), sequences, reach = x.shape, len(view.rows), weight.shape[2] - 1
    ragged, share = view.starts is not None, tokens // sequences
    tile = triton.next_power_of_2(max(BLOCK_TOKENS if ragged else share, reach))
    out = x.new_empty(x.shape)
    tiles = most_tiles(tokens, sequences, tile) if ragged else sequences
    _convolve[tiles, triton.cdiv(channels, BLOCK_CHANNELS)](
        x,
        weight,
        history,
        folded,
        out,
        view.page_table,
        view.rows,
        view.context,
        view.positions,
        view.starts,
        sequences,
        tokens,
        share,
        X_STRIDE=x.stride(0),
        HISTORY_STRIDE=history.stride(0),
        FOLDED_STRIDE=folded.stride(0),
        CHANNELS=channels,
        REACH=reach,
        WIDTH=history.shape[1] - reach,
        BLOCK_T=tile,
        BLOCK_C=BLOCK_CHANNELS,
        BLOCK_S=max(triton.next_power_of_2(sequences), 32) if ragged else 1,
        RAGGED=ragged,
        **chained(x.device),
        num_warps=4 if tile > 4 else 2,
    )
    return out


def convolve_beams(
    x: Tensor, weight: Tensor, history: Tensor, inputs: Tensor, view: AttentionMetadata, tails: Tails
) -> Tensor:
    assert view.branches is not None
    (tokens, channels), searches = x.shape, len(view.rows)
    width, out = tokens // searches, x.new_empty(x.shape)
    _convolve_beams[triton.cdiv(width, BLOCK_TOKENS), triton.cdiv(channels, BLOCK_CHANNELS), searches](
        *(x, weight, history, inputs, out, view.page_table, view.rows, *view.branches, *tails),
        *(width, view.branches.ancestors.stride(0)),
        *(x.stride(0), history.stride(0), channels, weight.shape[2] - 1, BLOCK_TOKENS, BLOCK_CHANNELS),
    )
    return out
