"""Packed rounds: rows share their tokens by confidence, and no answer can tell."""

from collections import defaultdict
from concurrent.futures import wait
from itertools import product

import pytest

from fusegraph.core import draft_counts
from fusegraph.core.draft_counts import DraftCounts
from fusegraph.core.request import Sampling
from fusegraph.core.settings import BeamLimits, Mtp
from fusegraph.core.step_plan import Chunk, StepPlan
from fusegraph.core.token_budget import TokenBudget
from fusegraph.runner.graphs.capture_sizes import CaptureSizes
from fusegraph.runner.graphs.shapes import PackedStep
from fusegraph.scheduler.spec_decode import Speculation
from tests.distributed.attention_ffn.group import Group
from tests.support.dflash import SpecForgeDSpark
from tests.support.engines import (
    GRAPH_PLATFORMS,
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
from tests.support.mixed_steps import staggered
from tests.support.oracle import assert_greedy
from tests.support.packed_rounds import always_packed

MTP = {"steps": 7, "maxSteps": 7, "adaptive": True}
FULL = greedy(24, ignore_eos=True)


@pytest.fixture(autouse=True)
def small_batches_pack(monkeypatch, request):
    if "captured" not in request.node.name:
        monkeypatch.setattr(draft_counts, "FREE_TOKENS", 0)


@pytest.mark.parametrize("platform", ["eager", *GRAPH_PLATFORMS])
@pytest.mark.parametrize(("steps", "run"), [(7, 5), (2, 3)])
def test_the_row_with_a_long_match_gets_the_others_tokens(model, platform, steps, run):
    """Four rows share eight tokens. One repeats an earlier answer, and so takes all four drafts, or `mtp.steps`."""
    engine, prompts = always_packed(start(model, platform, mtp=MTP)), random_prompts([20, 6, 7, 8])
    engine.set_steps(steps)
    generate(engine, prompts[:1], FULL)
    answers = answer(engine, prompts, FULL)
    assert max(answers[0].runs) == run and answers[0].runs.count(run) >= 3
    assert_greedy(model, prompts, [each.tokens for each in answers], 24)
    assert engine.status()["graphs"].get("replayPercent", 100) == 100


@pytest.mark.parametrize("platform", GRAPH_PLATFORMS)
@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("gemma3_text", marks=pytest.mark.full)])
@pytest.mark.parametrize("method", ["Ngram", pytest.param("DSpark", marks=pytest.mark.full)])
def test_other_caches_and_mixed_steps_between(tiny, family, method, platform, tmp_path):
    model, draft, prompts = tiny(family, vocab_size=5), None, random_prompts([9, 40, 3, 21], vocab=5)
    if method == "DSpark":
        draft = SpecForgeDSpark(model, tmp_path, block_size=7, markov_rank=4, target_layer_ids=[0, 1]).folder
    engine = always_packed(start(model, platform, draft, mtp=MTP, memory={"kvCacheMiB": 8}))
    answers, shapes = staggered(engine, prompts, [FULL] * 4)
    assert any(isinstance(shape, PackedStep) for shape in shapes) and max(max(each.runs) for each in answers) > 2
    assert_greedy(model, prompts, [each.tokens for each in answers], 24)


@pytest.mark.parametrize("platform", [*GRAPH_PLATFORMS, pytest.param("interpreter", marks=pytest.mark.full)])
def test_every_request_feature_gives_what_it_gives_alone(model, platform):
    each = [
        greedy(12, regex="[a-z]{12}", logprobs=2),
        Sampling(max_tokens=12, seed=3, top_k=9, frequency_penalty=0.5, ignore_eos=True, logprobs=1),
        greedy(12, presence_penalty=1.5, logit_bias={7: 3.0}, min_tokens=9),
    ]
    prompts = random_prompts([6, 13, 9])
    expected = answer(start(model), prompts, each)
    spec = {"limits": {"maxBatchSize": 3, "maxPrefillTokens": 32}, "graphs": {"maxEntries": 64}}
    if platform == "interpreter":
        spec["graphs"] = {"mode": "Eager"}
    engine = always_packed(start(model, platform, mtp=MTP, **spec))
    for again in (False, True):
        answers = answer(engine, prompts, each)
        for got, alone in zip(answers, expected, strict=True):
            assert (got.tokens, got.finish, got.error) == (alone.tokens, alone.finish, None)
            assert [one.chosen for one in got.logprobs] == pytest.approx(
                [one.chosen for one in alone.logprobs], abs=1e-4
            )
        assert not again or all(max(got.runs) > 1 for got in answers)


