"""A model's shape as plain data: its sizes, and the parts of each block. It names no family."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from fusegraph.kernels.tuning import UNTUNED
from fusegraph.models.formats.quantization import Quantization
from fusegraph.models.parts.base import FfnSpec, MixerSpec, Workload
from fusegraph.models.parts.norms import PreNorms

if TYPE_CHECKING:
    from fusegraph.models.eagle import EagleHead
    from fusegraph.models.parts.moe import MoeSpec

STREAM_COPIES = 5  # tensors of the hidden size that live through a block: the residual, updates and normed inputs


@dataclass(frozen=True, slots=True)
class NormSpec:
    """The RMS norms of a model."""

    eps: float
    less_one: bool = False  # the checkpoint stores each scale as its difference from 1


@dataclass(frozen=True, slots=True)
class BlockSpec:
    """The two parts of one residual block, and the norms around them."""

    mixer: MixerSpec
    ffn: FfnSpec
    norms: PreNorms = field(default_factory=PreNorms)


@dataclass(frozen=True, slots=True)
class MtpHeadSpec:
    """The multi-token prediction head that a family's checkpoints may carry."""

    prefix: str  # of its tensors' names
    first_block: str  # its name in the checkpoint
    layers: int  # as config.json has it; an export may have dropped their tensors
    block: BlockSpec
    head_type: type["EagleHead"]


@dataclass(frozen=True, slots=True)
class AdapterShape:
    """The room that a model keeps for LoRA adapters."""

    slots: int
    rank: int


@dataclass(frozen=True)
class ModelConfig:
    """All that the engine knows of a model before it reads a weight."""

    hidden_size: int
    vocab_size: int
    tied: bool  # the LM head shares the embedding's matrix
    max_positions: int
    eos_token_ids: tuple[int, ...]
    norm: NormSpec
    blocks: tuple[BlockSpec, ...]
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # logits become `cap * tanh(logits / cap)`
    mtp_head: MtpHeadSpec | None = None
    adapters: AdapterShape | None = None
    quantization: Quantization | None = None
    prefixes: Mapping[str, str] = field(default_factory=dict)  # how a tensor's name may start -> how it starts here
    skipped: Mapping[str, str] = field(default_factory=dict)  # glob pattern -> why such tensors are left out

    @property
    def num_layers(self) -> int:
        return len(self.blocks)

    @cached_property
    def mixers(self) -> tuple[MixerSpec, ...]:
        """The distinct ones, in the order of their first layers."""
        return tuple(dict.fromkeys(block.mixer for block in self.blocks))

    @cached_property
    def ffns(self) -> tuple[FfnSpec, ...]:
        """The distinct ones, in the order of their first layers."""
        return tuple(dict.fromkeys(block.ffn for block in self.blocks))

    @property
    def experts(self) -> tuple["MoeSpec", ...]:
        """The routed experts of those that have some."""
        return tuple(ffn.experts for ffn in self.ffns if ffn.experts is not None)

    @property
    def recurrent(self) -> bool:
        return any(mixer.recurrent for mixer in self.mixers)

    @property
    def weight_format(self) -> str | None:
        """As users see it, such as `FP8` or `FP8+NVFP4`. None if no weight is quantized."""
        return self.quantization.name if self.quantization and self.quantization.schemes else None

    def temporaries(self, work: Workload) -> int:
        """The most elements of the model's type that a forward pass holds at once for each token."""
        return max(mixer.temporaries(work) for mixer in self.mixers) + self.ffn_temporaries(work)

    def ffn_temporaries(self, work: Workload) -> int:
        """The same for a worker that runs no mixer."""
        if self.quantization is not None:  # what is fused for 16-bit weights need not be for these
            work = replace(work, tuning=UNTUNED)
        return STREAM_COPIES * self.hidden_size + max(ffn.temporaries(work) for ffn in self.ffns)
