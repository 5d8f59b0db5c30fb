"""The runner turns a step's plan into writes to the device's tables and launches of its graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from torch import Tensor

from fusegraph.core.request import Progress
from fusegraph.core.step_plan import MAX_PREFILL_ROWS, Chunk, Masks, StepPlan
from fusegraph.kernels.step.reference import RESULT_TOKENS
from fusegraph.runner.adapters import HostAdapters
from fusegraph.runner.beam.forward import BeamForward
from fusegraph.runner.beam.picks import PickRunner
from fusegraph.runner.forward import Forward
from fusegraph.runner.graphs.cache import GraphCache, Work
from fusegraph.runner.graphs.capture_sizes import CaptureSizes
from fusegraph.runner.graphs.shapes import DecodeStep, MixedStep, Prefill
from fusegraph.runner.results import Launched, Moment, fetch
from fusegraph.runner.state.cache_pool import CachePool
from fusegraph.runner.steps import Key, Steps
from fusegraph.runner.writes import Writes

MaskSource = Callable[[], Masks | None]


class Runner:
    """Launches plans on one device. It never waits for the device: `Launched.wait` does."""

    def __init__(
        self,
        decoder: Forward,
        beam_decoder: BeamForward,
        pool: CachePool,
        graphs: GraphCache[Key],
        shapes: CaptureSizes,
    ) -> None:
        self.decoder = decoder
        self.graphs = graphs
        self.pool, self._shapes = pool, shapes
        self._steps = Steps(decoder, beam_decoder, graphs)
        self._picks = PickRunner(beam_decoder.beams, self._steps, shapes)
        self.catalogs = self._picks.catalogs
        self.adapters = HostAdapters(decoder.model.adapters)
        self._rows = decoder.rows
        self._writes = Writes(decoder.rows)
        self._round_rows: list[int] = []  # as the device has them
        self._behind: set[int] = set()  # likewise
        self._alternatives: dict[int, int] = {}  # by row, for those that want log-probabilities

    def capture(self, progress: Progress) -> None:
        """Capture every shape. Call it before the first launch, while all inputs are still padding.

        Guided rounds and scoring prefills wait for their first use, which most workers never see.
        """
        variants = (False,) if self.decoder.model.adapters.shape is None else (True, False)
        keys = dict.fromkeys(Key.of(shape, adapted) for shape in self._shapes.all for adapted in variants)
        for done, key in enumerate(keys):
            progress("Capturing", done, len(keys))
            self._steps.prepare(key, lambda: None)
        progress("Capturing", len(keys), len(keys))

    def launch(
        self, plan: StepPlan, chunk_masks: Masks | None = None, round_masks: MaskSource | None = None
    ) -> Launched:
        """Queue the plan's work, without waiting for any of it.

        With `round_masks` the round is guided: that is called once the forward pass is queued, and so runs beside it.
        """
        rows = self._rows
        for write in plan.answer_writes:
            self._writes.send_answer(write)
        for load in plan.adapter_loads:
            self.adapters.load(load)
        self._stage_rows(plan)
        for copy in plan.restores:
            self.pool.copy_state(copy.source, copy.target)
        prompt_reports, round_times, first_round_row = None, None, 0
        with self.pool.moving(plan):
            self._catch_up(plan)
            if mixed := self._mixed_shape(plan):
                self._mixed(plan, mixed, chunk_masks, round_masks)
                first_round_row = mixed.rows - len(plan.round_rows)
            else:
                prompt_reports = self._prefill(plan, chunk_masks) if plan.chunks else None
                round_times = self._round(plan, round_masks) if plan.round_rows else None
            self._writes.flush()  # an admission may have had no step to go with
            picked = self._picks.launch(plan) if plan.picks else None

        alternatives = {}
        if self._alternatives:
            in_order = enumerate([chunk.row for chunk in plan.chunks] + plan.round_rows)
            alternatives = {index: self._alternatives[row] for index, row in in_order if row in self._alternatives}
        return Launched(
            plan=plan,
            results=fetch(rows.results),
            first_round_row=first_round_row,
            round_width=1 + (self._round_shape(plan).steps if plan.average_steps else plan.steps),
            drafts_column=None if round_masks is None else rows.layout.result_drafts,
            reports=fetch(rows.logprobs) if alternatives else None,
            alternatives=alternatives,
            prompt_reports=prompt_reports,
            picked=picked,
            round_times=round_times,
            ended=Moment(rows.arena.device),
        )

    def probe(self, plan: StepPlan) -> int:
        """Prefill one chunk before the first launch, and wait for its token. This captures and counts nothing."""
        shape = self._shapes.prefill(plan.chunks[0].count, 1)
        self._stage_rows(plan)
        self._send(shape, chunks=plan.chunks)
        self._steps.run(Key(shape))
        self.graphs.forget_runs()
        return int(self._rows.chunk_results[0, RESULT_TOKENS])

    def _mixed_shape(self, plan: StepPlan) -> MixedStep | None:
        """The shape at which the plan's chunks and its round share a forward pass, if they can."""
        if not (plan.chunks and plan.round_rows) or _scores(plan.chunks):
            return None
        return self._shapes.mixed(_tokens(plan.chunks), len(plan.chunks), len(plan.round_rows), plan.steps)

    def _round_shape(self, plan: StepPlan) -> DecodeStep:
        if plan.average_steps is None:
            return self._shapes.round(len(plan.round_rows), plan.steps)
        return self._shapes.packed(len(plan.round_rows), plan.average_steps)

    def _catch_up(self, plan: StepPlan) -> None:
        for first in range(0, len(plan.catch_ups), MAX_PREFILL_ROWS):
            chunks = plan.catch_ups[first : first + MAX_PREFILL_ROWS]
            shape = self._shapes.catch_up(_tokens(chunks), len(chunks))
            self._steps.prepare(Key(shape), partial(self._send, shape))
            self._send(shape, chunks)
            self._steps.run(Key(shape))
        behind = set(plan.behind)
        changed = behind ^ self._behind
        self._writes.scatter(self._rows.behind, changed, (row in behind for row in changed))
        self._behind = behind

    def _prefill(self, plan: StepPlan, masks: Masks | None) -> Tensor | None:
        """Returns the reports on its tokens, if a chunk asks for them."""
        tokens, scores = _tokens(plan.chunks), _scores(plan.chunks)
        shape = self._shapes.prefill(tokens, len(plan.chunks), scores)
        key = Key.of(shape, plan.adapted)
        self._steps.prepare(key, partial(self._send, shape))
        self._send(shape, chunks=plan.chunks)
        self._writes.send_masks(masks)
        self._steps.run(key)
        return fetch(self._rows.prompt_logprobs[:tokens]) if scores else None

    def _round(self, plan: StepPlan, masks: MaskSource | None) -> tuple[Moment, Moment]:
        shape = self._round_shape(plan)
        key = Key.of(shape, plan.adapted, guided=masks is not None)
        self._steps.prepare(key, partial(self._send, shape))
        if plan.average_steps is not None:
            self._writes.put(self._rows.draft_limit, [plan.steps])
        self._send(shape, round_rows=plan.round_rows)
        began = Moment(self._rows.arena.device)
        self._steps.run(key, self._pause(masks))
        return began, Moment(self._rows.arena.device)

    def _mixed(self, plan: StepPlan, shape: MixedStep, chunk_masks: Masks | None, masks: MaskSource | None) -> None:
        key = Key.of(shape, plan.adapted)
        self._steps.prepare(key, partial(self._send, shape))
        self._send(shape, plan.chunks, plan.round_rows)
        self._writes.send_masks(chunk_masks)
        self._steps.run(key, self._pause(masks))

    def _pause(self, masks: MaskSource | None) -> Work | None:
        return None if masks is None else lambda: self._writes.send_masks(masks())

    def _stage_rows(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._writes.admit(admission)
            self._alternatives.pop(admission.row, None)
            if (wanted := admission.sampling.logprobs) is not None:
                self._alternatives[admission.row] = min(wanted, self._rows.layout.vocab_size)
        for state in plan.state_writes:
            self._writes.put_state(state)
        for write in plan.page_writes:
            for table, pages in zip(self._rows.tables.values(), write.pages, strict=True):
                self._writes.put(table.page_table, pages, write.row, write.first)

    def _send(
        self,
        shape: Prefill | DecodeStep | MixedStep,
        chunks: Sequence[Chunk] = (),
        round_rows: Sequence[int] = (),
    ) -> None:
        """Write a step's inputs, padded to its shape."""
        match shape:
            case Prefill():
                self._stage_chunks(chunks, shape)
            case DecodeStep():
                self._stage_round([*round_rows, *[0] * (shape.rows - len(round_rows))])
            case MixedStep():
                self._stage_chunks(chunks, shape.prefill)
                self._stage_round([*[0] * (shape.rows - len(round_rows)), *round_rows])
        self._writes.flush()

    def _stage_chunks(self, chunks: Sequence[Chunk], shape: Prefill) -> None:
        padded = [*chunks, *[Chunk(row=0, start=0, count=0)] * (shape.rows - len(chunks))]
        self._writes.put(self._rows.chunk_rows, [chunk.row for chunk in padded])
        self._writes.put(self._rows.chunk_positions, [chunk.start for chunk in padded])
        self._writes.put(self._rows.chunk_starts, [0, *accumulate(chunk.count for chunk in padded)])

    def _stage_round(self, padded: list[int]) -> None:
        if padded != self._round_rows:
            self._writes.put(self._rows.round_rows, padded)
            self._round_rows = padded


def _tokens(chunks: list[Chunk]) -> int:
    return sum(chunk.count for chunk in chunks)


def _scores(chunks: list[Chunk]) -> bool:
    return any(chunk.alternatives is not None for chunk in chunks)
