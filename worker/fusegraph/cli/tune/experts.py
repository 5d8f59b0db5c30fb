"""The fastest tile for each of the experts' two grouped GEMMs, by the number of tokens."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from fusegraph.cli.tune.timing import (
    DEVICE,
    DTYPE,
    card,
    copies_for,
    fastest,
    microseconds,
    require_close,
    tuned_as,
)
from fusegraph.kernels.activation.reference import SILU, activate
from fusegraph.kernels.gemm.operands import GemmKind
from fusegraph.kernels.moe.pairs_triton import SortedPairs, sort_pairs
from fusegraph.kernels.moe.reference import Routes
from fusegraph.kernels.moe.routing import route
from fusegraph.kernels.moe.triton import multiply
from fusegraph.kernels.tuning import ExpertGemm, ExpertTile, HopperTile, Tuning
from fusegraph.kernels.tuning.experts import tile_height, usual_expert_tile
from fusegraph.kernels.tuning.hopper_tiles import GROUPED_COLUMNS, grouped_tiles
from fusegraph.models.config import ModelConfig

TOKENS = (1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
POPULARITY = 0.2  # the spread of the experts' mean logits: a trained router is not even, unlike one of random weights
# For each height: columns, inputs, warps and stages. None spills registers on sm_90.
SHAPES = {
    16: [(32, 128, 4, 4), (32, 256, 4, 3), (64, 64, 4, 5), (64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 4, 3)],
    32: [(64, 128, 4, 4), (128, 64, 4, 4), (128, 128, 4, 3), (256, 64, 8, 3)],
    64: [(64, 128, 4, 3), (128, 64, 4, 3), (128, 64, 4, 4), (256, 64, 4, 5), (256, 64, 8, 4)],
    128: [(128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 5), (128, 128, 8, 3), (256, 64, 8, 3), (256, 64, 8, 4)],
}

Choice = ExpertTile | HopperTile


class _Load(NamedTuple):
    """A grouped GEMM, and the experts that each token has."""

    gemm: ExpertGemm
    chosen: int

    @property
    def tokens(self) -> int:
        return self.gemm.pairs // self.chosen

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return 2 * self.gemm.outputs if self.gemm.gated else self.gemm.outputs, self.gemm.inputs

    @property
    def x_shape(self) -> tuple[int, int]:
        return self.tokens if self.gemm.gated else self.gemm.pairs, self.gemm.inputs


def loads(configs: Iterable[ModelConfig]) -> list[_Load]:
    layers = [(moe, config.hidden_size) for config in configs for moe in config.experts]
    return sorted(
        {
            _Load(ExpertGemm(moe.count, outputs, inputs, gated, pairs=tokens * moe.chosen), moe.chosen)
            for moe, hidden in layers
            for outputs, inputs, gated in ((moe.size, hidden, True), (hidden, moe.size, False))
            for tokens in TOKENS
        }
    )


def candidates(gemm: ExpertGemm) -> list[Choice]:
    """Those of the usual height, of half of it and, unless most of that would be padding, of twice it."""
    usual = tile_height(gemm.pairs, gemm.experts)
    tallest = 2 * usual if 4 * gemm.pairs >= usual * gemm.experts else usual
    heights = [height for height in SHAPES if usual // 2 <= height <= tallest]
    of_hopper = {max(height, min(GROUPED_COLUMNS)) for height in heights if card().is_hopper}
    return [
        *(ExpertTile(height, *shape) for height in heights for shape in SHAPES[height]),
        *(tile for height in sorted(of_hopper) for tile in grouped_tiles(height, gemm.experts)),
    ]


def compilations(chosen: Iterable[_Load]) -> list[Callable[[], None]]:
    """Loads that differ only in their tokens share a kernel, unless there is just one token and so no sorting."""
    kinds = {
        (load.gemm._replace(pairs=0), load.chosen, load.tokens == 1, tile): (load, tile)
        for load in chosen
        for tile in candidates(load.gemm)
    }
    return [partial(_compile, load, tile) for load, tile in kinds.values()]


def _compile(load: _Load, tile: Choice) -> None:
    """All pairs go to the first expert, so only that needs memory. CUDA C++ would not take such a stack."""
    if isinstance(tile, HopperTile):
        from fusegraph.kernels.gemm import hopper  # needs a CUDA build of torch

        hopper.kernel(tile, kind_of(load.gemm.gated, load.gemm.experts, load.chosen)).compile()
        return
    zeros = partial(torch.zeros, device=DEVICE, dtype=DTYPE)
    routes = Routes(zeros(load.tokens, load.chosen, dtype=torch.int32), zeros(0))
    weights = zeros(load.matrix_shape).expand(load.gemm.experts, -1, -1)
    with suppress(OutOfResources):
        _multiply(load, tile, zeros(load.x_shape), weights, sort_pairs(routes, load.gemm.experts))


def _multiply(load: _Load, tile: Choice, x: Tensor, weights: Tensor, pairs: SortedPairs) -> Tensor:
    with tuned_as(Tuning(card().can_chain, {}, experts={load.gemm: tile})):
        return multiply(x, weights, None, pairs, SILU if load.gemm.gated else None)


def random_routes(tokens: int, experts: int, chosen: int) -> Routes:
    logits = torch.randn(1 + tokens, experts, device=DEVICE)
    return route(logits[1:] + POPULARITY * logits[0], chosen, renormalize=True)


def sorted_as_in_a_step(routes: Routes, experts: int, gated: bool) -> SortedPairs:
    """The GEMM that is not gated comes second. A copy is no chained kernel, so the pairs are ready after it."""
    pairs = sort_pairs(routes, experts)
    return pairs._replace(order=pairs.order.clone(), settled=not gated)


def kind_of(gated: bool, experts: int, chosen: int) -> GemmKind:
    return GemmKind(DTYPE, SILU if gated else None, False, experts, chosen if gated else 1)


class _Trial:
    """Random inputs, and so many routings of them that a graph finds no weights in the cache."""

    def __init__(self, load: _Load) -> None:
        self._load, gemm = load, load.gemm
        self._x = torch.randn(load.x_shape, device=DEVICE, dtype=DTYPE)
        self._weights = self._x.new_empty(gemm.experts, *load.matrix_shape).normal_(std=gemm.inputs**-0.5)
        routings = [
            random_routes(load.tokens, gemm.experts, load.chosen)
            for _ in range(copies_for(min(gemm.pairs, gemm.experts) * self._weights[0].nbytes))
        ]
        self._sorted = [sorted_as_in_a_step(routes, gemm.experts, gemm.gated) for routes in routings]
        self._expected = self._reference(routings[0].experts.flatten())
        self.bytes_read = sum(len(each.experts.unique()) for each in routings) * self._weights[0].nbytes / len(routings)

    def _reference(self, experts: Tensor) -> Tensor:
        gemm = self._load.gemm
        expected = torch.empty(gemm.pairs, gemm.outputs, device=DEVICE)
        for expert in experts.unique().tolist():
            (pairs,) = torch.where(experts == expert)
            projected = self._x[pairs // (gemm.pairs // len(self._x))].float() @ self._weights[expert].float().T
            expected[pairs] = activate(projected, SILU) if gemm.gated else projected
        return expected

    def time(self, tile: Choice) -> float:
        """Infinite if the tile needs more shared memory than there is."""
        run = partial(_multiply, self._load, tile, self._x, self._weights)

        def work() -> None:
            for pairs in self._sorted:
                run(pairs)

        try:
            got = run(self._sorted[0])
        except OutOfResources:
            return math.inf
        require_close(got, self._expected, (self._load.gemm, tile))
        return microseconds(work) / len(self._sorted)


def tune(load: _Load) -> dict[str, Any]:
    trial, usual = _Trial(load), usual_expert_tile(load.gemm, card())
    tile, times = fastest(usual, candidates(load.gemm), trial.time)
    rates = {
        "GBPerSecond": round(trial.bytes_read / times[tile] / 1e3),
        "TFLOPS": round(2 * load.gemm.pairs * math.prod(load.matrix_shape) / times[tile] / 1e6),
    }
    print(load.gemm, rates, *(f"{tuple(each)} {time:.2f};" for each, time in times.items()), flush=True)
    found = {"usual": round(times[usual], 2), "chosen": round(times[tile], 2)}
    return {"load": load.gemm._asdict(), "tile": tile._asdict(), "microseconds": found, **rates}
