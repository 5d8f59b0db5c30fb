"""Choosing what the next step runs: a round for each sequence that is due one, and prefill chunks up to a budget."""

from dataclasses import dataclass
from itertools import islice

from fusegraph.core.request import Output
from fusegraph.core.step_plan import (
    MAX_PREFILL_ROWS,
    NOT_DRAFTED,
    PAGE_TOKENS,
    Chunk,
    Held,
    PageWrite,
    StepPlan,
    pages_for,
)
from fusegraph.core.token_budget import TokenBudget
from fusegraph.errors import StaleState
from fusegraph.scheduler.adapter_slots import AdapterSlots
from fusegraph.scheduler.catch_up import CatchUpPlanner, NoCatchUp
from fusegraph.scheduler.loads import Loads
from fusegraph.scheduler.page_groups import PageGroups
from fusegraph.scheduler.prefix_cache import PrefixCache, ResumePoint
from fusegraph.scheduler.running import RunningBatch
from fusegraph.scheduler.sequence import Sequence, SequenceState
from fusegraph.scheduler.sessions import Sessions
from fusegraph.scheduler.waiting import WaitingSequences


@dataclass(frozen=True, slots=True)
class ScheduledSequence:
    """A sequence's part in a step, and the fewest and the most tokens that the step can add to it."""

    sequence: Sequence
    least: int
    most: int


@dataclass(frozen=True, slots=True)
class ScheduledStep:
    """A plan, with the sequences that its result is for."""

    plan: StepPlan
    scheduled: list[ScheduledSequence]  # the chunks' and then the rounds', as in the result
    loaded: list[Sequence]  # it writes their rows, so those cannot go to others in the same step


