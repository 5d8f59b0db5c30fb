"""How the cache groups share the pool's blocks, and what sliding windows hold of it."""

from dataclasses import replace
from random import Random

import pytest

from fusegraph.core.cache_groups import FULL_ATTENTION
from fusegraph.core.pool_shape import Cut, PoolShape
from fusegraph.core.request import Request, Sampling
from fusegraph.scheduler.blocks import Blocks
from fusegraph.scheduler.page_pool import PagePool, WholeBlockPool
from fusegraph.scheduler.scheduler import Scheduler
from tests.scheduler.device import CAPACITY, HYBRID, WINDOWED, Device, run

LONG = replace(CAPACITY, eos_token_ids=(), max_context_tokens=400, max_batch_size=16, max_sessions=1)


def start(shape, blocks, capacity=LONG):
    return Scheduler(capacity, shape, blocks), Device(Random(0), shape)


def prompt_of(length, seed=0):
    return Random(seed).choices(range(1, 50), k=length)


def cached(pages, keys):
    taken = pages.take(len(keys))
    for page, key in zip(taken, keys, strict=True):
        pages.publish(page, key)
    pages.release(taken)


def test_the_cache_evicts_the_end_of_the_least_recently_used():
    pages = PagePool(Blocks(4), Cut())
    cached(pages, [b"a1", b"a2"])
    cached(pages, [b"b1", b"b2"])
    pages.hold(used := [pages.find(b"a1"), pages.find(b"a2")])
    pages.release(used)
    pages.take(1)
    assert [key for key in (b"a1", b"a2", b"b1", b"b2") if pages.find(key) is None] == [b"b2"]


@pytest.mark.parametrize("seed", range(5))
def test_the_pool_of_whole_blocks_does_what_the_general_one_does(seed):
    def history(make):
        draw, blocks, held, keys = Random(seed), Blocks(12), [], [bytes([each]) for each in range(20)]
        pages = make(blocks)
        for _ in range(500):
            tag = draw.choice([None, "a", "b"])
            match draw.randrange(5):
                case 0:
                    held.append(pages.take(min(draw.randrange(5), blocks.free)))
                    for page in held[-1][: draw.randrange(5)]:
                        pages.publish(page, draw.choice(keys), tag)
                case 1:
                    found = [page for key in draw.sample(keys, 3) if (page := pages.find(key))]
                    yield pages.blocks_needed(2, found)
                    pages.reuse(found, tag)
                    held.append(found)
                case 2 | 3 if held:
                    pages.release(held.pop(draw.randrange(len(held))))
                case _:
                    pages.forget("a")
            yield list(held), list(map(pages.find, keys)), blocks.free, blocks.blank, pages.spare, pages.tags.all

    assert list(history(WholeBlockPool)) == list(history(lambda blocks: PagePool(blocks, Cut())))


def test_a_group_takes_the_block_that_another_has_cached_the_longest():
    blocks = Blocks(2)
    one, other = PagePool(blocks, Cut(2, 6)), PagePool(blocks, Cut())
    cached(one, [b"a", b"b"])
    cached(one, [b"c"])
    assert other.take(1) == [1]
    assert [one.find(key) for key in (b"a", b"b", b"c")] == [None, None, 12]


def test_short_requests_fill_a_block_together():
    blocks = Blocks(5)
    pages = PagePool(blocks, Cut(10, 10))
    for turn in range(6):
        cached(pages, [bytes([turn, index]) for index in range(3)])
    assert blocks.blank == 3


def test_a_long_answer_among_short_requests_does_not_tie_up_every_block():
    blocks = Blocks(40)
    pages, long_answer = PagePool(blocks, Cut(50, 50)), []
    for turn in range(100):
        long_answer += pages.take(1)
        cached(pages, [bytes([turn, index]) for index in range(49)])
    assert blocks.free >= 18


