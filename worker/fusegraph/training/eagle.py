"""The EAGLE-3 head in the form that trains: every position drafts a whole chain at once.

Row i starts from the target's features at position i. At step s it is given the true token i + s + 1 and its own
output of the step before, and it attends to what it would find when serving: the first step's keys of rows 0 to i,
and its own keys of the later steps.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusegraph.training.batches import TrainingBatch
from fusegraph.training.head import HeadInputs, TrainableHead, channel_rms, rotate


class TrainableEagle(TrainableHead):
    """An EAGLE-3 head of one Llama layer."""

    kind, architecture, layer_type = "eagle3", "Eagle3Speculator", "llama"
    normed_features = True

    def __init__(self, inputs: HeadInputs) -> None:
        super().__init__(inputs)
        config, matrix = self.config, self._weights.matrix
        hidden, inner = config.hidden_size, config.intermediate_size
        self.fc = matrix(hidden, inputs.sample.aux.shape[-1], 1.0)
        self.qkv = matrix((config.num_heads + 2 * config.num_kv_heads) * config.head_dim, 2 * hidden, 0.7)
        self.out = matrix(hidden, config.num_heads * config.head_dim, 0.3)
        self.gate_up = matrix(2 * inner, hidden, 0.7)
        self.down = matrix(hidden, inner, 0.3)
        self.embedding_norm, self.hidden_norm, self.mlp_norm = (self._weights.scale(hidden) for _ in range(3))
        # A few channels of a residual stream are far larger than the rest, and would drown them.
        spread = channel_rms(inputs.sample.aux)
        self.aux_scale = 1 / spread.clamp(min=0.1 * spread.median())

    def forward(self, batch: TrainingBatch, aux: Tensor, cuts: range) -> tuple[Tensor, Tensor]:
        config = self.config
        heads, kv_heads, group = config.num_heads, config.num_kv_heads, config.num_heads // config.num_kv_heads
        next_tokens = batch.tokens[:, 1:].unfold(1, batch.width, 1).transpose(0, 1)  # [steps, sequences, width]
        embedded = config.normed(functional.embedding(next_tokens, self._embedding), self.embedding_norm).unbind()
        hidden = functional.linear(aux, self.fc * self.aux_scale)
        keys, values, outputs = [], [], []
        angles = self._rotations[: batch.width + self.steps].to(aux.dtype)
        for step, mask in enumerate(self._masks(batch.width, aux)):
            hidden = config.normed(hidden, self.hidden_norm)
            qkv = functional.linear(torch.cat([embedded[step], hidden], -1), self.qkv)
            qk, value = qkv.unflatten(-1, (-1, config.head_dim)).split([heads + kv_heads, kv_heads], 2)
            query, key = rotate(qk, angles[step : step + batch.width]).split([heads, kv_heads], 2)
            keys.append(key)
            values.append(value)
            attended = functional.scaled_dot_product_attention(
                query.transpose(1, 2), _joined(keys, group), _joined(values, group), mask, is_causal=mask is None
            )
            hidden = hidden + functional.linear(attended.transpose(1, 2).flatten(2), self.out)
            gate, up = functional.linear(config.normed(hidden, self.mlp_norm), self.gate_up).chunk(2, -1)
            hidden = hidden + functional.linear(functional.silu(gate) * up, self.down)
            outputs.append(hidden.flatten(0, 1).index_select(0, batch.scored - (step + 1)))
        steps = torch.arange(self.steps, device=aux.device).expand(len(batch.scored), -1)
        return config.normed(torch.stack(outputs, 1), self.norm), steps

    def tensors(self) -> dict[str, Tensor]:
        config = self.config
        kv = config.num_kv_heads * config.head_dim
        query, key, value = self.qkv.split([config.num_heads * config.head_dim, kv, kv])
        gate, up = self.gate_up.chunk(2)
        layer = {
            "input_layernorm": self.embedding_norm,
            "hidden_norm": self.hidden_norm,
            "self_attn.q_proj": query,
            "self_attn.k_proj": key,
            "self_attn.v_proj": value,
            "self_attn.o_proj": self.out,
            "post_attention_layernorm": self.mlp_norm,
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": self.down,
        }
        named = {"fc": self.fc, "norm": self.norm} | {f"layers.0.{name}": each for name, each in layer.items()}
        named |= {f"fc_norm.{index}": each for index, each in enumerate(self.aux_scale.split(config.hidden_size))}
        # Without an embedding of its own, speculators can mistake uninitialized memory for one.
        return named | {"embed_tokens": self._embedding}

    def options(self, aux_layers: list[int]) -> dict[str, Any]:
        return {
            "eagle_aux_hidden_state_layer_ids": aux_layers,
            "fc_norm": True,
            "norm_before_fc": False,
            "norm_before_residual": True,
            "norm_output": False,
        }

    def _masks(self, width: int, like: Tensor) -> list[Tensor | None]:
        """Each step's attention mask."""
        unseen = like.new_full((width, width), -math.inf)
        causal = unseen.triu(1)
        diagonal = causal + unseen.tril(-1)
        return [None, *(torch.cat([causal, *[diagonal] * step], 1) for step in range(1, self.steps))]


def _joined(parts: list[Tensor], group: int) -> Tensor:
    """`[sequences, heads, steps * width, head_dim]`. The kernel that takes a mask wants a key for each query head."""
    return torch.cat(parts, 1)[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3).transpose(1, 2)
