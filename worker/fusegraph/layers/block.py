"""One residual block: a mixer, which lets tokens see each other, and a feed-forward part."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fusegraph.batch import Batch, Ends
from fusegraph.layers.attention import Attention
from fusegraph.layers.basic import Norm
from fusegraph.state import StateSpec


class Mixer(Protocol):
    @property
    def state_specs(self) -> list[StateSpec]: ...

    def __call__(self, x: Tensor, batch: Batch, *state: Tensor) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class Block:
    mixer_norm: Norm
    mixer: Mixer
    ffn_norm: Norm
    ffn: Callable[[Tensor], Tensor]

    def __call__(self, update: Tensor | None, residual: Tensor, batch: Batch, *state: Tensor) -> Tensor:
        """Return this block's last update without adding it to `residual`: the next norm does that in its own pass."""
        mixed = self.mixer(self._normed(update, residual), batch, *state)
        return self.ffn(self.ffn_norm.after_adding(mixed, residual))

    def at(
        self, ends: Ends, update: Tensor | None, residual: Tensor, batch: Batch, pool: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The update and the residual of `ends` alone. The other tokens leave only their keys and values."""
        assert isinstance(self.mixer, Attention)
        mixed = self.mixer.at(ends, self._normed(update, residual), batch, pool)
        residual = residual.index_select(0, ends.tokens)
        return self.ffn(self.ffn_norm.after_adding(mixed, residual)), residual

    def _normed(self, update: Tensor | None, residual: Tensor) -> Tensor:
        return self.mixer_norm(residual) if update is None else self.mixer_norm.after_adding(update, residual)
