"""What a lagging draft model is given to compute, and when."""

import itertools
from collections import deque
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusegraph.core.request import Request, Sampling
from fusegraph.scheduler import catch_up
from fusegraph.scheduler.connector import Loaded
from fusegraph.scheduler.scheduler import Scheduler
from tests.scheduler.device import CAPACITY, DENSE, HYBRID, WINDOWED, following
from tests.scheduler.drafting_device import DraftingDevice
from tests.scheduler.test_connector import Store

PROMPT = Random(0).choices(range(1, 50), k=70)


class Worker:
    def __init__(self, shape=DENSE, blocks=30, random=None, ahead=0, **more):
        capacity = replace(CAPACITY, eos_token_ids=(), max_sessions=2)
        self.scheduler = Scheduler(capacity, shape, blocks, drafter_lags=True, **more)
        self.device, self.ids = DraftingDevice(random or Random(0), shape), itertools.count()
        self.ahead, self.in_flight, self.heard = ahead, deque(), []

    def submit(self, prompt, count, session=None, **sampling):
        with self.scheduler.sessions.opening(session):
            self.scheduler.submit(Request(next(self.ids), prompt, Sampling(max_tokens=count, **sampling), session))

    def step(self, steps):
        if (plan := self.scheduler.plan(steps)) is not None:
            self.scheduler.launched(plan)
            self.in_flight.append(self.device.run(plan))
        if len(self.in_flight) > (self.ahead if plan else 0):
            self.heard += [token for each in self.scheduler.retire(self.in_flight.popleft()) for token in each.tokens]
        return plan

    def run(self, steps):
        plans, scheduler = [], self.scheduler
        while scheduler.running or scheduler.queued or scheduler.host.busy or self.in_flight:
            plans.append(self.step(steps))
        return [plan for plan in plans if plan]

    def ask(self, prompt, steps, count=20, **more):
        """Where the draft model began, and how many tokens it computed in passes of its own."""
        self.submit(prompt, count, **more)
        chunks = [chunk for plan in self.run(steps) for chunk in plan.catch_ups]
        return min((chunk.start for chunk in chunks), default=None), sum(chunk.count for chunk in chunks)


@given(
    random=st.randoms(use_true_random=True),
    shape=st.sampled_from([DENSE, HYBRID, WINDOWED]),
    more_blocks=st.integers(0, 12),
    ahead=st.integers(0, 2),
    host_blocks=st.sampled_from([0, 4, 60]),
    rests=st.sampled_from([0, 0.1, 0.5]),
)
def test_it_never_reads_kv_that_it_did_not_compute(random, shape, more_blocks, ahead, host_blocks, rests):
    blocks = shape.blocks_for(CAPACITY.max_context_tokens, CAPACITY.max_prefill_tokens) + more_blocks
    worker, steps = Worker(shape, blocks, random, ahead, host_blocks=host_blocks), 3
    texts = [random.choices(range(1, 50), k=70) for _ in range(3)]
    for _ in range(400):
        if random.random() < 0.15:
            held = [row["tokens"] for row in worker.device.rows.values()]
            prompt = random.choice(texts + held)[: random.choice([70, random.randint(1, 70)])]
            worker.submit(prompt, random.randint(1, 25), random.choice(["a", "b", None]))
        if worker.scheduler.running and random.random() < 0.03:
            worker.scheduler.abort(random.choice(list(worker.scheduler.batch.running)))
        if random.random() < rests:
            steps = 3 - steps
        worker.step(steps)
    worker.run(3)
    assert worker.heard


@pytest.mark.parametrize("shape", [DENSE, HYBRID, WINDOWED], ids=["attention", "recurrent", "windows"])
@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("host_blocks", [0, 60])
def test_while_every_step_drafts_it_keeps_up_with_every_prompt(shape, ahead, host_blocks):
    """A prefill worker hands over the draft model's KV, and drafts that the decode worker verifies."""
    worker, random = Worker(shape, 20, ahead=ahead, host_blocks=host_blocks), Random(0)
    texts = [random.choices(range(1, 50), k=90) for _ in range(6)]
    for _ in range(60):
        worker.submit(random.choice(texts)[: random.randint(1, 90)], random.randint(1, 2))
    plans = worker.run(3)
    assert any(plan.from_host for plan in plans) == bool(host_blocks)
    for plan in plans:
        assert not plan.behind
        assert [(each.row, each.start, each.count) for each in plan.catch_ups] == [
            (each.row, each.start, each.count) for each in plan.chunks
        ]


def test_it_computes_nothing_without_drafts_and_each_cached_page_once():
    worker = Worker()
    assert worker.ask(PROMPT, steps=0) == (None, 0)
    assert worker.ask(PROMPT, steps=3)[0] == 0
    assert worker.ask(PROMPT, steps=3) == (64, 6)


def test_the_pages_of_an_answer_that_it_drafted_for_are_not_computed_again():
    worker = Worker()
    worker.ask(PROMPT[:20], steps=3, count=45, session="talk")
    assert worker.ask([*PROMPT[:20], *worker.heard, 1], steps=3, session="talk") == (64, 2)


@pytest.mark.parametrize(("steps", "start"), [(0, 0), (3, 64)])
def test_the_host_cache_keeps_what_it_computed(steps, start):
    worker = Worker(host_blocks=10)
    worker.ask(PROMPT, steps)
    blocks = worker.scheduler.blocks
    for block in blocks.take(blocks.total):
        blocks.give_back(block)
    assert worker.ask(PROMPT, steps=3)[0] == start
    assert worker.scheduler.host.loaded_bytes > 0


@pytest.mark.parametrize(("steps_before", "start"), [(0, 0), (3, None)])
def test_a_load_brings_its_kv_for_all_but_the_cached_pages(steps_before, start):
    worker = Worker(connectors=[store := Store(first=None)])
    worker.ask(PROMPT[:40], steps_before, count=1)
    store.first = PROMPT[0]
    worker.submit(PROMPT, 12)
    worker.step(3)
    worker.device.load(store.loads[1])
    store.events.append(Loaded(1, [following(PROMPT)], cached_tokens=0, drafts=0))
    worker.scheduler.poll_connectors()
    assert min((chunk.start for plan in worker.run(3) for chunk in plan.catch_ups), default=None) == start


@pytest.mark.parametrize(("seed", "budgets"), [(None, [6, 12, 24]), (1, [24, 24, 24])])
def test_after_a_rest_the_budget_grows_and_the_shortest_gap_goes_first(monkeypatch, seed, budgets):
    monkeypatch.setattr(catch_up, "FIRST_BUDGET", 6)
    worker = Worker()
    worker.submit(PROMPT, 20, seed=seed)
    worker.submit([7], 20)
    while not (plan := worker.step(0)).round_rows or plan.chunks:
        pass
    long, short = plan.round_rows
    plans = [worker.step(3) for _ in budgets]
    assert [sum(chunk.count for chunk in plan.catch_ups) for plan in plans] == budgets
    assert [plan.behind for plan in plans[:2]] == [[long]] * 2
    assert plans[0].catch_ups[0].row == short
