import pytest
import torch

from fusegraph.core.step_plan import NO_TOKEN, NOT_DRAFTED
from fusegraph.kernels.ops import REFERENCE
from fusegraph.kernels.step import reference as rounds
from fusegraph.kernels.step.reference import RowTable

ROWS, POSITIONS, VOCAB = 48, 80, 30

pytestmark = pytest.mark.parametrize(
    "target",
    [("cpu", torch.int32), pytest.param(("cuda", torch.int32), marks=pytest.mark.gpu)],
    ids=["interpreted", "cuda"],
    indirect=True,
)


def random_table(target, width):
    """Rows that are dead, about to reach their limit, or stop at one of their tokens. Row 0 is padding."""

    def draw(low, high, *shape):
        return torch.randint(low, high, shape, generator=target.generator, dtype=torch.int32)

    length, stop_ids = draw(1, 50, ROWS), torch.full((ROWS, 33), -1, dtype=torch.int32)
    stop_ids[:, -1] = draw(0, VOCAB, ROWS)
    table = RowTable(
        tokens=draw(0, VOCAB, ROWS, POSITIONS),
        page_table=draw(1, 1000, ROWS, POSITIONS // 16),
        length=length,
        limit=length + draw(1, 4 * width, ROWS),
        live=draw(0, 8, ROWS).clamp(max=1),
        drafted=draw(NOT_DRAFTED, 2 * width, ROWS),
        stop_ids=stop_ids,
        marks=draw(0, 3, ROWS, VOCAB),
    )
    table.live[0], table.drafted[0] = 0, NOT_DRAFTED
    ids = [*(torch.randperm(ROWS - 1, generator=target.generator)[:40] + 1).tolist(), 0, 0]
    return RowTable(*map(target.ints, table)), target.ints(ids)


def lists(tensors):
    return [each.tolist() for each in tensors]


@pytest.mark.parametrize("width", [1, 4, 10])
def test_a_window_equals_the_reference(target, width):
    table, ids = random_table(target, width)
    cursor = target.ops.locate(table, ids)
    assert lists(cursor) == lists(REFERENCE.locate(table, ids))
    assert lists(target.ops.read_window(table, cursor, width)) == lists(REFERENCE.read_window(table, cursor, width))


@pytest.mark.parametrize(("width", "flags"), [(1, True), (4, False), (9, False)])
def test_a_commit_equals_the_reference(target, width, flags):
    table, ids = random_table(target, width)
    cursor = REFERENCE.locate(table, ids)
    chosen = REFERENCE.read_window(table, cursor, width + 1).token_ids.view(len(ids), -1)[:, 1:]
    wrong = torch.rand(chosen.shape, generator=target.generator).to(target.device) < 0.1
    chosen = (chosen + (wrong & (ids > 0)[:, None])) % VOCAB
    outcomes = []
    for ops in (REFERENCE, target.ops):
        own, results = RowTable(*(each.clone() for each in table)), target.ints([[-7] * (width + 5)] * ROWS)
        count = ops.commit(own, ids, chosen, cursor.end > 0 if flags else cursor.end, results)
        outcomes.append(lists([count, results, *own]))
    assert outcomes[1] == outcomes[0]
    assert set(count.tolist()) >= set(range(min(width, 4) + 1))
    assert 0 < own.live.sum() < table.live.sum()


@pytest.mark.parametrize("size", [1, 7, 17])
def test_blocks_equal_the_reference(target, size):
    table, ids = random_table(target, size)
    arguments = table, REFERENCE.locate(table, ids), size, VOCAB + 3, 5000
    assert lists(target.ops.read_blocks(*arguments)) == lists(REFERENCE.read_blocks(*arguments))


@pytest.mark.parametrize(("steps", "rated"), [(1, True), (7, False), (16, True)])
def test_drafts_are_written_as_by_the_reference(target, steps, rated):
    table, ids = random_table(target, steps)
    drafts = torch.randint(VOCAB, (len(ids), steps), generator=target.generator) * (ids > 0).cpu()[:, None]
    chances = (0.5 ** (drafts % 3)).to(target.device) if rated else None
    outcomes = []
    for ops in (REFERENCE, target.ops):
        own, confidence = RowTable(*(each.clone() for each in table)), torch.full((ROWS, 16), 7.0, device=target.device)
        ops.write_drafts(own, ids, target.ints(drafts), chances, confidence)
        outcomes.append(lists([confidence, *own]))
    assert outcomes[1] == outcomes[0]
    assert (confidence != 7).any() == rated


def test_a_window_holds_no_token_that_an_earlier_request_left(target):
    fields = [[[1, 2, 3, 9, 9]] * 2, [[1]] * 2, [2, 2], [7, 7], [1, 1], [1, NOT_DRAFTED], [[5]] * 2, [[0]] * 2]
    table = RowTable(*map(target.ints, fields))
    window = target.ops.read_window(table, target.ops.locate(table, target.ints([0, 1])), 4)
    assert window.token_ids.tolist() == [2, 3, 3, 3, 2, 2, 2, 2]


def test_no_token_ends_a_row_and_is_reported_but_not_stored(target):
    for ops in (target.ops, REFERENCE):
        fields = [[[9, 9, 3, 3, 5]], [[1]], [2], [7], [1], [2], [[5]], [[0] * 6]]
        table, results = RowTable(*map(target.ints, fields)), target.ints([[0] * 5])
        ops.commit(table, target.ints([0]), target.ints([[3, NO_TOKEN, NO_TOKEN]]), target.ints([7]), results)
        assert lists([results, table.tokens, table.live]) == [[[2, 2, 3, NO_TOKEN, NO_TOKEN]], [[9, 9, 3, 0, 0]], [0]]


def test_a_stop_token_among_right_drafts_is_the_last_and_a_repeated_token_is_counted_twice(target):
    fields = [[[9, 9, 3, 3, 5, 6, 0]], [[1]], [2], [7], [1], [4], [[5, -1]], [[0] * 10]]
    table, results = RowTable(*map(target.ints, fields)), target.ints([[0] * 7])
    count = target.ops.commit(table, target.ints([0]), target.ints([[3, 3, 5, 6, 7]]), target.ints([7]), results)
    assert lists([count, table.length, table.live, table.drafted]) == [[3], [5], [0], [NOT_DRAFTED]]
    assert table.marks.tolist() == [[0, 0, 0, 2, 0, 1, 0, 0, 0, 0]]
    assert results[0, [rounds.RESULT_COUNT, rounds.RESULT_DRAFTED]].tolist() == [3, 4]
