"""Each worker as a process of its own, over gloo. The oracle is transformers."""

import pytest

from fusegraph.models.registry import read_config
from tests.distributed.attention_ffn.workers import (
    SETTINGS,
    assert_answers,
    assert_nothing_local,
    flags,
    served,
    total,
    with_numbers,
)
from tests.server.serving import Server, engine_of, events, eventually
from tests.support.checkpoints import with_native_head
from tests.support.roles import Roles

ON_CPU = flags(*SETTINGS, "gpu.count=0")
FAMILIES = {"dense": "qwen3", "MoE": "qwen3_moe", "hybrid": "qwen3_5_text"}
LONG = 5000  # tokens: it outlasts what a test does meanwhile


def assert_lost(server, lines):
    assert "Lost the worker" in events(lines)[-1]["error"]["message"]
    assert server.process.wait(120) == 1
    assert server.termination_log.read_text().startswith("PeerLost: ") and "Traceback" not in server.log


@pytest.fixture
def long_model(tiny, tmp_path):
    return with_numbers(tiny("qwen3", max_position_embeddings=LONG + 100), tmp_path / "model")


def test_two_attention_workers_and_then_each_kind_is_killed(long_model, tmp_path):
    with Roles(tmp_path, long_model, *ON_CPU) as roles:
        ffn = roles.start("ffn").ready()
        status = ffn.status()
        assert (status["role"], status["ffn"]["seats"], status["ffn"]["peers"]) == ("ffn", 2, 0)
        assert {"device", "totalMiB", "usedMiB", "estimatedMiB", "weightsMiB", "otherMiB"} <= status["memory"].keys()
        first, second = (roles.start("serve", ffn=[ffn]) for _ in range(2))
        assert_answers(long_model, first, second)
        assert_nothing_local([first, second], [ffn], layers=2)

        with first.stream(LONG, prompt=[5]) as lines:
            next(lines)
            engine_of(first).kill()
        assert_answers(long_model, second)
        eventually(lambda: total([ffn], "peers") == 1)

        with second.stream(LONG, prompt=[5]) as lines:
            next(lines)
            engine_of(ffn).kill()
            assert_lost(second, lines)


@pytest.mark.full
def test_frozen_workers_and_a_place_that_is_taken_again(long_model, tmp_path):
    with Roles(tmp_path, long_model, *ON_CPU) as roles:
        ffn = roles.start("ffn")
        frozen, busy = (roles.start("serve", ffn=[ffn]) for _ in range(2))
        frozen.ready(), busy.ready()
        late = roles.start("serve", ffn=[ffn]).listening()
        eventually(lambda: "has no room for another client" in late.log)
        assert late.http.get("/ready").status_code == 503

        with frozen.stream(LONG, prompt=[5]) as lines:
            next(lines)
            (engine := engine_of(frozen)).suspend()
            try:
                assert_answers(long_model, busy)
                assert_answers(long_model, late)
            finally:
                engine.resume()
            assert_lost(frozen, lines)

        with busy.stream(LONG, prompt=[5]) as lines:
            next(lines)
            (engine := engine_of(ffn)).suspend()
            try:
                assert_lost(busy, lines)
                assert late.process.wait(120) == 1 and "did not answer in time" in late.log
            finally:
                engine.resume()
        eventually(lambda: total([ffn], "peers") == 0)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_2a1f_and_4a2f_with_speculation_off_and_on(tiny, tmp_path, family):
    model = with_numbers(tiny(FAMILIES[family]), tmp_path / "model")
    # With a window it runs inside the target's steps. A catch-up would count as a step that sent no layer away.
    draft = with_numbers(tiny("mistral", sliding_window=8), tmp_path / "draft")
    drafts = ["mtp.adaptive=false", f"mtp.draft.uri={draft}"]
    if family == "hybrid":
        model, drafts = with_native_head(model, tmp_path / "native"), drafts[:1]
    layers = read_config(model).num_layers
    with Roles(tmp_path, model, *ON_CPU) as roles:
        ffns = [each.ready() for each in [roles.start("ffn") for _ in range(2)]]
        for speculation in ([], flags(*drafts)):
            attention, before = [], served(ffns)
            for count in (1, 2):
                attention += [roles.start("serve", *speculation, ffn=ffns[:count]) for _ in range(2)]
                assert_answers(model, *attention)
                assert_nothing_local(attention, ffns, layers, before)
                assert total(ffns, "peers") == 2 * count
            for server in attention:
                assert (server.status().get("mtp", {}).get("drafted", 0) > 0) == bool(speculation)
                server.process.kill()
            eventually(lambda: total(ffns, "peers") == 0)


@pytest.mark.full
def test_one_command_starts_both_roles(long_model, tmp_path):
    with Server(tmp_path, long_model, *ON_CPU) as server:
        assert_answers(long_model, server)
        eventually(lambda: (now := server.status())["ffn"]["tokens"] == now["roles"]["ffn"]["ffn"]["tokens"] > 0)
