"""Speculation changes how many rounds an answer takes, and nothing else."""

import random
from collections import defaultdict
from unittest import mock

import pytest
import torch

from fusegraph.core.request import Sampling
from fusegraph.core.step_plan import PAGE_TOKENS
from fusegraph.errors import InvalidSettings
from fusegraph.runner.spec_decode.draft_model import ModelDrafter
from tests.support.engines import (
    CHEAP_PLATFORMS,
    Answer,
    advance,
    answer,
    drain,
    generate,
    greedy,
    random_prompts,
    start,
    submit,
)
from tests.support.oracle import assert_greedy, oracle_logits

PROMPTS = random_prompts([5, 16, 70, 31, 47])
FULL = greedy(40, ignore_eos=True)


def mtp(steps, max_steps=None):
    return {"steps": steps, "maxSteps": max_steps or steps}


@pytest.mark.parametrize("steps", [1, 4])
def test_a_draft_model_at_every_accept_length(model, near_model, platform, steps):
    answers = answer(start(model, platform, near_model, mtp=mtp(steps)), PROMPTS, FULL)
    assert_greedy(model, PROMPTS, [each.tokens for each in answers], 40)
    assert {run for each in answers for run in each.runs[2:-1]} == set(range(1, steps + 2))


def test_drafts_are_the_draft_models_own_greedy_tokens(model, near_model, platform):
    """A drafter that reads wrong state gives right answers too, only more slowly: so count what it must accept."""
    answers = answer(start(model, platform, near_model, mtp=mtp(3)), PROMPTS, FULL)
    for prompt, each in zip(PROMPTS, answers, strict=True):
        guessed = (oracle_logits(near_model, prompt, each.tokens).argmax(-1) == torch.tensor(each.tokens)).tolist()
        runs = [1, 1]  # the prefill's token, and a first round that has no drafts yet
        while (done := sum(runs)) < 40:
            runs.append(min([*guessed[done : done + 3], False].index(False) + 1, 40 - done))
        assert each.runs == runs


def test_ngram(tiny, platform):
    model = tiny(vocab_size=12)  # few tokens, so that it repeats itself
    prompts = random_prompts([5, 40, 17], vocab=12)
    engine = start(model, platform, mtp=mtp(3))
    assert_greedy(model, prompts, generate(engine, prompts, FULL), 40)
    status = engine.status()["mtp"]
    assert status["method"] == "Ngram"
    assert 0 < status["accepted"] < status["drafted"] < 3 * status["rounds"]  # a round without a match counts


def test_sampled_answers_are_those_without_speculation(model, near_model, platform):
    each = [Sampling(max_tokens=30, temperature=0.3, top_p=0.9, seed=seed, ignore_eos=True) for seed in range(5)]
    engine = start(model, platform, near_model, mtp=mtp(3))
    assert generate(engine, PROMPTS, each) == generate(start(model, platform), PROMPTS, each)
    assert engine.status()["mtp"]["accepted"] > 0


def test_an_end_inside_an_accepted_run(model, platform):
    engine, prompt = start(model, platform, model, mtp=mtp(4), limits={"maxContextTokens": 48}), PROMPTS[3]
    (whole,) = answer(engine, [prompt], greedy(None, ignore_eos=True))
    assert_greedy(model, [prompt], [whole.tokens], 17)
    assert whole.runs == [1, 1, 5, 5, 5]
    for count in range(1, 13):
        stop = whole.tokens[count - 1]
        each = [greedy(count, ignore_eos=True), greedy(None, ignore_eos=True, stop_token_ids=(stop,))]
        limited, stopped = answer(engine, [prompt] * 2, each)
        assert (limited.tokens, limited.finish) == (whole.tokens[:count], "length")
        assert (stopped.tokens, stopped.finish) == (whole.tokens[: whole.tokens.index(stop) + 1], "stop")


def test_the_draft_state_comes_from_the_prefix_cache_too(model, platform):
    engine = start(model, platform, model, mtp=mtp(3))
    (first,) = generate(engine, [PROMPTS[3]], greedy(34, ignore_eos=True))
    (second,) = answer(engine, [PROMPTS[3] + first], greedy(14, ignore_eos=True))
    assert (second.cached, second.runs) == (64, [1, 1, 4, 4, 4])


def test_steps_change_under_running_requests(model, platform):
    engine, answers = start(model, platform, model, mtp=mtp(0, 3)), defaultdict(Answer)
    ids = [submit(engine, prompt, greedy(70, ignore_eos=True)) for prompt in PROMPTS[:2]]
    for steps in (0, 3, 1, 0, 2):
        engine.set_steps(steps)
        for _ in range(5):
            advance(engine, answers)
        assert (engine.status()["mtp"]["steps"], answers[ids[0]].runs[-1]) == (steps, steps + 1)
    drain(engine, answers)
    assert_greedy(model, PROMPTS[:2], [answers[each].tokens for each in ids], 70)
    with pytest.raises(InvalidSettings, match=r"0 to maxSteps \(3\)"):
        engine.set_steps(4)


