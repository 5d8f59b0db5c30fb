"""DFlash and DSpark: each layout's draft logits are its own package's, and no answer changes."""

import json
from functools import partial
from unittest import mock

import pytest
import torch

from fusegraph.core.request import Sampling
from fusegraph.errors import ModelUnavailable, UnsupportedModel
from fusegraph.runner.spec_decode.dflash import DFlashDrafter
from tests.distributed.prefill_decode.pair import Pair
from tests.support.dflash import (
    MASK,
    WINDOWED,
    AuthorsHead,
    DeepSpecDSpark,
    LearnedMaskHead,
    SpecForgeDSpark,
    SpeculatorsHead,
)
from tests.support.eagle import edit_config, trained_head
from tests.support.eagle_rounds import chains, recorded_logits, start_drafting, wrong_rounds
from tests.support.engines import CHEAP_PLATFORMS, answer, drain, generate, greedy, random_prompts, start, submit
from tests.support.mixed_steps import mixed, staggered
from tests.support.oracle import assert_greedy
from tests.support.quantized import write_fp8

pytestmark = pytest.mark.filterwarnings("ignore:.*(jit.script_method|`past_key_values` is deprecated)")

MARKOV = {"markov_rank": 8, "enable_confidence_head": True, "confidence_head_with_markov": True}
TAPS = {"target_layer_ids": [0, 3, 6]}
spark = partial(SpeculatorsHead, kind="dspark", markov_rank=8)
QUICK = {
    "authors": partial(AuthorsHead, **TAPS),
    "authors, window": partial(AuthorsHead, layers=WINDOWED, input_embedding_scale=3.0),
    "speculators, window and draft vocabulary": partial(SpeculatorsHead, layers=WINDOWED, draft_vocab=9),
    "speculators dspark": spark,
    "specforge dspark, rnn": partial(SpecForgeDSpark, **MARKOV, **TAPS, markov_head_type="rnn"),
}
LONG = {
    "authors, 16": partial(AuthorsHead, block_size=16, **TAPS),
    "authors, window, not causal": partial(AuthorsHead, layers=WINDOWED | {"is_causal": False}),
    "speculators": SpeculatorsHead,
    "speculators, window, not causal": partial(SpeculatorsHead, layers=WINDOWED, sliding_window_non_causal=True),
    "speculators, from the anchor": partial(SpeculatorsHead, sample_from_anchor=True),
    "speculators dspark, gated": partial(spark, markov_head_type="gated", draft_vocab=9),
    "speculators dspark, rnn": partial(spark, markov_head_type="rnn", confidence_head_with_markov=False),
    "speculators dspark, from the masks": partial(spark, sample_from_anchor=False, enable_confidence_head=False),
    "specforge dspark, 16": partial(SpecForgeDSpark, block_size=16, markov_rank=8),
    "deepspec dspark": partial(DeepSpecDSpark, **MARKOV, **TAPS),
}
LAYOUTS = [*QUICK, *(pytest.param(name, marks=pytest.mark.full) for name in LONG)]
FULL = greedy(20, ignore_eos=True)


@pytest.mark.parametrize("name", LAYOUTS)
def test_draft_logits_and_confidence_are_those_of_the_layouts_package(target, tmp_path, name):
    head, prompts = (QUICK | LONG)[name](target, tmp_path), random_prompts([2, 21], vocab=12)
    logits, chances = [], []
    rate = DFlashDrafter._chances

    def spy(drafter, own_logits, *arguments):
        logits.extend(own_logits.flatten(0, 1).clone())
        chances.extend(own := rate(drafter, own_logits, *arguments))
        return own

    with mock.patch.object(DFlashDrafter, "_chances", spy):
        engine = start_drafting(target, "eager", tmp_path, head.steps, {"adaptive": True})
        engine._speculation._pace = None  # it rates its drafts, but drafts them all
        answers = answer(engine, prompts, greedy(8, ignore_eos=True))
    assert engine.status()["mtp"]["method"] == ("DSpark" if "dspark" in name else "DFlash")
    assert wrong_rounds(target, head, prompts, answers, head.steps, logits) == []
    *_, last_logits = next(chains(target, head, prompts[1], answers[1], head.steps))
    expected = last_logits.softmax(1).amax(1) if head.confidence is None else head.confidence.sigmoid()
    assert (torch.stack(chances) - expected).abs().amax(1).min() < 1e-4


