"""Numbers and other plain values as expressions in `np` and `kp`, exact to the bit."""

from __future__ import annotations

import builtins
import math
from typing import Any

import numpy as np

import kernelpy
from kernelpy.ir.numerics import is_ml_float
from kernelpy.ir.types import as_dtype

WIDTH = 100
Values = np.ndarray[Any, Any]


def literal(value: Any) -> str | None:
    """The expression for `value`, if it has one that needs no other definition."""
    if type(value) in (type(None), bool, int, str, bytes, range):
        return repr(value)
    if type(value) is float:
        exact = np.float64(value)
        return f"{literal(exact)}.item()" if has_odd_nan(np.asarray(exact)) else number(exact)
    if type(value) is complex:
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, np.complex64 | np.complex128):
        return f"kp.{as_dtype(value.dtype)}({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, np.dtype) and is_numeric(value):
        return f"np.dtype({dtype_name(value)})"
    if isinstance(value, np.generic) and is_numeric(value.dtype):
        if has_odd_nan(np.asarray(value)):
            return f"{literal(bits(np.asarray(value))[()])}.view({dtype_name(value.dtype)})"
        return f"{dtype_name(value.dtype).removesuffix('.dtype')}({number(value)})"
    for prefix, module in (("", builtins), ("np.", np), ("kp.", kernelpy)):
        names = [name for name, member in vars(module).items() if member is value and not name.startswith("_")]
        if names:
            return prefix + min(names, key=lambda name: name != getattr(value, "__name__", None))
    return None


def number(value: Any) -> str:
    """The shortest Python number that converts to this NumPy scalar, unless it is an odd NaN."""
    if value.dtype.kind in "biu":
        return repr(value.item())
    if value.dtype.kind == "c":
        return f"complex({number(value.real)}, {number(value.imag)})"
    exact = float(value)
    if not math.isfinite(exact):
        return "-" * (math.copysign(1, exact) < 0) + ("np.nan" if math.isnan(exact) else "np.inf")
    short = float(str(value))
    with np.errstate(all="ignore"):
        return repr(short if type(value)(short).tobytes() == value.tobytes() else exact)


def dtype_name(dtype: np.dtype[Any]) -> str:
    if is_ml_float(dtype):
        return f"kp.{as_dtype(dtype)}.dtype"
    return f"np.{dtype.name}" if dtype.isnative else repr(dtype.str)


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return (dtype.kind in "biuf" and dtype.itemsize <= 8) or dtype.char in "FD" or is_ml_float(dtype)


def bits(values: Values) -> Values:
    if values.dtype.kind == "c":
        return values.view(f"V{values.itemsize}")
    return values.view(np.dtype(f"u{values.itemsize}").newbyteorder(values.dtype.byteorder))


def has_odd_nan(values: Values) -> bool:
    """Whether there is a NaN that is neither `np.nan` nor its negative."""
    if values.dtype.kind in "biu":
        return False
    if values.dtype.kind == "c":
        return has_odd_nan(values.real) or has_odd_nan(values.imag)
    with np.errstate(invalid="ignore"):
        nans = bits(values)[np.isnan(values)]
    return not np.isin(nans, bits(np.array([np.nan, -np.nan], values.dtype))).all()