@pytest.mark.parametrize("rounds", [1, 16, 37])
@pytest.mark.parametrize(("prefill_tokens", "window"), [(32, None), (128, None), (32, 8)])
def test_a_draft_model_catches_up_after_rounds_without_drafts(tiny, platform, rounds, prefill_tokens, window):
    """The target is its own draft model, so every draft stands unless some KV is missing."""
    model = tiny("mistral", sliding_window=window)
    engine = start(model, platform, model, mtp=mtp(0, 3), limits={"maxPrefillTokens": prefill_tokens})
    prompts, answers = random_prompts([2, 5, 19]), defaultdict(Answer)
    ids = [submit(engine, prompt, greedy(80, ignore_eos=True)) for prompt in prompts]
    for _ in range(rounds):
        advance(engine, answers)
    engine.set_steps(3)
    drain(engine, answers)
    assert_greedy(model, prompts, [answers[each].tokens for each in ids], 80)
    missed = sum(len(prompt) + rounds for prompt in prompts)
    passes = 0 if window else missed // prefill_tokens
    for each in ids:
        assert set(answers[each].runs[rounds + passes + 3 : -1]) == {4}


def test_a_draft_model_does_not_run_without_drafts(model):
    engine = start(model, "eager", model, mtp=mtp(0, 3))
    with mock.patch.object(ModelDrafter, "_forward") as passes:
        assert_greedy(model, PROMPTS, generate(engine, PROMPTS, FULL), 40)
    passes.assert_not_called()


@pytest.mark.parametrize("sampling", ["Greedy", "Rejection"])
def test_a_draft_model_drafts_only_once_it_has_filled_the_pages_that_were_cached_without_it(model, platform, sampling):
    engine = start(model, platform, model, mtp=mtp(0, 3) | {"sampling": sampling}, limits={"maxPrefillTokens": 16})
    generate(engine, [PROMPTS[2]], greedy(1))
    for cache in engine._runner.decoder.drafter.caches:
        cache["kv"][PAGE_TOKENS:].normal_()  # an earlier owner's
    engine.set_steps(3)
    (got,) = answer(engine, [PROMPTS[2]], FULL)
    assert_greedy(model, [PROMPTS[2]], [got.tokens], 40)
    status = engine.status()["mtp"]
    assert (got.cached, got.runs[:5], set(got.runs[7:-1])) == (64, [1] * 5, {4})
    assert status["drafted"] - status["accepted"] <= 3  # the answer's end may cut the last round short


def test_a_draft_model_catches_up_with_more_rows_than_one_pass_takes(model, platform):
    limits = {"maxBatchSize": 40, "maxPrefillTokens": 512}
    engine = start(model, platform, model, mtp=mtp(0, 1), limits=limits, memory={"kvCacheMiB": 4})
    prompts, answers = random_prompts([3] * 40), defaultdict(Answer)
    ids = [submit(engine, prompt, greedy(14, ignore_eos=True)) for prompt in prompts]
    for _ in range(4):
        advance(engine, answers)
    engine.set_steps(1)
    drain(engine, answers)
    assert {run for each in ids for run in answers[each].runs[5:-1]} == {2}


@pytest.mark.parametrize("vocab", [200, 400])
def test_a_draft_whose_vocabulary_is_padded_differently(model, tiny, platform, vocab):
    engine = start(model, platform, tiny(vocab_size=vocab), mtp=mtp(2))
    assert_greedy(model, PROMPTS, generate(engine, PROMPTS, FULL), 40)


@pytest.mark.parametrize("rounds", [500, 10_000])
@pytest.mark.full
@pytest.mark.parametrize("platform", CHEAP_PLATFORMS)
def test_nothing_leaks_under_aborts_in_a_nearly_full_pool(tiny, platform, rounds):
    model = tiny(num_hidden_layers=1, head_dim=128, vocab_size=12)  # with its draft, 240 tokens in a MiB
    engine = start(model, platform, model, mtp=mtp(3) | {"sampling": "Rejection"}, limits={"maxContextTokens": None})
    chance, answers, open_ids = random.Random(0), defaultdict(Answer), []
    kinds = [{"temperature": 0}, {"frequency_penalty": 1, "logprobs": 2}, {"top_k": 3, "seed": 1}]
    while engine.status()["graphs"]["replays"] + engine.status()["graphs"]["eagerRuns"] < rounds:
        open_ids = [each for each in open_ids if answers[each].finish is None]
        if len(open_ids) < 6:
            prompt = [chance.randrange(3, 5)] * chance.randint(1, 60)
            open_ids.append(submit(engine, prompt, Sampling(150, ignore_eos=True, **chance.choice(kinds))))
        if chance.random() < 0.05:
            engine.abort(open_ids.pop(chance.randrange(len(open_ids))))
        advance(engine, answers)
    drain(engine, answers)
    status, scheduler = engine.status(), engine.scheduler
    assert status["mtp"]["rounds"] > rounds
    assert status["kv"]["preemptions"] > rounds / 100
    assert sorted(scheduler.batch.free_rows) == [1, 2, 3, 4]
    assert sorted(scheduler.pages.take(scheduler.blocks.total).by_group[0]) == list(range(1, 16))
