"""The DFlash head: a few decoder layers that fill in a block of mask tokens.

Its layers never run on the context. They take its keys and values straight from the target's hidden states.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from fusegraph.layers.attention import Attention, GeneralAttention, PlainAttention
from fusegraph.layers.batch import Batch, Ends
from fusegraph.layers.block import Mixer
from fusegraph.layers.cache import CacheSpec, LayerCache
from fusegraph.models.causal_lm import CausalLM
from fusegraph.models.dflash.config import BlockMask, DFlashConfig
from fusegraph.models.dflash.markov import MARKOV_HEADS
from fusegraph.models.draft_vocabulary import DraftVocabulary
from fusegraph.models.formats.unquantized import UnquantizedLinear
from fusegraph.models.layer_factory import LayerFactory

EMBEDDING, MASK, HEAD, CONFIDENCE = "embed_tokens.weight", "mask_embedding", "lm_head", "confidence_head.proj"


class DFlashHead:
    """A DFlash or DSpark head. It borrows the target's embedding and LM head, unless its checkpoint has its own."""

    def __init__(self, config: DFlashConfig, make: LayerFactory, target: CausalLM) -> None:
        self.config = config
        parameters, size, vocab = make.parameters, config.layers.hidden_size, config.layers.vocab_size
        self._embedding = (
            parameters.stacked({EMBEDDING: vocab}, size) if EMBEDDING in config.stored else target.embedding
        )
        self._mask = parameters.stacked({MASK: size}) if MASK in config.stored else None  # replaces that token's row
        self._embedding_scale = config.embedding_scale * (target.embedding_scale if config.embeds_as_target else 1)
        self._fc = make.linear({"fc": size}, len(config.aux_layers) * size)
        self._hidden_norm = make.norm("hidden_norm")
        self._blocks = [make.block("layers", layer) for layer in range(config.layers.num_layers)]
        self._without_queries = [_without_queries(block.mixer) for block in self._blocks]
        self._norm = make.norm("norm")
        self.vocabulary = DraftVocabulary(parameters, config.draft_vocab_size, vocab, "d2t" in config.stored)
        own_head = config.draft_vocab_size < vocab or f"{HEAD}.weight" in config.stored
        self.head = make.linear({HEAD: config.draft_vocab_size}, size) if own_head else target.head
        self.markov = MARKOV_HEADS[config.markov_head_type](config, make) if config.markov_rank else None
        inputs = config.confidence_inputs
        self.confidence = make.linear({CONFIDENCE: 1}, inputs, bias=True) if inputs else None

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [block.mixer.cache_spec for block in self._blocks]

    def store(self, batch: Batch, features: Tensor, caches: Sequence[LayerCache]) -> None:
        """Write every layer's keys and values for tokens that the target has run on."""
        context = self._hidden_norm(self._fc(features))
        for attention, cache in zip(self._without_queries, caches, strict=True):
            attention.store(context, batch, cache)

    def __call__(
        self, token_ids: Tensor, seen: Callable[[BlockMask], tuple[Batch, Ends | None]], caches: Sequence[LayerCache]
    ) -> Tensor:
        """The input of `head` for blocks of tokens.

        `seen` says where a layer stores them and what they attend to, and whether they ask from another place.
        """
        residual, update = self._embedding.index_select(0, token_ids), None
        if self._mask is not None:
            residual = self._mask.where(token_ids[:, None] == self.config.mask_token_id, residual)
        if self._embedding_scale != 1:
            residual *= self._embedding_scale
        for block, mask, cache in zip(self._blocks, self.config.masks, caches, strict=True):
            batch, asking = seen(mask)
            if asking is None:
                update = block(update, residual, batch, cache)
            else:
                update, residual = block.at(asking, update, residual, batch, cache)
        assert update is not None
        return self._norm.after_adding(update, residual)


def _without_queries(layer: Mixer) -> Attention:
    """The same layer for tokens that only store. Most rows of a plain projection are then not read."""
    assert isinstance(layer, PlainAttention | GeneralAttention)
    if not isinstance(layer.qkv, UnquantizedLinear):
        return layer
    qkv, kept = layer.qkv, slice(layer.heads * layer.kv.shape[-1], None)
    projection = replace(qkv, weight=qkv.weight[kept], bias=None if qkv.bias is None else qkv.bias[kept])
    return replace(layer, heads=0, qkv=projection)
