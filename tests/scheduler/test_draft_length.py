"""The choice of steps, against a simulated device whose times and acceptance are known."""

import random

import pytest

from fusegraph.core.draft_counts import DraftCounts
from fusegraph.core.settings import Mtp
from fusegraph.scheduler.draft_length import DraftLengthPolicy
from fusegraph.scheduler.spec_decode import Speculation

CEILING = 4


class Simulation:
    def __init__(self, rows, noise=0.02):
        self.rows, self.noise = rows, noise
        self.pace, self.random = DraftLengthPolicy(DraftCounts(CEILING), lambda rows: rows), random.Random(0)
        self.pending, self.drafted, self.slowdown = None, 0, 1.0

    def speed(self, rounds, acceptance, step_cost):
        """Tokens a row for the time of a plain step. A round is seen only after the next has been chosen."""
        tokens = plain_steps = 0
        for _ in range(rounds):
            steps = self.pace.choose(self.rows, CEILING)
            if self.pending:
                self.pace.observe(*self.pending)
            verified, self.drafted = min(self.drafted, steps), steps
            accepted = [self.accepted(verified, acceptance) for _ in range(self.rows)]
            self.slowdown += 0.0002  # contexts grow
            cost = self.slowdown + step_cost * steps
            seen = [(verified, count) for count in accepted] if verified else []
            self.pending = self.rows, steps, cost * self.random.gauss(1, self.noise), seen
            tokens += 1 + sum(accepted) / self.rows
            plain_steps += cost / self.slowdown
        return tokens / plain_steps

    def accepted(self, drafts, acceptance):
        return next((step for step in range(drafts) if self.random.random() >= acceptance), drafts)


def best_speed(acceptance, step_cost):
    return max(sum(acceptance**n for n in range(steps + 1)) / (1 + step_cost * steps) for steps in range(CEILING + 1))


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("step_cost", [0.07, 0.3, 1.0])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.9])
def test_it_comes_close_to_the_best_fixed_choice(rows, acceptance, step_cost):
    margin = 0.97 if acceptance == 0 or rows > 1 else 0.92  # one row's acceptance is noisy
    assert Simulation(rows).speed(1500, acceptance, step_cost) > margin * best_speed(acceptance, step_cost)


@pytest.mark.parametrize("rows", [1, 32])
def test_it_follows_a_change_of_acceptance_both_ways(rows):
    simulation = Simulation(rows)
    for acceptance, steps in ((0, {0}), (0.9, {4}), (0, {0})):
        simulation.speed(500, acceptance, 0.1)
        assert simulation.pace.best in steps


@pytest.mark.parametrize("slow_rounds", [1, 3])
def test_it_recovers_from_a_disturbed_start(slow_rounds):
    simulation = Simulation(8)
    for _ in range(slow_rounds):
        simulation.pace.observe(8, CEILING, 2.5, [])
    simulation.speed(1000, 0.9, 0.05)
    assert simulation.pace.best == CEILING


@pytest.mark.parametrize(("acceptance", "steps"), [(0, 0), (0.3, 0), (0.9, CEILING)])
def test_steps_with_prompts_keep_the_last_choice_at_a_new_batch_size(acceptance, steps):
    """They are not timed, so trying a count in them would never end."""
    simulation = Simulation(32)
    simulation.speed(500, acceptance, 0.1 if steps else 0.5)
    chosen = [steps]
    for _ in range(50):
        simulation.pace.observe(64, chosen[-1], None, [])
        chosen.append(simulation.pace.choose(64, CEILING))
    assert set(chosen) == {steps}


@pytest.mark.parametrize(("acceptance", "most"), [(0, 1), (0.3, CEILING)])
def test_the_widest_round_is_timed_at_a_new_batch_size_only_if_drafts_are_accepted(acceptance, most):
    simulation = Simulation(32)
    simulation.speed(500, acceptance, 0.5)
    simulation.rows, chosen = 64, []
    for _ in range(20):
        simulation.speed(1, acceptance, 0.5)
        chosen.append(simulation.drafted)
    assert max(chosen) == most
    simulation.speed(1500, 0.9, 0.05)
    assert simulation.pace.best == CEILING


@pytest.mark.parametrize("rounds", [300, 400, 500])
def test_misses_that_have_faded_are_no_reason_to_time_the_widest_round(rounds):
    """One client's few misses are soon outweighed by the first guess."""
    simulation = Simulation(1)
    simulation.speed(rounds, 0, 0.5)
    simulation.rows = 256
    for _ in range(100):
        simulation.speed(1, 0, 0.5)
        assert simulation.drafted <= 1


def test_drafts_that_miss_are_not_tried_at_the_batch_sizes_that_a_draining_load_passes():
    simulation = Simulation(64)
    simulation.speed(500, 0, 0.5)
    for simulation.rows in range(63, 43, -1):
        for _ in range(5):
            simulation.speed(1, 0, 0.5)
            assert simulation.drafted == 0


@pytest.mark.parametrize(("sixteen_bits", "seeded", "steps"), [(True, True, 3), (True, False, 0), (False, True, 0)])
def test_a_seed_fixes_the_steps_where_their_number_could_change_its_answer(sixteen_bits, seeded, steps):
    speculation = Speculation(Mtp(), "Ngram", DraftCounts(CEILING), lambda rows: rows, seeds_fix_steps=sixteen_bits)
    pace = speculation._pace
    for _ in range(2):
        pace.observe(1, 0, 1.0, [])
        pace.observe(1, 3, 9.0, [(3, 0)])
    assert speculation.choose_steps(lambda: (1, seeded)).steps == steps
    assert (speculation.status()["steps"], speculation.status()["activeSteps"]) == (3, steps)
