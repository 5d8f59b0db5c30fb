from itertools import accumulate

import pytest
import torch

from fusegraph.core.step_plan import PAGE_TOKENS, pages_for
from fusegraph.kernels import tuning
from fusegraph.kernels.attention import tiles
from fusegraph.kernels.attention.reference import AttentionMetadata, Branches
from fusegraph.kernels.ops import REFERENCE
from fusegraph.kernels.tuning import Attending, AttentionTile, Tuning

HEADS = [(9, 3, 64), (8, 2, 128), (2, 2, 24)]


def paged(target, contexts, kv_heads, dim, scratch=0):
    """Shuffled pages and rows. Every slot that is not in a context is NaN, so that reading one shows."""
    width = pages_for(max(contexts)) + 1
    table = 1 + torch.randperm((len(contexts) + 1) * width, generator=target.generator).view(-1, width)
    rows = 1 + torch.randperm(len(contexts), generator=target.generator)
    pool = target.random((table.numel() + 1) * PAGE_TOKENS + scratch, 2, kv_heads, dim)
    used = torch.zeros(len(pool), dtype=torch.bool)
    used[len(pool) - scratch :] = True
    for row, context in zip(rows, contexts, strict=True):
        at = torch.arange(context)
        used[table[row, at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS] = True
    pool[~used.to(pool.device)] = torch.nan
    return pool, (target.ints(table), target.ints(rows), target.ints(contexts))


def check(target, tokens, heads, pool, view):
    query = target.random(tokens, heads + 4, pool.shape[-1])[:, :heads]  # a slice, as of the QKV product
    before = pool.clone()
    expected = REFERENCE.attend(query.float(), pool.float(), view)
    assert expected.isfinite().all()
    target.assert_close(target.ops.attend(query, pool, view), expected)
    torch.testing.assert_close(pool, before, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS)
@pytest.mark.parametrize(
    ("contexts", "width"), [([333], 1), ([70, 0], 4), ([1, 64, 0, 65, 17, 130, 16, 2, 31], 1), ([150, 9, 0], 9)]
)
def test_decode_and_verify(target, heads, kv_heads, dim, contexts, width):
    pool, paging = paged(target, contexts, kv_heads, dim)
    positions = [max(context - width, 0) + offset for context in contexts for offset in range(width)]
    check(target, len(positions), heads, pool, AttentionMetadata(*paging, target.ints(positions)))


UNEQUAL = [[5, 700, 0, 40, 1, 3, 530, 2, 9], [0] * 8 + [1500]]


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(2, 1, 1), (10, 2, 7)])
@pytest.mark.parametrize(
    "contexts", [*UNEQUAL, pytest.param([30_000, *range(0, 900, 3), 8000], marks=pytest.mark.gpu)], ids=len
)
def test_long_contexts_among_short_ones_are_cut_into_parts(target, heads, kv_heads, width, contexts):
    pool, paging = paged(target, contexts, kv_heads, 16)
    positions = [max(context - width, 0) + offset for context in contexts for offset in range(width)]
    check(target, len(positions), heads, pool, AttentionMetadata(*paging, target.ints(positions)))


def mixed_step(target, chunks, contexts, width, tokens, kv_heads, dim):
    """The pool and the two views of a batch that begins with the chunks, and ends with a round."""
    pool, (table, rows, lengths) = paged(target, [start + count for start, count in chunks] + contexts, kv_heads, dim)
    positions = [start + offset for start, count in chunks for offset in range(count)]
    positions, own = target.ints(positions + [0] * (tokens - len(positions))), slice(len(chunks))
    starts = target.ints([0, *accumulate(count for _, count in chunks)])
    prompts = AttentionMetadata(table, rows[own], lengths[own], positions, starts=starts)
    positions = target.ints([max(context - width, 0) + offset for context in contexts for offset in range(width)])
    return pool, prompts, AttentionMetadata(table, rows[own.stop :].clone(), lengths[own.stop :].clone(), positions)


@pytest.mark.parametrize(("contexts", "width"), [([0, 0, 0, 0, 600, 0, 7], 2), ([0] * 9, 3), ([0] * 20 + [30, 5], 1)])
def test_a_round_s_padding_leaves_the_prompts_under_it_alone(target, contexts, width):
    pool, prompts, round = mixed_step(target, [(20, 9), (0, 17), (0, 0)], contexts, width, 32, 1, 16)
    query = target.random(32, 6, 16)[:, :2]
    expected = REFERENCE.attend_mixed(query.float(), pool.float(), prompts, round)
    torch.testing.assert_close(expected[:26], REFERENCE.attend(query.float(), pool.float(), prompts)[:26])
    torch.testing.assert_close(
        expected[26:], REFERENCE.attend(query[-len(round.positions) :].float(), pool.float(), round)[-6:]
    )
    target.assert_close(target.ops.attend_mixed(query, pool, prompts, round), expected)


