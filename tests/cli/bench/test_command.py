"""`fusegraph bench` from end to end, on a tiny model. No time is judged here."""

import json
import socket

import pytest

from fusegraph.cli.bench.shapes import HEADS, SHAPES
from fusegraph.engine.engine import Engine
from fusegraph.errors import FusegraphError, InvalidSettings
from fusegraph.text.output import Answer
from tests.server.serving import Server, write_shape

SHORT = ["--input-tokens=20", "--output-tokens=12", "--repeats=2"]
RANDOM = ["--set=model.weights=Random", "--set=memory.kvCacheMiB=8", "--set=limits.maxBatchSize=32"]


@pytest.fixture
def model(tmp_path):
    return write_shape(tmp_path / "[bold]model", vocab_size=10_000, max_position_embeddings=1024)


@pytest.mark.full
def test_the_engine_is_measured_beside_transformers(bench, model):
    scenarios = "decode,throughput,first-token-512,first-token-4096"
    table, document = bench(model, *SHORT, *RANDOM, "--set=gpu.count=0", "-s", scenarios)

    (run,) = document["runs"]
    decode = run["scenarios"]["decode"]
    assert list(run["scenarios"]) == scenarios.split(",")
    assert (len(decode["samples"]), len(decode["baseline"]["samples"])) == (2, 2)
    assert f"{decode['overBaseline']:.2f} x transformers generate" in table
    assert "[bold]model" in table
    assert run["scenarios"]["throughput"]["load"] == "32 x 20 in, 12 out"
    assert run["scenarios"]["first-token-4096"]["skipped"] == "needs a context of 4097 tokens, not 1024"
    assert run["status"]["limits"]["maxBatchSize"] == 32
    assert {"python", "torch", "transformers"} <= document["versions"].keys()
    assert document["hardware"]["cores"] >= 1


@pytest.mark.full
def test_rounds_report_how_much_was_drafted(bench, model):
    draft = [f"--set=mtp.draft.uri={model}", "--set=mtp.steps=2", "--set=gpu.count=0"]
    _, document = bench(model, *SHORT, *RANDOM, *draft, "-s", "round", "-s", "round-32", "--no-baseline")
    results = document["runs"][0]["scenarios"]
    assert list(results) == ["round", "round-32"]
    for result in results.values():
        assert "baseline" not in result
        assert 1.5 < result["speculation"]["draftedPerRound"] <= result["speculation"]["steps"] == 2


@pytest.mark.full
def test_a_server_gets_the_load_that_the_table_states(bench, model, tmp_path):
    with Server(tmp_path, model, *RANDOM, "--set=gpu.count=0", "--set=model.servedName=tiny") as server:
        _, document = bench("--url", f"{server.ready().url}/v1", *SHORT, "-s", "throughput")
        assert server.metric("fusegraph_completion_tokens_total") == 32 * (8 + 12 + 12)  # with the warm-up
        assert server.metric("fusegraph_prompt_tokens_total") == 32 * 20 * 3
        assert server.metric("fusegraph_cached_prompt_tokens_total") == 0
        with pytest.raises(FusegraphError, match=r"answered 404.*not served here"):
            bench("other", "--url", server.url, *SHORT, "-s", "decode")
    assert (document["runs"][0]["model"], document["runs"][0]["status"]["stage"]) == ("tiny", "Serving")


