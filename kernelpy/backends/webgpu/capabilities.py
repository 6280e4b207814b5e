"""What a device of wgpu's offers: the features that we use, our limits on it, and its dialect."""

from __future__ import annotations

import re
from collections.abc import Set
from typing import Any

from kernelpy.backends.webgpu import timestamps
from kernelpy.backends.webgpu.batch import MAX_ARGUMENT_BYTES
from kernelpy.backends.webgpu.shader.shader_ir import Dialect
from kernelpy.backends.webgpu.windows import ALIGNMENT
from kernelpy.ir.types import PACK_BYTES, f64, i64, u64

INT64, F64, ATOMIC64 = "shader-int64", "shader-f64", "shader-int64-atomic-all-ops"
ATOMIC_F32, SUBGROUPS, F16 = "shader-float32-atomic", "subgroup", "shader-f16"
# Asking for all that an adapter lists can fail.
FEATURES = frozenset({INT64, F64, ATOMIC64, ATOMIC_F32, SUBGROUPS, F16, timestamps.FEATURE})
NEEDED_FOR = {i64: {INT64}, u64: {INT64}, f64: {INT64, F64}}  # the maths library reads an f64's bits

_LOCAL_BYTES = 8 << 10  # what WGSL guarantees
_LAVAPIPE_LOCAL_BYTES = 2 << 10  # it takes seconds to compile this much, and many minutes for 8 KiB
_NESTING = 120  # WGSL allows 127 levels of braces
_LAVAPIPE_NESTING = 64  # past 80 it ignores conditions, and our helpers add a few levels
_NVIDIA = 0x10DE
_METAL_THREADS = 256  # what WebGPU guarantees; past it, Metal's limit depends on the kernel


def limits_of(device: Any) -> dict[str, int]:
    limits, is_lavapipe = device.limits, _is_lavapipe(device.adapter)
    largest = min(limits["max-buffer-size"], 2**32) // PACK_BYTES * PACK_BYTES
    threads = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
    is_metal = device.adapter.info["backend_type"] == "Metal"
    return {
        "workgroup_threads": threads,
        "guaranteed_workgroup_threads": min(threads, _METAL_THREADS) if is_metal else threads,
        "workgroups": min(limits["max-compute-workgroups-per-dimension"], 65535) ** 2,
        "shared_bytes": limits["max-compute-workgroup-storage-size"],
        "local_bytes": _LAVAPIPE_LOCAL_BYTES if is_lavapipe else _LOCAL_BYTES,
        "buffer_bytes": largest,
        "binding_bytes": min(largest, limits["max-storage-buffer-binding-size"] // ALIGNMENT * ALIGNMENT),
        "arrays": limits["max-storage-buffers-per-shader-stage"] - 1,  # the log takes one
        "argument_bytes": MAX_ARGUMENT_BYTES,
        "nesting": _LAVAPIPE_NESTING if is_lavapipe else _NESTING,
    }


def dialect_of(adapter: Any, features: Set[str], shared_bytes: int) -> Dialect:
    shuffle_width = _subgroup_size(adapter) if SUBGROUPS in features else 1
    is_exact_in_f16 = _is_lavapipe(adapter) or adapter.info["vendor_id"] == _NVIDIA  # as far as we know
    return Dialect(
        ATOMIC_F32 in features,
        _is_lavapipe(adapter),
        shuffle_width,
        shared_bytes,
        proves_uniformity=adapter.info["backend_type"] == "D3D12",  # FXC, its default compiler, demands the proof
        has_int64=INT64 in features,
        converts_f16=is_exact_in_f16,
        computes_f16=is_exact_in_f16 and F16 in features,
    )


def _is_lavapipe(adapter: Any) -> bool:
    return "llvmpipe" in adapter.info["device"]


def _subgroup_size(adapter: Any) -> int:
    """How many consecutive threads make a hardware subgroup; or 1, where a driver may choose anew for each kernel."""
    if adapter.info["vendor_id"] == _NVIDIA:
        return 32
    vectors = re.fullmatch(r"llvmpipe .*, (\d+) bits\)", adapter.info["device"])
    return int(vectors[1]) // 32 if vectors else 1
