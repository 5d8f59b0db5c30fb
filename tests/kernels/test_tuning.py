import json
from dataclasses import replace

import pytest
import torch

from fusegraph.errors import InvalidSettings
from fusegraph.kernels import tuning
from fusegraph.kernels.tuning import (
    Attending,
    AttentionTile,
    DeltaHeads,
    ExpertGemm,
    Gemm,
    HopperTile,
    Tile,
    Tuning,
    files,
)
from fusegraph.kernels.tuning.cards import H100
from fusegraph.kernels.tuning.delta import usual_chunk_tile
from fusegraph.kernels.tuning.experts import HOPPER_TILES, usual_expert_tile
from fusegraph.kernels.tuning.hopper_tiles import waves
from fusegraph.kernels.tuning.tables import SIXTEEN_BIT
from tests.support.cards import CARDS

ONE_ROW, FEW_ROWS = Tile(2, 128, 4, 1), Tile(32, 64, 4, 3)
SMALL, LARGE = AttentionTile(64, 64, 4, 2, 2), AttentionTile(128, 64, 8, 3, 1, 232)


def test_a_gemm_gets_the_tile_of_the_nearest_matrix_at_the_next_number_of_rows():
    wide = Tile(64, 128, 4, 4)
    measured = {
        Gemm(1, 4096, 4096, False): ONE_ROW,
        Gemm(1, 256, 4096, False): None,
        Gemm(16, 4096, 4096, False): FEW_ROWS,
        Gemm(32, 4096, 4096, False): wide,
        Gemm(16, 4096, 4096, True): wide,
    }
    tile = Tuning(False, measured).tile
    assert [tile(Gemm(rows, 5120, 3000, False)) for rows in (1, 2, 16, 17, 32, 33)] == [
        *(ONE_ROW, FEW_ROWS, FEW_ROWS, wide, wide, None)
    ]
    assert (tile(Gemm(1, 1, 2048, False)), tile(Gemm(1, 1, 2048, True))) == (None, wide)


def test_attention_gets_the_tile_of_the_nearest_load_of_its_kind_and_head_size():
    tile = Tuning(False, {}, {Attending("prefill", 128, 100): SMALL, Attending("prefill", 128, 10_000): LARGE})
    assert [tile.attention_tile(Attending("prefill", 128, pairs)) for pairs in (1, 999, 1001, 10**6)] == [
        *(SMALL, SMALL, LARGE, LARGE)
    ]
    assert tile.attention_tile(Attending("prefill", 256, 100)) is None
    assert tile.attention_tile(Attending("beams", 128, 100)) is None


def test_experts_get_a_measured_tile_only_for_the_same_matrices_and_about_as_many_pairs():
    gemm = ExpertGemm(128, 768, 2048, True, 100)
    low, tall = HOPPER_TILES[16], HOPPER_TILES[128]
    tile = Tuning(False, {}, experts={gemm: low, gemm._replace(pairs=400): tall}).expert_tile
    assert [tile(gemm._replace(pairs=pairs)) for pairs in (49, 50, 199, 201, 800, 801)] == [
        *(None, low, low, tall, tall, None)
    ]
    assert tile(gemm._replace(outputs=384)) is tile(gemm._replace(types="float32")) is None


def test_the_experts_usual_tile_grows_with_their_pairs_as_far_as_the_card_has_room():
    def tiles(card):
        gemms = (ExpertGemm(256, 512, 2048, True, 8 * tokens) for tokens in (1, 512, 1024, 2048, 8192))
        return [usual_expert_tile(gemm, card)[:2] for gemm in gemms]

    assert tiles(H100) == [(32, 128), (32, 128), (64, 256), (128, 256), (128, 256)]
    assert tiles(CARDS[89]) == [(16, 64), (16, 64), (32, 128), (64, 128), (128, 128)]


def test_the_scan_of_a_sequence_is_one_wave_wherever_it_has_room_for_three_stages():
    tiles = [usual_chunk_tile(DeltaHeads(heads, 128, 128), card) for card in (H100, CARDS[80]) for heads in (32, 48)]
    assert [(tile.band, tile.stages) for tile in tiles] == [(32, 3), (64, 3), (32, 2), (32, 2)]


