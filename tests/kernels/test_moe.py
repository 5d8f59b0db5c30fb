import pytest
import torch
from torch.nn import functional

from fusegraph.cli.tune.experts import SHAPES
from fusegraph.kernels import tuning
from fusegraph.kernels.activation.reference import GELU_TANH, SILU, activate, clamped_silu
from fusegraph.kernels.moe.pairs_triton import sort_pairs
from fusegraph.kernels.moe.reference import Routes, Shared
from fusegraph.kernels.ops import REFERENCE
from fusegraph.kernels.tuning import ExpertTile, Tuning
from fusegraph.kernels.tuning.experts import HOPPER_TILES, SMALL_TILES


def matrices(target, experts, hidden, size):
    return target.random(experts, 2 * size, hidden) / hidden**0.5, target.random(experts, hidden, size) / size**0.5


def check(target, routes, experts, hidden, size, shared=False):
    tokens = len(routes.experts)
    x, (gate_up, down) = target.random(tokens, hidden), matrices(target, experts, hidden, size)
    unchosen = sorted(set(range(experts)) - set(routes.experts.flatten().tolist()))
    gate_up[unchosen] = down[unchosen] = torch.nan
    shared = Shared(target.random(tokens, hidden), target.random(tokens, 1)) if shared else None
    actual = target.ops.mix_experts(x, routes, gate_up, down, shared)
    assert actual.isfinite().all()
    target.assert_close(actual, REFERENCE.mix_experts(x, routes, gate_up, down, shared))
    if target.device == "cuda":
        assert torch.equal(actual, target.ops.mix_experts(x, routes, gate_up, down, shared))


@pytest.mark.parametrize(
    ("tokens", "experts", "chosen", "hidden", "size", "shared"),
    [(1, 16, 4, 128, 64, True), (7, 6, 2, 136, 40, False), (40, 3, 2, 48, 72, True)],
)
def test_mixing(target, tokens, experts, chosen, hidden, size, shared):
    check(target, REFERENCE.route(target.random(tokens, experts), chosen, True), experts, hidden, size, shared)


def test_pairs_that_are_too_few_to_sort_may_share_an_expert(target):
    routes = Routes(target.ints([[31, 2], [2, 0]]), target.random(2, 2).float())
    assert sort_pairs(routes, 32).counts is None
    check(target, routes, 32, 16, 24)


@pytest.mark.parametrize(
    "tile",
    [
        HOPPER_TILES[128],
        *(pytest.param(tile, marks=pytest.mark.full) for tile in SMALL_TILES.values()),
        *(
            pytest.param(ExpertTile(height, *shape), marks=pytest.mark.gpu)
            for height, shapes in SHAPES.items()
            for shape in shapes
        ),
    ],
    ids=lambda tile: "-".join(map(str, tile)),
)
def test_each_tile_at_sizes_that_it_does_not_divide(target, tile, monkeypatch):
    if target.device == "cuda" and (
        target.dtype == torch.float32 or not tuning.of_device(torch.device("cuda")).card.is_hopper
    ):
        pytest.skip("the largest tiles need 16 bits and Hopper's shared memory")
    if target.device == "cpu" and tile not in (HOPPER_TILES[128], *SMALL_TILES.values()):
        pytest.skip("too many for the interpreter")
    monkeypatch.setattr(Tuning, "expert_tile", lambda own, gemm: tile)
    experts = target.ints([[2]] * (tile.pairs + 3) + [[0]])
    check(target, Routes(experts, torch.ones(len(experts), 1, device=target.device)), 3, 264, 136)


def test_the_activations_are_the_published_ones():
    gate, up = 5 * torch.randn(2, 8, 32, generator=torch.Generator().manual_seed(0))
    capped = gate.clamp(max=7)
    published = {
        SILU: functional.silu(gate) * up,
        GELU_TANH: functional.gelu(gate, approximate="tanh") * up,
        clamped_silu(1.702, 7.0): (up.clamp(-7, 7) + 1) * capped * torch.sigmoid(1.702 * capped),
    }
    for activation, expected in published.items():
        torch.testing.assert_close(activate(torch.cat([gate, up], 1), activation), expected)


@pytest.mark.parametrize("activation", [GELU_TANH, clamped_silu(1.702, 1.0)], ids=["gelu", "clamped"])
def test_other_activations_with_biases_and_a_shared_expert_without_a_gate(target, activation):
    x, (gate_up, down) = target.random(5, 48), matrices(target, 3, 48, 40)
    x[4, 0] = torch.nan  # a clamp must not hide it
    routes, shared = REFERENCE.route(target.random(5, 3), 2, True), Shared(target.random(5, 48))
    arguments = x, routes, gate_up, down, shared, activation, target.random(3, 80), target.random(3, 48)
    actual = target.ops.mix_experts(*arguments)
    assert actual.isnan().any(1).tolist() == [False, False, False, False, True]
    target.assert_close(actual, REFERENCE.mix_experts(*arguments))


@pytest.mark.parametrize(
    "counts",
    [
        [0, 0, 0, 64],
        [17, 17, 17, 1],
        [16, 0, 33, 0],
        [65, 1, 65, 1],
        pytest.param([2000, 0, 99], marks=pytest.mark.full),
    ],
)
def test_any_spread_of_tokens_over_experts_fits_the_grid(target, counts):
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    experts = target.ints(experts[torch.randperm(len(experts), generator=target.generator), None])
    check(target, Routes(experts, target.random(len(experts), 1).float().sigmoid()), len(counts), 16, 16)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 32, 512, 2048, 8192])
@pytest.mark.parametrize(("experts", "size"), [(256, 512), (128, 768)])
@pytest.mark.parametrize("target", [("cuda", torch.bfloat16)], indirect=True)
def test_published_sizes(target, tokens, experts, size):
    check(target, target.ops.route(target.random(tokens, experts), 8, True), experts, 2048, size, shared=True)
