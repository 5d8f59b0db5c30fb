"""Choosing an engine's parts from its settings, and putting them together."""

import logging
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch

from fusegraph.core.limits import MIB, Sizes, describe_lowered
from fusegraph.core.request import ModelFiles, Progress, Stage
from fusegraph.core.settings import Settings
from fusegraph.core.topology import Membership
from fusegraph.distributed.attention_ffn.attention import AttentionExecutor
from fusegraph.distributed.tensor_parallel.follower import Follower
from fusegraph.distributed.tensor_parallel.leader import Leader
from fusegraph.engine.config import EngineConfig
from fusegraph.engine.engine import Engine
from fusegraph.engine.memory.costs import CostModel
from fusegraph.engine.memory.estimate import check_host_memory, naming_other_users
from fusegraph.engine.prefill_decode import handoff_connectors
from fusegraph.engine.status import Reserved
from fusegraph.engine.structured_output import GrammarMatchers
from fusegraph.errors import DoesNotFit
from fusegraph.models.causal_lm import CausalLM
from fusegraph.models.loader.loading import fill_randomly, load
from fusegraph.models.loader.parameters import Parameters
from fusegraph.runner.beam.forward import BeamForward
from fusegraph.runner.device import Platform, cores, usage
from fusegraph.runner.executor import Executor
from fusegraph.runner.forward import Forward
from fusegraph.runner.graphs.capture_sizes import CaptureSizes
from fusegraph.runner.graphs.outputs import LogitsBuffers
from fusegraph.runner.prefill import choose_pass
from fusegraph.runner.runner import Runner
from fusegraph.runner.spec_decode.method import DeclaredDrafter
from fusegraph.runner.state.beams import BeamTable
from fusegraph.runner.state.cache_pool import CachePool
from fusegraph.runner.state.requests import RequestTable, RowLayout
from fusegraph.scheduler.beam_search import BeamSearchScheduler
from fusegraph.scheduler.scheduler import Scheduler
from fusegraph.scheduler.spec_decode import NoSpeculation, Speculation
from fusegraph.text.tokenizer import load_tokenizer

log = logging.getLogger(__name__)


def build_engine(
    settings: Settings,
    files: ModelFiles,
    progress: Progress | None = None,
    platform: Platform | None = None,
    executor: Executor | None = None,
    membership: Membership | None = None,
) -> Engine:
    """Size, load, capture and check an engine. `platform` replaces the one that `gpu.count` chooses.

    `membership` names the peers of its KV connectors, which begin to work at `Engine.start_connectors`.
    """
    if settings.ranks > 1 and platform is not None:
        raise ValueError("each rank makes its own platform: give a Leader the function for that")
    executor = executor or (Leader(settings, files) if settings.ranks > 1 else Executor())
    try:
        platform = platform or executor.platform(settings.gpu.count)
        return _build(settings, files, progress or _silent, platform, executor, membership)
    except BaseException:
        with suppress(Exception):  # closing what is half built must not hide the cause
            executor.close()
        raise


def _build(
    settings: Settings,
    files: ModelFiles,
    progress: Progress,
    platform: Platform,
    executor: Executor,
    membership: Membership | None,
) -> Engine:
    before = usage(platform.device)
    config = EngineConfig.read(settings, files, on_gpu=platform.device.type == "cuda")
    check_host_memory(settings)
    cost_model = CostModel(config, executor, before.name)
    with naming_other_users(before, config.on_gpu):
        sizes = executor.sizes(before, settings.memory.percent_on(config.on_gpu), partial(_choose_sizes, cost_model))
    try:
        engine = _Builder(config, cost_model, sizes, executor, platform, progress).engine(before.used, membership)
        # Rank 0 checks for all ranks, and an attention worker can run nothing before it has its FFN worker.
        if not isinstance(executor, Follower | AttentionExecutor):
            engine.check_model()
    except torch.OutOfMemoryError as error:
        raise DoesNotFit(
            f"The {before.name} ran out of memory during start-up. Lower memory.utilizationPercent, or set "
            f"memory.kvCacheMiB. {str(error).split('. GPU')[0]}."
        ) from None
    return engine


def _choose_sizes(cost_model: CostModel, budget: int) -> Sizes:
    sizes = cost_model.choose_sizes(budget)
    for lowered in sizes.lowered:
        log.warning("Lowered %s to fit the memory. Set it to keep it.", describe_lowered(lowered))
    return sizes


def _silent(stage: Stage, done: int, total: int) -> None:
    pass


