"""The maths functions that kernels call. They work on vectors, and on NumPy values outside kernels too.

On literals alone they compute in double precision, as Python would, and the result is a literal.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelpy.errors import CompileError
from kernelpy.ir import numerics, ops
from kernelpy.ir.builder import evaluate
from kernelpy.ir.nodes import Const, Message, Value
from kernelpy.ir.ops import Op
from kernelpy.ir.types import as_dtype, bool_, f32, f64, fixed, i64, u64
from kernelpy.lang import scalars
from kernelpy.lang.complex import arithmetic
from kernelpy.lang.intrinsics.quotients import rounded_quotient
from kernelpy.lang.intrinsics.tiles.shapes import full
from kernelpy.lang.iterables import items_of
from kernelpy.lang.operators import binary
from kernelpy.lang.promotion import float_for
from kernelpy.lang.scalars import Scalar, as_number, is_complex, typed, value_of
from kernelpy.lang.tracer import current, intrinsic, is_tracing
from kernelpy.lang.vectors import Compound, componentwise, each

Function = Callable[..., Any]


def _is_literal(x: object) -> bool:
    return isinstance(x, int | float | complex) and not isinstance(x, np.generic)


def _is_float(x: Any) -> bool:
    return x.dtype.is_float if isinstance(x, Scalar) else isinstance(x, float) or numerics.is_float(np.asarray(x).dtype)


def _on_host(function: Function, *operands: Any) -> Any:
    """NumPy's function, of which the result is a literal if all the operands are."""
    with np.errstate(all="ignore"):
        result = function(*operands)
    return result.item() if all(map(_is_literal, operands)) else result


def _is_traced(*operands: Any) -> bool:
    return is_tracing() and not all(map(_is_literal, operands))


def _with_infinity(x: Any) -> Any:
    """A float in a type that can be compared with infinity."""
    return x if _is_literal(x) or as_dtype(x.dtype).has_infinity else x.astype(f32)


def _constant_like(x: Any, answer: bool) -> Any:
    """`answer`, or a tile of it if `x` is a tile."""
    return full(x.shape, answer) if isinstance(x, Scalar) and x.shape else answer


def _apply(op: Op, *operands: Any) -> Any:
    if len(operands) != op.arity:
        raise TypeError(f"{op}() takes {op.arity} {'argument' if op.arity == 1 else 'arguments'}")
    if any(map(is_complex, operands)) and not _is_traced(*operands):
        if op not in scalars.ON_COMPLEX:
            raise TypeError(f"{op}() does not take complex numbers")
        return _on_host(np.divide if op is ops.DIV else getattr(np, op.name), *operands)
    if all(map(_is_literal, operands)) and "f" in op.kinds:
        if "i" in op.kinds and all(isinstance(x, int) for x in operands) and op in _ON_PYTHON_INTS:
            return _ON_PYTHON_INTS[op](*operands)
        return evaluate(op, [float(x) for x in operands], f64).item()
    if is_tracing():
        return scalars.apply(op, *operands)
    dtype = as_dtype(np.result_type(*operands))
    dtype = dtype if dtype.kind in op.kinds else f64
    return evaluate(op, [np.asarray(x, dtype) for x in operands], dtype)[()]


_ON_PYTHON_INTS: dict[Op, Function] = {ops.ABS: builtins.abs, ops.MIN: builtins.min, ops.MAX: builtins.max}


def _intrinsic_for(op: Op, doc: str = "") -> Function:
    def function(*operands: Any) -> Any:
        return _apply(op, *operands)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = doc or f"`{op}` as in Python's `math`, in the type of its argument; it never raises."
    operands = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in "xyz"[: op.arity]]
    function.__signature__ = inspect.Signature(operands)  # type: ignore[attr-defined]
    return intrinsic(componentwise(function))


def _rounding(op: Op) -> Function:
    def function(x: Any) -> Any:
        return _apply(op, x) if _is_float(x) or is_complex(x) else x

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"`{op}` as in NumPy: a float stays a float."
    return intrinsic(componentwise(function))


