"""The prefix cache: where a sequence can start instead of at its first token, and what it leaves for later ones."""

from typing import NamedTuple

from fusegraph.core.limits import USEFUL_PREFIX
from fusegraph.core.step_plan import PAGE_TOKENS, Copy, Save, StateWrite, StepPlan, pages_for
from fusegraph.errors import StaleState
from fusegraph.scheduler.cache_tier import CacheTier, furthest
from fusegraph.scheduler.catch_up import CatchUpPlanner, NoCatchUp
from fusegraph.scheduler.host_cache import HostCache
from fusegraph.scheduler.page_groups import Pages
from fusegraph.scheduler.recurrent_states import NO_SLOT, Snapshot
from fusegraph.scheduler.sequence import Sequence, SequenceState
from fusegraph.scheduler.sessions import Resident, Sessions

TEMPLATE_TOKENS = 8  # at a prompt's end, which a chat template may write differently once an answer follows them


class ResumePoint(NamedTuple):
    """The position up to which a sequence's state is cached, with the pages and the recurrent state that hold it."""

    position: int
    pages: Pages
    saved: Snapshot | None
    shared: int  # how far the prefix cache has the pages, even if no recurrent state was saved there


class PrefixCache:
    """Finds, publishes and releases the state of sequences: their pages, recurrent states and sessions' state.

    A step restores recurrent states before its prefill, and saves them during it. Their keys are published only once
    the step is planned, so that nothing restores a state before it was saved.
    """

    def __init__(
        self,
        device: CacheTier,
        host: HostCache,
        sessions: Sessions,
        lookahead: int,
        catch_up: CatchUpPlanner | NoCatchUp,
    ) -> None:
        self._catch_up = catch_up
        self._device, self._host, self._sessions, self._lookahead = device, host, sessions, lookahead
        self._pages, self._states, self._recurrent = device.pages, device.states, device.shape.recurrent
        self._shares_step = False  # pages were published that the step being planned has yet to write
        self._unpublished: list[tuple[Snapshot, bytes, str | None]] = []
        self._unhashed: list[tuple[Sequence, int]] = []  # the last plan's chunks and their ends, yet to be published

    def find(self, sequence: Sequence) -> ResumePoint:
        """The furthest point from which a waiting sequence can go on, in the shared cache or in its session."""
        for other, end in self._unhashed:
            if other.tokens[:PAGE_TOKENS] == sequence.tokens[:PAGE_TOKENS]:
                self._publish(other, end)  # they can share this step: each layer stores all keys before it reads any
                self._shares_step = True
        if not sequence.reuses:
            return self.beginning()
        cached = self._find_shared(sequence)
        own = self._find_in_session(sequence, cached.shared)
        return own if own is not None and own.position >= cached.position else cached

    def beginning(self) -> ResumePoint:
        """The point from which a sequence uses nothing that is cached."""
        return ResumePoint(0, self._pages.none(), None, 0)

    def state_blocks(self, start: ResumePoint) -> int:
        """The blocks that `resume` takes for recurrent state."""
        return 1 + self._states.blocks_to_hold(start.saved) if self._recurrent else 0

    def resume(self, sequence: Sequence, start: ResumePoint, plan: StepPlan) -> None:
        """Give the sequence, which has its row, what it starts from. The rest of its session's state goes."""
        self._pages.reuse(start.pages, sequence.caller.tag)
        sequence.pages, sequence.published = start.pages[:], start.position // PAGE_TOKENS
        sequence.borrowed, sequence.prefetched, sequence.draft_gap = start.position > 0, False, 0
        if start.saved is not None:
            self._states.reuse(start.saved, sequence.caller.tag)
        if (session := sequence.session) is not None:
            self._sessions.drop(session)
        if self._recurrent:
            sequence.state_slot = self._states.take()
            if start.saved is not None:
                plan.restores.append(Copy(start.saved.slot, sequence.state_slot))
            self._remember(sequence, start.saved)
            before_answer = (sequence.prompt_tokens - TEMPLATE_TOKENS) // PAGE_TOKENS * PAGE_TOKENS
            stops = {before_answer, *([start.shared] if start.shared - start.position >= USEFUL_PREFIX else [])}
            sequence.stops = sorted(stop for stop in stops if stop > start.position)

    def plan_state(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        """Tell the device where the sequence's recurrent state is, and where to save it at its stops up to `end`."""
        if not self._recurrent:
            return
        saves = []
        while sequence.stops and sequence.stops[0] <= end:
            position = sequence.stops.pop(0)
            if sequence.session is not None and not self._device.blocks.free:
                self._sessions.evict()  # or a pool full of idle sessions would save nothing for those in use
            if (slot := self._states.take()) == NO_SLOT:
                continue
            saves.append(Save(slot, position))
            saved = self._states.snapshot(slot, position)
            self._unpublished.append((saved, sequence.key_before(position), sequence.caller.tag))
            if position < sequence.prompt_tokens:
                self._states.hold(slot)
                self._remember(sequence, saved)
        plan.state_writes.append(StateWrite(sequence.row, sequence.state_slot, saves))

    def advance(self, sequence: Sequence, computed: int) -> None:
        """The steps for the sequence's first `computed` tokens are launched, and none of those can be rejected.

        Publish their full pages, and release those that have left their window. Steps run in order, so a step in
        flight has read a page before a later one writes to it.
        """
        self._publish(sequence, computed)
        position = sequence.published * PAGE_TOKENS
        if sequence.pause_at is not None:  # another worker reads the windows at the prompt's end
            position = min(position, sequence.prompt_tokens)
        self._pages.slide(sequence.pages, position)

    def publish_later(self, sequence: Sequence, computed: int) -> None:
        """Publish a chunk at the next `publish_pending`. Hashing a long prompt takes milliseconds, so it waits until
        the device is at work on it. Later steps may use the pages at once, since steps run in order."""
        self._unhashed.append((sequence, computed))

    def publish_pending(self) -> None:
        while self._unhashed:
            sequence, end = self._unhashed.pop(0)
            self.advance(sequence, end)
            if end == len(sequence.tokens):
                self._host.offer(sequence)

    def prefetch(self, sequence: Sequence, start: ResumePoint, plan: StepPlan) -> bool:
        """Whether this step loads state from the host for a waiting sequence, which then has to wait for the next."""
        return self._host.prefetch(sequence, start.position, plan)

    def complete(self, plan: StepPlan) -> None:
        """Finish a plan that has all its room: add stores to the host, and publish the states that it saves."""
        if not self._shares_step:
            self._host.plan_stores(plan)
        self._shares_step = False
        for saved, key, tag in self._unpublished:
            self._states.publish(saved, key, tag)
            self._states.release(saved)
        self._unpublished = []

    def discard(self, sequence: Sequence) -> None:
        """Take all of a sequence's state out of the cache."""
        keys = list(sequence.keys(0, sequence.published))
        self._device.discard(keys)
        self._host.tier.discard(keys)

    def leave(self, sequence: Sequence) -> None:
        """Pass the state of a sequence that gives up its row to its session, or release it. No step uses it."""
        self._host.offer(sequence)
        session, finished = sequence.session, sequence.state is SequenceState.FINISHED
        is_sound = finished or (sequence.state is SequenceState.ABORTED and not sequence.gave_nan)
        if session is None or not is_sound or session.generation != sequence.generation:
            self.release(sequence)
            return
        computed = len(sequence.tokens) - max(sequence.unscheduled, 1)
        saved = [] if sequence.saved is None else [sequence.saved]
        if self._recurrent and finished:  # after an abort the device has gone on past the tokens that the host heard
            self._states.hold(sequence.state_slot)
            saved.append(self._states.snapshot(sequence.state_slot, computed))
        pages = sequence.pages[: pages_for(computed)]
        resident = Resident(
            cache_scope=sequence.caller.cache_scope,
            tokens=sequence.tokens,
            computed=computed,
            pages=pages,
            published=sequence.published,
            saved=saved,
            blocks=self._pages.blocks_of(pages) + len(saved),
        )
        self._sessions.keep(session, resident)
        sequence.pages, sequence.saved = sequence.pages[pages.count :], None
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        """Give up a sequence's pages and recurrent states. What was published stays cached."""
        self._pages.release(sequence.pages)
        self._states.release(sequence.saved)
        self._states.release_slot(sequence.state_slot)
        sequence.pages, sequence.saved, sequence.state_slot, sequence.stops = self._pages.none(), None, NO_SLOT, []

    def _find_shared(self, sequence: Sequence) -> ResumePoint:
        """The furthest page boundary at which every group has what the sequence needs in the cache."""
        position, paged, pages = furthest([self._device], sequence.keys(0, sequence.reusable_pages))
        saved = None
        if self._recurrent and position:
            saved = self._states.find(sequence.key_before(position), position)
        return ResumePoint(position, self._pages.before(pages, position), saved, shared=paged)

    def _find_in_session(self, sequence: Sequence, shared: int) -> ResumePoint | None:
        if (session := sequence.session) is None or (resident := session.state_for(sequence.caller)) is None:
            return None
        position, saved = resident.reaches(sequence.tokens, self._lookahead, self._recurrent)
        if self._pages.resumable(resident.pages, position) < position:
            return None
        try:
            if saved is not None:
                self._states.check(saved, session.name)
        except StaleState:
            self._sessions.drop(session)
            raise
        return ResumePoint(position, self._pages.before(resident.pages, position), saved, shared)

    def _publish(self, sequence: Sequence, computed: int) -> None:
        """Offer the full pages among the sequence's first `computed` tokens to others."""
        full = min(computed, len(sequence.tokens) - self._lookahead) // PAGE_TOKENS
        if full > (first := sequence.published):
            self._pages.publish(sequence.pages, first, list(sequence.keys(first, full)), sequence.caller.tag)
            sequence.published = full
            self._catch_up.published(sequence, first)

    def _remember(self, sequence: Sequence, saved: Snapshot | None) -> None:
        """Takes over one hold on `saved`. Only a session has a use for it."""
        if sequence.session is not None:
            sequence.saved, saved = saved, sequence.saved
        self._states.release(saved)
