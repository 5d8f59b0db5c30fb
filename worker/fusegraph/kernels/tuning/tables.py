"""The tiles of the kernels, the keys under which they are looked up, and the table that holds them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fusegraph.kernels.quant.tables import QuantizedGemm, QuantizedTile, WeightOnlyTile
from fusegraph.kernels.tuning.cards import INTERPRETER, Card

MANY_ROWS = 8192  # what is fastest for a GEMM of so many rows also serves more
LOWEST_TILE = 16  # tokens: on tensor cores, fewer cost as much
SIXTEEN_BIT = "16-bit"  # bfloat16 and float16 run at one speed, so a measurement of either serves both


class Tile(NamedTuple):
    """The tile of a Triton GEMM: the part of the weights that a program reads at a time."""

    outputs: int  # below 16, a GEMM of one row, without tensor cores
    inputs: int
    warps: int
    stages: int


class HopperTile(NamedTuple):
    """The tile of a GEMM in `gemm/hopper.cu`."""

    rows: int
    columns: int  # rows of the weights, so twice the outputs if it is gated
    stages: int
    splits: int = 1  # blocks among which the inputs are divided
    sharers: int = 1  # blocks that take different rows, and get the weights from one read


# For a quantized weight, a `HopperTile` rounds the activations to FP8.
AnyQuantizedTile = QuantizedTile | WeightOnlyTile | HopperTile


class Gemm(NamedTuple):
    """The key under which a GEMM's tile is looked up."""

    rows: int
    outputs: int  # of the result, so half the weight's rows if it is gated
    inputs: int
    gated: bool
    rotated: bool = False  # all of `rope.project_and_store` in one kernel; without a tile it takes two
    types: str = SIXTEEN_BIT  # `types_of` the activations and the weight


class AttentionTile(NamedTuple):
    """The tile of a Triton attention kernel."""

    pairs: int  # of a token and a query head; a kernel takes fewer if a sequence has no more
    keys: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor: while there are fewer, decode and beams split the context
    registers: int | None = None  # a limit for each thread, so that more programs run at once


class Attending(NamedTuple):
    """An attention load: the key under which its tile is looked up."""

    kind: str  # decode, prefill or beams
    head_dim: int
    pairs: int  # tokens times query heads
    types: str = SIXTEEN_BIT  # `types_of` the queries and the cache


class ExpertTile(NamedTuple):
    """The tile of a grouped GEMM of experts in Triton."""

    pairs: int  # of a token and an expert
    columns: int  # rows of the weights, so twice the outputs if it is gated
    inputs: int
    warps: int
    stages: int


class ExpertGemm(NamedTuple):
    """The key under which a grouped GEMM's tile is looked up."""

    experts: int
    outputs: int  # of the result
    inputs: int
    gated: bool
    pairs: int
    types: str = SIXTEEN_BIT  # `types_of` the activations and the weights


class ChunkTile(NamedTuple):
    """The tile of the delta rule in a prefill. The warps and stages are those of its scan."""

    tokens: int  # of a chunk; at most 64, which the estimate of memory assumes
    band: int  # columns of S for each program of the scan
    warps: int
    stages: int


class RoundTile(NamedTuple):
    """The launch of the delta rule in a round."""

    warps: int
    stages: int  # of the loop over the pending updates
    registers: int  # a limit for each thread


class DeltaHeads(NamedTuple):
    """The key under which the delta rule's tiles are looked up."""

    value_heads: int
    key_dim: int
    value_dim: int
    types: str = SIXTEEN_BIT


def types_of(activations: torch.dtype, stored: torch.dtype) -> str:
    """The part of a key that keeps a tile from being used for other types than it was measured with."""
    if activations == stored and stored in (torch.bfloat16, torch.float16):
        return SIXTEEN_BIT
    return f"{activations} by {stored}"


@dataclass(frozen=True, slots=True)
class Tuning:
    """The choices for one card."""

    dependent_launch: bool
    tiles: dict[Gemm, Tile | HopperTile | None]  # None: cuBLAS was faster
    attention: dict[Attending, AttentionTile] = field(default_factory=dict)
    hopper_attention: frozenset[Attending] = frozenset()  # the loads at which `attention/hopper.cu` beat their tile
    experts: dict[ExpertGemm, ExpertTile | HopperTile] = field(default_factory=dict)
    delta_prefill: dict[DeltaHeads, ChunkTile] = field(default_factory=dict)
    delta_round: dict[DeltaHeads, RoundTile] = field(default_factory=dict)
    quantized: dict[QuantizedGemm, AnyQuantizedTile] = field(default_factory=dict)
    card: Card = INTERPRETER  # for a kernel that works out its own tile
    files: tuple[str, ...] = ()  # the tuned files that these choices come from

    def tile(self, gemm: Gemm) -> Tile | HopperTile | None:
        """The tile of the most similar matrix, among those of its kind measured at the next number of rows."""
        rows, kind = min(gemm.rows, MANY_ROWS), (gemm.gated, gemm.rotated, gemm.types)
        kin = [each for each in self.tiles if each.rows >= rows and (each.gated, each.rotated, each.types) == kind]

        def distance(other: Gemm) -> tuple[int, float]:
            return other.rows, math.hypot(math.log(other.outputs / gemm.outputs), math.log(other.inputs / gemm.inputs))

        return self.tiles[min(kin, key=distance)] if kin else None

    def expert_tile(self, gemm: ExpertGemm) -> ExpertTile | HopperTile | None:
        """The tile that was measured for these very matrices, at the nearest number of pairs within a factor of 2."""
        kin = {each.pairs: tile for each, tile in self.experts.items() if each._replace(pairs=gemm.pairs) == gemm}
        near = [pairs for pairs in kin if pairs <= 2 * gemm.pairs <= 4 * pairs]
        return kin[min(near, key=lambda pairs: abs(math.log(pairs / gemm.pairs)))] if near else None

    def quantized_tile(self, gemm: QuantizedGemm) -> AnyQuantizedTile | None:
        """The tile that was measured for this very weight at the next number of tokens, if that is near."""
        kin = {each.tokens: tile for each, tile in self.quantized.items() if each._replace(tokens=gemm.tokens) == gemm}
        near = [tokens for tokens in kin if gemm.tokens <= tokens < max(2 * gemm.tokens, LOWEST_TILE + 1)]
        return kin[min(near)] if near else None

    def attention_tile(self, load: Attending) -> AttentionTile | None:
        return None if (nearest := self._nearest(load)) is None else self.attention[nearest]

    def attends_on_hopper(self, load: Attending) -> bool:
        return self._nearest(load) in self.hopper_attention

    def _nearest(self, load: Attending) -> Attending | None:
        """The measured load with the nearest number of pairs, among those of the same kind, head size and types."""
        kind = load.kind, load.head_dim, load.types
        kin = [each for each in self.attention if (each.kind, each.head_dim, each.types) == kind]
        return min(kin, key=lambda each: abs(math.log(each.pairs / load.pairs)), default=None)


UNTUNED = Tuning(dependent_launch=False, tiles={})
