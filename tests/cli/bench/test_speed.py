"""The scenarios that the page on performance rests on, on a tiny model. No time is judged here."""

import json
import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fusegraph import kernels
from fusegraph.cli.bench import in_process, local, profile, remote, scenarios, start
from fusegraph.cli.bench.profile import IDLE, ProfileSpan
from tests.cli.bench.test_beam import plot
from tests.server.serving import Server, write_shape

CPU = ["--set=model.weights=Random", "--set=gpu.count=0"]
SHORT = ["--input-tokens=20", "--output-tokens=12", "--repeats=2"]


@pytest.fixture
def model(tmp_path):
    return write_shape(tmp_path / "model", vocab_size=10_000, max_position_embeddings=1024)


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    def draw(*arguments):
        plot(monkeypatch, tmp_path / "results/bench.json", tmp_path / "chart.svg", *arguments)
        return {text.strip() for text in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()}

    return draw


def test_a_kernel_is_charged_from_the_end_of_the_one_before():
    spans = [
        ProfileSpan("_split", 2, 12),
        ProfileSpan("_one_row", 0, 10),
        ProfileSpan("_one_row", 15, 16),
        ProfileSpan("copy", 3, 4),
    ]
    assert profile.charge(spans[:3]) == {"_one_row": 11_000, "_split": 2000, IDLE: 3000}
    beside = profile.charge(spans)
    assert (beside.total(), beside[IDLE]) == (16_000, 3000)


def test_kernels_are_summed_by_part():
    charged = Counter({"nvjet_tst_64x8": 6_000_000, "_few_rows": 2_000_000, "_merge": 1_000_000, "_sample": 4, IDLE: 2})
    assert profile.summary(charged, 2)["parts"] == {
        "products": 4,
        "attention": 0.5,
        "norms, RoPE and SiLU": 0,
        "other": 2e-6,
        IDLE: 1e-6,
    }
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.rglob("*triton.py"))
    named = [name for pattern in profile.PARTS.values() for name in re.match(r"\^_\((.*?)\)", pattern)[1].split("|")]
    assert [name for name in named if f"    _{name}[" not in source] == []


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.full
def test_a_profile_has_the_steps_apart_from_the_prefill(bench, model, monkeypatch, drawn, width):
    monkeypatch.setattr(profile, "charge", lambda spans: Counter(span.name for span in spans for _ in range(1000)))
    table, document = bench(model, *CPU, "-s", f"profile:context=40:batch=2:tokens=4:width={width}")
    (row,) = document["runs"][0]["searches"]["profile"]["rows"]
    products = 4 * 2  # in two layers
    assert [round(1000 * row[phase]["kernels"]["aten::linear"], 6) for phase in ("prefill", "step")] == [products] * 2
    assert f"step at context 40, batch 2: {row['step']['ms']:.3f} ms" in table
    assert {"products", "step, 2 x 40", f"{row['step']['ms']:.2f} ms"} <= drawn()


def test_a_greedy_profile_is_not_bound_by_the_limits_of_beam_search(bench, model):
    tight = "--set=beam.maxWidth=1", "--set=beam.maxSteps=1"
    _, document = bench(model, *CPU, *tight, "-s", "profile:context=4:batch=65:tokens=2")
    (row,) = document["runs"][0]["searches"]["profile"]["rows"]
    assert row["batch"] == 65
    assert "aten::linear" in row["step"]["kernels"]


def test_a_chart_takes_the_named_one_of_several_models(tmp_path, monkeypatch):
    def run(model, ms):
        phase = {"ms": ms, "parts": {"products": ms}}
        row = {"batch": 1, "context": 8, "prefill": phase, "step": phase}
        return {"model": model, "searches": {"profile": {"width": 1, "rows": [row]}}}

    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    results.write_text(json.dumps({"runs": [run("small", 1), run("large", 7)]}))
    with pytest.raises(SystemExit, match=r"has 2 results .* --model"):
        plot(monkeypatch, results, chart)
    plot(monkeypatch, results, chart, "--model", "large")
    assert {"large", "7.00 ms"} <= {text.strip() for text in ElementTree.parse(chart).getroot().itertext()}


