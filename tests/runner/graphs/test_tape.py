"""The tape must fail wherever a CUDA graph would, or the engine's tests on it prove nothing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusegraph.core import buckets
from tests.support.tape import NotCapturable, TapeBackend


def record(work, tape=None):
    tape = tape or TapeBackend()
    return tape.record(tape.new_pool(), [work])


def test_replay_sees_buffers_but_neither_python_numbers_nor_rebinding():
    source, out = torch.ones(2), torch.zeros(2)
    names = {"source": source, "factor": 2}
    replay = record(lambda: out.copy_((names["source"] * names["factor"]).view(1, 2)[0]))
    source.fill_(5)
    names.update(source=torch.zeros(2), factor=3)
    replay()
    assert out.tolist() == [10, 10]


def test_a_result_left_in_the_pool_is_lost():
    source, kept = torch.ones(2), []
    record(lambda: kept.append(source + 1))()
    assert kept[0].isnan().all()


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0]),
        lambda x: int(x[0]),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.cpu(),
        lambda x: torch.tensor([1, 2]),
        lambda x: x[[0, 1]],
    ],
)
def test_what_needs_the_host_is_refused(work):
    x = torch.ones(2)
    with pytest.raises(NotCapturable):
        record(lambda: work(x))


def test_a_kernel_reads_its_tensors_anew_at_each_replay():
    tape, count, out = TapeBackend(), torch.tensor(1), torch.zeros(1)
    kernel = tape.kernel(lambda count: torch.tensor([sum(range(int(count)))]))
    replay = record(lambda: out.copy_(kernel(count)), tape)
    count.fill_(5)
    replay()
    assert out.tolist() == [10]


@given(st.sampled_from([buckets.ROWS, buckets.TOKENS]), st.integers(1, 65536), st.data())
def test_every_size_takes_the_smallest_bucket_that_holds_it(ladder, largest, data):
    sizes = buckets.buckets(ladder, largest)
    size = data.draw(st.integers(1, largest))
    assert max(sizes) == largest
    assert buckets.fit(sizes, size) == min(bucket for bucket in sizes if bucket >= size)
