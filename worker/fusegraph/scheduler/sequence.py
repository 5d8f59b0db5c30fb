"""The host's record of one request."""

import operator
import secrets
from collections.abc import Iterator
from enum import Enum, auto

from fusegraph.core.request import Capacity, Finish, PromptLogprobs, Request
from fusegraph.core.step_plan import NOT_DRAFTED, PAGE_TOKENS, Admission
from fusegraph.scheduler.page_groups import Pages
from fusegraph.scheduler.page_pool import page_key
from fusegraph.scheduler.prompt_scores import PromptScores
from fusegraph.scheduler.recurrent_states import NO_SLOT, Snapshot
from fusegraph.scheduler.sessions import Session


class SequenceState(Enum):
    """Where a sequence is in its life. One that is preempted or has ended keeps its row while a step uses it."""

    WAITING = auto()  # it has never been admitted
    LOADING = auto()  # it has its row and pages, and a KV connector fills them
    RUNNING = auto()
    PREEMPTED = auto()  # it will be admitted again, and computed here
    FINISHED = auto()  # by a stop token or its limit
    ABORTED = auto()  # by its caller or a failure, or since a KV connector brought its whole answer


# Every step asks these of every sequence, and a look-up in an enum class is slow.
_RUNNING = SequenceState.RUNNING
_ENDS = (SequenceState.FINISHED, SequenceState.ABORTED)


class Sequence:
    """A request as the scheduler tracks it: its tokens so far, its state, and its row and pages while it has them."""

    def __init__(
        self, request: Request, capacity: Capacity, lookahead: int, held: bool, session: Session | None, pages: Pages
    ) -> None:
        sampling = request.sampling
        self.id = request.id
        self.sampling = sampling
        self.caller = request.caller
        self.seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
        ends = () if sampling.ignore_eos and not sampling.constrained else capacity.eos_token_ids
        self.stop_ids = frozenset(map(int, (*sampling.stop_token_ids, *ends)))
        self.tokens = list(map(operator.index, request.prompt))  # as far as the host has heard
        self.prompt_tokens = len(self.tokens)
        self.limit = capacity.max_context_tokens
        if sampling.max_tokens is not None:
            self.limit = len(self.tokens) + int(sampling.max_tokens)
        self.cached_tokens: int | None = None  # at its first admission
        self.state = SequenceState.WAITING
        self.gave_nan = False  # in this try or an earlier one
        self.prefetched = False  # since it last ran, what the host cache had of it was loaded
        self.held = held  # it is a beam search's prompt, and gets no rounds
        self.pause_at = None if request.pause_after is None else len(self.tokens) + request.pause_after
        self.session = session
        self.scores: PromptScores | None = None  # if asked for, until its first tokens take them along
        if sampling.prompt_logprobs is not None:
            self.scores = PromptScores(len(self.tokens), min(int(sampling.prompt_logprobs), capacity.vocab_size))
        self.generation = 0 if session is None else session.generation
        self._lookahead = lookahead
        self._keys: list[bytes] = []

        # These hold while it has a row.
        self.row = 0
        self.adapter_slot = 0
        self.pages = pages  # none, at first
        self.state_slot = NO_SLOT  # of its recurrent state
        self.published = 0  # pages
        self.draft_gap: int | None = 0  # the first position that a draft model lacks; None while it keeps up
        self.borrowed = False  # it started from cached state, and has yet to get a token out of that
        self.unscheduled = 0  # the tokens that its prefill has yet to launch
        self.stops: list[int] = []  # where its prefill saves the recurrent state
        self.saved: Snapshot | None = None  # the last such state, held for its session
        self.steps_in_flight = 0
        self.least_in_flight = 0  # the tokens that those steps will add if no stop token comes
        self.most_in_flight = 0

    @property
    def ended(self) -> bool:
        return self.state in _ENDS

    @property
    def finish(self) -> Finish | None:
        """Why its last generated token ends it, if it does. The device ends a row by the same rule."""
        if self.tokens[-1] in self.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None

    @property
    def due(self) -> bool:
        """Whether it needs another round, as far as the host can tell."""
        if self.state is not _RUNNING or self.unscheduled or self.held:
            return False
        return len(self.tokens) + self.least_in_flight < min(self.limit, self.pause_at or self.limit)

    @property
    def pinned(self) -> bool:
        """Whether a search, a load or another worker relies on its room, so that it cannot be preempted."""
        return self.held or self.state is SequenceState.LOADING or self.pause_at is not None

    @property
    def reuses(self) -> bool:
        """Whether it may start from cached state. That has no logits to score a prompt with, and may hold NaN."""
        return self.scores is None and not self.gave_nan

    @property
    def reusable_pages(self) -> int:
        """How many of its pages may come out of a cache. Its last token must be computed, to give logits."""
        return (len(self.tokens) - 1) // PAGE_TOKENS

    def take_scores(self) -> PromptLogprobs | None:
        scores, self.scores = self.scores, None
        return None if scores is None else scores.logprobs

    def isolate(self) -> None:
        """From now on, no other request can find what this one caches."""
        self.caller, self._keys = self.caller.isolated(), []

    def admission(self, drafted: int = NOT_DRAFTED) -> Admission:
        return Admission(
            row=self.row,
            request_id=self.id,
            tokens=list(self.tokens),
            prompt_tokens=self.prompt_tokens,
            limit=self.limit,
            sampling=self.sampling,
            seed=self.seed,
            stop_ids=self.stop_ids,
            drafted=drafted,
            adapter_slot=self.adapter_slot,
            scope=self.caller.scope_number,
        )

    def key_before(self, position: int) -> bytes:
        """The cache key of the page that ends at `position`."""
        return next(self.keys(position // PAGE_TOKENS - 1, position // PAGE_TOKENS))

    def keys(self, first: int, end: int) -> Iterator[bytes]:
        """The cache keys of these full pages."""
        for index in range(first, end):
            while len(self._keys) <= index:
                start = len(self._keys) * PAGE_TOKENS
                previous = self._keys[-1] if self._keys else page_key(self.caller.cache_scope, ())
                self._keys.append(page_key(previous, self.tokens[start : start + PAGE_TOKENS + self._lookahead]))
            yield self._keys[index]
