"""The two steps of an engine: a prefill, and a round that verifies drafts, samples, accepts and drafts again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor

from fusegraph.arena import tensors_of
from fusegraph.batch import Batch
from fusegraph.decoding.inputs import chunk_batch, window_batch
from fusegraph.decoding.prompt_pass import PromptPass
from fusegraph.decoding.reveal import reveal_drafts
from fusegraph.decoding.shapes import Prefill, Round
from fusegraph.graphs.outputs import LogitsBuffers
from fusegraph.kernels.ops import Ops
from fusegraph.kernels.rounds import Cursor
from fusegraph.models.dense import DenseModel
from fusegraph.rows import Rows
from fusegraph.state import named


@dataclass(frozen=True, slots=True)
class Prefilled:
    """What a prefill leaves for the drafter. The tokens that it chose are in the rows by then."""

    batch: Batch
    token_rows: Tensor  # [tokens]
    features: Tensor  # [tokens, ...]: the target's hidden states at the drafter's taps


@dataclass(frozen=True, slots=True)
class Verified:
    """What a round's first half leaves for the drafter. Its tokens are committed by then."""

    steps: int
    cursor: Cursor
    batch: Batch
    features: Tensor
    chosen: Tensor  # [tokens]: the target's token after each of the batch's
    count: Tensor  # [rows]: how many of those were committed
    project: Callable[[Tensor, Tensor], Tensor]  # hidden, head -> logits, in the round's buffer


class Drafter(Protocol):
    """Both methods yield before each forward pass of their own."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's layers whose inputs it reads. With none, it is given the input of the target's head."""

    @property
    def state(self) -> Sequence[Tensor]: ...

    def prefill(self, prefilled: Prefilled) -> Iterator[None]: ...

    def propose(self, verified: Verified) -> Iterator[None]:
        """Write the next round's drafts after each row's tokens, and their number to `Rows.drafted`."""


class NoDrafter:
    taps: tuple[int, ...] = ()
    state: Sequence[Tensor] = ()

    def prefill(self, prefilled: Prefilled) -> Iterator[None]:
        yield from ()

    def propose(self, verified: Verified) -> Iterator[None]:
        yield from ()


@dataclass(frozen=True, slots=True)
class Decoder:
    """Plain decoding is a round of no steps. Both steps first yield between the logits and their use."""

    model: DenseModel
    state: Sequence[Tensor]
    rows: Rows
    ops: Ops
    logits: LogitsBuffers
    drafter: Drafter
    prompt_pass: PromptPass
    last_hidden: Tensor  # [rows, hidden]: what each prefill gave the head, for a beam search to start from

    def buffers(self) -> dict[str, Tensor]:
        """What its steps read or write that outlives them, but for weights and logits."""
        state = named("state", self.state) | named("draft state", self.drafter.state)
        return state | tensors_of("rows", self.rows, self.rows.sampling) | {"last_hidden": self.last_hidden}

    def prefill(self, shape: Prefill) -> Iterator[None]:
        rows = self.rows
        batch, token_rows = chunk_batch(rows, shape)
        ids, context = batch.view.rows, batch.view.context
        last, features = self.prompt_pass(batch, self.state, (rows.chunk_starts[1 : shape.rows + 1] - 1).clamp(min=0))
        self.last_hidden[ids] = last
        logits = self.logits.project(shape, last, self.model.head)
        yield
        chosen = self._choose(logits, ids, context - 1, rows.chunk_logprobs)
        self.ops.commit(rows.table, ids, chosen[:, None], context == rows.length[ids], rows.chunk_results)
        yield from self.drafter.prefill(Prefilled(batch, token_rows, features))

    def round(self, shape: Round, guided: bool) -> Iterator[None]:
        """With `guided`, the results also show the new drafts of the rows that follow a grammar."""
        rows = self.rows
        cursor = self.ops.locate(rows.table, rows.round_rows[: shape.rows])
        batch = window_batch(rows, self.ops, cursor, shape.steps + 1)
        project = partial(self.logits.project, shape)
        hidden, features = self.model(batch, self.state, self.drafter.taps)
        logits = project(hidden, self.model.head)
        yield
        chosen = self._choose(logits, cursor.ids, batch.view.positions, rows.round_logprobs)
        count = self.ops.commit(rows.table, cursor.ids, chosen.view(shape.rows, -1), cursor.end, rows.round_results)
        yield from self.drafter.propose(Verified(shape.steps, cursor, batch, features, chosen, count, project))
        if guided and shape.steps:
            reveal_drafts(rows, cursor.ids, shape.steps)

    def _choose(self, logits: Tensor, ids: Tensor, positions: Tensor, reports: Tensor) -> Tensor:
        chosen = self.ops.sample(logits, ids, positions, self.rows.sampling)
        self.ops.report_logprobs(logits, chosen, ids, self.rows.sampling.settings, reports)
        return chosen
