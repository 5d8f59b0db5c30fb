"""Grouped-query attention with rotary positions over paged state."""

from dataclasses import dataclass

from torch import Tensor

from fusegraph.batch import Batch, Ends
from fusegraph.kernels.ops import Ops
from fusegraph.kernels.rope import HeadNorms
from fusegraph.layers.basic import Linear
from fusegraph.state import StateSpec


@dataclass(frozen=True, slots=True)
class Attention:
    ops: Ops
    qkv: Linear
    out: Linear
    norms: HeadNorms | None
    rotations: Tensor
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def state_specs(self) -> list[StateSpec]:
        return [StateSpec("token", (2, self.kv_heads, self.head_dim), self.qkv.weight.dtype)]

    def __call__(self, x: Tensor, batch: Batch, *state: Tensor) -> Tensor:
        (pool,) = state
        return self.out(self.ops.attend(self.store(x, batch, pool), pool, batch.view).flatten(1))

    def at(self, ends: Ends, x: Tensor, batch: Batch, pool: Tensor) -> Tensor:
        """Store all tokens, and attend from `ends` alone."""
        # Whole rows: with the stride that a round's queries have, the kernel is not compiled again.
        queries = self._stored(x, batch, pool).index_select(0, ends.tokens)[:, : self.heads]
        return self.out(self.ops.attend(queries, pool, ends.view).flatten(1))

    def store(self, x: Tensor, batch: Batch, state: Tensor) -> Tensor:
        """Write the keys and values, and return the queries."""
        return self._stored(x, batch, state)[:, : self.heads]

    def _stored(self, x: Tensor, batch: Batch, pool: Tensor) -> Tensor:
        weight, bias, positions = self.qkv.weight, self.qkv.bias, batch.view.positions
        return self.ops.project_and_store(x, weight, bias, self.rotations, positions, pool, batch.slots, self.norms)


@dataclass(frozen=True, slots=True)
class GatedAttention(Attention):
    """Each query head is followed by a gate for its output, and `rotations` may cover only the start of a head."""

    norms: HeadNorms

    def __call__(self, x: Tensor, batch: Batch, *state: Tensor) -> Tensor:
        (pool,) = state
        projected, queries = self._project(x, batch, pool)
        return self.out(self.ops.sigmoid_gate(self.ops.attend(queries, pool, batch.view), projected).flatten(1))

    def at(self, ends: Ends, x: Tensor, batch: Batch, pool: Tensor) -> Tensor:
        projected, queries = (each.index_select(0, ends.tokens) for each in self._project(x, batch, pool))
        return self.out(self.ops.sigmoid_gate(self.ops.attend(queries, pool, ends.view), projected).flatten(1))

    def store(self, x: Tensor, batch: Batch, state: Tensor) -> Tensor:
        return self._project(x, batch, state)[1]

    def _project(self, x: Tensor, batch: Batch, pool: Tensor) -> tuple[Tensor, Tensor]:
        projected, positions = self.qkv(x).view(len(x), -1, self.head_dim), batch.view.positions
        queries = self.ops.partial_rope_and_store(projected, self.rotations, positions, pool, batch.slots, self.norms)
        return projected, queries
