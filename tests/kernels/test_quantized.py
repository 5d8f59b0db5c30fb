"""The GEMMs with quantized weights, against their reference."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from fusegraph.kernels.activation.reference import GELU_TANH, SILU, clamped_silu
from fusegraph.kernels.fp8 import FP8
from fusegraph.kernels.moe.pairs_triton import sort_pairs
from fusegraph.kernels.moe.reference import Routes, Shared
from fusegraph.kernels.ops import REFERENCE
from fusegraph.kernels.quant import experts_triton
from fusegraph.kernels.quant.decode_triton import four_bit_weights, fp8_values
from fusegraph.kernels.quant.reference import new_arrivals
from fusegraph.kernels.quant.rounding_triton import round_inputs
from fusegraph.kernels.quant.tables import QuantizedTile
from fusegraph.kernels.quant.tiles import FP8_CORES, fitted
from fusegraph.kernels.quant.triton import multiply
from fusegraph.kernels.quant.weight import dequantize, pack, round_to_fp8, unpack
from tests.kernels.quantized import KINDS, exact_in_fp8, random_weight, relative_error
from tests.support.cards import CARDS

FULL = pytest.mark.full
FP8_KINDS = [kind for kind in KINDS if kind.startswith("FP8")]


def quick(one, kinds):
    return [kind if kind == one else pytest.param(kind, marks=FULL) for kind in kinds]


def weight_on(target, kind, *shape):
    return random_weight(kind, shape, target.dtype, target.device)


def expected(x, weight, bias, activation):
    return REFERENCE.quantized_linear(x, weight, bias, activation, None, None)


def needs_fp8_cores(target):
    if target.dtype == torch.float32 and target.device == "cuda":
        pytest.skip("a model in float32 never rounds its activations")
    if target.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8 tensor cores")


@pytest.mark.parametrize("bits", [4, 8])
def test_unpacking_gives_the_codes_back(bits):
    codes = torch.randint(2**bits, (3, 75), generator=torch.Generator().manual_seed(0)).byte()
    assert torch.equal(unpack(pack(codes, bits), bits)[:, :75], codes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation", [pytest.param(None, marks=FULL), SILU], ids=["plain", "gated"])
def test_each_kind_at_ragged_sizes(target, kind, activation):
    x, weight, bias = target.random(3, 168), weight_on(target, kind, 150, 168), target.random(150)
    tile = fitted(QuantizedTile(tokens=16, rows=128, inputs=128, warps=4, stages=2), weight)
    actual = multiply(x, weight, bias, activation, None, new_arrivals(weight), tile)
    target.assert_close(actual, expected(x, weight, bias, activation))


@pytest.mark.parametrize("kind", ["FP8 blocks", pytest.param("INT4 zeros", marks=FULL)])
@pytest.mark.parametrize("splits", [3, pytest.param(50, marks=FULL)])
def test_split_inputs_give_the_same_bits_each_time(target, kind, splits):
    x, weight = target.random(19, 224), weight_on(target, kind, 48, 224)
    tile, arrivals = (
        QuantizedTile(tokens=16, rows=64, inputs=64, warps=4, stages=2, splits=splits),
        new_arrivals(weight),
    )
    first, second = (multiply(x, weight, None, GELU_TANH, None, arrivals, tile) for _ in range(2))
    # By its norm: a large `up` multiplies the rounding of a gate that is near 0.
    assert relative_error(first, expected(x, weight, None, GELU_TANH)) < max(torch.finfo(target.dtype).eps, 1e-5)
    assert torch.equal(first, second)
    assert not arrivals.any()


@triton.jit
def _decode(words, scales, zeros, out, ENCODING: tl.constexpr):
    index, row = tl.arange(0, 8)[None, :], tl.arange(0, 8)[:, None]
    if ENCODING == "FP8":
        values = fp8_values(tl.load(words + row * 8 + index), tl.bfloat16)
    else:
        tile = tl.load(words + row * 4 + tl.arange(0, 4)[None, :])
        values = four_bit_weights(tile, tl.load(scales + row), tl.load(zeros + row), ENCODING, tl.bfloat16, tl.bfloat16)
    tl.store(out + row * 32 + tl.arange(0, 32)[None, :], values)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["FP8 rows", "INT4 zeros", "MXFP4"])
def test_every_code_is_decoded_exactly_in_bfloat16(kind):
    """That takes subnormal numbers, which the GPU must not flush to zero."""
    weight = random_weight(kind, (8, 32), torch.bfloat16, "cuda")._replace(row_scales=None)
    every = torch.arange(256, device="cuda").view(8, 32) % 2**weight.encoding.bits
    weight = weight._replace(codes=pack(every.masked_fill(every & 0x7F == 0x7F, 0).byte(), weight.encoding.bits))
    out = torch.empty(8, 32, device="cuda", dtype=torch.bfloat16)
    zeros = weight.scales if weight.zeros is None else weight.zeros
    _decode[(1,)](weight.codes, weight.scales, zeros, out, weight.encoding.value)
    assert torch.equal(out, dequantize(weight).bfloat16())


def test_only_the_columns_of_the_buffer_are_written(target):
    x, weight, bias = target.random(5, 64), weight_on(target, "NVFP4", 80, 64), target.random(80)
    actual = target.random(5, 100)
    wanted = actual.clone()
    target.ops.quantized_linear(x, weight, bias, None, actual[:, 8:77], new_arrivals(weight))
    wanted[:, 8:77] = expected(x, weight, bias, None)[:, :69]
    target.assert_close(actual, wanted)


@pytest.mark.parametrize("group", [32, 64])
def test_activations_are_rounded_as_torch_rounds_them(target, group):
    needs_fp8_cores(target)
    x = target.random(3, 168) * torch.tensor([[1e-3], [0], [100]], device=target.device, dtype=target.dtype)
    rounded, scales = round_inputs(x, group)
    wanted, wanted_scales = round_to_fp8(torch.nn.functional.pad(x, (0, 24)).view(3, -1, group))
    torch.testing.assert_close(scales, wanted_scales, atol=0, rtol=1e-6)
    values = unpack(rounded.view(torch.int32), 8).view(FP8).float()
    assert not values[:, 168:].any()
    assert (values[:, :168] != wanted.float().flatten(1)[:, :168]).float().mean() < 0.01  # a few ties may differ


@pytest.mark.parametrize("kind", quick("FP8 blocks", FP8_KINDS))
def test_fp8_tensor_cores(target, kind):
    """Activations that FP8 holds exactly give the reference's result. Others lose what rounding to three bits costs."""
    needs_fp8_cores(target)
    weight, bias = weight_on(target, kind, 96, 168), target.random(96)
    tile, arrivals = fitted(FP8_CORES, weight)._replace(tokens=32, splits=2), new_arrivals(weight)
    x = target.random(20, 168)
    assert (
        0.005
        < relative_error(multiply(x, weight, None, None, None, arrivals, tile), expected(x, weight, None, None))
        < 0.04
    )
    x = exact_in_fp8(x)
    actual = multiply(x, weight, bias, SILU, None, arrivals, tile)
    assert relative_error(actual, expected(x, weight, bias, SILU)) < 5e-3


