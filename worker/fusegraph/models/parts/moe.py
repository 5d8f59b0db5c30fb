"""The mixture of experts."""

from dataclasses import dataclass
from typing import ClassVar, Self

from fusegraph.layers.moe import Experts, MixtureOfExperts, Router, SharedExpert
from fusegraph.models.formats.experts import USUAL_EXPERTS, ExpertLayout
from fusegraph.models.layer_factory import LayerFactory
from fusegraph.models.parts.base import Matrix, Workload
from fusegraph.models.parts.mlp import MlpSpec

ROUTE_VALUES = 6  # for each pair of token and expert: its weight, its expert and its place in the sorted order


@dataclass(frozen=True, slots=True)
class MoeSpec:
    """The `FfnSpec` of a router and its experts. Another router or shared expert is a subclass."""

    count: int
    chosen: int  # experts for each token
    size: int  # inner features of each
    renormalize: bool  # the chosen experts' weights sum to 1
    shared_size: int = 0  # inner features of the expert that takes every token; 0: there is none
    layout: ExpertLayout = USUAL_EXPERTS

    modules: ClassVar[tuple[str, ...]] = ("mlp",)  # its weights are declared under the first

    @property
    def experts(self) -> Self:
        return self

    def declare(self, make: LayerFactory, block: str) -> MixtureOfExperts:
        name = f"{block}.{self.modules[0]}"
        shared = self.declare_shared(make, name) if self.shared_size else None
        return MixtureOfExperts(self.declare_router(make, name), self.declare_experts(make, name), shared)

    def declare_router(self, make: LayerFactory, name: str) -> Router:
        logits = make.linear({f"{name}.gate": self.count}, make.hidden_size)
        return Router(make.ops, logits, self.chosen, self.renormalize)

    def declare_experts(self, make: LayerFactory, name: str) -> Experts:
        """Each rank has a slice of every expert, so all have the same work however the tokens are routed."""
        return make.summed_experts(make.experts(f"{name}.experts", self.count, make.shard(self.size), self.layout))

    def declare_shared(self, make: LayerFactory, name: str) -> SharedExpert:
        """The ranks add up its results together with the routed experts'."""
        gate = make.linear({f"{name}.shared_expert_gate": 1}, make.hidden_size)
        return SharedExpert(MlpSpec(self.shared_size).declare_unsummed(make, f"{name}.shared_expert"), gate)

    def temporaries(self, work: Workload) -> int:
        routed = self.count + self.chosen * (work.held(self.size) + work.hidden_size + ROUTE_VALUES)
        shared = 3 * work.held(self.shared_size) if self.shared_size else 0
        return routed + shared + work.hidden_size

    def indivisible(self, ranks: int) -> str | None:
        return MlpSpec(min(self.size, self.shared_size or self.size)).indivisible(ranks)

    def matrices(self, hidden_size: int) -> list[Matrix]:
        """The chosen experts and the shared one count as one wide MLP, which is the least that they can cost."""
        inner = self.chosen * self.size + self.shared_size
        return [(self.gates, hidden_size), *MlpSpec(inner).matrices(hidden_size)]

    @property
    def gates(self) -> int:
        """The outputs of the router, and of the shared expert's gate."""
        return self.count + 1 if self.shared_size else self.count
