"""A turn that comes back from host memory is what transformers computes for its whole prompt."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fusegraph.cli.bench.shapes import settings_for
from fusegraph.cli.plan import print_plan
from fusegraph.core.step_plan import Move, StepPlan
from fusegraph.errors import DoesNotFit, InvalidSettings
from fusegraph.runner.state import host_pool
from fusegraph.runner.state.cache_pool import by_page
from tests.distributed.prefill_decode.pair import Pair
from tests.engine.test_planning import table
from tests.models.test_combinations import assert_exact
from tests.support.checkpoints import blurred, with_native_head
from tests.support.deployments import alone, attention_ffn, tensor_parallel
from tests.support.engines import drain, greedy, leave_only, random_prompts, start, submit

FULL = pytest.mark.full
SCORED = greedy(6, ignore_eos=True, logprobs=0)
SPEC = {"memory": {"kvCacheMiB": 2, "hostCacheMiB": 16}, "mtp": {"steps": 2, "maxSteps": 2}}


def take_turns(engine, folder, scheduler):
    """Three sessions, of which the device keeps nothing between their turns. Returns their second answers."""
    histories = dict(zip("abc", random_prompts([70, 45, 100]), strict=True))
    for _ in range(2):
        ids = {name: submit(engine, history, SCORED, name) for name, history in histories.items()}
        answers = drain(engine)
        assert_exact(folder, list(histories.values()), [answers[id] for id in ids.values()])
        histories = {name: [*histories[name], *answers[id].tokens, 9, 10, 11] for name, id in ids.items()}
        while scheduler.sessions.evict():
            pass
        for block in scheduler.blocks.take(scheduler.blocks.total):
            scheduler.blocks.give_back(block)
    return [answers[id] for id in ids.values()]


@pytest.mark.parametrize(
    ("family", "deployment", "platform"),
    [
        ("qwen3", alone, "eager"),
        ("qwen3_5_text", alone, "eager"),
        ("gemma4_text", alone, "eager"),
        pytest.param("deepseek_v3", alone, "eager", marks=FULL),
        pytest.param("qwen3_5_text", alone, "tape", marks=FULL),
        pytest.param("qwen3_5_text", tensor_parallel, "eager", marks=FULL),
        pytest.param("gpt_oss", attention_ffn, "eager", marks=FULL),
        *(
            pytest.param(each, alone, "cuda", marks=pytest.mark.gpu)
            for each in ("qwen3", "qwen3_5_text", "gemma4_text")
        ),
    ],
)
def test_sessions_resume_with_their_drafters_state(tiny, tmp_path, monkeypatch, family, deployment, platform):
    monkeypatch.setattr(host_pool, "STAGING_BYTES", 200_000)  # so that a move takes several pieces
    folder, draft = tiny(family), None
    if family == "qwen3_5_text":
        folder = with_native_head(folder, tmp_path)
    else:
        draft = blurred(folder, tmp_path, 0.005)
    with deployment(folder, platform, draft=draft, **SPEC) as engine:
        turns = take_turns(engine, folder, engine.scheduler)
        status = engine.status()
    assert [each.cached for each in turns] == ([48, 32, 80] if draft is None else [64, 48, 96])
    assert (
        0 < status["hostCache"]["loadedBytes"] < status["hostCache"]["storedBytes"] <= status["hostCache"]["usedBytes"]
    )
    assert status["memory"]["hostCacheMiB"] == 16


def test_a_move_gives_back_every_byte_of_the_target_and_the_drafter(tiny, tmp_path):
    engine = start(with_native_head(tiny("qwen3_5_text"), tmp_path), **SPEC)
    pool = engine._runner.pool
    (cut,) = pool.shape.cuts.values()
    there, back = [*cut.pages_of(1), cut.pages_of(3)[0]], [cut.pages_of(4)[-1], *cut.pages_of(5)]
    on_host = [*cut.pages_of(2), cut.pages_of(3)[0]]
    pool.memory.random_(0, 256)
    with pool.moving(StepPlan(to_host=[Move(0, there, on_host), Move(1, [2], [1])])):
        pass
    with pool.moving(StepPlan(from_host=[Move(0, back, on_host), Move(1, [6], [1])])):
        pass
    for layer in (*pool.layers, *pool.draft_layers):
        for name, spec in layer.spec.tensors.items():
            if spec.per == "token":
                assert by_page(layer[name])[there].equal(by_page(layer[name])[back])
            elif spec.per == "sequence":
                assert layer[name][2].numpy().tobytes() == layer[name][6].numpy().tobytes()


@FULL
def test_a_decode_worker_hands_over_only_what_its_host_lacks(model):
    with Pair(model, role={"minTokens": 32}, **SPEC) as pair:
        turns = take_turns(pair, model, pair.decode.scheduler)
        assert ([each.cached for each in turns], pair.counts["received"]) == ([64, 48, 96], 3)


def test_many_sessions_stay_open_on_a_device_that_holds_one(tiny):
    folder = tiny("qwen3_5_text")
    engine = start(folder, memory={"kvCacheMiB": 1, "hostCacheMiB": 16}, limits={"maxContextTokens": 128})
    leave_only(engine, engine.scheduler.shape.blocks_for(128, 64) + 2)
    prompts = random_prompts([90] * 20)
    for more, cached in (([], 0), ([5, 6], 80)):
        for name, prompt in enumerate(prompts):
            request = submit(engine, prompt + more, greedy(1), str(name))
            assert drain(engine)[request].cached == cached
    assert engine.status()["sessions"]["open"] == 20 < engine.capacity.max_sessions


def test_a_plan_has_room_for_100_long_sessions_of_a_large_hybrid(capsys, tmp_path):
    settings = settings_for("qwen3.5-27b", ["memory.hostCacheMiB=73728", "limits.maxContextTokens=8000"], tmp_path)
    plan = table(capsys, settings, "81079Mi")["serve"]
    assert plan["hostCache.totalTokens"] >= 100 * 8000 and plan["sessions.max"] >= 100


@FULL
def test_the_benchmark_gives_its_figures(tiny):
    sizes = ["--sessions=30", "--tokens=200", "--samples=2", "--streams=2", "--stream-tokens=100"]
    spec = ["gpu.count=0", "model.weights=Random", "memory.kvCacheMiB=1", "memory.hostCacheMiB=16", "sessions.max=30"]
    script = Path(__file__).parents[2] / "scripts" / "bench_host_cache.py"
    result = json.loads(
        subprocess.check_output([sys.executable, script, tiny(), *sizes, *(f"--set={each}" for each in spec)])
    )
    assert (
        result["sessions"]["open"] == 30 and result["loadedBytesPerTurn"] == 192 * result["sessions"]["bytesPerToken"]
    )
    assert set(result["streamsSlowedBy"]) == {"stores", "loads"} and result["firstTokenMs"]["fromHost"] > 0


def test_a_size_that_is_of_no_use_or_would_get_the_worker_killed_is_refused(model, tmp_path):
    def plan(size):
        print_plan(settings_for("qwen3.5-27b", [f"memory.hostCacheMiB={size}"], tmp_path), "80Gi")

    with pytest.raises(InvalidSettings, match=r"hostCacheMiB is 100, which cannot hold .* Raise it to") as refusal:
        plan(100)
    plan(least := int(re.search(r"Raise it to (\d+)", str(refusal.value))[1]))
    with pytest.raises(InvalidSettings):
        plan(least - 1)
    with pytest.raises(DoesNotFit, match=r"hostCacheMiB 99999999 does not fit: this container has \d+ MiB"):
        start(model, memory={"hostCacheMiB": 99_999_999})
