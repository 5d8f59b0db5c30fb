"""The tiles that suit the quantized GEMMs in CUDA C++."""

import itertools
import math
from collections.abc import Iterator
from functools import cache

from triton import cdiv

from fusegraph.kernels.quant.tables import QuantizedGemm, WeightOnlyTile
from fusegraph.kernels.quant.weight import Encoding, WeightKind
from fusegraph.kernels.tuning import Gemm, HopperTile
from fusegraph.kernels.tuning.hopper_tiles import HALF_ROOM, WHOLE_ROOM, grouped_tiles, hopper_tiles, table_bytes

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
MOST_GROUPED_TOKENS = 128
SPLITS, MOST_STAGES = (1, 2, 3, 4, 6, 8), 16
WARPGROUP_ROWS, STAGE_ROW_BYTES = 64, 128
MOST_DOUBLED_SUMS = 192 * 64  # that fit the registers beside those of one group
OVERHEAD_INPUTS = 512  # that a block could sum in the time that it takes to start and to end
FEW_TOKENS, READING_WARPGROUPS = 32, 2.3  # for each multiprocessor, with so few
BLOCK_BYTES = 1024  # of shared memory, that the driver takes for each block


def shared_bytes(tile: WeightOnlyTile, kind: WeightKind, experts: int) -> int:
    """As `hopper.cu` lays them out."""
    of_half = cdiv(tile.inputs, kind.group) * tile.rows // 2
    scales = cdiv(of_half * (2 if kind.encoding is Encoding.INT4 else 1), 128) + kind.zeros * cdiv(of_half, 128)
    operands = tile.inputs * (2 * tile.tokens + tile.rows * kind.encoding.bits // 8)
    stage = operands + (128 if kind.encoding is Encoding.FP8 else 256 * scales) + 16
    parts = tile.splits * cdiv(tile.tokens // 8, tile.splits) * 32 * tile.rows if tile.splits > 1 else 0
    return int(tile.stages * stage + parts + 8 + table_bytes(experts))


@cache
def usual_tile(
    gemm: QuantizedGemm, kind: WeightKind, rounds: bool, processors: int
) -> WeightOnlyTile | HopperTile | None:
    """The tile that gives the busiest multiprocessor the least work. `rounds`: the activations go to FP8.

    With few tokens it is instead the one that keeps enough reads in flight. The constants are fitted to four models on
    an H100, where the choice is on average 2% slower than the best tile if it rounds, and 7% if not.
    """

    def work_in_fp8(tile: HopperTile) -> tuple[float, int, int]:
        cluster = tile.splits * tile.sharers
        blocks = cdiv(gemm.tokens, tile.rows * tile.sharers) * cdiv(gemm.rows, tile.columns) * cluster
        usable = processors if cluster <= 2 else 0.91 * processors  # large clusters leave some idle
        of_input = tile.rows * tile.columns + 64 * (tile.rows + tile.columns)
        inputs = gemm.inputs / tile.splits + (OVERHEAD_INPUTS if tile.splits > 1 else 0)
        return math.ceil(blocks / usable) * of_input * inputs, -tile.stages, -tile.sharers

    def work(tile: WeightOnlyTile) -> tuple[float, int]:
        inputs = gemm.inputs / tile.splits + OVERHEAD_INPUTS
        return cdiv(_blocks(gemm, tile), processors) * tile.rows * (tile.tokens + 16) * inputs, -tile.stages

    def crowding(tile: WeightOnlyTile) -> tuple[float, int, int]:
        warpgroups = _blocks(gemm, tile) * tile.rows / WARPGROUP_ROWS / processors
        return abs(math.log(warpgroups / READING_WARPGROUPS)), tile.rows, -tile.stages

    if rounds:
        return min(fp8_tiles(gemm, processors), key=work_in_fp8, default=None)
    return min(
        weight_only_tiles(gemm, kind, processors), key=crowding if gemm.tokens <= FEW_TOKENS else work, default=None
    )


def fp8_tiles(gemm: QuantizedGemm, processors: int) -> Iterator[HopperTile]:
    """Those of a 16-bit GEMM with the same bytes, and with whole warpgroups of tokens."""
    tokens, outputs = WARPGROUP_ROWS * cdiv(gemm.tokens, WARPGROUP_ROWS), gemm.rows // (1 + gemm.gated)
    return hopper_tiles(Gemm(tokens, outputs, gemm.inputs // 2, gemm.gated), processors)


def weight_only_tiles(gemm: QuantizedGemm, kind: WeightKind, processors: int) -> Iterator[WeightOnlyTile]:
    """Splits only where they fill the card. In half of the shared memory, the next kernel can start on its weights."""
    for tile, room in itertools.product(_shapes(gemm, kind), (WHOLE_ROOM, HALF_ROOM)):
        blocks, steps = _blocks(gemm, tile), cdiv(gemm.inputs, tile.inputs)
        one_wave = blocks <= processors * _most_together(tile)
        if tile.splits > 1 and (not one_wave or steps < 2 * tile.splits):
            continue
        if 2 * blocks < processors and steps >= 4 * tile.splits and tile.splits < max(SPLITS):  # more splits do better
            continue
        together, own_steps = cdiv(blocks, processors) if one_wave else 1, cdiv(steps, tile.splits)
        stages = _stages_in(room // together, tile, kind, 0)
        if stages >= min(3, own_steps + 1):
            yield tile._replace(stages=min(stages, max(own_steps, 2)))


def usual_grouped_tile(
    gemm: QuantizedGemm, kind: WeightKind, height: int, rounds: bool, processors: int
) -> WeightOnlyTile | HopperTile:
    """For experts that seldom have more than `height` pairs. A third warpgroup hides the decoding of the others."""
    if rounds:
        return next(grouped_tiles(128, gemm.experts))
    tokens = next(each for each in SHAPES if each >= min(height, _most_tokens(kind, 192), MOST_GROUPED_TOKENS))
    few = min(gemm.tokens, gemm.experts) * gemm.rows < 2 * 128 * processors
    rows = 192 if tokens > min(SHAPES) else 64 if few else 128
    return next(each for each in grouped_weight_only_tiles(tokens, kind, gemm.experts) if each.rows == rows)


def grouped_weight_only_tiles(tokens: int, kind: WeightKind, experts: int) -> Iterator[WeightOnlyTile]:
    """Those of that height, first with the most blocks on a multiprocessor."""
    for tile in _of_height(tokens, kind):
        for together in range(_most_together(tile), 0, -1):
            if (stages := _stages_in(WHOLE_ROOM // together, tile, kind, experts)) >= 3:
                yield tile._replace(stages=stages)


def _stages_in(room: int, tile: WeightOnlyTile, kind: WeightKind, experts: int) -> int:
    fixed, with_one = (shared_bytes(tile._replace(stages=stages), kind, experts) for stages in (0, 1))
    return min((room - BLOCK_BYTES - fixed) // (with_one - fixed), MOST_STAGES)


def _shapes(gemm: QuantizedGemm, kind: WeightKind) -> Iterator[WeightOnlyTile]:
    """Tiles with no stages yet: those that hold all tokens and, if they are many, those that hold half."""
    tallest = next((each for each in SHAPES if each >= gemm.tokens), max(SHAPES))
    for tokens in (tallest // 2, tallest) if tallest >= 128 else (tallest,):
        yield from (tile._replace(splits=splits) for tile in _of_height(tokens, kind) for splits in SPLITS)


def _of_height(tokens: int, kind: WeightKind) -> list[WeightOnlyTile]:
    widths, inputs = SHAPES[tokens]
    depth = min(inputs, 8 * STAGE_ROW_BYTES // kind.encoding.bits)
    return [WeightOnlyTile(tokens, rows, depth, 0, 1) for rows in widths if tokens <= _most_tokens(kind, rows)]


def _most_tokens(kind: WeightKind, rows: int) -> int:
    return max(each for each in SHAPES if not kind.has_fp8_blocks or rows * each <= MOST_DOUBLED_SUMS)


def _blocks(gemm: QuantizedGemm, tile: WeightOnlyTile) -> int:
    return int(cdiv(gemm.tokens, tile.tokens) * cdiv(gemm.rows, tile.rows) * tile.splits)


def _most_together(tile: WeightOnlyTile) -> int:
    """About how many blocks the registers of a multiprocessor hold."""
    if tile.rows == WARPGROUP_ROWS and tile.tokens <= 32:
        return 3
    return 2 if tile.rows * tile.tokens <= 4096 else 1
