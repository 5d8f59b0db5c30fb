"""Root-mean-square norms, and the sums that they follow. They are computed in float32."""

import torch
from torch import Tensor


def add(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
    """Write the sum of two `[tokens, width]` to `out`, which may be one of them. The rows of each may lie apart."""
    return torch.add(x, y, out=out)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalize the last dimension of `x`."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Add `x` to `residual` in place, and return the norm of the sum. Both are contiguous `[tokens, width]`."""
    return rms_norm(residual.add_(x), weight, eps)


def sandwich_rms_norm(
    x: Tensor, inner: Tensor | None, residual: Tensor, scale: Tensor | None, weight: Tensor, eps: float
) -> Tensor:
    """Like `add_rms_norm`, but `x` is first normalized with the weight `inner`, and the sum multiplied by `scale`."""
    total = residual + (x.float() if inner is None else rms_norm(x.float(), inner, eps))
    return rms_norm(residual.copy_(total if scale is None else total * scale), weight, eps)
