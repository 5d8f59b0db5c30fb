"""RMS normalization."""

from dataclasses import dataclass

from torch import Tensor

from fusegraph.kernels.ops import Ops


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm over the last dimension, with a learned scale."""

    ops: Ops
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)

    def after_adding(self, x: Tensor, residual: Tensor) -> Tensor:
        """Add `x` to `residual` in place, and normalize the sum."""
        return self.ops.add_rms_norm(x, residual, self.weight, self.eps)

    def write_sum(self, x: Tensor, residual: Tensor, out: Tensor) -> None:
        """Write to `out` what `after_adding` would leave in `residual`."""
        self.ops.add(residual, x, out)


@dataclass(frozen=True, slots=True)
class SandwichNorm(Norm):
    """The norm before a part, joined with the norm after the part before it, so that both take one kernel."""

    inner: Tensor | None  # the weight with which an update is normalized before it is added
    scale: Tensor | None = None  # [1]: multiplies the sum

    def after_adding(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.ops.sandwich_rms_norm(x, self.inner, residual, self.scale, self.weight, self.eps)

    def write_sum(self, x: Tensor, residual: Tensor, out: Tensor) -> None:
        total = residual.clone()
        self.after_adding(x, total)
        out.copy_(total)
