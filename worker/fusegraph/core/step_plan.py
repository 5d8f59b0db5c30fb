"""What the scheduler tells the runner, and what it hears back: plain data that can cross a process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusegraph.core.beam_params import Search
from fusegraph.core.request import Logprobs, PromptLogprobs, Sampling

PAGE_TOKENS = 16
MAX_PREFILL_ROWS = 32  # prompts in one step; every prefill graph samples this many rows
MAX_SAVES = 2  # the recurrent states that one chunk can save on its way
NO_TOKEN = -1  # is chosen if a logit is NaN or plus infinity. It ends its row, and is the last of its result
NOT_DRAFTED = -1  # a row's count of drafts if the drafter had no turn, as after a prefill; 0 if it found none
END_OF_ANSWER = -1  # in the ring of recent answers


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True, slots=True)
class Admission:
    """A sequence takes over a device row."""

    row: int
    request_id: int
    tokens: list[int]
    prompt_tokens: int  # fewer than `tokens` after a preemption
    limit: int  # the length at which it ends
    sampling: Sampling
    seed: int
    stop_ids: frozenset[int]
    drafted: int = NOT_DRAFTED  # after a hand-off, the drafts that are in the row already
    scope: int = 0  # `Caller.scope_number`: it may draft from the recent answers that have the same
    adapter_slot: int = 0  # 0 for no adapter


@dataclass(frozen=True, slots=True)
class PageWrite:
    """`pages` go into a row's page tables, from entry `first` on."""

    row: int
    first: int
    pages: list[list[int]]  # for each paged group


class Save(NamedTuple):
    """A prefill stores the recurrent state at `position` in this slot too."""

    slot: int
    position: int


@dataclass(frozen=True, slots=True)
class StateWrite:
    """A row's recurrent state is in `slot`, and its chunk of this step makes these `saves`, in order."""

    row: int
    slot: int
    saves: Sequence[Save] = ()


@dataclass(frozen=True, slots=True)
class AnswerWrite:
    """`tokens` go into the ring of recent answers, from the place `first` on."""

    first: int
    tokens: list[int]
    scope: int
    oldest: int  # where the ring's oldest token lies afterwards


@dataclass(frozen=True, slots=True)
class AdapterLoad:
    """That version of an adapter goes from host memory into a slot."""

    slot: int
    version: str


@dataclass(frozen=True, slots=True)
class Chunk:
    """A stretch of a row's known tokens to compute. The one that reaches their end yields a token."""

    row: int
    start: int
    count: int
    alternatives: int | None = None  # to report with the log-probability of each next token; None: no report


@dataclass(frozen=True, slots=True)
class Copy:
    """Copies every layer's recurrent state from one slot to another."""

    source: int
    target: int


@dataclass(frozen=True, slots=True)
class Move:
    """Copies pages, or recurrent states, between the device's pool and the host's."""

    pool: int  # the index of a paged group. The one after the last stands for the recurrent states
    device: list[int]
    host: list[int]


@dataclass(frozen=True, slots=True)
class Held:
    """This step completes a prompt that was submitted to be held."""

    request_id: int
    row: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class SearchStart:
    """A beam search takes over a search row."""

    search_row: int
    row: int
    prompt_tokens: int
    search: Search
    stop_ids: frozenset[int]
    logit_bias: Mapping[int, float]


@dataclass(frozen=True, slots=True)
class Pick:
    """A search chooses its token `depth`."""

    search_row: int
    depth: int
    remaining: int  # the tokens that may follow
    beams: int  # the most that it goes on from,
    width: int  # and the most that it may keep
    stopped: list[int]  # candidates of the pick before that must not go on


@dataclass(frozen=True, slots=True)
class Candidates:
    """What a pick found, the best first. The first `2 * width` count, as far as their scores are finite."""

    width: int
    scores: NDArray[np.float32]
    parents: NDArray[np.int32]
    tokens: NDArray[np.int32]
    nodes: NDArray[np.int32]
    ended: NDArray[np.int32]
    failed: bool  # a beam had a logit that is NaN or plus infinity


@dataclass(slots=True)
class StepPlan:
    """All that the runner does in one step."""

    admissions: list[Admission] = field(default_factory=list)
    page_writes: list[PageWrite] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    round_rows: list[int] = field(default_factory=list)  # each runs one decoding round
    steps: int = 0  # the most drafts that a row verifies in that round
    average_steps: int | None = None  # in a packed round, the rows share tokens for this many drafts each
    catch_ups: list[Chunk] = field(default_factory=list)  # what a draft model computes first, in order
    behind: list[int] = field(default_factory=list)  # the round's rows that it then still cannot draft for
    adapter_loads: list[AdapterLoad] = field(default_factory=list)
    adapted: bool = False  # whether any of its rows may have an adapter
    answer_writes: list[AnswerWrite] = field(default_factory=list)  # in order
    restores: list[Copy] = field(default_factory=list)  # in order, before all else
    state_writes: list[StateWrite] = field(default_factory=list)
    from_host: list[Move] = field(default_factory=list)  # these two are made in order, beside all but the restores
    to_host: list[Move] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    searches: list[SearchStart] = field(default_factory=list)
    picks: list[Pick] = field(default_factory=list)
    reserved: list[int] = field(default_factory=list)  # the requests whose loads may write once this step has ended

    @property
    def has_moves(self) -> bool:
        return bool(self.from_host or self.to_host)

    @property
    def has_sequences(self) -> bool:
        return bool(self.chunks or self.round_rows or self.admissions or self.reserved or self.has_moves)


@dataclass(frozen=True, slots=True)
class Masks:
    """The tokens that some rows' grammars allow."""

    rows: list[int]
    bits: NDArray[np.int32]  # [rows, drafts + 1, ceil(vocab / 32)]


@dataclass(frozen=True, slots=True)
class StepResult:
    """What a step produced, once the host has it."""

    tokens: list[list[int]]  # what each chunk, and then each round row, committed
    drafted: list[int]  # the drafts that each round row verified
    drafts: list[list[int]] = field(default_factory=list)  # after a guided round, the next ones of constrained rows
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # by index into `tokens`, where asked for
    prompt_logprobs: dict[int, PromptLogprobs] = field(default_factory=dict)  # likewise, of what follows each token
    round_seconds: float = 0.0
    candidates: list[Candidates] = field(default_factory=list)  # for each pick
