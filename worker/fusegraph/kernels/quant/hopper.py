"""The launchers of the dense GEMMs with a quantized weight on Hopper, and their guards.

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
from fusegraph.kernels.nvrtc.compiler import TYPES, source_of
from fusegraph.kernels.nvrtc.launch import Kernel, address, matrix_map
from fusegraph.kernels.quant.hopper_tiles import FP8_GROUP, shared_bytes
from fusegraph.kernels.quant.rounding_triton import round_inputs
from fusegraph.kernels.quant.tables import WeightOnlyTile
from fusegraph.kernels.quant.weight import SYMMETRIC_ZERO, Encoding, QuantizedWeight, WeightKind
from fusegraph.kernels.tuning import HopperTile

MOST_PASS_COLUMNS = 192  # whose sums fit the registers twice
COPYING_THREADS, LENDING_THREADS = 32, 128  # a whole warpgroup can lend its registers to those that multiply


class Arguments(ctypes.Structure):
    """Laid out as in `hopper.cu`."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("out", "bias", "block_scales", "row_scales")),
        *((name, ctypes.c_int) for name in ("tokens", "outputs", "inputs", "blocks", "block_rows")),
    )


class Scales(ctypes.Structure):
    """Laid out as in `fp8_sums.cuh`."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("of_tokens", "of_blocks", "of_rows")),
        *((name, ctypes.c_int) for name in ("tokens", "groups", "blocks", "block_rows", "outputs")),
    )


@cache
def kernel(
    tile: WeightOnlyTile | HopperTile, kind: WeightKind, dtype: torch.dtype, gated: bool, biased: bool
) -> Kernel:
    constants = {"GATED": gated, "BIASED": biased, "BLOCK_SCALED": kind.has_fp8_blocks, "ROW_SCALED": kind.row_scales}
    if isinstance(tile, HopperTile):
        return _fp8_kernel(tile, dtype, constants)
    return _weight_only_kernel(tile, kind, dtype, constants)


def _fp8_kernel(tile: HopperTile, dtype: torch.dtype, constants: Mapping[str, int]) -> Kernel:
    passes = cdiv(tile.columns, MOST_PASS_COLUMNS)
    copying_threads = LENDING_THREADS if tile.rows > 64 and tile.columns > 128 else COPYING_THREADS
    own = {**constants, "ROTATED": False, "PASSES": passes, "PIECE": _piece(tile)}
    return gemm.kernel_with("quant/fp8_sums.cuh", tile, dtype, tile.columns // passes, copying_threads, **own)


def _weight_only_kernel(
    tile: WeightOnlyTile, kind: WeightKind, dtype: torch.dtype, constants: Mapping[str, int]
) -> Kernel:
    room, threads = (
        shared_bytes(tile, kind),
        2 * tile.rows + (LENDING_THREADS if tile.tokens > 128 else COPYING_THREADS),
    )
    own = {
        **constants,
        **{name.upper(): value for name, value in tile._asdict().items()},
        **{each.name: each is kind.encoding for each in Encoding},
        "GROUP": kind.group,
        "ZEROS": kind.zeros,
        "SYMMETRIC_ZERO": SYMMETRIC_ZERO,
        "SHARED_BYTES": room,
        "THREADS": threads,
        "MANTISSA": round(-math.log2(torch.finfo(dtype).eps)),
    }
    source = source_of(["quant/decode.cuh", "quant/hopper.cu"], dtype, tile.tokens, own)
    return Kernel("hopper_weight_only_gemm", source, threads, room, tile.splits)


def _piece(tile: HopperTile) -> int:
    """The most neighbouring rows of a tile that are sure to lie in one block of 128."""
    return math.gcd(tile.columns // 2, FP8_GROUP)


def fits(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, gated: bool, tile: WeightOnlyTile | HopperTile
) -> bool:
    """Whether the kernel can run this GEMM. It gets bare addresses, and copies 16 bytes at a time."""
    outputs, fp8 = weight.rows // (1 + gated), weight.encoding is Encoding.FP8
    scale_type = torch.float32 if fp8 else x.dtype if weight.encoding is Encoding.INT4 else torch.uint8
    types = (
        (bias, x.dtype),
        (weight.scales, scale_type),
        (weight.zeros, torch.uint8),
        (weight.row_scales, torch.float32),
    )
    if x.dtype not in TYPES or any(each is not None and each.dtype != dtype for each, dtype in types):
        return False
    copied = (x, weight.codes) if fp8 else (x, weight.codes, weight.scales, weight.zeros)
    if not len(x) or any(each is not None and each.data_ptr() % 16 for each in copied):
        return False
    if outputs % 16 or weight.inputs % 8 or (weight.scales is None and not fp8):
        return False
    depth, piece = (FP8_GROUP, _piece(tile)) if isinstance(tile, HopperTile) else (tile.inputs, 8)
    blocks_align = weight.group == FP8_GROUP and not weight.block_rows % piece and not (gated and outputs % piece)
    if weight.kind.has_fp8_blocks and not blocks_align:
        return False
    return weight.inputs > (tile.splits - 1) * depth and (fp8 or isinstance(tile, WeightOnlyTile))


def multiply(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, gated: bool, tile: WeightOnlyTile | HopperTile
) -> Tensor:
    """`quantized_linear` of a contiguous `x`. If it is gated, the activation is SiLU."""
    tokens, outputs, blocks = len(x), weight.rows // (1 + gated), cdiv(weight.rows, weight.block_rows)
    out, chosen = x.new_empty(tokens, outputs), kernel(tile, weight.kind, x.dtype, gated, bias is not None)
    of_weight = address(weight.scales), address(weight.row_scales)
    if isinstance(tile, HopperTile):
        rounded, of_tokens = round_inputs(x, FP8_GROUP)
        scales = Scales(address(of_tokens), *of_weight, *of_tokens.shape, blocks, weight.block_rows, outputs)
        pairs, weight_pairs = rounded.view(torch.int16), weight.codes.view(torch.int16)
        return gemm.launch(chosen, tile, pairs, weight_pairs, bias, out, scales=scales)

    codes = matrix_map(weight.codes, tile.rows // 2, tile.inputs * weight.encoding.bits // 32)

    def of_groups(tensor: Tensor | None) -> object:
        if tensor is None or weight.encoding is Encoding.FP8:
            return codes  # which stands in for a map that is not read
        return matrix_map(tensor, cdiv(tile.inputs, weight.group), tile.rows // 2, swizzled=False)

    tiles = cdiv(tokens, tile.tokens) * cdiv(weight.rows, tile.rows)
    chosen.launch(
        x.device,
        tiles * tile.splits if tile.splits > 1 else min(tiles, chosen.resident(x.device)),
        matrix_map(x, tile.tokens, gemm.DEPTH),
        codes,
        of_groups(weight.scales),
        of_groups(weight.zeros),
        Arguments(address(out), address(bias), *of_weight, tokens, outputs, weight.inputs, blocks, weight.block_rows),
    )
    return out
