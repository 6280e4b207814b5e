"""Takes f32 and f64 apart, and puts them together."""

from __future__ import annotations

from kernelpy.ir.types import DType, f32, f64
from kernelpy.lang.intrinsics.maths import bitcast, fma
from kernelpy.mathlib.primitives import Num, fence

FRACTION_BITS = {f32: 23, f64: 52}
BIAS = {f32: 127, f64: 1023}
SMALLEST_NORMAL = {f32: 2.0**-126, f64: 2.0**-1022}


def bits_of(x: Num) -> Num:
    return bitcast(x, x.dtype.unsigned)


def sign_bit(x: Num) -> Num:
    return bits_of(x) & (1 << (x.dtype.bits - 1))


def flip_sign(x: Num, sign: Num) -> Num:
    """`x`, negated if the top bit of `sign` is set. Its other bits must be clear."""
    return bitcast(bits_of(x) ^ sign, x.dtype)


def significand_and_exponent(size: Num) -> tuple[Num, Num]:
    """Unsigned integers with `size == significand * 2**(exponent - BIAS - FRACTION_BITS)`."""
    exponent = max(bits_of(size) >> FRACTION_BITS[size.dtype], 1)
    return bits_of(size) - ((exponent - 1) << FRACTION_BITS[size.dtype]), exponent


def round_product(x: Num, factor: float) -> tuple[Num, Num]:
    """The integer nearest to `x * factor`, as a float and as an integer, if it is below `2**(FRACTION_BITS - 1)`."""
    shifter = x.dtype(1.5 * 2 ** FRACTION_BITS[x.dtype])  # its last place is worth 1
    shifted = fence(fma(x, factor, shifter))
    return fence(shifted - shifter), bitcast(shifted, x.dtype.signed) - bitcast(shifter, x.dtype.signed)


def power_of_two(n: Num, dtype: DType) -> Num:
    """`2**n`, which must be normal."""
    return bitcast((n + BIAS[dtype]) << FRACTION_BITS[dtype], dtype)


def scale(x: Num, n: Num) -> Num:
    """`x * 2**n` for `abs(n) <= 2 * BIAS`. It takes two steps, so that the result may be subnormal or overflow."""
    both = x.dtype.unsigned(n + 2 * BIAS[x.dtype])
    first = both >> 1
    partly = fence(x * bitcast(first << FRACTION_BITS[x.dtype], x.dtype))
    return partly * bitcast((both - first) << FRACTION_BITS[x.dtype], x.dtype)
