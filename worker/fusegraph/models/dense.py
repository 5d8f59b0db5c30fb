"""The decoder of every family: an embedding, residual blocks, a norm and a head."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from fusegraph.batch import Batch, Ends
from fusegraph.kernels.ops import Ops
from fusegraph.layers.attention import Attention
from fusegraph.models.config import ModelConfig
from fusegraph.models.parameters import Parameters
from fusegraph.models.parts import Parts
from fusegraph.state import StateSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Hidden(NamedTuple):
    hidden: Tensor  # [tokens, hidden]: the input of the head
    features: Tensor  # [tokens, taps * hidden]: the residual stream as it enters the tapped layers; or else `hidden`


class DenseModel:
    def __init__(
        self,
        config: ModelConfig,
        parameters: Parameters,
        ops: Ops,
        positions: int,
        width: int = 1,
        parts: Parts | None = None,
    ) -> None:
        """`width` is the most tokens that a round gives one sequence."""
        parts = parts or Parts(config, parameters, ops, positions, width)
        self.embedding = parameters.stacked({EMBEDDING: config.vocab_size}, config.hidden_size)
        self.blocks = [parts.block("model.layers", index) for index in range(config.num_layers)]
        self.norm = parts.norm("model.norm")
        if config.delta is not None:
            parameters.prefixes["model.language_model."] = "model."
            parameters.skipped |= {"model.visual.*": "the vision tower", "mtp.*": "the MTP head, read as a drafter"}
        if config.tied:
            parameters.aliases[HEAD] = EMBEDDING
        self.head = parts.head(HEAD, self.embedding if config.tied else None)

    @property
    def state_specs(self) -> list[StateSpec]:
        return [spec for block in self.blocks for spec in block.mixer.state_specs]

    @property
    def narrows(self) -> bool:
        """Whether `at` can be used."""
        return isinstance(self.blocks[-1].mixer, Attention)

    def __call__(self, batch: Batch, state: Sequence[Tensor], taps: Sequence[int] = ()) -> Hidden:
        update, residual, features = self._below(len(self.blocks), batch, state, taps)
        assert update is not None
        hidden = self.norm.after_adding(update, residual)
        return Hidden(hidden, features if taps else hidden)

    def at(self, ends: Ends, batch: Batch, state: Sequence[Tensor], taps: Sequence[int]) -> Hidden:
        """`hidden` for `ends` alone. `features` are of all tokens at `taps`, none of them after the last block."""
        update, residual, features = self._below(len(self.blocks) - 1, batch, state, taps)
        return Hidden(self.norm.after_adding(*self.blocks[-1].at(ends, update, residual, batch, state[-1])), features)

    def _below(
        self, end: int, batch: Batch, state: Sequence[Tensor], taps: Sequence[int]
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """The update and the residual that enter the layer `end`, and the features up to there."""
        residual = self.embedding.index_select(0, batch.token_ids)
        features = residual.new_empty(len(residual), len(taps), residual.shape[1])
        update, states = None, iter(state)
        for layer, block in enumerate(self.blocks[:end]):
            tap_layer(features, taps, layer, residual, update)
            update = block(update, residual, batch, *islice(states, len(block.mixer.state_specs)))
        tap_layer(features, taps, end, residual, update)
        return update, residual, features.flatten(1)


def tap_layer(features: Tensor, taps: Sequence[int], layer: int, residual: Tensor, update: Tensor | None) -> None:
    for index, tap in enumerate(taps):
        if tap == layer:
            torch.add(residual, 0 if update is None else update, out=features[:, index])
