"""What an engine will consist of and what that will cost, worked out before any weight is read."""

from functools import cached_property
from typing import NamedTuple

import torch

from fusegraph.arena import arena_bytes
from fusegraph.beams import BeamLayout
from fusegraph.decoding.shapes import BeamStep, FirstPick, Round, Shape
from fusegraph.errors import UnsupportedModel
from fusegraph.kernels import tuning
from fusegraph.kernels.ops import REFERENCE, Ops
from fusegraph.models.config import ModelConfig, read_config
from fusegraph.models.dense import DenseModel
from fusegraph.models.drafts import EagleConfig, check_fit, native_head, read_draft_config
from fusegraph.models.eagle import EagleHead, eagle_head
from fusegraph.models.parameters import Parameters
from fusegraph.placement import Placement
from fusegraph.plan import PAGE_TOKENS
from fusegraph.protocol import MAX_STOP_TOKENS, ModelFiles
from fusegraph.rows import RowLayout
from fusegraph.runner.shapes import Shapes
from fusegraph.settings import Settings
from fusegraph.sizing import CPU_DEFAULTS, GPU_DEFAULTS, MIB, Costs, Sizes, choose_sizes
from fusegraph.state import StateSpec, bytes_per

GRAPH_BYTES_PER_LAYER = MIB // 8  # what the driver takes for an instantiated graph
LIBRARY_BYTES = 100 * MIB  # cuBLAS's workspaces and the kernels loaded on first use
MARGIN_BYTES = 176 * MIB  # for what the allocator rounds up, and for kernels that load later
KINDS = {"Eagle": "an EAGLE head", "DraftModel": "a whole model"}


class _Declared(NamedTuple):
    weights: int
    draft_weights: int
    specs: list[StateSpec]
    draft_specs: list[StateSpec]


