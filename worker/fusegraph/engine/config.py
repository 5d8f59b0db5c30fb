"""An engine's settings, resolved against its checkpoints and its kind of device. No weight is read."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from fusegraph.core.cache_groups import PagedGroup
from fusegraph.core.draft_counts import DraftCounts
from fusegraph.core.limits import Sizes
from fusegraph.core.request import MAX_STOP_TOKENS, Capacity, ModelFiles
from fusegraph.core.settings import Settings
from fusegraph.core.token_budget import TokenBudget
from fusegraph.models.config import AdapterShape, ModelConfig
from fusegraph.models.parts.attention import with_kv_dtype
from fusegraph.models.registry import read_config
from fusegraph.runner.graphs.capture_sizes import CaptureSizes
from fusegraph.runner.spec_decode.method import DraftMethod
from fusegraph.runner.spec_decode.registry import choose_draft_method
from fusegraph.runner.state.beams import BeamLayout
from fusegraph.runner.state.requests import RowLayout


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """What an engine consists of. The builder allocates from it and the cost model counts from it, so they agree."""

    settings: Settings
    files: ModelFiles
    on_gpu: bool
    dtype: torch.dtype
    target: ModelConfig
    draft: DraftMethod

    @classmethod
    def read(cls, settings: Settings, files: ModelFiles, on_gpu: bool) -> Self:
        """Raises `UnsupportedModel` if the target cannot be served, or the draft does not suit it."""
        target = with_kv_dtype(read_config(files.target, settings.model.quantization), settings.memory.kv_dtype)
        dtype = getattr(torch, settings.model.dtype_on(on_gpu))
        draft = choose_draft_method(settings, files, target)
        if (adapters := settings.adapters) is not None:  # only now, or the target's own MTP head would get slots too
            target = replace(target, adapters=AdapterShape(adapters.max_loaded, adapters.max_rank))
        return cls(settings, files, on_gpu, dtype, target, draft)

    @property
    def weight_format(self) -> str:
        """As users see it: the target's quantization, or else its type."""
        return self.target.weight_format or self.settings.model.dtype_on(self.on_gpu)

    @property
    def max_steps(self) -> int:
        """The most drafts in a round."""
        if (mtp := self.settings.mtp) is None:
            return 0
        return min(mtp.max_steps, self.draft.max_drafts or mtp.max_steps)

    @property
    def draft_counts(self) -> DraftCounts:
        if (mtp := self.settings.mtp) is None:
            return DraftCounts()
        spread = self.draft.spread if mtp.adaptive else 1
        return DraftCounts(self.max_steps, min(mtp.steps, self.max_steps), spread)

    @property
    def samples_drafts(self) -> bool:
        """Whether drafts are drawn from a distribution. For a certain draft the two rules of acceptance are one."""
        mtp = self.settings.mtp
        return mtp is not None and mtp.sampling == "Rejection" and self.draft.folder is not None

    def capacity(self, sizes: Sizes) -> Capacity:
        return Capacity(
            vocab_size=self.target.vocab_size,
            max_context_tokens=sizes.context,
            max_batch_size=sizes.batch,
            max_prefill_tokens=sizes.prefill,
            eos_token_ids=self.target.eos_token_ids,
            max_beam_width=sizes.beam.max_width,
            max_beam_steps=sizes.beam.max_steps,
            max_sessions=sizes.sessions,
            lowered=sizes.lowered,
        )

    def token_budget(self, sizes: Sizes) -> TokenBudget:
        sparsity = max((moe.count / moe.chosen for moe in self.target.experts), default=1)
        return TokenBudget(sizes.prefill, speculates=self.max_steps > 0, sparsity=sparsity)

    def capture_sizes(self, sizes: Sizes, padded: bool) -> CaptureSizes:
        budget = self.token_budget(sizes)
        return CaptureSizes(sizes.batch, budget, self.draft_counts, sizes.beam, padded, catches_up=self.draft.lags)

    def row_layout(self, sizes: Sizes, groups: tuple[PagedGroup, ...]) -> RowLayout:
        return RowLayout(
            max_batch_size=sizes.batch,
            max_context_tokens=sizes.context,
            max_prefill_tokens=sizes.prefill,
            max_steps=self.max_steps,
            stop_ids=self._stop_ids,
            vocab_size=self.target.vocab_size,
            keeps_proposals=self.samples_drafts,
            groups=groups,
            packs=self.draft_counts.spread > 1,
            answer_tokens=self.draft.answer_tokens,
        )

    def beam_layout(self, sizes: Sizes) -> BeamLayout:
        return BeamLayout(
            max_searches=sizes.beam.max_requests,
            max_width=sizes.beam.max_width,
            max_steps=sizes.beam.max_steps,
            stop_ids=self._stop_ids,
            vocab_size=self.target.vocab_size,
        )

    def beam_scratch_slots(self, sizes: Sizes) -> int:
        """The scratch slots of the target's cache pool: one for each token of each beam."""
        return sizes.beam.max_requests * self.beam_layout(sizes).tail_slots

    def draft_scratch_slots(self, sizes: Sizes) -> int:
        """The scratch slots of the drafter's cache."""
        return sizes.batch * self.draft.scratch_slots(self.max_steps)

    @property
    def _stop_ids(self) -> int:
        return MAX_STOP_TOKENS + len(self.target.eos_token_ids)
