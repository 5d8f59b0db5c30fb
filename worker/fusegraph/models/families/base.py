"""The contract of a model family, and the keys of config.json that all families share."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from fusegraph.errors import UnsupportedModel
from fusegraph.models.config import BlockSpec, ModelConfig, NormSpec
from fusegraph.models.formats.declared import read_quantization
from fusegraph.models.loader.end_tokens import EndTokens
from fusegraph.models.loader.json_files import parse
from fusegraph.models.parts.attention import AttentionSpec
from fusegraph.models.parts.mlp import MlpSpec
from fusegraph.models.rotary import SCALINGS, Rotary

FULL_ATTENTION, SLIDING_ATTENTION = "full_attention", "sliding_attention"
SILU = ("silu", "swish")
MAX_HEAD_DIM = 512
# How the names of a text model's tensors start in a checkpoint that holds other models too, and how they start alone.
TEXT_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}


class ModelFamily(BaseModel):
    """A config.json as one family reads it.

    A subclass names its `architectures`, adds the keys that it reads as fields, and implements `block`. A field's
    default is transformers' for that family; importing its config classes instead would slow the start of each process.
    It must `refuse` whatever its blocks would compute wrongly.
    """

    architectures: ClassVar[Mapping[str, str]]  # `model_type` -> the entry of `architectures`
    layer_kinds: ClassVar[tuple[str, ...]] = (FULL_ATTENTION,)  # what `layer_types` may hold
    activations: ClassVar[tuple[str, ...]] = SILU  # what `hidden_act` may be
    rotates_part: ClassVar[bool] = False  # whether it heeds `partial_rotary_factor`
    towers: ClassVar[Mapping[str, str]] = {}  # glob pattern -> what such tensors are, which lie beside the text model
    # A null gets the field's default, but for these keys null and leaving them out mean different things.
    nulls: ClassVar[Mapping[str, float]] = {"sliding_window": 0, "partial_rotary_factor": 1.0}

    path: Path  # of the file, for messages
    hidden_size: PositiveInt
    intermediate_size: NonNegativeInt = 0  # a model with experts in every layer needs none
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    tie_word_embeddings: bool = False
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "silu"
    layer_types: list[str] | None = None
    sliding_window: NonNegativeInt = 0  # 0: none
    quantization_config: dict[str, Any] | None = None
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: float = 1.0
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}  # where transformers 5 keeps the three above

    @classmethod
    def read(cls, content: dict[str, Any], path: Path, more_ends: list[int]) -> ModelConfig:
        """The model that `content` describes. `more_ends` are the end tokens that other files name."""
        ends = more_ends + parse(EndTokens, content, path).ids
        return cls._parse(content, path).config(ends)

    @classmethod
    def _parse(cls, content: dict[str, Any], path: Path) -> Self:
        meanings = {**cls.nulls, "num_key_value_heads": content.get("num_attention_heads")}
        nulls = {key: meaning for key, meaning in meanings.items() if key in content and content[key] is None}
        return parse(cls, content | nulls | {"path": path}, path)

    @abstractmethod
    def block(self, layer: int) -> BlockSpec:
        """The parts of that layer."""

    def config(self, ends: list[int]) -> ModelConfig:
        """The whole model. Override it to change more than the blocks."""
        self.check()
        quantization = read_quantization(self.quantization_config, self.path)
        config = ModelConfig(
            hidden_size=self.hidden_size,
            vocab_size=self.vocab_size,
            tied=self.tie_word_embeddings and not (quantization and quantization.stores_head),
            max_positions=self.max_positions(),
            eos_token_ids=tuple(end for end in dict.fromkeys(ends) if 0 <= end < self.vocab_size),
            norm=NormSpec(self.rms_norm_eps),
            blocks=tuple(self.block(layer) for layer in range(self.num_hidden_layers)),
            quantization=quantization,
            prefixes=TEXT_PREFIXES if self.towers else {},
            skipped=self.towers,
        )
        for mixer in config.mixers:
            if isinstance(mixer, AttentionSpec):
                self._check_attention(mixer)
        return config

    def max_positions(self) -> int:
        """The longest context for which the engine's answers are right."""
        rotary = self.rotary
        if rotary.kind != "yarn":
            return self.max_position_embeddings
        # Qwen's instructions add the scaling to config.json and leave max_position_embeddings as it was.
        return max(self.max_position_embeddings, int(rotary.original_max_position_embeddings * rotary.factor))

    def check(self) -> None:
        """Refuse what no part supports. A family with keys of its own extends this."""
        types, layers, activation = self.layer_types, self.num_hidden_layers, self.hidden_act
        self.refuse(activation not in self.activations, f"the activation {activation!r}; only {self.activations[0]} is")
        if types is not None:
            unknown = sorted(set(types) - set(self.layer_kinds))
            self.refuse(bool(unknown), f"the layer_types {unknown}; this family has {', '.join(self.layer_kinds)}")
            all_full = {*types, *map(self.usual_layer_type, range(layers))} == {FULL_ATTENTION}
            self.refuse(len(types) < layers and not all_full, f"{len(types)} layer_types for {layers} layers")

    def _check_attention(self, attention: AttentionSpec) -> None:
        heads, kv_heads, head_dim = attention.heads, attention.kv_heads, attention.head_dim
        share, rotated = attention.rotary.partial_rotary_factor, attention.rotated_dim
        rotatable = (share == 1 or self.rotates_part) and rotated % 2 == 0 and 2 <= rotated <= head_dim
        self.refuse(head_dim % 2 != 0 or not 2 <= head_dim <= MAX_HEAD_DIM, f"a head_dim of {head_dim}")
        self.refuse(not rotatable, f"a partial_rotary_factor of {share}")
        self.refuse(heads % kv_heads != 0, f"{heads} heads over {kv_heads} KV heads")

    def refuse(self, found: bool, what: str) -> None:
        if found:
            raise UnsupportedModel(f"{self.path} asks for what is not supported: {what}.")

    def layer_type(self, layer: int) -> str:
        types = self.layer_types or []
        return types[layer] if layer < len(types) else self.usual_layer_type(layer)

    def usual_layer_type(self, layer: int) -> str:
        """The type of that layer where the file has no `layer_types`."""
        return FULL_ATTENTION

    def window(self, layer: int) -> int | None:
        """How many tokens a token of that layer sees, itself included. None: all before it."""
        if self.layer_type(layer) != SLIDING_ATTENTION:
            return None
        self.refuse(not self.sliding_window, f"{SLIDING_ATTENTION} layers with no sliding_window")
        return self.sliding_window

    @cached_property
    def rotary(self) -> Rotary:
        return self.read_rotary(self.rope_scaling or self.rope_parameters)

    def read_rotary(self, settings: Mapping[str, Any]) -> Rotary:
        """Those RoPE settings, completed by the file's own keys."""
        defaults = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        rotary = parse(Rotary, {**defaults, **settings}, self.path)
        self.refuse(rotary.kind not in SCALINGS, f"the RoPE scaling {rotary.kind!r}; {', '.join(SCALINGS)} are")
        return rotary

    def attention(
        self,
        kind: type[AttentionSpec] = AttentionSpec,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norms: bool = False,
        window: int | None = None,
    ) -> AttentionSpec:
        """Attention of the file's sizes."""
        return kind(
            heads=self.num_attention_heads,
            kv_heads=self._kv_heads,
            head_dim=self._head_dim,
            rotary=self.rotary,
            qkv_bias=qkv_bias,
            out_bias=out_bias,
            head_norms=head_norms,
            window=window,
        )

    def mlp(self, *, bias: bool = False) -> MlpSpec:
        """An MLP of the file's size."""
        if not self.intermediate_size:
            raise UnsupportedModel(f"{self.path} is not valid. intermediate_size: Field required.")
        return MlpSpec(self.intermediate_size, bias)

    def check_experts(self, count: int, chosen: int) -> None:
        self.refuse(chosen > count, f"{chosen} of {count} experts for each token")

    @property
    def _kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads
