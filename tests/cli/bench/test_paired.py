"""The arithmetic and the order of comparisons, on made-up times."""

import gc
import random
from dataclasses import replace

import pytest
from llguidance import LLMatcher, LLTokenizer

from fusegraph.cli.bench.comparisons import COMPARISONS
from fusegraph.cli.bench.paired import PairedRun, acceptance
from fusegraph.cli.bench.scenarios import Trace
from fusegraph.cli.bench.summary import mean_ratio, student_95
from fusegraph.errors import FusegraphError
from fusegraph.text.grammar.source import grammar_of
from fusegraph.text.tokenizer import load_tokenizer
from tests.server.serving import write_shape


@pytest.fixture(autouse=True)
def quick_collections():
    """As the command does. Each run starts with a collection, which would otherwise walk all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()


class Scripted:
    """An engine whose runs take the given seconds a round, the warm-up included."""

    vocab_size = 1000

    def __init__(self, name, turns, seconds=None, steps=0, skipped_drafts=0, run_length=1):
        self._name, self._turns, self._seconds = name, turns, iter(seconds or [1] * 100)
        self._skipped, self._run_length = skipped_drafts, run_length
        self._totals = {"steps": steps, "rounds": 0, "drafted": 0, "accepted": 0}
        self.runs = []

    def run(self, jobs, clients=None):
        self._turns.append(self._name)
        self.runs.append(jobs)
        if isinstance(seconds := next(self._seconds), Exception):
            raise seconds
        length, steps = jobs[0].output_tokens, self._totals["steps"]
        totals = [1, *range(2, length, self._run_length), length]
        self._totals["rounds"] += len(jobs) * (len(totals) - 2)
        self._totals["accepted"] += len(jobs) * (length - len(totals))
        self._totals["drafted"] += len(jobs) * steps * sum(had + steps < length for had in totals[1:-1]) - self._skipped
        return [Trace(0, [seconds * (index + 1) for index in range(len(totals))], length, totals) for _ in jobs]

    def speculation(self):
        return dict(self._totals) if self._totals["steps"] else None

    def forget_requests(self):
        self._turns.append("forget")


def small(name, **changes):
    return replace(COMPARISONS[name], **{"input_tokens": 8, "output_tokens": 14, "concurrency": (2,)} | changes)


@pytest.mark.parametrize(("freedom", "published"), [(1, 12.706), (2, 4.303), (5, 2.571), (30, 2.042), (1000, 1.962)])
def test_students_t_is_the_tables(freedom, published):
    assert student_95(freedom) == pytest.approx(published, abs=6e-4)


def test_the_interval_covers_the_true_ratio_95_times_in_100():
    draw = random.Random(0).lognormvariate
    intervals = [mean_ratio([0.9 * draw(0, 0.1) for _ in range(6)])["interval"] for _ in range(3000)]
    assert sum(low < 0.9 < high for low, high in intervals) / 3000 == pytest.approx(0.95, abs=0.012)
    assert mean_ratio([2.0]) == {"ratio": 2.0}


def test_engines_take_turns_on_the_same_fresh_prompts_and_drift_cancels():
    turns, drift = [], [9, 9, 1, 1, 2, 2, 5, 5]
    engine = Scripted("E", turns, [t * factor for t, factor in zip(drift, [0.5, 0.125] * 4, strict=True)])
    reference = Scripted("R", turns, drift)
    results = list(PairedRun(small("closed-loop", concurrency=(1, 2), repeats=3), engine, reference).passes())

    assert "".join(turns) == "ERER" + "RERE" + "ERER" + "RERE"
    assert engine.runs == reference.runs
    assert [len(jobs) for jobs in engine.runs] == [1, 2] + [2, 4] * 3
    assert len({tuple(job.prompt) for jobs in engine.runs for job in jobs}) == 3 + 18
    assert [len(result["rows"][0]["figures"]["ms/token"]["samples"]) for result in results] == [1, 2, 3]
    latency = results[-1]["rows"][1]["figures"]["ms/token"]
    assert [latency["median"], latency["ratio"], *latency["interval"]] == pytest.approx([1000, 0.5, 0.5, 0.5])
    means = results[-1]["geometricMean"]
    assert [means["ms/token"]["ratio"], means["tokens/s"]["ratio"]] == pytest.approx([0.25, 4])


def test_arms_on_one_engine_share_no_prompt_and_get_their_own_sampling():
    engine = Scripted("E", [])
    (result,) = PairedRun(small("features", concurrency=(3,), repeats=1), engine, engine).passes()
    runs = dict(zip([row["arm"] for row in result["rows"]], engine.runs[9:], strict=True))
    assert len({tuple(job.prompt) for jobs in engine.runs for job in jobs}) == 18 * 3
    assert len({job.sampling.seed for job in runs["penalties"]} - {None}) == 3
    assert [job.sampling.constrained for job in runs["schema-one"]] == [True, False, False]
    assert all(job.sampling.constrained for job in runs["regex"])


@pytest.mark.parametrize("skipped", [0, 1])
def test_one_missing_draft_voids_the_cost_of_a_round(skipped):
    engine = Scripted("E", [], steps=3, skipped_drafts=skipped)
    *_, result = PairedRun(small("round-cost"), engine, Scripted("R", [])).passes()
    row = result["rows"][1]
    assert row["speculation"]["draftedInFull"] == ("ratio" in row["figures"]["ms/round"]) == (not skipped)
    assert ("53 drafts, where 54 were due" in row.get("failed", "")) == bool(skipped)


def test_an_arm_that_fails_leaves_the_others_their_figures():
    engine = Scripted("E", [], [FusegraphError("no mask")] + [1] * 100)
    *_, result = PairedRun(small("features"), engine, engine).passes()
    assert [row["arm"] for row in result["rows"] if row.get("failed") == "no mask"] == ["schema"]
    assert sum("ratio" in row["figures"].get("ms/round", {}) for row in result["rows"]) == 7


def test_real_prompts_are_timed_from_the_first_on_and_all_count_for_acceptance():
    turns, prompts = [], [[n] for n in range(9)]
    engine, comparison = Scripted("E", turns, steps=3, run_length=3), small("prompts", requests=2, repeats=1)
    list(PairedRun(comparison, engine, Scripted("R", turns), prompts).passes())
    assert turns[2:] == ["forget", "R", "forget", "E"]
    assert [job.prompt for job in engine.runs[-1]] == prompts[:4]
    found = acceptance(comparison, engine, prompts)
    assert [found[key] for key in ("prompts", "tokensPerRound", "tokensPerDraftingRound")] == [9, 13 / 5, 3]


@pytest.mark.parametrize("arm", [arm for arm in COMPARISONS["features"].arms if arm.name in ("regex", "schema")])
def test_the_grammars_never_let_an_answer_end(arm, tmp_path):
    folder = write_shape(tmp_path, vocab_size=1000, eos_token_id=900)
    tokenizer = LLTokenizer(load_tokenizer(folder, 1000).to_json(), 1000, eos_token=900)
    matcher, draw = LLMatcher(tokenizer, grammar_of(arm.sampling)), random.Random(0)
    for _ in range(1000):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert 900 not in allowed
        assert matcher.consume_token(draw.choice(allowed)), matcher.get_error()
