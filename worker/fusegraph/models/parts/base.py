"""The contract of a block's parts. A part is frozen plain data, and equal parts cost the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from fusegraph.kernels.tuning import Tuning
from fusegraph.layers.block import Mixer

if TYPE_CHECKING:
    from fusegraph.models.layer_factory import LayerFactory
    from fusegraph.models.parts.moe import MoeSpec

Ffn = Callable[[Tensor], Tensor]
Matrix = tuple[int, int]  # outputs, inputs


@dataclass(frozen=True, slots=True)
class Workload:
    """A forward pass in one process, as far as its temporaries depend on it."""

    tokens: int
    hidden_size: int
    tuning: Tuning
    held: Callable[[int], int]  # how many of so many heads or inner features this process holds


class PartSpec(Protocol):
    """What memory planning, tensor parallelism and the benchmark ask of any part.

    The bytes of its weights and caches are not asked: they are counted by declaring it on the meta device.
    """

    def temporaries(self, work: Workload) -> int:
        """The most elements of the model's type that it holds at once for each token."""

    def indivisible(self, ranks: int) -> str | None:
        """What of it cannot be sharded over so many ranks, such as "6 attention heads". None if all can."""

    def matrices(self, hidden_size: int) -> list[Matrix]:
        """The GEMMs that one token goes through, in order."""


class MixerSpec(PartSpec, Protocol):
    """The part of a block that lets tokens see each other."""

    @property
    def module(self) -> str:
        """Its name within a block of the checkpoint."""

    @property
    def recurrent(self) -> bool:
        """Whether it keeps one state for each sequence, which cannot be cut back to an earlier token."""

    def declare(self, make: "LayerFactory", name: str) -> Mixer:
        """Make its layer, and declare the weights under `name`."""


class FfnSpec(PartSpec, Protocol):
    """The part of a block that treats each token alone."""

    @property
    def modules(self) -> tuple[str, ...]:
        """The names within a block of the checkpoint under which its weights lie, and no others."""

    @property
    def experts(self) -> "MoeSpec | None":
        """Its routed experts, if it has any."""

    def declare(self, make: "LayerFactory", block: str) -> Ffn:
        """Make its layer, and declare the weights within the block of that name."""


def indivisible_heads(ranks: int, heads: tuple[int, str], shared: tuple[int, str]) -> str | None:
    """Each is a count and a name. Ranks split `heads` evenly, and may hold copies of the fewer `shared` heads."""
    (count, name), (shared_count, shared_name) = heads, shared
    if count % ranks:
        return f"{count} {name}"
    if shared_count % ranks and ranks % shared_count:
        return f"{shared_count} {shared_name}"
    return None
