"""A block drafter's bookkeeping: the inputs of its forward pass, and writing its drafts to the request table."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusegraph.kernels.step.reference import Cursor, RowTable

ABSENT = -1  # in a tail


class DraftBlocks(NamedTuple):
    """One block for each row: its anchor, which is the row's last token, followed by mask tokens. All are int32."""

    anchors: Tensor  # [rows]: the anchor's position
    context: Tensor  # [rows]
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: scratch slots
    whole_tail: Tensor  # [tokens, size]: the slots of a token's block
    causal_tail: Tensor  # [tokens, size]: those up to its own

    @property
    def anchor_tokens(self) -> Tensor:
        return self.token_ids.view(len(self.anchors), -1)[:, 0]


def read_blocks(table: RowTable, cursor: Cursor, size: int, mask_token: int, first_slot: int) -> DraftBlocks:
    """The blocks of rows that have committed a round's tokens. The cursor is from before that."""
    ids = cursor.ids
    anchors = table.length[ids] - 1
    offsets = torch.arange(size, dtype=torch.int32, device=ids.device)
    slots = first_slot + torch.arange(len(ids) * size, dtype=torch.int32, device=ids.device)
    tail = slots.view(-1, 1, size).repeat(1, size, 1)
    return DraftBlocks(
        anchors=anchors,
        context=torch.minimum(anchors, cursor.end),
        token_ids=torch.where(offsets == 0, table.tokens[ids, anchors][:, None], mask_token).flatten(),
        positions=(anchors[:, None] + offsets).flatten(),
        slots=slots,
        whole_tail=tail.flatten(0, 1),
        causal_tail=tail.masked_fill(offsets > offsets[:, None], ABSENT).flatten(0, 1),
    )


def write_drafts(table: RowTable, ids: Tensor, drafts: Tensor, chances: Tensor | None, confidence: Tensor) -> None:
    """Write `[rows, steps]` drafts after the rows' tokens.

    `chances` says in float32 how likely each is accepted if those before it are. Their running product goes to the
    rows' `confidence`.
    """
    steps = drafts.shape[1]
    offsets = torch.arange(steps, dtype=torch.int32, device=ids.device)
    table.tokens[ids[:, None], table.length[ids][:, None] + offsets] = drafts
    table.drafted[ids] = torch.full_like(ids, steps)
    if chances is not None:
        confidence[:, :steps][ids] = chances.cumprod(1)
