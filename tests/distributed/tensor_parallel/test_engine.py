"""An engine whose ranks are processes answers as a single worker does."""

import os
from collections import defaultdict

import pytest

from fusegraph.core.request import Sampling
from fusegraph.errors import DoesNotFit, InvalidSettings
from fusegraph.runner.prefill import NARROW_TOKENS
from tests.distributed.tensor_parallel.on_ranks import Probe
from tests.distributed.tensor_parallel.ranks import GPUS, assert_in_step, running
from tests.support.beams import add_catalog, assert_beams, naive_search, rank_items, search, searching
from tests.support.checkpoints import with_native_head
from tests.support.engines import Answer, advance, answer, drain, generate, greedy, random_prompts, start, submit
from tests.support.features import with_tokenizer
from tests.support.oracle import assert_greedy

PROMPTS = random_prompts([5, 70, 17])
ITEMS = {(10, 20, 30), (10, 21, 31), (11, 20), (12, 22, 32)}
SPEC = {"mtp": {"steps": 2, "maxSteps": 2}, "beam": {"maxWidth": 4, "maxSteps": 4}}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return with_tokenizer(tiny("qwen3_5_moe_text", packed=True), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["tape", pytest.param("eager", marks=pytest.mark.full), GPUS])
def pair(request, model):
    with running(model, request.param, **SPEC) as (engine, probes):
        yield engine, probes
        assert_in_step(engine, probes)
        replayed = [each.get("replayPercent") for each in probes(Probe.graphs)]
        assert replayed == [None if request.param == "eager" else 100] * 2


def test_greedy_tokens(model, pair):
    engine, probes = pair
    assert_greedy(model, PROMPTS, generate(engine, PROMPTS, greedy(8, ignore_eos=True)), 8)
    assert_in_step(engine, probes)


def test_sampling_and_grammars(model, pair):
    engine, probes = pair
    each = [
        Sampling(max_tokens=8, temperature=0.8, top_p=0.9, seed=3, presence_penalty=0.5),
        greedy(12, regex="(ab|cd){4}[0-9]+"),
        Sampling(max_tokens=10, seed=1, regex="[a-c]{30}"),
    ]
    assert generate(engine, PROMPTS, each) == generate(start(model), PROMPTS, each)
    assert_in_step(engine, probes)


def test_beams(model, pair):
    (beams,) = search(pair[0], PROMPTS[:1], searching(4, 3))
    assert_beams(beams, naive_search(model, PROMPTS[0], searching(4, 3)))


def test_a_catalog_is_freed_on_all_ranks_in_the_middle_of_a_guided_round(model, pair, tmp_path):
    (engine, probes), answers = pair, defaultdict(Answer)
    add_catalog(engine, 1, ITEMS, tmp_path)
    with pytest.raises(InvalidSettings, match="taken"):
        add_catalog(engine, 1, ITEMS, tmp_path)
    guided = submit(engine, PROMPTS[0], greedy(16, regex="[a-c]{99}"))
    while not answers[guided].tokens:
        advance(engine, answers)
    searched = submit(engine, PROMPTS[2], searching(4, 4, catalog=1))
    engine.drop_catalog(1)
    assert min(probes(Probe.catalog_bytes)) > 0
    assert_beams(drain(engine, answers)[searched].beams, rank_items(model, PROMPTS[2], ITEMS))
    assert probes(Probe.catalog_bytes) == [0, 0]
    assert_in_step(engine, probes)


def test_a_catalog_that_one_rank_has_no_room_for_is_on_none(pair, tmp_path):
    engine, probes = pair
    probes(Probe.fill_up, probes(Probe.pid)[1])
    with pytest.raises(DoesNotFit, match="The catalog takes"):
        add_catalog(engine, 2, ITEMS, tmp_path)
    assert probes(Probe.catalog_bytes) == [0, 0]
    add_catalog(engine, 2, ITEMS, tmp_path)
    engine.drop_catalog(2)


def test_a_session(model, pair):
    engine, prompt, seen = pair[0], random_prompts([20], seed=5)[0], 0
    for more in random_prompts([3, 9], seed=6):
        request = submit(engine, prompt + more, greedy(5, ignore_eos=True), "a")
        each = drain(engine)[request]
        assert_greedy(model, [prompt + more], [each.tokens], 5)
        assert each.cached == seen
        prompt = prompt + more + each.tokens
        seen = len(prompt) - 1
    engine.close_session("a")


def test_a_refusal_on_any_rank_reaches_the_caller(pair):
    _, probes = pair
    pids = probes(Probe.pid)
    assert pids[0] == os.getpid() == probes.own.pid()
    for pid in pids:
        with pytest.raises(DoesNotFit, match=f"not on {pid}"):
            probes(Probe.refuse, pid, message=f"not on {pid}")
        assert probes(Probe.pid) == pids


@pytest.mark.parametrize("platform", [pytest.param("eager", marks=pytest.mark.full), GPUS])
@pytest.mark.parametrize("speculates", [False, True], ids=["plain", "speculating"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5_text"])
def test_two_ranks_give_a_single_workers_tokens(tiny, tmp_path, family, speculates, platform):
    model, prompts, spec = tiny(family, vocab_size=12), random_prompts([5, 70, 17, 33, 2], vocab=12), {}
    if speculates:
        spec = {"mtp": {"steps": 3}} | ({"draft": model} if family == "qwen3" else {})
        model = with_native_head(model, tmp_path) if family == "qwen3_5_text" else model
    # On a GPU an answer ends a step later, and so gives other rows their suffix drafts later.
    single = start(model, "cuda" if platform == "cuda" else "eager", **spec)
    expected = answer(single, prompts, greedy(24, ignore_eos=True))
    with running(model, platform, **spec) as (engine, probes):
        answers = answer(engine, prompts, greedy(24, ignore_eos=True))
        assert [each.tokens for each in answers] == [each.tokens for each in expected]
        assert_in_step(engine, probes)
        if speculates:
            assert engine.status()["mtp"]["accepted"] == single.status()["mtp"]["accepted"] > 0


@pytest.mark.parametrize("platform", [pytest.param("tape", marks=pytest.mark.full), GPUS])
def test_two_ranks_narrow_the_last_block_of_a_long_prefill(tiny, platform):
    model, prompts = tiny("qwen3_moe"), random_prompts([5, NARROW_TOKENS])
    limits = {"maxBatchSize": 3, "maxPrefillTokens": NARROW_TOKENS + 8, "maxContextTokens": 512}
    with running(model, platform, limits=limits) as (engine, probes):
        assert_greedy(model, prompts, generate(engine, prompts, greedy(3, ignore_eos=True)), 3)
        assert_in_step(engine, probes)


@pytest.mark.full
def test_four_ranks_that_sample_their_drafts_stay_in_step_through_evictions(tiny):
    model = tiny("qwen3", num_attention_heads=4)
    spec = {"draft": model, "mtp": {"sampling": "Rejection"}, "graphs": {"mode": "Separate", "maxEntries": 2}}
    spec["limits"] = {"maxBatchSize": 2, "maxPrefillTokens": 32, "maxContextTokens": 128}
    with running(model, "tape", ranks=4, **spec) as (engine, probes):
        tokens = generate(engine, PROMPTS, [greedy(12, ignore_eos=True), *[Sampling(12, ignore_eos=True)] * 2])
        assert_greedy(model, PROMPTS[:1], tokens[:1], 12)
        assert_in_step(engine, probes)
        assert engine.status()["mtp"]["accepted"] > 0
        assert min(each["misses"] for each in probes(Probe.graphs)) > 0
