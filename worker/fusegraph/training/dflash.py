"""DFlash and DSpark heads in the form that trains: an answer is cut into blocks, which are all filled in at once.

A block sees the keys that the target's features give before its anchor, and the whole of itself. Cut c has its anchors
at the positions that leave c when divided by the block's size, so the cuts together have every anchor.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusegraph.training.batches import TrainingBatch
from fusegraph.training.fusion import fused
from fusegraph.training.head import HeadConfig, HeadInputs, TrainableHead, TrainingDrafts, Weights, rotate

# A draft is only worth something if those before it stand. So it counts less the later it is, and after each miss.
_LAST_WEIGHT, _MISS_WEIGHT = 0.37, 0.5
_MARKOV_RANK = 256


class _Blocks(NamedTuple):
    """What the layers need to know of a batch's blocks."""

    shape: tuple[int, int, int]  # cuts, sequences, and the length of the stretch that is cut
    angles: Tensor  # of each of those tokens
    context_angles: Tensor
    mask: Tensor  # [cuts * sequences, 1, length, width + length]: over the context and then the stretch itself


class _Layer(nn.Module):
    """A Qwen3 layer whose attention also has keys and values from the context."""

    def __init__(self, config: HeadConfig, weights: Weights) -> None:
        super().__init__()
        self._config = config
        hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        self.query = weights.matrix(config.num_heads * dim, hidden, 0.7)
        self.key_value = weights.matrix(2 * config.num_kv_heads * dim, hidden, 0.7)
        self.out = weights.matrix(hidden, config.num_heads * dim, 0.3)
        self.gate, self.up = weights.matrix(inner, hidden, 0.7), weights.matrix(inner, hidden, 0.7)
        self.down = weights.matrix(hidden, inner, 0.3)
        self.input_norm, self.mlp_norm = weights.scale(hidden), weights.scale(hidden)
        self.query_norm, self.key_norm = weights.scale(dim), weights.scale(dim)

    def forward(self, hidden: Tensor, context: Tensor, blocks: _Blocks) -> Tensor:
        """hidden: `[cuts * sequences * length, hidden]`; context: `[sequences * width, hidden]`."""
        cuts, sequences, length = blocks.shape
        query, own = self._project(hidden, blocks.angles)
        earlier = self._project_context(context, blocks.context_angles).unflatten(0, (1, sequences, -1))
        joined = torch.cat([earlier.expand(cuts, -1, -1, -1, -1, -1), own.unflatten(0, blocks.shape)], 2)
        key, value = joined.flatten(0, 1).transpose(1, 3).unbind(2)
        query = query.unflatten(0, (-1, length)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(query, key, value, blocks.mask)
        return self._finish(hidden, attended.transpose(1, 2).flatten(2).flatten(0, 1))

    def tensors(self) -> dict[str, Tensor]:
        key, value = self.key_value.chunk(2)
        return {
            "input_layernorm": self.input_norm,
            "self_attn.q_proj": self.query,
            "self_attn.k_proj": key,
            "self_attn.v_proj": value,
            "self_attn.o_proj": self.out,
            "self_attn.q_norm": self.query_norm,
            "self_attn.k_norm": self.key_norm,
            "post_attention_layernorm": self.mlp_norm,
            "mlp.gate_proj": self.gate,
            "mlp.up_proj": self.up,
            "mlp.down_proj": self.down,
        }

    @fused
    def _project(self, hidden: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        x = self._config.normed(hidden, self.input_norm).to(angles.dtype)
        query = functional.linear(x, self.query).unflatten(-1, (-1, self._config.head_dim))
        return rotate(self._config.normed(query, self.query_norm).to(x.dtype), angles), self._keys_and_values(x, angles)

    @fused
    def _project_context(self, context: Tensor, angles: Tensor) -> Tensor:
        return self._keys_and_values(context, angles)

    @fused
    def _finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + functional.linear(attended, self.out)
        x = self._config.normed(hidden, self.mlp_norm).to(attended.dtype)
        gated = functional.silu(functional.linear(x, self.gate)) * functional.linear(x, self.up)
        return hidden + functional.linear(gated, self.down)

    def _keys_and_values(self, x: Tensor, angles: Tensor) -> Tensor:
        """`[tokens, 2, heads, head_dim]`. The kernel that takes a mask wants a key for each query head."""
        config = self._config
        key, value = functional.linear(x, self.key_value).unflatten(-1, (2, -1, 1, config.head_dim)).unbind(1)
        key = rotate(config.normed(key, self.key_norm).to(x.dtype), angles[:, None])
        group = config.num_heads // config.num_kv_heads
        return torch.stack([key, value], 1).expand(-1, -1, -1, group, -1).flatten(2, 3)


class TrainableDFlash(TrainableHead):
    """A DFlash head. A block is its anchor and one mask token for each draft."""

    kind, architecture, layer_type = "dflash", "DFlashSpeculator", "qwen3"
    normed_features = False
    rate_scale = 0.02
    first_draft = 1  # the token of a block that gives it

    def __init__(self, inputs: HeadInputs) -> None:
        super().__init__(inputs)
        config, weights, aux = self.config, self._weights, inputs.sample.aux
        self._mask_token, self.cuts = inputs.unused_token, self.steps + self.first_draft
        self.fc = weights.matrix(config.hidden_size, aux.shape[-1], 1.0)
        self.hidden_norm = weights.scale(config.hidden_size)
        self.layers = nn.ModuleList(_Layer(config, weights) for _ in range(config.num_layers))
        # Layers and channels differ in size by orders. A median, since a sequence's first token is larger still.
        spread = aux.flatten(0, 1).float().abs().median(0).values
        self.aux_scale = 1 / spread.clamp(min=0.01 * spread.median())
        falling = _LAST_WEIGHT ** torch.linspace(0, 1, self.steps, device=aux.device)
        self._step_weights = functional.pad(falling, (0, 1))  # an anchor that gives no draft counts nothing

    def forward(self, batch: TrainingBatch, aux: Tensor, cuts: range) -> tuple[Tensor, Tensor]:
        first = max(batch.first_scored - self.steps, 0)  # no block that begins earlier drafts a scored token
        positions = torch.arange(first, batch.width + self.steps, device=aux.device)
        offsets = (positions - torch.arange(cuts.start, cuts.stop, cuts.step, device=aux.device)[:, None]) % self.cuts
        blocks = self._lay_out(positions, positions - offsets, aux)
        tokens = batch.tokens[:, first:].masked_fill(offsets[:, None] > 0, self._mask_token)
        # With a gradient, the first layer shares the others' compiled code.
        hidden = functional.embedding(tokens.flatten(), self._embedding).float().requires_grad_()
        context = functional.linear(aux.flatten(0, 1), self.fc * self.aux_scale)
        context = self.config.normed(context, self.hidden_norm).to(aux.dtype)
        for layer in self.layers:
            hidden = layer(hidden, context, blocks)
        sequences, places = batch.scored // batch.width, batch.scored % batch.width + (self.first_draft - first)
        drafting = hidden.unflatten(0, (len(cuts), -1)).index_select(1, sequences * len(positions) + places)
        steps = (offsets[:, places] - self.first_draft) % self.cuts
        return self.config.normed(drafting.transpose(0, 1), self.norm), steps.T.contiguous()

    def loss_weights(self, steps: Tensor, right: Tensor) -> Tensor:
        """A block's drafts are neighbours among the scored tokens, so a running count gives the misses before each."""
        missed = (~right).T.contiguous().float()
        earlier = missed.cumsum(1) - missed
        block_starts = (torch.arange(len(steps), device=steps.device) - steps.T).clamp(min=0)
        in_block = earlier - earlier.gather(1, block_starts)
        return self._step_weights[steps] * (in_block.T.contiguous() * math.log(_MISS_WEIGHT)).exp()

    def muon_matrices(self) -> list[Tensor]:
        return [self.fc, *(each for each in self.layers.parameters() if each.dim() == 2)]

    def _lay_out(self, positions: Tensor, anchors: Tensor, aux: Tensor) -> _Blocks:
        """anchors: `[cuts, length]`, the position at which each token's block begins."""
        sequences, width, _ = aux.shape
        before = torch.arange(width, device=aux.device) < anchors[..., None]
        seen = torch.cat([before, anchors[:, None] == anchors[..., None]], -1)
        return _Blocks(
            shape=(len(anchors), sequences, len(positions)),
            angles=self._rotations[positions].to(aux.dtype).repeat(len(anchors) * sequences, 1),
            context_angles=self._rotations[:width].to(aux.dtype).repeat(sequences, 1),
            mask=torch.where(seen, 0, -math.inf).to(aux.dtype).repeat_interleave(sequences, 0)[:, None],
        )

    def tensors(self) -> dict[str, Tensor]:
        named = {"fc": self.fc * self.aux_scale, "hidden_norm": self.hidden_norm, "norm": self.norm}
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, _Layer)
            named |= {f"layers.{index}.{name}": each for name, each in layer.tensors().items()}
        return named

    def options(self, aux_layers: list[int]) -> dict[str, Any]:
        return {
            "aux_hidden_state_layer_ids": aux_layers,
            "block_size": self.cuts,
            "mask_token_id": self._mask_token,
            "sample_from_anchor": self.first_draft == 0,
        }


class TrainableDSpark(TrainableDFlash):
    """A DSpark head, with a plain Markov head and no confidence head. Each token of a block drafts the next."""

    kind, architecture = "dspark", "DSparkSpeculator"
    first_draft = 0

    def __init__(self, inputs: HeadInputs) -> None:
        super().__init__(inputs)
        self._rank = min(_MARKOV_RANK, self.config.hidden_size)
        self.markov_in = self._weights.matrix(self.config.vocab_size, self._rank, 1.0)
        self.markov_out = self._weights.matrix(len(self.output_head), self._rank, 0.0)

    def drafts(self, batch: TrainingBatch, aux: Tensor, cuts: range) -> TrainingDrafts:
        logits, steps = super().drafts(batch, aux, cuts)
        before = functional.embedding(batch.tokens[:, : batch.width].flatten()[batch.scored], self.markov_in)
        return TrainingDrafts(logits + functional.linear(before, self.markov_out)[:, None], steps)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"markov_head.markov_w1": self.markov_in, "markov_head.markov_w2": self.markov_out}

    def options(self, aux_layers: list[int]) -> dict[str, Any]:
        return super().options(aux_layers) | {"markov_rank": self._rank, "enable_confidence_head": False}
