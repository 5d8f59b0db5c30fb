"""The scenarios beam and beam-memory on a tiny model, and their chart. No time is judged here."""

import json
import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from fusegraph.cli.bench import local
from fusegraph.cli.bench.items import code_ranges, draw_items
from fusegraph.cli.bench.searcher import Searcher
from fusegraph.cli.bench.shapes import SHAPES
from fusegraph.engine.builder import build_engine
from fusegraph.errors import DoesNotFit, FusegraphError, InvalidSettings
from fusegraph.kernels.ops import REFERENCE
from fusegraph.runner.device import Platform
from tests.server.serving import write_shape
from tests.support.tape import TapeBackend

PLOT = Path(__file__).parents[3] / "scripts/plot.py"
CPU = ["--set=model.weights=Random", "--set=gpu.count=0"]
SPEED = "beam:width=8:context=20,40:batch=1,3:items=500:codes=10:repeats=2"
MEMORY = "beam-memory:width=32:context=40:batch=1,2"


@pytest.fixture
def model(tmp_path):
    return write_shape(tmp_path / "model", vocab_size=10_000, max_position_embeddings=256)


@pytest.fixture
def searches(monkeypatch):
    """Each batch of searches that runs: its sampling, and what came of it."""
    seen, search = [], Searcher.search

    def record(self, prompts, sampling):
        seen.append((sampling, search(self, prompts, sampling)))
        return seen[-1][1]

    monkeypatch.setattr(Searcher, "search", record)
    return seen


def result_of(document, name):
    (run,) = document["runs"]
    return run["searches"][name]


def plot(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["plot.py", *map(str, arguments)])
    runpy.run_path(str(PLOT), run_name="__main__")


def test_one_engine_times_every_cell_with_a_catalog_and_without_in_turn(bench, model, started, searches):
    table, document = bench(model, *CPU, "-s", SPEED)

    (settings,) = started
    assert (settings.limits.max_prefill_tokens, settings.limits.max_batch_size, settings.beam.max_width) == (120, 3, 8)
    result = result_of(document, "beam")
    cells = [(row["context"], row["batch"], row["together"]) for row in result["rows"]]
    assert cells == [(20, 1, 1), (20, 3, 3), (40, 1, 1), (40, 3, 3)]
    assert [sampling.beam.catalog for sampling, _ in searches] == [1, None] * 4 + [None, 1] * 4 + [1, None] * 4
    assert result["engine"]["status"]["kv"]["preemptions"] == 0

    plain, catalog = (result["rows"][-1][arm] for arm in ("plain", "catalog"))
    assert plain["decode"]["samples"] == [searches[index][1].decode_ms for index in (14, 23)]
    assert np.allclose(plain["total"]["samples"], np.add(plain["prefill"]["samples"], plain["decode"]["samples"]))
    ratios = np.divide(catalog["decode"]["samples"], plain["decode"]["samples"])
    assert catalog["decode"]["ratio"] == pytest.approx(np.sqrt(ratios.prod()))
    assert f"{catalog['decode']['ratio'] - 1:+.1%} [" in table

    assert "500 items of the ids 9970-9979, 9980-9989, 9990-9999" in table
    items = draw_items(500, [range(first, last + 1) for first, last in result["catalog"]["idRanges"]]).tolist()
    for sampling, searched in searches:
        found = {beam.tokens in items for output in searched.outputs for beam in output.beams}
        assert found == {sampling.beam.catalog is not None}


def test_searches_that_a_users_limit_keeps_apart_are_marked(bench, model):
    scenario = "beam:width=4:context=64:batch=2:items=0"
    table, document = bench(model, *CPU, "-s", scenario, "--repeats=1", "--set=limits.maxPrefillTokens=16")
    assert "2 (1 together)" in table
    assert "catalog" not in result_of(document, "beam")["rows"][0]


def test_a_hit_in_the_prefix_cache_fails_the_command(bench, model, monkeypatch):
    monkeypatch.setattr(Searcher, "prompts", lambda self, batch, context: [[7] * context] * batch)
    with pytest.raises(FusegraphError, match="came from the prefix cache"):
        bench(model, *CPU, "-s", SPEED)


