"""Attention with rotary positions over a paged KV cache: what all kinds share, and grouped-query attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fusegraph.core.cache_groups import PagedGroup
from fusegraph.kernels.attention.reference import AttentionOptions
from fusegraph.kernels.ops import Ops
from fusegraph.kernels.rope.general import RopeVariant
from fusegraph.kernels.rope.reference import HeadNorms
from fusegraph.layers.batch import Batch, Ends
from fusegraph.layers.cache import CacheSpec, LayerCache, TensorSpec
from fusegraph.layers.linear import Linear, RopeStore


@dataclass(frozen=True, slots=True)
class Attention(ABC):
    """An attention layer, whose cache is `kv`. Its kinds differ in what they do before and after they attend."""

    ops: Ops
    out: Linear
    rotations: Tensor
    heads: int
    kv: TensorSpec
    group: PagedGroup
    options: AttentionOptions

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(self.group, {"kv": self.kv})

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        return self._output(self.store(x, batch, cache), batch, batch, cache)

    def at(self, ends: Ends, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Store all tokens, and attend from `ends` alone."""
        stored = [each.index_select(0, ends.tokens) for each in self.store(x, batch, cache)]
        return self._output(stored, ends, batch, cache)

    @abstractmethod
    def store(self, x: Tensor, batch: Batch, cache: LayerCache) -> list[Tensor]:
        """Write the tokens to the cache, and return what `_mix` needs of them. Each tensor has a row for each token."""

    @abstractmethod
    def _mix(self, stored: list[Tensor], attend: Callable[[Tensor], Tensor]) -> Tensor:
        """Each head's result, `[tokens, heads, value size]`. `attend` takes the queries."""

    def _output(self, stored: list[Tensor], asking: Batch | Ends, batch: Batch, cache: LayerCache) -> Tensor:
        paging, pool = batch.paging[self.group], cache["kv"]

        def attend(queries: Tensor) -> Tensor:
            if isinstance(asking, Batch) and asking.round is not None:
                prompts, round = (paging.applied_to(each.view) for each in (asking, asking.round))
                return self.ops.attend_mixed(queries, pool, prompts, round, self.options)
            return asking.mix(
                lambda own, view: self.ops.attend(queries[own], pool, paging.applied_to(view), self.options)
            )

        return self.out(self._mix(stored, attend).flatten(1))


@dataclass(frozen=True, slots=True)
class PlainAttention(Attention):
    """Grouped-query attention that rotates whole heads, which the projection's GEMM can do in its epilogue."""

    qkv: Linear
    norms: HeadNorms | None

    def store(self, x: Tensor, batch: Batch, cache: LayerCache) -> list[Tensor]:
        slots = batch.paging[self.group].slots
        return [self.qkv(x, RopeStore(self.rotations, batch.view.positions, cache["kv"], slots, self.norms))]

    def _mix(self, stored: list[Tensor], attend: Callable[[Tensor], Tensor]) -> Tensor:
        # Cut only here, so that the queries of `at` have a round's stride, and the kernel is not compiled again.
        return attend(stored[0][:, : self.heads])


@dataclass(frozen=True, slots=True)
class GeneralAttention(Attention):
    """Grouped-query attention of any `RopeVariant`, over a cache of any type."""

    qkv: Linear
    norms: HeadNorms | None
    variant: RopeVariant

    def store(self, x: Tensor, batch: Batch, cache: LayerCache) -> list[Tensor]:
        projected = self.qkv(x).view(len(x), -1, self.kv.shape[-1])
        queries = self.ops.general_rope_and_store(
            projected,
            self.rotations,
            batch.view.positions,
            cache["kv"],
            batch.paging[self.group].slots,
            self.norms,
            self.variant,
            self.options.cache_scales,
        )
        return [queries, projected] if self.variant.gated else [queries]

    def _mix(self, stored: list[Tensor], attend: Callable[[Tensor], Tensor]) -> Tensor:
        attended = attend(stored[0])
        return self.ops.sigmoid_gate(attended, stored[1]) if self.variant.gated else attended
