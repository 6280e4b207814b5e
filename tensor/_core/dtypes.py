"""Which dtype an op on mixed operands has."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

import kernelpy as kp

Real = bool | int | float
Number = Real | complex

DEFAULT_FLOAT, DEFAULT_INT, DEFAULT_COMPLEX = kp.f32, kp.i32, kp.c64
SIGNED, UNSIGNED = (kp.i8, kp.i16, kp.i32, kp.i64), (kp.u8, kp.u16, kp.u32, kp.u64)
FLOATS = (kp.f8e4m3, kp.f8e5m2, kp.f16, kp.bf16, kp.f32, kp.f64)
COMPLEXES = (kp.c64, kp.c128)
BEYOND_NUMPY = (kp.f8e4m3, kp.f8e5m2, kp.bf16)  # which it can neither print well nor share by DLPack


def as_dtype(spec: object) -> kp.DType:
    """Takes ours and NumPy's, and Python's number types for the defaults."""
    if isinstance(spec, kp.DType):
        return spec
    if spec is float or spec is int or spec is complex:
        return DEFAULT_FLOAT if spec is float else DEFAULT_INT if spec is int else DEFAULT_COMPLEX
    return kp.empty(0, spec).dtype


def promote(a: kp.DType, b: kp.DType) -> kp.DType:
    """The standard's table. Beyond it, a bool yields to any number, and an integer to any float."""
    if a is b or b is kp.bool:
        return a
    if a is kp.bool:
        return b
    if a.is_complex or b.is_complex:
        return promote(a.real, b.real).complex
    if a.is_float != b.is_float:
        return product_dtype(a if a.is_float else b)
    if a.kind == b.kind:
        return kp.f32 if a.bits == b.bits else a if a.bits > b.bits else b
    signed, unsigned = (a, b) if a.kind == "i" else (b, a)
    if unsigned is kp.u64:
        raise TypeError(f"no dtype holds both {a} and {b}; cast one with astype")
    return promote(signed, SIGNED[UNSIGNED.index(unsigned) + 1])


def common_dtype(dtypes: Iterable[kp.DType], numbers: Iterable[Number] = ()) -> kp.DType:
    """A Python number takes the dtype of the tensors, unless it is of a higher kind."""
    common = kp.bool
    for dtype in dtypes:
        common = promote(common, dtype)
    for number in numbers:
        if isinstance(number, complex):
            common = common.complex
        elif isinstance(number, float) and not common.is_inexact:
            common = DEFAULT_FLOAT
        elif common is kp.bool and not isinstance(number, bool):
            common = DEFAULT_INT
    return common


def require_real(name: str, *dtypes: kp.DType) -> None:
    for dtype in dtypes:
        if dtype.is_complex:
            raise TypeError(f"{name} takes real numbers, not {dtype}; take T.real or T.abs of it")


def require_castable(source: kp.DType, target: kp.DType) -> None:
    if source.is_complex and target.kind not in "cb":
        raise TypeError(f"a cast from {source} to {target} would drop the imaginary part; take T.real or T.abs first")


def working_dtype(dtype: kp.DType) -> kp.DType:
    """Narrow floats are computed in f32, and rounded once for each op."""
    return kp.f32 if dtype.is_narrow_float else dtype


def product_dtype(dtype: kp.DType) -> kp.DType:
    """An 8-bit float holds too little for a matrix product, or for an integer beside it."""
    return kp.f32 if dtype.is_float and dtype.bits == 8 else dtype


def index_dtype(size: int) -> kp.DType:
    """That of positions among so many elements."""
    return kp.i32 if size <= kp.i32.max else kp.i64


def scalar(number: Any, dtype: kp.DType) -> Any:
    """A NumPy scalar. A number that is out of range is infinite if the dtype allows, or else an `OverflowError`."""
    if isinstance(number, np.generic):
        if type(number) is dtype.dtype.type:
            return number  # the same object, which a trace follows
        number = number.item()
    if dtype.is_complex:
        part = dtype.real
        return dtype.dtype.type(complex(scalar(number.real, part), scalar(number.imag, part)))
    if isinstance(number, complex):
        require_castable(DEFAULT_COMPLEX, dtype)
    if not dtype.is_float:
        return dtype.dtype.type(number)
    if abs(number) > dtype.max and not dtype.has_infinity:
        raise OverflowError(f"{number} is out of range for {dtype}, which has no infinity; cast the tensor with astype")
    if abs(number) <= dtype.max or not math.isfinite(number):
        return dtype.dtype.type(float(number))
    with np.errstate(over="ignore"):
        return dtype.dtype.type(float(number))
