"""The tiles that suit `gemm/hopper.cu` on a card with some number of multiprocessors."""

import itertools
import math
from collections.abc import Iterator

from fusegraph.kernels.tuning.tables import Gemm, HopperTile

WHOLE_ROOM, HALF_ROOM = 226 << 10, 110 << 10  # bytes of shared memory
LEAST_FILL = 0.9  # of what a tile had on the card where it was measured
BANDWIDTH_ROWS = 128  # up to here reading the weights is all the cost, and half of the card can do that
GROUPED_COLUMNS = {32: (128, 64), 64: (256, 128), 128: (256, 192, 128)}  # by the tile's height


def hopper_tiles(gemm: Gemm, processors: int) -> Iterator[HopperTile]:
    """Small tiles and splits only where they make about one block for each multiprocessor. In half of the shared
    memory, a block leaves room for another, or for the next kernel to start."""
    tallest = min(max(gemm.rows, 32), 128)
    heights = {tallest, 64} if 64 < gemm.rows <= 256 else {tallest}
    widths, fewest = ((128,), 0) if gemm.rotated else ((32, 64, 96, 128, 192, 256), processors / 3)
    for rows, columns, splits, sharers in itertools.product(heights, widths, (1, 2, 4), (1, 2)):
        outputs = columns // 2 if gemm.gated else columns
        tile = HopperTile(rows, columns, 0, splits, sharers)
        blocks = _blocks(gemm, tile)
        large = splits == 1 and columns >= 128 and rows == tallest
        if outputs % (32 if splits == 1 else 8 * splits) or (splits > 1 and gemm.rotated) or splits * sharers > 4:
            continue
        if rows * sharers > max(gemm.rows, 32) or blocks < fewest or (blocks > 2 * processors and not large):
            continue
        rooms = [WHOLE_ROOM] if blocks <= processors or large else []
        if rows < 128:
            rooms.append(HALF_ROOM)
        for room in rooms:
            stages = (room - _partial_sum_bytes(tile)) // _stage_bytes(tile)
            if stages >= 3:
                yield tile._replace(stages=min(stages, 16))


def grouped_tiles(height: int, experts: int) -> Iterator[HopperTile]:
    """Those for experts, whose pairs are cut into tiles of that height. The widest and deepest comes first."""
    for columns, room in itertools.product(GROUPED_COLUMNS[height], (WHOLE_ROOM, HALF_ROOM)):
        tile = HopperTile(height, columns, 0)
        stages = (room - table_bytes(experts)) // _stage_bytes(tile)
        if stages >= 3 and (room == WHOLE_ROOM or height < 128):
            yield tile._replace(stages=min(stages, 16))


def shared_bytes(tile: HopperTile, experts: int) -> int:
    """As `hopper.cu` lays them out."""
    return tile.stages * (_stage_bytes(tile) + 16) + _partial_sum_bytes(tile) + 8 + table_bytes(experts)


def table_bytes(experts: int) -> int:
    """Of shared memory, in which `tiles.cuh` finds each expert's tiles."""
    return 8 * (experts + 1) if experts else 0


def carried_over(gemm: Gemm, tile: HopperTile, measured_with: int, processors: int) -> HopperTile | None:
    """The tile, or the most similar one that fills a card of so many processors about as well. Failing that, cuBLAS.

    The 128 blocks that run at once on 132 processors would need a second wave on 114, for just 14 of them.
    """
    needed = LEAST_FILL * _fill(gemm, tile, measured_with)

    def suits(other: HopperTile) -> bool:
        one_wave = waves(gemm, other, processors) <= 1 and 2 * _blocks(gemm, other) >= processors
        return (one_wave and gemm.rows <= BANDWIDTH_ROWS) or _fill(gemm, other, processors) >= needed

    def distance(other: HopperTile) -> float:
        return math.dist(map(math.log, tile), map(math.log, other))

    return min(filter(suits, (tile, *hopper_tiles(gemm, processors))), key=distance, default=None)


def waves(gemm: Gemm, tile: HopperTile, processors: int) -> float:
    """The GEMM's blocks, over those that run at once."""
    room = tile.stages * _stage_bytes(tile) + _partial_sum_bytes(tile)
    return _blocks(gemm, tile) / (2 * processors if room <= HALF_ROOM else processors)


def _fill(gemm: Gemm, tile: HopperTile, processors: int) -> float:
    """The share of the card that has a block to run, over all waves."""
    exact = waves(gemm, tile, processors)
    return exact / math.ceil(exact)


def _blocks(gemm: Gemm, tile: HopperTile) -> int:
    outputs = tile.columns // 2 if gemm.gated else tile.columns
    return math.ceil(gemm.rows / tile.rows) * math.ceil(gemm.outputs / outputs) * tile.splits


def _stage_bytes(tile: HopperTile) -> int:
    return 128 * (tile.rows + tile.columns)


def _partial_sum_bytes(tile: HopperTile) -> int:
    return 4 * tile.rows * tile.columns if tile.splits > 1 else 0
