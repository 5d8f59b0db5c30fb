"""Conversions between floats and FP8 codes, which are held as uint8. They work on GPUs without that type too."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from fusegraph.kernels import fp8

LARGEST = tl.constexpr(fp8.LARGEST)


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    """The codes' values in float16, which holds them all exactly. Without the GPU's help, NaN's code gives 480."""
    if cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # A code's fields, moved to float16's places, are its value over 2^8. That holds for subnormals too.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        values = bits.to(tl.float16, bitcast=True) * 256
    return values


@triton.jit
def decode_byte(pairs: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """`decode` of one byte of each int16."""
    if cuda_capability_geq(8, 9):
        PICK: tl.constexpr = "{ .reg .b32 both; .reg .b16 two; prmt.b32 both, $1, 0, " + ("0x31;" if BYTE else "0x20;")
        WIDEN: tl.constexpr = " cvt.u16.u32 two, both; cvt.rn.f16x2.e4m3x2 $0, two; }"
        values = tl.inline_asm_elementwise(PICK + WIDEN, "=r,r", [pairs], tl.float16, True, 2)
    else:
        values = decode((pairs >> 8 * BYTE).to(tl.uint8))
    return values


@triton.jit
def encode(values: tl.tensor) -> tl.tensor:
    """The codes that are nearest to float32 values, as `fp8.to_fp8` chooses them."""
    if cuda_capability_geq(9, 0):  # before that, Triton would round twice
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = _encode_by_hand(values)
    return codes


@triton.jit
def _encode_by_hand(values: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.abs(values), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)  # ties go to even; the biases differ by 120
    subnormal = (size + 16384).to(tl.int32, bitcast=True) & 0xF  # at 2^14, float32's steps are those of the subnormals
    code = tl.where(values != values, 0x7F, tl.where(size < 0.015625, subnormal, normal))
    return (code | values.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
