"""A quantized matrix as memory holds it, and what it means."""

from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusegraph.kernels.fp8 import FP8, LARGEST, to_fp8

GROUPS = (16, 32, 64, 128)  # the numbers of inputs that may share a scale
CHUNK = 32  # each row is padded to a multiple of so many codes
SYMMETRIC_ZERO = 8  # the INT4 code of 0, where a matrix has no zero points
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class Encoding(StrEnum):
    """How a matrix's codes and the scales of its blocks stand for numbers."""

    FP8 = "FP8"  # E4M3 codes; scales in float32
    INT4 = "INT4"  # unsigned codes, less a zero point; scales in the activations' type
    NVFP4 = "NVFP4"  # E2M1 codes; scales are the bytes of E4M3
    MXFP4 = "MXFP4"  # E2M1 codes; scales are bytes, each a power of two plus 127

    @property
    def bits(self) -> int:
        return 8 if self is Encoding.FP8 else 4


class WeightKind(NamedTuple):
    """Which tensors a `QuantizedWeight` has. A kernel is compiled for that."""

    encoding: Encoding
    group: int
    scales: bool
    zeros: bool
    row_scales: bool

    @property
    def has_fp8_blocks(self) -> bool:
        """Then each group is summed apart, and its sum is scaled."""
        return self.encoding is Encoding.FP8 and self.scales


class QuantizedWeight(NamedTuple):
    """A matrix `[rows, inputs]` whose weights are `(code - zero) * scale * row scale`. Experts add a first dimension.

    A block of `block_rows` by `group` weights shares a scale and a zero point. The last blocks may be smaller.
    """

    encoding: Encoding
    inputs: int
    codes: Tensor  # [rows, words], as `pack` makes them
    scales: Tensor | None = None  # [groups, blocks of rows]
    zeros: Tensor | None = None  # [groups, rows] in uint8
    row_scales: Tensor | None = None  # [rows] in float32
    group: int = GROUPS[-1]
    block_rows: int = 1  # above 1 only in FP8
    fp8_inputs: bool = False  # whether its makers allow the activations to be rounded to FP8

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    @property
    def kind(self) -> WeightKind:
        scales, zeros, row_scales = (each is not None for each in (self.scales, self.zeros, self.row_scales))
        return WeightKind(self.encoding, self.group, scales, zeros, row_scales)

    def of_expert(self, expert: int) -> "QuantizedWeight":
        tensors = {name: each[expert] for name, each in self._asdict().items() if isinstance(each, Tensor)}
        return self._replace(**tensors)  # type: ignore[arg-type]


def padded(inputs: int) -> int:
    """The codes that a row of so many inputs holds."""
    return -(-inputs // CHUNK) * CHUNK


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack `[rows, inputs]` codes, given as uint8, into int32 words, in the order in which tensor cores take them.

    Four threads share a row. Of every four words, word `t` holds what thread `t` multiplies: code `8 i + 2 t + h` is
    at place `i` of its half `h`. A shift and a mask then give a register with two neighbouring weights.
    """
    whole = functional.pad(codes, (0, -codes.shape[1] % CHUNK))
    ordered = whole.reshape(len(codes), -1, 16 // bits, 8).mT.reshape(len(codes), -1)
    return (ordered if bits == 8 else ordered[:, ::2] | (ordered[:, 1::2] << 4)).view(torch.int32)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack`, but for the padding."""
    ordered = words.view(torch.uint8) if bits == 8 else nibbles_of(words)
    return ordered.view(len(words), -1, 8, 16 // bits).mT.reshape(len(words), -1)


def nibbles_of(packed: Tensor) -> Tensor:
    """The nibbles along the last dimension, lowest first, as uint8."""
    both = packed.contiguous().flatten().view(torch.uint8)
    return torch.stack([both & 15, both >> 4], dim=-1).view(*packed.shape[:-1], -1)


def dequantize(weight: QuantizedWeight) -> Tensor:
    """The weights of one matrix, in float32."""

    def spread(of_blocks: Tensor) -> Tensor:
        by_row = of_blocks.mT.repeat_interleave(weight.block_rows, dim=0)[: weight.rows]
        return by_row.repeat_interleave(weight.group, dim=1)[:, : weight.inputs]

    codes = unpack(weight.codes, weight.encoding.bits)[:, : weight.inputs]
    if weight.encoding is Encoding.FP8:
        values = codes.view(FP8).float()
    elif weight.encoding is Encoding.INT4:
        values = codes.float() - (SYMMETRIC_ZERO if weight.zeros is None else spread(weight.zeros))
    else:
        values = torch.tensor(FP4_VALUES, device=codes.device)[codes.int()]
    if weight.scales is not None:
        values *= spread(_scale_values(weight.scales, weight.encoding))
    return values if weight.row_scales is None else values * weight.row_scales[:, None]


def _scale_values(scales: Tensor, encoding: Encoding) -> Tensor:
    if encoding is Encoding.MXFP4:
        return torch.exp2(scales.float() - 127)
    return (scales.view(FP8) if encoding is Encoding.NVFP4 else scales).float()


def round_to_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values, and a float32 scale for each vector along the last dimension, whose peak becomes FP8's largest."""
    wide = values.float()
    scales = (wide.abs().amax(-1) / LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    return to_fp8(wide, scales[..., None]), scales
