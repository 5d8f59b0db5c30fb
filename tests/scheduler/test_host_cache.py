"""The cache in host memory, against the model of the device."""

from dataclasses import replace
from random import Random

import pytest

from fusegraph.core.limits import MIB
from fusegraph.core.request import Caller, Request, Sampling
from fusegraph.scheduler.host_cache import LOAD_BYTES, STORE_BYTES
from fusegraph.scheduler.scheduler import Scheduler
from tests.scheduler.device import CAPACITY, DENSE, HYBRID, WINDOWED, Device, run

PROMPT = Random(0).choices(range(1, 50), k=90)
ONE = Sampling(max_tokens=1)


class Worker:
    def __init__(self, shape, blocks=20, host_blocks=40):
        capacity = replace(CAPACITY, eos_token_ids=(), max_sessions=2)
        self.scheduler = Scheduler(capacity, shape, blocks, host_blocks=host_blocks)
        self.device = Device(Random(0), shape)

    def cached(self, prompt=PROMPT, tag=None, **caller):
        request = Request(0, prompt, ONE, tag, caller=Caller(tag=tag, **caller))
        return run(self.scheduler, self.device, request)[0].cached_tokens

    def step(self):
        plan = self.scheduler.plan(0)
        self.scheduler.retire(self.device.run(plan))
        return plan

    def clear_device(self):
        blocks = self.scheduler.blocks
        while self.scheduler.sessions.evict():
            pass
        for block in blocks.take(blocks.total):
            blocks.give_back(block)


@pytest.fixture(params=[DENSE, HYBRID, WINDOWED], ids=["attention", "recurrent", "windows"])
def shape(request):
    return request.param


@pytest.mark.parametrize(("host_blocks", "cached"), [(40, 80), (0, 0)])
def test_what_the_device_evicted_comes_back(shape, host_blocks, cached):
    worker = Worker(shape, host_blocks=host_blocks)
    worker.cached(tag="talk")
    worker.clear_device()
    assert worker.cached([*PROMPT, 1], tag="talk") == cached


def test_it_belongs_to_a_key_and_a_salt(shape):
    worker = Worker(shape)
    worker.cached(key="a")
    worker.clear_device()
    assert [worker.cached(key="b"), worker.cached(key="a", cache_salt="b"), worker.scheduler.host.loaded_bytes] == [
        0
    ] * 3


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "yet to be stored"])
def test_a_reset_session_leaves_nothing_there(shape, stored):
    worker = Worker(shape)
    request = Request(0, PROMPT, ONE, "talk", caller=Caller(tag="talk"))
    run(worker.scheduler, worker.device, request, until=lambda outputs: outputs and not stored)
    assert worker.scheduler.host.busy != stored
    worker.scheduler.sessions.reset("talk")
    worker.scheduler.forget("talk")
    assert not worker.scheduler.host.busy and worker.scheduler.host.tier.blocks.blank == 40
    assert worker.cached() == 0


def test_a_request_whose_logits_are_nan_leaves_nothing_there(shape):
    worker = Worker(shape)
    scheduler = worker.scheduler
    run(scheduler, worker.device, Request(0, PROMPT, Sampling(max_tokens=6)), until=lambda outputs: len(outputs) == 3)
    assert scheduler.host.stored_bytes > 0 and scheduler.fail(scheduler.sequence(0))
    assert scheduler.host.tier.blocks.blank == 40


def test_the_least_recently_used_prompt_goes_first():
    worker = Worker(DENSE, host_blocks=10)
    first, second, third = ([token, *PROMPT] for token in (1, 2, 3))
    for prompt in (first, second, first, third):
        worker.cached(prompt)
    worker.clear_device()
    assert [worker.cached(prompt) for prompt in (first, third, second)] == [80, 80, 0]


def test_a_step_moves_a_bounded_amount_while_the_others_go_on():
    worker = Worker(replace(DENSE, block_bytes=100 * MIB))
    scheduler = worker.scheduler
    run(scheduler, worker.device, Request(0, PROMPT, ONE), until=lambda outputs: outputs)
    assert STORE_BYTES < 100 * MIB and [len(worker.step().to_host[0].host) for _ in range(5)] == [1] * 5
    worker.clear_device()
    scheduler.submit(Request(1, [7], Sampling(max_tokens=10)))
    worker.step()
    scheduler.submit(Request(2, PROMPT, ONE))
    plans = [worker.step() for _ in range(3)]
    assert [sum(len(move.host) for move in plan.from_host) for plan in plans] == [2, 2, 0]
    assert LOAD_BYTES // (100 * MIB) == 2 and all(plan.round_rows for plan in plans)
    assert [chunk.start for chunk in plans[-1].chunks] == [64]  # one more page is not worth another step


def test_a_preempted_request_resumes_from_it():
    worker = Worker(DENSE)
    scheduler = worker.scheduler
    run(scheduler, worker.device, Request(0, PROMPT[:40], Sampling(max_tokens=50)), until=lambda got: len(got) == 30)
    scheduler.batch.preempt(scheduler.sequence(0))
    withheld = [scheduler.batch.free_rows.pop() for _ in range(CAPACITY.max_batch_size)]
    assert worker.step().to_host
    worker.clear_device()
    scheduler.batch.free_rows += withheld
    assert worker.step().from_host and [chunk.start for chunk in worker.step().chunks] == [64]
