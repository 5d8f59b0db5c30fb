"""The host's side of `products.cu`."""

import ctypes
from functools import cache

import torch
from torch import Tensor
from triton import cdiv

from fusegraph.kernels.hopper.compiler import TYPES, source_of
from fusegraph.kernels.hopper.launch import Kernel, address, tensor_map
from fusegraph.kernels.rope import HeadNorms
from fusegraph.kernels.tuning import HopperTile

DEPTH, HEAD_DIM = 64, 128


class Rope(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("rotations", "positions", "slots", "pool", "query_norm", "key_norm")),
        ("eps", ctypes.c_float),
        ("kv_heads", ctypes.c_int),
    )


def rope_of(rotations: Tensor, positions: Tensor, pool: Tensor, slots: Tensor, norms: HeadNorms | None) -> Rope | None:
    """None if the kernel cannot do it."""
    query, key, eps = norms or (None, None, 0.0)
    types = all(each is None or each.dtype == pool.dtype for each in (query, key))
    if not (types and pool.shape[3] == HEAD_DIM and positions.dtype == slots.dtype == torch.int32):
        return None
    return Rope(*map(address, (rotations, positions, slots, pool, query, key)), eps, pool.shape[2])


def shared_bytes(tile: HopperTile) -> int:
    parts = 4 * tile.rows * tile.columns if tile.splits > 1 else 0
    return tile.stages * (2 * DEPTH * (tile.rows + tile.columns) + 16) + parts + 8


@cache
def kernel(tile: HopperTile, dtype: torch.dtype, *, gated: bool, biased: bool, rotated: bool) -> Kernel:
    constants = {name.upper(): value for name, value in tile._asdict().items()}
    constants |= {"GATED": gated, "BIASED": biased, "ROTATED": rotated, "SHARED_BYTES": shared_bytes(tile)}
    source = source_of(["rope.cuh", "products.cu"], dtype, tile.columns, constants)
    threads = 128 * cdiv(tile.rows, 64) + 32
    return Kernel("hopper_product", source, threads, shared_bytes(tile), tile.splits * tile.sharers)


def fits(x: Tensor, weight: Tensor, gated: bool, tile: HopperTile) -> bool:
    """Copies and stores go 16 bytes at a time, and each split needs some inputs."""
    inputs, stride, outputs = x.shape[1], x.stride(0), len(weight) // (1 + gated)
    aligned = not (inputs | stride | outputs) % 8 and not (x.data_ptr() | weight.data_ptr()) % 16
    return aligned and x.dtype in TYPES and x.stride(1) == 1 and stride >= inputs > (tile.splits - 1) * DEPTH


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tile: HopperTile, rope: Rope | None = None
) -> Tensor:
    (rows, inputs), outputs = x.shape, len(weight) // (1 + gated)
    chosen = kernel(tile, x.dtype, gated=gated, biased=bias is not None, rotated=rope is not None)
    blocks = cdiv(rows, tile.rows * tile.sharers) * cdiv(outputs, tile.columns // (1 + gated)) * chosen.cluster
    out = x.new_empty(rows, outputs)
    chosen.launch(
        x.device,
        blocks if tile.splits > 1 else min(blocks, chosen.resident(x.device)),
        tensor_map(x, (inputs, rows), (x.stride(0),), (DEPTH, tile.rows)),
        tensor_map(weight, (inputs, len(weight)), (inputs,), (DEPTH, tile.columns // 2)),
        *(out, bias, rows, outputs, inputs, rope or Rope()),
    )
    return out
