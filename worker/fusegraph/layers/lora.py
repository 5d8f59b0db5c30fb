"""Projections that LoRA adapters can add to, and the table that says which adapter each token has."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from fusegraph.kernels.attention.reference import AttentionMetadata
from fusegraph.kernels.lora.reference import LoraStacks, SortedTokens
from fusegraph.kernels.ops import Ops
from fusegraph.layers.batch import Batch
from fusegraph.layers.linear import Epilogue, Linear, SwiGlu


class TokenAdapters:
    """Each token's adapter slot during one model's forward pass. Layers call a `Linear` without their batch, so the
    model's projections share this."""

    def __init__(self, ops: Ops, slots: int) -> None:
        self._ops, self._slots = ops, slots
        self.sorted: SortedTokens | None = None  # None in a pass without adapters

    @contextmanager
    def of(self, batch: Batch, row_slots: Tensor) -> Iterator[None]:
        self.sorted = self._ops.sort_tokens(batch.mix(lambda own, view: row_slots[_token_rows(view)]), self._slots)
        try:
            yield
        finally:
            self.sorted = None


@dataclass(frozen=True, slots=True)
class AdaptedLinear:
    """A `Linear` of any format, plus each token's adapter. Without adapters it is the plain one, epilogue and all."""

    ops: Ops
    base: Linear
    stacks: LoraStacks
    tokens: TokenAdapters

    @property
    def outputs(self) -> int:
        return self.base.outputs

    def __call__(self, x: Tensor, epilogue: Epilogue | None = None) -> Tensor:
        if self.tokens.sorted is None:
            return self.base(x, epilogue)
        gated = isinstance(epilogue, SwiGlu)
        projected = self.ops.add_adapters(self.base(x).contiguous(), x, self.stacks, self.tokens.sorted, gated)
        return projected if gated or epilogue is None else epilogue.apply(self.ops, projected)


def _token_rows(view: AttentionMetadata) -> Tensor:
    """Each token's row. A prefill's padding counts to its last chunk."""
    token = torch.arange(len(view.positions), dtype=torch.int32, device=view.rows.device)
    if view.starts is None:
        return view.rows[token // (len(token) // len(view.rows))]
    return view.rows[torch.searchsorted(view.starts[1:-1], token, right=True)]