@pytest.mark.gpu
def test_on_a_gpu_a_profile_sees_the_kernels_inside_graphs(bench):
    _, document = bench("qwen3-0.6b", "-s", "profile:context=512")
    (row,) = document["runs"][0]["searches"]["profile"]["rows"]
    assert {"_split", "_rms_norm"} <= row["step"]["kernels"].keys()
    assert row["step"]["parts"]["products"] > 0


@pytest.mark.full
def test_a_long_context_is_held_against_a_short_one(bench, model, monkeypatch):
    for module in (scenarios, in_process):
        monkeypatch.setattr(module, "LONG_CONTEXT", 1000)

    def run(target, jobs):
        step = 1e-3 + 1e-6 * len(jobs[0].prompt)  # a microsecond for each token of KV
        return [scenarios.Trace(0, [step * index for index in range(jobs[0].output_tokens)], jobs[0].output_tokens)]

    monkeypatch.setattr(local.LocalTarget, "run", run)
    _, document = bench(model, *CPU, *SHORT, "--set=memory.kvCacheMiB=8", "-s", "long-context")
    (run,) = document["runs"]
    per_token = run["status"]["sessions"]["bytesPerToken"]
    assert run["scenarios"]["long-context"]["kvGBPerSecond"] == pytest.approx(per_token / 1e-6 / 1e9)


@pytest.mark.full
def test_a_curve_in_process(bench, model, drawn):
    table, document = bench(model, *CPU, *SHORT, "-s", "curve:concurrency=1,7")
    rows = document["runs"][0]["comparisons"]["curve"]["rows"]
    assert [(row["concurrency"], list(row["figures"])) for row in rows] == [
        (n, ["ms/token", "tokens/s"]) for n in (1, 7)
    ]
    assert "against" not in table
    assert {"in process", "7"} <= drawn()


@pytest.mark.full
def test_a_peer_gets_the_same_load_and_not_our_key(bench, model, tmp_path, monkeypatch, drawn):
    keys, stream = set(), remote.RemoteTarget.stream
    monkeypatch.setattr(
        remote.RemoteTarget,
        "stream",
        lambda self, session, *rest: (
            keys.add((self.model, session.headers.get("Authorization"))) or stream(self, session, *rest)
        ),
    )
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    settings = [*CPU, "--set=memory.kvCacheMiB=8"]
    with (
        Server(tmp_path, model, *settings, "--set=model.servedName=ours") as ours,
        Server(model, model, *settings, "--set=model.servedName=theirs") as theirs,
    ):
        for _ in range(2):
            arguments = ["--url", ours.ready().url, "--peer", theirs.ready().url, "-s", "curve:concurrency=1,3"]
            table, document = bench(*arguments, *SHORT)
        for server in (ours, theirs):
            assert server.metric("fusegraph_completion_tokens_total") == 2 * 4 * (8 + 12 + 12)
            assert server.metric("fusegraph_cached_prompt_tokens_total") == 0
    assert keys == {("ours", "Bearer ours"), ("theirs", None)}
    rows = document["runs"][0]["comparisons"]["curve"]["rows"]
    assert [(row["arm"], "ratio" in row["figures"]["tokens/s"]) for row in rows] == [
        ("peer", False),
        ("engine", True),
    ] * 2
    assert "against peer" in table
    assert {"$A$", "B"} <= drawn("--labels", "$A$", "B")


@pytest.mark.full
def test_searches_over_http(bench, model):
    table, document = bench(model, *CPU, "-s", "beam-http:width=8:context=40:batch=3:requests=5:repeats=2")
    (run,) = document["runs"]
    result = run["scenarios"]["beam-http, context 40, 3 clients"]
    assert (len(result["samples"]), result["unit"]) == (2, "requests/s")
    assert "the median request takes" in table


@pytest.mark.full
def test_each_pass_of_start_begins_with_an_empty_kernel_cache(bench, model, monkeypatch):
    seen, serving = [], start.serving

    def spy(settings, variables):
        folder = Path(variables["TRITON_CACHE_DIR"])
        seen.append(len(list(folder.iterdir())))
        (folder / "kernel").touch()
        return serving(settings, variables)

    monkeypatch.setattr(start, "serving", spy)
    _, document = bench(model, *CPU, "--set=memory.kvCacheMiB=8", "-s", "start", "--repeats=2")
    assert seen == [0, 1, 0, 1]
    found = document["runs"][0]["scenarios"]
    assert {name: len(each["samples"]) for name, each in found.items()} == {"start-uncached": 2, "start-cached": 2}
