"""The estimate that `fusegraph plan` prints, and that a worker checks before it downloads weights."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fusegraph.cli.bench.shapes import SHAPES, settings_for
from fusegraph.cli.plan import parse_size, print_plan
from fusegraph.core.limits import MIB
from fusegraph.core.manifest import make_settings
from fusegraph.core.request import ModelFiles
from fusegraph.engine import builder
from fusegraph.engine.download.fetch import fetch_configs, fetch_model
from fusegraph.engine.memory.estimate import check_room, estimate, unused
from fusegraph.errors import DoesNotFit, InvalidSettings
from fusegraph.runner.device import MemoryUsage
from fusegraph.runner.graphs.capture_sizes import CaptureSizes
from tests.engine.download.test_fetch import INDEX, hub  # noqa: F401
from tests.engine.test_estimate_on_gpu import settings_of
from tests.support.checkpoints import with_native_head
from tests.support.engines import LIMITS, start

RESULTS = Path(__file__).parents[2] / "docs" / "results"
TUNED_RUNS = (
    "qwen3-0.6b",
    "qwen3-1.7b",
    "qwen3-8b",
    "beam",
    "beam-memory",
    "qwen3.5-27b",
    "qwen3.5-27b-fused",
    "qwen3.5-35b-a3b",
)
H100 = 81079 * MIB


def table(capsys, settings, size="80Gi"):
    print_plan(settings, size)
    return read_table(capsys)


def read_table(capsys):
    roles, *rows = (line.split() for line in capsys.readouterr().out.split("\n\n")[1].splitlines())
    return {
        role: {name: int(cells[at]) for name, *cells in rows if cells[at].isdigit()} for at, role in enumerate(roles)
    }


def recorded_engines(tree):
    if isinstance(tree, dict) and {"settings", "status"} <= tree.keys():
        yield tree["settings"], tree["status"]
    elif isinstance(tree, dict | list):
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from recorded_engines(each)


@pytest.mark.parametrize(("name", "tuned"), [*((name, True) for name in TUNED_RUNS), ("qwen3-8b-features-32", False)])
def test_it_is_within_5_percent_of_what_an_h100_was_recorded_to_hold(name, tuned, tmp_path, monkeypatch):
    monkeypatch.setattr(CaptureSizes, "_mixed_shapes", lambda *_: ())  # the recorded engines captured none
    monkeypatch.setattr("fusegraph.models.parts.gdn.PENDING_TOKENS", 1)  # and had no spare room for pending updates
    engines = list(recorded_engines(json.loads((RESULTS / f"{name}.json").read_text())))
    assert engines
    for spec, status in engines:
        for source in filter(None, (spec["model"], spec.get("mtp", {}).get("draft"))):
            source["uri"] = settings_for(source["uri"], [], tmp_path).model.uri
        spec["memory"] = {"utilizationPercent": 90} | spec.get("memory", {})  # as in those runs
        settings = make_settings(spec | {"limits": status["limits"]})
        card = unused(settings, H100, True)
        card = card if tuned else replace(card, name="A card with no tuned file")
        found = estimate(settings, fetch_configs(settings), "serve", card, True)
        memory = status["memory"]
        pool, recorded_pool = found.parts["kvCacheMiB"] / MIB, memory["kvCacheMiB"] + memory.get("recurrentStateMiB", 0)
        assert found.total / MIB - pool == pytest.approx(memory["usedMiB"] - recorded_pool, rel=0.05)
        block = pool / (found.sizes.blocks + 1)  # a pool has whole blocks, and those runs had whole pages
        assert abs(pool - recorded_pool) < 0.01 * recorded_pool + block


@pytest.mark.parametrize(
    "run", json.loads((RESULTS / "estimate.json").read_text()), ids="{0[shape]}-{0[speculates]}-{0[wide]}".format
)
def test_it_is_within_5_percent_of_a_worker_that_filled_an_h100(run, tmp_path):
    settings = settings_of(run["shape"], run["speculates"], run["wide"], tmp_path)
    found = estimate(settings, fetch_configs(settings), "serve", unused(settings, H100, True), True)
    beside_the_pool = (found.total - found.parts["kvCacheMiB"]) / MIB
    assert beside_the_pool == pytest.approx(run["memory"]["measuredBesideKvMiB"], rel=0.05)


def test_each_part_is_what_an_engine_allocates(tiny, tmp_path):
    model = with_native_head(tiny("qwen3_5_text", vocab_size=40_000), tmp_path)
    spec = {"mtp": {"sampling": "Rejection"}, "beam": {"maxWidth": 256}, "disaggregation": {"prefill": {}}}
    spec |= {"memory": {"kvCacheMiB": 3}, "limits": LIMITS}
    engine, settings = start(model, **spec), make_settings({"model": {"uri": str(model)}} | spec)
    found = estimate(settings, ModelFiles(model), "serve", unused(settings, H100, False), False)
    allocated = engine._reserved.parts | {"logitsMiB": engine._runner.decoder.logits.nbytes}
    parts = {name: size for name, size in found.parts.items() if name != "otherMiB"}
    assert len(parts) == 7
    assert parts == pytest.approx({name: allocated[name] for name in parts}, rel=0.001)


def test_the_status_has_the_estimate_beside_the_measurement(tiny, monkeypatch):
    device = MemoryUsage("CPU", H100, 700 * MIB)
    monkeypatch.setattr(builder, "usage", lambda at: device)
    spec = {"memory": {"kvCacheMiB": 9}, "limits": LIMITS}
    found = estimate(make_settings({"model": {"uri": str(tiny())}} | spec), ModelFiles(tiny()), "serve", device, False)
    assert start(tiny(), **spec).status()["memory"]["estimatedMiB"] == round(found.total / MIB) >= 709


@pytest.mark.parametrize(("shape", "used", "named"), [("qwen3-8b", 75_000, True), ("mixtral-8x7b", 600, False)])
def test_a_refusal_says_so_if_something_else_holds_the_gpu(tmp_path, monkeypatch, shape, used, named):
    monkeypatch.setattr("fusegraph.engine.memory.estimate.choose_device", lambda gpus: torch.device("cuda"))
    monkeypatch.setattr("fusegraph.engine.memory.estimate.usage", lambda at: MemoryUsage("GPU", H100, used * MIB))
    settings = settings_for(shape, [], tmp_path)
    with pytest.raises(DoesNotFit, match="The model does not fit") as refusal:
        check_room(settings, fetch_configs(settings), ["serve"])
    assert (f"{used} of this GPU's 81079 MiB were already in use" in str(refusal.value)) == named


def test_sizing_a_model_does_not_import_torchs_compiler(tmp_path):
    """Arithmetic on the meta device would, and that adds seconds to every start."""
    code = """
