import pytest
import torch

from fusegraph.kernels.activation import reference as activation
from fusegraph.kernels.activation import triton as activation_triton
from fusegraph.kernels.ops import REFERENCE
from fusegraph.kernels.rope.reference import HeadNorms


@pytest.mark.parametrize("width", [48, 576, 4096])
def test_norms(target, width):
    x, residual, weight = target.random(3, width), target.random(3, width), target.random(width)
    target.assert_close(target.ops.rms_norm(x, weight, 0.1), REFERENCE.rms_norm(x, weight, 0.1))
    expected_residual = residual.clone()
    expected = REFERENCE.add_rms_norm(x, expected_residual, weight, 0.1)
    target.assert_close(target.ops.add_rms_norm(x, residual, weight, 0.1), expected)
    target.assert_close(residual, expected_residual)


@pytest.mark.parametrize("width", [48, 2100])
def test_a_sum_goes_to_its_own_columns_or_in_place(target, width):
    x, wide = target.random(3, width), target.random(3, 3, width)
    expected = wide.clone()
    expected[:, 1] = x + wide[:, 0]
    expected[:, 2] += x
    target.ops.add(x, wide[:, 0], wide[:, 1])
    target.ops.add(wide[:, 2], x, wide[:, 2])
    target.assert_close(wide, expected)


@pytest.mark.parametrize(("width", "normed", "scaled"), [(48, True, False), (2816, True, True), (48, False, True)])
def test_a_norm_on_each_side_of_the_sum(target, width, normed, scaled):
    x, residual, inner, weight = target.random(3, width), target.random(3, width), *target.random(2, width)
    inner = inner if normed else None
    scale, expected_residual = target.random(1).float() if scaled else None, residual.clone()
    expected = REFERENCE.sandwich_rms_norm(x, inner, expected_residual, scale, weight, 0.1)
    target.assert_close(target.ops.sandwich_rms_norm(x, inner, residual, scale, weight, 0.1), expected)
    target.assert_close(residual, expected_residual)


def test_gelu(target):
    gate_up = 3 * target.random(3, 2 * 1100)
    gate, up = gate_up.float().chunk(2, dim=1)
    expected = torch.nn.functional.gelu(gate, approximate="tanh") * up
    for ops in (target.ops, REFERENCE):
        target.assert_close(ops.activate(gate_up, activation.GELU_TANH), expected)


def test_capped_logits_keep_a_nan(target):
    logits = 30 * target.random(3, 1100)
    logits[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    expected = REFERENCE.soft_cap(logits.clone(), 30.0)
    assert expected[0, 0].isnan() and expected[0, 1:3].tolist() == [30, -30]
    assert target.ops.soft_cap(logits, 30.0) is logits
    target.assert_close(logits, expected)


@pytest.mark.parametrize("width", [80, 1024, 1536])
def test_silu_mul(target, width):
    gate_up = 4 * target.random(3, 2 * width)
    target.assert_close(activation_triton.silu_mul(gate_up), activation.silu_mul(gate_up))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "normed"), [(9, 3, 64, False), (32, 8, 128, True), (2, 2, 24, True), (0, 2, 24, True)]
)
def test_rope_rotates_queries_and_writes_only_its_slots(target, heads, kv_heads, dim, normed):
    x, pool = target.random(4, 16), target.random(40, 2, kv_heads, dim)
    weight, bias = target.random((heads + 2 * kv_heads) * dim, 16) / 4, target.random((heads + 2 * kv_heads) * dim)
    angles = target.random(50, dim // 2).float()
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = HeadNorms(target.random(dim), target.random(dim), 0.1) if normed else None
    positions, slots = target.ints([7, 0, 49, 7]), target.ints([39, 16, 0, 21])
    expected_pool = pool.clone()
    expected_qkv = REFERENCE.project_and_store(x, weight, bias, rotations, positions, expected_pool, slots, norms)
    qkv = target.ops.project_and_store(x, weight, bias, rotations, positions, pool, slots, norms)
    target.assert_close(qkv[:, :heads], expected_qkv[:, :heads])
    target.assert_close(pool, expected_pool)


def test_a_norm_uses_all_of_a_float32_weight(target):
    x, weight = target.random(3, 576), 1 + target.random(576).float() / 1000
    expected = REFERENCE.rms_norm(x, weight, 0.1)
    actual = target.ops.rms_norm(x, weight, 0.1)
    target.assert_close(actual, expected)
    if target.dtype != torch.float32:
        rounded = REFERENCE.rms_norm(x, weight.to(target.dtype), 0.1)
        assert (actual != expected).sum() < (rounded != expected).sum() / 10
