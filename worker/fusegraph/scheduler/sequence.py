"""The host's record of one request."""

import operator
import secrets
from collections.abc import Iterator

from fusegraph.plan import NOT_DRAFTED, PAGE_TOKENS, Admission
from fusegraph.protocol import Capacity, Finish, Request
from fusegraph.scheduler.pages import page_key
from fusegraph.scheduler.saved import Saved
from fusegraph.scheduler.sessions import Session


class Sequence:
    def __init__(
        self, request: Request, capacity: Capacity, lookahead: int, held: bool, session: Session | None
    ) -> None:
        sampling = request.sampling
        self.id = request.id
        self.sampling = sampling
        self.seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
        ends = () if sampling.ignore_eos and not sampling.constrained else capacity.eos_token_ids
        self.stop_ids = frozenset(map(int, (*sampling.stop_token_ids, *ends)))
        self.tokens = list(map(operator.index, request.prompt))  # as far as the host has heard
        self.prompt_tokens = len(self.tokens)
        self.limit = capacity.max_context_tokens
        if sampling.max_tokens is not None:
            self.limit = len(self.tokens) + int(sampling.max_tokens)
        self.cached_tokens: int | None = None  # at its first admission
        self.ended = False
        self.finished = False  # it has ended, and not by an abort
        self.held = held
        self.pause_at = None if request.pause_after is None else len(self.tokens) + request.pause_after
        self.away = False  # it has its room, and another worker computes its prompt
        self.stays = False  # that was tried, or not wanted
        self.session = session
        self.generation = 0 if session is None else session.generation
        self._lookahead = lookahead
        self._keys: list[bytes] = []

        # These hold while it has a row.
        self.row = 0
        self.pages: list[int] = []
        self.published = 0  # pages
        self.unscheduled = 0  # the tokens that its prefill has yet to launch
        self.stops: list[int] = []  # where its prefill pauses to save the recurrent state
        self.saved: Saved | None = None  # the last such state, held for its session
        self.steps_in_flight = 0
        self.least_in_flight = 0  # the tokens that those steps will add if no stop token comes
        self.most_in_flight = 0

    @property
    def finish(self) -> Finish | None:
        """After a token was generated: the same rule by which the device ends a row."""
        if self.tokens[-1] in self.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None

    @property
    def due(self) -> bool:
        """Whether it needs another round, as far as the host can tell."""
        end = min(self.limit, self.pause_at or self.limit)
        return not (self.unscheduled or self.held or self.away) and len(self.tokens) + self.least_in_flight < end

    @property
    def pinned(self) -> bool:
        """It cannot be preempted."""
        return self.held or self.away or self.pause_at is not None

    def admission(self, drafted: int = NOT_DRAFTED) -> Admission:
        tokens = list(self.tokens)
        return Admission(
            self.row, self.id, tokens, self.prompt_tokens, self.limit, self.sampling, self.seed, self.stop_ids, drafted
        )

    def keys(self, first: int, end: int) -> Iterator[bytes]:
        """The cache keys of these full pages."""
        for index in range(first, end):
            while len(self._keys) <= index:
                start = len(self._keys) * PAGE_TOKENS
                previous = self._keys[-1] if self._keys else b""
                self._keys.append(page_key(previous, self.tokens[start : start + PAGE_TOKENS + self._lookahead]))
            yield self._keys[index]
