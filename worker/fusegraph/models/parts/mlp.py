"""The dense feed-forward part."""

from dataclasses import dataclass, replace

from fusegraph.kernels.activation.reference import SILU, Activation
from fusegraph.kernels.tuning import Gemm
from fusegraph.layers.mlp import FeedForward, UnfusedFeedForward
from fusegraph.models.layer_factory import LayerFactory
from fusegraph.models.parts.base import Matrix, Workload


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """The `FfnSpec` of a gated MLP."""

    size: int  # inner features
    bias: bool = False
    activation: Activation = SILU

    modules = ("mlp",)
    experts = None

    def declare(self, make: LayerFactory, block: str) -> FeedForward:
        mlp = self.declare_unsummed(make, f"{block}.mlp")
        return replace(mlp, down=make.summed(mlp.down))

    def declare_unsummed(self, make: LayerFactory, name: str) -> FeedForward:
        """The MLP of one rank, whose result the caller must add up over all ranks."""
        hidden, inner = make.hidden_size, make.shard(self.size)
        gate_up = make.linear({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, self.bias)
        down = make.linear({f"{name}.down_proj": hidden}, inner, self.bias)
        if self.activation == SILU:
            return FeedForward(gate_up, down)
        return UnfusedFeedForward(gate_up, down, make.ops, self.activation)

    def temporaries(self, work: Workload) -> int:
        inner = work.held(self.size)
        fused = work.tuning.tile(Gemm(work.tokens, inner, work.hidden_size, gated=True)) is not None
        return inner if fused and self.activation == SILU else 3 * inner  # a fused kernel stores neither gate nor up

    def indivisible(self, ranks: int) -> str | None:
        return f"feed-forward width of {self.size}" if self.size < ranks else None

    def matrices(self, hidden_size: int) -> list[Matrix]:
        return [(2 * self.size, hidden_size), (hidden_size, self.size)]