@pytest.mark.full
def test_memory_is_reported_and_drawn_for_each_setting_that_fits(bench, model, tmp_path, monkeypatch):
    def build_with_graphs(settings, files, progress):
        if not (settings.graphs.share_pool or settings.graphs.share_logits):
            raise DoesNotFit("No room.")
        tape = TapeBackend()
        return build_engine(
            settings, files, progress, Platform(torch.device("cpu"), REFERENCE.map(tape.kernel), tape, True)
        )

    monkeypatch.setattr(local, "build_engine", build_with_graphs)
    table, document = bench(model, *CPU, "-s", MEMORY, "--set=limits.maxPrefillTokens=32")

    *rows, last = result_of(document, "beam-memory")["rows"]
    assert [(row["sharePool"], row["shareLogits"]) for row in rows] == [(True, True), (True, False), (False, True)]
    assert last == {"sharePool": False, "shareLogits": False, "doesNotFit": "No room."}
    assert "DOES NOT FIT" in table
    assert rows[0]["logitsMiB"] < rows[1]["logitsMiB"]
    for row in rows:
        status = row["engine"]["status"]
        assert (row["together"], status["beam"]["searches"], status["graphs"]["replayPercent"]) == (2, 6, 100)
        parts = sum(status["memory"][part] for part in ("graphPoolMiB", "logitsMiB", "beamMiB"))
        assert row["beyondWeightsAndKvMiB"] == parts - status["beam"]["kvMiB"]

    plot(monkeypatch, tmp_path / "results/bench.json", tmp_path / "chart.svg")
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()}
    assert {"both shared", "does not fit", *(f"{row['beyondWeightsAndKvMiB']} MiB" for row in rows)} <= texts


def test_a_sharing_that_the_user_sets_is_not_varied(bench, model, started):
    table, _ = bench(model, *CPU, "-s", MEMORY, "--set=graphs.shareLogits=false")
    assert table.count("no graphs") == 2
    assert [(each.graphs.share_pool, each.graphs.share_logits) for each in started] == [(True, False), (False, False)]


@pytest.mark.parametrize(("content", "cause"), [(json.dumps({"runs": [{}]}), "has 0 results"), ("[", "is not what")])
def test_the_chart_names_a_file_that_it_cannot_draw(tmp_path, monkeypatch, content, cause):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(SystemExit, match=f"other.json {cause}"):
        plot(monkeypatch, tmp_path / "other.json", tmp_path / "chart.svg")


@pytest.mark.parametrize(("count", "tokens", "codes"), [(64, 3, 4), (1000, 9, 1024)])
def test_items_are_all_different_and_keep_to_their_ranges(count, tokens, codes):
    ranges = code_ranges(tokens, codes, 10_000, [9990, 9995])
    items = draw_items(count, ranges).tolist()
    assert len({tuple(item) for item in items}) == count
    assert all(token in allowed for item in items for token, allowed in zip(item, ranges, strict=True))
    assert len({token for each in ranges for token in each} - {9990, 9995}) == tokens * codes


def test_the_catalog_of_the_published_shapes_lies_below_their_end_token():
    shape = SHAPES["qwen3-1.7b"]
    ranges = code_ranges(3, 1024, shape["vocab_size"], [shape["eos_token_id"]])
    assert (ranges[0][0], ranges[-1][-1]) == (148_573, 151_644)
    with pytest.raises(InvalidSettings, match="no room for 3 ranges of 1024"):
        code_ranges(3, 1024, 3000, [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-s", "beam:batch=1,0"], "batch is '0'"),
        (["-s", "beam:width=8,16"], "width is '8,16'"),
        (["-s", "beam:width=5000"], "beam.maxWidth is 5000"),
        (["-s", "beam:codes=10"], "make 1000 different items"),
        (["-s", "beam-memory:items=5"], "no option 'items'"),
        (["-s", "beam,beam"], "given twice"),
        (["-s", "beam", "--set=beam.maxWidth=16"], "needs beam.maxWidth 256, but it is set to 16"),
        (["-s", "beam-memory", "--set=limits.maxBatchSize=4"], "needs limits.maxBatchSize 8"),
        (["-s", "beam", "--set=beam.catalog.uri=items.jsonl"], "reads no catalog file"),
        (["-s", "beam", "--url=http://127.0.0.1:1"], "cannot go with --url"),
    ],
)
def test_a_search_that_cannot_run_is_refused_before_an_engine_starts(bench, model, started, arguments, cause):
    with pytest.raises(InvalidSettings, match=cause):
        bench(model, *arguments)
    assert not started
