"""With `memory.kvDtype: fp8` an engine computes what transformers does with its keys and values rounded to FP8."""

import math
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from fusegraph.models.layer_factory import LayerFactory
from fusegraph.runner.prefill import NARROW_TOKENS
from tests.distributed.attention_ffn.group import Group
from tests.distributed.prefill_decode.pair import Pair
from tests.distributed.prefill_decode.test_peers import refusal
from tests.distributed.tensor_parallel.ranks import running
from tests.support.beams import searching
from tests.support.checkpoints import smollm
from tests.support.engines import answer, drain, generate, greedy, logits_along, random_prompts, start, submit
from tests.support.oracle import assert_greedy, fp8_logits, oracle_logits
from tests.support.quantized import WEIGHTS, save

FP8 = {"kvCacheMiB": 1, "kvDtype": "fp8"}
SAMPLING = greedy(12, ignore_eos=True)
PROMPTS = random_prompts([37, 3, 70])
MTP = {"steps": 2, "maxSteps": 2}
OTHER_KINDS = ["qwen3_5_text", "gemma4_text", "gpt_oss", "deepseek_v3"]


def assert_greedy_in_fp8(folder, answers):
    for prompt, tokens in zip(PROMPTS, answers, strict=True):
        assert len(tokens) == SAMPLING.max_tokens
        assert tokens == fp8_logits(folder, prompt, tokens).argmax(-1).tolist()


def use_scales(monkeypatch, scales):
    monkeypatch.setattr(LayerFactory, "kv_scales", lambda make, _: torch.tensor(scales, device=make.parameters.device))


@pytest.mark.parametrize("family", ["qwen3", *(pytest.param(each, marks=pytest.mark.full) for each in OTHER_KINDS)])
def test_the_logits_are_those_of_rounded_keys_and_values(tiny, family, platform, monkeypatch):
    """The prompt is so long that the last block narrows. A float32's last bit can move a value to the next code."""
    folder, scales, (prompt,) = tiny(family), (0.03, 0.011), random_prompts([NARROW_TOKENS + 9])
    use_scales(monkeypatch, scales)
    if family == "deepseek_v3":
        scales = scales[0], scales[0]  # a latent cache has one
    engine = start(folder, platform, memory=FP8, limits={"maxPrefillTokens": NARROW_TOKENS, "maxContextTokens": 512})
    tokens, logits = logits_along(engine, prompt, 6)
    expected = fp8_logits(folder, prompt, tokens, scales)
    assert (logits - expected).norm() < 0.1 * (oracle_logits(folder, prompt, tokens) - expected).norm()


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton interprets only where there is no GPU")
@pytest.mark.parametrize("family", OTHER_KINDS[1:])
def test_through_the_interpreted_kernels(tiny, family, monkeypatch):
    use_scales(monkeypatch, (0.03, 0.011))
    spec = {"memory": FP8, "limits": {"maxBatchSize": 1}, "graphs": {"mode": "Eager"}}
    (_, expected), (_, logits) = (
        logits_along(start(tiny(family), platform, **spec), PROMPTS[0][:26], 2) for platform in ("eager", "interpreter")
    )
    assert (logits - expected).norm() < 2e-3 * expected.norm()


def test_a_checkpoint_s_scales_are_used_only_with_an_fp8_cache(tiny, tmp_path):
    """The checkpoint is one whose weights were left alone, as llm-compressor writes it."""
    source, scales, prompt = tiny("qwen3"), (0.03, 0.011), PROMPTS[0]
    stored = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor([scale])
        for layer in range(2)
        for name, scale in zip(("k_scale", "v_scale"), scales, strict=True)
    }
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
    declared = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": scheme}
    folder = save(source, tmp_path / "model", load_file(source / WEIGHTS) | stored, quantization_config=declared)
    tokens, logits = logits_along(start(folder, memory=FP8), prompt, 6)
    expected = fp8_logits(source, prompt, tokens, scales)
    assert (logits - expected).norm() < 0.1 * (fp8_logits(source, prompt, tokens) - expected).norm()
    assert_greedy(source, [prompt], generate(start(folder), [prompt], SAMPLING), SAMPLING.max_tokens)


