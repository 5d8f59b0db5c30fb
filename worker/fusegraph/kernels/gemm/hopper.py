"""The launcher of the Hopper GEMM in `hopper.cu`, and its guards."""

import ctypes
from functools import cache

import torch
from torch import Tensor
from triton import cdiv

from fusegraph.kernels.gemm import pipeline
from fusegraph.kernels.gemm.operands import GemmKind, Operands, all_of
from fusegraph.kernels.gemm.pipeline import FILES, SLAB, WARP, WARPGROUP
from fusegraph.kernels.nvrtc.compiler import source_of
from fusegraph.kernels.nvrtc.launch import Kernel, address, matrix_map
from fusegraph.kernels.rope.reference import HeadNorms
from fusegraph.kernels.tuning import HopperTile
from fusegraph.kernels.tuning.hopper_tiles import shared_bytes

HEAD_DIM = 128
BAND = 16  # tiles whose tokens the cache holds together


class Rope(ctypes.Structure):
    """The arguments of the RoPE epilogue, laid out as in `rope.cuh`."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("rotations", "positions", "slots", "pool", "query_norm", "key_norm")),
        ("eps", ctypes.c_float),
        ("kv_heads", ctypes.c_int),
    )


def rope_of(
    dtype: torch.dtype, rotations: Tensor, positions: Tensor, pool: Tensor, slots: Tensor, norms: HeadNorms | None
) -> Rope | None:
    """The epilogue's arguments for activations of `dtype`, or None if the kernel cannot do it.

    The kernel gets bare addresses, so with a narrower cache it would write out of bounds.
    """
    query, key, eps = norms or (None, None, 0.0)
    if not all_of(dtype, pool, query, key) or not all_of(torch.int32, positions, slots):
        return None
    if rotations.dtype != torch.float32 or pool.shape[3] != HEAD_DIM:
        return None
    return Rope(*map(address, (rotations, positions, slots, pool, query, key)), eps, pool.shape[2])


@cache
def kernel(tile: HopperTile, kind: GemmKind, rotated: bool = False) -> Kernel:
    return kernel_with("gemm/sums.cuh", tile, kind, tile.columns, ROTATED=rotated)


def kernel_with(
    sums: str, tile: HopperTile, kind: GemmKind, mma_columns: int, borrows: bool = False, **own: int
) -> Kernel:
    """The kernel whose tiles are summed by the file `sums`. It `borrows` a third warpgroup's registers."""
    warps, copiers = 4 * cdiv(tile.rows, 64), pipeline.copiers_for(kind, tile.rows)
    room = shared_bytes(tile, kind.experts)
    threads = WARP * warps + max(copiers, WARPGROUP if borrows else WARP)
    constants = {
        **own,
        **pipeline.constants_of(kind, tile.rows, tile.columns),
        "COLUMNS": tile.columns,
        "DEPTH": SLAB,
        "WEIGHT_BYTES": 2 * SLAB * tile.columns,
        "STAGES": tile.stages,
        "SPLITS": tile.splits,
        "SHARERS": tile.sharers,
        "BAND": BAND // tile.sharers,
        "WARPS": warps,
        "COPIERS": copiers,
        "THREADS": threads,
        "SHARED_BYTES": room,
    }
    source = source_of([*FILES, "gemm/rope.cuh", sums, "gemm/hopper.cu"], kind.dtype, mma_columns, constants)
    return Kernel("hopper_product", source, threads, room, tile.splits * tile.sharers)


def fits(operands: Operands, weight: Tensor, tile: HopperTile) -> bool:
    """Whether the kernel can run this GEMM.

    It reads the weight as the type of `x`, so a narrower one would be read out of bounds. Each split needs some inputs.
    """
    x = operands.x
    readable = weight.dtype == x.dtype and weight.is_contiguous() and not weight.data_ptr() % 16
    return readable and operands.fit() and x.shape[1] > (tile.splits - 1) * SLAB


def multiply(operands: Operands, weight: Tensor, tile: HopperTile, rope: Rope | None = None) -> Tensor:
    return launch(kernel(tile, operands.kind, rope is not None), tile, operands, weight, rope)


def launch(
    chosen: Kernel,
    tile: HopperTile,
    operands: Operands,
    weight: Tensor,
    rope: Rope | None = None,
    scales: ctypes.Structure | None = None,
) -> Tensor:
    """Both `x` and the weight are given as 16-bit elements, whatever they hold."""
    x = operands.x
    chosen.launch(
        x.device,
        pipeline.blocks_for(operands, chosen, tile.rows * tile.sharers, tile.columns, tile.splits > 1),
        matrix_map(x, tile.rows, SLAB),
        matrix_map(weight.flatten(0, -2), tile.columns // 2, SLAB),
        pipeline.arguments_of(operands),
        rope or Rope(),
        scales,
    )
    return operands.out
