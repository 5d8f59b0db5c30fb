"""Programmatic dependent launch: from Hopper on, a kernel can start while the one before it still runs.

Every program of a chained kernel calls `wait` before it writes anything, or reads anything but weights, and before it
returns. A kernel then cannot end before its predecessor has, so waiting for one is waiting for all before it.

Some also read early what is older than the pass's embedding, whose kernel is not chained: a round's `AttentionMetadata`
and recurrent state, and LoRA's sorted tokens. The experts' second GEMM reads early what their first has waited for.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fusegraph.kernels import tuning


@triton.jit
def release(CHAINED: tl.constexpr) -> None:
    """Let the next kernel start."""
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def wait(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_wait()


@triton.jit
def take_turn(CHAINED: tl.constexpr) -> None:
    """For a kernel that has no weights to read meanwhile."""
    release(CHAINED)
    wait(CHAINED)


@triton.jit
def wait_and_release(CHAINED: tl.constexpr) -> None:
    """For a kernel whose successor reads early what this one waits for."""
    wait(CHAINED)
    release(CHAINED)


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Have L2 fetch the lines at these addresses. That reads nothing, so it may come before `wait`."""
    addresses = pointers.to(tl.int64, bitcast=True)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1)


def chained(device: torch.device) -> dict[str, bool]:
    """A launch's arguments."""
    return dict.fromkeys(("CHAINED", "launch_pdl"), tuning.of_device(device).dependent_launch)