def test_the_pool_holds_twice_the_tokens_with_a_drafter_too(model, drafter):
    def measure(**memory):
        status = start(model, draft=drafter, dtype="bfloat16", mtp=MTP, memory={"kvCacheMiB": 8} | memory).status()
        return status["kv"]["totalTokens"], status["sessions"]["bytesPerToken"]

    (usual_tokens, usual_bytes), (tokens, token_bytes) = measure(kvDtype="auto"), measure(kvDtype="fp8")
    assert 2 * token_bytes == usual_bytes
    assert tokens == pytest.approx(2 * usual_tokens, rel=0.01)


def test_speculation_and_a_session(model, drafter):
    engine = start(model, draft=drafter, mtp=MTP, memory=FP8)
    assert_greedy_in_fp8(model, generate(engine, PROMPTS, SAMPLING))
    prompt = PROMPTS[1]
    for _ in range(2):
        request = submit(engine, prompt, SAMPLING, "talk")
        turn = drain(engine)[request]
        assert turn.tokens == fp8_logits(model, prompt, turn.tokens).argmax(-1).tolist()
        prompt = [*prompt, *turn.tokens, 7]
    assert turn.cached == len(PROMPTS[1]) + SAMPLING.max_tokens - 1


def test_beams(model, platform):
    (found,) = answer(start(model, platform, memory=FP8), PROMPTS[:1], searching(3, 5, ignore_eos=True))
    assert len(found.beams) == 3
    for beam in found.beams:
        logprobs = fp8_logits(model, PROMPTS[0], beam.tokens).log_softmax(-1)
        assert beam.logprob == pytest.approx(float(logprobs[range(5), beam.tokens].sum()), abs=2e-3)


@pytest.mark.full
def test_each_split(model, near_model):
    with Pair(model, role={"checksums": True}, draft=near_model, mtp=MTP, memory=FP8) as pair:
        assert_greedy_in_fp8(model, generate(pair, PROMPTS, SAMPLING))
        assert (pair.counts["received"], pair.counts["failed"]) == (len(PROMPTS), 0)
    with running(model, memory=FP8) as (engine, _):
        assert_greedy_in_fp8(model, generate(engine, PROMPTS, SAMPLING))
    with Group(model, memory=FP8) as group:
        assert_greedy_in_fp8(model, generate(group.attention(group.ffn().address), PROMPTS, SAMPLING))


def test_a_hand_off_is_refused_between_other_types_or_scales(model, monkeypatch):
    with Pair(model, memory=FP8, theirs={"memory": {"kvCacheMiB": 1}}) as pair:
        assert refusal(pair).startswith('memory.kvDtype is "fp8" here, but "auto"')
    start_engine = Pair._start

    def with_own_scales(pair, spec, membership):
        use_scales(monkeypatch, (1.0, 0.5 if membership.role == "prefill" else 1.0))
        return start_engine(pair, spec, membership)

    monkeypatch.setattr(Pair, "_start", with_own_scales)
    with Pair(model, memory=FP8) as pair:
        assert refusal(pair).startswith("the KV cache's scales is ")


@pytest.mark.parametrize(
    ("platform", "dtype", "texts", "length"),
    [
        pytest.param("eager", "float32", 2, 1000, marks=pytest.mark.full),
        pytest.param("cuda", "bfloat16", 5, 4000, marks=pytest.mark.gpu),
    ],
)
def test_smollm_s_perplexity_grows_by_at_most_2_percent(platform, dtype, texts, length, record_property):
    """The text is Python's language reference, as its `help` shows it. SmolLM2 has no KV scales."""
    ids = AutoTokenizer.from_pretrained(smollm()).encode(" ".join(" ".join(topics.values()).split())[:200_000])
    prompts = [ids[first : first + length] for first in range(0, texts * length, length)]
    perplexities = {}
    for kv_dtype in ("auto", "fp8"):
        memory, limits = {"kvCacheMiB": 512, "kvDtype": kv_dtype}, {"maxPrefillTokens": 512, "maxContextTokens": 4096}
        engine = start(smollm(), platform, dtype=dtype, memory=memory, limits=limits)
        scored = answer(engine, prompts, greedy(1, prompt_logprobs=0))
        engine.close()
        perplexities[kv_dtype] = math.exp(-sum(each.prompt_logprobs.chosen.mean() for each in scored) / texts)
    record_property("perplexities", perplexities)
    assert perplexities["auto"] != perplexities["fp8"] <= 1.02 * perplexities["auto"]