import pathlib, sys
from fusegraph.cli.bench.shapes import settings_for
from fusegraph.cli.plan import print_plan
for shape, changes in (
    ("qwen3-8b", ["mtp.draft.uri=qwen3-8b-eagle3"]),
    ("qwen3.5-35b-a3b", ["mtp.method=Native"]),
    ("qwen3-30b-a3b", ["disaggregation.ffn={}"]),
):
    print_plan(settings_for(shape, changes, pathlib.Path(sys.argv[1])), "160Gi")
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).splitlines()[-1].split()
    assert "torch" in modules and not {"torch._dynamo", "sympy"} & set(modules)


@pytest.mark.full
def test_the_command_takes_a_manifest_or_a_model(tmp_path):
    def plan(*arguments, manifest=""):
        command = [sys.executable, "-m", "fusegraph", "plan", *arguments]
        return subprocess.run(command, input=manifest, capture_output=True, text=True, timeout=300)

    model = settings_for("qwen3-8b", [], tmp_path).model.uri
    manifest = {"apiVersion": "fusegraph.dev/v1alpha1", "kind": "InferenceDeployment", "metadata": {"name": "qwen"}}
    manifest["spec"] = {"replicas": 2, "model": {"uri": model}}
    fits = plan("-f", "-", "--gpu-memory", "80Gi", manifest=json.dumps(manifest))
    assert fits.returncode == 0 and re.search(r"weightsMiB +1562\d\n.*It fits", fits.stdout, re.S), fits.stderr
    refused = plan(model, "--gpu-memory", "20Gi", "--set", "limits.maxContextTokens=40960")
    assert refused.returncode == 1
    assert re.fullmatch(r"DoesNotFit: limits.maxContextTokens 40960 does not fit: .* \d+ fits.\n", refused.stderr)
    assert "fusegraph plan MODEL, or fusegraph plan -f FILE" in plan("--gpu-memory", "80Gi").stderr


