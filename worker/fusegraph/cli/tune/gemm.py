"""The fastest tile for a GEMM, or cuBLAS. It is timed after a norm, as in a step."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from fusegraph.cli.bench.baselines import layer_shapes
from fusegraph.cli.tune.timing import DEVICE, DTYPE, card, fastest, microseconds, random_copies, require_close, tuned_as
from fusegraph.kernels.gemm.triton import SMALLEST_DOT
from fusegraph.kernels.ops import REFERENCE, Ops, triton_ops
from fusegraph.kernels.rope.reference import HeadNorms
from fusegraph.kernels.tuning import Gemm, HopperTile, Tile, Tuning
from fusegraph.kernels.tuning.hopper_tiles import hopper_tiles
from fusegraph.models.config import ModelConfig
from fusegraph.models.parts.attention import AttentionSpec

TILES = [
    *(
        Tile(n, k, warps, 1)
        for n, k, warps in itertools.product((1, 2, 4, 8), (512, 1024, 2048), (4, 8))
        if n * k > 512
    ),
    *(Tile(n, k, 4, stages) for n, k, stages in itertools.product((16, 32, 64), (128, 256), (3, 5))),
    *(Tile(16, 512, 4, 3), Tile(64, 64, 4, 6), Tile(128, 64, 8, 4)),
]
MOST_TRITON_ROWS, MOST_HEAD_ROWS = 64, 2048
HEAD_DIM, KV_HEADS = 128, 8  # of a rotated GEMM

Choice = Tile | HopperTile | None


def candidates(gemm: Gemm) -> list[Tile | HopperTile]:
    tiles = [tile for tile in TILES if gemm.rows == 1 or tile.outputs >= SMALLEST_DOT]
    of_hopper = hopper_tiles(gemm, card().processors) if gemm.rows > 1 and card().is_hopper else ()
    return [*(tiles if gemm.rows <= MOST_TRITON_ROWS and not gemm.rotated else ()), *of_hopper]


def loads(configs: Iterable[ModelConfig], rows: Iterable[int]) -> list[Gemm]:
    """Those that are rotated come last, since they are held against the best plain GEMM."""
    matrices, heads = set(), set()
    for config in configs:
        heads.add((config.vocab_size, config.hidden_size, False, False))
        for layer in range(config.num_layers):
            *others, (both, inputs), down = layer_shapes(config, layer)
            plain = *others, (both, inputs), down  # with adapters, or another activation than SiLU, none is gated
            matrices |= {(both // 2, inputs, True, False), *((*shape, False, False) for shape in plain)}
            mixer = config.blocks[layer].mixer  # gated attention does not fuse its rotation
            if type(mixer) is AttentionSpec and mixer.head_dim == HEAD_DIM and card().is_hopper:
                matrices.add((*others[0], False, True))
    every = [
        Gemm(count, *matrix)
        for count in rows
        for matrix in sorted(matrices | heads if count <= MOST_HEAD_ROWS else matrices)
    ]
    return sorted(every, key=lambda each: each.rotated)


def compilations(chosen: Iterable[Gemm]) -> list[Callable[[], None]]:
    kinds = {
        (each._replace(rows=each.rows if isinstance(tile, Tile) else 1, outputs=3 * HEAD_DIM, inputs=256), tile)
        for each in chosen
        for tile in candidates(each)
    }
    return [partial(_compile, *kind) for kind in kinds]


def _compile(gemm: Gemm, tile: Tile | HopperTile) -> None:
    with suppress(OutOfResources), tuned_as(Tuning(card().can_chain, {gemm: tile})):
        _Trial(gemm, {}).run(triton_ops())


class _Trial:
    """One GEMM's random inputs and expected result, on which tiles are checked and timed."""

    def __init__(self, gemm: Gemm, known: dict[Gemm, Choice]) -> None:
        self._gemm, self._known = gemm, known
        weight_rows = 2 * gemm.outputs if gemm.gated else gemm.outputs
        self._weights = random_copies(weight_rows, gemm.inputs, std=gemm.inputs**-0.5)
        self._x = torch.randn(gemm.rows, gemm.inputs, device=DEVICE, dtype=DTYPE)
        self._scale = torch.ones_like(self._x[0])
        self._tokens = torch.arange(gemm.rows, device=DEVICE, dtype=torch.int32)
        self._rotations = torch.randn(gemm.rows, HEAD_DIM, device=DEVICE)
        self._pool = self._x.new_empty(gemm.rows, 2, min(gemm.outputs // (3 * HEAD_DIM), KV_HEADS), HEAD_DIM)
        self._expected = self.run(REFERENCE, self._x.float(), self._weights[0].float())

    def run(self, ops: Ops, x: Tensor | None = None, weight: Tensor | None = None) -> Tensor:
        x, weight = self._x if x is None else x, self._weights[0] if weight is None else weight
        if not self._gemm.rotated:
            return (ops.gated_linear if self._gemm.gated else ops.linear)(x, weight, None)
        pool, scale = self._pool.to(x.dtype), self._scale[:HEAD_DIM]
        norms = HeadNorms(scale, scale, 1e-6)
        qkv = ops.project_and_store(x, weight, None, self._rotations, self._tokens, pool, self._tokens, norms)
        return qkv[:, : -2 * pool.shape[2]]

    def time(self, tile: Choice, chained: bool) -> float:
        """Of one norm and one GEMM. Infinite if the tile needs more shared memory than there is."""
        ops, plain = triton_ops(), self._gemm._replace(rotated=False)

        def work() -> None:
            for weight in self._weights:
                self.run(ops, ops.rms_norm(self._x, self._scale, 1e-6), weight)

        with tuned_as(Tuning(chained, {plain: self._known.get(plain), self._gemm: tile})):
            try:
                got = self.run(ops)
            except OutOfResources:
                return float("inf")
            require_close(got, self._expected, (self._gemm, tile))
            return microseconds(work) / len(self._weights)


def tune(chosen: Iterable[Gemm]) -> Iterator[dict[str, Any]]:
    known: dict[Gemm, Choice] = {}
    for gemm in chosen:
        trial = _Trial(gemm, known)
        tile, tried = fastest(None, candidates(gemm), partial(trial.time, chained=card().can_chain))
        known[gemm] = tile
        times = {"without": tried[None], "chosen": tried[tile], "unchained": trial.time(tile, False)}
        print(gemm, *(f"{each and tuple(each)} {time:.2f};" for each, time in tried.items()), flush=True)
        rounded = {name: round(time, 2) for name, time in times.items()}
        yield {"product": gemm._asdict(), "tile": tile and tile._asdict(), "microseconds": rounded}


def chaining_pays(found: Iterable[dict[str, Any]]) -> bool:
    """Each GEMM counts alike. It saves microseconds, which in a sum would drown in the longest GEMMs' noise."""
    times = [each["microseconds"] for each in found if "microseconds" in each]
    return statistics.geometric_mean(each["chosen"] / each["unchained"] for each in times) < 1
