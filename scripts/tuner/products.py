"""The fastest tile for a product, or cuBLAS. It is timed after a norm, as in a step."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from triton import cdiv
from triton.runtime.errors import OutOfResources

from fusegraph.bench.baselines import layer_shapes
from fusegraph.kernels import products
from fusegraph.kernels.norm_triton import rms_norm
from fusegraph.kernels.products_triton import SMALLEST_DOT, multiply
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
KIB = 1024


def candidates(product: Product) -> list[Tile | HopperTile]:
    tiles = [tile for tile in TILES if product.rows == 1 or tile.outputs >= SMALLEST_DOT]
    of_hopper = _hopper_tiles(product) if product.rows > 1 and is_hopper() else ()
    return [*(tiles if product.rows <= MOST_TRITON_ROWS else ()), *of_hopper]


def _hopper_tiles(product: Product) -> Iterator[HopperTile]:
    """Small tiles and splits only where they make about one block for each multiprocessor. In half of the shared
    memory, a block leaves room for the next kernel to start."""
    processors = torch.cuda.get_device_properties(DEVICE).multi_processor_count
    heights = {min(max(rows, 32), 128) for rows in (product.rows, product.rows // 2 if product.rows > 64 else 0) if rows}
    heights |= {64} if product.rows == 256 else set()
    for rows, columns, splits, sharers in itertools.product(heights, (32, 64, 96, 128, 192, 256), (1, 2, 4), (1, 2)):
        outputs = columns // (1 + product.gated)
        blocks = cdiv(product.rows, rows) * cdiv(product.outputs, outputs) * splits
        large = splits == 1 and columns >= 128 and rows == max(heights)
        if outputs % (32 if splits == 1 else 8 * splits) or rows * sharers > max(product.rows, 32):
            continue
        if blocks < 0.45 * processors or (blocks > 1.5 * processors and not large) or splits * sharers > 4:
            continue
        for room in (110 * KIB, 226 * KIB) if blocks <= processors else (226 * KIB,) if large else (110 * KIB,):
            stages = (room - (splits > 1) * 4 * rows * columns) // (128 * (rows + columns))
            if stages >= 3:
                yield HopperTile(rows, columns, min(stages, 16), splits, sharers)


def loads(configs: Iterable[ModelConfig], rows: Iterable[int]) -> list[Product]:
    matrices = set()
    for config in configs:
        for layer in range(config.num_layers):
            *others, (both, inputs), down = layer_shapes(config, layer)
            matrices |= {(both // 2, inputs, True), *((*shape, False) for shape in (*others, down))}
    return [Product(count, *matrix) for count in rows for matrix in sorted(matrices)]


def compilations(chosen: Iterable[Product]) -> list[Callable[[], None]]:
    kinds = {
        (each.rows if isinstance(tile, Tile) else 1, each.gated, tile) for each in chosen for tile in candidates(each)
    }
    return [partial(_compile, *kind) for kind in kinds]


def _compile(rows: int, gated: bool, tile: Tile | HopperTile) -> None:
    x, weight = (torch.zeros(count, 256, device=DEVICE, dtype=DTYPE) for count in (rows, 256))
    with suppress(OutOfResources), tuned_as(Tuning(can_chain(), {})):
        multiply(x, weight, None, gated, tile)


class Trial:
    def __init__(self, product: Product) -> None:
        self._gated = product.gated
        self._weights = random_copies(product.outputs * (1 + product.gated), product.inputs, std=product.inputs**-0.5)
        self._x = torch.randn(product.rows, product.inputs, device=DEVICE, dtype=DTYPE)
        self._scale = torch.ones_like(self._x[0])
        reference = products.gated_linear if product.gated else products.linear
        self._expected = reference(self._x.float(), self._weights[0].float(), None)

    def time(self, tile: Tile | HopperTile | None, chained: bool) -> float:
        """Of one norm and one product. Infinite if the tile needs more shared memory than there is."""

        def work() -> None:
            for weight in self._weights:
                multiply(rms_norm(self._x, self._scale, 1e-6), weight, None, self._gated, tile)

        with tuned_as(Tuning(chained, {})):
            try:
                got = multiply(self._x, self._weights[0], None, self._gated, tile)
            except OutOfResources:
                return float("inf")
            require_close(got, self._expected, tile)
            return round(microseconds(work) / len(self._weights), 2)


def tune(product: Product) -> dict[str, Any]:
    trial = Trial(product)
    cublas = trial.time(None, can_chain())
    tried = {each: trial.time(each, can_chain()) for each in candidates(product)}
    tile = min(tried, key=tried.__getitem__, default=None)
    fastest = tried.get(tile, cublas)
    chosen = tile if fastest < MARGIN * cublas else None
    times = {"cublas": cublas, "ours": fastest, "chosen": fastest if chosen else cublas}
    times["unchained"] = trial.time(chosen, False)
    best = sorted(tried.items(), key=lambda each: each[1])[:6]
    print(product, times, *(f"\n  {tuple(each)} {time}" for each, time in best), flush=True)
    return {"product": product._asdict(), "tile": chosen and chosen._asdict(), "microseconds": times}
