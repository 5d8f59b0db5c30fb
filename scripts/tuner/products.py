"""The fastest tile for a product, or cuBLAS. It is timed after a norm, as in a step."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv
from triton.runtime.errors import OutOfResources

from fusegraph.bench.baselines import layer_shapes
from fusegraph.kernels.ops import REFERENCE, Ops, triton_ops
from fusegraph.kernels.products_triton import SMALLEST_DOT
from fusegraph.kernels.rope import HeadNorms
from fusegraph.kernels.tuning import HopperTile, Product, Tile, Tuning
from fusegraph.models.config import ModelConfig
from tuner.timing import DEVICE, DTYPE, can_chain, is_hopper, microseconds, random_copies, require_close, tuned_as

MARGIN = 0.98  # a kernel of ours must beat cuBLAS by this much
TILES = [
    *(
        Tile(n, k, warps, 1)
        for n, k, warps in itertools.product((1, 2, 4, 8), (512, 1024, 2048), (4, 8))
        if n * k > 512
    ),
    *(Tile(n, k, 4, stages) for n, k, stages in itertools.product((16, 32, 64), (128, 256), (3, 5))),
    *(Tile(16, 512, 4, 3), Tile(64, 64, 4, 6), Tile(128, 64, 8, 4)),
]
MOST_TRITON_ROWS = 64
WHOLE_ROOM, HALF_ROOM = 226 << 10, 110 << 10  # bytes of shared memory
HEAD_DIM, KV_HEADS = 128, 8  # of a rotated product
FINALISTS = 2

Choice = Tile | HopperTile | None


def candidates(product: Product) -> list[Tile | HopperTile]:
    tiles = [tile for tile in TILES if product.rows == 1 or tile.outputs >= SMALLEST_DOT]
    of_hopper = _hopper_tiles(product) if product.rows > 1 and is_hopper() else ()
    return [*(tiles if product.rows <= MOST_TRITON_ROWS and not product.rotated else ()), *of_hopper]


def _hopper_tiles(product: Product) -> Iterator[HopperTile]:
    """Small tiles and splits only where they make about one block for each multiprocessor. In half of the shared
    memory, a block leaves room for another, or for the next kernel to start."""
    processors = torch.cuda.get_device_properties(DEVICE).multi_processor_count
    tallest = min(max(product.rows, 32), 128)
    heights = {tallest, 64} if 64 < product.rows <= 256 else {tallest}
    widths, fewest = ((128,), 0) if product.rotated else ((32, 64, 96, 128, 192, 256), processors / 3)
    for rows, columns, splits, sharers in itertools.product(heights, widths, (1, 2, 4), (1, 2)):
        outputs = columns // (1 + product.gated)
        blocks = cdiv(product.rows, rows) * cdiv(product.outputs, outputs) * splits
        large = splits == 1 and columns >= 128 and rows == tallest
        if outputs % (32 if splits == 1 else 8 * splits) or (splits > 1 and product.rotated) or splits * sharers > 4:
            continue
        if rows * sharers > max(product.rows, 32) or blocks < fewest or (blocks > 2 * processors and not large):
            continue
        halved = [HALF_ROOM] * (rows < 128)
        for room in [WHOLE_ROOM] * (blocks <= processors or large) + halved:
            stages = (room - (splits > 1) * 4 * rows * columns) // (128 * (rows + columns))
            if stages >= 3:
                yield HopperTile(rows, columns, min(stages, 16), splits, sharers)


def loads(configs: Iterable[ModelConfig], rows: Iterable[int]) -> list[Product]:
    """Those that are rotated come last, since they are held against the best plain product."""
    matrices = set()
    for config in configs:
        for layer in range(config.num_layers):
            *others, (both, inputs), down = layer_shapes(config, layer)
            matrices |= {(both // 2, inputs, True, False), *((*shape, False, False) for shape in (*others, down))}
            if config.head_dim == HEAD_DIM and config.delta is None and is_hopper():
                matrices.add((*others[0], False, True))
    every = [Product(count, *matrix) for count in rows for matrix in sorted(matrices)]
    return sorted(every, key=lambda each: each.rotated)


def compilations(chosen: Iterable[Product]) -> list[Callable[[], None]]:
    kinds = {
        (each._replace(rows=each.rows if isinstance(tile, Tile) else 1, outputs=3 * HEAD_DIM, inputs=256), tile)
        for each in chosen
        for tile in candidates(each)
    }
    return [partial(_compile, *kind) for kind in kinds]


def _compile(product: Product, tile: Tile | HopperTile) -> None:
    with suppress(OutOfResources), tuned_as(Tuning(can_chain(), {product: tile})):
        Trial(product, {}).run(triton_ops())


class Trial:
    def __init__(self, product: Product, known: dict[Product, Choice]) -> None:
        self._product, self._known = product, known
        self._weights = random_copies(product.outputs * (1 + product.gated), product.inputs, std=product.inputs**-0.5)
        self._x = torch.randn(product.rows, product.inputs, device=DEVICE, dtype=DTYPE)
        self._scale = torch.ones_like(self._x[0])
        self._tokens = torch.arange(product.rows, device=DEVICE, dtype=torch.int32)
        self._rotations = torch.randn(product.rows, HEAD_DIM, device=DEVICE)
        self._pool = self._x.new_empty(product.rows, 2, min(product.outputs // (3 * HEAD_DIM), KV_HEADS), HEAD_DIM)
        self._expected = self.run(REFERENCE, self._x.float(), self._weights[0].float())

    def run(self, ops: Ops, x: Tensor | None = None, weight: Tensor | None = None) -> Tensor:
        x, weight = self._x if x is None else x, self._weights[0] if weight is None else weight
        if not self._product.rotated:
            return (ops.gated_linear if self._product.gated else ops.linear)(x, weight, None)
        pool, scale = self._pool.to(x.dtype), self._scale[:HEAD_DIM]
        norms = HeadNorms(scale, scale, 1e-6)
        qkv = ops.project_and_store(x, weight, None, self._rotations, self._tokens, pool, self._tokens, norms)
        return qkv[:, : -2 * pool.shape[2]]

    def time(self, tile: Choice, chained: bool) -> float:
        """Of one norm and one product. Infinite if the tile needs more shared memory than there is."""
        ops, plain = triton_ops(), self._product._replace(rotated=False)

        def work() -> None:
            for weight in self._weights:
                self.run(ops, ops.rms_norm(self._x, self._scale, 1e-6), weight)

        with tuned_as(Tuning(chained, {plain: self._known.get(plain), self._product: tile})):
            try:
                got = self.run(ops)
            except OutOfResources:
                return float("inf")
            require_close(got, self._expected, (self._product, tile))
            return microseconds(work) / len(self._weights)


def tune(chosen: Iterable[Product]) -> Iterator[dict[str, Any]]:
    known: dict[Product, Choice] = {}
    for product in chosen:
        trial = Trial(product, known)
        # A card slows down as it warms, so the finalists run again, there and back.
        finalists = [None, *sorted(candidates(product), key=lambda each: trial.time(each, can_chain()))[:FINALISTS]]
        tried = dict.fromkeys(finalists, 0.0)
        for each in (*finalists, *reversed(finalists)):
            tried[each] += trial.time(each, can_chain()) / 2
        tile = known[product] = min(tried, key=lambda each: tried[each] * (MARGIN if each is None else 1))
        times = {"without": tried[None], "chosen": tried[tile], "unchained": trial.time(tile, False)}
        print(product, *(f"{each and tuple(each)} {time:.2f};" for each, time in tried.items()), flush=True)
        rounded = {name: round(time, 2) for name, time in times.items()}
        yield {"product": product._asdict(), "tile": tile and tile._asdict(), "microseconds": rounded}


def chaining_pays(found: Iterable[dict[str, Any]]) -> bool:
    """Each product counts alike. It saves microseconds, which in a sum would drown in the longest products' noise."""
    times = [each["microseconds"] for each in found]
    return statistics.geometric_mean(each["chosen"] / each["unchained"] for each in times) < 1
