"""The kernels between the projection and attention that know more than plain RoPE, and the FP8 codes they write."""

import pytest
import torch
import triton
import triton.language as tl

from fusegraph.kernels import fp8_triton
from fusegraph.kernels.fp8 import FP8, to_fp8
from fusegraph.kernels.ops import REFERENCE
from fusegraph.kernels.rope.general import RopeVariant
from fusegraph.kernels.rope.reference import HeadNorms

POSITIONS, SLOTS = [7, 0, 49, 7], [39, 16, 0, 21]
# heads, KV heads, head_dim, rotated, whether heads are normalized, variant
LAYERS = {
    "qwen3.5": (24, 4, 256, 64, True, RopeVariant(32, gated=True)),
    "gated-ragged": (3, 1, 24, 6, True, RopeVariant(3, gated=True)),
    "gated-whole": (6, 2, 16, 16, True, RopeVariant(8, gated=True)),
    "gemma4-sliding": (4, 2, 256, 256, True, RopeVariant(128, value_norm=True)),
    "gemma4-full": (5, 2, 512, 128, True, RopeVariant(256, keys_as_values=True, value_norm=True)),
    "glm4.5": (6, 3, 24, 12, False, RopeVariant(6)),
    "no-queries": (0, 2, 16, 16, True, RopeVariant(8)),
    "interleaved": (2, 1, 24, 12, True, RopeVariant(1)),
    "ministral3": (2, 1, 16, 16, False, RopeVariant(8, query_growth=0.1, growth_period=7)),
}


def random_rotations(target, rotated):
    angles = target.random(50, rotated // 2).float()
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def random_pool(target, fp8, *slot):
    """A pool and its scales. The second is so small that some values lie beyond FP8's range."""
    pool = target.random(40, *slot)
    return (pool.to(FP8), torch.tensor([0.0317, 0.00413], device=target.device)) if fp8 else (pool, None)


def assert_same_pool(target, actual, expected):
    if actual.dtype != FP8:
        target.assert_close(actual, expected)
        return
    steps = (actual.view(torch.uint8).int() - expected.view(torch.uint8).int()).abs()
    assert steps.max() <= 1 and steps.sum() <= 2  # the last bit of a float32 can decide a near tie


@pytest.mark.parametrize("fp8", [False, True], ids=["unscaled", "fp8"])
@pytest.mark.parametrize("layer", LAYERS)
def test_general_rope_writes_only_its_slots(target, layer, fp8):
    heads, kv_heads, dim, rotated, normed, variant = LAYERS[layer]
    all_heads = heads * (2 if variant.gated else 1) + kv_heads * (1 if variant.keys_as_values else 2)
    projected, rotations = target.random(4, all_heads, dim), random_rotations(target, rotated)
    pool, scales = random_pool(target, fp8, 2, kv_heads, dim)
    norms = HeadNorms(target.random(dim).float(), target.random(dim).float(), 0.1) if normed else None
    expected_pool, before = pool.clone(), projected.clone()
    expected, queries = (
        ops.general_rope_and_store(
            projected, rotations, target.ints(POSITIONS), own_pool, target.ints(SLOTS), norms, variant, scales
        )
        for ops, own_pool in ((REFERENCE, expected_pool), (target.ops, pool))
    )
    target.assert_close(queries, expected)
    assert_same_pool(target, pool, expected_pool)
    assert torch.equal(projected, before)
    if variant.gated:
        target.assert_close(target.ops.sigmoid_gate(queries, projected), REFERENCE.sigmoid_gate(queries, projected))


@pytest.mark.parametrize("fp8", [False, True], ids=["unscaled", "fp8"])
@pytest.mark.parametrize(("heads", "latent", "rotated", "pair_distance"), [(20, 512, 64, 1), (3, 24, 6, 3)])
def test_latent_rope_writes_only_its_slots(target, heads, latent, rotated, pair_distance, fp8):
    projected = target.random(4, heads * (8 + rotated) + latent + rotated)  # both are slices of it, as in the layer
    queries, compressed = projected.tensor_split([-latent - rotated], dim=1)
    turning = queries.unflatten(1, (heads, -1))[..., 8:]
    rope = (target.random(latent), 0.1, random_rotations(target, rotated), pair_distance, target.ints(POSITIONS))
    pool, scales = random_pool(target, fp8, 1, 1, latent + rotated)
    expected_pool = pool.clone()
    expected = REFERENCE.latent_rope_and_store(turning, compressed, *rope, expected_pool, target.ints(SLOTS), scales)
    absorbed = target.ops.latent_rope_and_store(turning, compressed, *rope, pool, target.ints(SLOTS), scales)
    target.assert_close(absorbed[..., latent:], expected[..., latent:])
    assert_same_pool(target, pool, expected_pool)


@triton.jit
def round_trip(values, codes, decoded, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    code = fp8_triton.encode(tl.load(values + at))
    tl.store(codes + at, code)
    tl.store(decoded + at, fp8_triton.decode(code))


def test_fp8_codes_are_torchs_at_every_value_and_every_tie(target):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = torch.tensor([1e-30, 449, 480, 1e9, torch.inf, torch.nan])
    sizes = torch.cat([exact, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), beyond, torch.zeros(1)])
    values = torch.cat([sizes, -sizes]).to(target.device)
    codes, decoded = torch.empty_like(values, dtype=torch.uint8), torch.empty_like(values)
    round_trip[(1,)](values, codes, decoded, len(values))
    expected, numbers = to_fp8(values, torch.tensor(1.0)).float(), ~values.isnan()
    torch.testing.assert_close(codes.view(FP8).float(), expected, atol=0, rtol=0, equal_nan=True)
    assert torch.equal(decoded[numbers], expected[numbers])
