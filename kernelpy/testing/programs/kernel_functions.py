"""What the builtins and `kp.` mean when CPython runs a kernel, apart from what depends on the thread."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from kernelpy.ir.types import DTYPES, DType, bool_, f64, i64
from kernelpy.testing.programs.arithmetic import from_bits, to_bits
from kernelpy.testing.programs.promotion import joined_with_integer_literal
from kernelpy.testing.programs.scalars import OPERATIONS, Array, Scalar, common_type, default_float, operation


@dataclass(frozen=True)
class Cast:
    dtype: DType

    def __call__(self, value: Any) -> Scalar:
        return Scalar(self.dtype, value)


def zeros(shape: Any, cast: Cast) -> Array:
    return Array(np.zeros(shape, cast.dtype.dtype))


def _are_plain(*values: Any) -> bool:
    """Whether these are Python's own numbers, which `int` gives."""
    return not any(isinstance(value, Scalar) for value in values)


def _extremum(name: str, *values: Any) -> Any:
    if _are_plain(*values):
        return getattr(builtins, name)(values)
    return Scalar(common_type(*values), reduce(operation(name), values))


def _atomic(combine: Callable[..., Any], array: Array, index: Any, *values: Any) -> Any:
    old = array[index]
    array[index] = combine(old, *(Scalar(array.dtype, value) for value in values))
    return old


def _swap_if_same(old: Scalar, expected: Scalar, new: Scalar) -> Scalar:
    return new if to_bits(old.number, old.dtype) == to_bits(expected.number, old.dtype) else old


def _range(*bounds: Any) -> Iterator[Scalar]:
    dtype = i64 if _are_plain(*bounds) else joined_with_integer_literal(common_type(*bounds))
    return (Scalar(dtype, index) for index in range(*bounds))


_COMBINERS: dict[str, Callable[..., Any]] = {
    **{name: operation(name) for name in ("add", "min", "max", "and", "or", "xor")},
    "exchange": lambda old, new: new,
    "cas": _swap_if_same,
}
FUNCTIONS: dict[str, Any] = {
    **{name: operation(name) for name in OPERATIONS},
    **{dtype.name: Cast(dtype) for dtype in DTYPES},
    **{f"atomic_{name}": partial(_atomic, combine) for name, combine in _COMBINERS.items()},
    "isnan": lambda x: Scalar(bool_, math.isnan(x.number)),
    "isinf": lambda x: Scalar(bool_, math.isinf(x.number)),
    "isfinite": lambda x: Scalar(bool_, math.isfinite(x.number)),
    "signbit": lambda x: Scalar(bool_, math.copysign(1, x.number) < 0),
    "bitcast": lambda x, cast: cast(from_bits(to_bits(x.number, x.dtype), cast.dtype)),
    "where": lambda condition, a, b: Scalar(common_type(a, b), a if condition else b),
    "clip": lambda x, low, high: _extremum("min", _extremum("max", x, low), high),
    "rsqrt": lambda x: operation("truediv")(1, operation("sqrt")(x)),
    "local": zeros,
    "unroll": lambda items: tuple(item.number for item in items),
    "inf": math.inf,
    "nan": math.nan,
}
BUILTINS: dict[str, Any] = {
    "abs": lambda x: abs(x) if _are_plain(x) else operation("abs")(x),
    "min": partial(_extremum, "min"),
    "max": partial(_extremum, "max"),
    "divmod": lambda a, b: (a // b, a % b),
    "round": lambda x: round(x.number),
    "int": lambda x: x if _are_plain(x) else int(x.number),
    "float": lambda x: x if x.dtype is f64 else Scalar(default_float.get(), x),
    "len": lambda array: array.shape[0],
    "range": _range,
    "reversed": lambda items: reversed(list(items)),
}
