"""A kernel language in Python: one function runs on the CPU, on CUDA and on WebGPU, with the same answer."""

import sys
from math import e, inf, nan, pi
from typing import TYPE_CHECKING, Any, TypeAlias

from kernelpy import random, signals, tile
from kernelpy.backends.arena import GraphPool
from kernelpy.backends.capabilities import Capabilities
from kernelpy.backends.device import Device
from kernelpy.backends.hooks import CaptureError, export_target, uncaptured
from kernelpy.errors import CompileError, DeviceError, PerformanceWarning, RaceError
from kernelpy.filling import empty_like, full, full_like, ones, ones_like, zeros_like
from kernelpy.ir.types import (
    DType,
    bf16,
    c64,
    c128,
    f8e4m3,
    f8e5m2,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from kernelpy.ir.types import bool_ as bool
from kernelpy.lang.intrinsics.derivatives import derivative, detach
from kernelpy.lang.intrinsics.linear_algebra import (
    cross,
    determinant,
    diag,
    dot,
    inverse,
    norm,
    normalize,
    outer,
    trace,
)
from kernelpy.lang.intrinsics.maths import (
    abs,
    acos,
    acosh,
    angle,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitcast,
    cbrt,
    ceil,
    clip,
    clz,
    conj,
    copysign,
    cos,
    cosh,
    ctz,
    degrees,
    divmod,
    erf,
    erfc,
    erfinv,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    fmod,
    gamma,
    hypot,
    i0,
    i1,
    imag,
    isfinite,
    isinf,
    isnan,
    j0,
    j1,
    lgamma,
    log,
    log1p,
    log2,
    log10,
    max,
    min,
    popcount,
    pow,
    radians,
    real,
    rint,
    round,
    rsqrt,
    sign,
    signbit,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    where,
)
from kernelpy.lang.intrinsics.matrices.elimination import cholesky, solve
from kernelpy.lang.intrinsics.matrices.householder import qr
from kernelpy.lang.intrinsics.matrices.spectral import eigh, svd
from kernelpy.lang.intrinsics.subgroups import (
    subgroup_ballot,
    subgroup_lane,
    subgroup_max,
    subgroup_min,
    subgroup_scan,
    subgroup_shuffle,
    subgroup_size,
    subgroup_sum,
)
from kernelpy.lang.intrinsics.threads import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
    barrier,
    global_id,
    grid_size,
    group_id,
    group_max,
    group_min,
    group_scan,
    group_size,
    group_sum,
    local,
    local_id,
    num_groups,
    shared,
)
from kernelpy.lang.iterables import unroll
from kernelpy.lang.vector_types import (
    mat,
    mat2,
    mat2x3,
    mat2x4,
    mat3,
    mat3x2,
    mat3x4,
    mat4,
    mat4x2,
    mat4x3,
    vec,
    vec2,
    vec3,
    vec4,
)
from kernelpy.lang.vectors import Matrix, Vector
from kernelpy.runtime.arrays.array import Array, asarray, borrow, empty, from_dlpack, zeros
from kernelpy.runtime.arrays.complex_views import view_as_complex, view_as_real
from kernelpy.runtime.arrays.wgpu_buffers import from_wgpu, to_wgpu
from kernelpy.runtime.capture import Graph, capture
from kernelpy.runtime.devices import device, devices
from kernelpy.runtime.from_source import kernel_from_source
from kernelpy.runtime.kernel import Kernel, kernel
from kernelpy.runtime.raw import RawKernel, raw_kernel
from kernelpy.version import __version__

if TYPE_CHECKING:  # it annotates values of every type
    Const: TypeAlias = Any
else:
    from kernelpy.runtime.parameters import Const

# The runtime's caches, and the native launchers that read Python's objects in place, count on the GIL.
if sys.version_info >= (3, 13) and not sys._is_gil_enabled():
    raise ImportError("kernelpy needs the GIL: start this free-threaded Python with PYTHON_GIL=1, or use a regular one")

# NumPy's names for the same functions.
arcsin, arccos, arctan, arctan2, arcsinh, arccosh, arctanh = asin, acos, atan, atan2, asinh, acosh, atanh
minimum, maximum, power, absolute, conjugate = min, max, pow, abs, conj

