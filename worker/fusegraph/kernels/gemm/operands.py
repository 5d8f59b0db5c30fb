"""A GEMM as the kernels in CUDA C++ take it, less its weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusegraph.kernels.activation.reference import Activation
from fusegraph.kernels.gemm.reference import outputs_of
from fusegraph.kernels.moe.pairs_triton import SortedPairs


class GemmKind(NamedTuple):
    """What a kernel is compiled for, beside its tile and its weight's format."""

    dtype: torch.dtype
    activation: Activation | None = None
    biased: bool = False
    experts: int = 0
    pairs_per_row: int = 1  # of `x`


class Operands(NamedTuple):
    """The tensors of a GEMM. With experts, the result has a row for each pair."""

    x: Tensor
    bias: Tensor | None
    activation: Activation | None
    out: Tensor  # its rows may lie apart
    pairs: SortedPairs | None = None

    @staticmethod
    def of(
        x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None, out: Tensor | None = None
    ) -> "Operands":
        """Those of a dense GEMM. Unless `out` is given, the result gets new memory."""
        outputs = outputs_of(weight, gated=activation is not None)
        return Operands(x, bias, activation, x.new_empty(len(x), outputs) if out is None else out)

    @property
    def kind(self) -> GemmKind:
        experts = 0 if self.pairs is None else self.pairs.experts
        return GemmKind(self.x.dtype, self.activation, self.bias is not None, experts, len(self.out) // len(self.x))

    def fit(self) -> bool:
        """Whether a kernel can take these. It gets bare addresses, and copies and stores 16 bytes at a time."""
        x = self.x
        typed = x.dtype in (torch.bfloat16, torch.float16) and all_of(x.dtype, self.bias, self.out)
        return typed and _aligned(x) and _aligned(self.out) and (self.pairs is None or x.is_contiguous())


def _aligned(matrix: Tensor) -> bool:
    (rows, columns), (apart, beside) = matrix.shape, matrix.stride()
    return rows > 0 and beside == 1 and apart >= columns and not ((columns | apart) % 8 or matrix.data_ptr() % 16)


def all_of(dtype: torch.dtype, *tensors: Tensor | None) -> bool:
    return all(each is None or each.dtype == dtype for each in tensors)
