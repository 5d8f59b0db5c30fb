import json
import subprocess
import sys
from pathlib import Path

import pytest

from fusegraph.kernels import tuning
from fusegraph.kernels.tuning import Attending, AttentionTile, Product, Tile, Tuning
from tests.server.serving import write_shape

SCRIPTS = Path(__file__).parents[2] / "scripts"
ONE_ROW, FEW_ROWS = Tile(2, 128, 4, 1), Tile(32, 64, 4, 3)
SMALL, LARGE = AttentionTile(64, 64, 4, 2, 2), AttentionTile(128, 64, 8, 3, 1, 232)


def test_a_product_gets_the_tile_of_the_nearest_matrix_at_the_next_number_of_rows():
    wide = Tile(64, 128, 4, 4)
    measured = {
        Product(1, 4096, 4096, False): ONE_ROW,
        Product(1, 256, 4096, False): None,
        Product(16, 4096, 4096, False): FEW_ROWS,
        Product(32, 4096, 4096, False): wide,
        Product(16, 4096, 4096, True): wide,
    }
    tile = Tuning(False, measured).tile
    assert [tile(Product(rows, 5120, 3000, False)) for rows in (1, 2, 16, 17, 32, 33)] == [
        *(ONE_ROW, FEW_ROWS, FEW_ROWS, wide, wide, None)
    ]
    assert (tile(Product(1, 1, 2048, False)), tile(Product(1, 1, 2048, True))) == (None, wide)


def test_attention_gets_the_tile_of_the_nearest_load_of_its_kind_and_head_size():
    tile = Tuning(False, {}, {Attending("prefill", 128, 100): SMALL, Attending("prefill", 128, 10_000): LARGE})
    assert [tile.attention_tile(Attending("prefill", 128, pairs)) for pairs in (1, 999, 1001, 10**6)] == [
        *(SMALL, SMALL, LARGE, LARGE)
    ]
    assert tile.attention_tile(Attending("prefill", 256, 100)) is None
    assert tile.attention_tile(Attending("beams", 128, 100)) is None


@pytest.mark.full
def test_the_tuner_writes_a_file_that_the_kernels_read(tmp_path):
    model = write_shape(tmp_path / "model", hidden_size=16, intermediate_size=32, num_attention_heads=2, head_dim=8)
    for part in ("products", "attention"):
        arguments = [model, "--rows", "1", "16", "--only", part, "--folder", tmp_path]
        subprocess.run([sys.executable, SCRIPTS / "tune.py", *arguments], check=True)
    (written,) = tmp_path.glob("*.json")
    shapes = [(48, 16, False), (16, 16, False), (32, 16, True), (16, 32, False)]
    found = tuning.parse(json.loads(written.read_text()))
    assert found.tiles.keys() == {Product(rows, *shape) for rows in (1, 16) for shape in shapes}
    assert {load[:2] for load in found.attention} == {(kind, 8) for kind in ("prefill", "beams", "decode")}


def test_a_file_holds_tiles_and_the_products_left_to_cublas():
    ours, theirs = Product(1, 8, 8, False), Product(16, 8, 8, True)
    entries = [{"product": ours._asdict(), "tile": ONE_ROW._asdict()}, {"product": theirs._asdict(), "tile": None}]
    load = Attending("beams", 128, 4096)
    attention = [{"load": load._asdict(), "tile": LARGE._asdict()}]
    found = tuning.parse({"dependentLaunch": True, "products": entries, "attention": attention})
    assert found == Tuning(True, {ours: ONE_ROW, theirs: None}, {load: LARGE})
    assert tuning.file_name("NVIDIA H100 80GB HBM3") == "nvidia-h100-80gb-hbm3.json"


def test_dependent_launch_is_judged_by_every_product_and_not_by_the_longest(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from tuner.products import chaining_pays

    def found(*times):
        return [{"microseconds": {"chosen": chosen, "unchained": unchained}} for chosen, unchained in times]

    assert chaining_pays(found((4, 6), (15, 18), (2000, 1900)))
    assert not chaining_pays(found((6, 4), (18, 15), (1900, 2000)))
    for path in tuning.FOLDER.glob("*.json"):
        content = json.loads(path.read_text())
        assert content["dependentLaunch"] == chaining_pays(content["products"])
