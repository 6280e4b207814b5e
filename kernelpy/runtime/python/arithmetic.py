"""The values of instructions without effects, on NumPy arrays that have no axes or those of a tile.

The compiler chooses the widths of Python's numbers in later passes. Here a Python integer is Python's own, in an array
of objects, and a Python float is kept in both of the precisions that it may be wanted in.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelpy.ir import numerics, ops
from kernelpy.ir.complex import COMPLEX, IMAG, REAL
from kernelpy.ir.nodes import Const, Instr
from kernelpy.ir.numerics import Array
from kernelpy.ir.ops import Op, Rule
from kernelpy.ir.types import DType, PythonType, f64, fixed, i64, is_python_int, u64
from kernelpy.lang.operators import PYTHON_OPERATORS
from kernelpy.runtime.python.library import library_function
from kernelpy.runtime.python.tiles import tile_operation


class Both(NamedTuple):
    """A Python float or complex number."""

    narrow: Array
    wide: Array


Data = Array | Both


def is_python_float(dtype: DType) -> bool:
    return isinstance(dtype, PythonType) and dtype.is_inexact


def data_of(constant: Const) -> Data:
    if is_python_int(constant.dtype):
        return np.asarray(constant.value, object)
    exact = np.asarray(constant.scalar)
    return Both(numerics.cast(exact, fixed(constant.dtype).dtype), exact) if is_python_float(constant.dtype) else exact


def in_each_precision(function: Callable[..., Array], dtype: DType, operands: Sequence[Data]) -> Data:
    """`function(dtype, *arrays)`, for a result of this type."""

    def of(precision: DType) -> Array:
        is_wide = precision.real is f64
        return np.asarray(function(precision, *(x[is_wide] if type(x) is Both else x for x in operands)))

    if is_python_float(dtype):
        return Both(of(fixed(dtype)), of(f64.complex if dtype.is_complex else f64))
    return of(dtype)


def compute(instr: Instr, operands: Sequence[Data]) -> Data:
    op = instr.op

    def result(dtype: DType, *arrays: Array) -> Array:
        if op.rule is Rule.TILE:
            return tile_operation(instr, dict(zip(instr.args, arrays, strict=True)))
        if op in (ops.CAST, ops.TO_INTEGER):
            return converted(arrays[0], dtype)
        if op is COMPLEX:
            return np.asarray(dtype(*arrays))
        if op in (REAL, IMAG):
            return arrays[0].real if op is REAL else arrays[0].imag
        if op in _ON_INTEGERS and is_python_int(instr.args[0].dtype):
            exact = np.frompyfunc(_ON_INTEGERS[op], len(arrays), 1)(*arrays)
            return _within_64_bits(np.asarray(exact, object), dtype) if dtype.is_integer else np.asarray(exact, bool)
        if dtype.is_float and not op.exact:
            return library_function(op, arrays)
        assert op.evaluate is not None
        return np.asarray(op.evaluate(*arrays, dtype.dtype) if op.rule is Rule.CONVERT else op.evaluate(*arrays))

    return in_each_precision(result, instr.dtype, operands)


def converted(x: Array, dtype: DType) -> Array:
    if is_python_int(dtype):
        return x if x.dtype == object else (x if x.dtype.kind in "iu" else numerics.cast(x, i64.dtype)).astype(object)
    if x.dtype == object:
        bits = np.asarray(x & u64.max, object).astype(np.uint64)
        x = bits if np.any(x > i64.max) else bits.view(np.int64)
    return np.asarray(numerics.cast(x, dtype.dtype))


def _within_64_bits(x: Array, dtype: DType) -> Array:
    for number in x.flat:
        if not i64.min <= number <= max(fixed(dtype).max, i64.max):
            raise OverflowError(_TOO_LARGE)
    return x


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError(f"a power of {exponent} is not an integer. Make the base a float.")
    if abs(base) > 1 and exponent > u64.bits:  # which Python could take for ever to compute
        raise OverflowError(_TOO_LARGE)
    return int(base**exponent)


def _remainder_toward_zero(a: int, b: int) -> int:
    return abs(a) % abs(b) * (-1 if a < 0 else 1)


_TOO_LARGE = "this Python integer is too large for 64 bits. To wrap, as a hash does, cast first: kp.u32(i)."
_ON_INTEGERS: dict[Op, Callable[..., Any]] = {
    **PYTHON_OPERATORS,
    **{ops.EQ: operator.eq, ops.NE: operator.ne, ops.LT: operator.lt, ops.LE: operator.le},
    ops.NEG: operator.neg,
    ops.NOT: operator.invert,
    ops.ABS: abs,
    ops.MIN: min,
    ops.MAX: max,
    ops.POW: _power,
    ops.FMOD: _remainder_toward_zero,
    ops.SHL: lambda x, count: x << min(count, u64.bits + 1),
    ops.WRAP: lambda index, length: index + length if index < 0 else index,
    ops.IN_RANGE: lambda index, length: 0 <= index < length,
}
