"""Python's arithmetic, from what hardware offers."""

from __future__ import annotations

import math

from kernelpy.lang.intrinsics.maths import bitcast, fmod, where
from kernelpy.mathlib import primitives
from kernelpy.mathlib.floats import FRACTION_BITS, bits_of
from kernelpy.mathlib.primitives import Num, quot, shl_wrapping, shr_wrapping


def floordiv(a: Num, b: Num) -> Num:
    if a.dtype.is_float:
        return _float_floordiv(a, b)
    if a.dtype.kind == "u":
        return where(b == 0, 0, quot(a, where(b == 0, 1, b)))
    # A negative quotient is the complement of one that rounds towards zero. Subtracting 1 where there is
    # a remainder would take a product more, and can send LLVM 22's instruction selection round for ever.
    is_negative = where(b < 0, a > 0, a < 0)
    quotient = quot(where(is_negative, where(b < 0, 1 - a, ~a), a), where((b == 0) | (b == -1), 1, b))
    return where(b == 0, 0, where(b == -1, -a, where(is_negative, ~quotient, quotient)))


def mod(a: Num, b: Num) -> Num:
    if not a.dtype.is_float:
        return where(b == 0, 0, a - a // b * b)
    remainder = fmod(a, b)
    return where(remainder == 0, math.copysign(0, b), where((b < 0) != (remainder < 0), remainder + b, remainder))


def _float_floordiv(a: Num, b: Num) -> Num:
    """`a - fmod(a, b)` is a multiple of `b`, so its quotient is off an integer by rounding alone."""
    remainder = fmod(a, b)
    near = (a - remainder) / b
    near = where((remainder != 0) & ((b < 0) != (remainder < 0)), near - 1, near)
    below = math.floor(near)
    quotient = where(near - below > 0.5, below + 1, below)
    return where(b == 0, a / b, where(near == 0, math.copysign(0, a / b), quotient))


def div_moderate(a: Num, b: Num) -> Num:
    return a / b


def shl(x: Num, count: Num) -> Num:
    return where(x.dtype.unsigned(count) < x.dtype.bits, shl_wrapping(x, count), 0)


def shr(x: Num, count: Num) -> Num:
    beyond = shr_wrapping(x, x.dtype.bits - 1) if x.dtype.kind == "i" else 0
    return where(x.dtype.unsigned(count) < x.dtype.bits, shr_wrapping(x, count), beyond)


def abs_(x: Num) -> Num:
    return bitcast(_magnitude_bits(x), x.dtype) if x.dtype.is_float else where(x < 0, -x, x)


def min_(a: Num, b: Num) -> Num:
    # Equal floats differ at most in the sign of zero.
    tie = bitcast(bits_of(a) | bits_of(b), a.dtype)
    return where(a == b, tie, where((a < b) | math.isnan(a), a, b))


def max_(a: Num, b: Num) -> Num:
    tie = bitcast(bits_of(a) & bits_of(b), a.dtype)
    return where(a == b, tie, where((b < a) | math.isnan(a), a, b))


def rint(x: Num) -> Num:
    least_without_fraction = 2.0 ** FRACTION_BITS[x.dtype]
    whole = primitives.fence(primitives.fence(abs(x) + least_without_fraction) - least_without_fraction)
    return where(abs(x) < least_without_fraction, math.copysign(whole, x), x)


def trunc(x: Num) -> Num:
    return math.copysign(math.floor(abs(x)), x)


def copysign(x: Num, sign: Num) -> Num:
    return bitcast(_magnitude_bits(x) | (bits_of(sign) & (1 << (x.dtype.bits - 1))), x.dtype)


def isnan(x: Num) -> Num:
    """By bits, since a driver may assume that `x == x`."""
    return _magnitude_bits(x) > bits_of(x.dtype(math.inf))


def wrap(index: Num, length: Num) -> Num:
    return where(index < 0, index + length, index)


def in_range(index: Num, length: Num) -> Num:
    return index.dtype.unsigned(index) < index.dtype.unsigned(length)


def fence(x: Num) -> Num:
    return x


def _magnitude_bits(x: Num) -> Num:
    return bits_of(x) & x.dtype.signed.max
