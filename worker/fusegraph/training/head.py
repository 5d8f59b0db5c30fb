"""What all draft heads share in training: their shape, their first weights, and what the trainer asks of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusegraph.models.config import ModelConfig
from fusegraph.models.parts.attention import first_attention
from fusegraph.models.parts.mlp import MlpSpec
from fusegraph.models.rotary import Rotary, rotations
from fusegraph.training.batches import ALIGNMENT, TrainingBatch
from fusegraph.training.teacher import Features


@dataclass(frozen=True, slots=True)
class HeadConfig:
    """The shape of a head in training."""

    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    rotary: Rotary

    def normed(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(hidden.float(), weight.shape, weight, self.norm_eps)


def head_config(target: ModelConfig, layers: int = 1) -> HeadConfig:
    """Layers of the target's shape. A single small one gets a wider MLP, whose cost is lost in the launches."""
    attention = first_attention(target)
    mlp_sizes = [ffn.size for ffn in target.ffns if isinstance(ffn, MlpSpec)]
    return HeadConfig(
        num_layers=layers,
        hidden_size=target.hidden_size,
        intermediate_size=max([*mlp_sizes, min((8 if layers == 1 else 2) * target.hidden_size, 4096)]),
        num_heads=attention.heads,
        num_kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        vocab_size=target.vocab_size,
        max_positions=target.max_positions,
        norm_eps=target.norm.eps,
        rotary=attention.rotary.model_copy(update={"kind": "default", "partial_rotary_factor": 1.0}),
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class HeadInputs:
    """What a new head is made from."""

    config: HeadConfig
    embedding: Tensor  # the target's, frozen
    output_head: Tensor  # the target's rows for the draft vocabulary. Frozen: the data says too little of rare tokens
    sample: Features  # of one batch, to scale the first weights by
    steps: int
    seed: int = 0
    unused_token: int = 0  # one that the text does not have


class Weights:
    """The maker of a head's first weights. They are drawn on the CPU, so that a seed gives the same on any device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generator, self._device = torch.Generator().manual_seed(seed), device

    def matrix(self, rows: int, columns: int, gain: float) -> nn.Parameter:
        drawn = torch.randn(rows, columns, generator=self._generator)
        return nn.Parameter((drawn * gain / columns**0.5).to(self._device))

    def scale(self, size: int) -> nn.Parameter:
        return nn.Parameter(torch.ones(size, device=self._device))


class TrainingDrafts(NamedTuple):
    """Some drafts for each scored token of a batch."""

    logits: Tensor  # [scored, drafts, draft vocabulary]
    steps: Tensor  # [scored, drafts]: each one's step in its round, or the number of steps if no round has it


class TrainableHead(nn.Module, ABC):
    """A draft head that drafts all tokens of a batch at once.

    There may be several ways to cut an answer into rounds. All its `cuts` together draft each token at each step.
    """

    cuts = 1
    rate_scale = 0.01  # of the default learning rate

    # Its names in the layout of the speculators package.
    kind: ClassVar[str]
    architecture: ClassVar[str]
    layer_type: ClassVar[str]
    normed_features: ClassVar[bool]  # whether it reads each aux layer's input scaled to a root mean square of 1

    def __init__(self, inputs: HeadInputs) -> None:
        super().__init__()
        config, device = inputs.config, inputs.embedding.device
        self.config, self.steps, self.output_head = config, inputs.steps, inputs.output_head
        self._embedding, self._weights = inputs.embedding, Weights(inputs.seed, device)
        self.norm = nn.Parameter(0.3 * channel_rms(inputs.sample.final))  # unsure at first, not confidently wrong
        self._rotations = rotations(
            config.rotary, config.head_dim, config.max_positions + ALIGNMENT + self.steps, device
        )

    @abstractmethod
    def forward(self, batch: TrainingBatch, aux: Tensor, cuts: range) -> tuple[Tensor, Tensor]:
        """The `TrainingDrafts` of these cuts, with the inputs of the output head in place of the logits."""

    def drafts(self, batch: TrainingBatch, aux: Tensor, cuts: range) -> TrainingDrafts:
        hidden, steps = self(batch, aux, cuts)
        return TrainingDrafts(functional.linear(hidden.contiguous(), self.output_head), steps)

    def loss_weights(self, steps: Tensor, right: Tensor) -> Tensor:
        """How much each of some `TrainingDrafts` counts, given which of them are right."""
        return torch.ones_like(steps, dtype=torch.float32)

    def muon_matrices(self) -> list[Tensor]:
        """The weights that Muon trains. AdamW trains the others."""
        return []

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """The weights, under their modules' names in a checkpoint."""

    @abstractmethod
    def options(self, aux_layers: list[int]) -> dict[str, Any]:
        """The keys of config.json that its kind has."""


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """RoPE on `[..., heads, head_dim]`. `angles` has each token's row of the table: its cosines, then its sines."""
    cos, sin = angles.unsqueeze(-2).chunk(2, -1)
    turned = heads.roll(heads.shape[-1] // 2, -1)
    return torch.addcmul(heads * torch.cat([cos, cos], -1), turned, torch.cat([-sin, sin], -1))


def channel_rms(features: Tensor) -> Tensor:
    return features.flatten(0, -2).float().square().mean(0).sqrt()
