"""The DFlash and DSpark methods: a head drafts a whole block in one forward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from fusegraph.kernels.attention.reference import AttentionMetadata
from fusegraph.kernels.ops import Ops
from fusegraph.kernels.step.blocks import DraftBlocks
from fusegraph.layers.batch import Batch, Ends
from fusegraph.layers.cache import LayerCache
from fusegraph.models.causal_lm import CausalLM
from fusegraph.models.dflash.config import BlockMask, DFlashConfig
from fusegraph.models.dflash.head import DFlashHead
from fusegraph.models.layer_factory import LayerFactory
from fusegraph.models.loader.parameters import Parameters
from fusegraph.runner.forward import Prefilled, Verified
from fusegraph.runner.inputs import counting, scratch_batch
from fusegraph.runner.spec_decode.block_pickers import BlockPicker, choose_block_picker
from fusegraph.runner.spec_decode.method import DeclaredDrafter
from fusegraph.runner.spec_decode.pickers import choose_picker
from fusegraph.runner.state.cache_pool import CachePool
from fusegraph.runner.state.requests import RequestTable


@dataclass(frozen=True, slots=True)
class DFlashDrafter:
    """Drafts with a DFlash head. A block is a row's last token, its anchor, followed by mask tokens.

    The context's KV lies in the row's pages; what is written there for rejected drafts is overwritten before anything
    reads it. A block's own KV goes to scratch slots, which it attends to as a tail.
    """

    head: DFlashHead
    caches: Sequence[LayerCache]
    rows: RequestTable
    ops: Ops
    pick: BlockPicker
    first_scratch_slot: int
    aux_layers: tuple[int, ...]

    def prefill(self, prefilled: Prefilled) -> Iterator[None]:
        yield
        self.head.store(prefilled.batch, prefilled.features, self.caches)

    def propose(self, verified: Verified) -> Iterator[None]:
        yield
        self.head.store(verified.batch, verified.features, self.caches)
        rows, ids, steps = self.rows, verified.cursor.ids, verified.steps
        if steps == 0:
            return
        config = self.head.config
        size = config.block_for(steps)
        blocks = self.ops.read_blocks(rows.table, verified.cursor, size, config.mask_token_id, self.first_scratch_slot)
        hidden = self._fill(blocks, ids)[:, -steps:].contiguous()
        logits = verified.project(hidden.flatten(0, 1), self.head.head).unflatten(0, (len(ids), steps))
        drafts = self.pick(logits, hidden, ids, blocks)
        chances = self._chances(logits, hidden, blocks, drafts) if rows.layout.packs else None
        self.ops.write_drafts(rows.table, ids, drafts, chances, rows.confidence)

    def _fill(self, blocks: DraftBlocks, ids: Tensor) -> Tensor:
        """The hidden state of each token of the blocks, as `[rows, size, hidden]`."""
        rows = self.rows

        @cache
        def seen(mask: BlockMask) -> tuple[Batch, Ends | None]:
            tail = blocks.causal_tail if mask.causal else blocks.whole_tail
            view = AttentionMetadata(rows.table.page_table, ids, blocks.context, blocks.positions, tail=tail)
            batch = scratch_batch(rows, blocks.token_ids, blocks.slots, view)
            if not mask.from_anchor:
                return batch, None
            anchors = blocks.anchors[:, None].repeat(1, tail.shape[1]).flatten()
            return batch, Ends(counting(len(anchors), ids), replace(view, positions=anchors))

        return self.head(blocks.token_ids, seen, self.caches).view(len(ids), -1, self.head.config.layers.hidden_size)

    def _chances(self, logits: Tensor, hidden: Tensor, blocks: DraftBlocks, drafts: Tensor) -> Tensor:
        """How likely each draft is accepted if those before it are.

        It must not depend on which token was drawn, or leaving out the unlikely drafts would change the distribution of
        those that are verified.
        """
        head, inputs = self.head, hidden.flatten(0, 1)
        if head.confidence is None:
            return self.ops.top_chance(logits.flatten(0, 1)).view(drafts.shape)
        if head.markov is not None and head.config.confidence_inputs > inputs.shape[1]:
            before = torch.cat([blocks.anchor_tokens[:, None], drafts[:, :-1]], dim=1)
            inputs = torch.cat([inputs, head.markov.embed(before.flatten())], dim=1)
        return head.confidence(inputs).view(drafts.shape).float().sigmoid()


@dataclass(frozen=True, slots=True)
class DFlashMethod:
    """The `DraftMethod` of a DFlash or DSpark head."""

    folder: Path
    config: DFlashConfig

    lookahead = 0
    lags = False
    answer_tokens = 0
    spread = 2  # each token of a block costs the head's layers, and a row of logits

    @property
    def name(self) -> str:
        return self.config.method

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.config.aux_layers

    @property
    def max_drafts(self) -> int:
        return self.config.max_drafts

    def scratch_slots(self, max_steps: int) -> int:
        return self.config.block_for(max_steps)

    def declare(self, parameters: Parameters, ops: Ops, positions: int, target: CausalLM) -> DeclaredDrafter:
        head = DFlashHead(self.config, LayerFactory(self.config.layers, parameters, ops, positions), target)

        def build(rows: RequestTable, pool: CachePool) -> DFlashDrafter:
            pick = choose_block_picker(ops, head, choose_picker(rows, ops, head.vocabulary.token_ids()))
            return DFlashDrafter(head, pool.draft_layers, rows, ops, pick, pool.first_scratch_slot, self.aux_layers)

        return DeclaredDrafter(head.cache_specs, build)
