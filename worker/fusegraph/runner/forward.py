"""An engine's steps: a prefill, a round that verifies drafts, samples, accepts and drafts again, and both at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol, cast

import torch
from torch import Tensor

from fusegraph.kernels.ops import Ops
from fusegraph.kernels.sampling import tables
from fusegraph.kernels.step.reference import Cursor
from fusegraph.layers.batch import Batch
from fusegraph.layers.cache import LayerCache
from fusegraph.layers.linear import Linear
from fusegraph.models.causal_lm import CausalLM
from fusegraph.runner.graphs.outputs import LogitsBuffers
from fusegraph.runner.graphs.shapes import CatchUp, DecodeStep, MixedStep, PackedStep, Prefill, ScoringPrefill
from fusegraph.runner.inputs import chunk_batch, chunk_ends, mixed_batch, window_batch
from fusegraph.runner.packing import pack_round
from fusegraph.runner.prefill import PrefillPass
from fusegraph.runner.spec_decode.reveal import reveal_drafts
from fusegraph.runner.state.arena import tensors_of
from fusegraph.runner.state.cache_pool import named
from fusegraph.runner.state.requests import RequestTable


@dataclass(frozen=True, slots=True)
class Prefilled:
    """What a prefill leaves for the drafter. The tokens that it chose are in the rows by then."""

    batch: Batch
    token_rows: Tensor  # [tokens]
    features: Tensor  # [tokens, ...]: the target's hidden states at the drafter's aux layers


@dataclass(frozen=True, slots=True)
class Verified:
    """What a round's first half leaves for the drafter. Its tokens are committed by then."""

    steps: int
    cursor: Cursor
    batch: Batch
    features: Tensor
    chosen: Tensor  # [tokens]: the target's token after each of the batch's
    count: Tensor  # [rows]: how many of those were committed
    project: Callable[[Tensor, Linear], Tensor]  # hidden, head -> logits, in the round's buffer