def test_a_server_that_is_not_there_is_named(bench):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(FusegraphError, match=r"No answer from http://127\.0\.0\.1"):
            bench("--url", f"127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.gpu
def test_on_a_gpu_the_baseline_is_the_graph_of_matrices(bench):
    _, document = bench("qwen3-0.6b", *SHORT, "-s", "decode", "--set=limits.maxBatchSize=2")
    (run,) = document["runs"]
    assert run["scenarios"]["decode"]["baseline"]["name"] == "cuBLAS matrices only"
    assert document["hardware"]["gpu"]["name"] == run["status"]["memory"]["device"]


TINY_LOAD = ["--set=model.weights=Random", "--set=gpu.count=0", "--input-tokens=20", "--output-tokens=12"]


@pytest.mark.full
def test_comparisons_share_their_engines_and_size_them_to_the_load(bench, model, started):
    scenarios = ["-s", "round-cost", "-s", "features:repeats=1", "-s", "sweep:concurrency=1,5:output-tokens=30"]
    table, document = bench(model, *TINY_LOAD, f"--set=mtp.draft.uri={model}", "--concurrency=1,3", *scenarios)

    engines = [(each.mtp and each.mtp.adaptive, each.limits.max_batch_size) for each in started]
    assert engines == [(False, 3), (None, 5), (True, 5)]
    cost, features, sweep = document["runs"][0]["comparisons"].values()
    assert "mtp" not in cost["engines"]["reference"]["status"]
    assert [row["speculation"]["draftedInFull"] for row in cost["rows"][1::2] + features["rows"]] == [True] * 18
    assert f"{cost['rows'][1]['figures']['ms/round']['ratio'] - 1:+.1%}" in table
    assert sweep["load"] == "20 in, 30 out, 3 runs"
    assert [engine["status"]["kv"]["preemptions"] for engine in sweep["engines"].values()] == [0, 0]


@pytest.mark.full
def test_sessions_and_follow_up_turns(bench, model, monkeypatch):
    reused, add = [], Answer.add

    def spy(answer, output):
        reused.extend([output.cached_tokens] if output.finish and len(answer.tokens) else [])
        return add(answer, output)

    monkeypatch.setattr(Answer, "add", spy)
    table, document = bench(model, *TINY_LOAD, "-s", "sessions:concurrency=20", "-s", "follow-up:history-tokens=100")
    sessions, follow_up = document["runs"][0]["comparisons"].values()
    assert sessions["engines"]["engine"]["status"]["sessions"]["open"] == 20
    assert [row["arm"] for row in follow_up["rows"]] == ["uncached", "prefix-cache", "session"]
    assert reused[-3:] == [0, 96, 100]
    assert "100 of history, 20 in" in table


@pytest.mark.full
@pytest.mark.parametrize(("suffix", "method"), [("eagle3", "Eagle"), ("dflash", "DFlash"), ("dspark", "DSpark")])
def test_a_heads_shape_is_named_like_a_models(bench, monkeypatch, suffix, method):
    small = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 8, "head_dim": 8, "vocab_size": 33_000}
    target = SHAPES["qwen3-0.6b"] | small | {"bos_token_id": 1, "eos_token_id": 2}
    monkeypatch.setitem(SHAPES, "small", target)
    head = f"small-{suffix}"
    monkeypatch.setitem(SHAPES, head, HEADS[suffix](target))
    _, document = bench("small", *TINY_LOAD, f"--set=mtp.draft.uri={head}", "-s", "round-cost:concurrency=2")

    cost = document["runs"][0]["comparisons"]["round-cost"]
    engine = cost["engines"]["engine"]
    assert (engine["status"]["mtp"]["method"], engine["settings"]["mtp"]["draft"]["uri"]) == (method, head)
    assert "fusegraph-bench-" not in str(engine["settings"])  # the shapes' temporary folder
    assert cost["rows"][1]["speculation"]["draftedInFull"]


@pytest.mark.full
def test_a_closed_loop_holds_one_setting_against_another(bench, model, started, monkeypatch):
    batches, step = [], Engine.step
    monkeypatch.setattr(
        Engine, "step", lambda self: batches.append(sum(self.status()["requests"].values())) or step(self)
    )
    options = [f"--set=mtp.draft.uri={model}", "--against=graphs.mode=Separate", "--concurrency=1,2", "--repeats=2"]
    table, document = bench(model, *TINY_LOAD, *options, "-s", "closed-loop", "--set=limits.maxBatchSize=8")

    assert [(each.graphs.mode, each.mtp.adaptive) for each in started] == [("Fused", False), ("Separate", False)]
    assert max(batches) == 2
    means = document["runs"][0]["comparisons"]["closed-loop"]["geometricMean"]
    assert [len(means[unit]["interval"]) for unit in ("ms/token", "tokens/s")] == [2, 2]
    assert "2 requests a client, 2 runs, against graphs.mode=Separate" in table


