"""The choice of an attention kernel's tile, and of the number of programs among which it splits a context."""

import triton
from torch import Tensor

from fusegraph.core.step_plan import PAGE_TOKENS
from fusegraph.kernels import tuning
from fusegraph.kernels.attention.layout import Layout
from fusegraph.kernels.attention.merge_triton import MAX_SPLITS
from fusegraph.kernels.tuning import Attending, AttentionTile

PREFILL_TILE, DECODE_TILE = AttentionTile(64, 64, 4, 2, 2), AttentionTile(32, 64, 4, 3, 2)
WIDE_HEAD = 256  # beyond it, the sums of a tile fit only the registers of eight warps
WGMMA_PAIRS = 64  # the fewest rows that Hopper's large matrix instructions take


def load_of(kind: str, query: Tensor, pool: Tensor) -> Attending:
    tokens, heads, dim = query.shape
    return Attending(kind, dim, tokens * heads, tuning.types_of(query.dtype, pool.dtype))


def tile_for(kind: str, query: Tensor, pool: Tensor, usual: AttentionTile, pairs: int) -> AttentionTile:
    """The tile that was measured on this GPU for such a load. Failing that `usual`, cut down if a head is so many
    bytes that it would not fit shared memory. `pairs` is the most that a sequence has for a KV head."""
    tuned = tuning.of_device(query.device)
    if (measured := tuned.attention_tile(load_of(kind, query, pool))) is not None:
        return measured
    if query.shape[2] <= WIDE_HEAD:
        return usual if query.shape[2] * query.element_size() <= 256 else AttentionTile(32, 32, 4, 2, 2)
    # These are the largest that fit shared memory and hardly spill registers. None has been timed.
    if query.element_size() > 2:
        return AttentionTile(16, 16, 8, 2, 2)
    if kind == "beams" or not tuned.card.is_hopper:  # a beam also holds an ancestor's key and value in registers
        return AttentionTile(16 if kind == "beams" else 32, 32, 8, 2, 2)
    # Over an FP8 cache the query is converted, and so large a tile would then hold all of it in registers.
    large = pairs >= WGMMA_PAIRS and pool.dtype == query.dtype
    return AttentionTile(WGMMA_PAIRS, 32, 8, 2, 1) if large else AttentionTile(32, 32, 8, 3, 2)


def decode_tile(query: Tensor, pool: Tensor, width: int) -> AttentionTile:
    """The tile for a round in which each sequence has `width` tokens. It is looked up by the number of queries."""
    pairs = width * query.shape[1] // pool.shape[2]
    tile = tile_for("decode", query, pool, DECODE_TILE, pairs)
    return tile._replace(pairs=16) if pairs <= 16 else tile


def tile_options(tile: AttentionTile) -> dict[str, int | None]:
    """A launch's arguments."""
    return {
        "BLOCK_M": tile.pairs,
        "BLOCK_N": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "maxnreg": tile.registers,
    }


def count_splits(query: Tensor, layout: Layout, tile: AttentionTile, programs: int) -> int:
    """Into how many parts to cut the context of each of so many programs, to fill the GPU."""
    blocks = triton.cdiv(layout.window + PAGE_TOKENS, tile.keys) if layout.window else MAX_SPLITS
    processors = tuning.of_device(query.device).card.processors
    return min(max(tile.programs * processors // programs, 1), blocks, MAX_SPLITS)
