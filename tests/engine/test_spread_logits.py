"""Prompt log-probabilities and NaN, where the model is spread over ranks or over attention and FFN workers."""

import pytest

from fusegraph.errors import ModelFailed
from tests.distributed.attention_ffn.group import Group
from tests.distributed.tensor_parallel.ranks import assert_in_step, other_ranks, running
from tests.support.damaged import POISON, assert_failed, damaged, poisoned
from tests.support.engines import answer, greedy, random_prompts
from tests.support.oracle import assert_greedy
from tests.support.scores import assert_scores


def assert_scores_beside_a_failure(engine, model):
    (prompt,) = random_prompts([90], vocab=POISON)
    failed, scored = answer(engine, [[4, POISON], prompt], greedy(2, ignore_eos=True, prompt_logprobs=3))
    assert_failed(failed)
    assert_scores(model, prompt, scored.prompt_logprobs, 3)
    assert_greedy(model, [prompt], [scored.tokens], 2)


@pytest.mark.full
def test_on_two_ranks(model, tmp_path):
    with running(poisoned(model, tmp_path / "model"), "tape") as (engine, probes):
        assert engine.status()["tensorParallel"]["steps"] == [0, 0]
        assert_scores_beside_a_failure(engine, model)
        assert_in_step(engine, probes)


def test_two_ranks_do_not_start_a_model_that_gives_only_nan(model, tmp_path):
    before = other_ranks()
    with pytest.raises(ModelFailed), running(damaged(model, tmp_path / "model", "lm_head.weight", -1)):
        pass
    assert other_ranks() == before


def test_with_a_remote_ffn(model, tmp_path):
    with Group(poisoned(model, tmp_path / "model"), "tape") as group:
        engine = group.attention(group.ffn().address)
        engine.check_model()
        assert_scores_beside_a_failure(engine, model)


def test_an_attention_worker_finds_that_its_ffn_gives_only_nan(model, tmp_path):
    with Group(damaged(model, tmp_path / "model", "down_proj.weight")) as group, pytest.raises(ModelFailed):
        group.attention(group.ffn().address).check_model()
