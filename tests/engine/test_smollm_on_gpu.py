"""The real SmolLM2-135M in bfloat16 on a GPU. The memory figures are the whole card's, so run it alone on one."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from fusegraph.core.request import Sampling
from tests.server.serving import Server, eventually
from tests.support.beams import searching
from tests.support.checkpoints import smollm
from tests.support.engines import generate, greedy, logits_along, start
from tests.support.oracle import oracle, oracle_logits

pytestmark = pytest.mark.gpu

FACTS = {
    "What is the capital of France?": "Paris",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "What is the largest planet in the solar system?": "Jupiter",
    "What is the capital of Japan?": "Tokyo",
}
CHATS = [[{"role": "user", "content": question}] for question in FACTS]


@pytest.fixture(scope="module")
def prompts():
    return AutoTokenizer.from_pretrained(smollm()).apply_chat_template(
        CHATS, add_generation_prompt=True, return_dict=False
    )


def ask(server, batch):
    """Send `batch` chats at once."""

    def one(chat):
        reply = server.openai.chat.completions.create(
            model="smol", messages=chat, temperature=0, max_tokens=64, extra_body={"ignore_eos": True}
        )
        return reply.choices[0].message.content

    with ThreadPoolExecutor(batch) as pool:
        return list(pool.map(one, CHATS[:batch]))


def driver_used_mib():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    return int(subprocess.run(query, capture_output=True, text=True, check=True).stdout)


def test_serving_with_the_default_settings(tmp_path, record_property):
    with Server(tmp_path, smollm(), "--set=model.servedName=smol") as server:
        server.ready()
        for batch in (1, 2, 4):
            for text, fact in zip(ask(server, batch), FACTS.values(), strict=False):
                assert fact in text
        status = eventually(lambda: (now := server.status())["graphs"]["replays"] >= 3 * 64 and now)
        used = driver_used_mib()
        server.stop()
    record_property("status", status)
    graphs, memory = status["graphs"], status["memory"]
    assert (graphs["replayPercent"], graphs["eagerRuns"], graphs["fallbacks"]) == (100, 0, [])
    assert abs(memory["usedMiB"] - used) <= 16
    assert 0.93 < memory["usedMiB"] / memory["totalMiB"] <= 0.96
    assert memory["otherMiB"] < 1536
    assert min(memory["graphPoolMiB"], memory["logitsMiB"]) > 0


def test_replay_equals_eager_over_http(tmp_path):
    """Over HTTP the step in which a request joins varies, and with it bfloat16's rounding: hence float32 here."""
    texts = {}
    for mode in ("Fused", "Eager"):
        settings = ["model.servedName=smol", "model.dtype=float32", "memory.kvCacheMiB=256", "limits.maxBatchSize=4"]
        with Server(tmp_path, smollm(), *(f"--set={each}" for each in [*settings, f"graphs.mode={mode}"])) as server:
            texts[mode] = [ask(server.ready(), batch) for batch in (1, 2, 4)]
    assert texts["Fused"] == texts["Eager"]


@pytest.mark.parametrize("speculation", [False, True])
def test_replay_equals_eager_in_bfloat16(prompts, speculation):
    each = [greedy(64, ignore_eos=True), Sampling(max_tokens=64, top_p=0.9, seed=1, ignore_eos=True)] * 2
    answers = {}
    for mode in ("Fused", "Separate", "Eager"):
        draft = smollm() if speculation else None
        engine = start(smollm(), "cuda", draft, "bfloat16", memory={"kvCacheMiB": 256}, graphs={"mode": mode})
        answers[mode] = [generate(engine, prompts[:batch], each[:batch]) for batch in (1, 2, 4)]
        engine.close()
    assert answers["Fused"] == answers["Separate"] == answers["Eager"]


def test_logits_are_as_close_to_float32_as_transformers_own_bfloat16(prompts, record_property):
    engine = start(smollm(), "cuda", dtype="bfloat16", memory={"kvCacheMiB": 256})
    runs = []
    for prompt in prompts:
        tokens, logits = logits_along(engine, prompt, 48)
        oracles = (oracle_logits(smollm(), prompt, tokens, dtype, "cuda") for dtype in (torch.bfloat16, torch.float32))
        runs.append(torch.stack([logits, *oracles]))
    ours, theirs, exact = torch.cat(runs, dim=1)
    errors = [float((logits - exact).norm() / exact.norm()) for logits in (ours, theirs)]
    record_property("relative errors, ours and transformers'", errors)
    oracle.cache_clear()
    assert errors[0] < 1.25 * errors[1]


def test_sharing_saves_measured_memory(record_property):
    memory = {}
    for shared in (True, False):
        spec = {"graphs": {"sharePool": shared, "shareLogits": shared}, "memory": {"kvCacheMiB": 256}}
        limits = {"maxBatchSize": 64, "maxPrefillTokens": 1024}
        engine = start(smollm(), "cuda", dtype="bfloat16", limits=limits, **spec)
        memory[shared] = engine.status()["memory"]
        engine.close()
    record_property("memory", memory)
    for figure in ("graphPoolMiB", "logitsMiB"):
        assert 0 < 2 * memory[True][figure] < memory[False][figure]


def test_a_launch_never_waits_for_the_device(prompts):
    engine = start(smollm(), "cuda", smollm(), "bfloat16", memory={"kvCacheMiB": 256})
    launch, launches = engine._runner.launch, []

    def guarded(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            launches.append(len(engine._in_flight))
            return launch(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    engine._runner.launch = guarded
    generate(engine, prompts, [searching(8, 6, logit_bias={5: 1.0}), *[greedy(32, ignore_eos=True)] * 3])
    assert launches[0] == 0
    assert set(launches[1:]) == {1}  # each was launched before the one before was collected
