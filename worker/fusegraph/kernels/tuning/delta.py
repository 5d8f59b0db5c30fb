"""The tiles of the delta rule where it was not measured. They were the fastest for Qwen3.5 on an H100."""

import math

from fusegraph.kernels.tuning.cards import KIB, Card
from fusegraph.kernels.tuning.tables import SIXTEEN_BIT, ChunkTile, DeltaHeads, RoundTile

# Two programs fit on a multiprocessor, so that one computes while the other waits for its S.
USUAL_ROUND_TILE = RoundTile(warps=4, stages=3, registers=255)
# Exact float32 products run without the tensor cores, in registers.
FLOAT_TILE = ChunkTile(tokens=16, band=16, warps=8, stages=1)
SMALL_TILE = ChunkTile(tokens=64, band=32, warps=4, stages=2)
PIPELINED_SHARED_BYTES, PIPELINED_KEY_DIM = 200 * KIB, 128


def usual_chunk_tile(heads: DeltaHeads, card: Card) -> ChunkTile:
    if heads.types != SIXTEEN_BIT:
        return FLOAT_TILE
    if card.shared_bytes < PIPELINED_SHARED_BYTES or heads.key_dim > PIPELINED_KEY_DIM:
        return SMALL_TILE
    # With two stages the scan asks for its next chunk just before it waits for that. Three hide the wait, but leave
    # room for one program on a multiprocessor, so the bands must be wide enough for a sequence to need only one wave.
    narrow = heads.value_heads * math.ceil(heads.value_dim / SMALL_TILE.band) <= card.processors
    return SMALL_TILE._replace(band=SMALL_TILE.band if narrow else 2 * SMALL_TILE.band, stages=3)