def random_routes(target, tokens, experts, chosen):
    """The last expert is never chosen."""
    picks = torch.rand(tokens, experts - 1, generator=target.generator).argsort(1)[:, :chosen]
    return Routes(target.ints(picks.contiguous()), target.random(tokens, chosen).float().softmax(1))


@pytest.mark.parametrize("kind", quick("MXFP4", KINDS))
@pytest.mark.parametrize("tokens", [pytest.param(1, marks=FULL), 21])
def test_experts(target, kind, tokens):
    x, routes = target.random(tokens, 72), random_routes(target, tokens, 4, 2)
    gate_up, down = weight_on(target, kind, 4, 48, 72), weight_on(target, kind, 4, 72, 24)
    rest = Shared(target.random(tokens, 72)), clamped_silu(1.702, 1.5), target.random(4, 48), target.random(4, 72)
    actual = target.ops.mix_quantized_experts(x, routes, gate_up, down, *rest)
    wanted = REFERENCE.mix_quantized_experts(x, routes, gate_up, down, *rest).float()
    # The tolerance is for terms of about 1. Random zero points make them 4, and two that cancel keep their rounding.
    size = wanted.std() if "zeros" in kind else 1
    target.assert_close(actual.float() / size, wanted / size)


@FULL
@pytest.mark.parametrize("kind", FP8_KINDS)
def test_experts_on_fp8_tensor_cores(target, kind):
    needs_fp8_cores(target)
    x, routes = exact_in_fp8(target.random(9, 168)), random_routes(target, 9, 4, 2)
    weight = weight_on(target, kind, 4, 144, 168)
    actual = experts_triton.multiply(x, weight, None, sort_pairs(routes, 4), SILU, fitted(FP8_CORES, weight))
    each = [
        expected(x[pair // 2, None], weight.of_expert(expert), None, SILU)
        for pair, expert in enumerate(routes.experts.flatten())
    ]
    assert relative_error(actual, torch.cat(each)) < 5e-3


@FULL
@pytest.mark.parametrize(
    ("generation", "dtype"), [(80, "float16"), (89, "bfloat16"), (90, "bfloat16"), (100, "bfloat16")]
)
def test_each_kind_and_tile_compiles(generation, dtype, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_quantized", str(generation), dtype],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    gemms = [kernel for kernel in json.loads(done.stdout) if kernel["name"].endswith("quantized_gemm")]
    assert len(gemms) == 12
    room = CARDS[86 if generation == 80 else generation].shared_bytes  # both get the same tiles
    assert [kernel for kernel in gemms if kernel["shared"] > room or kernel.get("beforeWait")] == []
    assert [kernel for kernel in gemms if kernel["registersInFlight"]] == []
    # Activations, codes, scales and zero points are all copied ahead of the loop, or each step would wait for memory.
    rounded = int(generation >= 89)  # then the activations have scales too
    copies = [4, 3, 3, 3, 2, 2 + rounded, 3 + rounded, 4, 3, 3, 3 + rounded, 3 + rounded]
    assert [kernel["copiesAhead"] for kernel in gemms] == [[each] for each in copies]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 17, 64, 100, 300, 1100])
@pytest.mark.parametrize(("rows", "inputs", "activation"), [(4096, 12288, None), (3072, 576, SILU), (1, 2048, None)])
def test_the_tiles_that_this_card_chooses(kind, tokens, rows, inputs, activation):
    from fusegraph.kernels.ops_triton import TRITON

    x = exact_in_fp8(torch.randn(tokens, inputs, device="cuda", dtype=torch.bfloat16))
    weight = random_weight(kind, (rows, inputs), x.dtype, "cuda")
    arrivals = new_arrivals(weight)
    first, *others = (TRITON.quantized_linear(x, weight, None, activation, None, arrivals) for _ in range(20))
    exact = expected(x, weight, None, activation).float()
    assert (first - exact).norm() < 0.01 * max(exact.norm(), 5)
    assert all(torch.equal(first, each) for each in others)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 40, 120, 700, 2500])
def test_the_experts_tiles_that_this_card_chooses(kind, tokens):
    from fusegraph.kernels.ops_triton import TRITON

    x = torch.randn(tokens, 1024, device="cuda", dtype=torch.bfloat16)
    weights, experts = torch.rand(tokens, 16, device="cuda").topk(4)
    gate_up, down = (random_weight(kind, (16, *shape), x.dtype, "cuda") for shape in ((768, 1024), (1024, 384)))
    arguments = x, Routes(experts.int(), weights), gate_up, down, None, SILU, None, None
    error = relative_error(TRITON.mix_quantized_experts(*arguments), REFERENCE.mix_quantized_experts(*arguments))
    assert error < (0.07 if kind in FP8_KINDS and tokens > 120 else 0.015)