class Drafter(Protocol):
    """The run-time half of a `DraftMethod`: it proposes tokens. Both methods yield before each forward pass."""

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The target's layers whose inputs it reads. With none, it is given the input of the target's head."""

    @property
    def caches(self) -> Sequence[LayerCache]:
        """The caches of its own layers."""

    def prefill(self, prefilled: Prefilled) -> Iterator[None]: ...

    def propose(self, verified: Verified) -> Iterator[None]:
        """Write the next round's drafts after each row's tokens, and their number to `RequestTable.drafted`."""


class LaggingDrafter(Drafter, Protocol):
    """A drafter that sits out prefills and the rounds that have no drafts, and skips the rows that are `behind`."""

    def catch_up(self, batch: Batch) -> None:
        """Compute its state for tokens that it has missed."""


class NoDrafter:
    """The `Drafter` of plain decoding, which proposes nothing."""

    aux_layers: tuple[int, ...] = ()
    caches: Sequence[LayerCache] = ()

    def prefill(self, prefilled: Prefilled) -> Iterator[None]:
        yield from ()

    def propose(self, verified: Verified) -> Iterator[None]:
        yield from ()


@dataclass(frozen=True)
class Forward:
    """The device's work for a prefill, a round and a mixed step. Plain decoding is a round with no drafts.

    All are generators. Those with logits first yield between them and their use.
    """

    model: CausalLM
    caches: Sequence[LayerCache]
    rows: RequestTable
    ops: Ops
    logits: LogitsBuffers
    drafter: Drafter
    prompt_pass: PrefillPass
    last_hidden: Tensor  # [rows, hidden]: what each prefill gave the head, for a beam search to start from

    def buffers(self) -> dict[str, Tensor]:
        """The tensors that its steps read or write and that outlive them, but for weights and logits."""
        rows = tensors_of("rows", self.rows, self.rows.sampling) | self.rows.page_tables
        return self.cache_tensors | rows | {"last_hidden": self.last_hidden}

    @cached_property
    def cache_tensors(self) -> dict[str, Tensor]:
        """The tensors of the target's caches and then the drafter's, by name."""
        return named("cache", self.caches) | named("draft cache", self.drafter.caches)

    def prefill(self, shape: Prefill) -> Iterator[None]:
        batch, token_rows = chunk_batch(self.rows, shape)
        if isinstance(shape, ScoringPrefill):
            hidden, features = self.model(batch, self.caches, self.drafter.aux_layers)
            self._score(shape, hidden, token_rows, batch.view.positions)
            last = hidden.index_select(0, chunk_ends(batch))
        else:
            last, features = self.prompt_pass(batch, self.caches)
        logits = self.logits.project(shape, last, self.model.head)
        yield
        self._end_chunks(batch, last, logits)
        yield from self.drafter.prefill(Prefilled(batch, token_rows, features))

    def round(self, shape: DecodeStep, guided: bool) -> Iterator[None]:
        """With `guided`, the results also show the new drafts of the rows that follow a grammar."""
        cursor, batch = self._begin_round(shape)
        hidden, features = self.model(batch, self.caches, self.drafter.aux_layers)
        logits = self.logits.project(shape, hidden, self.model.head)
        yield
        yield from self._propose(self._verify(shape, cursor, batch, features, logits), guided)

    def packed_round(self, shape: PackedStep, guided: bool) -> Iterator[None]:
        """A round whose rows verify unequal numbers of drafts. Its results lie as if each row had the most."""
        rows, ops = self.rows, self.ops
        cursor = ops.locate(rows.table, rows.round_rows[: shape.rows])
        batch, packing, token_rows, offsets = pack_round(rows, ops, cursor, shape)
        project = partial(self.logits.project, shape)
        hidden, features = self.model(batch, self.caches, self.drafter.aux_layers)
        logits = project(hidden, self.model.head)
        yield
        reports = torch.zeros_like(rows.round_logprobs[: shape.tokens])
        chosen = self._choose(logits, token_rows, batch.view.positions, reports, offsets)
        rows.round_logprobs[: len(packing.spread)] = reports[packing.spread]
        by_row = chosen[packing.spread].view(shape.rows, -1)
        count = ops.commit(rows.table, cursor.ids, by_row, cursor.end, rows.round_results)
        yield from self._propose(Verified(shape.steps, cursor, batch, features, chosen, count, project), guided)

    def mixed(self, shape: MixedStep, guided: bool) -> Iterator[None]:
        """A prefill and a round that read the target's weights once, those of its head included."""
        prompts, token_rows = chunk_batch(self.rows, shape.prefill)
        cursor, window = self._begin_round(shape.round)
        hidden, features = self.prompt_pass(mixed_batch(prompts, window), self.caches)
        logits = self.logits.project(shape, hidden, self.model.head)
        yield
        of_chunks, of_round = slice(shape.prefill.rows), slice(-shape.round.tokens, None)
        self._end_chunks(prompts, hidden[of_chunks], logits[of_chunks])
        verified = self._verify(shape, cursor, window, features[of_round], logits[of_round])
        yield from self.drafter.prefill(Prefilled(prompts, token_rows, features))
        yield from self._propose(verified, guided)

    def catch_up(self, shape: CatchUp) -> Iterator[None]:
        yield from ()
        cast(LaggingDrafter, self.drafter).catch_up(chunk_batch(self.rows, shape)[0])

    def _end_chunks(self, batch: Batch, last: Tensor, logits: Tensor) -> None:
        """Choose a token after each chunk, and commit it if the chunk completes its prompt."""
        rows, ids, context = self.rows, batch.view.rows, batch.view.context
        self.last_hidden[ids] = last
        chosen = self._choose(logits, ids, context - 1, rows.chunk_logprobs)
        self.ops.commit(rows.table, ids, chosen[:, None], context == rows.length[ids], rows.chunk_results)

    def _begin_round(self, shape: DecodeStep) -> tuple[Cursor, Batch]:
        cursor = self.ops.locate(self.rows.table, self.rows.round_rows[: shape.rows])
        return cursor, window_batch(self.rows, self.ops, cursor, shape.steps + 1)

    def _verify(
        self, shape: DecodeStep | MixedStep, cursor: Cursor, batch: Batch, features: Tensor, logits: Tensor
    ) -> Verified:
        """Choose the target's token after each of a round's, and commit those that its drafts agree with."""
        rows = self.rows
        chosen = self._choose(logits, cursor.ids, batch.view.positions, rows.round_logprobs)
        count = self.ops.commit(rows.table, cursor.ids, chosen.view(shape.rows, -1), cursor.end, rows.round_results)
        return Verified(shape.steps, cursor, batch, features, chosen, count, partial(self.logits.project, shape))

    def _propose(self, verified: Verified, guided: bool) -> Iterator[None]:
        yield from self.drafter.propose(verified)
        if guided and verified.steps:
            reveal_drafts(self.rows, verified.cursor.ids, verified.steps)

    def _choose(
        self, logits: Tensor, ids: Tensor, positions: Tensor, reports: Tensor, offsets: Tensor | None = None
    ) -> Tensor:
        chosen = self.ops.sample(logits, ids, positions, self.rows.sampling, offsets)
        self.ops.report_logprobs(logits, chosen, ids, self.rows.sampling.settings, tables.LOGPROBS, reports)
        return chosen

    def _score(self, shape: ScoringPrefill, hidden: Tensor, token_rows: Tensor, positions: Tensor) -> None:
        """Report on the token after each of a prefill's. The logits of all never exist at once."""
        rows, settings = self.rows, self.rows.sampling.settings
        ids = token_rows * (positions + 1 < rows.length[token_rows])  # a prompt's last token counts as padding
        following = rows.tokens[ids, positions + 1]
        for own in (slice(first, first + shape.head_rows) for first in range(0, shape.tokens, shape.head_rows)):
            logits = self.logits.project(shape, hidden[own], self.model.head)
            reports = rows.prompt_logprobs[own]
            self.ops.report_logprobs(logits, following[own], ids[own], settings, tables.PROMPT_LOGPROBS, reports)
