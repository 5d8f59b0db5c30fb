"""The launchers of the GEMMs with a quantized weight on Hopper, dense or grouped, and their guards.

A `WeightOnlyTile` runs `hopper.cu`. A `HopperTile` rounds the activations to FP8, and runs `gemm/hopper.cu`.
"""

import ctypes
import math
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor
from triton import cdiv

from fusegraph.kernels.gemm import hopper as gemm
from fusegraph.kernels.gemm import pipeline
from fusegraph.kernels.gemm.operands import GemmKind, Operands, all_of
from fusegraph.kernels.gemm.pipeline import FILES, SLAB, WARP, WARPGROUP
from fusegraph.kernels.nvrtc.compiler import source_of
from fusegraph.kernels.nvrtc.launch import Kernel, address, matrix_map
from fusegraph.kernels.quant.hopper_tiles import FP8_GROUP, shared_bytes
from fusegraph.kernels.quant.rounding_triton import round_inputs
from fusegraph.kernels.quant.tables import WeightOnlyTile
from fusegraph.kernels.quant.weight import SYMMETRIC_ZERO, Encoding, QuantizedWeight, WeightKind
from fusegraph.kernels.tuning import HopperTile

MOST_PASS_COLUMNS = 192  # whose sums fit the registers twice
_BLOCKS = [(name, ctypes.c_int) for name in ("groups", "blocks", "block_rows")]


class _Weight(ctypes.Structure):
    """Laid out as in `hopper.cu`."""

    _fields_ = (*((name, ctypes.c_void_p) for name in ("block_scales", "row_scales")), *_BLOCKS)


class _Scales(ctypes.Structure):
    """Laid out as in `fp8_sums.cuh`."""

    _fields_ = (*((name, ctypes.c_void_p) for name in ("of_tokens", "of_blocks", "of_rows")), *_BLOCKS)


@cache
def kernel(tile: WeightOnlyTile | HopperTile, weight: WeightKind, kind: GemmKind) -> Kernel:
    constants = {"BLOCK_SCALED": weight.has_fp8_blocks, "ROW_SCALED": weight.row_scales}
    if isinstance(tile, HopperTile):
        return _fp8_kernel(tile, kind, constants)
    return _weight_only_kernel(tile, weight, kind, constants)


def _fp8_kernel(tile: HopperTile, kind: GemmKind, constants: Mapping[str, int]) -> Kernel:
    passes, borrows = cdiv(tile.columns, MOST_PASS_COLUMNS), tile.rows > 64 and tile.columns > 128
    own = {**constants, "ROTATED": False, "PASSES": passes, "PIECE": _piece(tile)}
    return gemm.kernel_with("quant/fp8_sums.cuh", tile, kind, tile.columns // passes, borrows, **own)


def _weight_only_kernel(
    tile: WeightOnlyTile, weight: WeightKind, kind: GemmKind, constants: Mapping[str, int]
) -> Kernel:
    copiers = max(pipeline.copiers_for(kind, tile.tokens), WARP if weight.has_fp8_blocks else 1)
    threads = 2 * tile.rows + max(copiers, WARPGROUP if tile.tokens > 128 else WARP)
    room = shared_bytes(tile, weight, kind.experts)
    own = {
        **constants,
        **pipeline.constants_of(kind, tile.tokens, tile.rows),
        **{each.name: each is weight.encoding for each in Encoding},
        "GROUP": weight.group,
        "ZEROS": weight.zeros,
        "SYMMETRIC_ZERO": SYMMETRIC_ZERO,
        "MANTISSA": round(-math.log2(torch.finfo(kind.dtype).eps)),
        "ROWS": tile.rows,
        "DEPTH": tile.inputs,
        "WEIGHT_BYTES": tile.rows * tile.inputs * weight.encoding.bits // 8,
        "STAGES": tile.stages,
        "SPLITS": tile.splits,
        "SHARERS": 1,
        "BAND": 1,
        "WARPS": tile.rows // 16,
        "COPIERS": copiers,
        "THREADS": threads,
        "SHARED_BYTES": room,
    }
    source = source_of([*FILES, "quant/decode.cuh", "quant/hopper.cu"], kind.dtype, tile.tokens, own)
    return Kernel("hopper_weight_only_gemm", source, threads, room, tile.splits)


def _piece(tile: HopperTile) -> int:
    """The most neighbouring rows of a tile that are sure to lie in one block of 128."""
    return math.gcd(tile.columns // 2, FP8_GROUP)


def fits(operands: Operands, weight: QuantizedWeight, tile: WeightOnlyTile | HopperTile) -> bool:
    """Whether the kernel can run this GEMM. It gets bare addresses, and copies 16 bytes at a time."""
    fp8, gated = weight.encoding is Encoding.FP8, operands.activation is not None
    half = weight.rows // 2 if gated else weight.rows  # where a tile's second half may begin
    scale_type = torch.float32 if fp8 else operands.x.dtype if weight.encoding is Encoding.INT4 else torch.uint8
    types = (weight.scales, scale_type), (weight.zeros, torch.uint8), (weight.row_scales, torch.float32)
    copied = (weight.codes,) if fp8 else (weight.codes, weight.scales, weight.zeros)
    if not operands.fit() or not all(all_of(dtype, each) for each, dtype in types):
        return False
    if (
        half % 16
        or (weight.scales is None and not fp8)
        or any(each is not None and each.data_ptr() % 16 for each in copied)
    ):
        return False
    depth, piece = (FP8_GROUP, _piece(tile)) if isinstance(tile, HopperTile) else (tile.inputs, 8)
    blocks_align = weight.group == FP8_GROUP and not weight.block_rows % piece and not (gated and half % piece)
    if weight.kind.has_fp8_blocks and not blocks_align:
        return False
    return weight.inputs > (tile.splits - 1) * depth and (fp8 or isinstance(tile, WeightOnlyTile))


def multiply(operands: Operands, weight: QuantizedWeight, tile: WeightOnlyTile | HopperTile) -> Tensor:
    """`x` is contiguous."""
    x, chosen = operands.x, kernel(tile, weight.kind, operands.kind)
    blocks = cdiv(weight.inputs, weight.group), cdiv(weight.rows, weight.block_rows), weight.block_rows
    of_weight = address(weight.scales), address(weight.row_scales), *blocks
    if isinstance(tile, HopperTile):
        rounded, of_tokens = round_inputs(x, FP8_GROUP)
        in_pairs, scales = operands._replace(x=rounded.view(torch.int16)), _Scales(address(of_tokens), *of_weight)
        return gemm.launch(chosen, tile, in_pairs, weight.codes.view(torch.int16), scales=scales)

    codes = matrix_map(weight.codes.flatten(0, -2), tile.rows // 2, tile.inputs * weight.encoding.bits // 32)

    def of_groups(tensor: Tensor | None) -> object:
        if tensor is None or weight.encoding is Encoding.FP8:
            return codes  # which stands in for a map that is not read
        return matrix_map(tensor.flatten(0, -2), cdiv(tile.inputs, weight.group), tile.rows // 2, swizzled=False)

    chosen.launch(
        x.device,
        pipeline.blocks_for(operands, chosen, tile.tokens, tile.rows, tile.splits > 1),
        matrix_map(x, tile.tokens, SLAB),
        codes,
        of_groups(weight.scales),
        of_groups(weight.zeros),
        pipeline.arguments_of(operands),
        _Weight(*of_weight),
    )
    return operands.out
