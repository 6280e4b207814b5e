"""Counter-based random numbers: each is a pure function of a seed and a counter, so threads share no state.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as
easy as 1, 2, 3", 2011). It needs only 32-bit additions, rotations and exclusive ors, which every device has.
"""

from __future__ import annotations

import math
from typing import Any

from kernelpy.errors import CompileError
from kernelpy.ir.types import DType, as_dtype, f32, f64, i32, i64, u32, u64
from kernelpy.lang.iterables import unroll
from kernelpy.lang.scalars import Scalar, as_number, cast, describe
from kernelpy.lang.tracer import intrinsic
from kernelpy.mathlib.inverse_error_function import erfinv_inside
from kernelpy.mathlib.logarithm import log_of_normal
from kernelpy.mathlib.primitives import Num, fence
from kernelpy.mathlib.trigonometric import sine_in_quadrant

__all__ = ["bits", "normal", "uniform"]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def bits(seed: Num, counter: Num) -> Num:
    """32 random bits, as a u32. `seed` and `counter` are integers of any type."""
    return _threefry(seed, counter)[0]


def uniform(seed: Num, counter: Num, dtype: Any = f32) -> Num:
    """A random float in [0, 1): one of the multiples of `2**-24`, or of `2**-53` for f64, all equally likely."""
    if _float_type(dtype) is f64:
        high, low = _threefry(seed, counter)
        return f64(high) * 2.0**-32 + f64(low >> 11) * 2.0**-53
    return f32(i32(bits(seed, counter) >> 8)) * 2.0**-24


def normal(seed: Num, counter: Num, dtype: Any = f32) -> Num:
    """A random f32 or f64 from the standard normal distribution. It is always finite."""
    if _float_type(dtype) is f64:
        # Two fractions of 53 bits would need a second block, so this inverts the distribution function instead.
        return math.sqrt(2) * erfinv_inside(fence(2 * uniform(seed, counter, f64) - 1) + 2.0**-53)
    # Box and Muller's method. Inlining the library's own code gives the reference device the same bits too.
    radial, angular = _threefry(seed, counter)
    radius = math.sqrt(-2 * log_of_normal((f32(i32(radial >> 1)) + 0.5) * 2.0**-31))
    within_quadrant = f32(i32(angular) >> 2) * (math.pi / 2 * 2.0**-30)
    return radius * sine_in_quadrant(within_quadrant, angular)


@intrinsic
def _float_type(given: Any) -> DType:
    if (dtype := as_dtype(given)) not in (f32, f64):
        raise CompileError(f"random floats are f32 or f64, not {dtype}", "Draw an f32, and cast it.")
    return dtype


def _threefry(seed: Num, counter: Num) -> tuple[Num, Num]:
    low, high = _words(seed, "seed")
    keys = low, high, low ^ high ^ _KEY_PARITY
    a, b = _words(counter, "counter")
    a, b = a + keys[0], b + keys[1]
    for group in unroll(range(5)):
        for rotation in _ROTATIONS[group % 2]:
            a += b
            b = a ^ (b << rotation | b >> (32 - rotation))
        a += keys[(group + 1) % 3]
        b += keys[(group + 2) % 3] + (group + 1)
    return a, b


@intrinsic
def _words(integer: Num, role: str) -> tuple[Num, Num]:
    """The low and high u32 of `integer` in 64-bit two's complement, so that its type makes no difference."""
    number = as_number(integer)
    if isinstance(number, int):
        if not i64.min <= number <= u64.max:
            raise CompileError(f"the {role} does not fit in 64 bits", f"Pass its low bits: {role} % 2**64.")
        return cast(number & u32.max, u32), cast(number >> 32 & u32.max, u32)
    if not isinstance(number, Scalar) or number.dtype.is_inexact:
        raise CompileError(
            f"the {role} must be an integer, but it is {describe(number)}", "Cast it with int(...) or kp.bitcast."
        )
    if number.value.dtype.bits == 64:  # as a Python integer may
        return cast(number, u32), cast(number >> 32, u32)
    return cast(number, u32), cast(cast(number, i32) >> 31 if number.dtype.kind == "i" else 0, u32)
