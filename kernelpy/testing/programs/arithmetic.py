"""The language's arithmetic on Python's own numbers. It shares no code with the interpreter."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from kernelpy.ir import special
from kernelpy.ir.types import DType, bf16, bool_, f8e4m3, f8e5m2, f16, f32, f64

# Significant bits, and the exponent of the least subnormal.
_FORMATS = {f8e4m3: (4, -9), f8e5m2: (3, -16), f16: (11, -24), bf16: (8, -133), f32: (24, -149), f64: (53, -1074)}
_STRUCT_CODES = {16: "e", 32: "f", 64: "d"}

Operation = Callable[..., Any]  # of the operands' dtype, then their values; `converted` wraps or rounds its result


def converted(number: Any, dtype: DType) -> Any:
    if dtype is bool_:
        return bool(number)
    if dtype.is_float:
        return _rounded(number, dtype)
    if isinstance(number, float):
        return 0 if math.isnan(number) else int(min(max(number, dtype.min), dtype.max))
    return (number - dtype.min) % (1 << dtype.bits) + dtype.min


def _rounded(number: float | Fraction, dtype: DType) -> float:
    precision, least = _FORMATS[dtype]
    sign = math.copysign(1, number) if isinstance(number, float) else -1 if number < 0 else 1
    beyond = math.inf if dtype.has_infinity else math.nan
    if isinstance(number, float):
        if dtype is f64 or not math.isfinite(number):
            return math.copysign(beyond, sign) if math.isinf(number) else number
        unit = max(math.frexp(number)[1] - precision, least)
        units = round(math.ldexp(abs(number), -unit))
    else:  # an integer, or a fraction whose denominator is a power of two
        exact = abs(Fraction(number))
        unit = max(exact.numerator.bit_length() - exact.denominator.bit_length() + 1 - precision, least)
        units = round(exact / Fraction(2) ** unit)
    overflows = units.bit_length() + unit > math.frexp(dtype.max)[1] or math.ldexp(units, unit) > dtype.max
    return math.copysign(beyond if overflows else math.ldexp(units, unit), sign)


def to_bits(number: Any, dtype: DType) -> int:
    if dtype is bf16:
        return to_bits(number, f32) >> 16
    if dtype.is_float and dtype.bits == 8:
        return int(np.array(number, dtype.dtype).view(np.uint8))
    if dtype.is_float:
        return int.from_bytes(struct.pack(f"<{_STRUCT_CODES[dtype.bits]}", number), "little")
    return int(number % (1 << dtype.bits))


def from_bits(bits: int, dtype: DType) -> Any:
    if dtype is bf16:
        return from_bits(bits << 16, f32)
    if dtype.is_float and dtype.bits == 8:
        return float(np.uint8(bits).view(dtype.dtype))
    if dtype.is_float:
        return struct.unpack(f"<{_STRUCT_CODES[dtype.bits]}", bits.to_bytes(dtype.itemsize, "little"))[0]
    return converted(bits, dtype)


def _plain(function: Callable[..., Any]) -> Operation:
    return lambda dtype, *operands: function(*operands)


def _in_double(function: Callable[..., Any]) -> Operation:
    """NumPy's functions return infinity or NaN where those of `math` raise."""
    return lambda dtype, *operands: float(function(*map(np.float64, operands)))


def _division(of_integers: Callable[[int, int], int], of_floats: np.ufunc) -> Operation:
    def divide(dtype: DType, a: Any, b: Any) -> Any:
        if dtype.is_integer:
            return of_integers(a, b) if b else 0
        as_numpy = np.float64 if dtype is f64 else np.float32
        return float(of_floats(as_numpy(a), as_numpy(b)))

    return divide


def _power(dtype: DType, base: Any, exponent: Any) -> Any:
    if dtype.is_float:
        return float(np.power(np.float64(base), np.float64(exponent)))
    if exponent < 0:
        return base ** (exponent % 2) if abs(base) == 1 else 0
    return pow(base, exponent, 1 << dtype.bits)


def _extremum(choose: Callable[..., Any]) -> Operation:
    return lambda dtype, a, b: math.nan if a != a or b != b else choose(a, b, key=lambda x: (x, math.copysign(1, x)))


def _fma(dtype: DType, a: float, b: float, c: float) -> float | Fraction:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    return Fraction(a) * Fraction(b) + Fraction(c) or a * b + c  # floats know the sign of a zero


ON_BITS: dict[str, Operation] = {
    "and": _plain(operator.and_),
    "or": _plain(operator.or_),
    "xor": _plain(operator.xor),
    "invert": lambda dtype, a: not a if dtype is bool_ else ~a,
}
ON_NUMBERS: dict[str, Operation] = {
    **{name: _plain(getattr(operator, name)) for name in ("add", "sub", "mul", "neg", "pos", "abs")},
    "floordiv": _division(operator.floordiv, np.floor_divide),
    "mod": _division(operator.mod, np.remainder),
    "fmod": _division(lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1), np.fmod),
    "pow": _power,
    "min": _extremum(min),
    "max": _extremum(max),
    "sign": lambda dtype, a: a if a != a else (a > 0) - (a < 0),
    "lshift": lambda dtype, a, count: a << count if 0 <= count < dtype.bits else 0,
    "rshift": lambda dtype, a, count: a >> (count if 0 <= count < dtype.bits else dtype.bits),
    "popcount": lambda dtype, a: to_bits(a, dtype).bit_count(),
    "clz": lambda dtype, a: dtype.bits - to_bits(a, dtype).bit_length(),
    "ctz": lambda dtype, a: (a & -a).bit_length() - 1 if a else dtype.bits,
}
_NUMPY_FUNCTIONS = """
    sqrt floor ceil trunc rint copysign exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2
    sinh cosh tanh asinh acosh atanh cbrt hypot
"""
ON_FLOATS: dict[str, Operation] = {
    **{name: _in_double(getattr(np, name)) for name in _NUMPY_FUNCTIONS.split()},
    "truediv": _in_double(np.divide),
    "erf": _plain(math.erf),
    "erfc": _plain(math.erfc),
    **{name: _plain(getattr(special, name)) for name in ("erfinv", "lgamma", "gamma")},
    **{f"{kind}{n}": _plain(partial(getattr(special, f"bessel_{kind}"), n)) for kind in "ji" for n in (0, 1)},
    "fma": _fma,
}
