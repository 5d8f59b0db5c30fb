"""Running a comparison. Its arms take turns, so that drift in the machine falls on all of them alike."""

import gc
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from fusegraph.cli.bench.comparisons import Arm, Comparison
from fusegraph.cli.bench.measure import Result, check_lengths
from fusegraph.cli.bench.scenarios import WARM_UP_TOKENS, Job, Trace
from fusegraph.cli.bench.summary import mean_ratio, spread
from fusegraph.errors import FusegraphError


class Contender(Protocol):
    """An engine or a server that an arm runs on."""

    vocab_size: int

    def run(self, jobs: Sequence[Job], clients: int | None = None) -> list[Trace]: ...

    def speculation(self) -> dict[str, Any] | None: ...

    def forget_requests(self) -> None: ...


@dataclass
class _Cell:
    """One arm at one concurrency."""

    samples: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by unit
    totals: Counter[str] = field(default_factory=Counter)
    failure: str | None = None


class PairedRun:
    """One comparison's runs and their samples.

    `prompts` are real ones. Without them, each run draws token ids that its engine has not met.
    """

    def __init__(
        self,
        comparison: Comparison,
        engine: Contender,
        reference: Contender,
        prompts: Sequence[list[int]] = (),
        seed: str | None = None,
    ) -> None:
        self._comparison, self._engine, self._reference, self._prompts = comparison, engine, reference, prompts
        self._seed = seed or comparison.name
        self._cells = {
            (level, arm.name): _Cell() for level in comparison.concurrency for arm in comparison.arms_at(level)
        }

    def passes(self) -> Iterator[Result]:
        """Warm up, and give the results so far after each pass over all arms and concurrencies."""
        for repeat in range(-1, self._comparison.repeats):
            for level in self._comparison.concurrency:
                arms = self._comparison.arms_at(level)
                for arm in reversed(arms) if repeat % 2 else arms:
                    cell = self._cells[level, arm.name]
                    try:
                        if cell.failure is None:
                            self._run(cell, arm, level, repeat)
                    except FusegraphError as error:  # the other cells are still worth their time
                        cell.failure = str(error)
            if repeat >= 0:
                yield self._result()

    def _run(self, cell: _Cell, arm: Arm, level: int, repeat: int) -> None:
        target = self._reference if arm.on_reference else self._engine
        jobs = self._jobs(arm, level, repeat, target.vocab_size)
        if arm.returning:
            history = self._comparison.history_tokens
            target.run([replace(job, prompt=job.prompt[:history], output_tokens=1) for job in jobs], level)
        if repeat < 0:
            target.run([replace(job, output_tokens=min(job.output_tokens, WARM_UP_TOKENS)) for job in jobs[:level]])
            return
        if self._prompts:
            target.forget_requests()
        gc.collect()
        before = target.speculation()
        traces = target.run(jobs, level)
        check_lengths(jobs, traces)
        for unit, figure in self._comparison.figures.items():
            cell.samples[unit].append(figure(traces))
        if before and (after := target.speculation()):
            totals = count_drafts(jobs, traces, before, after)
            cell.totals.update(totals)
            if self._comparison.fixed_steps and totals["drafted"] < totals["due"]:
                raise FusegraphError(
                    f"Not every round drafted in full: {totals['drafted']} drafts, where {totals['due']} were due."
                )

    def _jobs(self, arm: Arm, level: int, repeat: int, vocab_size: int) -> list[Job]:
        comparison = self._comparison
        count = level * comparison.requests if comparison.requests else len(self._prompts)
        # Two engines get the same prompts. Two arms on one engine must not, or the second would find them cached.
        turn = [each for each in comparison.arms if each.on_reference == arm.on_reference].index(arm)
        draw = random.Random(f"{self._seed} {level} {repeat} {turn}")
        prompts = self._prompts[:count] or [
            draw.choices(range(vocab_size), k=comparison.history_tokens + comparison.input_tokens) for _ in range(count)
        ]
        return [
            Job(
                prompt,
                comparison.output_tokens,
                arm.sampling_of(index, seed=draw.getrandbits(32)),
                f"client-{index % level}" if arm.in_session else None,
            )
            for index, prompt in enumerate(prompts)
        ]

    def _result(self) -> Result:
        comparison = self._comparison
        rows = [self._row(level, name) for level, name in self._cells]
        result: Result = {"load": comparison.load, "against": comparison.arms[0].name, "rows": rows}
        if len(comparison.arms) == 2 and len(comparison.concurrency) > 1 and not any("failed" in row for row in rows):
            # A pass is one sample, so that the interval does not take a pass's concurrencies to be independent.
            result["geometricMean"] = {}
            for unit in comparison.figures:
                levels = [self._ratios(level, comparison.arms[1].name, unit) for level in comparison.concurrency]
                passes = [statistics.geometric_mean(ratios) for ratios in zip(*levels, strict=True)]
                result["geometricMean"][unit] = mean_ratio(passes)
        return result

    def _row(self, level: int, name: str) -> Result:
        cell, base = self._cells[level, name], self._cells[level, self._comparison.arms[0].name]
        row: Result = {"concurrency": level, "arm": name}
        row["figures"] = {unit: spread(samples) for unit, samples in cell.samples.items() if samples}
        if cell.failure is not None:
            row["failed"] = cell.failure
        elif cell is not base and base.failure is None:
            for unit, figure in row["figures"].items():
                figure |= mean_ratio(self._ratios(level, name, unit))
        if rounds := cell.totals["rounds"]:
            row["speculation"] = {
                "draftedPerRound": cell.totals["drafted"] / rounds,
                "tokensPerRound": cell.totals["tokens"] / rounds,
            }
            if self._comparison.fixed_steps:
                row["speculation"]["draftedInFull"] = cell.failure is None
        return row

    def _ratios(self, level: int, name: str, unit: str) -> list[float]:
        own, base = (self._cells[level, arm].samples[unit] for arm in (name, self._comparison.arms[0].name))
        return [ours / theirs for ours, theirs in zip(own, base, strict=True)]


