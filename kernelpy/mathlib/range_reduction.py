"""Writes an angle as `quadrant * pi/2 + r` with `abs(r)` at most about `pi/4`, however large the angle is."""

from __future__ import annotations

import math

from kernelpy.ir.types import DType, f32, f64
from kernelpy.lang.intrinsics.maths import fma, where
from kernelpy.mathlib.double_word import fast_two_sum
from kernelpy.mathlib.floats import BIAS, FRACTION_BITS, round_product, significand_and_exponent
from kernelpy.mathlib.primitives import Num, fence, fma_exact, shl_wrapping, shr_wrapping

_HALF_PI_PARTS = {
    f32: (1.5707964, -4.371139e-08, -1.7151245e-15),
    f64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
_HUGE_EXPONENT = {f32: 17, f64: 40}  # from here up, three parts of pi/2 are too few

_TWO_OVER_PI_BITS = 1216
_TWO_OVER_PI = int(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea09d1921cfe1deb1c"
    "b129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b1ff897ffde05980fef2f118b5a0a6d1f"
    "6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d0856033046fc7b6bab",
    16,
)
_WORD_STEPS = {f32: (2, 1), f64: (8, 4, 2, 1)}  # sums of these reach the first word for every exponent


def _words_of_two_over_pi(dtype: DType) -> tuple[int, ...]:
    """2/pi in words as wide as `dtype`, from the first bit that matters to the least of the huge angles."""
    count = sum(_WORD_STEPS[dtype]) + 4
    first_place = _HUGE_EXPONENT[dtype] - FRACTION_BITS[dtype] - 1
    digits = _TWO_OVER_PI >> (_TWO_OVER_PI_BITS + 1 - first_place - count * dtype.bits)
    return tuple(dtype.unsigned((digits >> (dtype.bits * i)) & dtype.unsigned.max) for i in reversed(range(count)))


_WORDS = {dtype: _words_of_two_over_pi(dtype) for dtype in (f32, f64)}


def reduce_angle(angle: Num) -> tuple[Num, Num]:
    """`r`, and an unsigned integer whose last two bits are the quadrant. `angle` must not be negative."""
    high, middle, low = _HALF_PI_PARTS[angle.dtype]
    whole, n = round_product(angle, 2 / math.pi)
    r = fence(fma(whole, -low, fma_exact(whole, -middle, fma_exact(whole, -high, angle))))
    quadrant = angle.dtype.unsigned(n)
    if angle >= 2.0 ** _HUGE_EXPONENT[angle.dtype]:
        r, quadrant = _reduce_huge(angle)
    return r, quadrant


def _reduce_huge(angle: Num) -> tuple[Num, Num]:
    """Payne and Hanek's method: `angle * 2/pi` modulo 4, in fixed point.

    Early bits of 2/pi add only multiples of 4 and late ones too little to matter, so three words of it do.
    """
    dtype, width = angle.dtype, angle.dtype.bits
    significand, exponent = significand_and_exponent(angle)
    first, second, third = _window(_WORDS[dtype], exponent - (BIAS[dtype] + _HUGE_EXPONENT[dtype]), dtype)
    from_third = _high_product(significand, third)
    low = significand * second + from_third
    high = significand * first + _high_product(significand, second) + dtype.unsigned(low < from_third)
    nearest_quadrant = (high + (1 << (width - 3))) >> (width - 2)
    return where(angle < math.inf, _radians(high, low, dtype), math.nan), nearest_quadrant


def _window(words: tuple[Num, ...], skipped_bits: Num, dtype: DType) -> tuple[Num, ...]:
    """The three words that start `skipped_bits` into `words`, by a barrel shifter, which needs no memory."""
    for step in _WORD_STEPS[dtype]:
        skips = skipped_bits & (step * dtype.bits) != 0
        words = tuple(where(skips, far, near) for near, far in zip(words, words[step:], strict=False))
    return tuple(_word_at(words[i], words[i + 1], skipped_bits) for i in range(3))


def _word_at(high: Num, low: Num, skipped_bits: Num) -> Num:
    """The word that starts `skipped_bits`, modulo the width, into the double word `high`, `low`."""
    return shl_wrapping(high, skipped_bits) | shr_wrapping(low >> 1, ~high.dtype(skipped_bits))


def _high_product(a: Num, b: Num) -> Num:
    """The upper word of `a * b`, with no wider type."""
    half = a.dtype.bits // 2
    mask = 2**half - 1
    a_high, a_low, b_high, b_low = a >> half, a & mask, b >> half, b & mask
    cross = a_high * b_low + (a_low * b_low >> half)
    other_cross = a_low * b_high + (cross & mask)
    return a_high * b_high + (cross >> half) + (other_cross >> half)


def _radians(high: Num, low: Num, dtype: DType) -> Num:
    """The angle from the nearest quadrant, for a double word of quadrants that has two bits before the point."""
    digits = FRACTION_BITS[dtype] + 1
    spare = dtype.bits - digits
    # Three pieces that each convert exactly. Reading the first as signed rounds to the nearest quadrant.
    top = dtype(dtype.signed(_word_at(high, low, 2)) >> spare) * 2.0**-digits
    middle = dtype(_word_at(high, low, 2 + digits) >> spare) * 2.0 ** (-2 * digits)
    bottom = dtype(low & (2 ** (2 * spare - 2) - 1)) * 2.0 ** (2 - 2 * dtype.bits)
    turn, error = fast_two_sum(fence(top), fence(middle))
    half_pi, half_pi_error, _ = _HALF_PI_PARTS[dtype]
    return fence(fma(turn, half_pi, fence(fma(turn, half_pi_error, (error + bottom) * half_pi))))
