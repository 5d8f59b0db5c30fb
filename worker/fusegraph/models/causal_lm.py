"""The decoder of every family: an embedding, residual blocks, a norm and a head."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fusegraph.kernels.ops import Ops
from fusegraph.layers.attention import Attention
from fusegraph.layers.batch import Batch, Ends
from fusegraph.layers.cache import CacheSpec, LayerCache
from fusegraph.models.config import ModelConfig
from fusegraph.models.layer_factory import LayerFactory
from fusegraph.models.loader.parameters import Parameters

EMBEDDING = "model.embed_tokens.weight"
BLOCKS = "model.layers"
HEAD = "lm_head"


class Hidden(NamedTuple):
    """The result of a forward pass: what the LM head reads, and what a drafter reads."""

    hidden: Tensor  # [tokens, hidden]
    features: Tensor  # [tokens, aux layers * hidden]: the residual stream as it enters those layers; or else `hidden`


class CausalLM:
    """A decoder-only language model. It keeps no state: each call is given its batch and its caches."""

    def __init__(
        self,
        config: ModelConfig,
        parameters: Parameters,
        ops: Ops,
        positions: int,
        width: int = 1,
        make: LayerFactory | None = None,
    ) -> None:
        """`width` is the most tokens that a round gives one sequence."""
        make = make or LayerFactory(config, parameters, ops, positions, width)
        self.embedding = parameters.stacked({EMBEDDING: config.vocab_size}, config.hidden_size)
        # Rounded to the model's type, as it was in training.
        self.embedding_scale = torch.tensor(config.embedding_scale, dtype=parameters.dtype, device="cpu").item()
        self.blocks = [make.block(BLOCKS, layer) for layer in range(config.num_layers)]
        self.norm = make.after_block(BLOCKS, config.num_layers - 1, make.norm("model.norm"))
        parameters.prefixes |= config.prefixes
        parameters.skipped |= config.skipped
        if config.tied:
            parameters.aliases[f"{HEAD}.weight"] = EMBEDDING
        self.head = make.head(HEAD, self.embedding if config.tied else None)
        self.adapters = make.adapters
        self._row_adapters: Tensor | None = None

    def adapted(self, row_adapters: Tensor) -> Self:
        """The same weights, with each row's tokens also going through the adapter in that row's slot.

        Only whole passes apply them, and `at` does not.
        """
        other = copy(self)
        other._row_adapters = row_adapters
        return other

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [block.mixer.cache_spec for block in self.blocks]

    @property
    def narrows(self) -> bool:
        """Whether the last block can be run for some tokens alone, with `at`."""
        return isinstance(self.blocks[-1].mixer, Attention)

    def __call__(self, batch: Batch, caches: Sequence[LayerCache], aux_layers: Sequence[int] = ()) -> Hidden:
        with self._adapting(batch):
            update, residual, features = self._below(len(self.blocks), batch, caches, aux_layers)
        assert update is not None
        hidden = self.norm.after_adding(update, residual)
        return Hidden(hidden, features if aux_layers else hidden)

    def at(self, ends: Ends, batch: Batch, caches: Sequence[LayerCache], aux_layers: Sequence[int]) -> Hidden:
        """A forward pass whose `hidden` is of `ends` alone. No aux layer may lie after the last block."""
        update, residual, features = self._below(len(self.blocks) - 1, batch, caches, aux_layers)
        update, residual = self.blocks[-1].at(ends, update, residual, batch, caches[-1])
        return Hidden(self.norm.after_adding(update, residual), features)

    def _adapting(self, batch: Batch) -> AbstractContextManager[None]:
        """The context in which blocks must run on that batch."""
        return nullcontext() if self._row_adapters is None else self.adapters.tokens.of(batch, self._row_adapters)

    def _below(
        self, end: int, batch: Batch, caches: Sequence[LayerCache], aux_layers: Sequence[int]
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """The update and the residual that enter the layer `end`, and the features up to there."""
        residual = self._embed(batch)
        features = residual.new_empty(len(residual), len(aux_layers), residual.shape[1])
        update = None
        for layer, block in enumerate(self.blocks[:end]):
            self._record_aux(features, aux_layers, layer, residual, update)
            update = block(update, residual, batch, caches[layer])
        self._record_aux(features, aux_layers, end, residual, update)
        return update, residual, features.flatten(1)

    def _embed(self, batch: Batch) -> Tensor:
        embedded = self.embedding.index_select(0, batch.token_ids)
        return embedded if self.embedding_scale == 1 else embedded.mul_(self.embedding_scale)

    def _record_aux(
        self, features: Tensor, aux_layers: Sequence[int], layer: int, residual: Tensor, update: Tensor | None
    ) -> None:
        """If `layer` is an aux layer, write its input to its place in `features`."""
        for index, aux_layer in enumerate(aux_layers):
            if aux_layer != layer:
                continue
            if update is None:
                features[:, index].copy_(residual)
            else:
                norm = self.blocks[layer].mixer_norm if layer < len(self.blocks) else self.norm
                norm.write_sum(update, residual, features[:, index])
