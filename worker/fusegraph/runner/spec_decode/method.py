"""The start-up half of a drafter: what the engine must know of it before it can run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from fusegraph.kernels.ops import Ops
from fusegraph.layers.cache import CacheSpec
from fusegraph.layers.linear import Linear
from fusegraph.models.causal_lm import CausalLM
from fusegraph.models.loader.parameters import Parameters
from fusegraph.runner.forward import Drafter, NoDrafter
from fusegraph.runner.spec_decode.chain import Chain
from fusegraph.runner.spec_decode.pickers import choose_picker
from fusegraph.runner.state.cache_pool import CachePool
from fusegraph.runner.state.requests import RequestTable


@dataclass(frozen=True, slots=True)
class DeclaredDrafter:
    """A drafter whose weights are declared but not yet loaded, and which has no cache yet."""

    cache_specs: Sequence[CacheSpec]
    build: Callable[[RequestTable, CachePool], Drafter]  # called once the weights are loaded


class DraftMethod(Protocol):
    """One way to draft tokens. The engine counts its memory and builds its `Drafter` through this alone."""

    @property
    def name(self) -> str:
        """Its value of `mtp.method`."""

    @property
    def folder(self) -> Path | None:
        """The checkpoint that holds its weights. None if it has none; its drafts are then certain, not sampled."""

    @property
    def lookahead(self) -> int:
        """How many later tokens its cached state for a position depends on. The prefix cache hashes those too."""

    @property
    def lags(self) -> bool:
        """Whether its drafter is a `LaggingDrafter`."""

    @property
    def aux_layers(self) -> tuple[int, ...] | None:
        """The target's layers whose inputs it reads. Empty: the input of the target's head. None: no hidden state."""

    @property
    def max_drafts(self) -> int | None:
        """The most drafts that it can make in a round, if it has a limit. No round is then wider."""

    @property
    def spread(self) -> int:
        """`DraftCounts.spread`. It is above 1 only if longer drafts cost little, and the drafter rates them."""

    @property
    def answer_tokens(self) -> int:
        """How many tokens of recent answers it wants kept on the device."""

    def scratch_slots(self, max_steps: int) -> int:
        """The slots outside its pages that a row needs for the state of its drafts."""

    def declare(self, parameters: Parameters, ops: Ops, positions: int, target: CausalLM) -> DeclaredDrafter:
        """Declare its weights in `parameters`. It is also called on the meta device, to count their bytes."""


class NoDraftMethod:
    """The `DraftMethod` of plain decoding."""

    name = "off"
    folder = None
    lookahead = 0
    lags = False
    aux_layers = None
    max_drafts = None
    spread = 1
    answer_tokens = 0

    def scratch_slots(self, max_steps: int) -> int:
        return 0

    def declare(self, parameters: Parameters, ops: Ops, positions: int, target: CausalLM) -> DeclaredDrafter:
        return DeclaredDrafter((), lambda rows, pool: NoDrafter())


def make_chain(rows: RequestTable, pool: CachePool, ops: Ops, head: Linear, token_ids: Tensor | None) -> Chain:
    """The chain of a drafter with that head."""
    return Chain(rows, head, choose_picker(rows, ops, token_ids), pool.first_scratch_slot)
