"""A model without its feed-forward parts."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from fusegraph.batch import Batch
from fusegraph.kernels.ops import Ops
from fusegraph.models.config import ModelConfig
from fusegraph.models.dense import DenseModel, Hidden, tap_layer
from fusegraph.models.parameters import Parameters
from fusegraph.models.parts import Parts
from fusegraph.remote_ffn.halves import halves

SPLIT_TOKENS = 16  # each micro-batch reads all weights again, and below this there is little else to overlap


class Turn(NamedTuple):
    """The host's work between two stretches of a step."""

    lane: int
    layer: int
    x: Tensor  # is sent, and replaced by the result once that is awaited
    awaited: tuple[int, ...]  # the lanes whose results the next stretch reads


class _PartsWithoutFfn(Parts):
    def feed_forward(self, name: str, layer: int) -> Any:
        """So a block returns the FFN's input."""
        return lambda x: x


class AttentionModel(DenseModel):
    """While one micro-batch is at the FFN worker, it computes the other's attention."""

    def __init__(
        self,
        config: ModelConfig,
        parameters: Parameters,
        ops: Ops,
        positions: int,
        width: int,
        buffer: Tensor,
        take_turn: Callable[[Turn], None],
    ) -> None:
        """`buffer` lies outside any graph's pool, and holds the largest step."""
        parts = _PartsWithoutFfn(config, parameters, ops, positions, width)
        super().__init__(config, parameters, ops, positions, width, parts)
        parameters.skipped["*.mlp.*"] = "the FFN worker's"
        self._buffer, self._take_turn = buffer, take_turn

    @property
    def narrows(self) -> bool:
        """Every layer exchanges the same two micro-batches."""
        return False

    def __call__(self, batch: Batch, state: Sequence[Tensor], taps: Sequence[int] = ()) -> Hidden:
        residual = self.embedding.index_select(0, batch.token_ids)
        tokens, last = len(residual), len(self.blocks) - 1
        features = residual.new_empty(tokens, len(taps), residual.shape[1])
        updates, states = self._buffer[:tokens], iter(state)
        parts = halves(batch) if tokens >= SPLIT_TOKENS else [(slice(0, tokens), batch)]

        for layer, block in enumerate(self.blocks):
            own_state = list(islice(states, len(block.mixer.state_specs)))
            for lane, (own, part) in enumerate(parts):
                update = updates[own] if layer else None
                tap_layer(features[own], taps, layer, residual[own], update)
                updates[own].copy_(block(update, residual[own], part, *own_state))
                if lane < len(parts) - 1:
                    awaited: tuple[int, ...] = (lane + 1,) if layer else ()
                else:
                    awaited = tuple(range(len(parts))) if layer == last else (0,)
                self._take_turn(Turn(lane, layer, updates[own], awaited))
        tap_layer(features, taps, last + 1, residual, updates)
        hidden = self.norm.after_adding(updates, residual)
        return Hidden(hidden, features.flatten(1) if taps else hidden)
