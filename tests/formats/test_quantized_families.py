"""What is particular to a family's quantized checkpoints, and quantizing any of them at load."""

import re

import pytest
import torch
from safetensors.torch import load_file

from fusegraph.core.request import Sampling
from fusegraph.errors import InvalidSettings
from tests.distributed.tensor_parallel.test_shares import ASKED, assert_same, on_threads
from tests.support.checkpoints import GEMMA4_EXPERTS, with_native_head
from tests.support.engines import CHEAP_PLATFORMS, answer, logits_along, random_prompts, start
from tests.support.oracle import oracle_logits
from tests.support.quantized import (
    EXPERT_WIDTHS,
    HYBRID_WIDTHS,
    PLAIN,
    WEIGHTS,
    WIDTHS,
    WRITERS,
    save,
    write_fp8,
    write_modelopt,
)

FULL = pytest.mark.full
(PROMPT,) = random_prompts([30])
DEEPSEEK = WIDTHS | {"moe_intermediate_size": 32, "q_lora_rank": 32, "v_head_dim": 16, "n_routed_experts": 6}
GPT_OSS = {"hidden_size": 64, "intermediate_size": 96}


def assert_logits(engine, dequantized):
    tokens, logits = logits_along(engine, PROMPT, 3)
    torch.testing.assert_close(logits, oracle_logits(dequantized, PROMPT, tokens), atol=3e-4, rtol=3e-4)


def assert_two_ranks_agree(folder, tmp_path, **spec):
    (tmp_path / "ranks").mkdir()
    answers, _ = on_threads(folder, 2, tmp_path / "ranks", [PROMPT], **spec)
    assert_same(answers, answer(start(folder, **spec), [PROMPT], ASKED))


@pytest.mark.parametrize(
    ("architecture", "config", "kind"),
    [
        ("deepseek_v3", DEEPSEEK, "fp8 blocks"),
        pytest.param("deepseek_v3", DEEPSEEK, "CT INT4", marks=FULL),
        pytest.param("glm4_moe", DEEPSEEK, "CT FP8 channel", marks=FULL),
        pytest.param("mixtral", WIDTHS, "CT INT4 zeros", marks=FULL),
        pytest.param("gemma3", WIDTHS, "CT INT4", marks=FULL),
        pytest.param("gemma4", WIDTHS, "ModelOpt NVFP4", marks=FULL),
        pytest.param("gemma4", WIDTHS | GEMMA4_EXPERTS | {"moe_intermediate_size": 32}, "ModelOpt NVFP4", marks=FULL),
        pytest.param("deepseek_v3", DEEPSEEK, "ModelOpt NVFP4", marks=FULL),
        pytest.param("qwen3_5", HYBRID_WIDTHS, "ModelOpt mixed", marks=FULL),
        pytest.param("qwen3", WIDTHS | {"tie_word_embeddings": True}, "ModelOpt mixed", marks=FULL),  # its head too
    ],
)
def test_other_names_and_latent_attention(tiny, tmp_path, architecture, config, kind):
    quantized, dequantized = WRITERS[kind](tiny(architecture, **config), tmp_path)
    assert_logits(start(quantized), dequantized)
    assert_two_ranks_agree(quantized, tmp_path)