class Blueprint:
    def __init__(
        self, settings: Settings, files: ModelFiles, on_gpu: bool, placement: Placement | None = None, gpu: str = ""
    ) -> None:
        """`gpu` names the card, whose tuned kernels may need less memory than cuBLAS."""
        self.placement = placement or Placement()
        self.settings, self.files = settings, files
        self._on_gpu = on_gpu
        dtype, mtp = settings.model.dtype, settings.mtp
        self.dtype: torch.dtype = getattr(torch, ("bfloat16" if on_gpu else "float32") if dtype == "auto" else dtype)
        self._tuning = tuning.of_gpu(gpu) if self.dtype.itemsize == 2 else tuning.UNTUNED
        self.max_steps = 0 if mtp is None else mtp.max_steps
        self.target = read_config(files.target)
        self._stop_ids = MAX_STOP_TOKENS + len(self.target.eos_token_ids)
        self.draft: ModelConfig | EagleConfig | None = None
        self.draft_folder = files.draft or files.target
        self.method = "Ngram"
        if mtp is not None and mtp.draft is not None:
            assert files.draft is not None
            self.draft = read_draft_config(files.draft, eagle=mtp.method == "Eagle")
            self.method = "Eagle" if isinstance(self.draft, EagleConfig) else "DraftModel"
            if mtp.method not in ("Auto", self.method):
                raise UnsupportedModel(
                    f"mtp.method is {mtp.method}, but {files.draft} holds {KINDS[self.method]}. "
                    f"Set it to {self.method} or Auto."
                )
            check_fit(self.draft, self.target, files.draft)
        elif mtp is not None and mtp.method != "Ngram":
            self.draft = native_head(self.target, files.target, random=settings.model.weights == "Random")
            if self.draft is not None:
                self.method = "Native"
            elif mtp.method == "Native":
                raise UnsupportedModel(
                    f"mtp.method is Native, but {files.target} has no MTP head. Set it to Auto, or name an mtp.draft."
                )
        # An n-gram draft is certain, and for a certain draft the two rules of acceptance are one.
        self.samples_drafts = mtp is not None and mtp.sampling == "Rejection" and self.draft is not None

    def construct_draft(
        self, parameters: Parameters, ops: Ops, positions: int, target: DenseModel
    ) -> DenseModel | EagleHead:
        assert self.draft is not None
        if isinstance(self.draft, EagleConfig):
            return eagle_head(self.draft, parameters, ops, positions, target)
        return DenseModel(self.draft, parameters, ops, positions)

    def shapes(self, sizes: Sizes, padded: bool) -> Shapes:
        return Shapes(sizes.batch, sizes.prefill, self.max_steps, sizes.beam, padded)

    def beam_layout(self, sizes: Sizes) -> BeamLayout:
        beam = sizes.beam
        return BeamLayout(beam.max_requests, beam.max_width, beam.max_steps, self._stop_ids, self.target.vocab_size)

    def tail_slots(self, sizes: Sizes) -> int:
        """For the target's pool: the tokens of all beams."""
        return sizes.beam.max_requests * self.beam_layout(sizes).tail_slots

    def row_layout(self, sizes: Sizes) -> RowLayout:
        return RowLayout(
            sizes.batch, sizes.context, self.max_steps, self._stop_ids, self.target.vocab_size, self.samples_drafts
        )

    def scratch_slots(self, sizes: Sizes) -> int:
        """For the drafter's pool. The last draft of a chain is never fed back, so it needs none."""
        return sizes.batch * (self.max_steps - 1)

    def handoff_bytes(self, sizes: Sizes) -> int:
        """The rows' draft distributions, if they travel between workers."""
        travels = self.settings.disaggregation.prefill is not None
        return travels * arena_bytes({"proposals": self.row_layout(sizes).fields["proposals"]})

    def costs(self, budget: int) -> Costs:
        weights, draft_weights, specs, draft_specs = self._declared
        kv_per_token = bytes_per("token", specs + draft_specs)
        return Costs(budget, weights + draft_weights, kv_per_token, self._working, bytes_per("sequence", specs))

    def choose_sizes(self, budget: int) -> Sizes:
        defaults = GPU_DEFAULTS if self._on_gpu else CPU_DEFAULTS
        return choose_sizes(self.settings, defaults, self.target.max_positions, self.costs(budget))

    def breakdown(self, sizes: Sizes, before: int) -> dict[str, int]:
        """The bytes in use once the engine has started, by the status's names. `before` were in use already."""
        costs, declared = self.costs(0), self._declared
        parts = {
            "weightsMiB": declared.weights,
            "draftWeightsMiB": declared.draft_weights,
            "kvCacheMiB": (sizes.pages + 1) * PAGE_TOKENS * costs.kv_per_token,
            "recurrentStateMiB": costs.recurrent(sizes),
            **self._working_parts(sizes)[0],
        }
        parts["otherMiB"] += before
        return {name: size for name, size in parts.items() if size}

    @cached_property
    def _declared(self) -> _Declared:
        own, draft = (Parameters(self.dtype, torch.device("meta")) for _ in range(2))
        model = self.placement.model(self.target, own, REFERENCE, 0, self.max_steps + 1)
        draft_specs = [] if self.draft is None else self.construct_draft(draft, REFERENCE, 0, model).state_specs
        return _Declared(own.nbytes, draft.nbytes, model.state_specs, draft_specs)

    def _working(self, sizes: Sizes) -> int:
        parts, headroom = self._working_parts(sizes)
        return sum(parts.values()) + headroom

    def _working_parts(self, sizes: Sizes) -> tuple[dict[str, int], int]:
        """What stays in use, and what must be free besides."""
        config, graphs, (*_, specs, draft_specs) = self.target, self.settings.graphs, self._declared
        layout, shapes = self.row_layout(sizes), self.shapes(sizes, padded=True).all
        captures = self._on_gpu and graphs.mode != "Eager" and graphs.max_entries != 0

        def held(each: list[int], shared: bool) -> int:
            """A graph is evicted only after its successor was captured."""
            count = 1 if shared or not captures else None if graphs.max_entries is None else graphs.max_entries + 1
            return sum(sorted(each, reverse=True)[:count])

        def instantiated(copies: int) -> int:
            passes = [(copies, copies * max(each.steps, 1)) if isinstance(each, Round) else (1, 1) for each in shapes]
            layers = [own * config.num_layers + drafts * len(draft_specs) for own, drafts in passes]
            return captures * GRAPH_BYTES_PER_LAYER * held(layers, shared=False)

        temporaries, handoff = [self._temporaries(shape, sizes) for shape in shapes], self.handoff_bytes(sizes)
        logits_rows = held([shape.logits_rows for shape in shapes], graphs.share_logits)
        eager = max(temporaries)  # as before each capture; without graphs, a GPU's allocator keeps them
        kept = eager * (self._on_gpu and not captures)
        scratch = self.scratch_slots(sizes) * bytes_per("token", draft_specs)
        tails = self.tail_slots(sizes) * (bytes_per("token", specs) + bytes_per("beam", specs))
        last_hidden = self.dtype.itemsize * sizes.batch * config.hidden_size
        rotations = 4 * layout.positions * config.head_dim * (1 + bool(draft_specs))
        parts = {
            "scratchMiB": arena_bytes(layout.fields) - handoff + scratch,
            "beamMiB": arena_bytes(self.beam_layout(sizes).fields) + tails + last_hidden,
            "graphPoolMiB": captures * held(temporaries, graphs.share_pool),
            "logitsMiB": self.dtype.itemsize * logits_rows * config.vocab_size,
            "handoffMiB": handoff,
            "otherMiB": LIBRARY_BYTES * self._on_gpu + instantiated(1) + rotations + kept,
        }
        guided = instantiated(2) - instantiated(1)  # a round is captured a second time if a grammar needs it
        return parts, eager - kept + guided + MARGIN_BYTES * self._on_gpu

    def _temporaries(self, shape: Shape, sizes: Sizes) -> int:
        config = self.target
        taps = len(self.draft.taps_for(config)) if isinstance(self.draft, EagleConfig) else 0
        values = self.placement.temporaries(config, shape.tokens, shape.logits_rows, self._tuning)
        forward = self.dtype.itemsize * (values + shape.tokens * taps * config.hidden_size)
        if isinstance(shape, BeamStep | FirstPick):
            # The kernels keep a few numbers for each tile of the logits; the reference copies them all in float32.
            selection = int(shape.logits_rows * config.vocab_size * (0.125 if self._on_gpu else 16))
            return forward + selection + 48 * shape.searches * self.beam_layout(sizes).tail_slots
        per_row = 8 * config.vocab_size * self.samples_drafts  # a proposal in float32, before and after its softmax
        return forward + shape.rows * per_row
