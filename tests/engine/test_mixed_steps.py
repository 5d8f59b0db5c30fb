"""Prompts and running answers share one forward pass, and no answer can tell."""

from collections import defaultdict
from itertools import product

import pytest

from fusegraph.core import token_budget
from fusegraph.core.beam_params import Search
from fusegraph.core.draft_counts import DraftCounts
from fusegraph.core.request import Sampling
from fusegraph.core.settings import BeamLimits
from fusegraph.core.token_budget import TokenBudget
from fusegraph.runner.graphs.capture_sizes import CaptureSizes
from tests.support.engines import (
    CHEAP_PLATFORMS,
    GRAPH_PLATFORMS,
    Answer,
    advance,
    answer,
    drain,
    greedy,
    random_prompts,
    start,
    submit,
)
from tests.support.mixed_steps import mixed, staggered
from tests.support.oracle import assert_greedy

FULL = greedy(14, ignore_eos=True)
MTP = {"steps": 2, "maxSteps": 2}


@pytest.mark.parametrize("platform", ["eager", *GRAPH_PLATFORMS])
def test_a_step_with_prompts_and_answers_reads_the_weights_once(model, platform):
    engine, answers = start(model, platform), defaultdict(Answer)
    prompts = random_prompts([5, 9, 150])
    ids = [submit(engine, prompt, FULL) for prompt in prompts[:2]]
    advance(engine, answers)
    ids.append(submit(engine, prompts[2], FULL))

    def launches():
        graphs = engine.status()["graphs"]
        return graphs["replays"] + graphs["eagerRuns"]

    for left in (150 - 62, 150 - 2 * 62, 0):  # two of the 64 tokens are the round's
        before = launches()
        advance(engine, answers)
        assert (launches() - before, engine.scheduler.sequence(ids[2]).unscheduled) == (1, left)
    drain(engine, answers)
    assert_greedy(model, prompts, [answers[each].tokens for each in ids], 14)
    assert engine.status()["graphs"].get("replayPercent", 100) == 100


@pytest.mark.parametrize("platform", GRAPH_PLATFORMS)
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5", pytest.param("qwen3_moe", marks=pytest.mark.full)])
def test_the_rounds_padding_may_lie_over_a_prompt(tiny, architecture, platform):
    """Eight rows of three tokens are captured, and one or two are real, beside a chunk that fills the step."""
    folder, prompts = tiny(architecture), random_prompts([7, 130, 61, 58])
    engine = start(folder, platform, mtp=MTP, limits={"maxBatchSize": 8}, memory={"kvCacheMiB": 4})
    answers, shapes = staggered(engine, prompts, [FULL] * 4)
    assert {(shape.tokens, shape.round.tokens) for shape in mixed(shapes)} == {(64, 24)}
    assert_greedy(folder, prompts, [each.tokens for each in answers], 14)


@pytest.mark.parametrize("platform", CHEAP_PLATFORMS)
def test_the_last_block_runs_on_the_round_and_the_chunks_ends(model, platform, monkeypatch):
    monkeypatch.setattr(token_budget, "SPREAD", 1)  # only a large step is narrowed
    prompts = random_prompts([7, 20, 300, 480])
    limits = {"maxPrefillTokens": 512, "maxContextTokens": 512}
    engine = start(model, platform, mtp=MTP, limits=limits, memory={"kvCacheMiB": 4})
    answers, shapes = staggered(engine, prompts, [FULL] * 4)
    assert type(engine._runner.decoder.prompt_pass).__name__ == "NarrowingPass"
    assert max(shape.tokens for shape in mixed(shapes)) > 480
    assert_greedy(model, prompts, [each.tokens for each in answers], 14)


@pytest.mark.parametrize("platform", GRAPH_PLATFORMS)
@pytest.mark.parametrize("mode", ["Fused", pytest.param("Separate", marks=pytest.mark.full)])
def test_every_request_feature_gives_what_it_gives_alone(model, near_model, platform, mode):
    each = [
        greedy(20, regex="[a-z]{20}", logprobs=2),
        Sampling(max_tokens=20, seed=3, top_k=9, frequency_penalty=0.5, ignore_eos=True, logprobs=1),
        Sampling(max_tokens=3, beam=Search(4)),
        greedy(12, regex="[0-9]{12}"),
        greedy(6, prompt_logprobs=1, ignore_eos=True),
        FULL,
    ]
    prompts = random_prompts([6, 33, 40, 70, 20, 50])
    engine = start(model, platform, near_model, mtp=MTP, graphs={"mode": mode}, limits={"maxBatchSize": 6})
    together, shapes = staggered(engine, prompts, each, sessions=[None] * 5 + ["chat"])
    assert len(mixed(shapes)) >= 5 and engine.status()["mtp"]["accepted"] > 0

    idle = start(model, "eager")
    for prompt, sampling, got in zip(prompts, each, together, strict=True):
        [alone] = answer(idle, [prompt], sampling)
        assert (got.tokens, got.finish, got.error) == (alone.tokens, alone.finish, None)
        assert [beam.tokens for beam in got.beams or []] == [beam.tokens for beam in alone.beams or []]
        assert [one.chosen for one in got.logprobs] == pytest.approx([one.chosen for one in alone.logprobs], abs=1e-4)


