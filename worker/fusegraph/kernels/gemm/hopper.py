"""The launcher of the Hopper GEMM in `hopper.cu`, and its guards."""

import ctypes
from functools import cache

import torch
from torch import Tensor
from triton import cdiv

from fusegraph.kernels.gemm.reference import outputs_of
from fusegraph.kernels.nvrtc.compiler import TYPES, source_of
from fusegraph.kernels.nvrtc.launch import Kernel, address, matrix_map
from fusegraph.kernels.rope.reference import HeadNorms
from fusegraph.kernels.tuning import HopperTile

DEPTH, HEAD_DIM = 64, 128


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
    if not _all_of(dtype, pool, query, key) or not _all_of(torch.int32, positions, slots):
        return None
    if rotations.dtype != torch.float32 or pool.shape[3] != HEAD_DIM:
        return None
    return Rope(*map(address, (rotations, positions, slots, pool, query, key)), eps, pool.shape[2])


def shared_bytes(tile: HopperTile) -> int:
    parts = 4 * tile.rows * tile.columns if tile.splits > 1 else 0
    return tile.stages * (2 * DEPTH * (tile.rows + tile.columns) + 16) + parts + 8


@cache
def kernel(tile: HopperTile, dtype: torch.dtype, *, gated: bool, biased: bool, rotated: bool) -> Kernel:
    return kernel_with("gemm/sums.cuh", tile, dtype, tile.columns, GATED=gated, BIASED=biased, ROTATED=rotated)


def kernel_with(
    sums: str, tile: HopperTile, dtype: torch.dtype, mma_columns: int, copying_threads: int = 32, **constants: int
) -> Kernel:
    """The kernel whose tiles are summed by the file `sums`."""
    threads = 128 * cdiv(tile.rows, 64) + copying_threads
    constants |= {name.upper(): value for name, value in tile._asdict().items()}
    constants |= {"THREADS": threads, "SHARED_BYTES": shared_bytes(tile)}
    source = source_of(["gemm/rope.cuh", "gemm/pipeline.cuh", sums, "gemm/hopper.cu"], dtype, mma_columns, constants)
    return Kernel("hopper_product", source, threads, shared_bytes(tile), tile.splits * tile.sharers)


def fits(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tile: HopperTile) -> bool:
    """Whether the kernel can run this GEMM.

    It reads every operand as the 16-bit type of `x`, so with a narrower weight it would read out of bounds. Copies and
    stores go 16 bytes at a time, and each split needs some inputs.
    """
    if x.dtype not in TYPES or not _all_of(x.dtype, weight, bias):
        return False
    inputs, stride, outputs = x.shape[1], x.stride(0), outputs_of(weight, gated)
    aligned = not (inputs | stride | outputs) % 8 and not (x.data_ptr() | weight.data_ptr()) % 16
    return aligned and x.stride(1) == 1 and stride >= inputs > (tile.splits - 1) * DEPTH


def _all_of(dtype: torch.dtype, *tensors: Tensor | None) -> bool:
    return all(each is None or each.dtype == dtype for each in tensors)


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tile: HopperTile, rope: Rope | None = None
) -> Tensor:
    chosen = kernel(tile, x.dtype, gated=gated, biased=bias is not None, rotated=rope is not None)
    return launch(chosen, tile, x, weight, bias, x.new_empty(len(x), outputs_of(weight, gated)), rope)


def launch(
    chosen: Kernel,
    tile: HopperTile,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    rope: Rope | None = None,
    scales: ctypes.Structure | None = None,
) -> Tensor:
    """Fill `out`. Both operands are given as 16-bit elements, whatever they hold."""
    (rows, inputs), outputs = x.shape, out.shape[1]
    blocks = cdiv(rows, tile.rows * tile.sharers) * cdiv(len(weight), tile.columns) * chosen.cluster
    chosen.launch(
        x.device,
        blocks if tile.splits > 1 else min(blocks, chosen.resident(x.device)),
        matrix_map(x, tile.rows, DEPTH),
        matrix_map(weight, tile.columns // 2, DEPTH),
        out,
        bias,
        rows,
        outputs,
        inputs,
        rope or Rope(),
        scales,
    )
    return out