def assert_drafts_as(head, target):
    prompts = random_prompts([21], vocab=12)
    with recorded_logits() as logits:
        answers = answer(start_drafting(target, "eager", head.folder, head.steps), prompts, greedy(8, ignore_eos=True))
    assert wrong_rounds(target, head, prompts, answers, head.steps, logits) == []


@pytest.mark.parametrize("kind", [AuthorsHead, pytest.param(SpeculatorsHead, marks=pytest.mark.full)])
def test_a_head_for_gemma_has_its_embedding_s_scale_only_if_it_was_trained_with_that(tiny, tmp_path, kind):
    gemma = tiny("gemma3_text", vocab_size=12, num_hidden_layers=8, layer_types=None)
    assert_drafts_as(kind(gemma, tmp_path), gemma)


@pytest.mark.parametrize("causal", [False, True])
def test_vllm_s_keys_for_a_window_and_its_mask(target, tmp_path, causal):
    head = AuthorsHead(target, tmp_path, WINDOWED | {"layer_types": ["sliding_attention"] * 2, "is_causal": causal})
    keys = {"mask_token_id": MASK, "use_swa": True, "swa_window_size": 9} | ({"causal": True} if causal else {})
    edit_config(tmp_path, layer_types=None, sliding_window=None, is_causal=None, dflash_config=keys)
    assert_drafts_as(head, target)


@pytest.mark.parametrize("content", [lambda mask: mask, lambda mask: {"mask_token_id": MASK, "embedding": mask[0]}])
def test_a_learned_mask_embedding_beside_the_weights(target, tmp_path, content):
    assert_drafts_as(LearnedMaskHead(target, tmp_path, content, input_embedding_scale=2.0), target)


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (lambda mask: mask[:, 1:], UnsupportedModel, "mask_embedding.pt has the shape"),
        (lambda mask: {"vector": mask}, ModelUnavailable, "mask_embedding.pt is truncated or damaged"),
    ],
)
def test_a_mask_embedding_that_is_none_is_refused(target, tmp_path, content, error, words):
    head = LearnedMaskHead(target, tmp_path, content)
    with pytest.raises(error, match=words):
        start_drafting(target, "eager", head.folder, head.steps)


@pytest.fixture(scope="module")
def small(tiny):
    """With so few tokens a random head is often right."""
    return tiny("qwen3", vocab_size=4)


