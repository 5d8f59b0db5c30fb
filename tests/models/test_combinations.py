"""Families with windows and latents give transformers' answers through every feature, on every kind of deployment.

Each context is several windows long. All of it runs in float32.
"""

import pytest

from tests.distributed.prefill_decode.conftest import over_tcp  # noqa: F401
from tests.models.test_windows_and_latents import FAMILIES, checkpoint
from tests.support.beams import assert_beams, naive_search, search, searching
from tests.support.checkpoints import GEMMA4_EXPERTS, WINDOW, blurred, with_native_head
from tests.support.deployments import alone, attention_ffn, prefill_decode, tensor_parallel
from tests.support.engines import answer, drain, greedy, random_prompts, start, submit
from tests.support.oracle import assert_greedy, oracle_logits
from tests.support.quantized import PLAIN, write_fp8

FULL, GPU = pytest.mark.full, pytest.mark.gpu
SPEC = {"mtp": {"steps": 3, "maxSteps": 3}, "beam": {"maxWidth": 3, "maxSteps": WINDOW + 3}}
PROMPTS = random_prompts([5, 47, 100])
COUNT = WINDOW + 6
SCORED = greedy(COUNT, ignore_eos=True, logprobs=0)
NATIVE = ("DeepSeek V3", "GLM-4.5")
SPLIT = ("Mixtral, packed, with a window", "Gemma 4 with experts", "gpt-oss", "DeepSeek V2", *NATIVE)


def assert_exact(folder, prompts, answers):
    """A token that sees one token too many may well choose the same, so log-probabilities are compared too."""
    assert_greedy(folder, prompts, [each.tokens for each in answers], len(answers[0].tokens))
    for prompt, each in zip(prompts, answers, strict=True):
        exact = oracle_logits(folder, prompt, each.tokens).log_softmax(-1).amax(-1)
        assert [reported.chosen for reported in each.logprobs] == pytest.approx(exact.tolist(), abs=3e-4)


def check_batch(engine, folder):
    answers = answer(engine, PROMPTS, SCORED)
    assert {len(each.tokens) for each in answers} == {COUNT}
    assert_exact(folder, PROMPTS, answers)


def check_prefix_cache(engine, folder):
    """The second parts from the cached prompt where its window has long slid past."""
    prompts = [PROMPTS[2], [*PROMPTS[2][:50], 7, 8]]
    answers = [answer(engine, [prompt], SCORED)[0] for prompt in prompts]
    assert answers[0].cached > 3 * WINDOW
    assert_exact(folder, prompts, answers)


def check_session(engine, folder):
    """The last turn takes back most of the answer before it."""
    (history,) = random_prompts([2 * WINDOW], seed=1)
    for kept, least_cached in ((COUNT, 0), (2, 2 * WINDOW + COUNT - 2), (0, 0)):
        request = submit(engine, history, SCORED, "chat")
        reply = drain(engine)[request]
        assert reply.cached >= least_cached
        assert_exact(folder, [history], [reply])
        history = [*history, *reply.tokens[:kept], 9, 10, 11]


def check_beams(engine, folder):
    """The prompt slides out of the beams' window, and then their own first tokens."""
    (prompt,), asked = random_prompts([2 * WINDOW], seed=2), searching(3, WINDOW + 3, ignore_eos=True)
    (beams,) = search(engine, [prompt], asked)
    assert_beams(beams, naive_search(folder, prompt, asked))


def check_all(engine, folder):
    for check in (check_batch, check_prefix_cache, check_beams, check_session):
        check(engine, folder)


CASES = [
    *(pytest.param(name, alone, "eager", marks=[FULL] * (name not in ("gpt-oss", "DeepSeek V3"))) for name in FAMILIES),
    *(pytest.param(name, alone, "tape", marks=FULL) for name in ("Gemma 4 with experts", "DeepSeek V3")),
    *(pytest.param(name, alone, "cuda", marks=GPU) for name in FAMILIES),
    *(
        pytest.param(name, deployment, "eager", marks=FULL)
        for name in SPLIT
        for deployment in (tensor_parallel, prefill_decode, attention_ffn)
    ),
]


@pytest.mark.parametrize(("name", "deployment", "platform"), CASES)
def test_speculation_the_prefix_cache_beams_and_sessions(tiny, tmp_path, name, deployment, platform):
    folder, draft = checkpoint(tiny, name), None
    if name in NATIVE:
        folder = with_native_head(folder, tmp_path)
    else:
        draft = blurred(folder, tmp_path, 0.005)
    with deployment(folder, platform, draft=draft, memory={"kvCacheMiB": 2}, **SPEC) as engine:
        check_all(engine, folder)
        mtp = engine.status()["mtp"]
        assert mtp["method"] == ("Native" if draft is None else "DraftModel")
        assert mtp["drafted"] > mtp["accepted"] and (draft is None or mtp["accepted"] > 0)


@FULL
@pytest.mark.parametrize(
    ("architecture", "config", "deployment"),
    [
        ("gemma4_text", GEMMA4_EXPERTS, attention_ffn),
        ("gemma3_text", {"intermediate_size": 96}, tensor_parallel),
        ("deepseek_v3", {}, attention_ffn),
        ("deepseek_v2", {}, prefill_decode),
    ],
)
def test_the_same_from_a_quantized_checkpoint(tiny, tmp_path, architecture, config, deployment):
    """The oracle reads the same values in float32."""
    quantized, dequantized = write_fp8(tiny(architecture, **config), tmp_path, (32, 32), plain=rf"{PLAIN}|.*router.*")
    with deployment(quantized, "eager", memory={"kvCacheMiB": 2}, **SPEC) as engine:
        check_all(engine, dequantized)


@pytest.mark.parametrize("platform", [pytest.param("eager", marks=FULL), pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize(
    ("architecture", "wide"),
    [
        ("gemma4_text", GEMMA4_EXPERTS | {"global_head_dim": 512, "initializer_range": 0.04}),
        ("gpt_oss", {"head_dim": 64, "num_key_value_heads": 6}),
        ("deepseek_v3", {"kv_lora_rank": 512, "initializer_range": 0.08}),
    ],
)
def test_preemption(tiny, architecture, wide, platform):
    folder, prompts = tiny(architecture, **wide), random_prompts([30, 31, 32, 33])
    engine = start(folder, platform, limits={"maxContextTokens": 128}, mtp={"method": "Ngram"})
    answers = answer(engine, prompts, greedy(90, ignore_eos=True, logprobs=0))
    assert engine.status()["kv"]["preemptions"] > 0
    assert_exact(folder, prompts, answers)
