"""What the launchers of the GEMMs in CUDA C++ share: the constants and arguments of `tiles.cuh` and `pipeline.cuh`."""

import ctypes

from triton import cdiv

from fusegraph.kernels.activation.reference import SILU
from fusegraph.kernels.gemm.operands import GemmKind, Operands
from fusegraph.kernels.nvrtc.launch import Kernel, address

FILES = ("activation/activated.cuh", "gemm/tiles.cuh", "gemm/pipeline.cuh")
SLAB = 64  # 16-bit inputs that the tensor cores find in one piece
WARP, WARPGROUP = 32, 128  # threads


class _Arguments(ctypes.Structure):
    """Laid out as `Operands` in `tiles.cuh`."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "bias", "out", "order", "counts")),
        *((name, ctypes.c_int) for name in ("tokens", "outputs", "inputs", "out_stride", "settled")),
    )


def constants_of(kind: GemmKind, height: int, rows: int) -> dict[str, float]:
    """For a tile of so many tokens, and so many rows of the weight."""
    activation = kind.activation or SILU
    return {
        "HEIGHT": height,
        "OUTPUTS": rows if kind.activation is None else rows // 2,
        "EXPERTS": kind.experts,
        "PAIRS_PER_ROW": kind.pairs_per_row,
        "BIASED": kind.biased,
        "GATED": kind.activation is not None,
        "SLOPE": activation.slope,
        "CUBIC": activation.cubic,
        "UP_SHIFT": activation.shift,
        "CLAMPED": activation.limit is not None,
        "LIMIT": activation.limit or 0,
    }


def copiers_for(kind: GemmKind, height: int) -> int:
    """The threads that copy so many tokens into a stage."""
    return 1 if not kind.experts else WARPGROUP if height >= 128 else WARP


def blocks_for(operands: Operands, kernel: Kernel, height: int, rows: int, split: bool) -> int:
    """For tiles of so many tokens and rows of the weight. Unless they are split, a block takes several."""
    tokens, outputs = operands.out.shape
    down = cdiv(tokens, height) if operands.pairs is None else operands.pairs.most_tiles(height)
    across = cdiv(outputs, rows if operands.activation is None else rows // 2)
    blocks = int(down * across * kernel.cluster)
    return blocks if split else min(blocks, kernel.resident(operands.x.device))


def arguments_of(operands: Operands) -> ctypes.Structure:
    x, bias, _, out, pairs = operands
    _, order, counts, settled = pairs or (0, None, None, False)
    return _Arguments(*map(address, (x, bias, out, order, counts)), *out.shape, x.shape[1], out.stride(0), settled)
