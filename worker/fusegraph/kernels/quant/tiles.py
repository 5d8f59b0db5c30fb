"""Choosing the tile of a quantized GEMM. Triton's usual ones are reasoned from a card's limits."""

import torch
from torch import Tensor

from fusegraph.kernels import tuning
from fusegraph.kernels.quant import hopper_tiles
from fusegraph.kernels.quant.tables import QuantizedGemm, QuantizedTile
from fusegraph.kernels.quant.weight import Encoding, QuantizedWeight
from fusegraph.kernels.tuning.cards import KIB, Card
from fusegraph.kernels.tuning.tables import AnyQuantizedTile

# By their height. The low ones wait for the weights, so they are small enough for three to share a multiprocessor.
WEIGHT_ONLY = {
    16: QuantizedTile(tokens=16, rows=64, inputs=256, warps=4, stages=4),
    32: QuantizedTile(tokens=32, rows=64, inputs=128, warps=4, stages=4),
    64: QuantizedTile(tokens=64, rows=128, inputs=64, warps=8, stages=5),
    128: QuantizedTile(tokens=128, rows=128, inputs=64, warps=8, stages=4),
}
# It decodes each weight half as often, but its sums take half of a thread's registers.
TALL = QuantizedTile(tokens=256, rows=128, inputs=64, warps=8, stages=4)
FP8_CORES = QuantizedTile(tokens=128, rows=128, inputs=128, warps=8, stages=4, fp8=True)
FLOAT32 = QuantizedTile(tokens=16, rows=32, inputs=64, warps=4, stages=2)  # it multiplies without tensor cores
AMPLE_SHARED_BYTES = 200 * KIB
MOST_WEIGHT_ONLY_TOKENS = 64  # up to here FP8 cores would only add a launch, since reading the weights is all the cost
LEAST_STEPS, MOST_SPLITS = 4, 8  # of a program that splits the inputs with others
MOST_PARTIAL_SUMS = 1 << 16  # that the last of those programs adds up alone


def tile_for(tokens: int, x: Tensor, weight: QuantizedWeight, gated: bool) -> AnyQuantizedTile:
    """The tile that was measured on this card, or else the usual one. With experts, the tokens are pairs."""
    chosen, gemm = tuning.of_device(x.device), gemm_of(tokens, weight, x.dtype, gated)
    usual = usual_experts_tile if gemm.experts else usual_dense_tile
    return chosen.quantized_tile(gemm) or usual(gemm, weight, x.dtype, chosen.card)


def gemm_of(tokens: int, weight: QuantizedWeight, dtype: torch.dtype, gated: bool) -> QuantizedGemm:
    traits = (
        f"{tuning.types_of(dtype, dtype)} by {weight.encoding}",
        "rows" if weight.scales is None else f"groups of {weight.group}",
        *(["zero points"] if weight.zeros is not None else []),
        *([] if weight.fp8_inputs else ["weight-only"]),
    )
    experts = len(weight.codes) if weight.codes.dim() == 3 else 0
    return QuantizedGemm(", ".join(traits), experts, weight.rows, weight.inputs, gated, tokens)


def can_round(weight: QuantizedWeight, dtype: torch.dtype, card: Card) -> bool:
    """Whether FP8 tensor cores may serve. They take 32 inputs at a time, which must share their scale."""
    return weight.fp8_inputs and dtype.itemsize == 2 and card.capability >= (8, 9) and weight.group >= 32


def rounds_inputs(tokens: int, weight: QuantizedWeight, dtype: torch.dtype, card: Card) -> bool:
    return tokens > MOST_WEIGHT_ONLY_TOKENS and can_round(weight, dtype, card)


def _usual_tile(tokens: int, weight: QuantizedWeight, dtype: torch.dtype, card: Card) -> QuantizedTile:
    """The tile for so many tokens of one matrix, unsplit."""
    ample = card.shared_bytes >= AMPLE_SHARED_BYTES
    if dtype.itemsize > 2:
        tile = FLOAT32
    elif rounds_inputs(tokens, weight, dtype, card):
        tile = FP8_CORES if ample else FP8_CORES._replace(stages=3)
    elif tokens >= 4 * TALL.tokens and card.is_hopper and not weight.kind.has_fp8_blocks:  # those need a second sum
        tile = TALL
    else:
        tile = WEIGHT_ONLY[next((height for height in WEIGHT_ONLY if height >= tokens), max(WEIGHT_ONLY))]
    return fitted(tile, weight)


def fitted(tile: QuantizedTile, weight: QuantizedWeight) -> QuantizedTile:
    """In FP8 a step's sum is scaled as a whole, so a step must lie within one group."""
    return tile._replace(inputs=min(tile.inputs, weight.group)) if weight.encoding is Encoding.FP8 else tile


def usual_experts_tile(
    gemm: QuantizedGemm, weight: QuantizedWeight, dtype: torch.dtype, card: Card
) -> AnyQuantizedTile:
    if card.is_hopper and dtype.itemsize == 2:
        height = experts_height(gemm.tokens, gemm.experts)
        rounds = rounds_inputs(height, weight, dtype, card)
        return hopper_tiles.usual_grouped_tile(gemm, weight.kind, height, rounds, card.processors)
    return triton_experts_tile(gemm.tokens, weight, dtype, card)


def triton_experts_tile(pairs: int, weight: QuantizedWeight, dtype: torch.dtype, card: Card) -> QuantizedTile:
    return _usual_tile(experts_height(pairs, len(weight.codes)), weight, dtype, card)


def experts_height(pairs: int, experts: int) -> int:
    """Room for twice an expert's even share, since each further tile reads its weights again."""
    return 2 * pairs // experts


def usual_dense_tile(gemm: QuantizedGemm, weight: QuantizedWeight, dtype: torch.dtype, card: Card) -> AnyQuantizedTile:
    if card.is_hopper and dtype.itemsize == 2:
        rounds = rounds_inputs(gemm.tokens, weight, dtype, card)
        if (tile := hopper_tiles.usual_tile(gemm, weight.kind, rounds, card.processors)) is not None:
            return tile
    return triton_dense_tile(gemm.tokens, weight, dtype, card)


def triton_dense_tile(tokens: int, weight: QuantizedWeight, dtype: torch.dtype, card: Card) -> QuantizedTile:
    """A tile that is split so that the card has as many programs as it runs at once."""
    tile = _usual_tile(tokens, weight, dtype, card)
    tiles = -(-tokens // tile.tokens) * -(-weight.rows // tile.rows)
    at_once = card.processors * (3 if tile.warps == 4 else 1)
    return tile._replace(splits=max(min(at_once // tiles, most_splits(tile, weight.inputs)), 1))


def most_splits(tile: QuantizedTile, inputs: int) -> int:
    return min(inputs // (LEAST_STEPS * tile.inputs), MOST_PARTIAL_SUMS // (tile.tokens * tile.rows), MOST_SPLITS)
