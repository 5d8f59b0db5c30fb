"""Choosing how many tokens to draft: the number that yields the most tokens a second, by what was measured.

The choice is checked now and then by two rounds at a neighbouring number, rarely enough to cost about 0.5%.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from fusegraph.core.draft_counts import DraftCounts

MEMORY = 0.99  # what a round leaves of the acceptance counts before it
SMOOTHING = 0.3
OUTLIER = 0.25  # a round that is off by more than this share was disturbed, or the estimate was
FIRST_SAMPLES = 2
FIRST_GUESS, FIRST_GUESS_WEIGHT = 0.5, 0.2
NO_WEIGHT = 1e-9  # the first guess then counts only until a draft was verified, however long ago
CORRECTING = 0.1  # how far a packed round moves the correction of its count
LEAST_GAIN = 1.1  # tokens a round, below which only the narrowest round is worth trying
SETTLED = 16  # rounds at a batch size before even that is tried. Sizes that the load only passes through never are
PROBE_ROUNDS = 2  # one to draft, one to verify
PROBE_SHARE = 0.005
PROBE_GAPS = 16, 256  # rounds


class Acceptance:
    """A fading count of how often each position of a draft was accepted."""

    def __init__(self, max_steps: int) -> None:
        self._reached = [0.0] * max_steps
        self._passed = [0.0] * max_steps

    def observe(self, rows: Iterable[tuple[int, int]]) -> None:
        """A round's drafted and accepted tokens, for each row in which the drafter had its turn."""
        self._reached = [MEMORY * count for count in self._reached]
        self._passed = [MEMORY * count for count in self._passed]
        for drafted, accepted in rows:
            for step in range(min(accepted + 1, max(drafted, 1))):  # finding no draft is a miss
                self._reached[step] += 1
                self._passed[step] += step < accepted

    def tokens_per_round(self, guess_weight: float = FIRST_GUESS_WEIGHT) -> list[float]:
        """The tokens to expect at each number of steps. A step that is rarely reached goes like the one before."""
        tokens, chance, rate, weight = [1.0], 1.0, FIRST_GUESS, guess_weight
        for reached, passed in zip(self._reached, self._passed, strict=True):
            rate, weight = (passed + rate * weight) / (reached + weight), 1.0
            chance *= rate
            tokens.append(tokens[-1] + chance)
        return tokens


class RoundTimes:
    """How long a round takes at each count of drafts, for one batch size.

    Contexts grow and requests change, which moves the times of all counts alike.
    """

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._samples: Counter[int] = Counter()

    def __contains__(self, steps: int) -> bool:
        return self._samples[steps] >= FIRST_SAMPLES

    @property
    def rounds(self) -> int:
        return self._samples.total()

    def observe(self, steps: int, seconds: float, just_switched: bool) -> None:
        """A disturbance only ever makes a round slower, so a fast one is believed sooner than a slow one."""
        estimate = self._seconds.setdefault(steps, seconds)
        if steps not in self or (just_switched and seconds < (1 - OUTLIER) * estimate):
            self._seconds[steps] = min(estimate, seconds)
        else:
            change = SMOOTHING * min(seconds - estimate, OUTLIER * estimate)
            for each in [steps] if just_switched else self._seconds:
                self._seconds[each] = max(self._seconds[each] + change, self._seconds[each] / 2)
        self._samples[steps] += 1

    def seconds(self, steps: int) -> float:
        """The time of a round, interpolated between the two nearest counts that were measured."""
        below = max(each for each in self._seconds if each <= steps)
        above = min(each for each in self._seconds if each >= steps)
        share = (steps - below) / (above - below or 1)
        return self._seconds[below] * (1 - share) + self._seconds[above] * share


class DraftLengthPolicy:
    """Chooses each round's count of drafts from the acceptance and the round times at its batch size."""

    def __init__(self, counts: DraftCounts, bucket: Callable[[int], int]) -> None:
        self.best = counts.max_steps
        self._counts, self._bucket = counts, bucket
        self._acceptance = Acceptance(counts.max_steps)
        self._times: defaultdict[int, RoundTimes] = defaultdict(RoundTimes)
        self._corrections: defaultdict[int, float] = defaultdict(lambda: 1.0)  # of a packed round's expected tokens
        self._last = 0, 0  # the bucket and the count of the last round that was timed
        self._timing = True  # whether the last step was timed
        self._since_probe = 0
        self._upwards = True
        self._probes: list[int] = []

    def observe(
        self, rows: int, count: int, seconds: float | None, accepted: Sequence[tuple[int, int]], reach: int = 0
    ) -> None:
        """A round has no `seconds` if its step computed prompts too, since that time says nothing of the drafts.

        A packed round also has its `reach`.
        """
        self._acceptance.observe(accepted)
        self._since_probe += 1
        self._timing = seconds is not None
        if reach > count and accepted and self._last[1] >= count:  # or the round before has drafted too few
            expected = min(self._acceptance.tokens_per_round()[reach], 1 + count)
            found = 1 + sum(tokens for _, tokens in accepted) / len(accepted)
            self._corrections[count] += CORRECTING * (found / expected - self._corrections[count])
        if seconds is not None:
            bucket = self._bucket(rows)
            self._times[bucket].observe(count, seconds, self._last[0] == bucket and self._last[1] != count)
            self._last = bucket, count

    def choose(self, rows: int, steps: int) -> int:
        """The count of the next round, under the setting `steps`."""
        bucket = self._bucket(rows)
        times, choices = self._times[bucket], self._counts.choices(bucket, steps)
        if choices[-1] not in times and self._acceptance.tokens_per_round(NO_WEIGHT)[choices[-1]] < LEAST_GAIN:
            choices = choices[: 2 if times.rounds >= SETTLED else 1]
        for count in (choices[-1], 0):
            if count not in times:  # trying it teaches nothing while steps go untimed, as most do under load
                return count if self._timing else _at_most(choices, self.best)
        if self._probes:
            return _at_most(choices, self._probes.pop())
        tokens = self._expected_tokens(bucket, choices, steps)
        best = self.best = max(choices, key=lambda count: tokens[count] / times.seconds(count))
        upwards = best == 0 or (self._upwards and best < choices[-1])
        neighbour = choices[min(choices.index(best) + (1 if upwards else -1), len(choices) - 1)]
        # More drafts pay only from the second round on, and fewer are still felt in the round after.
        gained = (tokens[neighbour] / tokens[best] - 1) * (PROBE_ROUNDS - 1 if upwards else PROBE_ROUNDS + 1)
        lost_rounds = PROBE_ROUNDS * (times.seconds(neighbour) / times.seconds(best) - 1) - gained
        if self._since_probe >= min(max(lost_rounds / PROBE_SHARE, PROBE_GAPS[0]), PROBE_GAPS[1]):
            self._probes, self._since_probe, self._upwards = [neighbour] * PROBE_ROUNDS, 0, not upwards
        return best

    def _expected_tokens(self, bucket: int, choices: list[int], steps: int) -> dict[int, float]:
        """What a row gains from a round at each count. At best, a packed round verifies only drafts that stand."""
        tokens, unpacked = {}, self._acceptance.tokens_per_round()
        for count in choices:
            reach = min(self._counts.reach(bucket, count), steps)
            tokens[count] = (
                min(unpacked[reach], 1 + count) * self._corrections[count] if reach > count else unpacked[count]
            )
        return tokens


def _at_most(choices: list[int], most: int) -> int:
    return max(count for count in choices if count <= most)
