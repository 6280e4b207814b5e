"""What the namespace says of its dtypes and devices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import kernelpy as kp
from tensor._core.dtypes import (
    COMPLEXES,
    DEFAULT_COMPLEX,
    DEFAULT_FLOAT,
    DEFAULT_INT,
    SIGNED,
    UNSIGNED,
    Number,
    as_dtype,
    common_dtype,
    index_dtype,
)
from tensor._core.modes import DeviceLike, chosen_device
from tensor._core.tensor import Tensor

Kind = kp.DType | str | tuple[kp.DType | str, ...]

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}
_FRACTION_BITS = {kp.f8e4m3: 3, kp.f8e5m2: 2, kp.f16: 10, kp.bf16: 7, kp.f32: 23, kp.f64: 52}
_MAX_AXES = 32  # of an array that a kernel takes


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: kp.DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: kp.DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype, or of a tensor's. Those of a complex dtype are its parts'."""
    if not (dtype := _dtype_of(type).real).is_float:
        raise ValueError(f"finfo takes a float dtype, not {dtype}")
    fraction = _FRACTION_BITS[dtype]
    lowest_exponent = 2 - 2 ** (dtype.bits - fraction - 2)
    return FloatInfo(dtype.bits, 2.0**-fraction, dtype.max, dtype.min, 2.0**lowest_exponent, dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's."""
    if not (dtype := _dtype_of(type)).is_integer:
        raise ValueError(f"iinfo takes an integer dtype, not {dtype}")
    return IntegerInfo(dtype.bits, dtype.max, dtype.min, dtype)


def isdtype(dtype: Any, kind: Kind) -> bool:
    """Whether `dtype` is this dtype, or of this kind, such as "integral"; or any in a tuple of them."""
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, each) for each in kind]
    if not isinstance(kind, str):
        return as_dtype(dtype) is as_dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"{kind!r} is not a kind of dtype; the kinds are {', '.join(map(repr, _KINDS))}")
    return as_dtype(dtype).kind in _KINDS[kind]


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether the one dtype promotes to the other. That is never so between bools, integers and floats."""
    source, target = _dtype_of(from_), as_dtype(to)
    if target.is_complex:
        return can_cast(source.real, target.real)
    if source.is_integer and target.is_integer:
        return bool(target.min <= source.min and source.max <= target.max)
    return source is target or (source.kind == target.kind and source.bits < target.bits)


def result_type(*arrays_and_dtypes: Any) -> kp.DType:
    """The dtype of an op on these tensors, dtypes and Python numbers."""
    given = [each.item() if isinstance(each, np.generic) else each for each in arrays_and_dtypes]
    if not (dtypes := [_dtype_of(each) for each in given if not isinstance(each, Number)]):
        raise ValueError("result_type needs at least one tensor or dtype")
    floats_first = sorted(dtypes, key=lambda dtype: not dtype.is_inexact)  # since a float holds any two integers
    return common_dtype(floats_first, [each for each in given if isinstance(each, Number)])


def _dtype_of(given: Any) -> kp.DType:
    return as_dtype(given.dtype if isinstance(given, Tensor | np.ndarray) else given)


class NamespaceInfo:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": _MAX_AXES}

    def devices(self) -> list[kp.Device]:
        return list(kp.devices())

    def default_device(self) -> kp.Device:
        return chosen_device(None)

    def default_dtypes(self, *, device: DeviceLike | None = None) -> dict[str, kp.DType]:
        """They are the same on every device."""
        chosen_device(device)
        floating = {"real floating": DEFAULT_FLOAT, "complex floating": DEFAULT_COMPLEX}
        return floating | {"integral": DEFAULT_INT, "indexing": index_dtype(0)}

    def dtypes(self, *, device: DeviceLike | None = None, kind: Kind | None = None) -> dict[str, kp.DType]:
        """Those of the standard that the device has, by name. f16 and bf16 are not the standard's."""
        supported = filter(chosen_device(device).supports, (kp.bool, *SIGNED, *UNSIGNED, kp.f32, kp.f64, *COMPLEXES))
        return {dtype.dtype.name: dtype for dtype in supported if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """The namespace's capabilities, devices and dtypes."""
    return NamespaceInfo()
