"""The choice among packed rounds, against a simulated device whose rows differ in how often their drafts stand."""

import random

import pytest

from fusegraph.core.draft_counts import DraftCounts
from fusegraph.core.settings import Mtp
from fusegraph.core.step_plan import NOT_DRAFTED, StepPlan, StepResult
from fusegraph.scheduler.spec_decode import Speculation

ROWS, STEPS = 32, 15
LOADS = {  # the drafter's spread, and each row's acceptance. At 0 it finds no draft
    "a few long matches": (4, [0.95] * 4 + [0] * 28),
    "half have matches": (4, [0.9] * 16 + [0] * 16),
    "no matches": (4, [0] * 32),
    "good blocks": (2, [0.95, 0.85] * 16),
    "uneven blocks": (2, [0.9, 0.6, 0.4, 0.2] * 8),
}


def speed(load, step_cost, rounds, fixed=None):
    """Tokens a row for the time of a plain step. A round is seen only after the next has been chosen."""
    (spread, rates), dice = LOADS[load], random.Random(0)
    counts = DraftCounts(STEPS, STEPS, spread)
    speculation = Speculation(Mtp(steps=STEPS, maxSteps=STEPS), "Ngram", counts, lambda rows: rows, False)
    if fixed is not None:
        speculation._pace.choose = lambda rows, steps: fixed
    tokens, seconds, drafted, pending = 0, 0, 0, None
    for _ in range(rounds):
        steps, average = speculation.choose_steps(lambda: (ROWS, False))
        plan = StepPlan(round_rows=[1] * ROWS, steps=steps, average_steps=average)
        speculation.fit(plan)
        if pending:
            speculation.observe(*pending)
        count = plan.average_steps or plan.steps
        verified = shares(rates, min(drafted, plan.steps), ROWS * count) if drafted else [NOT_DRAFTED] * ROWS
        drafted = plan.steps
        runs = [
            1 + next((step for step in range(own) if dice.random() >= rate), max(own, 0))
            for own, rate in zip(verified, rates, strict=True)
        ]
        cost = 1 + step_cost * count
        pending = plan, StepResult([[0] * run for run in runs], verified, round_seconds=cost * dice.gauss(1, 0.02))
        tokens, seconds = tokens + sum(runs) / ROWS, seconds + cost
    return tokens / seconds


def shares(rates, drafts, room):
    """How many of each row's drafts are among the `room` likeliest."""
    ranked = sorted((-(rate**step), row) for row, rate in enumerate(rates) if rate for step in range(1, drafts + 1))
    rows = [row for _, row in ranked[:room]]
    return [rows.count(row) for row in range(len(rates))]


@pytest.mark.full
@pytest.mark.parametrize("step_cost", [0.02, 0.1, 0.3, 1.0])
@pytest.mark.parametrize("load", LOADS)
def test_it_comes_close_to_the_best_fixed_count(load, step_cost):
    best = max(speed(load, step_cost, 200, fixed=count) for count in (0, 1, 3, 7, STEPS))
    assert speed(load, step_cost, 1000) > 0.94 * best