def test_the_roles_share_out_the_weights(capsys, tmp_path):
    def plan(*overrides):
        return table(capsys, settings_for("qwen3-30b-a3b", overrides, tmp_path))

    whole = plan()["serve"]
    split = plan("disaggregation.ffn.attentionPerFfn=2", "disaggregation.prefill.checksums=true")
    assert list(split) == ["serve", "prefill", "ffn"]
    assert split["serve"]["weightsMiB"] + split["ffn"]["weightsMiB"] == pytest.approx(whole["weightsMiB"], abs=1)
    assert split["prefill"]["weightsMiB"] == whole["weightsMiB"] == round(2 * 30_532_122_624 / MIB)
    assert "kvCacheMiB" not in split["ffn"]
    assert split["serve"]["kv.totalTokens"] > 4 * whole["kv.totalTokens"]
    for column in split.values():
        parts = [size for name, size in column.items() if name.endswith("MiB") and name[:5] not in ("estim", "total")]
        assert sum(parts) == pytest.approx(column["estimatedMiB"], abs=4)
        assert column["estimatedMiB"] < 0.96 * column["totalMiB"]


def test_the_adapters_slots_are_a_row_of_the_sum(capsys, tmp_path):
    plan = table(capsys, settings_for("qwen3-8b", ["adapters.maxLoaded=1"], tmp_path))["serve"]
    parts = [size for name, size in plan.items() if name.endswith("MiB") and name[:5] not in ("estim", "total")]
    assert plan["adaptersMiB"] == 83 and sum(parts) == pytest.approx(plan["estimatedMiB"], abs=4)


@pytest.mark.parametrize(("shape", "vllm_tokens"), [("qwen3-30b-a3b", 188_416), ("qwen3.5-27b", 282_089)])
def test_by_default_an_h100_holds_nine_tenths_of_the_tokens_that_vllm_was_recorded_to(
    shape, vllm_tokens, capsys, tmp_path
):
    plan = table(capsys, settings_for(shape, ["limits.maxContextTokens=16384"], tmp_path), "81079Mi")["serve"]
    assert plan["kv.totalTokens"] >= 0.9 * vllm_tokens
    assert plan["limits.maxBatchSize"] == 256 and plan["totalMiB"] - plan["estimatedMiB"] > 3000


def test_32000_tokens_of_gemma_4_take_only_the_window_in_its_sliding_layers(capsys, tmp_path):
    plan = table(capsys, settings_for("gemma-4-26b-a4b", ["limits.maxContextTokens=32000"], tmp_path))["serve"]
    full, sliding = 5 * 2 * 2 * 512 * 2, 25 * 2 * 8 * 256 * 2  # layers, keys and values, heads, their size, bytes
    assert plan["kv.sequenceMiB"] == pytest.approx((32_000 * full + (1024 + 32) * sliding) / MIB, abs=1)
    assert plan["kv.totalTokens"] == pytest.approx(32_000 * plan["kvCacheMiB"] / plan["kv.sequenceMiB"], rel=0.002)


def test_a_model_too_large_for_one_gpu_fits_on_two(capsys, tmp_path):
    with pytest.raises(DoesNotFit, match=r"^The model does not fit.* With gpu.count 2 it fits.$"):
        print_plan(settings_for("qwen3-30b-a3b", [], tmp_path), "40Gi")
    assert table(capsys, settings_for("qwen3-30b-a3b", ["gpu.count=2"], tmp_path), "40Gi")["serve"]["weightsMiB"] < 3e4
    with pytest.raises(InvalidSettings, match="These sizes do: 1, 2, 4, 8"):
        print_plan(settings_for("qwen3-30b-a3b", ["gpu.count=3"], tmp_path), "40Gi")


def test_a_plan_says_what_it_lowered(capsys, tmp_path):
    def verdict(size, *overrides):
        print_plan(settings_for("qwen3-8b", overrides, tmp_path), size)
        _, rows, words = capsys.readouterr().out.split("\n\n")
        return int(re.search(r"maxContextTokens +(\d+)", rows)[1]), words

    assert verdict("80Gi") == (40960, "It fits.\n")
    context, words = verdict("24Gi")
    assert words.startswith(f"It fits only with lower limits:\n  limits.maxContextTokens from 40960 to {context}\n")
    assert verdict("24Gi", f"limits.maxContextTokens={context}") == (context, "It fits.\n")
    words = verdict("24Gi", "disaggregation.prefill={}")[1]
    assert re.findall(r"(\w+): limits.maxContextTokens from 40960", words) == ["serve", "prefill"]


