"""The tile of a grouped GEMM that was not measured."""

from fusegraph.kernels.tuning.cards import Card
from fusegraph.kernels.tuning.hopper_tiles import grouped_tiles
from fusegraph.kernels.tuning.tables import SIXTEEN_BIT, ExpertGemm, ExpertTile, HopperTile

# By their height. These were the fastest, or nearly, for the experts of Qwen3 and Qwen3.5 on an H100.
HOPPER_TILES = {
    16: ExpertTile(pairs=16, columns=128, inputs=128, warps=4, stages=3),
    32: ExpertTile(pairs=32, columns=128, inputs=128, warps=4, stages=3),
    64: ExpertTile(pairs=64, columns=256, inputs=64, warps=4, stages=5),
    128: ExpertTile(pairs=128, columns=256, inputs=64, warps=8, stages=4),
}
# For other cards. These fit the least shared memory, and were not timed there.
SMALL_TILES = {
    16: ExpertTile(pairs=16, columns=64, inputs=128, warps=4, stages=4),
    32: ExpertTile(pairs=32, columns=128, inputs=64, warps=4, stages=4),
    64: ExpertTile(pairs=64, columns=128, inputs=64, warps=4, stages=4),
    128: ExpertTile(pairs=128, columns=128, inputs=64, warps=8, stages=3),
}


def tile_height(pairs: int, experts: int) -> int:
    """The pairs of an average expert. The further tiles of a busier one find its weights in the L2 cache."""
    return next((height for height in SMALL_TILES if height >= pairs / experts), max(SMALL_TILES))


def usual_expert_tile(gemm: ExpertGemm, card: Card) -> ExpertTile | HopperTile:
    """A tile in CUDA C++ has room for twice an expert's even share."""
    if card.is_hopper and gemm.types == SIXTEEN_BIT:
        return next(grouped_tiles(min(2 * tile_height(gemm.pairs, gemm.experts), 128), gemm.experts))
    return triton_expert_tile(gemm, card)


def triton_expert_tile(gemm: ExpertGemm, card: Card) -> ExpertTile:
    height = tile_height(gemm.pairs, gemm.experts)
    if gemm.types != SIXTEEN_BIT:  # float32 has twice the bytes, and multiplies in registers
        tile = SMALL_TILES[min(height, 64)]
        return tile._replace(inputs=tile.inputs // 2)
    return (HOPPER_TILES if card.is_hopper else SMALL_TILES)[height]
