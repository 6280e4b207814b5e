"""NumPy's order of numbers, as unsigned integers: -0 equals +0, and NaN comes last."""

from __future__ import annotations

from typing import Any

import kernelpy as kp

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


def sort_key(value: Any) -> Any:
    dtype, word = value.dtype, value.dtype.unsigned
    if dtype.kind in "bu":
        return word(value)
    bits, sign = kp.bitcast(value, word), 1 << (dtype.bits - 1)
    if dtype.kind == "i":
        return bits ^ sign
    magnitude = bits & (sign - 1)
    return kp.where(kp.isnan(value), word.max, kp.where(bits < sign, sign + magnitude, sign - magnitude))


def reversed_key(value: Any) -> Any:
    """The opposite order, except that NaN still comes last."""
    return sort_key(-value) if value.dtype.is_float else ~sort_key(value)


def directed_key(value: Any, descending: Any) -> Any:
    """The order of a sort, in which NaN is the greatest either way. The direction may be known only at run time."""
    key = sort_key(value)
    return key ^ key.dtype(key.dtype.max if descending else 0)


def digit_of(key: Any, shift: Any) -> Any:
    return kp.u32(key >> key.dtype(shift)) & (DIGITS - 1)