def test_a_role_that_does_not_fit_is_told_a_value_that_does(capsys, tmp_path):
    def settings(width):
        overrides = [f"beam.maxWidth={width}", "beam.maxRequests=8", "disaggregation.prefill.checksums=true"]
        return settings_for("qwen3-8b", overrides, tmp_path)

    with pytest.raises(DoesNotFit, match=r"^serve: beam.maxWidth 4096 does not fit") as refusal:
        print_plan(settings(4096), "24Gi")
    assert list(read_table(capsys)) == ["prefill"]
    widest = int(re.search(r"maxWidth (\d+) fits", str(refusal.value))[1])
    assert list(table(capsys, settings(widest), "24Gi")) == ["serve", "prefill"]


@pytest.mark.parametrize(
    ("role", "size", "given", "named"),
    [
        ("serve", 22, ["beam.maxWidth=4096", "limits.maxContextTokens=40960", "beam.maxSteps=16"], 2),
        ("ffn", 13, ["disaggregation.ffn.attentionPerFfn=16"], 1),
        ("ffn", 13, ["disaggregation.ffn.attentionPerFfn=16", "limits.maxBatchSize=512", "mtp.maxSteps=7"], 2),
    ],
)
def test_as_many_fields_are_named_as_must_be_lowered(role, size, given, named, tmp_path):
    def attempt(*overrides):
        settings = settings_for("qwen3-8b", [*given, *overrides], tmp_path)
        estimate(settings, fetch_configs(settings), role, unused(settings, size << 30, True), True)

    with pytest.raises(DoesNotFit) as refusal:
        attempt()
    advice = re.findall(r"([\w.]+) (\d+)", str(refusal.value).split(". ")[-1])
    assert len(advice) == named
    attempt(*(f"{name}={value}" for name, value in advice))
    with pytest.raises(DoesNotFit):
        attempt(*(f"{name}={int(value) + 1}" for name, value in advice))


def test_sizes_as_people_type_them():
    assert {parse_size(each) for each in ("80Gi", "80GiB", "80 gi", "81920Mi", "0.078125Ti")} == {80 << 30}
    assert parse_size("80G") == parse_size("80GB") == 80 * 10**9
    for typed in ("80", "", "Gi", "-1Gi", "0Gi", "80Qi", "9" * 400 + "Gi"):
        with pytest.raises(InvalidSettings, match=r"--gpu-memory is .* such as 80Gi"):
            parse_size(typed)


def from_hub(*overrides):
    return make_settings({"model": {"uri": "hf://org/model"}, "gpu": {"count": 0}}, overrides)


def test_a_plan_downloads_no_weights_and_finds_a_native_head_in_the_index(hub, capsys):  # noqa: F811
    hub.files["config.json"] = json.dumps(SHAPES["qwen3.5-27b"]).encode()
    assert "draftWeightsMiB" not in table(capsys, from_hub("gpu.count=1", "mtp.steps=3"))["serve"]
    hub.files[INDEX] = json.dumps({"weight_map": {"mtp.fc.weight": "a.safetensors"}}).encode()
    assert table(capsys, from_hub("gpu.count=1", "mtp.steps=3"))["serve"]["draftWeightsMiB"] > 500
    assert not any(name.endswith(".safetensors") for name in hub.sent)


def test_what_does_not_fit_is_refused_before_its_weights_are_downloaded(hub):  # noqa: F811
    with pytest.raises(DoesNotFit, match=r"memory.kvCacheMiB 99999999 does not fit: .* memory.kvCacheMiB \d+ fits"):
        fetch_model(from_hub("memory.kvCacheMiB=99999999"))
    with pytest.raises(InvalidSettings, match="These sizes do"):
        fetch_model(from_hub("tensorParallel=4"))
    split = from_hub("memory.kvCacheMiB=99999999", "disaggregation.ffn.attentionPerFfn=1")
    with pytest.raises(DoesNotFit):
        fetch_model(split, role="serve")
    assert "a.safetensors" not in hub.sent
    assert (fetch_model(split, role="ffn").target / "a.safetensors").exists()


def test_a_model_that_fits_only_in_fp8(tmp_path, capsys):
    with pytest.raises(DoesNotFit):
        print_plan(settings_for("qwen3-30b-a3b", [], tmp_path), "48Gi")
    capsys.readouterr()
    print_plan(settings_for("qwen3-30b-a3b", ["model.quantization=FP8"], tmp_path), "48Gi")
    assert re.search(r"qwen3-30b-a3b in FP8\n.*weightsMiB +29[78]\d\d\n.*It fits", capsys.readouterr().out, re.S)
