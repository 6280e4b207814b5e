"""Compiles CUDA C for one GPU, with NVRTC."""

from __future__ import annotations

import os

from cupy.cuda import nvrtc

from kernelpy.backends.cache import cached
from kernelpy.backends.cuda.emitter import after_failure, options
from kernelpy.errors import DeviceError


class Compiler:
    def __init__(self, adapter: str, capability: int) -> None:
        self.version = "NVRTC {}.{}".format(*nvrtc.getVersion())
        self.architecture = _architecture(adapter, capability)

    def cubin(self, text: str, fast_math: bool) -> bytes:
        flags = *options(fast_math), f"-arch={self.architecture}"
        return cached(f"{self.version} {flags}", text, lambda: _compile_cubin(text, flags))


def _architecture(adapter: str, capability: int) -> str:
    supported = nvrtc.getSupportedArchs()
    if capability not in supported:
        raise DeviceError(
            f"{adapter} has compute capability {capability}, but this NVRTC compiles for {supported}; "
            "CUDA 12 supports older GPUs than CUDA 13"
        )
    runnable = ["sm_90a", "sm_90"] if capability == 90 else [f"sm_{capability}"]
    chosen = os.environ.get("KERNELPY_CUDA_ARCH") or runnable[0]
    if chosen not in runnable:
        raise DeviceError(f"KERNELPY_CUDA_ARCH is {chosen!r}, but {adapter} runs {' or '.join(runnable)}")
    return chosen


def _compile_cubin(text: str, flags: tuple[str, ...]) -> bytes:
    """Calls NVRTC directly, because CuPy's own wrapper would flush subnormals."""
    program = nvrtc.createProgram(text, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, list(flags))
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops the last byte, taking it for a terminator
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        if other := after_failure(text, log):
            return _compile_cubin(other, flags)
        raise DeviceError(f"NVRTC could not compile the kernel:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)