@pytest.fixture(scope="module")
def head(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dflash")
    return AuthorsHead(small, folder, block_size=16, layers=WINDOWED, target_layer_ids=[0, 1]).folder


def test_a_quantized_head_drafts_as_its_rounded_weights_do(small, head, tmp_path):
    def logits_with(folder):
        with recorded_logits() as logits:
            answer(start_drafting(small, "eager", folder), random_prompts([21], vocab=4), greedy(6, ignore_eos=True))
        return torch.stack(logits)

    quantized, rounded = write_fp8(head, tmp_path)
    torch.testing.assert_close(logits_with(quantized), logits_with(rounded), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("platform", ["tape", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_blocks_are_drafted_and_verified_in_one_graph(small, head, platform):
    limits = {"maxBatchSize": 2, "maxPrefillTokens": 64}
    engine, prompts = start_drafting(small, platform, head, 15, limits=limits), random_prompts([5, 70], vocab=4)
    answers, shapes = staggered(engine, prompts, [FULL] * 2)
    assert_greedy(small, prompts, [each.tokens for each in answers], 20)
    status = engine.status()
    assert {shape.steps for shape in mixed(shapes)} == {15} and status["mtp"]["accepted"] > 0
    assert (status["graphs"]["replays"], status["graphs"]["eagerRuns"]) == (len(shapes), 0)


@pytest.mark.parametrize("platform", CHEAP_PLATFORMS)
@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("gemma3_text", marks=pytest.mark.full)])
def test_sixteen_drafts_in_the_turns_of_a_session(tiny, family, platform, tmp_path):
    model = tiny(family, vocab_size=4)
    head = SpecForgeDSpark(model, tmp_path, block_size=16, markov_rank=4, target_layer_ids=[0, 1]).folder
    # The head draws with the target's noise, which at this temperature makes it right more often.
    sampling, history = Sampling(20, temperature=6, seed=1, ignore_eos=True), [3, 0, 2] * 9
    engine = start_drafting(model, platform, head, 16, {"sampling": "Rejection"}, memory={"kvCacheMiB": 8})
    for turn in range(2):
        request = submit(engine, history, sampling, "chat")
        got = drain(engine)[request]
        assert [got.tokens] == generate(start(model), [history], sampling)
        assert (got.cached > 27) == (turn == 1)
        history = [*history, *got.tokens, 2, 3]
    assert engine.status()["mtp"]["accepted"] > 0


def test_a_handed_off_prompt_drafts_as_on_one_worker(small, head):
    prompts, mtp = random_prompts([40, 9], vocab=4), {"steps": 7, "maxSteps": 7}
    alone = answer(start(small, "eager", head, mtp=mtp), prompts, FULL)
    with Pair(small, draft=head, mtp=mtp) as pair:
        for got, expected in zip(answer(pair, prompts, FULL), alone, strict=True):
            assert (got.tokens, got.runs[-5:]) == (expected.tokens, expected.runs[-5:])
        assert pair.counts["received"] == 2 and pair.status()["mtp"]["accepted"] > 0


def test_a_hand_off_brings_no_more_drafts_than_a_block_holds(small, tmp_path):
    """The tokens after those are an earlier request's, and were drawn from no distribution."""
    head = AuthorsHead(small, tmp_path, block_size=3, target_layer_ids=[0, 1]).folder
    with Pair(small, draft=head, mtp={"steps": 6, "maxSteps": 6, "sampling": "Rejection"}) as pair:
        answer(pair, random_prompts([40], vocab=4), Sampling(12, ignore_eos=True))
        status = pair.status()["mtp"]
        assert pair.counts["received"] == 1 and status["drafted"] == 2 * status["rounds"] > 0


@pytest.mark.full
@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_a_trained_head_is_served_as_its_package_runs_it(learnable, tmp_path, method):
    head = trained_head(learnable, tmp_path, method=method, steps=4, epochs=4)
    engine, prompts = start_drafting(learnable, "eager", head, 4), random_prompts([5, 9, 4], vocab=64)
    answers = answer(engine, prompts, FULL)
    assert wrong_rounds(learnable, SpeculatorsHead.load(head), prompts[:1], answers[:1], 4) == []
    status = engine.status()["mtp"]
    assert status["method"].lower() == method and float(status["acceptedPerRound"]) > 1.3


def test_more_steps_than_a_block_holds_draft_the_block(target, tmp_path):
    engine = start_drafting(target, "eager", AuthorsHead(target, tmp_path, block_size=3).folder, 6)
    prompts = random_prompts([9], vocab=12)
    assert_greedy(target, prompts, generate(engine, prompts, FULL), 20)
    assert engine.status()["mtp"]["drafted"] == 2 * engine.status()["mtp"]["rounds"] > 0


@pytest.mark.parametrize(
    ("change", "method", "message"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "Auto", "kind 'DFlash2DraftModel'"),
        ({"dflash_config": {"mask_token_id": 1, "projector_type": "domino"}}, "Auto", "projector_type 'domino'"),
        ({"dflash_config": {"mask_token_id": 1, "attention_value_scale": 0.7}}, "Auto", "attention_value_scale 0.7"),
        ({"is_neox_style": False}, "Auto", "is_neox_style False"),
        ({"dflash_config": {}}, "Auto", "mask_token_id"),
        ({"dflash_config": {"mask_token_id": 4}}, "Auto", "mask token 4"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 8]}}, "Auto", r"layers \[1, 9\]"),
        ({"hidden_size": 96}, "Auto", "hidden size of 96"),
        ({"block_size": 1}, "Auto", "block_size of 1"),
        ({"layer_types": ["full_attention"]}, "Auto", "1 layer_types for 2 layers"),
        ({}, "Eagle", "holds a DFlash head. Set it to DFlash or Auto"),
    ],
)
def test_a_head_that_cannot_run_is_refused_by_name(small, head, tmp_path, change, method, message):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((head / "config.json").read_text()) | change))
    with pytest.raises(UnsupportedModel, match=message):
        start(small, "eager", tmp_path, mtp={"method": method})
