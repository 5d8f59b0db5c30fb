"""The tiles that suit the quantized GEMMs in CUDA C++."""

import itertools
import math
from collections.abc import Iterator
from functools import cache

from triton import cdiv

from fusegraph.kernels.quant.tables import QuantizedGemm, WeightOnlyTile
from fusegraph.kernels.quant.weight import Encoding, WeightKind
from fusegraph.kernels.tuning import Gemm, HopperTile
from fusegraph.kernels.tuning.hopper_tiles import HALF_ROOM, WHOLE_ROOM, hopper_tiles

FP8_GROUP = 128  # the inputs of a stage, if both operands are FP8
# For each number of tokens: the rows whose sums fit the registers, and the most inputs of a stage.
SHAPES = {
    8: ((64, 128, 192), 256),
    16: ((64, 128, 192), 256),
    32: ((64, 128, 192), 256),
    64: ((64, 128, 192), 128),
    128: ((128, 192), 64),
    256: ((128,), 64),
}
MOST_STAGES, MOST_BLOCKS = 16, 3  # the latter for each multiprocessor
OVERHEAD_INPUTS = 512  # that a block could sum in the time that it takes to start and to end
BLOCK_BYTES = 1024  # of shared memory, that the driver takes for each block


def shared_bytes(tile: WeightOnlyTile, kind: WeightKind) -> int:
    """As `hopper.cu` lays them out."""
    of_half = cdiv(tile.inputs, kind.group) * tile.rows // 2
    scales = cdiv(of_half * (2 if kind.encoding is Encoding.INT4 else 1), 128) + kind.zeros * cdiv(of_half, 128)
    operands = tile.inputs * (2 * tile.tokens + tile.rows * kind.encoding.bits // 8)
    stage = operands + (128 if kind.encoding is Encoding.FP8 else 256 * scales) + 16
    parts = tile.splits * cdiv(tile.tokens // 8, tile.splits) * 32 * tile.rows if tile.splits > 1 else 0
    return int(tile.stages * stage + parts + 8)


@cache
def usual_tile(
    gemm: QuantizedGemm, kind: WeightKind, rounds: bool, processors: int
) -> WeightOnlyTile | HopperTile | None:
    """The tile that gives the busiest multiprocessor the least work. `rounds`: the activations go to FP8.

    The constants are fitted to Qwen3-8B on an H100, where the choice is on average 2% slower than the best tile if it
    rounds, and 8% if not.
    """

    def work_in_fp8(tile: HopperTile) -> tuple[float, int, int]:
        blocks = (
            cdiv(gemm.tokens, tile.rows * tile.sharers) * tile.sharers * cdiv(gemm.rows, tile.columns) * tile.splits
        )
        usable = processors if tile.splits * tile.sharers <= 2 else 0.91 * processors  # large clusters leave some idle
        of_input = tile.rows * tile.columns + 64 * (tile.rows + tile.columns)
        inputs = gemm.inputs / tile.splits + (OVERHEAD_INPUTS if tile.splits > 1 else 0)
        return math.ceil(blocks / usable) * of_input * inputs, -tile.stages, -tile.sharers

    def work(tile: WeightOnlyTile) -> tuple[float, int]:
        blocks = cdiv(gemm.tokens, tile.tokens) * cdiv(gemm.rows, tile.rows) * tile.splits
        inputs = gemm.inputs / tile.splits + OVERHEAD_INPUTS
        return cdiv(blocks, processors) * tile.rows * (tile.tokens + 16) * inputs, -tile.stages

    if rounds:
        return min(fp8_tiles(gemm, processors), key=work_in_fp8, default=None)
    return min(weight_only_tiles(gemm, kind, processors), key=work, default=None)


def fp8_tiles(gemm: QuantizedGemm, processors: int) -> Iterator[HopperTile]:
    """Those of a 16-bit GEMM with the same bytes."""
    return hopper_tiles(Gemm(gemm.tokens, gemm.rows // (1 + gemm.gated), gemm.inputs // 2, gemm.gated), processors)


def weight_only_tiles(gemm: QuantizedGemm, kind: WeightKind, processors: int) -> Iterator[WeightOnlyTile]:
    """Splits only where they fill the card. In half of the shared memory, the next kernel can start on its weights."""
    tallest = next((each for each in SHAPES if each >= gemm.tokens), max(SHAPES))
    for tokens in (each for each in SHAPES if each == tallest or 64 <= each == tallest // 2):
        widths, inputs = SHAPES[tokens]
        inputs = min(inputs, 1024 // kind.encoding.bits)
        for rows, splits, room in itertools.product(widths, (1, 2, 3, 4, 6, 8), (WHOLE_ROOM, HALF_ROOM)):
            blocks, steps = cdiv(gemm.tokens, tokens) * cdiv(gemm.rows, rows) * splits, cdiv(gemm.inputs, inputs)
            together = cdiv(blocks, processors)
            if together > (MOST_BLOCKS if rows == 64 and tokens <= 32 else 2 if rows * tokens <= 4096 else 1):
                together = 0 if splits > 1 else 1
            if not together or 2 * splits > max(steps, 2) or (kind.has_fp8_blocks and rows * tokens > 192 * 64):
                continue
            if 2 * blocks < processors and 4 * splits <= steps and splits < 8:
                continue
            tile = WeightOnlyTile(tokens, rows, inputs, 0, splits)
            fixed = shared_bytes(tile, kind)
            stages = (room // together - BLOCK_BYTES - fixed) // (shared_bytes(tile._replace(stages=1), kind) - fixed)
            if stages >= min(3, cdiv(steps, splits) + 1):
                yield tile._replace(stages=min(stages, MOST_STAGES, max(cdiv(steps, splits), 2)))
