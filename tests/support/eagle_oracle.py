"""EAGLE's forward pass in plain float32, with no cache and nothing of the engine: each step reruns the sequence."""

from dataclasses import dataclass
from pathlib import Path

import torch

from tests.support.oracle import oracle


@torch.no_grad()
def target_features(target, tokens, taps):
    """The inputs of the layers `taps` side by side or, without taps, the output of the final norm."""
    trunk, last = oracle(target).model, []
    with trunk.norm.register_forward_pre_hook(lambda _, inputs: last.extend(inputs)):
        output = trunk(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    if taps is None:
        return output.last_hidden_state[0]
    streams = [*output.hidden_states[:-1], *last]  # transformers' last one is normalized
    return torch.cat([streams[layer][0] for layer in taps], -1)


@dataclass
class PlainHead:
    target: Path
    tensors: dict  # under the names of the speculators layout
    layer: dict  # a Llama configuration
    taps: list | None  # None: EAGLE-1/2
    norm_before_residual: bool = False
    norm_output: bool = False

    @torch.no_grad()
    def chain(self, tokens, features, steps):
        """The greedy drafts that follow `tokens`, and their logits. `features` are of all tokens but the last."""
        model = oracle(self.target)
        if "fc_norm.0.weight" in self.tensors:
            parts = features.chunk(len(self.taps), -1)
            features = torch.cat([self._norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)], -1)
        hidden = features if self.taps is None else self._linear("fc", features)
        embedding = self.tensors.get("embed_tokens.weight", model.model.embed_tokens.weight).float()
        drafts, logits = [], []
        for _ in range(steps):
            embedded = embedding[tokens[1:] + drafts]
            if self.taps is None:
                fed_back = self._eagle1(embedded, hidden)[-1]
                logits.append(model.lm_head(fed_back))
            else:
                output = self._eagle3(embedded, hidden)[-1]
                fed_back = self._norm("norm", output) if self.norm_output else output
                logits.append(self._linear("lm_head", self._norm("norm", output)))
            best = int(logits[-1].argmax())
            drafts.append(best + int(self.tensors["d2t"][best]) if "d2t" in self.tensors else best)
            hidden = torch.cat([hidden, fed_back[None]])
        return drafts, torch.stack(logits)

    def _eagle1(self, embedded, hidden):
        hidden = self._linear("fc", torch.cat([embedded, hidden], -1))
        for index in range(self.layer["num_hidden_layers"]):
            normed = self._norm(f"layers.{index}.input_layernorm", hidden) if index else hidden
            hidden = self._block(f"layers.{index}", normed, hidden)
        return hidden

    def _eagle3(self, embedded, hidden):
        normed = self._norm("layers.0.hidden_norm", hidden)
        both = torch.cat([self._norm("layers.0.input_layernorm", embedded), normed], -1)
        return self._block("layers.0", both, normed if self.norm_before_residual else hidden)

    def _block(self, name, inputs, residual):
        size, heads = self.layer["head_dim"], self.layer["num_attention_heads"]
        query, key, value = (
            self._linear(f"{name}.self_attn.{part}_proj", inputs).view(len(inputs), -1, size) for part in "qkv"
        )
        key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
        scores = torch.einsum("qhd,khd->hqk", self._rotated(query), self._rotated(key)) / size**0.5
        scores += torch.full(scores.shape[1:], -torch.inf).triu(1)
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).flatten(1)
        residual = residual + self._linear(f"{name}.self_attn.o_proj", attended)
        normed = self._norm(f"{name}.post_attention_layernorm", residual)
        gate, up = (self._linear(f"{name}.mlp.{part}_proj", normed) for part in ("gate", "up"))
        return residual + self._linear(f"{name}.mlp.down_proj", gate * gate.sigmoid() * up)

    def _rotated(self, heads):
        half = heads.shape[-1] // 2
        angles = torch.arange(len(heads))[:, None, None] * self.layer["rope_theta"] ** (-torch.arange(half) / half)
        turned = torch.complex(heads[..., :half], heads[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def _linear(self, name, inputs):
        return inputs @ self.tensors[f"{name}.weight"].float().T + self.tensors.get(f"{name}.bias", 0)

    def _norm(self, name, inputs):
        mean_square = inputs.square().mean(-1, keepdim=True)
        return inputs / (mean_square + self.layer["rms_norm_eps"]).sqrt() * self.tensors[f"{name}.weight"].float()
