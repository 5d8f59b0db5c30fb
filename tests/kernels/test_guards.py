"""No kernel takes a weight or a cache of a type that it would misread. The guards need no GPU."""

import pytest
import torch

from fusegraph.kernels.attention import hopper as hopper_attention
from fusegraph.kernels.attention.reference import AttentionMetadata, AttentionOptions
from fusegraph.kernels.gemm import hopper as hopper_gemm
from fusegraph.kernels.gemm.operands import Operands
from fusegraph.kernels.moe.reference import Routes
from fusegraph.kernels.ops import NAMES, REFERENCE, triton_ops
from fusegraph.kernels.rope.general import RopeVariant
from fusegraph.kernels.rope.reference import HeadNorms
from fusegraph.kernels.tuning import HopperTile

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.int16]
TILE = HopperTile(128, 128, 4)
ROTATIONS = torch.zeros(8, 128)


def ints(*shape):
    return torch.zeros(*shape, dtype=torch.int32)


PREFILL = AttentionMetadata(ints(1, 1), ints(1), ints(1), ints(4), starts=ints(2))


def gemm_fits(x, weight, bias=None, out=None):
    return hopper_gemm.fits(Operands.of(x, weight, bias, None, out), weight, TILE)


def accepted(guard):
    return [dtype for dtype in TYPES if guard(lambda *shape, dtype=dtype: torch.zeros(*shape, dtype=dtype))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_hopper_takes_only_the_type_of_the_activations(dtype):
    x, weight, query, pool = (
        torch.zeros(shape, dtype=dtype) for shape in ((4, 64), (128, 64), (4, 2, 128), (16, 2, 1, 128))
    )

    def rope(rotations=ROTATIONS, pool=pool, norms=None):
        return hopper_gemm.rope_of(dtype, rotations, ints(4), pool, ints(4), norms) is not None

    assert accepted(lambda zeros: gemm_fits(x, zeros(128, 64))) == [dtype]
    assert accepted(lambda zeros: gemm_fits(x, weight, bias=zeros(128))) == [dtype]
    assert accepted(lambda zeros: gemm_fits(x, weight, out=zeros(4, 128))) == [dtype]
    assert accepted(lambda zeros: rope(pool=zeros(pool.shape))) == [dtype]
    assert accepted(lambda zeros: rope(norms=HeadNorms(zeros(128), zeros(128), 0.1))) == [dtype]
    assert accepted(lambda zeros: rope(rotations=zeros(8, 128))) == [torch.float32]
    assert accepted(lambda zeros: hopper_attention.fits(query, zeros(pool.shape), PREFILL)) == [dtype]


def test_hopper_takes_only_16_bit_activations():
    assert accepted(lambda zeros: gemm_fits(zeros(4, 64), zeros(128, 64))) == TYPES[:2]
    assert accepted(lambda zeros: hopper_attention.fits(zeros(4, 2, 128), zeros(16, 2, 1, 128), PREFILL)) == TYPES[:2]


def test_hopper_writes_only_to_rows_that_are_aligned():
    x, weight, room = torch.zeros(4, 64).half(), torch.zeros(128, 64).half(), torch.zeros(4, 144).half()
    buffers = room[:, 8:136], room[:, 4:132], room.view(-1)[:528].view(4, 132)[:, :128]
    assert [gemm_fits(x, weight, out=out) for out in buffers] == [True, False, False]


@pytest.mark.parametrize("option", AttentionOptions._fields)
def test_hopper_leaves_every_option_of_attention_to_triton(option):
    query, pool = torch.zeros(4, 2, 128).half(), torch.zeros(16, 2, 1, 128).half()
    assert hopper_attention.fits(query, pool, PREFILL, AttentionOptions())
    assert not hopper_attention.fits(query, pool, PREFILL, AttentionOptions(**{option: 1}))


def test_scales_are_refused_for_a_cache_that_is_not_fp8():
    options = AttentionOptions(cache_scales=torch.ones(2))
    with pytest.raises(TypeError, match=r"a cache with scales in torch\.float8_e4m3fn, not in torch\.int8"):
        triton_ops().attend(torch.zeros(4, 2, 128), torch.zeros(16, 2, 1, 128, dtype=torch.int8), PREFILL, options)


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_the_triton_launchers_refuse_a_quantized_weight_or_cache(stored):
    ops, x, heads = triton_ops(), torch.zeros(4, 16), torch.zeros(4, 4, 128)
    weight, pool, experts = torch.zeros(512, 16), torch.zeros(16, 2, 1, 128), torch.zeros(2, 16, 16)
    norms, routes = HeadNorms(torch.ones(128), torch.ones(128), 0.1), Routes(ints(4, 1), torch.ones(4, 1))
    calls = [
        lambda: ops.linear(x, weight.to(stored), None),
        lambda: ops.gated_linear(x, weight.to(stored), None),
        lambda: ops.project_and_store(x, weight.to(stored), None, ROTATIONS, ints(4), pool, ints(4), None),
        lambda: ops.project_and_store(x, weight, None, ROTATIONS, ints(4), pool.to(stored), ints(4), None),
        lambda: ops.general_rope_and_store(heads, ROTATIONS, ints(4), pool.to(stored), ints(4), norms, RopeVariant(64)),
        lambda: ops.latent_rope_and_store(heads, x, x[0], 0.1, ROTATIONS, 1, ints(4), pool.to(stored), ints(4)),
        lambda: ops.attend(heads, pool.to(stored), PREFILL),
        lambda: ops.mix_experts(x, routes, experts.to(stored), experts, None),
        lambda: ops.mix_experts(x, routes, experts, experts.to(stored), None),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=f"in torch.float32, like the activations, not in {stored}"):
            call()


def test_every_operation_has_a_kernel():
    """One that is left out would inherit its reference, which may wait for the device."""
    assert "attend" in NAMES
    assert [name for name in NAMES if getattr(triton_ops(), name) is getattr(REFERENCE, name)] == []