@FULL
def test_modelopt_s_blocks_whose_scales_have_four_dimensions(tiny, tmp_path):
    source = tiny("qwen3", hidden_size=256, intermediate_size=384, head_dim=64, initializer_range=0.05)
    quantized, dequantized = write_modelopt(source, tmp_path, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG")
    assert_logits(start(quantized), dequantized)
    assert_two_ranks_agree(quantized, tmp_path)


def test_gpt_oss_in_mxfp4(tiny, tmp_path):
    """transformers' own function reads the blocks for the oracle."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, generator = tiny("gpt_oss", **GPT_OSS), torch.Generator().manual_seed(0)
    quantized, dequantized = load_file(source / WEIGHTS), load_file(source / WEIGHTS)
    for name in [name for name in quantized if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, rows = quantized.pop(name).shape
        blocks = torch.randint(256, (experts, rows, inputs // 32, 16), generator=generator).byte()
        scales = torch.randint(121, 124, blocks.shape[:-1], generator=generator).byte()
        quantized |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dequantized[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    declared = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    folder = save(source, tmp_path / "quantized", quantized, quantization_config=declared)
    assert_logits(start(folder), save(source, tmp_path / "float", dequantized))
    assert_two_ranks_agree(folder, tmp_path)


@FULL
def test_fp8_experts_stacked_as_transformers_saves_them(tiny, tmp_path):
    source = tiny("qwen3_moe", **EXPERT_WIDTHS | {"moe_intermediate_size": 64})
    quantized, dequantized = WRITERS["fp8 blocks"](source, tmp_path)
    pieces = load_file(quantized / WEIGHTS)
    tensors = {name: each for name, each in pieces.items() if ".experts." not in name}
    for experts in {name.partition(".experts.")[0] + ".experts" for name in pieces.keys() - tensors.keys()}:
        for suffix in ("", "_scale_inv"):
            for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
                each = [
                    [pieces[f"{experts}.{index}.{part}_proj.weight{suffix}"] for part in parts] for index in range(4)
                ]
                tensors[f"{experts}.{stack}{suffix}"] = torch.stack([torch.cat(own) for own in each])
    stacked = save(quantized, tmp_path / "stacked", tensors)
    assert_logits(start(stacked), dequantized)
    assert_two_ranks_agree(stacked, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "config", "plain_head"),
    [
        pytest.param("qwen3_5_moe_text", HYBRID_WIDTHS, False, marks=FULL),
        ("qwen3_5_moe_text", HYBRID_WIDTHS, True),
        pytest.param("deepseek_v3", DEEPSEEK, False, marks=FULL),
    ],
)
def test_a_native_head_drafts_as_its_dequantized_twin_does(tiny, tmp_path, architecture, config, plain_head):
    """Sampled drafts are accepted by their probabilities, so the tokens depend on the head's weights."""
    source = with_native_head(tiny(architecture, **config), tmp_path / "source")
    folders = write_fp8(source, tmp_path, (64, 64), plain=rf"{PLAIN}|mtp\..*" if plain_head else PLAIN)
    sampling = Sampling(max_tokens=16, temperature=1.5, seed=1, logprobs=0, ignore_eos=True)
    quantized, twin = (start(each, mtp={"method": "Native", "sampling": "Rejection"}) for each in folders)
    assert_same(answer(quantized, [PROMPT], sampling), answer(twin, [PROMPT], sampling))
    assert quantized.status()["mtp"]["accepted"] > 0


def at_load(folder, **more):
    return {"model": {"uri": str(folder), "dtype": "float32", "quantization": "FP8", **more}}


def rounded_by_row(source, out, transposed):
    """What `model.quantization: FP8` is documented to make of a checkpoint."""
    tensors = load_file(source / WEIGHTS)
    for name, each in tensors.items():
        plain = re.search(
            r"embed|lm_head|\.(gate|router|shared_expert_gate|in_proj_[ab]|kv_b_proj)\.|conv1d|bias", name
        )
        if each.dim() > 1 and not plain:
            scales = each.abs().amax(1 if transposed and each.dim() == 3 else -1, keepdim=True) / 448
            tensors[name] = (each / scales).to(torch.float8_e4m3fn).float() * scales
    return save(source, out, tensors)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("qwen3_5_moe_text", {}),
        pytest.param("qwen3_moe", {"packed": True}, marks=FULL),
        pytest.param("gpt_oss", {}, marks=FULL),
        pytest.param("gemma4_text", GEMMA4_EXPERTS, marks=FULL),
        pytest.param("deepseek_v3", {}, marks=FULL),
    ],
)
@pytest.mark.parametrize("platform", CHEAP_PLATFORMS)
def test_fp8_at_load(tiny, tmp_path, architecture, config, platform):
    source = tiny(architecture, **config)
    rounded = rounded_by_row(source, tmp_path / "rounded", transposed=architecture == "gpt_oss")
    assert_logits(start(source, platform, **at_load(source)), rounded)
    if platform == "eager":
        assert_two_ranks_agree(source, tmp_path, **at_load(source))


def test_fp8_at_load_of_a_checkpoint_that_is_quantized(tiny, tmp_path):
    fp8, dequantized = WRITERS["fp8 blocks"](tiny(**WIDTHS), tmp_path / "fp8")
    assert_logits(start(fp8, **at_load(fp8)), dequantized)
    int4 = save(fp8, tmp_path / "int4", {}, quantization_config={"quant_method": "awq"})
    with pytest.raises(InvalidSettings, match=r"model.quantization is FP8, but the checkpoint is already .* INT4"):
        start(int4, **at_load(int4))