class StepPlanner:
    """Admits waiting sequences, gives running ones their pages, and preempts when pages run out."""

    def __init__(
        self,
        budget: TokenBudget,
        *,
        waiting: WaitingSequences,
        batch: RunningBatch,
        loads: Loads,
        pages: PageGroups,
        cache: PrefixCache,
        sessions: Sessions,
        adapters: AdapterSlots,
        catch_up: CatchUpPlanner | NoCatchUp,
    ) -> None:
        self._budget, self._chunk_tokens = budget, budget.max_prefill_tokens
        self._waiting, self._batch, self._loads = waiting, batch, loads
        self._pages, self._cache, self._sessions = pages, cache, sessions
        self._adapters, self._catch_up = adapters, catch_up
        self.refused: list[Output] = []  # the last outputs of the requests that could not be admitted
        self._no_room_for: Sequence | None = None  # whose turn it is in the step being planned

    def plan(self, steps: int, average_steps: int | None) -> ScheduledStep | None:
        """The next step, with `steps` drafts in its rounds, or None if nothing can run."""
        plan, self._no_room_for = StepPlan(steps=steps, average_steps=average_steps), None
        loaded = self._plan_loaded(plan)
        rounds, starved = self._plan_rounds(plan)
        chunks = self._plan_chunks(plan, admit=not starved and all(each.ended for each in self._batch.leaving))
        self._cache.complete(plan)
        if not plan.has_sequences:
            self._break_deadlock()
            return None
        self._catch_up.plan(plan, [part.sequence for part in chunks], [part.sequence for part in rounds])
        scheduled = chunks + rounds
        for part in scheduled:
            part.sequence.steps_in_flight += 1
            part.sequence.least_in_flight += part.least
            part.sequence.most_in_flight += part.most
        if self._no_room_for is not None:  # only now: a sequence in this step must keep its pages until it retires
            self._give_way_to(self._no_room_for)
        return ScheduledStep(plan, scheduled, loaded)

    def _plan_loaded(self, plan: StepPlan) -> list[Sequence]:
        loaded = self._loads.take_loaded()
        for sequence, drafted in loaded:
            sequence.steps_in_flight += 1
            _write_row(plan, sequence, drafted)
            self._cache.plan_state(sequence, 0, plan)
            if sequence.held:
                plan.held.append(Held(sequence.id, sequence.row, sequence.cached_tokens or 0))
        return [sequence for sequence, _ in loaded]

    def _plan_rounds(self, plan: StepPlan) -> tuple[list[ScheduledSequence], bool]:
        """Also returns whether a sequence has to sit this step out for lack of pages."""
        rounds, starved = [], False
        width = plan.steps + 1
        for sequence in list(self._batch.running.values()):
            if not sequence.due:
                continue
            longest = min(len(sequence.tokens) + sequence.most_in_flight + width, sequence.limit)
            needed = pages_for(longest) - sequence.pages.count
            if needed > 0:
                if starved or not self._make_room(needed, sequence):
                    starved = True
                    continue
                pages = self._pages.take(needed)
                plan.page_writes.append(PageWrite(sequence.row, sequence.pages.count, pages.by_group))
                sequence.pages.extend(pages)
            plan.round_rows.append(sequence.row)
            rounds.append(ScheduledSequence(sequence, 1, width))
        return rounds, starved

    def _make_room(self, needed: int, sequence: Sequence) -> bool:
        """Drop idle sessions' state, and then preempt younger sequences, the youngest first. If pages are about to
        come back anyway, wait for those."""
        while self._pages.blocks_short([needed] * len(self._pages.groups)) > 0:
            if self._sessions.evict():
                continue
            youngest = next((each for each in reversed(self._batch.running.values()) if not each.pinned), sequence)
            if self._batch.leaving or youngest is sequence:
                return False
            self._batch.preempt(youngest)
        return True

    def _plan_chunks(self, plan: StepPlan, admit: bool) -> list[ScheduledSequence]:
        chunks: list[ScheduledSequence] = []
        begun = [sequence for sequence in self._batch.running.values() if sequence.unscheduled]
        waiting = islice(self._waiting.queue, MAX_PREFILL_ROWS)
        backlog = sum(each.unscheduled for each in begun) + sum(len(each.tokens) for each in waiting)
        budget = self._budget.for_prompts(len(plan.round_rows) * ((plan.average_steps or plan.steps) + 1), backlog)
        unfinished = iter(begun)
        while budget and len(chunks) < MAX_PREFILL_ROWS:
            sequence = next(unfinished, None) or (self._admit(plan) if admit else None)
            if sequence is None:
                break
            if sequence.state is SequenceState.LOADING:
                continue
            start = len(sequence.tokens) - sequence.unscheduled
            if not self._take_ahead(sequence, start, plan):
                break
            count = min(sequence.unscheduled, budget)
            alternatives = None if sequence.scores is None else sequence.scores.alternatives
            plan.chunks.append(Chunk(sequence.row, start, count, alternatives))
            self._cache.plan_state(sequence, start + count, plan)
            sequence.unscheduled -= count
            budget -= count
            self._cache.publish_later(sequence, start + count)
            new_tokens = 0 if sequence.unscheduled else 1
            if new_tokens and sequence.held:
                plan.held.append(Held(sequence.id, sequence.row, sequence.cached_tokens or 0))
            chunks.append(ScheduledSequence(sequence, new_tokens, new_tokens))
        return chunks

    def _ahead(self, sequence: Sequence, position: int) -> list[range]:
        """The stretch of pages that a prompt holds in each group before it computes the chunk from `position` on."""
        first, count = position // PAGE_TOKENS, sequence.pages.count
        ahead = (group.pages_ahead(count * PAGE_TOKENS, self._chunk_tokens) for group in self._pages.groups)
        return [range(first, min(first + pages, count)) for pages in ahead]

    def _take_ahead(self, sequence: Sequence, position: int, plan: StepPlan) -> bool:
        """Take the pages that the windows need for a prompt's next chunk. If there is no room, it has to wait: the
        sequences that could be preempted are part of this step already."""
        stretches = self._ahead(sequence, position)
        if not any(counts := sequence.pages.absent(stretches)):
            return True
        while self._pages.blocks_short(counts) > 0:
            if not self._sessions.evict():
                return False
        self._pages.fill(sequence.pages, stretches)
        first = position // PAGE_TOKENS
        plan.page_writes.append(PageWrite(sequence.row, first, sequence.pages[first:].by_group))
        return True

    def _admit(self, plan: StepPlan) -> Sequence | None:
        """Give the next waiting sequence its row and pages, if there is room for it."""
        if (sequence := self._waiting.queue.peek()) is None or (start := self._find_room(sequence)) is None:
            return None
        if self._cache.prefetch(sequence, start, plan):
            return None
        count = pages_for(self._loads.tokens_to_reserve(sequence))
        connector = self._loads.match(sequence, start.position)
        self._adapters.assign(sequence, plan)
        self._batch.start(sequence)
        self._cache.resume(sequence, start, plan)
        sequence.pages.pad(count)
        if connector is not None:
            self._loads.reserve(connector, sequence, plan)
            self._catch_up.loading(sequence)
            return sequence
        self._pages.fill(sequence.pages, self._ahead(sequence, start.position))
        sequence.unscheduled = len(sequence.tokens) - start.position
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start.position
        _write_row(plan, sequence)
        return sequence

    def _find_room(self, sequence: Sequence) -> ResumePoint | None:
        """Where a waiting sequence will start, or None if it cannot start now."""
        batch = self._batch
        if not batch.free_rows:
            self._no_room_for = sequence
            return None
        if not self._adapters.has_room(sequence):  # nobody overtakes it, so a slot comes free
            return None
        try:
            start = self._cache.find(sequence)
        except StaleState as error:
            self.refused.append(Output(sequence.id, [], "length", 0, error=str(error)))
            self._waiting.remove(sequence.id)
            return None
        if self._has_room(sequence, start):
            return start
        if batch.running or batch.leaving or self._loads.holds_room:
            self._no_room_for = sequence
            return None
        # Nothing else is left that could make room. Cached pages can lie so scattered that they tie up too many blocks.
        while self._sessions.evict(spare=sequence.session):
            if self._has_room(sequence, start):
                return start
        if sequence.session is not None:
            self._sessions.drop(sequence.session)
        starts = self._cache.find(sequence), self._cache.beginning()
        return next((each for each in starts if self._has_room(sequence, each)), None)

    def _has_room(self, sequence: Sequence, start: ResumePoint) -> bool:
        tokens = self._loads.tokens_to_reserve(sequence)
        lacking = pages_for(tokens) - start.pages.count
        # Leave a page for each running sequence, or the newcomer would be preempted as soon as it was computed.
        counts = [
            min(lacking, group.most_pages(tokens, self._chunk_tokens)) + len(self._batch.running)
            for group in self._pages.groups
        ]
        while (short := self._pages.blocks_short(counts, start.pages) + self._cache.state_blocks(start)) > 0:
            if short > self._sessions.held_blocks or not self._sessions.evict(spare=sequence.session):
                return False
        return True

    def _break_deadlock(self) -> None:
        """If all running sequences wait for room and nothing will free any, preempt the youngest. That may be the only
        one: it starts again with its pages closer together, and without the state that it held for its session."""
        running = list(self._batch.running.values())
        is_stuck = all((each.due or each.unscheduled) and not each.steps_in_flight for each in running)
        # Nothing relies on a pinned sequence's room before its prompt is computed.
        preemptible = [each for each in running if each.unscheduled or not each.pinned]
        if preemptible and is_stuck and not (self._batch.leaving or self._loads.holds_room):
            self._batch.preempt(preemptible[-1])

    def _give_way_to(self, sequence: Sequence) -> None:
        """A call with nothing running does not wait for the end of a call that has many choices running."""
        running_beside = self._waiting.queue.running_beside
        if self._batch.leaving or running_beside(sequence):
            return
        youngest_first = (each for each in reversed(self._batch.running.values()) if not each.pinned)
        if (other := max(youngest_first, key=running_beside, default=None)) and running_beside(other) > 1:
            self._batch.preempt(other)


def _write_row(plan: StepPlan, sequence: Sequence, drafted: int = NOT_DRAFTED) -> None:
    """Tell the device of a sequence that is new in its row."""
    plan.admissions.append(sequence.admission(drafted))
    plan.page_writes.append(PageWrite(sequence.row, 0, sequence.pages[:].by_group))
