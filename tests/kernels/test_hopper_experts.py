"""The grouped GEMMs in CUDA C++. Without a GPU they are only compiled, and their tiles are checked."""

from itertools import product

import pytest
import torch

from fusegraph.kernels.activation.reference import GELU_TANH, SILU, activate, clamped_silu
from fusegraph.kernels.gemm import hopper as plain
from fusegraph.kernels.gemm.operands import GemmKind, Operands
from fusegraph.kernels.moe.pairs_triton import sort_pairs
from fusegraph.kernels.moe.reference import Routes
from fusegraph.kernels.nvrtc import compiler
from fusegraph.kernels.nvrtc.launch import MOST_SHARED_BYTES
from fusegraph.kernels.ops import triton_ops
from fusegraph.kernels.quant import hopper as quantized
from fusegraph.kernels.quant.tables import WeightOnlyTile
from fusegraph.kernels.quant.tiles import gemm_of, usual_experts_tile
from fusegraph.kernels.quant.weight import dequantize
from fusegraph.kernels.tuning import HopperTile
from fusegraph.kernels.tuning.cards import H100
from tests.kernels.quantized import exact_in_fp8, random_weight
from tests.kernels.test_hopper_quantized import SERVED, card  # noqa: F401

PLAIN, CLAMPED = "16-bit", clamped_silu(1.702, 1.5)
LOW, MIDDLE, WIDE = HopperTile(32, 64, 5), HopperTile(64, 128, 4), HopperTile(128, 256, 4)
FEW, SOME = WeightOnlyTile(8, 64, 128, 3, 1), WeightOnlyTile(64, 192, 128, 4, 1)
DEEP, MANY, MOST = (WeightOnlyTile(*shape, 3, 1) for shape in ((16, 128, 256), (128, 128, 64), (128, 192, 64)))
CASES = [
    *((PLAIN, tile) for tile in (LOW, MIDDLE, WIDE)),
    *((kind, tile) for kind in ("FP8 blocks", "FP8 rows") for tile in (MIDDLE, WIDE, SOME)),
    *((kind, FEW) for kind in SERVED),
    *((kind, tile) for kind in ("INT4 zeros 128", "MXFP4") for tile in (DEEP, MANY, MOST)),
]
# The pairs of each expert. The first are too few to sort, and the last give a block many tiles.
COUNTS = [[0] * 30 + [2, 0, 1, 1], [0, 0, 0, 64] + [0] * 30, [1, 0, 1300, 129, 8, 9, 0, 33] * 4 + [0, 2]]


def matrices_of(kind, shape, target):
    """The module that multiplies by them, the stack, and its values."""
    if kind == PLAIN:
        weight = target.random(*shape) / shape[2] ** 0.5
        return plain, weight, weight.float()
    weight = random_weight(kind, shape, target.dtype, "cuda")
    return quantized, weight, torch.stack([dequantize(weight.of_expert(expert)) for expert in range(shape[0])])


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, CLAMPED], ids=["plain", "gated"])
@pytest.mark.parametrize(("kind", "tile"), CASES, ids=str)
def test_each_kind_and_tile(card, kind, tile, activation):  # noqa: F811
    gated, inputs = activation is not None, 712
    outputs = 384 if gated and kind == "FP8 blocks" else 400
    kernels, weight, values = matrices_of(kind, (34, outputs * (1 + gated), inputs), card)
    bias = card.random(*values.shape[:2]) if gated == (card.dtype == torch.float16) else None
    for counts in COUNTS:
        experts = torch.arange(34).repeat_interleave(torch.tensor(counts))
        experts = card.ints(experts[torch.randperm(len(experts), generator=card.generator)])
        x = exact_in_fp8(card.random(len(experts) // (1 + gated), inputs))
        of_pairs = x.float().repeat_interleave(1 + gated, dim=0)
        exact = torch.empty(len(experts), values.shape[1], device="cuda")
        for expert in experts.unique().tolist():
            own = experts == expert
            exact[own] = of_pairs[own] @ values[expert].T + (0 if bias is None else bias[expert])
        exact = activate(exact, activation) if gated else exact

        pairs, results = sort_pairs(Routes(experts.view(-1, 2), None), 34), x.new_zeros(6, *exact.shape)
        assert (pairs.counts is None) == (counts is COUNTS[0])
        for run, out in enumerate(results):
            operands = Operands(x, bias, activation, out, pairs._replace(settled=run > 0))
            assert kernels.fits(operands, weight, tile)
            kernels.multiply(operands, weight, tile)
        assert ((results[0] - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.02
        assert (results == results[0]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 900])
@pytest.mark.parametrize("kind", ["FP8 blocks", "MXFP4"])
def test_layers_that_reuse_their_buffers_replay_to_the_same_bits(kind, tokens):
    """The second GEMM of a layer reads the routing before the first has ended."""
    ops, start = triton_ops(), torch.randn(tokens, 1024, device="cuda", dtype=torch.bfloat16)
    gate_up, down = (random_weight(kind, (32, *shape), start.dtype, "cuda") for shape in ((512, 1024), (1024, 256)))
    router, scale = torch.randn(32, 1024, device="cuda", dtype=start.dtype) / 32, torch.ones_like(start[0])

    def chain(pause):
        x = start
        for _ in range(6):
            x = pause(ops.rms_norm(x, scale, 1e-6))
            routes = pause(ops.route(pause(ops.linear(x, router, None)), 4, True))
            x = pause(ops.mix_quantized_experts(x, routes, gate_up, down, None, GELU_TANH, None, None))
        return x

    expected, graph = chain(lambda x: torch.cuda.synchronize() or x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda x: x)
    wrong = torch.zeros((), device="cuda")
    for _ in range(300):
        graph.replay()
        wrong += (got != expected).any()
    assert wrong.item() == 0 and expected.isfinite().all() and expected.any()


@pytest.mark.parametrize("kind", SERVED)
def test_the_usual_tile_of_any_size_fits_and_keeps_the_activations_of_a_small_step(kind):
    small = random_weight(kind, (1, 128, 128), torch.bfloat16)
    for tokens, experts, rows in product((1, 9, 64, 100, 640, 9000), (8, 32, 384), (1024, 28672)):
        weight = small._replace(codes=small.codes.new_empty(experts, rows, 0), inputs=2880)
        tile = usual_experts_tile(gemm_of(4 * tokens, weight, torch.bfloat16, True), weight, torch.bfloat16, H100)
        assert isinstance(tile, WeightOnlyTile) or (tokens > 64 and "FP8" in kind)
        kernel = quantized.kernel(tile, weight.kind, GemmKind(torch.bfloat16, SILU, False, experts, 4))
        assert kernel.shared_bytes <= MOST_SHARED_BYTES and tile.stages >= 3


@pytest.mark.parametrize(
    ("kind", "tile"),
    [pytest.param(*each, marks=() if each == ("MXFP4", DEEP) else pytest.mark.full) for each in CASES],
    ids=str,
)
def test_a_kernel_compiles_with_no_spill_and_no_loss_of_overlap(kind, tile):
    of_gemm = GemmKind(torch.bfloat16, CLAMPED, False, 256, 8)
    if kind == PLAIN:
        kernel = plain.kernel(tile, of_gemm)
    else:
        kernel = quantized.kernel(tile, random_weight(kind, (256, 512), torch.bfloat16).kind, of_gemm)
    _, log = compiler.compile_source(kernel.source)
    assert " 0 bytes spill stores" in log and "Performance Loss" not in log, log
