"""Choosing the drafts of whole blocks from a DFlash or DSpark head's logits."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fusegraph.kernels.ops import Ops
from fusegraph.kernels.step.blocks import DraftBlocks
from fusegraph.models.dflash.head import DFlashHead
from fusegraph.models.dflash.markov import MarkovHead
from fusegraph.runner.spec_decode.pickers import GreedyPicker, Picker


class BlockPicker(Protocol):
    """The rule that chooses a block's drafts."""

    def __call__(self, logits: Tensor, hidden: Tensor, ids: Tensor, blocks: DraftBlocks) -> Tensor:
        """The `[rows, steps]` drafts. A Markov head adds its bias to the `[rows, steps, vocab]` logits."""


@dataclass(frozen=True, slots=True)
class IndependentPicker:
    """A `BlockPicker` for a head whose drafts do not depend on each other."""

    pick: Picker

    def __call__(self, logits: Tensor, hidden: Tensor, ids: Tensor, blocks: DraftBlocks) -> Tensor:
        return self.pick.block(logits, ids, blocks.anchors)


@dataclass(frozen=True, slots=True)
class MarkovPicker:
    """A `BlockPicker` that goes step by step, for any Markov head and any `Picker`."""

    ops: Ops
    markov: MarkovHead
    pick: Picker

    def __call__(self, logits: Tensor, hidden: Tensor, ids: Tensor, blocks: DraftBlocks) -> Tensor:
        drafts, positions = [blocks.anchor_tokens], blocks.positions.view(len(ids), -1).T.contiguous()
        state = hidden.new_zeros(len(ids), self.markov.embedding.shape[1])
        for step, own in enumerate(logits.unbind(1)):
            bias, state = self.markov.bias(self.markov.embed(drafts[-1]), hidden[:, step], state)
            drafts.append(self.pick(self.ops.add(own, bias, own), ids, positions[step], step))
        return torch.stack(drafts[1:], dim=1)


@dataclass(frozen=True, slots=True)
class FusedMarkovPicker:
    """The `BlockPicker` of greedy drafts under a plain Markov head, which has a kernel of its own."""

    ops: Ops
    embedding: Tensor
    weight: Tensor
    token_ids: Tensor | None

    def __call__(self, logits: Tensor, hidden: Tensor, ids: Tensor, blocks: DraftBlocks) -> Tensor:
        return self.ops.markov_drafts(logits, blocks.anchor_tokens, self.embedding, self.weight, self.token_ids)


def choose_block_picker(ops: Ops, head: DFlashHead, pick: Picker) -> BlockPicker:
    if head.markov is None:
        return IndependentPicker(pick)
    if isinstance(pick, GreedyPicker) and (weight := head.markov.plain_weight) is not None:
        return FusedMarkovPicker(ops, head.markov.embedding, weight, pick.token_ids)
    return MarkovPicker(ops, head.markov, pick)
