"""When a draft model computes its KV: only in steps that draft, so that it costs nothing while drafts do not pay.

Its KV lies in the target's pages. A page that it has not filled holds an earlier owner's, which it must never read. So
each sequence knows where its gap begins, and the pool knows which of its published pages have none.
"""

from fusegraph.core.cache_groups import FULL_ATTENTION
from fusegraph.core.step_plan import PAGE_TOKENS, Chunk, StepPlan
from fusegraph.scheduler.cache_tier import CacheTier
from fusegraph.scheduler.sequence import Sequence

FIRST_BUDGET = 512  # tokens, after a round without drafts. It doubles each round, so that a probe stays cheap


class NoCatchUp:
    """Stands in for `CatchUpPlanner` where the drafter runs in every step."""

    def published(self, sequence: Sequence, first: int) -> None:
        pass

    def loading(self, sequence: Sequence) -> None:
        pass

    def plan(self, plan: StepPlan, prompts: list[Sequence], rounds: list[Sequence]) -> None:
        pass


class CatchUpPlanner:
    """Plans the draft model's passes over the tokens that it has missed. A row that is still behind drafts nothing.

    While every step drafts, no sequence falls behind. A prefill worker relies on that.
    """

    def __init__(self, device: CacheTier, host: CacheTier, max_tokens: int) -> None:
        self._group = device.pages.groups.index(FULL_ATTENTION)
        self._drafted, self._drafted_on_host = (tier.pools[self._group].drafted for tier in (device, host))
        self._max_tokens = self._budget = max_tokens
        self._left = 0  # of the budget, in the step being planned

    def published(self, sequence: Sequence, first: int) -> None:
        """Note which of the sequence's published pages have the draft model's KV, from its page `first` on."""
        gap = sequence.draft_gap
        end = sequence.published if gap is None else min(gap // PAGE_TOKENS, sequence.published)
        self._drafted.update(sequence.pages.by_group[self._group][first:end])

    def loading(self, sequence: Sequence) -> None:
        """A KV connector will bring all that follows the sequence's published pages, the draft model's KV too."""
        if self._skip_drafted(sequence) >= sequence.published * PAGE_TOKENS:
            sequence.draft_gap = None

    def plan(self, plan: StepPlan, prompts: list[Sequence], rounds: list[Sequence]) -> None:
        """Add to a plan that is otherwise complete, but whose tokens do not count as in flight yet."""
        self._follow_moves(plan)
        if plan.steps == 0:
            self._budget = 0
            for sequence in rounds:
                if sequence.draft_gap is None:
                    sequence.draft_gap = _least_computed(sequence)
            return
        if rounds:
            self._budget = min(max(2 * self._budget, FIRST_BUDGET), self._max_tokens)
        # The budget follows from the clock, which must not reach an answer that has a seed.
        seeded = any(each.sampling.seed is not None for each in prompts + rounds)
        self._left = self._max_tokens if seeded else self._budget
        for sequence in sorted((each for each in rounds if each.draft_gap is not None), key=self._missed):
            most = min(len(sequence.tokens) + sequence.most_in_flight, sequence.limit) - 1
            if self._catch_up(sequence, _least_computed(sequence), most, plan):
                sequence.draft_gap = None
            else:
                plan.behind.append(sequence.row)
        for sequence in prompts:
            if not sequence.held:
                end = len(sequence.tokens) - sequence.unscheduled
                self._catch_up(sequence, end, end, plan)

    def _catch_up(self, sequence: Sequence, least: int, most: int, plan: StepPlan) -> bool:
        """Whether the budget lasts to the end of what the target has computed, which is `least` to `most` tokens."""
        start = self._skip_drafted(sequence)
        if (count := min(most - start, self._left)) > 0:
            plan.catch_ups.append(Chunk(sequence.row, start, count))
            self._left -= count
            sequence.draft_gap = min(start + count, least)
            self.published(sequence, start // PAGE_TOKENS)
        return start + count == most

    def _missed(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self._skip_drafted(sequence)

    def _skip_drafted(self, sequence: Sequence) -> int:
        """Move a sequence's gap past the pages that were filled for others, and return it."""
        assert sequence.draft_gap is not None
        pages = sequence.pages.by_group[self._group]
        while (index := sequence.draft_gap // PAGE_TOKENS) < sequence.published and pages[index] in self._drafted:
            sequence.draft_gap = (index + 1) * PAGE_TOKENS
        return sequence.draft_gap

    def _follow_moves(self, plan: StepPlan) -> None:
        for move in plan.to_host:
            if move.pool == self._group:
                pairs = zip(move.device, move.host, strict=True)
                self._drafted_on_host.update(there for here, there in pairs if here in self._drafted)
        for move in plan.from_host:
            if move.pool == self._group:
                pairs = zip(move.device, move.host, strict=True)
                self._drafted.update(here for here, there in pairs if there in self._drafted_on_host)


def _least_computed(sequence: Sequence) -> int:
    """The tokens that the target is sure to have computed once the steps in flight have ended."""
    return len(sequence.tokens) + sequence.least_in_flight - 1