__all__ = [
    "Array", "Backward", "Capabilities", "CaptureError", "CompileError", "Const", "DType", "Device", "DeviceError",
    "Entry", "Graph", "GraphPool", "Kernel", "Matrix", "PerformanceWarning", "Profile", "RaceError", "RawKernel",
    "Saved", "Timing", "TunedKernel", "Vector", "__version__", "abs", "absolute", "acos", "acosh", "angle", "arccos",
    "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asarray", "asin", "asinh", "atan", "atan2",
    "atanh", "atomic_add", "atomic_and", "atomic_cas", "atomic_exchange", "atomic_max", "atomic_min", "atomic_or",
    "atomic_xor", "autotune", "barrier", "benchmark", "bf16", "bitcast", "bool", "borrow", "c64", "c128", "capture",
    "cbrt", "ceil", "cholesky", "clip", "clz", "conj", "conjugate", "copysign", "cos", "cosh", "cross", "ctz",
    "degrees", "derivative", "detach", "determinant", "device", "devices", "diag", "divmod", "dot", "e", "eigh",
    "empty", "empty_like", "erf", "erfc", "erfinv", "exp", "exp2", "expm1", "export", "export_target", "f8e4m3",
    "f8e5m2", "f16", "f32", "f64", "floor", "fma", "fmod", "from_dlpack", "from_wgpu", "full", "full_like", "gamma",
    "global_id", "grid_size", "group_id", "group_max", "group_min", "group_scan", "group_size", "group_sum", "hypot",
    "i0", "i1", "i8", "i16", "i32", "i64", "imag", "inf", "interop", "inverse", "isfinite", "isinf", "isnan", "j0",
    "j1", "kernel", "kernel_from_source", "lgamma", "lib", "local", "local_id", "log", "log1p", "log2", "log10", "mat",
    "mat2", "mat2x3", "mat2x4", "mat3", "mat3x2", "mat3x4", "mat4", "mat4x2", "mat4x3", "max", "maximum", "min",
    "minimum", "nan", "norm", "normalize", "num_groups", "ones", "ones_like", "outer", "pi", "popcount", "pow", "power",
    "profile", "qr", "radians", "random", "raw_kernel", "real", "rint", "round", "rsqrt", "shared", "sign", "signbit",
    "sin", "sinh", "solve", "sqrt", "subgroup_ballot", "subgroup_lane", "subgroup_max", "subgroup_min", "subgroup_scan",
    "subgroup_shuffle", "subgroup_size", "subgroup_sum", "svd", "tan", "tanh", "tile", "to_wgpu", "trace", "trunc",
    "u8", "u16", "u32", "u64", "uncaptured", "unroll", "vec", "vec2", "vec3", "vec4", "view_as_complex", "view_as_real",
    "vjp", "where", "zeros", "zeros_like",
]  # fmt: skip

if TYPE_CHECKING:
    from kernelpy import interop, lib
    from kernelpy.bundles.export import Entry, export
    from kernelpy.runtime.tuning.autotune import TunedKernel, autotune
    from kernelpy.runtime.tuning.profiler import Profile, profile
    from kernelpy.runtime.tuning.timing import Timing, benchmark
    from kernelpy.runtime.vjp.backward import Backward, vjp
    from kernelpy.runtime.vjp.forward import Saved
else:
    _IMPORTED_ON_USE = {  # which a first result should not wait for
        "bundles.export": ("Entry", "export"),
        "runtime.tuning.autotune": ("TunedKernel", "autotune"),
        "runtime.tuning.profiler": ("Profile", "profile"),
        "runtime.tuning.timing": ("Timing", "benchmark"),
        "runtime.vjp.backward": ("Backward", "vjp"),
        "runtime.vjp.forward": ("Saved",),
    }

    def __getattr__(name: str) -> object:
        if name in ("lib", "interop"):
            return signals.import_whole(f"kernelpy.{name}")
        for module, names in _IMPORTED_ON_USE.items():
            if name in names:
                return globals().setdefault(name, getattr(signals.import_whole(f"kernelpy.{module}"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