@pytest.mark.parametrize(("length", "at_once"), [(10, 11), (130, 4)])
def test_a_hybrids_batch_is_limited_by_what_its_sequences_hold(length, at_once):
    """20 blocks, of which a sequence takes one for its state, and a third for each page and for the next."""
    scheduler, device = start(HYBRID, 20, replace(LONG, max_prefill_tokens=2000))
    for id in range(16):
        scheduler.submit(Request(id, prompt_of(length, id), Sampling(max_tokens=4)))
    scheduler.retire(device.run(scheduler.plan(0)))
    scheduler.plan(0)
    assert at_once <= scheduler.running <= at_once + 1


def test_a_hybrids_prompt_is_one_chunk_that_saves_its_states_on_the_way():
    scheduler, device = start(HYBRID, 20, replace(LONG, max_prefill_tokens=200))
    shared = prompt_of(70)
    for id, saved_at in enumerate([[112], [64, 112]]):
        scheduler.submit(Request(id, shared + prompt_of(60, id + 1), Sampling(max_tokens=1)))
        plan = scheduler.plan(0)
        assert [chunk.count for chunk in plan.chunks] == [130]
        assert [save.position for save in plan.state_writes[0].saves] == saved_at
        scheduler.retire(device.run(plan))
    assert run(scheduler, device, Request(2, [*shared, 1], Sampling(max_tokens=1)))[0].cached_tokens == 64


def test_a_sequence_holds_only_its_window_and_its_chunk():
    scheduler, device = start(WINDOWED, least := WINDOWED.blocks_for(400, 24))
    held = []

    def record(outputs):
        held.append([pool.held for pool in scheduler.pages.pools])

    run(scheduler, device, Request(0, prompt_of(300), Sampling(max_tokens=100)), until=record)
    full, window = zip(*held, strict=True)
    assert (least, max(full), max(window), max(window[-100:]), scheduler.batch.preemptions) == (19, 25, 5, 3, 0)


def test_a_hit_ends_where_the_window_is_still_cached():
    scheduler, device = start(WINDOWED, 60)
    prompt = prompt_of(200)
    run(scheduler, device, Request(0, prompt, Sampling(max_tokens=1)))
    scheduler.submit(Request(1, prompt, Sampling(max_tokens=1)))
    _, window = scheduler.pages.pools
    window.discard(list(scheduler._waiting.queue.peek().keys(10, 11)))
    assert run(scheduler, device)[0].cached_tokens == 160


@pytest.mark.parametrize(("kept", "reused"), [(150, 149), (100, 0)], ids=["grown", "edited before its window"])
def test_a_session_resumes_only_where_it_has_the_window(kept, reused):
    scheduler, device = start(WINDOWED, 60)
    prompt = prompt_of(100)
    outputs = run(scheduler, device, Request(0, prompt, Sampling(max_tokens=50), "talk"))
    for block in scheduler.blocks.take(scheduler.blocks.free):  # evicts what no session holds
        scheduler.blocks.give_back(block)
    history = prompt + [token for each in outputs for token in each.tokens]
    (output,) = run(scheduler, device, Request(1, [*history[:kept], 0, 0], Sampling(max_tokens=1), "talk"))
    assert output.cached_tokens == reused


def test_a_sequence_whose_cached_pages_lie_in_every_block_starts_without_them():
    shape = PoolShape(1, {FULL_ATTENTION: Cut(6, 6)}, recurrent=True)
    scheduler, device = start(shape, 3, replace(LONG, max_context_tokens=96))
    prompt = prompt_of(40)
    scheduler.submit(Request(0, prompt, Sampling(max_tokens=1)))
    (pages,), keys = scheduler.pages.pools, list(scheduler._waiting.queue.peek().keys(0, 2))
    taken, slot = pages.take(12), scheduler.states.take()
    for page, key in zip(taken[::6], keys, strict=True):
        pages.publish(page, key)
    scheduler.states.publish(scheduler.states.snapshot(slot, 32), keys[1], None)
    pages.release(taken)
    scheduler.states.release_slot(slot)
    assert run(scheduler, device)[0].cached_tokens == 0