@pytest.mark.parametrize(
    ("activations", "stored", "measured"),
    [
        (torch.bfloat16, torch.bfloat16, True),
        (torch.float16, torch.float16, True),
        (torch.float32, torch.float32, False),
        (torch.bfloat16, torch.float16, False),
        (torch.float16, torch.float8_e4m3fn, False),
        (torch.float16, torch.int8, False),
    ],
    ids=str,
)
def test_a_choice_for_16_bits_serves_both_such_types_and_no_other(activations, stored, measured):
    h100, types = tuning.of_gpu("NVIDIA H100 80GB HBM3"), tuning.types_of(activations, stored)
    assert any(h100.tiles.values()) and h100.hopper_attention
    for gemm, tile in h100.tiles.items():
        assert h100.tile(gemm._replace(types=types)) == (tile if measured else None)
    for load, tile in (each for each in h100.attention.items() if each[0].types == SIXTEEN_BIT):
        assert h100.attention_tile(load._replace(types=types)) == (tile if measured else None)
        assert h100.attends_on_hopper(load._replace(types=types)) == (measured and load in h100.hopper_attention)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Of the user's tuned files."""
    monkeypatch.setenv("FUSEGRAPH_TUNED_DIR", str(tmp_path))
    tuning.of_card.cache_clear()
    yield tmp_path
    tuning.of_card.cache_clear()


def test_the_h100_gets_exactly_what_was_measured_on_it():
    content, chosen = json.loads((files.SHIPPED / "nvidia-h100-80gb-hbm3.json").read_text()), tuning.of_card(H100)
    assert [(gemm, tile and tile._asdict()) for gemm, tile in chosen.tiles.items()] == [
        (Gemm(**each["product"]), each["tile"]) for each in content["products"]
    ]
    assert [(load, tile._asdict(), load in chosen.hopper_attention) for load, tile in chosen.attention.items()] == [
        (Attending(**each["load"]), each["tile"], each["hopper"]) for each in content["attention"]
    ]
    assert chosen.dependent_launch


@pytest.mark.parametrize("name", ["NVIDIA H200", "NVIDIA GH200 480GB", "NVIDIA H100 NVL"])
def test_a_hopper_card_with_as_many_processors_gets_the_same(name):
    card = H100._replace(name=name)
    assert tuning.of_card(card) == replace(tuning.of_card(H100), card=card, files=())


def test_with_fewer_processors_a_decode_step_keeps_its_kernels_and_needs_no_second_wave_for_a_few_blocks():
    measured, pcie = tuning.of_card(H100), tuning.of_card(H100._replace(name="NVIDIA H100 PCIe", processors=114))
    decoding = [gemm for gemm, tile in measured.tiles.items() if isinstance(tile, HopperTile) and gemm.rows <= 64]
    assert any(1 < waves(gemm, measured.tiles[gemm], 114) < 1.3 for gemm in decoding)
    assert not any(1 < waves(gemm, pcie.tiles[gemm], 114) < 1.3 for gemm in decoding)
    assert (pcie.dependent_launch, pcie.hopper_attention) == (True, measured.hopper_attention)


@pytest.mark.parametrize(
    ("generation", "architecture"),
    [(80, "Ampere"), (86, "Ampere"), (89, "Ada"), (100, "Blackwell"), (120, "Blackwell")],
)
def test_other_architectures_get_no_kernel_of_hopper(generation, architecture, monkeypatch):
    chosen = tuning.of_card(CARDS[generation])
    assert [type(chosen.tile(Gemm(rows, 4096, 4096, True))) for rows in (1, 2)] == [Tile, type(None)]
    monkeypatch.setattr(tuning, "of_device", lambda device: chosen)
    assert tuning.describe(torch.device("cuda")) == {
        "architecture": architecture,
        "processors": CARDS[generation].processors,
        "tunedFiles": [],
        "dependentLaunch": architecture == "Blackwell",
        "gemm": ["Triton", "cuBLAS"],
        "attention": ["Triton"],
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tuned_file_changes_only_what_it_names(folder, encoding):
    usual = tuning.of_card(H100)
    ours, theirs, load = Gemm(1, 8, 8, False), Gemm(16, 4096, 4096, False), min(usual.hopper_attention)
    entries = [{"product": ours._asdict(), "tile": ONE_ROW._asdict()}, {"product": theirs._asdict(), "tile": None}]
    content = {"products": entries, "attention": [{"load": load._asdict(), "tile": SMALL._asdict()}]}
    (path := folder / "nvidia-h200.json").write_text(json.dumps(content), encoding)
    found = tuning.of_card(H100._replace(name="NVIDIA H200"))
    assert usual.tiles[theirs] and found.tiles == usual.tiles | {ours: ONE_ROW, theirs: None}
    assert found.attention == usual.attention | {load: SMALL}
    assert found.hopper_attention == usual.hopper_attention - {load}
    assert (found.dependent_launch, found.files) == (True, (str(path),))


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"products": [', "Expecting value"), ("[]", "its content"), ('{"products": [{}]}', "products.0.product")],
)
def test_a_damaged_file_is_named_with_its_fault(folder, text, cause):
    (folder / "nvidia-h100-80gb-hbm3.json").write_text(text)
    with pytest.raises(InvalidSettings, match=rf"hbm3.json is unusable \({cause}.*Delete it"):
        tuning.of_card(H100)
