"""Where a sequence can start instead of at its first token, and what it leaves for later ones."""

from typing import NamedTuple

from fusegraph.errors import StaleState
from fusegraph.plan import PAGE_TOKENS, Copy, StepPlan, pages_for
from fusegraph.scheduler.pages import Pages
from fusegraph.scheduler.saved import Saved, SavedStates
from fusegraph.scheduler.sequence import Sequence
from fusegraph.scheduler.sessions import Resident, Sessions

TEMPLATE_TOKENS = 8  # at a prompt's end, which a chat template may write differently once an answer follows them
WORTH_A_STEP = 2 * PAGE_TOKENS


class Start(NamedTuple):
    position: int
    pages: list[int]
    saved: Saved | None
    shared: int  # how far the prefix cache has the pages, even if no recurrent state was saved there


class Reuse:
    """A step copies states in two places: before its prefill, and after it. Keys are published only once the step is
    planned, so that nothing restores a state before it was saved."""

    def __init__(self, pages: Pages, states: SavedStates, sessions: Sessions, lookahead: int) -> None:
        self._pages, self._states, self._sessions, self._lookahead = pages, states, sessions, lookahead
        self._recurrent = states.total > 0
        self._copies: list[Copy] = []  # out of rows that have ended. Only a later step can write those rows
        self._unpublished: list[tuple[Saved, bytes]] = []

    def find(self, sequence: Sequence) -> Start:
        usable = (len(sequence.tokens) - 1) // PAGE_TOKENS  # the last token must give logits
        pages, saved = self._pages.find(sequence.keys(0, usable)), None
        keys, shared = list(sequence.keys(0, len(pages))), len(pages) * PAGE_TOKENS
        while self._recurrent and pages and (saved := self._states.find(keys[len(pages) - 1])) is None:
            pages.pop()
        if (session := sequence.session) is not None and (resident := session.resident) is not None:
            position, own = resident.reaches(sequence.tokens, self._lookahead, self._recurrent)
            if position >= len(pages) * PAGE_TOKENS:
                try:
                    if own is not None:
                        self._states.check(own, session.name)
                except StaleState:
                    self._sessions.drop(session)
                    raise
                return Start(position, resident.pages[: pages_for(position)], own, shared)
        return Start(len(pages) * PAGE_TOKENS, pages, saved, shared)

    def resume(self, sequence: Sequence, start: Start, plan: StepPlan) -> None:
        """Give the sequence, which has its row, what it starts from. The rest of its session's state goes."""
        self._pages.hold(start.pages)
        sequence.pages, sequence.published = list(start.pages), start.position // PAGE_TOKENS
        if start.saved is not None:
            plan.restores.append(Copy(self._states.slot(start.saved), sequence.row))
            self._states.hold(start.saved)
        if (session := sequence.session) is not None:
            self._sessions.drop(session)
        self._remember(sequence, start.saved)
        if self._recurrent:
            before_answer = (sequence.prompt_tokens - TEMPLATE_TOKENS) // PAGE_TOKENS * PAGE_TOKENS
            stops = {before_answer, *([start.shared] if start.shared - start.position >= WORTH_A_STEP else [])}
            sequence.stops = sorted(stop for stop in stops if stop > start.position)

    def save(self, sequence: Sequence, plan: StepPlan) -> None:
        """This step's chunk ends at the sequence's next stop."""
        position = sequence.stops.pop(0)
        if (saved := self._states.take(position)) is None:
            return
        plan.saves.append(Copy(sequence.row, self._states.slot(saved)))
        (key,) = sequence.keys(position // PAGE_TOKENS - 1, position // PAGE_TOKENS)
        self._unpublished.append((saved, key))
        if position < sequence.prompt_tokens:
            self._states.hold(saved)
            self._remember(sequence, saved)

    def complete(self, plan: StepPlan) -> None:
        plan.restores[:0], self._copies = self._copies, []
        for saved, key in self._unpublished:
            self._states.publish(saved, key)
            self._states.release(saved)
        self._unpublished = []

    def leave(self, sequence: Sequence) -> None:
        """The sequence gives up its row. No step in flight uses it."""
        session, saved = sequence.session, sequence.saved
        if session is None or sequence.away or not sequence.ended or session.generation != sequence.generation:
            self._pages.release(sequence.pages)
            self._states.release(saved)
        else:
            computed = len(sequence.tokens) - max(sequence.unscheduled, 1)
            # After an abort the device has gone on past the tokens that the host heard.
            last = self._states.take(computed) if sequence.finished else None
            if last is not None:
                self._copies.append(Copy(sequence.row, self._states.slot(last)))
            kept = pages_for(computed)
            self._pages.release(sequence.pages[kept:])
            states = [each for each in (saved, last) if each is not None]
            self._sessions.keep(
                session, Resident(sequence.tokens, computed, sequence.pages[:kept], sequence.published, states)
            )
        sequence.pages, sequence.saved, sequence.stops = [], None, []

    def _remember(self, sequence: Sequence, saved: Saved | None) -> None:
        """Takes over one hold on `saved`. Only a session has a use for it."""
        if sequence.session is not None:
            sequence.saved, saved = saved, sequence.saved
        self._states.release(saved)
