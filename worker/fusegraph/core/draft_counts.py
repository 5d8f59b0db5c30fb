"""The numbers of drafts that a round can have. The runner captures a graph for each, and the scheduler picks one."""

from dataclasses import dataclass

EVERY_COUNT_UP_TO = 8  # a higher `mtp.maxSteps` would take too many graphs, and too large ones
LADDER = (0, 1, 3, 7)
WIDE_ROUND_TOKENS = 1024  # the most in a round of over three drafts, on that ladder
SPREAD_TOKENS = 2048  # the most that a packed round may have, were each row as wide as the widest
FREE_TOKENS = 128  # up to here a GEMM costs what one row does, so no draft is worth leaving out


@dataclass(frozen=True, slots=True)
class DraftCounts:
    """Which counts of drafts exist for a bucket of rows.

    In a packed round the count is an average. The rows share that many tokens by their drafts' confidence, and one of
    them may verify up to `reach`.
    """

    max_steps: int = 0
    first_steps: int = 0  # `mtp.steps` at start-up
    spread: int = 1  # how many times the average tokens one row may get. At 1 no round is packed

    def captured(self, rows: int) -> list[int]:
        if self.max_steps <= EVERY_COUNT_UP_TO:
            return list(range(self.max_steps + 1))
        counts = sorted({*LADDER, self.first_steps, self.max_steps})
        return [count for count in counts if count <= 3 or rows * (count + 1) <= WIDE_ROUND_TOKENS]

    def choices(self, rows: int, steps: int) -> list[int]:
        """The counts to choose from under the setting `steps`, the lowest first."""
        *lower, highest = (count for count in self.captured(rows) if count <= steps)
        if self.reach(rows, 1) > 1:  # a packed round then does better than the counts between
            lower = [count for count in lower if count in LADDER]
        return [*lower, highest]

    def reach(self, rows: int, count: int) -> int:
        """The most drafts of one row in a packed round of that count. It is `count` if there is no such round."""
        widest = min((count + 1) * self.spread - 1, self.max_steps, SPREAD_TOKENS // rows - 1)
        packs = count in LADDER[1:] and count in self.captured(rows) and rows * (widest + 1) > FREE_TOKENS
        return max(widest, count) if packs else count
