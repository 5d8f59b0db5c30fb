"""Choosing an engine's parts from its settings, and putting them together."""

import logging
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch

from fusegraph.beams import Beams
from fusegraph.blueprint import Blueprint
from fusegraph.decoding.beam import BeamDecoder
from fusegraph.decoding.chain import Chain, GreedyPicker, SamplingPicker
from fusegraph.decoding.decoder import Decoder, Drafter, NoDrafter
from fusegraph.decoding.draft_model import ModelDrafter
from fusegraph.decoding.eagle import EagleDrafter
from fusegraph.decoding.ngram import NgramDrafter
from fusegraph.decoding.prompt_pass import choose_pass
from fusegraph.device import Platform, cores, usage
from fusegraph.engine import Engine, Reserved
from fusegraph.errors import DoesNotFit
from fusegraph.grammar.guides import Guides
from fusegraph.models.dense import DenseModel
from fusegraph.models.drafts import EagleConfig
from fusegraph.models.loading import fill_randomly, load
from fusegraph.models.parameters import Parameters
from fusegraph.pacing import Pace
from fusegraph.parallel.leader import Leader
from fusegraph.placement import Placement
from fusegraph.protocol import Capacity, ModelFiles, Progress, Stage
from fusegraph.rows import Rows
from fusegraph.runner.runner import Runner
from fusegraph.runner.shapes import Shapes
from fusegraph.scheduler.scheduler import Scheduler
from fusegraph.scheduler.searches import Searches
from fusegraph.settings import Settings
from fusegraph.sizing import MIB, STATES_PER_SESSION, Sizes
from fusegraph.speculation import Speculation
from fusegraph.state import StatePool, StateSpec
from fusegraph.text.tokenizer import load_tokenizer

log = logging.getLogger(__name__)


def build_engine(
    settings: Settings,
    files: ModelFiles,
    progress: Progress | None = None,
    platform: Platform | None = None,
    placement: Placement | None = None,
) -> Engine:
    """Size, load and capture. `platform` replaces the one that `gpu.count` chooses."""
    if settings.ranks > 1 and platform is not None:
        raise ValueError("each rank makes its own platform: give a Leader the function for that")
    placement = placement or (Leader(settings, files) if settings.ranks > 1 else Placement())
    try:
        return _build(settings, files, progress, platform or placement.platform(settings.gpu.count), placement)
    except BaseException:
        with suppress(Exception):  # closing what is half built must not hide the cause
            placement.close()
        raise


def _build(
    settings: Settings, files: ModelFiles, progress: Progress | None, platform: Platform, placement: Placement
) -> Engine:
    on_gpu = platform.device.type == "cuda"
    before = usage(platform.device)
    blueprint = Blueprint(settings, files, on_gpu, placement, before.name)
    sizes = placement.sizes(before, settings.memory.utilization_percent, blueprint.choose_sizes)
    try:
        return _Assembly(blueprint, sizes, platform, progress or _silent, before.used).engine()
    except torch.OutOfMemoryError as error:
        raise DoesNotFit(
            f"The {before.name} ran out of memory during start-up. Lower memory.utilizationPercent, or set "
            f"memory.kvCacheMiB. {str(error).split('. GPU')[0]}."
        ) from None


def _silent(stage: Stage, done: int, total: int) -> None:
    pass


