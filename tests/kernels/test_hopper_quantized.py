"""The CUDA C++ GEMMs with quantized weights. Without a GPU they are only compiled, and their guards are tested."""

from itertools import product

import pytest
import torch

from fusegraph.kernels.activation.reference import SILU
from fusegraph.kernels.gemm.operands import GemmKind, Operands
from fusegraph.kernels.nvrtc import compiler
from fusegraph.kernels.nvrtc.launch import MOST_SHARED_BYTES
from fusegraph.kernels.quant import hopper
from fusegraph.kernels.quant.reference import project
from fusegraph.kernels.quant.tables import QuantizedTile, WeightOnlyTile
from fusegraph.kernels.quant.tiles import gemm_of, usual_dense_tile
from fusegraph.kernels.quant.weight import dequantize, pack
from fusegraph.kernels.tuning import HopperTile
from fusegraph.kernels.tuning.cards import H100
from tests.kernels.conftest import Target
from tests.kernels.quantized import KINDS, exact_in_fp8, random_weight, relative_error

SERVED = [kind for kind in KINDS if kind != "FP8 cut blocks"]
FEW, SPLIT = WeightOnlyTile(8, 64, 128, 2, 1), WeightOnlyTile(32, 192, 128, 3, 3)
DEEP, TALL = WeightOnlyTile(16, 128, 256, 3, 4), WeightOnlyTile(256, 128, 64, 5, 1)
WIDEST = HopperTile(128, 256, 4, sharers=2)
FP8_TILES = [WIDEST, HopperTile(128, 192, 4), HopperTile(128, 128, 4, splits=2), HopperTile(64, 96, 6, 2, 2)]
# The deep tile's stage is two groups of FP8, and the tall one has no registers for a group's own sums.
CASES = [
    *((kind, tile) for kind in SERVED for tile in (FEW, SPLIT)),
    *((kind, DEEP) for kind in SERVED if "FP8" not in kind),
    *((kind, TALL) for kind in SERVED if kind != "FP8 blocks"),
    *((kind, tile) for kind in ("FP8 blocks", "FP8 rows") for tile in FP8_TILES),
]


GATED = GemmKind(torch.bfloat16, SILU)


def fits(weight, gated, tile):
    x = torch.zeros(3, weight.inputs, dtype=torch.bfloat16)
    return hopper.fits(Operands.of(x, weight.codes, None, SILU if gated else None), weight, tile)


def multiply(x, weight, tile, bias=None, gated=False, out=None):
    operands = Operands.of(x, weight.codes, bias, SILU if gated else None, out)
    assert hopper.fits(operands, weight, tile)
    return hopper.multiply(operands, weight, tile)


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def card(request):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    return Target("cuda", request.param)


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize(("kind", "tile"), CASES, ids=str)
def test_each_kind_and_tile(card, kind, tile, gated):
    """The sizes have ragged edges, more than 32 stages, and many tiles for a block."""
    edge = 0 if gated and kind == "FP8 blocks" else 16
    for tokens, outputs, inputs in [(1, 128, 1024), (33, 384 + edge, 4392), (1100, 4096 + edge, 840)]:
        x = exact_in_fp8(card.random(tokens, inputs))
        weight = random_weight(kind, (outputs * (1 + gated), inputs), card.dtype, "cuda")
        bias = card.random(weight.rows) if gated == (card.dtype == torch.float16) else None
        first, *others = (multiply(x, weight, tile, bias, gated) for _ in range(10))
        exact = project(x.float(), weight, bias, SILU if gated else None)
        assert relative_error(first, exact) < 0.008
        assert ((first - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.02
        assert all(torch.equal(first, each) for each in others)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [SPLIT, WIDEST], ids=str)
def test_only_the_columns_of_the_buffer_are_written(card, tile):
    x, weight = exact_in_fp8(card.random(37, 512)), random_weight("FP8 blocks", (384, 512), card.dtype, "cuda")
    actual = card.random(37, 400)
    expected = actual.clone()
    multiply(x, weight, tile, out=actual[:, 8:272])
    expected[:, 8:272] = project(x, weight, None, None)[:, :264]
    assert relative_error(actual, expected) < 0.008 and torch.equal(actual[:, 272:], expected[:, 272:])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["FP8 rows", "INT4 zeros", "NVFP4", "MXFP4"])