def test_a_grammar_holds_when_the_next_round_verifies_more_drafts(model):
    engine, answers = always_packed(start(model, mtp=MTP)), defaultdict(Answer)
    prompts, each = random_prompts([6, 13, 9, 7]), [greedy(24, regex="[a-z]{40}"), *[FULL] * 3]
    (expected,) = generate(engine, prompts[:1], each[0])
    engine.set_steps(2)
    ids = [submit(engine, prompt, own) for prompt, own in zip(prompts, each, strict=True)]
    wait([future for _, future in engine._grammars._compiling.values()])
    while len(answers[ids[0]].tokens) < 5:
        advance(engine, answers)
    engine.set_steps(7)
    got = drain(engine, answers)[ids[0]]
    assert (got.tokens, got.error) == (expected, None) and max(got.runs) > 3


def test_what_an_earlier_request_left_in_a_page_is_never_read(model):
    engine, answers, prompts = always_packed(start(model, mtp=MTP)), defaultdict(Answer), random_prompts([3, 5])
    for pool in engine._runner.decoder.cache_tensors.values():
        pool.fill_(float("nan"))
    ids = [submit(engine, prompt, FULL) for prompt in prompts]
    advance(engine, answers)
    drain(engine, answers)
    assert engine.status()["kv"]["preemptions"] == 0
    assert_greedy(model, prompts, [answers[each].tokens for each in ids], 24)


@pytest.mark.full
def test_with_the_ffn_elsewhere(tiny):
    model, prompts = tiny("qwen3_moe", vocab_size=5), random_prompts([9, 40, 3, 21], vocab=5)
    with Group(model, "tape", mtp=MTP | {"steps": 15, "maxSteps": 15}) as group:
        engine = always_packed(group.attention(group.ffn().address), average=3)
        answers, shapes = staggered(engine, prompts, [FULL] * 4)
        assert PackedStep(rows=4, steps=15, average=3) in shapes
    assert_greedy(model, prompts, [each.tokens for each in answers], 24)


@pytest.mark.parametrize(("max_steps", "spread"), [(4, 1), (4, 4), (15, 2), (16, 4)])
def test_every_fitted_plan_has_a_captured_shape(max_steps, spread):
    counts = DraftCounts(max_steps, min(10, max_steps), spread)
    shapes = CaptureSizes(256, TokenBudget(4096, speculates=True), counts, BeamLimits(), padded=True)
    speculation, captured = Speculation(Mtp(), "Ngram", counts, shapes.row_bucket, False), set(shapes.all)
    for rows, steps, average in product((1, 5, 17, 64, 65, 256), range(max_steps + 1), (None, 1, 3, 7)):
        for chunks in ([], [Chunk(1, 0, 100)]) if average is None or average < steps else ():
            plan = StepPlan(chunks=chunks, round_rows=[1] * rows, steps=steps, average_steps=average)
            speculation.fit(plan)
            assert plan.steps <= steps and (plan.steps > 0) == (steps > 0)
            if plan.average_steps is not None:
                shape = shapes.packed(rows, plan.average_steps)
                assert not chunks and shape.steps >= plan.steps > shape.average
            else:
                shape = (chunks and shapes.mixed(100, 1, rows, plan.steps)) or shapes.round(rows, plan.steps)
            assert shape in captured
    assert any(isinstance(shape, PackedStep) for shape in captured) == (spread > 1)
    assert shapes.logits_rows <= 2048 and len(captured) < 250
