"""Loading a kernel and launching it on torch's stream."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from fusegraph.kernels import tuning
from fusegraph.kernels.nvrtc.compiler import checked, cubin_of

MOST_SHARED_BYTES = 227 * 1024
_ATTRIBUTE = driver.CUlaunchAttributeID


@dataclass(frozen=True, slots=True)
class Kernel:
    """A CUDA C++ kernel. It is compiled and loaded on first use."""

    name: str
    source: str
    threads: int
    shared_bytes: int
    cluster: int = 1

    def launch(self, device: torch.device, blocks: int, *arguments: Any) -> None:
        """An argument is a tensor, None for a null pointer, an int, a tensor map or a ctypes structure."""
        function, _ = _load(self, device)
        _enter(device)
        values = [_value(each) for each in arguments]
        addresses = [
            each.getPtr() if isinstance(each, driver.CUtensorMap) else ctypes.addressof(each) for each in values
        ]
        table = (ctypes.c_void_p * len(addresses))(*addresses)
        config = _config(self, blocks, tuning.of_device(device).dependent_launch)
        config.hStream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
        checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(table), 0))

    def compile(self) -> None:
        """Put it into the cache on disk."""
        cubin_of(self.source)

    def resident(self, device: torch.device) -> int:
        """The blocks that run at once."""
        return _load(self, device)[1]


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def matrix_map(matrix: Tensor, rows: int, columns: int, swizzled: bool = True) -> Any:
    """The `tensor_map` for boxes of that size out of a matrix."""
    return tensor_map(matrix, matrix.shape[::-1], (matrix.stride(0),), (columns, rows), swizzled)


def tensor_map(
    tensor: Tensor, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzled: bool = True
) -> Any:
    """For copies of `box` out of a tensor, into the swizzle of the box's width. What lies outside it reads as zeros.

    The innermost dimension comes first. It is contiguous, and `strides` are those of the others, in elements.
    """
    _enter(tensor.device)
    element_bytes = tensor.element_size()
    swizzle = f"{box[0] * element_bytes}B" if swizzled else "NONE"
    return checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"),
            len(sizes),
            tensor.data_ptr(),
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(element_bytes * stride) for stride in strides],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1) for _ in box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _value(argument: Any) -> Any:
    if argument is None or isinstance(argument, Tensor):
        return ctypes.c_void_p(address(argument))
    return ctypes.c_int(argument) if isinstance(argument, int) else argument


def _enter(device: torch.device) -> None:
    """A thread has no context until torch first needs one there."""
    if not int(checked(driver.cuCtxGetCurrent())):
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device.index))))


def _config(kernel: Kernel, blocks: int, chained: bool) -> Any:
    chain, cluster = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    chain.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    chain.value.programmaticStreamSerializationAllowed = 1
    cluster.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = kernel.cluster, 1, 1
    attributes = [chain] if chained else []
    if kernel.cluster > 1:
        attributes.append(cluster)
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = kernel.shared_bytes, attributes, len(attributes)
    return config


@cache
def _load(kernel: Kernel, device: torch.device) -> tuple[Any, int]:
    _enter(device)
    module = checked(driver.cuModuleLoadData(cubin_of(kernel.source)))
    function = checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    if kernel.cluster > 1:
        clusters = checked(driver.cuOccupancyMaxActiveClusters(function, _config(kernel, kernel.cluster, False)))
        return function, clusters * kernel.cluster
    each = checked(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, kernel.threads, kernel.shared_bytes))
    return function, each * torch.cuda.get_device_properties(device).multi_processor_count
