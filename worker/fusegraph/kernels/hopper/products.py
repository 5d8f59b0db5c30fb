"""The host's side of `products.cu`."""

from functools import cache

import torch
from torch import Tensor
from triton import cdiv

from fusegraph.kernels.hopper.compiler import TYPES, source_of
from fusegraph.kernels.hopper.launch import Kernel, tensor_map
from fusegraph.kernels.tuning import HopperTile

DEPTH = 64


def shared_bytes(tile: HopperTile) -> int:
    parts = 4 * tile.rows * tile.columns if tile.splits > 1 else 0
    return tile.stages * (2 * DEPTH * (tile.rows + tile.columns) + 16) + parts + 8


@cache
def kernel(tile: HopperTile, gated: bool, biased: bool, dtype: torch.dtype) -> Kernel:
    constants = {name.upper(): value for name, value in tile._asdict().items()}
    constants |= {"GATED": gated, "BIASED": biased, "SHARED_BYTES": shared_bytes(tile)}
    source = source_of("products", dtype, tile.columns, constants)
    threads = 128 * cdiv(tile.rows, 64) + 32
    return Kernel("hopper_product", source, threads, shared_bytes(tile), tile.splits * tile.sharers)


def fits(x: Tensor, weight: Tensor, gated: bool, tile: HopperTile) -> bool:
    """Copies and stores go 16 bytes at a time, and each split needs some inputs."""
    sizes = x.shape[1], x.stride(0), len(weight) // (1 + gated)
    aligned = all(size % 8 == 0 for size in sizes) and all(each.data_ptr() % 16 == 0 for each in (x, weight))
    return aligned and x.dtype in TYPES and x.stride(1) == 1 and cdiv(x.shape[1], DEPTH) >= tile.splits


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tile: HopperTile) -> Tensor:
    (rows, inputs), outputs = x.shape, len(weight) // (1 + gated)
    out, chosen = x.new_empty(rows, outputs), kernel(tile, gated, bias is not None, x.dtype)
    blocks = cdiv(rows, tile.rows * tile.sharers) * cdiv(outputs, tile.columns // (1 + gated)) * chosen.cluster
    chosen.launch(
        x.device,
        blocks if tile.splits > 1 else min(blocks, chosen.resident(x.device)),
        tensor_map(x, (inputs, rows), (x.stride(0),), (DEPTH, tile.rows)),
        tensor_map(weight, (inputs, len(weight)), (inputs,), (DEPTH, tile.columns // 2)),
        *(out, bias, rows, outputs, inputs),
    )
    return out
