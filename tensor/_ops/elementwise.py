"""The standard's elementwise functions."""

from __future__ import annotations

import math
import operator
from functools import cache, wraps
from typing import Any

import numpy as np

import kernelpy as kp
from tensor._core import tape
from tensor._core.dtypes import Number, Real, promote, require_real
from tensor._core.oplog import logged, logged_with_numbers
from tensor._core.tensor import Tensor, require_tensors
from tensor._core.values import Function, unchanged
from tensor._ops import elements
from tensor._ops.autocasting import autocast_f32
from tensor._ops.complex_numbers import complex, imag, real
from tensor._ops.creation import zeros_like
from tensor._ops.mapping import (
    ANY,
    BITS,
    BOOLS,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    ORDERED,
    REAL_TYPE,
    REALS,
    Binary,
    Unary,
    binary,
    cast,
    conjugated,
    copy,
    elementwise,
    mapped,
    operand_of,
    promoted,
    unary,
)

_FLOAT_TYPES = float, np.floating
_MIRRORED = {operator.lt: operator.gt, operator.le: operator.ge, operator.gt: operator.lt, operator.ge: operator.le}


def _split_at_ties(g: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    return where(ties, g * 0.5, where(wins, g, 0))


def _chain_by_grad(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return g * where((x == 0) & ~isfinite(y), 0, y)


def _chain_by_slope(g: Tensor, x: Tensor) -> Tensor:
    return chain(x, g)


def _gradient_of_sign(g: Tensor, x: Tensor) -> Tensor:
    """Only a change across the direction of a complex `x` moves its sign."""
    return complex(0, imag(g * sign(x))) / where(x == 0, 1, x) if x.dtype.is_complex else zeros_like(g)


def _gradient_of_angle(g: Tensor, x: Tensor) -> Tensor:
    return where(x == 0, 0, complex(0, g) / conjugated(x)) if x.dtype.is_complex else zeros_like(g)


def _gradient_of_asinh(g: Tensor, x: Tensor) -> Tensor:
    """Neither squares `x`, which could overflow."""
    return g * rsqrt(1 + 1j * x) * rsqrt(1 - 1j * x) if x.dtype.is_complex else g / hypot(x, 1)


def _comparison(name: str, function: Function) -> Binary:
    """Integers are compared with a Python float exactly. As f32 they would lose digits."""
    promoting = binary(name, function, ORDERED if function in _MIRRORED else ANY, test=True)

    @wraps(promoting)
    def op(x1: Tensor | Number, x2: Tensor | Number, /) -> Tensor:
        if isinstance(x2, _FLOAT_TYPES) and isinstance(x1, Tensor) and not x1.dtype.is_inexact:
            return _compared_exactly(x1, function, float(x2))
        if isinstance(x1, _FLOAT_TYPES) and isinstance(x2, Tensor) and not x2.dtype.is_inexact:
            return _compared_exactly(x2, _MIRRORED.get(function, function), float(x1))
        return promoting(x1, x2)

    return op


def _compared_exactly(x: Tensor, function: Function, number: float) -> Tensor:
    """The integers that pass are a range. Its ends are run-time values, so every number has the same kernel."""
    if function is operator.ne:
        return ~_compared_exactly(x, operator.eq, number)
    x = cast(x, kp.u8) if x.dtype is kp.bool else x
    ends = [int(x.dtype.min), int(x.dtype.max)]
    near = range(math.floor(number) - 1, math.floor(number) + 2) if math.isfinite(number) else ()
    passing = [n for n in (*ends, *near) if ends[0] <= n <= ends[1] and function(n, number)]
    return elementwise(
        "a comparison", elements.is_between, (x, min(passing, default=1), max(passing, default=0)), test=True
    )


# Arithmetic

add = binary("add", operator.add, ANY, unchanged, unchanged)
subtract = binary("subtract", operator.sub, NUMBERS, unchanged, lambda g: -g)
multiply = binary("multiply", operator.mul, ANY, lambda g, y: g * y, lambda g, x: g * x)
# A gradient times a slope, where a gradient of 0 stays 0 even if the slope is infinite or NaN.
chain: Binary = binary("multiply", elements.chain, INEXACT, _chain_by_grad, _chain_by_slope)
divide = binary("divide", operator.truediv, INEXACT, lambda g, y: g / y, lambda g, out, y: -g * (out / y))
floor_divide = binary("floor_divide", elements.floor_divide, REALS, zeros_like, zeros_like)
remainder = binary("remainder", operator.mod, REALS, unchanged, lambda g, x, y: -g * (x // y))
maximum = binary(
    "maximum",
    kp.max,
    ORDERED,
    lambda g, x, y: _split_at_ties(g, ~(x < y), x == y),
    lambda g, x, y: _split_at_ties(g, ~(x > y), x == y),
)
minimum = binary(
    "minimum",
    kp.min,
    ORDERED,
    lambda g, x, y: _split_at_ties(g, ~(x > y), x == y),
    lambda g, x, y: _split_at_ties(g, ~(x < y), x == y),
)
negative = unary("negative", operator.neg, NUMBERS, lambda g: -g)
positive = unary("positive", unchanged, NUMBERS, unchanged)
abs = unary("abs", kp.abs, NUMBERS, lambda g, x: g * sign(x), gives=REAL_TYPE)
sign: Unary = unary("sign", kp.sign, NUMBERS, _gradient_of_sign)
square = autocast_f32(unary("square", lambda x: x * x, NUMBERS, lambda g, x: g * (2 * x)))
reciprocal = autocast_f32(unary("reciprocal", lambda x: 1 / x, INEXACT, lambda g, out: -g * square(out)))
sqrt = unary("sqrt", kp.sqrt, INEXACT, lambda g, out: g / (2 * out))
rsqrt = autocast_f32(unary("rsqrt", kp.rsqrt, INEXACT, lambda g, out: g * -0.5 * square(out) * out))
hypot = binary("hypot", kp.hypot, FLOATS, lambda g, x, out: g * (x / out), lambda g, y, out: g * (y / out))
copysign = binary("copysign", kp.copysign, FLOATS, lambda g, x, out: g * sign(x) * sign(out), zeros_like)
floor, ceil = unary("floor", kp.floor, REALS, zeros_like), unary("ceil", kp.ceil, REALS, zeros_like)
trunc, round = unary("trunc", kp.trunc, REALS, zeros_like), unary("round", kp.rint, NUMBERS, zeros_like)

# Exponentials and logarithms

exp = autocast_f32(unary("exp", kp.exp, INEXACT, lambda g, out: g * out))
expm1 = autocast_f32(unary("expm1", elements.expm1, INEXACT, lambda g, x: g * exp(x)))
log = autocast_f32(unary("log", kp.log, INEXACT, lambda g, x: g / x))
log1p = autocast_f32(unary("log1p", kp.log1p, INEXACT, lambda g, x: g / (1 + x)))
log2 = autocast_f32(unary("log2", kp.log2, INEXACT, lambda g, x: g / (x * math.log(2))))
log10 = autocast_f32(unary("log10", kp.log10, INEXACT, lambda g, x: g / (x * math.log(10))))
logaddexp = binary(
    "logaddexp", elements.logaddexp, FLOATS, lambda g, x, y: g * sigmoid(x - y), lambda g, x, y: g * sigmoid(y - x)
)
sigmoid: Unary = unary("sigmoid", elements.sigmoid, FLOATS, lambda g, out: g * (1 - out) * out)
erf = unary("erf", kp.erf, FLOATS, lambda g, x: g * (2 / math.sqrt(math.pi)) * exp(-square(x)))
_power: Binary = binary(
    "pow",
    operator.pow,
    NUMBERS,
    lambda g, x, y: g * y * _power(x, where(y == 0, 1, y - 1)),
    lambda g, x, y, out: g * out * log(where((x == 0) & (real(y) >= 0), 1, x)),
)

# Trigonometry

sin = unary("sin", kp.sin, INEXACT, lambda g, x: g * cos(x))
cos: Unary = unary("cos", kp.cos, INEXACT, lambda g, x: -g * sin(x))
tan = autocast_f32(unary("tan", kp.tan, INEXACT, lambda g, out: g * (1 + square(out))))
asin = autocast_f32(unary("asin", kp.asin, INEXACT, lambda g, x: g * rsqrt((1 - x) * (1 + x))))
acos = autocast_f32(unary("acos", kp.acos, INEXACT, lambda g, x: -g * rsqrt((1 - x) * (1 + x))))
atan = unary("atan", kp.atan, INEXACT, lambda g, x: g / (1 + square(x)))
atan2 = binary(
    "atan2",
    kp.atan2,
    FLOATS,
    lambda g, x, y: g * y / (square(x) + square(y)),
    lambda g, x, y: -g * x / (square(x) + square(y)),
)
angle = unary("angle", kp.angle, INEXACT, _gradient_of_angle, gives=REAL_TYPE)
sinh = autocast_f32(unary("sinh", kp.sinh, INEXACT, lambda g, x: g * cosh(x)))
cosh: Unary = autocast_f32(unary("cosh", kp.cosh, INEXACT, lambda g, x: g * sinh(x)))
tanh = unary("tanh", elements.tanh, INEXACT, lambda g, out: g * (1 - square(out)))
asinh = unary("asinh", kp.asinh, INEXACT, _gradient_of_asinh)
acosh = unary("acosh", kp.acosh, INEXACT, lambda g, x: g * rsqrt(x - 1) * rsqrt(x + 1))
atanh = unary("atanh", kp.atanh, INEXACT, lambda g, x: g / ((1 - x) * (1 + x)))

# Tests, logic and bits

equal, not_equal = _comparison("equal", operator.eq), _comparison("not_equal", operator.ne)
less, less_equal = _comparison("less", operator.lt), _comparison("less_equal", operator.le)
greater, greater_equal = _comparison("greater", operator.gt), _comparison("greater_equal", operator.ge)
isnan, isinf = unary("isnan", kp.isnan, ANY, test=True), unary("isinf", kp.isinf, ANY, test=True)
isfinite, signbit = unary("isfinite", kp.isfinite, ANY, test=True), unary("signbit", kp.signbit, REALS, test=True)
logical_and, logical_or = binary("logical_and", operator.and_, BOOLS), binary("logical_or", operator.or_, BOOLS)
logical_xor, logical_not = binary("logical_xor", operator.xor, BOOLS), unary("logical_not", elements.invert, BOOLS)
bitwise_and, bitwise_or = binary("bitwise_and", operator.and_, BITS), binary("bitwise_or", operator.or_, BITS)
bitwise_xor, bitwise_invert = binary("bitwise_xor", operator.xor, BITS), unary("bitwise_invert", elements.invert, BITS)
bitwise_left_shift = binary("bitwise_left_shift", operator.lshift, INTEGERS)
bitwise_right_shift = binary("bitwise_right_shift", operator.rshift, INTEGERS)


@autocast_f32
def pow(x1: Tensor | Number, x2: Tensor | Number, /) -> Tensor:
    """`x1 ** x2` of each element, with broadcasting."""
    if isinstance(x1, Tensor) and isinstance(x2, Real) and x2 == 2:
        return square(cast(x1, promoted("pow", (x1, x2))))
    return _power(x1, x2)


def polar(abs: Tensor, angle: Tensor, /) -> Tensor:
    """The complex numbers with these magnitudes and angles."""
    require_tensors("polar", abs, angle)
    require_real("polar", abs.dtype, angle.dtype)
    angle = cast(angle, promote(abs.dtype, angle.dtype).complex.real)
    return complex(abs * cos(angle), abs * sin(angle))


@logged
def nextafter(x1: Tensor | Number, x2: Tensor | Number, /) -> Tensor:
    """The float after `x1` in the direction of `x2`."""
    require_real("nextafter", dtype := promoted("nextafter", (x1, x2)))
    if not dtype.is_float:
        raise TypeError(f"nextafter takes floats, not {dtype}; cast with astype")
    operands = [operand_of(each, dtype, is_exact=True) for each in (x1, x2)]
    return tape.derive(mapped("nextafter", _next_in(dtype), operands, dtype), (x1, unchanged))


@cache
def _next_in(dtype: kp.DType) -> Function:
    def function(x: Any, toward: Any) -> Any:
        return elements.next_after(dtype(x), dtype(toward))

    return function


def where(condition: Tensor, x1: Tensor | Number, x2: Tensor | Number, /) -> Tensor:
    """`x1` where the condition holds, and `x2` elsewhere."""
    require_tensors("where", condition)
    dtype = promoted("where", (x1, x2))
    is_exact = not dtype.has_infinity  # so that a number beyond the range is refused
    x, y = (x if isinstance(x, Tensor) else operand_of(x, dtype, is_exact=is_exact) for x in (x1, x2))
    return _where(dtype, condition, x, y)


@logged_with_numbers
def _where(dtype: kp.DType, condition: Tensor, x1: Any, x2: Any) -> Tensor:
    operands = operand_of(condition, kp.bool), operand_of(x1, dtype), operand_of(x2, dtype)
    out = mapped("where", kp.where, operands, dtype)
    return tape.derive(out, (x1, _where_true, condition), (x2, _where_false, condition))


def _where_true(grad: Tensor, condition: Tensor) -> Tensor:
    return where(condition, grad, 0)


def _where_false(grad: Tensor, condition: Tensor) -> Tensor:
    return where(condition, 0, grad)


def clip(x: Tensor, /, min: Tensor | Real | None = None, max: Tensor | Real | None = None) -> Tensor:
    """`x` held between the bounds, in its own dtype. On a bound, the gradient goes to `x`."""
    require_tensors("clip", x)
    require_real("clip", x.dtype, *(promoted("clip", [each]) for each in (min, max) if each is not None))
    if not x.dtype.is_float and promoted("clip", [x, *(each for each in (min, max) if each is not None)]).is_float:
        raise TypeError(f"clip keeps the dtype {x.dtype}, so its bounds cannot be floats; cast with astype")
    out = copy(x, order=None)
    for bound, is_beyond in ((min, less), (max, greater)):
        if isinstance(bound, Tensor):
            out = where(is_beyond(out, bound) | isnan(bound), cast(bound, x.dtype), out)
        elif bound is not None and x.dtype.is_float:
            out = where(elementwise("clip", _IS_REPLACED[is_beyond], (out, bound), test=True), bound, out)
        elif bound is not None and (bound > x.dtype.min if is_beyond is less else bound < x.dtype.max):
            out = where(is_beyond(out, bound), bound, out)
    return out


_IS_REPLACED = {
    less: lambda x, low: (x < low) | kp.isnan(low),
    greater: lambda x, high: (x > high) | kp.isnan(high),
}
