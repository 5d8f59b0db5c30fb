"""The bytes that an engine will take, counted from its parts as they declare themselves on the meta device."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from fusegraph.core.limits import CPU_DEFAULTS, GPU_DEFAULTS, LIBRARY_BYTES, MIB, Costs, Sizes, choose_sizes
from fusegraph.core.pool_shape import PoolShape
from fusegraph.engine.config import EngineConfig
from fusegraph.kernels import tuning
from fusegraph.kernels.ops import REFERENCE
from fusegraph.layers.cache import CacheSpec
from fusegraph.models.loader.parameters import Parameters
from fusegraph.models.parts.attention import first_attention, rotation_columns
from fusegraph.runner.executor import Executor
from fusegraph.runner.graphs.shapes import BeamStep, CatchUp, DecodeStep, FirstPick, MixedStep, Shape
from fusegraph.runner.state.arena import arena_bytes
from fusegraph.runner.state.block_layout import BlockLayout
from fusegraph.runner.state.host_pool import staging_bytes
from fusegraph.runner.state.requests import RowLayout

GRAPH_BYTES_PER_LAYER = MIB // 8  # what the driver takes for an instantiated graph
MARGIN_BYTES = 176 * MIB  # on a GPU: for what the allocator rounds up, and for kernels that load later
# To select beams, the kernels keep a few numbers for each tile of the logits; the reference copies all in float32.
SELECTION_BYTES_PER_LOGIT = {"gpu": 0.125, "cpu": 16}
BEAM_BYTES_PER_SLOT = 48  # an allowance for a pick's temporaries, for each token of each beam
PROPOSAL_BYTES_PER_LOGIT = 8  # a sampled draft's distribution in float32, before and after its softmax
_META = torch.device("meta")


class _Declared(NamedTuple):
    """The bytes of the target's and the drafter's weights, and what each of them caches."""

    weights: int
    draft_weights: int
    specs: Sequence[CacheSpec]
    draft_specs: Sequence[CacheSpec]
    adapters: int  # the bytes of their slots


class _GraphBytes(NamedTuple):
    pool: int
    logits: int
    instantiated: int


class _Working(NamedTuple):
    """The memory beside the weights and the caches."""

    parts: dict[str, int]  # in use once the engine has started, by the status's names
    headroom: int  # what must be free besides


class CostModel:
    """The memory of one engine process as a function of its limits. It allocates nothing."""

    def __init__(self, config: EngineConfig, executor: Executor | None = None, gpu: str = "") -> None:
        """`executor` says which part of the model is here. `gpu` names the card, whose kernels may need less memory."""
        self._config, self._executor = config, executor or Executor()
        fuses = config.dtype.itemsize == 2 and config.target.adapters is None  # an adapter comes before the epilogue
        self._tuning = tuning.of_gpu(gpu) if fuses else tuning.UNTUNED
        graphs = config.settings.graphs
        self._captures = config.on_gpu and graphs.mode != "Eager" and graphs.max_entries != 0

    @cached_property
    def layout(self) -> BlockLayout:
        return BlockLayout([*self._declared.specs, *self._declared.draft_specs])

    @property
    def pool(self) -> PoolShape:
        return self.layout.shape

    def costs(self, budget: int) -> Costs:
        declared = self._declared
        return Costs(
            budget=budget,
            weights=declared.weights + declared.draft_weights,
            pool=self.pool,
            working=self._working_bytes,
        )

    def choose_sizes(self, budget: int) -> Sizes:
        """The limits and the KV pool that fit in `budget` bytes. Raises `DoesNotFit`."""
        config = self._config
        defaults = GPU_DEFAULTS if config.on_gpu else CPU_DEFAULTS
        return choose_sizes(config.settings, defaults, config.target.max_positions, self.costs(budget))

    def breakdown(self, sizes: Sizes, before: int) -> dict[str, int]:
        """The bytes in use once the engine has started, by the status's names. `before` were in use already."""
        declared = self._declared
        parts = {
            "weightsMiB": declared.weights,
            "draftWeightsMiB": declared.draft_weights,
            "kvCacheMiB": (sizes.blocks + 1) * self.pool.block_bytes,
            **self._working(sizes).parts,
        }
        parts["otherMiB"] += before
        return {name: size for name, size in parts.items() if size}

    def row_layout(self, sizes: Sizes) -> RowLayout:
        """The request table, with a page table for each paged group that the target or the drafter declares."""
        return self._config.row_layout(sizes, tuple(self.pool.cuts))

    def beam_cache_bytes(self, sizes: Sizes) -> int:
        """The bytes of what the beams' tokens cache."""
        return self._bytes_past_blocks(self._config.beam_scratch_slots(sizes), draft_slots=0)

    def handoff_bytes(self, sizes: Sizes) -> int:
        """The bytes of the rows' draft distributions, if they travel between workers."""
        if self._config.settings.disaggregation.prefill is None:
            return 0
        return arena_bytes({"proposals": self.row_layout(sizes).fields["proposals"]})

    @cached_property
    def _declared(self) -> _Declared:
        config = self._config
        own, drafts = Parameters(config.dtype, _META), Parameters(config.dtype, _META)
        model = self._executor.model(config.target, own, REFERENCE, 0, config.max_steps + 1)
        drafter = config.draft.declare(drafts, REFERENCE, 0, model)
        return _Declared(own.nbytes, drafts.nbytes, model.cache_specs, drafter.cache_specs, model.adapters.nbytes)

    def _working_bytes(self, sizes: Sizes) -> int:
        working = self._working(sizes)
        return sum(working.parts.values()) + working.headroom

    def _working(self, sizes: Sizes) -> _Working:
        config, shapes = self._config, self._config.capture_sizes(sizes, padded=True)
        temporaries = {shape: self._temporaries(shape, sizes) for shape in (*shapes.all, *shapes.scoring)}
        at_start = self._graph_bytes({shape: temporaries[shape] for shape in shapes.all}, shapes.logits_rows, copies=1)
        # Scoring prefills are captured on first use, and so is a second graph of each round if a grammar needs it.
        at_most = self._graph_bytes(temporaries, shapes.logits_rows, copies=2)
        other = at_start.instantiated + self._rope_bytes(sizes)
        headroom = sum(at_most) - sum(at_start)
        if config.on_gpu:
            other += LIBRARY_BYTES
            headroom += MARGIN_BYTES
        else:
            headroom += sizes.host_blocks * self.pool.block_bytes  # it is the same memory, and fills with time
        # A step runs eagerly before it is captured. Without graphs, a GPU's allocator keeps those temporaries.
        if config.on_gpu and not self._captures:
            other += max(temporaries.values())
        else:
            headroom += max(temporaries.values())
        parts = {
            "adaptersMiB": self._declared.adapters,
            "scratchMiB": self._scratch_bytes(sizes),
            "beamMiB": self._beam_bytes(sizes),
            "graphPoolMiB": at_start.pool,
            "logitsMiB": at_start.logits,
            "handoffMiB": self.handoff_bytes(sizes),
            "otherMiB": other,
        }
        return _Working(parts, headroom)

    def _scratch_bytes(self, sizes: Sizes) -> int:
        rows = arena_bytes(self.row_layout(sizes).fields) - self.handoff_bytes(sizes)
        both = self._bytes_past_blocks(self._config.beam_scratch_slots(sizes), self._config.draft_scratch_slots(sizes))
        staging = staging_bytes(self.pool) if sizes.host_blocks else 0
        return rows + both - self.beam_cache_bytes(sizes) + staging

    def _bytes_past_blocks(self, slots: int, draft_slots: int) -> int:
        """The bytes that the pool needs for so many scratch slots in the target and in the drafter."""
        by_layer = [slots] * len(self._declared.specs) + [draft_slots] * len(self._declared.draft_specs)
        return self.layout.place(0, by_layer).nbytes - self.pool.block_bytes

    def _beam_bytes(self, sizes: Sizes) -> int:
        config = self._config
        last_hidden = config.dtype.itemsize * sizes.batch * config.target.hidden_size
        return arena_bytes(config.beam_layout(sizes).fields) + self.beam_cache_bytes(sizes) + last_hidden

    def _rope_bytes(self, sizes: Sizes) -> int:
        """The target's tables of rotations, and one like its first for a drafter with layers."""
        target = self._config.target
        head_dim = first_attention(target).head_dim  # the least for a table: the measured estimates have that margin
        columns = max(rotation_columns(target), head_dim) + (head_dim if self._declared.draft_specs else 0)
        return torch.float32.itemsize * self.row_layout(sizes).positions * columns

    def _graph_bytes(self, temporaries: dict[Shape, int], shared_logits_rows: int, copies: int) -> _GraphBytes:
        """The bytes of a graph for each of those shapes, with `copies` of each round's."""
        config, graphs = self._config, self._config.settings.graphs
        rows = [shared_logits_rows if graphs.share_logits else shape.logits_rows for shape in temporaries]
        logits = config.dtype.itemsize * config.target.vocab_size * self._held(rows, graphs.share_logits)
        if not self._captures:
            return _GraphBytes(pool=0, logits=logits, instantiated=0)
        layers = [self._layers_in_graphs(shape, copies) for shape in temporaries]
        if config.target.adapters is not None:  # each step also has a graph with adapters, of twice the kernels
            layers += [2 * count for count in layers]
            temporaries = temporaries if graphs.share_pool else {shape: 2 * size for shape, size in temporaries.items()}
        return _GraphBytes(
            pool=self._held(list(temporaries.values()), graphs.share_pool),
            logits=logits,
            instantiated=GRAPH_BYTES_PER_LAYER * self._held(layers, shared=False),
        )

    def _layers_in_graphs(self, shape: Shape, copies: int) -> int:
        target, draft = self._config.target.num_layers, len(self._declared.draft_specs)
        along = 0 if self._config.draft.lags else draft  # the drafter's layers that run even without drafts
        if isinstance(shape, DecodeStep):
            return copies * (target + max(shape.steps * draft, along))
        if isinstance(shape, MixedStep):  # its layers also launch the round's attention, and lay its result over
            return (target + max(shape.steps * draft, along) + along) * 5 // 4
        return draft if isinstance(shape, CatchUp) else target + along

    def _held(self, needs: list[int], shared: bool) -> int:
        """The most that graphs with those needs hold together."""
        if shared or not self._captures:
            return max(needs)
        if (entries := self._config.settings.graphs.max_entries) is None:
            return sum(needs)
        return sum(sorted(needs, reverse=True)[: entries + 1])  # one is evicted only after its successor was captured

    def _temporaries(self, shape: Shape, sizes: Sizes) -> int:
        """The most bytes that one step of that shape holds at once."""
        config, target = self._config, self._config.target
        values = self._executor.temporaries(target, shape.tokens, shape.logits_rows, self._tuning)
        aux_values = shape.tokens * len(config.draft.aux_layers or ()) * target.hidden_size
        total = config.dtype.itemsize * (values + aux_values)
        if isinstance(shape, BeamStep | FirstPick):
            per_logit = SELECTION_BYTES_PER_LOGIT["gpu" if config.on_gpu else "cpu"]
            total += int(shape.logits_rows * target.vocab_size * per_logit)
            total += BEAM_BYTES_PER_SLOT * shape.searches * config.beam_layout(sizes).tail_slots
        elif config.samples_drafts:
            total += PROPOSAL_BYTES_PER_LOGIT * shape.rows * target.vocab_size
        return total