sqrt, cbrt, exp, exp2, expm1 = map(_intrinsic_for, (ops.SQRT, ops.CBRT, ops.EXP, ops.EXP2, ops.EXPM1))
log2, log10, log1p = map(_intrinsic_for, (ops.LOG2, ops.LOG10, ops.LOG1P))
sin, cos, tan, asin, acos, atan = map(_intrinsic_for, (ops.SIN, ops.COS, ops.TAN, ops.ASIN, ops.ACOS, ops.ATAN))
sinh, cosh, tanh, asinh, acosh, atanh = map(
    _intrinsic_for, (ops.SINH, ops.COSH, ops.TANH, ops.ASINH, ops.ACOSH, ops.ATANH)
)
atan2, erf, erfc, fmod, copysign = map(_intrinsic_for, (ops.ATAN2, ops.ERF, ops.ERFC, ops.FMOD, ops.COPYSIGN))
lgamma, gamma = map(_intrinsic_for, (ops.LGAMMA, ops.GAMMA))
erfinv = _intrinsic_for(ops.ERFINV, "The inverse of `erf`. It is infinite at 1 and -1, and NaN beyond.")
j0 = _intrinsic_for(ops.J0, "The Bessel function of the first kind, of order 0.")
j1 = _intrinsic_for(ops.J1, "The Bessel function of the first kind, of order 1.")
i0 = _intrinsic_for(ops.I0, "The modified Bessel function of the first kind, of order 0.")
i1 = _intrinsic_for(ops.I1, "The modified Bessel function of the first kind, of order 1.")
floor, ceil, trunc, rint = map(_rounding, (ops.FLOOR, ops.CEIL, ops.TRUNC, ops.RINT))
abs = _intrinsic_for(ops.ABS, "The absolute value.")
fma = _intrinsic_for(ops.FMA, "`x * y + z`, rounded once.")
popcount = _intrinsic_for(ops.POPCOUNT, "The number of bits that are set.")
clz = _intrinsic_for(ops.CLZ, "The number of zero bits above the highest set bit.")
ctz = _intrinsic_for(ops.CTZ, "The number of zero bits below the lowest set bit.")


def _extremum(op: Op, values: tuple[Any, ...]) -> Any:
    if len(values) == 1:
        values = values[0].flat if isinstance(values[0], Compound) else items_of(values[0])
    return each(functools.partial(_extreme_number, op), *values)


def _extreme_number(op: Op, *values: Any) -> Any:
    if is_tracing() and all(isinstance(x, bool) or (isinstance(x, Scalar) and x.dtype is bool_) for x in values):
        return functools.reduce(lambda a, b: a & b if op is ops.MIN else a | b, values)
    return functools.reduce(lambda a, b: _apply(op, a, b), values)


@intrinsic
def min(*values: Any) -> Any:
    """The least value. NaN wins, and -0 is below +0."""
    return _extremum(ops.MIN, values)


@intrinsic
def max(*values: Any) -> Any:
    """The greatest value. NaN wins, and -0 is below +0."""
    return _extremum(ops.MAX, values)


@intrinsic
@componentwise
def clip(x: Any, low: Any, high: Any) -> Any:
    """`x` held between `low` and `high`."""
    return min(max(x, low), high)