def count_drafts(
    jobs: Sequence[Job], traces: Sequence[Trace], before: dict[str, Any], after: dict[str, Any]
) -> dict[str, int]:
    """Counts a run's rounds, tokens and drafts. `before` and `after` are the engine's `mtp` status.

    Rounds are counted from the traces, so that those in which the drafter had no turn are among them. Drafts are `due`
    in every round but a request's first, which has none, and its last few, which have no room.
    """
    steps, full_rounds = after["steps"], 0
    for job, trace in zip(jobs, traces, strict=True):
        full_rounds += sum(had + steps < job.output_tokens for had in trace.totals[1:-1])
    return {
        "rounds": sum(len(trace.arrivals) - 1 for trace in traces),
        "tokens": sum(trace.tokens - 1 for trace in traces),  # the first comes from the prefill
        "drafted": after["drafted"] - before["drafted"],
        "due": steps * full_rounds,
    }


def acceptance(comparison: Comparison, engine: Contender, prompts: Sequence[list[int]]) -> Result:
    """Tokens a round over all the prompts. `engine` must speculate, with fixed steps."""
    jobs = [Job(prompt, comparison.output_tokens, comparison.arms[0].sampling) for prompt in prompts]
    engine.forget_requests()
    before = engine.speculation()
    traces = engine.run(jobs, max(comparison.concurrency))
    after = engine.speculation()
    assert before is not None and after is not None
    totals = count_drafts(jobs, traces, before, after)
    drafting_rounds, accepted = (after[key] - before[key] for key in ("rounds", "accepted"))
    if not drafting_rounds:
        raise FusegraphError("No round had drafts. Raise mtp.steps or --output-tokens.")
    return {
        "prompts": len(prompts),
        "steps": after["steps"],
        "outputTokens": sum(trace.tokens for trace in traces),
        "rounds": totals["rounds"],
        "tokensPerRound": totals["tokens"] / totals["rounds"],
        "tokensPerDraftingRound": 1 + accepted / drafting_rounds,  # what /status calls acceptedPerRound
    }
