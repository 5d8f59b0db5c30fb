"""GEMMs with a weight matrix, `[outputs, inputs]`."""

import torch
from torch import Tensor
from torch.nn import functional

from fusegraph.kernels.activation.reference import silu_mul


def outputs_of(weight: Tensor, gated: bool) -> int:
    """The width of the result. A gated GEMM joins the two halves of the weight's rows."""
    return len(weight) // 2 if gated else len(weight)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """Project `x`, into `out` if it is given. Its rows may lie apart."""
    if out is None:
        return functional.linear(x, weight, bias)
    return torch.mm(x, weight.t(), out=out) if bias is None else torch.addmm(bias, x, weight.t(), out=out)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`silu(gate) * up`, where the first half of the outputs is the gate."""
    return silu_mul(functional.linear(x, weight, bias))
