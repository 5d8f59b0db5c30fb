"""The low-rank terms of a projection, for tokens that have different adapters."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fusegraph.kernels.activation.reference import silu_mul

NO_ADAPTER = 0  # a token's slot. The adapter in slot `s` is entry `s - 1` of the stacks


class LoraStacks(NamedTuple):
    """All slots' matrices for the projections that share one GEMM. Lower ranks are padded with zeros."""

    down: Tensor  # [slots, projections, rank, inputs]: PEFT's A
    up: Tensor  # [slots, outputs, rank]: PEFT's B times its scale, for one projection after the other
    bounds: tuple[int, ...]  # the first output of each projection, and the end of the last


class SortedTokens(NamedTuple):
    """The tokens of a forward pass, sorted by their slots. Both tensors are int32."""

    order: Tensor  # [tokens]
    counts: Tensor  # [1 + slots]


def sort_tokens(own_slots: Tensor, slots: int) -> SortedTokens:
    """`own_slots` has one for each token, up to `slots`."""
    order, counts = own_slots.argsort(stable=True), torch.bincount(own_slots, minlength=1 + slots)
    return SortedTokens(order.int(), counts.int())


def add_adapters(projected: Tensor, x: Tensor, stacks: LoraStacks, tokens: SortedTokens, gated: bool) -> Tensor:
    """The contiguous `projected` plus each token's `up(down(x))`. It may be overwritten.

    If `gated`, the two projections are a gate and its `up`, and the result is their `silu_mul`.
    """
    _, *of_slots = tokens.order.split(tokens.counts.tolist())
    for own, downs, up in zip(of_slots, stacks.down, stacks.up, strict=True):
        for down, (first, end) in zip(downs, pairwise(stacks.bounds), strict=True) if len(own) else ():
            projected[own, first:end] += x[own] @ down.T @ up[first:end].T
    return silu_mul(projected) if gated else projected
