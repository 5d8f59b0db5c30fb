"""The tile of a quantized GEMM, and the key under which a tuned file holds it."""

from typing import NamedTuple


class QuantizedTile(NamedTuple):
    """The tile of a Triton GEMM with a quantized weight."""

    tokens: int
    rows: int  # of the weight, so twice the outputs if it is gated
    inputs: int  # of one step
    warps: int
    stages: int
    splits: int = 1  # programs among which the inputs are divided; only in a dense GEMM
    fp8: bool = False  # the activations are rounded to FP8, for its tensor cores


class WeightOnlyTile(NamedTuple):
    """The tile of a GEMM in `quant/hopper.cu`."""

    tokens: int
    rows: int  # of the weight, so twice the outputs if it is gated
    inputs: int  # of one stage
    stages: int
    splits: int  # blocks among which the inputs are divided


class QuantizedGemm(NamedTuple):
    """A GEMM with a quantized weight, dense or grouped."""

    kind: str  # all that decides which tiles are right for the weight, and how fast
    experts: int  # 0 if it is dense
    rows: int  # of the weight
    inputs: int
    gated: bool
    tokens: int  # with experts, the pairs of a token and an expert
