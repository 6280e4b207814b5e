"""Which type an operation on mixed operands has: NumPy 2's rules, but nothing becomes 64-bit unasked.

A type that comes from one of the user's is fixed. One that the compiler picks, as for `i + 1` or `pixel * 0.5`, is a
`PythonType`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from kernelpy.errors import CompileError
from kernelpy.ir.nodes import Const, const
from kernelpy.ir.types import DType, PythonType, bool_, f32, f64, fixed, i32, i64, integer, python_int, u64
from kernelpy.lang.tracer import current

Literal = bool | int | float | complex


def promote(a: DType, b: DType) -> DType:
    if a is b or b is bool_:
        return a
    if a is bool_:
        return b
    if a.is_complex or b.is_complex:
        return promote(a.real, b.real).complex
    if isinstance(a, PythonType) or isinstance(b, PythonType):
        return _promote_python(*sorted((a, b), key=lambda dtype: (isinstance(dtype, PythonType), dtype.is_float)))
    if a.is_float != b.is_float:
        real = a if a.is_float else b
        return f32 if real.bits == 8 else real  # which holds too few integers
    if a.kind == b.kind:
        return f32 if a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    signed, unsigned = (a, b) if a.kind == "i" else (b, a)
    if signed.bits > unsigned.bits:
        return signed
    if unsigned.bits < 32:
        return integer("i", 2 * unsigned.bits)
    raise CompileError(
        f"{a} and {b} have no common type of their width",
        f"Cast one of them, with kp.{signed}(...) or kp.{unsigned}(...).",
    )


def _promote_python(other: DType, python: DType) -> DType:
    if python.is_float:
        return promote(other, f32) if other.is_float else float_for(other)
    if isinstance(other, PythonType):
        return python_int(i64)
    dtype = promote(other, fixed(python))
    return python_int(dtype) if other.is_integer and other.bits < dtype.bits else dtype


def float_for(dtype: DType) -> DType:
    """The type of `x / 2` or `x * 0.5`, where `x` is an integer or a bool. A 64-bit position does not count as wide."""
    b = current()
    is_wide = fixed(dtype).bits == 64 and dtype is not b.python_type(b.default_int)
    return f64 if is_wide and b.program.grid else b.python_type(b.default_float)


def common_type(dtypes: Sequence[DType], literals: Sequence[Literal] = ()) -> DType:
    """A literal takes the type of the other operands, if that is of its kind or a higher one."""
    dtype = reduce(promote, dtypes, bool_)
    if not dtype.is_inexact and any(isinstance(literal, float | complex) for literal in literals):
        dtype = float_for(dtype)
    if any(isinstance(literal, complex) for literal in literals):
        return dtype.complex
    integers = [literal for literal in literals if isinstance(literal, int) and not isinstance(literal, bool)]
    if dtype is bool_ and integers:
        fitting = (t for t in (current().default_int, i64) if all(t.min <= n <= t.max for n in integers))
        return current().python_type(next(fitting, u64)) if max(integers) <= i64.max else u64
    return dtype


def joined_type(dtypes: Sequence[DType], literals: Sequence[Literal]) -> DType:
    """The type of a variable that was assigned all of these. A number among them makes it 32 bits or more."""
    dtype = common_type(dtypes, literals)
    if dtype.bits < 32 and not all(isinstance(literal, bool) for literal in literals):
        return f32 if dtype.is_float else current().python_type(i32)
    return dtype


def literal_const(literal: Literal, dtype: DType) -> Const:
    """`literal` as a constant of `dtype`, or an error if it is out of range."""
    if dtype is bool_:
        return const(bool_, bool(literal))
    if dtype.is_complex or isinstance(literal, complex):
        return const(dtype, complex(*(literal_const(part, dtype.real).value for part in (literal.real, literal.imag))))
    if dtype.is_integer and isinstance(literal, float):
        return const(dtype, literal)
    if dtype.is_integer:
        if dtype.min <= literal <= dtype.max:
            return const(dtype, int(literal))
    elif isinstance(literal, float) or abs(literal) <= f64.max:
        is_exact = isinstance(literal, int) and i64.min <= literal <= u64.max
        result = const(dtype, int(literal) if is_exact else float(literal))
        if math.isfinite(const(fixed(dtype), result.value).value) or math.isnan(literal):
            return result
        if math.isinf(literal) and dtype.has_infinity:
            return result
    if isinstance(dtype, PythonType):
        dtype = f32 if dtype.is_float else i64
    shown = literal if isinstance(literal, float) or abs(literal) < 10**40 else f"of {int(literal).bit_length()} bits"
    raise CompileError(
        f"the literal {shown} is out of range for {dtype}",
        f"{dtype} holds {dtype.min} to {dtype.max}. Cast to a type that holds the literal.",
    )
