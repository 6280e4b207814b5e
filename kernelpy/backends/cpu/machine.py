"""The processor that code is generated for."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from kernelpy.errors import DeviceError

# The features that decide what we emit, for each model that can be asked for by name.
_MODELS = {
    "x86-64": ("sse2",),
    "x86-64-v3": ("cx16", "avx2", "f16c", "fma"),
    "x86-64-v4": ("cx16", "avx2", "f16c", "fma", "avx512f", "avx512bw"),
}
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@dataclass(frozen=True)
class Machine:
    triple: str
    model: str
    features: str = ""  # as LLVM takes them: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def vector_bits(self) -> int:
        return 512 if self.has("avx512bw") else 256 if self.has("avx2") else 128

    @property
    def vector_registers(self) -> int:
        return 32 if self.has("avx512bw") or self.is_arm else 16

    @property
    def masks_for_free(self) -> bool:
        """Whether a masked load or store costs no more than a whole one. With AVX2, a store costs far more."""
        return self.vector_bits == 512

    @property
    def atomic_bytes(self) -> int:
        """The most that one compare-and-swap takes."""
        return 16 if self.has("cx16") else 8

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def converts_f16(self) -> bool:
        return self.has("f16c") or self.is_arm

    def has_access(self, access: str, bits: int) -> bool:
        """Whether one instruction does a masked "load", "store", "gather" or "scatter" of such elements."""
        if self.has("avx512bw"):
            return bits >= 32 or access in ("load", "store")
        return self.has("avx2") and bits >= 32 and access != "scatter"


def host() -> Machine:
    """This processor; or the older model that `KERNELPY_CPU_MODEL` names."""
    return _host(os.environ.get("KERNELPY_CPU_MODEL", ""))


@cache
def _host(model: str) -> Machine:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the model implies them
        features = ""
    machine = Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    if not model:
        is_refused = machine.has("amx-tile") and not _request_amx()
        return replace(machine, features=features.replace("+amx-", "-amx-")) if is_refused else machine
    runnable = [name for name, needed in _MODELS.items() if all(map(machine.has, needed))]
    if model not in runnable:
        raise DeviceError(f"KERNELPY_CPU_MODEL is {model!r}, but this processor runs {', '.join(runnable) or 'none'}")
    return Machine(machine.triple, model, ",".join(f"+{feature}" for feature in _MODELS[model]))


def _request_amx() -> bool:
    """Linux kills a process that uses AMX without permission. That covers every thread, and survives a fork."""
    call = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*call)