def test_every_code_is_decoded_exactly(card, kind):
    weight = random_weight(kind, (16, 32), card.dtype, "cuda")._replace(row_scales=None)
    every = torch.arange(512, device="cuda").view(16, 32) % 2**weight.encoding.bits
    weight = weight._replace(codes=pack(every.masked_fill(every & 0x7F == 0x7F, 0).byte(), weight.encoding.bits))
    decoded = multiply(torch.eye(32, device="cuda", dtype=card.dtype), weight, FEW)
    assert torch.equal(decoded.T, dequantize(weight).to(card.dtype))


@pytest.mark.parametrize(
    ("kind", "shape", "gated", "tile", "changes"),
    [
        ("INT4", (72, 256), False, FEW, {}),
        ("INT4", (64, 252), False, FEW, {}),
        ("INT4", (64, 256), False, SPLIT, {}),
        ("INT4", (64, 256), False, WIDEST, {}),
        ("INT4", (64, 256), False, FEW, {"scales": torch.ones(2, 64, dtype=torch.float16)}),
        ("MXFP4", (64, 256), False, FEW, {"scales": None}),
        ("MXFP4", (64, 256), False, FEW, {"scales": torch.ones(513, dtype=torch.uint8)[1:].view(8, 64)}),
        ("FP8 rows", (64, 256), False, FEW, {"row_scales": torch.ones(64, dtype=torch.bfloat16)}),
        ("FP8 cut blocks", (64, 256), False, FEW, {}),
        ("FP8 blocks", (256, 256), False, FEW, {"block_rows": 1}),
        ("FP8 blocks", (384, 256), True, WIDEST, {}),
    ],
)
def test_the_guard_refuses_what_the_kernel_would_misread(kind, shape, gated, tile, changes):
    weight = random_weight(kind, shape, torch.bfloat16)._replace(**changes)
    assert not fits(weight, gated, tile)


@pytest.mark.parametrize("kind", SERVED)
@pytest.mark.parametrize("processors", [132, 78])
def test_the_usual_tile_of_any_size_fits_and_keeps_the_activations_of_a_small_step(kind, processors):
    small = random_weight(kind, (128, 128), torch.bfloat16)
    for tokens, rows, inputs in product((1, 9, 64, 65, 100, 640, 9000), (256, 5120, 57344), (128, 2880, 28672)):
        weight = small._replace(codes=small.codes.new_empty(rows, 0), inputs=inputs)
        gemm = gemm_of(tokens, weight, torch.bfloat16, gated=True)
        tile = usual_dense_tile(gemm, weight, torch.bfloat16, H100._replace(processors=processors))
        if isinstance(tile, QuantizedTile):
            assert rows == 256 or inputs == 128, gemm  # too small to fill the card
            continue
        assert isinstance(tile, HopperTile) == (tokens > 64 and "FP8" in kind)
        assert tile.rows % 64 == 0, tile  # whole warpgroups
        assert fits(weight, True, tile) or inputs == 128, (gemm, tile)
        assert hopper.kernel(tile, weight.kind, GATED).shared_bytes <= MOST_SHARED_BYTES


@pytest.mark.parametrize(("kind", "tile"), [each for each in CASES if each[1] in (SPLIT, TALL, WIDEST)], ids=str)
def test_a_kernel_compiles_with_no_spill_and_no_loss_of_overlap(kind, tile):
    weight = random_weight(kind, (256, 512), torch.bfloat16)
    assert fits(weight, True, tile)
    _, log = compiler.compile_source(hopper.kernel(tile, weight.kind, GATED).source)
    assert " 0 bytes spill stores" in log and "Performance Loss" not in log, log