def test_drafts_past_the_end_of_a_row_read_nothing_beyond_it(target):
    pool, paging = paged(target, [32], 3, 64)
    check(target, 4, 9, pool, AttentionMetadata(*paging, target.ints([30, 31, 32, 33])))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS[:2])
@pytest.mark.parametrize(("contexts", "length"), [([200], 1), ([5, 0, 70, 16, 33], 3)])
def test_private_tails(target, heads, kv_heads, dim, contexts, length):
    slots = len(contexts) * length
    pool, paging = paged(target, contexts, kv_heads, dim, scratch=slots)
    tail = len(pool) - 1 - torch.randperm(slots, generator=target.generator).view(-1, length)
    positions = target.ints([context + length - 1 for context in contexts])
    check(target, len(contexts), heads, pool, AttentionMetadata(*paging, positions, tail=target.ints(tail)))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS)
@pytest.mark.parametrize(
    ("chunks", "padding"), [([(0, 150)], 0), ([(140, 37), (0, 1), (64, 64), (15, 2), (0, 0), (0, 0)], 24)]
)
def test_ragged_prefill(target, heads, kv_heads, dim, chunks, padding):
    pool, paging = paged(target, [start + count for start, count in chunks], kv_heads, dim)
    positions = [start + offset for start, count in chunks for offset in range(count)] + [0] * padding
    starts = target.ints([0, *accumulate(count for _, count in chunks)])
    check(target, len(positions), heads, pool, AttentionMetadata(*paging, target.ints(positions), starts=starts))


def test_the_reference_is_plain_attention():
    generator = torch.Generator().manual_seed(0)
    pool, query = torch.randn(64, 2, 1, 8, generator=generator), torch.randn(1, 2, 8, generator=generator)
    table, row, context, position, tail = map(torch.tensor, ([[2, 1]], [0], [20], [17], [[60]]))
    key, value = pool[[*range(32, 48), 16, 17, 60], :, 0].unbind(1)
    expected = (query[0] @ key.T / 8**0.5).softmax(-1) @ value
    torch.testing.assert_close(
        REFERENCE.attend(query, pool, AttentionMetadata(table, row, context, position, tail=tail))[0], expected
    )


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS)
@pytest.mark.parametrize(
    ("contexts", "width", "strides", "depths"),
    [
        ([300], 4, [3], [9]),
        ([70, 0, 128], 16, [16, 1, 5], [2, 0, 7]),
        ([131], 72, [70], [2]),
        ([9, 65], 1, [1, 1], [1, 3]),
    ],
)
def test_beams_see_the_prompt_and_their_ancestors(target, heads, kv_heads, dim, contexts, width, strides, depths):
    scratch, tokens = 40, len(contexts) * width
    pool, pages = paged(target, contexts, kv_heads, dim, scratch)
    search_rows = 1 + torch.randperm(len(contexts), generator=target.generator)
    ancestors = torch.zeros(len(contexts) + 1, 2 * width + 40, dtype=torch.int32)  # slot 0 is NaN
    for search_row, stride, depth in zip(search_rows, strides, depths, strict=True):
        slots = torch.randint(scratch, (stride * depth,), generator=target.generator)
        ancestors[search_row, : stride * depth] = len(pool) - scratch + slots
    positions = target.ints(contexts).repeat_interleave(width)
    branches = Branches(*map(target.ints, (ancestors, search_rows, strides, depths)))
    check(target, tokens, heads, pool, AttentionMetadata(*pages, positions, branches=branches))


@pytest.mark.parametrize("tile", [AttentionTile(64, 32, 4, 3, 4, 168), AttentionTile(32, 128, 4, 2, 1)], ids=str)
def test_a_measured_tile_is_used_for_16_bit_types(target, monkeypatch, tile):
    measured = {Attending(kind, 24, 1): tile for kind in ("prefill", "beams", "decode")}
    monkeypatch.setattr(tuning, "of_device", lambda device: Tuning(False, {}, measured))
    query, pool = target.random(1, 2, 24), target.random(16, 2, 1, 24)
    if target.dtype == torch.float32:
        usual = AttentionTile(16, 16, 4, 2, 2)
        assert tiles.tile_for("prefill", query, pool, usual, 2) == usual
        return
    assert tiles.tile_for("prefill", query, pool, None, 2) == tile
    test_ragged_prefill(target, 4, 2, 24, [(140, 37), (0, 1), (64, 70), (32, 2), (0, 0)], 24)
    test_beams_see_the_prompt_and_their_ancestors(target, 4, 2, 24, [300, 0, 31], 40, [40, 1, 5], [2, 0, 3])
    test_decode_and_verify(target, 4, 2, 24, [333, 0], 4)