class _Assembly:
    def __init__(self, blueprint: Blueprint, sizes: Sizes, platform: Platform, progress: Progress, before: int) -> None:
        costs = blueprint.costs(budget=0)
        self._blueprint, self._sizes, self._platform, self._progress = blueprint, sizes, platform, progress
        self._weight_bytes, self._loaded_bytes = costs.weights, 0
        self._saved_states = sizes.saved_states if costs.state_per_sequence else 0
        if handoff := blueprint.handoff_bytes(sizes):
            log.info("Reserving %.1f MiB for the draft distributions that hand-offs carry", handoff / MIB)
        self._rows = Rows(blueprint.row_layout(sizes), platform.device)
        self._memory = {"weightsMiB": 0, "kvCacheMiB": 0, "scratchMiB": self._rows.arena.nbytes - handoff}
        if handoff:
            self._memory["handoffMiB"] = handoff
        estimated = sum(blueprint.breakdown(sizes, before).values())
        per_session = STATES_PER_SESSION * costs.state_per_sequence
        self._reserved = Reserved(self._memory, estimated, per_session=per_session, per_token=costs.kv_per_token)

    def engine(self) -> Engine:
        blueprint, sizes, platform = self._blueprint, self._sizes, self._platform
        config, random = blueprint.target, blueprint.settings.model.weights == "Random"
        shapes = blueprint.shapes(sizes, padded=platform.backend is not None)
        runner = self._runner(shapes)
        beam = blueprint.settings.beam
        limits = sizes.context, sizes.batch, sizes.prefill
        capacity = Capacity(
            config.vocab_size, *limits, config.eos_token_ids, beam.max_width, beam.max_steps, sizes.sessions
        )
        scheduler = Scheduler(capacity, sizes.pages, int(isinstance(blueprint.draft, EagleConfig)), self._saved_states)
        # Only grammars and the stop strings of beams need text.
        tokenizer = cache(partial(load_tokenizer, blueprint.files.target, config.vocab_size if random else None))
        guides = Guides(capacity, lambda: tokenizer().to_json(), cores())
        searches = Searches(capacity, scheduler, beam.max_requests, lambda ids: tokenizer().answer_text(ids))
        speculation = None
        if (mtp := blueprint.settings.mtp) is not None:
            pace = Pace(mtp.max_steps, lambda rows: shapes.round(rows, 0).rows) if mtp.adaptive else None
            speculation = Speculation(mtp, blueprint.method, pace, seeds_fix_steps=blueprint.dtype != torch.float32)
        parts = capacity, scheduler, searches, runner, guides, platform, speculation
        return Engine(*parts, self._reserved, blueprint.placement)

    def _runner(self, shapes: Shapes) -> Runner:
        blueprint, platform, settings = self._blueprint, self._platform, self._blueprint.settings.graphs
        self._advance(0)
        parameters = Parameters(blueprint.dtype, platform.device)
        model = blueprint.placement.model(
            blueprint.target, parameters, platform.ops, self._rows.layout.positions, blueprint.max_steps + 1
        )
        self._fill(parameters, blueprint.files.target, "weightsMiB", seed=0)
        drafter = self._drafter(model)
        beams = Beams(blueprint.beam_layout(self._sizes), platform.device)
        pool = self._pool(model.state_specs, blueprint.tail_slots(self._sizes))
        last_hidden = model.embedding.new_zeros(self._sizes.batch + 1, blueprint.target.hidden_size)
        self._reserved.beam_kv = pool.scratch_bytes
        self._memory["beamMiB"] = pool.scratch_bytes + beams.arena.nbytes + last_hidden.nbytes

        graphs = blueprint.placement.graphs(platform.backend, settings)
        shared_rows = max(shape.logits_rows for shape in shapes.all) if settings.share_logits else None
        logits = blueprint.placement.logits(model, blueprint.target.vocab_size, shared_rows)
        rows, ops = self._rows, platform.ops
        prompt_pass = choose_pass(model, drafter.taps if isinstance(drafter, EagleDrafter) else None)
        runner = blueprint.placement.runner(
            Decoder(model, pool.layers, rows, ops, logits, drafter, prompt_pass, last_hidden),
            BeamDecoder(model, pool.layers, pool.first_scratch_slot, rows.page_table, last_hidden, beams, ops, logits),
            pool,
            graphs,
            shapes,
        )
        if platform.backend is not None and graphs.captures:
            runner.capture(self._progress)
            platform.backend.finish()
        blueprint.placement.started()
        return runner

    def _drafter(self, target: DenseModel) -> Drafter:
        blueprint, rows, ops = self._blueprint, self._rows, self._platform.ops
        if blueprint.settings.mtp is None:
            return NoDrafter()
        if blueprint.draft is None:
            return NgramDrafter(rows, ops)
        parameters = Parameters(blueprint.dtype, self._platform.device)
        model = blueprint.construct_draft(parameters, ops, rows.layout.positions, target)
        self._fill(parameters, blueprint.draft_folder, "draftWeightsMiB", seed=1)
        pool = self._pool(model.state_specs, blueprint.scratch_slots(self._sizes))
        self._memory["scratchMiB"] += pool.scratch_bytes

        token_ids = None if isinstance(model, DenseModel) else model.token_ids()
        pick = SamplingPicker(ops, token_ids, rows) if blueprint.samples_drafts else GreedyPicker(ops, token_ids)
        # The target's head is handed on as it is: the logits know a rank's share by its identity.
        head = model.head if model.head is target.head else model.head[: blueprint.target.vocab_size]
        chain = Chain(rows, head, pick, pool.first_scratch_slot)
        if isinstance(model, DenseModel):
            return ModelDrafter(model, pool.layers, chain, ops)
        assert isinstance(blueprint.draft, EagleConfig)
        return EagleDrafter(model, pool.layers, chain, blueprint.draft.taps_for(blueprint.target))

    def _fill(self, parameters: Parameters, folder: Path, figure: str, seed: int) -> None:
        if self._blueprint.settings.model.weights == "Random":
            fill_randomly(parameters, seed, self._advance)
        else:
            load(parameters, folder, self._advance)
        self._memory[figure] = parameters.nbytes

    def _pool(self, specs: list[StateSpec], scratch_slots: int) -> StatePool:
        sequences = self._sizes.batch + self._saved_states
        pool = StatePool(specs, self._platform.device, self._sizes.pages, scratch_slots, sequences)
        if pool.recurrent_bytes:
            self._memory["recurrentStateMiB"] = pool.recurrent_bytes
        self._memory["kvCacheMiB"] += pool.paged_bytes
        return pool

    def _advance(self, loaded: int) -> None:
        self._loaded_bytes += loaded
        self._progress("Loading", self._loaded_bytes, self._weight_bytes)
