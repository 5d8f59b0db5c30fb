"""gpt-oss."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fusegraph.kernels.activation.reference import clamped_silu
from fusegraph.layers.moe import Router
from fusegraph.models.config import BlockSpec, ModelConfig
from fusegraph.models.families.base import FULL_ATTENTION, SLIDING_ATTENTION, ModelFamily
from fusegraph.models.formats.experts import ExpertLayout
from fusegraph.models.layer_factory import LayerFactory
from fusegraph.models.parts.moe import MoeSpec

USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


@dataclass(frozen=True, slots=True)
class GptOssMoeSpec(MoeSpec):
    """Experts whose router has a bias."""

    def declare_router(self, make: LayerFactory, name: str) -> Router:
        logits = make.linear({f"{name}.router": self.count}, make.hidden_size, bias=True)
        return Router(make.ops, logits, self.chosen, self.renormalize)


class GptOss(ModelFamily):
    """Attention with sinks, over a window in every other layer, and experts with biases and a clamped activation."""

    architectures: ClassVar = {"gpt_oss": "GptOssForCausalLM"}
    layer_kinds: ClassVar = (FULL_ATTENTION, SLIDING_ATTENTION)

    max_position_embeddings: PositiveInt = 131072
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: NonNegativeInt = 128
    attention_bias: bool = True
    rope_theta: PositiveFloat = 150000.0
    rope_parameters: dict[str, Any] = USUAL_ROPE
    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    def block(self, layer: int) -> BlockSpec:
        bias, count, chosen = self.attention_bias, self.num_local_experts, self.num_experts_per_tok
        self.check_experts(count, chosen)
        attention = self.attention(qkv_bias=bias, out_bias=bias, window=self.window(layer))
        activation = clamped_silu(self.swiglu_alpha, self.swiglu_limit)
        layout = ExpertLayout(activation, bias=True, interleaved=True, transposed=True)
        experts = GptOssMoeSpec(count, chosen, self.mlp().size, renormalize=True, layout=layout)
        return BlockSpec(replace(attention, sinks=True), experts)

    def config(self, ends: list[int]) -> ModelConfig:
        config = super().config(ends)
        declared = config.quantization
        by_modelopt = declared is not None and declared.method == "modelopt" and bool(declared.schemes)
        self.refuse(by_modelopt, "ModelOpt's layout of gpt-oss's experts; serve those in MXFP4")
        return config

    def usual_layer_type(self, layer: int) -> str:
        return FULL_ATTENTION if layer % 2 else SLIDING_ATTENTION
