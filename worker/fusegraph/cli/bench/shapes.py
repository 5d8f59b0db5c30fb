"""Published model shapes, as config.json. With random weights they give true times and need no download."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusegraph.core.manifest import make_settings
from fusegraph.core.settings import Settings
from fusegraph.errors import InvalidSettings
from fusegraph.models.dflash.config import usual_aux_layers

# The head, and the delta rule's small gates, which published checkpoints leave in 16 bits.
_PLAIN = ["lm_head", "in_proj_a", "in_proj_b"]
_LISTED, _MATCHED = {"modules_to_not_convert": _PLAIN}, [f"re:.*{name}$" for name in _PLAIN]
# After a shape's name and a hyphen, each of these stores its random weights in that format.
FORMATS: dict[str, dict[str, Any]] = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128], **_LISTED},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False, **_LISTED},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", **_LISTED},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": [f"*{name}" for name in _PLAIN]},
    "mxfp4": {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "config_groups": {
            "all": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "group_size": 32}}
        },
        "ignore": _MATCHED,
    },
}


def _qwen3(hidden: int, ffn: int, layers: int, heads: int, tied: bool) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": tied,
        "hidden_act": "silu",
        "attention_bias": False,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000,
        "bos_token_id": 151643,
        "eos_token_id": 151645,
        "torch_dtype": "bfloat16",
    }


def _qwen3_5(kind: str, model_type: str, sizes: dict[str, int]) -> dict[str, Any]:
    """The text part, with its MTP head."""
    return sizes | {
        "architectures": [f"{kind}ForCausalLM"],
        "model_type": model_type,
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mtp_num_hidden_layers": 1,
        "vocab_size": 248320,
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "attention_bias": False,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25},
        "eos_token_id": 248044,
        "torch_dtype": "bfloat16",
    }


def _shape(kind: str, model_type: str, **sizes: Any) -> dict[str, Any]:
    """Whatever `sizes` leaves out has transformers' default, which is the published value."""
    return {"architectures": [f"{kind}ForCausalLM"], "model_type": model_type, "torch_dtype": "bfloat16"} | sizes


def eagle3_for(target: dict[str, Any]) -> dict[str, Any]:
    """An EAGLE-3 head in the speculators layout: one Llama layer of the target's width."""
    shared = (
        *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
        *("vocab_size", "hidden_act", "attention_bias", "max_position_embeddings", "rms_norm_eps", "rope_theta"),
    )
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "draft_vocab_size": min(32000, target["vocab_size"]),
        "target_hidden_size": target["hidden_size"],
        "norm_before_residual": True,
        "transformer_layer_config": {"model_type": "llama", "num_hidden_layers": 1} | {k: target[k] for k in shared},
        "torch_dtype": "bfloat16",
    }


def dflash_for(target: dict[str, Any]) -> dict[str, Any]:
    """A DFlash head as its authors publish them: five layers of the target's width, and blocks of 16."""
    depth = target["num_hidden_layers"]
    return target | {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 5,
        "num_target_layers": depth,
        "block_size": 16,
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": [layer - 1 for layer in usual_aux_layers(depth, 5)]},
    }


def dspark_for(target: dict[str, Any]) -> dict[str, Any]:
    """A DSpark head of its authors' sizes: DFlash's layers, blocks of 7, a Markov and a confidence head."""
    return dflash_for(target) | {
        "architectures": ["DSparkDraftModel"],
        "block_size": 7,
        "markov_rank": 256,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }


