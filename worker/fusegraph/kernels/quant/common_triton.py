"""What the dense and the grouped GEMM share: the sum over a tile's inputs, and its epilogue.

The weights are the left operand, which Hopper's tensor cores take from registers, so they are decoded on the way from
shared memory and never stored. A tile's sums are therefore `[rows of the weight, tokens]`. In a gated tile, eight rows
of the gate alternate with the same eight of `up`, so that one thread holds both sums of an output.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from fusegraph.kernels.activation.reference import Activation
from fusegraph.kernels.activation.triton import activated
from fusegraph.kernels.fp8 import FP8
from fusegraph.kernels.pdl import chained
from fusegraph.kernels.quant import weight as stored
from fusegraph.kernels.quant.decode_triton import four_bit_weights, fp8_values
from fusegraph.kernels.quant.tables import QuantizedTile
from fusegraph.kernels.quant.weight import QuantizedWeight

CHUNK = tl.constexpr(stored.CHUNK)
SYMMETRIC_ZERO = tl.constexpr(stored.SYMMETRIC_ZERO)


class WeightArguments(NamedTuple):
    """The tensors and sizes of a `QuantizedWeight`, and its bias, as one argument of a kernel."""

    codes: Tensor  # as FP8 if the tensor cores take them as they are
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor | None
    bias: Tensor | None
    rows: int
    inputs: int


@dataclass(frozen=True, slots=True)
class Variant:
    """What a kernel is compiled for."""

    encoding: str
    group: int
    block_rows: int
    codes_per_element: int
    activation: Activation | None
    stages: int


def launch_arguments(
    weight: QuantizedWeight, bias: Tensor | None, activation: Activation | None, tile: QuantizedTile
) -> dict[str, Any]:
    """The arguments that both kernels take."""
    codes = weight.codes.view(FP8) if tile.fp8 else weight.codes
    per_element = 8 * codes.element_size() // weight.encoding.bits
    return {
        "weight": WeightArguments(
            codes, weight.scales, weight.zeros, weight.row_scales, bias, weight.rows, weight.inputs
        ),
        "VARIANT": Variant(
            weight.encoding.value, weight.group, weight.block_rows, per_element, activation, tile.stages
        ),
        "BLOCK_M": tile.tokens,
        "BLOCK_N": tile.rows,
        "BLOCK_K": tile.inputs,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        **chained(codes.device),
    }


@triton.jit
def strip_count(outputs: tl.tensor, VARIANT: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tl.cdiv(outputs, BLOCK_N if VARIANT.activation is None else BLOCK_N // 2)


@triton.jit
def strip_rows(
    strip: tl.tensor, outputs: tl.tensor, VARIANT: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of the weight that a strip of outputs needs, and which of them exist."""
    index = tl.arange(0, BLOCK_N)
    if VARIANT.activation is None:
        row = strip * BLOCK_N + index
        real = row < outputs
    else:
        output = strip * (BLOCK_N // 2) + index // 16 * 8 + index % 8
        row, real = index // 8 % 2 * outputs + output, output < outputs
    return row, real


@triton.jit
def row_codes(
    weight: tl.tuple, expert: tl.tensor, row: tl.tensor, VARIANT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where each row's codes start, and how many elements they take."""
    width = (weight.inputs + CHUNK - 1) // CHUNK * (CHUNK // VARIANT.codes_per_element)
    return weight.codes + (expert * weight.rows + row).to(tl.int64) * width, width


@triton.jit
def _of_blocks(tensor: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load a step's `[rows, groups]` scales or zero points.

    Triton copies ahead of the loop only where each thread takes a whole word, and otherwise each step would wait for
    memory. So if they are few, each is loaded with the aligned word around it.
    """
    TYPE: tl.constexpr = tensor.dtype.element_ty
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    if BITS == 32 or BITS * index.shape[1] >= 64:  # a row has two threads
        elements = tl.load(tensor + index, mask=mask, other=0)
    else:
        word = index >> (2 if BITS == 8 else 1)
        words = tl.load(tensor.to(tl.pointer_type(tl.int32), bitcast=True) + word, mask=mask, other=0)
        elements = (words >> ((index * BITS) & 31)).to(tl.uint8 if BITS == 8 else tl.int16).to(TYPE, bitcast=True)
    return elements


@triton.jit
def _of_tokens(scales: tl.tensor, real: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Load a scale for each token, as `[ROWS, tokens]`.

    Each is loaded twice. Of a tensor with fewer elements than threads, Triton 3.6 has every thread copy all it uses.
    """
    TOKENS: tl.constexpr = scales.shape[0]
    twice = tl.load(scales[None, :].broadcast_to(2, TOKENS), mask=real[None, :], other=0.0)
    return twice[None, :, :].broadcast_to(ROWS // 2, 2, TOKENS).reshape(ROWS, TOKENS)


@triton.jit
def _finished(total: tl.tensor) -> tl.tensor:
    """Make Triton wait for a product whose left operand is in registers, by a use that costs no instruction.

    On Hopper it would otherwise decode the next step's weights into those registers while the tensor cores read them.
    """
    if cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0):
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    return total


@triton.jit
def tile_sums(
    x: tl.tensor,
    x_scales: tl.tensor,  # [tokens, steps], if both are what `round_inputs` made
    token: tl.tensor,  # the rows of `x`, in int64
    real_token: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    real_row: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    VARIANT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`[rows, tokens]` in float32, over some steps of `BLOCK_K` inputs. In FP8, a step lies within one group."""
    TYPE: tl.constexpr = x.dtype.element_ty
    HALF: tl.constexpr = tl.bfloat16 if TYPE.is_bf16() else tl.float16
    ENCODING: tl.constexpr = VARIANT.encoding
    ELEMENTS: tl.constexpr = BLOCK_K // VARIANT.codes_per_element
    GROUPS: tl.constexpr = (BLOCK_K + VARIANT.group - 1) // VARIANT.group
    codes, width = row_codes(weight, expert, row, VARIANT)
    inputs = weight.inputs if x_scales is None else width
    x += token * inputs
    groups, blocks = tl.cdiv(weight.inputs, VARIANT.group), tl.cdiv(weight.rows, VARIANT.block_rows)
    first_block = expert * groups * blocks + row // VARIANT.block_rows
    total = tl.zeros([row.shape[0], token.shape[0]], tl.float32)
    for step in tl.range(first_step, end_step, num_stages=VARIANT.stages):
        inner = (step * BLOCK_K + tl.arange(0, BLOCK_K))[:, None]
        values = tl.load(x[None, :] + inner, mask=real_token[None, :] & (inner < inputs), other=0.0)
        element = (step * ELEMENTS + tl.arange(0, ELEMENTS))[None, :]
        tile = tl.load(codes[:, None] + element, mask=real_row[:, None] & (element < width), other=0.0)
        first_group = step * BLOCK_K // VARIANT.group
        if ENCODING != "FP8":
            group = (first_group + tl.arange(0, GROUPS))[None, :]
            block, real = first_block[:, None] + group * blocks, real_row[:, None] & (group < groups)
            scales = _of_blocks(weight.scales, block, real)
            zeros = tl.full(block.shape, SYMMETRIC_ZERO, tl.uint8)
            if weight.zeros is not None:
                zeros = _of_blocks(weight.zeros, block, real)
            tile = four_bit_weights(tile, scales, zeros, ENCODING, HALF, TYPE)
            total = _finished(tl.dot(tile, values, total, input_precision="ieee"))
        elif x_scales is None and weight.scales is None:
            total = _finished(tl.dot(fp8_values(tile, HALF).to(TYPE), values, total, input_precision="ieee"))
        else:
            # FP8 tensor cores lose bits in a long sum, so even without blocks each step's sum is added apart from them.
            if x_scales is None:
                part = tl.dot(fp8_values(tile, HALF).to(TYPE), values, input_precision="ieee")
            else:
                of_step = x_scales + token * tl.cdiv(weight.inputs, BLOCK_K) + step
                part = tl.dot(tile, values) * _of_tokens(of_step, real_token, row.shape[0])
            if weight.scales is not None:
                part *= tl.load(weight.scales + first_block + first_group * blocks, mask=real_row, other=0.0)[:, None]
            total += part
    return total


@triton.jit
def store_strip(
    out: tl.tensor,  # [tokens]: where each token's results start
    real_token: tl.tensor,
    total: tl.tensor,
    weight: tl.tuple,
    expert: tl.tensor,
    strip: tl.tensor,
    outputs: tl.tensor,
    VARIANT: tl.constexpr,
) -> None:
    """Apply the row scales, the bias and the activation to a tile's sums, and store the results."""
    BLOCK_N: tl.constexpr = total.shape[0]
    ACTIVATION: tl.constexpr = VARIANT.activation
    row, real = strip_rows(strip, outputs, VARIANT, BLOCK_N)
    if weight.row_scales is not None:
        total *= tl.load(weight.row_scales + expert * weight.rows + row, mask=real, other=0.0)[:, None]
    if weight.bias is not None:
        total += tl.load(weight.bias + expert * weight.rows + row, mask=real, other=0.0).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        gate, up = total.reshape(BLOCK_N // 16, 2, 8, total.shape[1]).permute(0, 2, 3, 1).split()
        total = activated(gate, up, ACTIVATION).reshape(BLOCK_N // 2, total.shape[1])
    output = (strip * total.shape[0] + tl.arange(0, total.shape[0]))[:, None]
    tl.store(out[None, :] + output, total, mask=real_token[None, :] & (output < outputs))
