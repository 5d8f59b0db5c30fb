"""Continuous batching, planned while earlier steps still run.

The host learns what a step produced only after it has planned the next. So it reserves pages for the most that the
steps in flight can add, and frees a row and its pages only once no step in flight uses them.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from fusegraph.errors import StaleState
from fusegraph.plan import (
    MAX_PREFILL_ROWS,
    NOT_DRAFTED,
    PAGE_TOKENS,
    Chunk,
    Held,
    PageWrite,
    StepPlan,
    StepResult,
    pages_for,
)
from fusegraph.protocol import Capacity, Output, Request
from fusegraph.scheduler.pages import Pages
from fusegraph.scheduler.reuse import Reuse, Start
from fusegraph.scheduler.saved import SavedStates
from fusegraph.scheduler.sequence import Sequence
from fusegraph.scheduler.sessions import Sessions


@dataclass(frozen=True, slots=True)
class _Turn:
    """A sequence's part in a step, and the tokens that it can add."""

    sequence: Sequence
    least: int
    most: int


@dataclass(frozen=True, slots=True)
class _Step:
    turns: list[_Turn]
    entering: list[Sequence]  # it writes their rows, so those cannot go to others in the same step


class Scheduler:
    def __init__(self, capacity: Capacity, pages: int, lookahead: int = 0, saved_states: int = 0) -> None:
        """`lookahead` is 1 if a position's state depends on the next token, as an EAGLE head's does, and else 0.

        Only a model with recurrent state has `saved_states`.
        """
        assert pages >= pages_for(capacity.max_context_tokens), "the oldest sequence must always be able to finish"
        self.pages = Pages(pages)
        self.states = SavedStates(saved_states, capacity.max_batch_size)
        self.sessions = Sessions(capacity.max_sessions, self.pages, self.states)
        self.preemptions = 0
        self.refused: list[Output] = []  # for the caller to pass on and clear
        # Asked once for each request, with the tokens that are not cached: is another worker to compute its prompt?
        self.sends_away: Callable[[int], bool] | None = None
        self._reuse = Reuse(self.pages, self.states, self.sessions, lookahead)
        self._capacity, self._lookahead = capacity, lookahead
        self._free_rows = list(range(capacity.max_batch_size, 0, -1))
        self._waiting: deque[Sequence] = deque()
        self._behind: dict[int, Sequence] = {}  # another request of their session has its turn
        self._running: dict[int, Sequence] = {}  # by id, oldest first
        self._leaving: list[Sequence] = []  # ended or preempted, but part of a step in flight
        self._in_flight: deque[_Step] = deque()
        self._reserved: dict[int, tuple[int, list[int]]] = {}  # the row and pages that a hand-off may write to
        self._arrived: list[tuple[Sequence, int]] = []  # with their drafts; the device has yet to hear of them
        self._unhashed: list[tuple[Sequence, int]] = []  # the last plan's chunks and their ends, yet to be published

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def queued(self) -> int:
        return len(self._waiting) + len(self._behind) + sum(not sequence.ended for sequence in self._leaving)

    def decoding(self) -> tuple[int, bool]:
        """How many sequences are due a round, and whether one of them was given a seed."""
        seeds = [sequence.sampling.seed for sequence in self._running.values() if sequence.due]
        return len(seeds), seeds.count(None) < len(seeds)

    def submit(self, request: Request, hold: bool = False) -> None:
        """With `hold`, only the prompt is computed. It keeps its row and pages, unpreempted, until it is aborted."""
        session = self.sessions.get(request.session)
        sequence = Sequence(request, self._capacity, self._lookahead, hold, session)
        if session is not None:
            session.turns.append(sequence.id)
        if session is None or len(session.turns) == 1:
            self._waiting.append(sequence)
        else:
            self._behind[sequence.id] = sequence

    def abort(self, request_id: int) -> None:
        if (running := self._running.get(request_id)) is not None:
            running.ended = True
            self._stop(running)
            return
        if (waiting := next((each for each in self._waiting if each.id == request_id), None)) is not None:
            self._waiting.remove(waiting)
        if (waiting := waiting or self._behind.pop(request_id, None)) is not None:
            self._end_turn(waiting)
        for sequence in self._leaving:
            sequence.ended |= sequence.id == request_id

    def sequence(self, request_id: int) -> Sequence:
        """One that has a row."""
        return self._running[request_id]

    def arrive(self, request_id: int, tokens: list[int], cached_tokens: int, drafts: int) -> None:
        """The state of a sequence that was away is in its room, and so are its drafts. `tokens` follow its prompt."""
        sequence = self._running[request_id]
        self.pages.release(self._reserved.pop(request_id)[1])
        sequence.tokens += () if sequence.held else tokens
        sequence.away, sequence.cached_tokens = False, cached_tokens
        self._publish(sequence, len(sequence.tokens) - (not sequence.held))
        self._arrived.append((sequence, drafts or NOT_DRAFTED))

    def compute_here(self, request_id: int) -> None:
        """A sequence that was away starts again, in other room."""
        self._stop(self._running[request_id])

    def unreserve(self, request_id: int) -> None:
        """Nothing more will be written to the room of a sequence that did not arrive."""
        row, pages = self._reserved.pop(request_id)
        self.pages.release(pages)
        self._free_rows.append(row)

    def plan(self, steps: int) -> StepPlan | None:
        """The next step, or None if nothing can run until one in flight has retired."""
        self._publish_chunks()
        plan = StepPlan(steps=steps)
        entering = self._plan_arrivals(plan)
        rounds, starved = self._plan_rounds(plan)
        chunks = self._plan_chunks(plan, admit=not starved and all(sequence.ended for sequence in self._leaving))
        turns = chunks + rounds
        if not plan.has_sequences:
            return None
        self._reuse.complete(plan)
        for turn in turns:
            turn.sequence.steps_in_flight += 1
            turn.sequence.least_in_flight += turn.least
            turn.sequence.most_in_flight += turn.most
        self._in_flight.append(_Step(turns, entering))
        return plan

    def retire(self, result: StepResult) -> list[Output]:
        """Take in the result of the oldest step in flight."""
        self._publish_chunks()
        outputs, step = [], self._in_flight.popleft()
        for sequence in step.entering:
            sequence.steps_in_flight -= 1
        for index, (turn, tokens) in enumerate(zip(step.turns, result.tokens, strict=True)):
            sequence = turn.sequence
            sequence.steps_in_flight -= 1
            sequence.least_in_flight -= turn.least
            sequence.most_in_flight -= turn.most
            if tokens and not (sequence.ended or sequence.held):
                sequence.tokens += tokens
                self._publish(sequence, len(sequence.tokens) - 1)
                finish = sequence.finish
                outputs.append(
                    Output(sequence.id, tokens, finish, sequence.cached_tokens or 0, result.logprobs.get(index))
                )
                if finish is not None:
                    sequence.ended = sequence.finished = True
                    if sequence.id in self._running:
                        self._stop(sequence)
        for sequence in [sequence for sequence in self._leaving if sequence.steps_in_flight == 0]:
            self._leaving.remove(sequence)
            self._release(sequence)
        return outputs

    def _plan_arrivals(self, plan: StepPlan) -> list[Sequence]:
        arrived, self._arrived = [each for each in self._arrived if not each[0].ended], []
        for sequence, drafted in arrived:
            sequence.steps_in_flight += 1
            plan.admissions.append(sequence.admission(drafted))
            plan.page_writes.append(PageWrite(sequence.row, 0, list(sequence.pages)))
            if sequence.held:
                plan.held.append(Held(sequence.id, sequence.row, sequence.cached_tokens or 0))
        return [sequence for sequence, _ in arrived]

    def _plan_rounds(self, plan: StepPlan) -> tuple[list[_Turn], bool]:
        turns, starved = [], False
        width = plan.steps + 1
        for sequence in list(self._running.values()):
            if not sequence.due:
                continue
            if sequence.id not in self._running:
                break  # preempted just now, with all after it that are due
            longest = min(len(sequence.tokens) + sequence.most_in_flight + width, sequence.limit)
            needed = pages_for(longest) - len(sequence.pages)
            if needed > 0:
                if starved or not self._make_room(needed, sequence):
                    starved = True
                    continue
                pages = self.pages.take(needed)
                plan.page_writes.append(PageWrite(sequence.row, len(sequence.pages), pages))
                sequence.pages += pages
            plan.round_rows.append(sequence.row)
            turns.append(_Turn(sequence, 1, width))
        return turns, starved

    def _make_room(self, needed: int, sequence: Sequence) -> bool:
        """Drop idle sessions' state, and then preempt younger sequences, the youngest first. If pages are about to
        come back anyway, wait for those."""
        while self.pages.free < needed:
            if self.sessions.evict():
                continue
            youngest = next((each for each in reversed(self._running.values()) if not each.pinned), sequence)
            if self._leaving or youngest is sequence:
                return False
            self.preemptions += 1
            self._stop(youngest)
        return True

    def _plan_chunks(self, plan: StepPlan, admit: bool) -> list[_Turn]:
        turns: list[_Turn] = []
        budget = self._capacity.max_prefill_tokens
        unfinished = (sequence for sequence in list(self._running.values()) if sequence.unscheduled)
        while budget and len(turns) < MAX_PREFILL_ROWS:
            sequence = next(unfinished, None) or (self._admit(plan) if admit else None)
            if sequence is None:
                break
            if sequence.away:
                continue
            start = len(sequence.tokens) - sequence.unscheduled
            count = min(sequence.stops[0] - start if sequence.stops else sequence.unscheduled, budget)
            plan.chunks.append(Chunk(sequence.row, start, count))
            if start + count in sequence.stops:
                self._reuse.save(sequence, plan)
            sequence.unscheduled -= count
            budget -= count
            self._unhashed.append((sequence, start + count))
            yields = int(sequence.unscheduled == 0)
            if yields and sequence.held:
                plan.held.append(Held(sequence.id, sequence.row, sequence.cached_tokens or 0))
            turns.append(_Turn(sequence, yields, yields))
        return turns

    def _admit(self, plan: StepPlan) -> Sequence | None:
        if not (self._waiting and self._free_rows):
            return None
        sequence = self._waiting[0]
        for other, end in self._unhashed:
            if other.tokens[:PAGE_TOKENS] == sequence.tokens[:PAGE_TOKENS]:
                self._publish(other, end)  # they can share this step: each layer stores all keys before it reads any
        try:
            start = self._reuse.find(sequence)
        except StaleState as error:
            self.refused.append(Output(sequence.id, [], "length", 0, error=str(error)))
            self.abort(sequence.id)
            return None
        if not self._has_room(sequence, start):
            if self._running or self._leaving or self._reserved or sequence.session is None:
                return None
            self.sessions.drop(sequence.session)  # nothing else is left that could make room
            start = self._reuse.find(sequence)
        self._waiting.popleft()
        sequence.row = self._free_rows.pop()
        self._reuse.resume(sequence, start, plan)
        sequence.pages += self.pages.take(self._pages_at_start(sequence) - len(start.pages))
        self._running[sequence.id] = sequence
        uncached = len(sequence.tokens) - start.position
        sequence.away = self.sends_away is not None and not sequence.stays and self.sends_away(uncached)
        sequence.stays = True
        if sequence.away:
            sequence.stops = []
            self.pages.hold(sequence.pages)  # a transfer cannot be called back, and may outlast its request
            self._reserved[sequence.id] = sequence.row, list(sequence.pages)
            plan.reserved.append(sequence.id)
            return sequence
        sequence.unscheduled = uncached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start.position
        plan.admissions.append(sequence.admission())
        plan.page_writes.append(PageWrite(sequence.row, 0, list(sequence.pages)))
        return sequence

    def _pages_at_start(self, sequence: Sequence) -> int:
        """A hand-off that brings drafts also brings the state of the first token."""
        return pages_for(len(sequence.tokens) + (self.sends_away is not None and not sequence.stays))

    def _has_room(self, sequence: Sequence, start: Start) -> bool:
        # Leave a page for each running sequence, or the newcomer would be preempted as soon as it was computed.
        needed = self._pages_at_start(sequence) - len(start.pages) + len(self._running)
        while (short := needed - self.pages.free_after_holding(start.pages)) > 0:
            if short > self.sessions.held_pages or not self.sessions.evict(spare=sequence.session):
                return False
        return True

    def _publish_chunks(self) -> None:
        """Hashing a long prompt takes milliseconds, so it waits until the device is at work on it. Later steps may use
        the pages at once, since steps run in order."""
        while self._unhashed:
            self._publish(*self._unhashed.pop(0))

    def _publish(self, sequence: Sequence, computed: int) -> None:
        full = min(computed, len(sequence.tokens) - self._lookahead) // PAGE_TOKENS
        if full > sequence.published:
            pages = sequence.pages[sequence.published : full]
            for page, key in zip(pages, sequence.keys(sequence.published, full), strict=True):
                self.pages.publish(page, key)
            sequence.published = full

    def _stop(self, sequence: Sequence) -> None:
        del self._running[sequence.id]
        if sequence.steps_in_flight:
            self._leaving.append(sequence)
        else:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._reuse.leave(sequence)
        if not sequence.away:
            self._free_rows.append(sequence.row)
        sequence.row, sequence.away = 0, False
        if sequence.ended:
            self._end_turn(sequence)
        else:
            self._waiting.appendleft(sequence)  # it starts again from its tokens so far, mostly out of the cache

    def _end_turn(self, sequence: Sequence) -> None:
        if (session := sequence.session) is not None:
            session.turns.remove(sequence.id)
            if session.turns and (following := self._behind.pop(session.turns[0], None)) is not None:
                self._waiting.append(following)