HEADS = {"eagle3": eagle3_for, "dflash": dflash_for, "dspark": dspark_for}
SHAPES = {
    "qwen3-0.6b": _qwen3(1024, 3072, 28, 16, tied=True),
    "qwen3-1.7b": _qwen3(2048, 6144, 28, 16, tied=True),
    "qwen3-8b": _qwen3(4096, 12288, 36, 32, tied=False),
}
SHAPES["qwen3-30b-a3b"] = _qwen3(2048, 6144, 48, 32, tied=False) | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SHAPES |= {f"{name}-{kind}": head_for(target) for name, target in SHAPES.items() for kind, head_for in HEADS.items()}
SHAPES["qwen3.5-4b"] = _qwen3_5(
    "Qwen3_5",
    "qwen3_5_text",
    {
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
    },
) | {"tie_word_embeddings": True}
SHAPES["qwen3.5-27b"] = _qwen3_5(
    "Qwen3_5",
    "qwen3_5_text",
    {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
)
SHAPES["qwen3.5-35b-a3b"] = _qwen3_5(
    "Qwen3_5Moe",
    "qwen3_5_moe_text",
    {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
)

SHAPES["llama-70b"] = _shape(
    "Llama",
    "llama",
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    rope_theta=500000,
    eos_token_id=128001,
)

_MISTRAL = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 2,
}
SHAPES["mistral-7b"] = _shape("Mistral", "mistral", **_MISTRAL, sliding_window=4096)
SHAPES["mixtral-8x7b"] = _shape("Mixtral", "mixtral", **_MISTRAL, num_local_experts=8, num_experts_per_tok=2)

_GEMMA = {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "sliding_window": 1024,
    "eos_token_id": 1,
}
SHAPES["gemma-3-27b"] = _shape(
    "Gemma3",
    "gemma3_text",
    **_GEMMA,
    num_hidden_layers=62,
    head_dim=128,
    query_pre_attn_scalar=168,
    rope_scaling={"rope_type": "linear", "factor": 8.0},
)
SHAPES["gemma-4-31b"] = _shape(
    "Gemma4",
    "gemma4_text",
    **_GEMMA,
    num_hidden_layers=60,
    head_dim=256,
    global_head_dim=512,
    num_global_key_value_heads=4,
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
    final_logit_softcapping=30.0,
    max_position_embeddings=262144,
)
SHAPES["gemma-4-26b-a4b"] = SHAPES["gemma-4-31b"] | {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}

SHAPES["gpt-oss-20b"] = _shape(
    "GptOss",
    "gpt_oss",
    hidden_size=2880,
    intermediate_size=2880,
    num_hidden_layers=24,
    num_attention_heads=64,
    num_local_experts=32,
    vocab_size=201088,
    eos_token_id=200002,
    quantization_config={
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
)
SHAPES["gpt-oss-120b"] = SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 36, "num_local_experts": 128}

_DEEPSEEK_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
SHAPES["deepseek-v2-lite"] = _shape(
    "DeepseekV2",
    "deepseek_v2",
    hidden_size=2048,
    intermediate_size=10944,
    num_hidden_layers=27,
    num_attention_heads=16,
    q_lora_rank=None,
    first_k_dense_replace=1,
    n_routed_experts=64,
    n_group=1,
    topk_group=1,
    num_experts_per_tok=6,
    moe_intermediate_size=1408,
    vocab_size=102400,
    max_position_embeddings=163840,
    rope_scaling=_DEEPSEEK_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    eos_token_id=100001,
)
SHAPES["deepseek-v3"] = _shape(
    "DeepseekV3",
    "deepseek_v3",
    hidden_size=7168,
    intermediate_size=18432,
    num_hidden_layers=61,
    num_attention_heads=128,
    vocab_size=129280,
    max_position_embeddings=163840,
    rope_scaling=_DEEPSEEK_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    eos_token_id=1,
    quantization_config=FORMATS["fp8"],
)
SHAPES["kimi-k2"] = SHAPES["deepseek-v3"] | {
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0,
    "vocab_size": 163840,
    "eos_token_id": 163585,
}
SHAPES["glm-4.5-air"] = _shape(
    "Glm4Moe",
    "glm4_moe",
    hidden_size=4096,
    intermediate_size=10944,
    num_hidden_layers=46,
    num_attention_heads=96,
    head_dim=128,
    attention_bias=True,
    vocab_size=151552,
    rope_theta=1000000,
    eos_token_id=151329,
)
SHAPES["glm-4.7-flash"] = _shape(
    "Glm4MoeLite",
    "glm4_moe_lite",
    hidden_size=2048,
    intermediate_size=10240,
    num_hidden_layers=47,
    num_attention_heads=20,
    vocab_size=154880,
    rope_theta=1000000,
    eos_token_id=154820,
)


def _config_of(name: str) -> dict[str, Any] | None:
    """The config.json of a shape, such as `qwen3-8b` or `qwen3-8b-int4`. None if the name is no shape's."""
    shape, _, suffix = name.lower().rpartition("-")
    if shape in SHAPES and suffix in FORMATS:
        return SHAPES[shape] | {"quantization_config": FORMATS[suffix]}
    return SHAPES.get(name.lower())


def settings_for(model: str, overrides: Sequence[str], scratch: Path) -> Settings:
    """The settings of a run. A shape's name, as the model or the draft, becomes a folder under `scratch`."""
    settings = make_settings({"model": _source(model, scratch)}, overrides)
    spec = settings.model_dump(by_alias=True, exclude_unset=True)
    if draft := spec.get("mtp", {}).get("draft"):
        if _config_of(draft["uri"]) and not settings.model.random_weights:
            raise InvalidSettings(f"The draft {draft['uri']} is a shape with no weights. Set model.weights to Random.")
        draft["uri"] = _source(draft["uri"], scratch)["uri"]
    return make_settings(spec)


def recorded(settings: Settings, scratch: Path) -> dict[str, Any]:
    """The settings as the results keep them, with shapes by name and not by their temporary folders."""
    spec = settings.model_dump(by_alias=True, exclude_none=True)
    for section in (spec["model"], spec.get("mtp", {}).get("draft"), *spec.get("adapters", {}).get("models", ())):
        for name in {"uri", "servedName"}.intersection(section or ()):
            section[name] = section[name].removeprefix(f"{scratch}{os.sep}")
    return spec


def with_fixed_steps(settings: Settings) -> Settings:
    if settings.mtp is None:
        return settings
    return settings.model_copy(update={"mtp": settings.mtp.model_copy(update={"adaptive": False})})


def _source(name: str, scratch: Path) -> dict[str, str]:
    if (config := _config_of(name)) is None:
        return {"uri": name}
    folder = scratch / name.lower()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return {"uri": str(folder), "weights": "Random"}
