"""The Triton kernel of RoPE and the KV write. A program takes a few query, key or value heads of one token."""

import triton
import triton.language as tl
from torch import Tensor

from fusegraph.kernels.dtypes import require_type_of
from fusegraph.kernels.gemm.operands import Operands
from fusegraph.kernels.gemm.triton import linear, tile_for
from fusegraph.kernels.pdl import chained, take_turn
from fusegraph.kernels.rope.reference import HeadNorms
from fusegraph.kernels.tuning import HopperTile

BLOCK_HEADS = 16


@triton.jit
def _head_scale(
    query: tl.tensor, key: tl.tensor, columns: tl.tensor, inside: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    of_query = tl.load(query + columns, mask=inside, other=0.0).to(tl.float32)
    of_key = tl.load(key + columns, mask=inside, other=0.0).to(tl.float32)
    return tl.where(is_query, of_query, of_key)


@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    NORM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    take_turn(CHAINED)
    HALF: tl.constexpr = DIM // 2
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = columns < HALF
    inside = in_half & (head < ALL_HEADS)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS

    source = qkv + (token * ALL_HEADS + head) * DIM + columns
    raw_low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    raw_high = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    angle = rotations + tl.load(positions + token).to(tl.int64) * DIM + columns
    cos = tl.load(angle, mask=in_half, other=0.0)
    sin = tl.load(angle + HALF, mask=in_half, other=0.0)
    slot = tl.load(slots + token).to(tl.int64)

    low, high = raw_low, raw_high
    if NORM:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / DIM + eps)[:, None]
        low *= inverse * _head_scale(query_norm, key_norm, columns, in_half, is_query)
        high *= inverse * _head_scale(query_norm + HALF, key_norm + HALF, columns, in_half, is_query)
    new_low = tl.where(is_value, raw_low, low * cos - high * sin)
    new_high = tl.where(is_value, raw_high, high * cos + low * sin)

    tl.store(source, new_low, mask=inside & is_query)
    tl.store(source + HALF, new_high, mask=inside & is_query)
    target = pool + (slot * 2 * KV_HEADS + head - HEADS) * DIM + columns
    tl.store(target, new_low, mask=inside & (head >= HEADS))
    tl.store(target + HALF, new_high, mask=inside & (head >= HEADS))


def rope_and_store(
    qkv: Tensor, rotations: Tensor, positions: Tensor, pool: Tensor, slots: Tensor, norms: HeadNorms | None
) -> None:
    require_type_of(qkv, cache=pool)
    tokens, all_heads, dim = qkv.shape
    kv_heads = pool.shape[2]
    _rope_and_store[tokens, triton.cdiv(all_heads, BLOCK_HEADS)](
        qkv,
        rotations,
        positions,
        pool,
        slots,
        *(norms or (None, None, 0.0)),
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        BLOCK_HEADS=BLOCK_HEADS,
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        NORM=norms is not None,
        **chained(qkv.device),
    )


def project_and_store(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rotations: Tensor,
    positions: Tensor,
    pool: Tensor,
    slots: Tensor,
    norms: HeadNorms | None,
) -> Tensor:
    if isinstance(tile := tile_for(x, weight, rotated=True), HopperTile):
        from fusegraph.kernels.gemm import hopper  # needs a CUDA build of torch

        rope = hopper.rope_of(x.dtype, rotations, positions, pool, slots, norms)
        if rope is not None and hopper.fits(operands := Operands.of(x, weight, bias, None), weight, tile):
            return hopper.multiply(operands, weight, tile, rope).view(len(x), -1, pool.shape[3])
    qkv = linear(x, weight, bias).view(len(x), -1, pool.shape[3])
    rope_and_store(qkv, rotations, positions, pool, slots, norms)
    return qkv
