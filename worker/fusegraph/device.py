"""What an engine runs on, and how much memory that has."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from fusegraph.errors import InvalidSettings
from fusegraph.graphs.cache import Backend
from fusegraph.graphs.cuda import CudaBackend
from fusegraph.graphs.tape import TapeBackend
from fusegraph.kernels.ops import REFERENCE, Ops, triton_ops

CGROUP = Path("/sys/fs/cgroup")
OLDEST_GPU = (8, 0)


@dataclass(frozen=True, slots=True)
class Platform:
    device: torch.device
    ops: Ops
    backend: Backend | None  # None: no graphs, and no padding
    overlap: bool  # whether the device works while the host plans the next step

    def kernel(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        """For a step to call what is no operation of torch's. CUDA captures that anyway; a tape has to be told."""
        return self.backend.kernel(launch) if isinstance(self.backend, TapeBackend) else launch


@dataclass(frozen=True, slots=True)
class Usage:
    """In bytes. For a GPU these are the driver's figures; for a CPU, the process's and its container's limit."""

    name: str
    total: int
    used: int

    def budget(self, percent: int, sharers: int = 1) -> int:
        """What a process may still take, if so many share the memory."""
        return self.total * percent // 100 // sharers - self.used


def choose_platform(gpus: int | None) -> Platform:
    if (quota := cpu_quota()) is not None and quota < torch.get_num_threads():
        torch.set_num_threads(quota)  # torch counts the node's cores, and would be throttled
    if (device := choose_device(gpus)).type == "cuda":
        return Platform(device, triton_ops(), CudaBackend(device), overlap=True)
    return Platform(device, REFERENCE, None, overlap=False)


def choose_device(gpus: int | None) -> torch.device:
    if gpus == 0 or (gpus is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "torch finds no GPU" if torch.version.cuda else f"this torch ({torch.__version__}) has no CUDA"
        raise InvalidSettings(f"gpu.count is {gpus}, but {cause}. Set gpu.count to 0 to run on the CPU.")
    device = torch.device("cuda", torch.cuda.current_device())
    if torch.cuda.get_device_capability(device) < OLDEST_GPU:
        raise InvalidSettings(
            f"The {torch.cuda.get_device_name(device)} is too old: the kernels need compute capability 8.0 (Ampere). "
            "Set gpu.count to 0 to run on the CPU."
        )
    return device


def usage(device: torch.device) -> Usage:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return Usage(torch.cuda.get_device_name(device), total, total - free)
    machine = psutil.virtual_memory().total
    return Usage("CPU", min(machine, memory_limit() or machine), psutil.Process().memory_info().rss)


def memory_limit(cgroup: Path = CGROUP) -> int | None:
    limits = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory/memory.limit_in_bytes")
    return limits[0] if limits else None


def cores() -> int:
    """How many threads can run at once."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cpu_quota() or allowed)


def cpu_quota(cgroup: Path = CGROUP) -> int | None:
    """The container's limit in whole cores."""
    share = _numbers(cgroup / "cpu.max") or [
        *_numbers(cgroup / "cpu/cpu.cfs_quota_us"),
        *_numbers(cgroup / "cpu/cpu.cfs_period_us"),
    ]
    return math.ceil(share[0] / share[1]) if len(share) == 2 else None


def _numbers(path: Path) -> list[int]:
    """A cgroup file's numbers. No limit is spelled "max" in version 2, and -1 in version 1."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