class _Builder:
    """Allocates an engine's parts at the chosen sizes, and records the bytes of each."""

    def __init__(
        self,
        config: EngineConfig,
        cost_model: CostModel,
        sizes: Sizes,
        executor: Executor,
        platform: Platform,
        progress: Progress,
    ) -> None:
        self._config, self._cost_model, self._sizes = config, cost_model, sizes
        self._executor, self._platform, self._progress = executor, platform, progress
        self._costs = cost_model.costs(budget=0)
        self._memory = {"weightsMiB": 0, "kvCacheMiB": 0, "scratchMiB": 0}  # bytes, by the status's names
        self._beam_kv_bytes = cost_model.beam_cache_bytes(sizes)
        self._loaded_bytes = 0

    def engine(self, used_before: int, membership: Membership | None) -> Engine:
        config, sizes = self._config, self._sizes
        shapes = config.capture_sizes(sizes, padded=self._platform.backend is not None)
        runner = self._runner(shapes)
        capacity = config.capacity(sizes)
        connectors = handoff_connectors(config, self._executor, runner, membership)
        scheduler = Scheduler(
            capacity,
            runner.pool.shape,
            sizes.blocks,
            config.draft.lookahead,
            connectors,
            answer_tokens=config.draft.answer_tokens,
            host_blocks=sizes.host_blocks,
            adapter_slots=config.target.adapters.slots if config.target.adapters else 0,
            budget=config.token_budget(sizes),
            drafter_lags=config.draft.lags,
        )
        # Only grammars and the stop strings of beams need text, so the tokenizer is loaded on first use.
        dummy_size = capacity.vocab_size if config.settings.model.random_weights else None
        tokenizer = cache(partial(load_tokenizer, config.files.target, dummy_size))
        searches = BeamSearchScheduler(
            capacity, scheduler, sizes.beam.max_requests, lambda ids: tokenizer().answer_text(ids)
        )
        grammars = GrammarMatchers(capacity, lambda: tokenizer().to_json(), cores())
        reserved = Reserved(
            parts=self._memory,
            estimated=sum(self._cost_model.breakdown(sizes, used_before).values()),
            weight_format=self._config.weight_format,
            ranks=config.settings.ranks,
            beam_kv=self._beam_kv_bytes,
        )
        return Engine(
            capacity=capacity,
            scheduler=scheduler,
            searches=searches,
            runner=runner,
            grammars=grammars,
            platform=self._platform,
            speculation=self._speculation(shapes),
            reserved=reserved,
            executor=self._executor,
        )

    def _speculation(self, shapes: CaptureSizes) -> Speculation | NoSpeculation:
        config = self._config
        if (mtp := config.settings.mtp) is None:
            return NoSpeculation()
        return Speculation(
            mtp,
            config.draft.name,
            config.draft_counts,
            shapes.row_bucket,
            seeds_fix_steps=config.dtype != torch.float32,
        )

    def _runner(self, shapes: CaptureSizes) -> Runner:
        config, executor, platform, ops = self._config, self._executor, self._platform, self._platform.ops
        layout = self._cost_model.row_layout(self._sizes)
        model = self._target(layout)
        declared = self._drafter(model, layout)
        pool = self._pool(model, declared)
        rows = self._request_table(layout, pool)
        drafter = declared.build(rows, pool)
        beams = BeamTable(config.beam_layout(self._sizes), platform.device)
        last_hidden = model.embedding.new_zeros(self._sizes.batch + 1, config.target.hidden_size)
        self._memory["beamMiB"] = self._beam_kv_bytes + beams.arena.nbytes + last_hidden.nbytes

        graphs = executor.graphs(platform.backend, config.settings.graphs)
        shared_rows = shapes.logits_rows if config.settings.graphs.share_logits else None
        logits = LogitsBuffers(shared_rows, config.target.vocab_size, config.dtype, platform.device)
        prefill_pass = choose_pass(model, config.draft.aux_layers)
        runner = executor.runner(
            Forward(model, pool.layers, rows, ops, logits, drafter, prefill_pass, last_hidden),
            BeamForward(model, pool.layers, pool.first_scratch_slot, rows, last_hidden, beams, ops, logits),
            pool,
            graphs,
            shapes,
        )
        if platform.backend is not None and graphs.captures:
            runner.capture(self._progress)
            platform.backend.finish()
        executor.started()
        return runner

    def _request_table(self, layout: RowLayout, pool: CachePool) -> RequestTable:
        if handoff := self._cost_model.handoff_bytes(self._sizes):
            log.info("Reserving %.1f MiB for the draft distributions that hand-offs carry", handoff / MIB)
            self._memory["handoffMiB"] = handoff
        rows = RequestTable(layout, self._platform.device, pool.scratch_maps)
        self._memory["scratchMiB"] += rows.arena.nbytes - handoff
        return rows

    def _target(self, layout: RowLayout) -> CausalLM:
        config, platform = self._config, self._platform
        self._advance(0)
        parameters = Parameters(config.dtype, platform.device)
        model = self._executor.model(config.target, parameters, platform.ops, layout.positions, config.max_steps + 1)
        self._fill(parameters, config.files.target, "weightsMiB", seed=0)
        if model.adapters.nbytes:
            self._memory["adaptersMiB"] = model.adapters.nbytes
        return model

    def _drafter(self, target: CausalLM, layout: RowLayout) -> DeclaredDrafter:
        config, platform = self._config, self._platform
        parameters = Parameters(config.dtype, platform.device)
        declared = config.draft.declare(parameters, platform.ops, layout.positions, target)
        if config.draft.folder is not None:
            self._fill(parameters, config.draft.folder, "draftWeightsMiB", seed=1)
        return declared

    def _fill(self, parameters: Parameters, folder: Path, figure: str, seed: int) -> None:
        if self._config.settings.model.random_weights:
            fill_randomly(parameters, seed, self._advance)
        else:
            load(parameters, folder, self._advance)
        self._memory[figure] = parameters.nbytes

    def _pool(self, target: CausalLM, drafter: DeclaredDrafter) -> CachePool:
        config, sizes = self._config, self._sizes
        pool = CachePool(
            target.cache_specs,
            self._platform.device,
            sizes.blocks,
            scratch_slots=config.beam_scratch_slots(sizes),
            draft_specs=drafter.cache_specs,
            draft_scratch_slots=config.draft_scratch_slots(sizes),
            host_blocks=sizes.host_blocks,
        )
        if pool.host is not None:
            self._memory["scratchMiB"] += pool.host.staging.nbytes
        self._memory["kvCacheMiB"] = (sizes.blocks + 1) * pool.shape.block_bytes
        self._memory["scratchMiB"] += pool.memory.nbytes - self._memory["kvCacheMiB"] - self._beam_kv_bytes
        return pool

    def _advance(self, loaded: int) -> None:
        self._loaded_bytes += loaded
        self._progress("Loading", self._loaded_bytes, self._costs.weights)
