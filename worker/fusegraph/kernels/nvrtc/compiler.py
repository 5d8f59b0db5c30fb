"""From a source file and its constants to a cubin, by NVRTC, which comes with torch's CUDA builds."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import nvrtc
from triton.runtime.cache import get_cache_manager

FOLDER = Path(__file__).parents[1]  # sources are named from the package `kernels`
TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++17", b"--ptxas-options=-v")


class Compiled(NamedTuple):
    """What NVRTC made of a source."""

    cubin: bytes
    log: str  # with the assembler's account of registers and spills


def checked(returned: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then the call's result if it has one."""
    status, *results = returned
    if status:
        raise RuntimeError(f"A call to CUDA failed with {status.name}.")
    return results[0] if len(results) == 1 else results


def source_of(files: Sequence[str], dtype: torch.dtype, columns: int, constants: Mapping[str, float]) -> str:
    """A kernel's whole source. `columns` is the width of its MMA instructions."""
    head = [
        f'#define TYPE "{TYPES[dtype]}"',
        *(_constant(name, value) for name, value in constants.items()),
    ]
    common, *own = (f'#line 1 "{file}"\n{(FOLDER / file).read_text()}' for file in ("nvrtc/common.cuh", *files))
    return "\n".join([*head, common, _multiply(columns), *own])


def _constant(name: str, value: float) -> str:
    return f"constexpr int {name} = {value:d};" if isinstance(value, int) else f"constexpr float {name} = {value};"


def _multiply(columns: int) -> str:
    """`sums = left @ right`, or `+=`, for 64 rows and 32 bytes of inputs, with the left in shared memory or in 4
    registers. Inline assembly cannot loop over its operands."""
    count = columns // 2
    names = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    adds, right, *left, transposed = (f"%{count + index}" for index in range(7))
    mma = f'asm volatile("{{ .reg .pred p; setp.ne.b32 p, {adds}, 0; wgmma.mma_async.sync.aligned.m64n{columns}'
    start, in_fp8 = f'{mma}k16.f32." TYPE "." TYPE " {{{names}}}', f"{mma}k32.f32.e4m3.e4m3 {{{names}}}"
    return f"""
INLINE void multiply(float (&sums)[{count}], u64 left, u64 right, int adds) {{
    {start}, {left[0]}, {right}, p, 1, 1, 0, 0; }}" : {sums} : "r"(adds), "l"(right), "l"(left));
}}
INLINE void multiply_fp8(float (&sums)[{count}], u64 left, u64 right, int adds) {{
    {in_fp8}, {left[0]}, {right}, p, 1, 1; }}" : {sums} : "r"(adds), "l"(right), "l"(left));
}}
template <int TRANSPOSED>
INLINE void multiply(float (&sums)[{count}], const u32* left, u64 right, int adds) {{
    {start}, {{{", ".join(left)}}}, {right}, p, 1, 1, {transposed}; }}" : {sums}
        : "r"(adds), "l"(right), "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "n"(TRANSPOSED));
}}"""


def compile_source(source: str) -> Compiled:
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), list(_OPTIONS))
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"NVRTC failed with {failed.name}:\n{log[:-1].decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Compiled(bytes(cubin), log[:-1].decode())
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin_of(source: str) -> bytes:
    """Kept in Triton's cache, so that one folder holds all kernels."""
    key = hashlib.sha256(repr((checked(nvrtc.nvrtcVersion()), _OPTIONS, source)).encode()).hexdigest()
    cache = get_cache_manager(key)
    return Path(cache.get_file("hopper.cubin") or cache.put(compile_source(source).cubin, "hopper.cubin")).read_bytes()
