"""`fusegraph tune`. Without a GPU it runs in Triton's interpreter, so no time is judged here."""

import json
import math
import pickle
from copy import deepcopy

import pytest
import torch
from typer.testing import CliRunner

from fusegraph.cli.main import app
from fusegraph.cli.tune import attention, delta, experts, gemm, quantized, run
from fusegraph.cli.tune.timing import card
from fusegraph.errors import FusegraphError, InvalidSettings
from fusegraph.kernels import tuning
from fusegraph.kernels.tuning import ExpertGemm, Gemm, files
from fusegraph.models.registry import read_config
from tests.server.serving import write_shape


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Runs the command, and returns what an engine would then find."""
    monkeypatch.setenv("FUSEGRAPH_TUNED_DIR", str(tmp_path / "tuned"))

    def command(*arguments):
        result = CliRunner().invoke(app, ["tune", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        (path,) = (path for path in tuning.of_card.__wrapped__(card()).files if path.startswith(str(tmp_path)))
        return files.refined_by(tuning.UNTUNED, tmp_path / path)

    return command


@pytest.mark.full
def test_each_run_adds_to_the_file_that_the_engine_finds(tune, tmp_path, monkeypatch):
    monkeypatch.setattr(gemm, "TILES", gemm.TILES[::10])
    monkeypatch.setattr(attention, "TILES", {kind: tiles[:2] for kind, tiles in attention.TILES.items()})
    model = write_shape(tmp_path / "model", hidden_size=16, intermediate_size=32, num_attention_heads=2, head_dim=8)
    tune(model, "--only", "gemm", "--rows", "1")
    found = tune(model, "--rows", "16")
    shapes = [
        (48, 16, False),
        (16, 16, False),
        (32, 16, True),
        (64, 16, False),
        (16, 32, False),
        (read_config(model).vocab_size, 16, False),
    ]
    assert found.tiles.keys() == {Gemm(rows, *shape) for rows in (1, 16) for shape in shapes}
    assert {load[:2] for load in found.attention} == {(kind, 8) for kind in ("prefill", "beams", "decode")}


@pytest.mark.full
@pytest.mark.parametrize(("family", "sizes"), [("gemma4_text", {16, 32}), ("deepseek_v3", {40})])
def test_each_attention_of_a_model_is_tuned(tune, tiny, monkeypatch, family, sizes):
    monkeypatch.setattr(attention, "INTERPRETED_SIZES", [("decode", 1, 1, (20,))])
    monkeypatch.setattr(attention, "WIDE_HEAD", 16)
    monkeypatch.setattr(attention, "TILES", {kind: tiles[:1] for kind, tiles in attention.TILES.items()})
    found = tune(tiny(family), "--only", "attention")
    assert {load.head_dim: tile.pairs for load, tile in found.attention.items()} == {
        size: 16 if size > 16 else 32 for size in sizes
    }


@pytest.mark.full
def test_the_experts_are_tuned_and_a_wrong_tile_ends_the_run(tune, tiny, monkeypatch):
    monkeypatch.setattr(experts, "TOKENS", (1, 16))
    model = tiny("qwen3_moe")
    found = tune(model, "--only", "experts")
    sizes = [(24, 48, True), (48, 24, False)]
    assert found.experts.keys() == {ExpertGemm(6, *size, pairs) for size in sizes for pairs in (2, 32)}
    for compilation in experts.compilations(experts.loads([read_config(model)]))[::8]:
        pickle.loads(pickle.dumps(compilation))()

    multiply = experts.multiply
    monkeypatch.setattr(experts, "multiply", lambda *arguments: multiply(*arguments).roll(1, 0))
    with pytest.raises(FusegraphError, match=r"ExpertTile.* is wrong"):
        tune(model, "--only", "experts")


@pytest.mark.full
def test_the_delta_rule_is_tuned_and_a_wrong_state_ends_the_run(tune, tiny, monkeypatch):
    monkeypatch.setattr(delta, "CHUNK_TILES", delta.CHUNK_TILES[-1:])
    monkeypatch.setattr(delta, "ROUND_TILES", delta.ROUND_TILES[:1])
    model = tiny("qwen3_5_text")
    loads, found = delta.loads([read_config(model)]), tune(model, "--only", "delta")
    assert found.delta_prefill.keys() == found.delta_round.keys() == {loads[0].key}
    for compilation in delta.compilations(loads):
        pickle.loads(pickle.dumps(compilation))()

    def forgetful(qkv, gates, state, view, rule=delta.delta_rule):
        return rule(qkv, gates, deepcopy(state), view)

    monkeypatch.setattr(delta, "delta_rule", forgetful)
    with pytest.raises(FusegraphError, match=r"ChunkTile.* is wrong"):
        tune(model, "--only", "delta")


def test_attention_is_tuned_for_each_size_of_head_whose_candidates_can_run(tune, monkeypatch):
    def head_sizes(model):
        return {load.head_dim for load in attention.loads([run._config_of(model, ())])}

    assert [head_sizes(model) for model in ("qwen3.5-27b", "gemma-4-31b", "deepseek-v2-lite")] == [
        {256},
        {256, 512},
        {576},
    ]
    monkeypatch.setattr(attention._Trial, "__init__", lambda *_: None)
    monkeypatch.setattr(attention._Trial, "time", lambda *_: math.inf)
    monkeypatch.setattr(run, "_compile", lambda _: None)
    assert tune("qwen3-0.6b", "--only", "attention").attention == {}


def test_what_cannot_work_is_refused_before_any_measurement(tune, tmp_path, monkeypatch):
    with pytest.raises(InvalidSettings, match="--rows is '1,20', but takes some of 1,16,32"):
        tune("qwen3-0.6b", "--rows", "1,20")
    with pytest.raises(InvalidSettings, match="no kernels of the kind experts"):
        tune("qwen3-0.6b", "--only", "experts")
    (tmp_path / "file").touch()
    with pytest.raises(InvalidSettings, match=r"Cannot write .*Name another place with --folder"):
        tune("qwen3-0.6b", "--folder", tmp_path / "file")
    monkeypatch.setattr(run, "ON_GPU", True)
    monkeypatch.setattr(run, "choose_device", lambda gpus: torch.device("cpu"))
    with pytest.raises(InvalidSettings, match="measures a GPU, and none was found"):
        tune("qwen3-0.6b")


def test_dependent_launch_is_judged_by_every_gemm_and_not_by_the_longest():
    def found(*times):
        return [{"microseconds": {"chosen": chosen, "unchained": unchained}} for chosen, unchained in times]

    assert gemm.chaining_pays(found((4, 6), (15, 18), (2000, 1900)))
    assert not gemm.chaining_pays(found((6, 4), (18, 15), (1900, 2000)))
    for path in files.SHIPPED.glob("*.json"):
        content = json.loads(path.read_text())
        assert content["dependentLaunch"] == gemm.chaining_pays(content["products"])


@pytest.mark.full
def test_quantized_gemms_are_tuned_and_a_wrong_tile_ends_the_run(tune, tiny, monkeypatch):
    monkeypatch.setattr(quantized, "TOKENS", (4,))
    monkeypatch.setattr(quantized, "WEIGHT_ONLY", {16: quantized.WEIGHT_ONLY[16][-1:]})
    model = tiny("qwen3_moe", mlp_only_layers=[0], num_experts=2)
    arguments = model, "--only", "quantized", "--rows", "16", "--set", "model.quantization=FP8"
    found = tune(*arguments)
    dense = {(0, 160, 48, False, 16), (0, 48, 96, False, 16), (0, 160, 48, True, 16), (0, 48, 80, False, 16)}
    assert {load[1:] for load in found.quantized} == dense | {(2, 48, 48, True, 8), (2, 48, 24, False, 8)}
    load, tile = next(each for each in found.quantized.items() if each[0].tokens == 16)
    assert [found.quantized_tile(load._replace(tokens=tokens)) for tokens in (1, 16, 17)] == [tile, tile, None]
    pickle.loads(pickle.dumps(quantized.compilations(quantized.loads([read_config(model, "FP8")], [1]))[0]))()

    project = quantized.project
    monkeypatch.setattr(quantized, "project", lambda *arguments: project(*arguments).roll(1, 1))
    with pytest.raises(FusegraphError, match=r"QuantizedTile.* is wrong"):
        tune(*arguments)