@pytest.mark.parametrize("platform", CHEAP_PLATFORMS)
def test_a_preempted_sequence_is_computed_again_beside_the_others(tiny, platform):
    model, prompts = tiny("qwen3", head_dim=128), random_prompts([30, 31, 32, 33, 34])  # 240 tokens in a MiB
    engine = start(model, platform, mtp=MTP, limits={"maxContextTokens": None})
    answers, shapes = staggered(engine, prompts, [greedy(60, ignore_eos=True)] * 5)
    assert engine.status()["kv"]["preemptions"] > 0 and len(mixed(shapes)) > 4
    assert_greedy(model, prompts, [each.tokens for each in answers], 60)


def test_a_round_that_would_crowd_the_prompts_out_has_its_own_pass(model):
    prompts = random_prompts([4, 4, 4, 40])
    engine = start(model, mtp=MTP, limits={"maxPrefillTokens": 16})
    answers, shapes = staggered(engine, prompts, [FULL] * 4)
    assert {shape.rows for shape in mixed(shapes)} <= {1, 2} and max(shape.tokens for shape in shapes) == 16
    assert_greedy(model, prompts, [each.tokens for each in answers], 14)


@pytest.mark.parametrize(
    ("batch", "prefill", "max_steps"), [(256, 4096, 0), (256, 4096, 4), (1024, 16384, 8), (3, 5, 2), (8, 1, 0)]
)
def test_every_planned_mixed_step_has_a_captured_shape(batch, prefill, max_steps):
    budget = TokenBudget(prefill, speculates=max_steps > 0)
    shapes = CaptureSizes(batch, budget, DraftCounts(max_steps), BeamLimits(), padded=True)
    captured = set(shapes.all)
    for rows, steps in product(range(1, batch + 1, 1 + batch // 100), range(max_steps + 1)):
        own = rows * (steps + 1)
        most = budget.for_prompts(own, backlog=10**6)
        assert 0 < most <= prefill
        for tokens in (1, (most + 1) // 2, most):
            if (shape := shapes.mixed(tokens, 1, rows, steps)) is None:
                assert own > budget.max_round_tokens
                continue
            assert shape in captured
            assert shape.rows >= rows and prefill >= shape.tokens >= max(tokens + own, shape.round.tokens)


def test_waiting_prompts_are_spread_over_rounds_in_steps_that_need_no_padding():
    def sizes(budget, rows):
        return [rows + budget.for_prompts(rows, backlog) for backlog in (1, 512, 1500, 6000, 20_000)]

    assert sizes(TokenBudget(4096), 32) == [256, 384, 896, 2048, 2048]
    assert sizes(TokenBudget(4096), 256) == [384, 640, 1024, 2048, 2048]
    assert sizes(TokenBudget(4096, speculates=True), 256) == [512, 768, 1024, 2048, 2048]
    assert sizes(TokenBudget(4096, sparsity=4), 32) == [1024, 1024, 1024, 2048, 2048]


@pytest.mark.parametrize(("family", "sizes"), [("llama", [384, 218]), ("qwen3_moe", [601])])
def test_a_prompt_beside_an_answer_takes_larger_steps_if_experts_share_them(tiny, family, sizes):
    model, prompts = tiny(family, max_position_embeddings=1024), random_prompts([4, 600])
    engine = start(model, limits={"maxPrefillTokens": 1024, "maxContextTokens": 700}, memory={"kvCacheMiB": 8})
    answers, shapes = staggered(engine, prompts, [FULL] * 2)
    assert [shape.tokens for shape in mixed(shapes)] == sizes
    assert_greedy(model, prompts, [each.tokens for each in answers], 14)


def test_running_answers_halve_a_large_prefill():
    assert [TokenBudget(4096).for_prompts(tokens, 10**6) for tokens in (0, 1, 128, 1024, 1025)] == [
        4096,
        2047,
        1920,
        1024,
        2048,
    ]
    assert [TokenBudget(limit).max_mixed_tokens for limit in (512, 2048, 3000, 16384)] == [512, 2048, 2048, 8192]