@intrinsic
@componentwise
def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two values. Unlike `if_true if condition else if_false`, both are evaluated."""
    if is_tracing():
        return scalars.select(condition, if_true, if_false)
    return np.where(condition, if_true, if_false)


@intrinsic
@componentwise
def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return _apply(ops.DIV, 1, sqrt(x))


@intrinsic
@componentwise
def log(x: Any, base: Any = None) -> Any:
    """The logarithm, natural unless `base` is given."""
    return _apply(ops.LOG, x) if base is None else _apply(ops.DIV, log(x), log(base))


@intrinsic
@componentwise
def hypot(first: Any, *rest: Any) -> Any:
    """The length of a vector, without overflow on the way."""
    return functools.reduce(lambda a, b: _apply(ops.HYPOT, a, b), rest or (0,), first)


@intrinsic
@componentwise
def pow(base: Any, exponent: Any) -> Any:
    """`base ** exponent`."""
    return binary(ops.POW, base, exponent) if is_tracing() else np.power(base, exponent)


@intrinsic
@componentwise
def divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """`(a // b, a % b)`."""
    return (binary(ops.FLOORDIV, a, b), binary(ops.MOD, a, b)) if is_tracing() else np.divmod(a, b)


@intrinsic
@componentwise
def round(x: Any) -> Any:
    """The nearest integer, as an integer. Ties go to the even one."""
    return to_int(rint(x)) if is_tracing() else builtins.round(x)


@intrinsic
@componentwise
def isnan(x: Any) -> Any:
    """Whether `x` is NaN."""
    return _apply(ops.ISNAN, x) if _is_float(x) or is_complex(x) else _constant_like(x, False)


@intrinsic
@componentwise
def isinf(x: Any) -> Any:
    """Whether `x` is infinite, of either sign."""
    if is_complex(x):
        return isinf(x.real) | isinf(x.imag)
    return abs(_with_infinity(x)) == math.inf if _is_float(x) else _constant_like(x, False)


@intrinsic
@componentwise
def isfinite(x: Any) -> Any:
    """Whether `x` is neither infinite nor NaN."""
    if is_complex(x):
        return isfinite(x.real) & isfinite(x.imag)
    return abs(_with_infinity(x)) < math.inf if _is_float(x) else _constant_like(x, True)


@intrinsic
@componentwise
def signbit(x: Any) -> Any:
    """Whether the sign bit is set, as it is for -0."""
    return (copysign(1, x) if _is_float(x) else x) < 0


@intrinsic
@componentwise
def sign(x: Any) -> Any:
    """-1, 0 or 1 in the type of `x`, or NaN. Of a complex number, it is `x / abs(x)`."""
    if is_complex(x):
        return arithmetic.sign(Scalar(value_of(x))) if _is_traced(x) else _on_host(np.sign, x)
    if _is_float(x):
        return where(isnan(x), x, where(x == 0, abs(x), copysign(1, x)))
    return where(x < 0, ~(x & 0), min(x, 1))


@intrinsic
@componentwise
def real(z: Any) -> Any:
    """The real part."""
    return z.real


@intrinsic
@componentwise
def imag(z: Any) -> Any:
    """The imaginary part, which is 0 for a real number."""
    return z.imag


@intrinsic
@componentwise
def conj(z: Any) -> Any:
    """The complex conjugate."""
    return z.conjugate()


@intrinsic
@componentwise
def angle(z: Any) -> Any:
    """The angle from the positive real axis, from -pi to pi."""
    return arithmetic.angle(Scalar(value_of(z))) if _is_traced(z) else _on_host(np.angle, z)


@intrinsic
@componentwise
def degrees(x: Any) -> Any:
    """Radians as degrees."""
    return x * (180 / math.pi)


@intrinsic
@componentwise
def radians(x: Any) -> Any:
    """Degrees as radians."""
    return x * (math.pi / 180)


@intrinsic
def bitcast(x: Any, dtype: Any) -> Any:
    """The bits of `x` read as another type of the same width."""
    dtype = as_dtype(dtype)
    if isinstance(x, Compound):
        return each(lambda number: bitcast(number, dtype), x)
    if not is_tracing():
        return np.asarray(x).view(dtype)[()]
    is_integer_literal = _is_literal(x) and not _is_float(x)
    value = scalars.convert(x, dtype.unsigned if x >= 0 else dtype.signed) if is_integer_literal else typed(x)
    if value.dtype.bits != dtype.bits or not {value.dtype.kind, dtype.kind} <= set("iuf"):
        reason = f"cannot read the bits of {value.dtype} as {dtype}"
        raise CompileError(reason, "Both must be real numbers of one width.")
    if value.dtype is dtype or (value.dtype.is_integer and dtype.is_integer):
        return Scalar(current().cast(value, dtype))
    if value.dtype.is_float and dtype.is_float:
        value = current().emit(ops.BITCAST, value, dtype=dtype.unsigned)
    return Scalar(current().emit(ops.BITCAST, value, dtype=dtype))


def to_int(x: Any = 0) -> Any:
    """`int(x)`: a Python integer."""
    number, b = as_number(x), current()
    scalars.require_real(number)
    if isinstance(number, int) or (isinstance(number, float) and math.isfinite(number)):
        return int(number)
    value = scalars.value_of(number)
    if isinstance(value, Const) and value.dtype is u64:  # it may be too large for a constant that is a Python integer
        return value.value
    if (exact := rounded_quotient(value)) is not None:
        return exact
    if value.dtype.is_float:
        value = _truncated(b.cast(value, f64 if value.dtype is f64 else f32))
    return scalars.cast(Scalar(value), b.python_type(fixed(value.dtype) if value.dtype.bits >= 32 else b.default_int))


def _truncated(x: Value) -> Value:
    b = current()
    dtype = i64 if x.dtype is f64 else b.default_int
    saturating = f"kp.{dtype}(...) saturates, and gives 0 for NaN."
    not_a_number = Message(f"cannot convert NaN to an integer. {saturating}", ValueError)
    too_large = f"{{}} is too large for a Python integer of {dtype.bits} bits. {saturating}"
    too_large += " kp.i64(...) holds more." * (dtype.bits < 64)
    b.emit(ops.CHECK, b.emit(ops.NOT, b.emit(ops.ISNAN, x)), target=not_a_number)
    b.emit(ops.CHECK, b.emit(ops.LT, b.emit(ops.ABS, x), -dtype.min), x, target=Message(too_large, OverflowError))
    return b.emit(ops.TO_INTEGER, x, dtype=dtype)


def to_float(x: Any = 0.0) -> Any:
    """`float(x)`: the default float, unless `x` is wider."""
    if isinstance(x, str) or _is_literal(x):
        return float(x)
    value, b = scalars.value_of(x), current()
    if value.dtype is f64:
        return Scalar(value)
    return scalars.cast(x, b.python_type(b.default_float) if value.dtype.is_float else float_for(value.dtype))


def to_complex(real: Any = 0.0, imag: Any = None) -> Any:
    """`complex(real, imag)`."""
    if isinstance(real, str):
        return complex(real)
    if imag is None:
        return complex(real) if not _is_traced(real) else real if is_complex(real) else scalars.pair(real, 0)
    if is_complex(real) or is_complex(imag):
        return binary(ops.ADD, real, binary(ops.MUL, imag, 1j))
    return scalars.pair(real, imag) if _is_traced(real, imag) else complex(real, imag)


def to_bool(x: Any = False) -> Any:
    condition = scalars.truth(x)
    return condition if isinstance(condition, bool) else Scalar(condition)


@componentwise
def as_float(x: Any) -> Any:
    return x if _is_float(x) or is_complex(x) else to_float(x) if is_tracing() else float(x)


@componentwise
def divide(a: Any, b: Any) -> Any:
    """`a / b`, which never raises, even outside a kernel."""
    return _apply(ops.DIV, a, b)