@pytest.mark.full
def test_real_prompts_give_tokens_a_round_and_are_never_found_cached(bench, model, tmp_path, monkeypatch):
    cached, add = [], Answer.add
    monkeypatch.setattr(Answer, "add", lambda self, output: cached.append(output.cached_tokens) or add(self, output))
    file = tmp_path / "prompts.jsonl"
    file.write_text("".join(json.dumps({"prompt": f"{n}" * 40 + "ab" * 9}) + "\n" for n in range(5)))
    options = [f"--set=mtp.draft.uri={model}", "--concurrency=1,2", "--requests=1", "--repeats=2"]
    table, document = bench(model, *TINY_LOAD, *options, "--prompts", file)

    found = document["runs"][0]["comparisons"][f"prompts {file}"]["acceptance"]
    assert f"{found['tokensPerRound']:.2f} tokens a round at 3 steps over 5 prompts" in table
    assert not any(cached[-100:])


@pytest.mark.full
def test_suffix_drafting_never_copies_an_earlier_run_s_answers(bench, model, tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text(json.dumps({"prompt": "1 2 3"}))
    options = ["--set=mtp.method=Ngram", "--set=mtp.adaptive=false", "--concurrency=1", "--repeats=2"]
    _, document = bench(model, *TINY_LOAD, *options, "--prompts", file)

    result = document["runs"][0]["comparisons"][f"prompts {file}"]
    assert result["rows"][1]["speculation"]["tokensPerRound"] == result["acceptance"]["tokensPerRound"] < 2


def test_rounds_that_do_not_draft_in_full_fail_the_command_but_keep_the_file(bench, model, tmp_path):
    with pytest.raises(FusegraphError, match="round-cost, engine at concurrency 1: Not every round drafted in full"):
        bench(model, *TINY_LOAD, "--set=mtp.method=Ngram", "-s", "round-cost:concurrency=1")
    (run,) = json.loads((tmp_path / "results" / "bench.json").read_text())["runs"]
    assert run["comparisons"]["round-cost"]["rows"][1]["speculation"]["draftedInFull"] is False


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-s", "sweep"], "two engines with the same settings"),
        (["-s", "sweep:length=3"], "no option 'length'"),
        (["-s", "sweep", "--concurrency=1,x"], "concurrency is 'x'"),
        (["-s", "sweep:output-tokens=1"], "2 or more"),
        (["-s", "features:requests=2"], "no option requests"),
        (["-s", "features,features"], "given twice"),
        (["-s", "decode:repeats=2"], "take options after a colon"),
        (["-s", "prompts"], "--prompts FILE"),
        (["--against=graphs.mode=Eager"], "need one of the scenarios"),
        (["-s", "features", "--set=limits.maxBatchSize=4"], "concurrency of 32, but limits.maxBatchSize is 4"),
        (["-s", "features", "--set=mtp.draft.uri=qwen3-8b-eagle3"], "a shape with no weights"),
        (["-s", "decode", "--set=disaggregation.ffn.attentionPerFfn=2"], "bench without --url runs a single engine"),
        (["-s", "sweep", "--url=http://127.0.0.1:1"], "cannot go with --url"),
        (["-s", "soak", "--url=http://127.0.0.1:1"], "soak starts a server of its own"),
        (["-s", "start", "--url=http://127.0.0.1:1"], "start starts a server of its own"),
        (["-s", "curve", "--peer=http://127.0.0.1:1"], "Name that with --url"),
        (["--url=http://127.0.0.1:1", "--peer=http://127.0.0.1:1"], "needs the scenario curve"),
        (["-s", "curve", "--url=http://127.0.0.1:1", "--against=mtp=null"], "Use --peer"),
        (["-s", "profile:tokens=1"], "2 tokens or more"),
        (["-s", "soak:clients=0"], "clients is '0'"),
        (["-s", "http", "--against=mtp=null"], "Leave --against out"),
    ],
)
def test_a_comparison_that_cannot_run_is_refused_before_an_engine_starts(bench, model, started, arguments, cause):
    with pytest.raises(InvalidSettings, match=cause):
        bench(model, *arguments)
    assert not started


@pytest.mark.full
def test_a_quantized_model_is_measured_without_the_baseline(bench, model):
    _, document = bench(model, *SHORT, *RANDOM, "--set=gpu.count=0", "--set=model.quantization=FP8", "-s", "decode")
    assert "baseline" not in document["runs"][0]["scenarios"]["decode"]
