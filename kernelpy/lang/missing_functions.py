"""The error for a function that kernels lack: it has the name that users know, and says what to write instead."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np

from kernelpy.errors import CompileError
from kernelpy.lang.scalars import describe

# The functions of `math` and NumPy that kernels have under the same name.
SAME_NAME = """
    sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    erf erfc hypot fmod copysign floor ceil trunc rint fma isnan isinf isfinite signbit sign degrees radians clip where
    lgamma gamma erfinv j0 j1 i0 i1
"""

_SHORT_NAMES = {"numpy": "np", "kernelpy": "kp", "tensor": "T"}
_LOOKED_IN = ("numpy", "numpy.random", "scipy.special", "random")  # their compiled functions may not name a module
_HOST_PACKAGES = ("scipy", "torch", "jax", "cupy", "random", "statistics")
_OUR_HOST_MODULES = ("kernelpy.runtime.", "kernelpy.lib.", "tensor")

_ON_VECTORS = "It takes vectors and matrices: load one with kp.vec3(x[i]) or kp.mat3(x[i])."
_OF_MATRICES = ("cross", "norm", "trace", "diag", "solve", "svd", "eigh", "qr", "cholesky")
_HINTS_BY_NAMES = {
    "breakpoint": "To stop in it, launch it as kernel.python[grid](...), which runs it in CPython.",
    "dot vdot inner vecdot matmul matvec vecmat tensordot einsum": (
        "Write a @ b, on rows, tiles, matrices or vectors such as kp.vec3(x[i])."
    ),
    "sum prod min max amin amax any all mean average var std argmin argmax cumsum cumprod reduce accumulate": (
        "Reduce a row with x.sum() and the like, sum(v) or in a loop, and a tile with kp.tile.sum(t, axis)."
    ),
    "sort argsort partition argpartition": "Sort a tile with kp.tile.sort, argsort or topk, and a row with np.sort.",
    "concatenate concat stack hstack vstack": "Join tiles with kp.tile.concat((a, b), axis).",
    "array asarray ndarray empty zeros ones full empty_like zeros_like ones_like full_like arange linspace eye": (
        "Make an array with kp.local(shape, dtype) and a vector with kp.vec3(x, y, z), or pass the array in."
    ),
    **{name: f"Use kp.{name}()." for name in SAME_NAME.split()},
    **{name: f"Use kp.{name}(). {_ON_VECTORS}" for name in _OF_MATRICES},
    "det": f"Use kp.determinant(). {_ON_VECTORS}",
    "inv": f"Use kp.inverse(). {_ON_VECTORS}",
}
_HINTS = {name: hint for names, hint in _HINTS_BY_NAMES.items() for name in names.split()}
_DEFAULT_HINT = "Call it outside the kernel, or write it as a plain Python function of numbers, which a kernel inlines."


def cannot_call(function: Any) -> CompileError:
    called = f"{name_of(function)}()" if hasattr(function, "__name__") else describe(function)
    return CompileError(f"{called} cannot be called in a kernel", hint_for(function))


def check_arguments(
    function: Any, implementation: Callable[..., Any], args: list[Any], keywords: dict[str, Any]
) -> None:
    """Refuses the options that NumPy's functions have outside kernels only, such as `out=`."""
    try:
        if name_of(function).startswith("np."):
            inspect.signature(implementation).bind(*args, **keywords)
    except TypeError as error:
        hint = "It takes its operands by position, and no options."
        raise CompileError(f"{name_of(function)}() in a kernel: {error}", hint) from None


def hint_for(function: Any) -> str:
    *owners, name = name_of(function).split(".")
    if "random" in owners or "Random" in owners:
        return "Draw random numbers with kp.random."
    return _HINTS.get(name, _DEFAULT_HINT)


@contextmanager
def inlining(function: FunctionType) -> Iterator[None]:
    """If a host function such as SciPy's fails to inline, blames the call, and not a line deep in that library."""
    try:
        yield
    except CompileError as error:
        if _is_for_the_host(function):
            raise cannot_call(function) from error
        raise


def _is_for_the_host(function: FunctionType) -> bool:
    module = str(function.__module__)
    if module.startswith(_OUR_HOST_MODULES):  # their private functions are parts of kernels
        return _exporter(function) in ("kernelpy", "kernelpy.lib", "tensor", "tensor.nn", "tensor.random")
    return module.partition(".")[0] in _HOST_PACKAGES


def name_of(function: Any) -> str:
    """The name that a user would write, such as `np.linalg.svd`."""
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{name_of(owner)}.{function.__name__}"
    if (module := _exporter(function)) in ("", "builtins"):
        return str(getattr(function, "__qualname__", getattr(function, "__name__", type(function).__name__)))
    package, dot, rest = module.partition(".")
    return f"{_SHORT_NAMES.get(package, package)}{dot}{rest}.{function.__name__}"


def _exporter(function: Any) -> str:
    """The outermost module that has `function` under its own name, if any."""
    parts = str(getattr(function, "__module__", None)).split(".")
    for module in (*(".".join(parts[: end + 1]) for end in range(len(parts))), *_LOOKED_IN):
        if getattr(sys.modules.get(module), "__dict__", {}).get(getattr(function, "__name__", None)) is function:
            return module
    return ""
