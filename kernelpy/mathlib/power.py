"""Powers and roots."""

from __future__ import annotations

import math

from kernelpy.ir.types import f32, f64
from kernelpy.lang.intrinsics.maths import fma, where
from kernelpy.mathlib import double_word
from kernelpy.mathlib.double_word import Pair
from kernelpy.mathlib.exponential import LN2_PARTS, exp_of_pair
from kernelpy.mathlib.floats import BIAS, flip_sign, power_of_two, round_product, sign_bit
from kernelpy.mathlib.logarithm import decompose
from kernelpy.mathlib.polynomials import horner
from kernelpy.mathlib.primitives import Num, fence

_TWELFTH = {f32: (0.083333336, -2.483527e-09), f64: (0.08333333333333333, 4.625929269271485e-18)}

# (2 * atanh(u / 2) - u - u**3 / 12) / u**5 in terms of u**2, for abs(u) <= 0.344
_ATANH = {
    f32: (0.012500048, 0.0022302414, 0.0004574148),
    f64: (0.012500000000000705, 0.0022321428570390264, 0.0004340277835924664, 8.877824397434205e-05,
          1.8782662828051764e-05, 4.045659297650974e-06, 1.0068009403016111e-06),
}  # fmt: skip

# cbrt(m) for m in [sqrt(1/2), sqrt(2)], to 16 bits
_CBRT = {
    f32: (0.4516676, 0.90481615, -0.53562754, 0.21693589, -0.03778786),
    f64: (0.4516676214124045, 0.9048160939927206, -0.5356274784442986, 0.2169358702022634, -0.037787861434280014),
}  # fmt: skip


def pow_(x: Num, y: Num) -> Num:
    return _float_power(x, y) if x.dtype.is_float else _integer_power(x, y)


def cbrt(x: Num) -> Num:
    m, e = decompose(abs(x))
    thirds, n = round_product(e, 1 / 3)
    left_over = fma(thirds, -3, e)
    cube = m * where(left_over < 0, 0.5, where(left_over > 0, 2, x.dtype(1)))
    root = horner(m, _CBRT) * where(left_over < 0, 2 ** (-1 / 3), where(left_over > 0, 2 ** (1 / 3), x.dtype(1)))
    root = _refine_cube_root(root, cube)
    if x.dtype is f64:
        root = _refine_cube_root(root, cube)
    return where(math.isfinite(e), flip_sign(root * power_of_two(n, x.dtype), sign_bit(x)), x)


def hypot(x: Num, y: Num) -> Num:
    # Powers of two bring extreme operands to where their squares are normal.
    extreme, shift = 2.0 ** (BIAS[x.dtype] * 2 // 5), x.dtype(2.0 ** (BIAS[x.dtype] * 3 // 4))
    size = abs(x) + abs(y)
    is_huge, is_tiny = size > extreme, size < 1 / extreme
    factor = where(is_huge, 1 / shift, where(is_tiny, shift, 1))
    a, b = fence(x * factor), fence(y * factor)
    length = math.sqrt(fma(a, a, b * b)) * where(is_huge, shift, where(is_tiny, 1 / shift, 1))
    return where(math.isinf(x) | math.isinf(y), math.inf, length)


def _integer_power(base: Num, exponent: Num) -> Num:
    # A negative power truncates to 0, unless the base is 1 or -1: then only its parity matters.
    vanishes = (exponent < 0) & (abs(base) != 1)
    remaining = where(exponent < 0, exponent & 1, exponent)
    result = base.dtype(1)
    while remaining != 0:
        result = where(remaining & 1, result * base, result)
        base *= base
        remaining >>= 1
    return where(vanishes, 0, result)


def _float_power(x: Num, y: Num) -> Num:
    log_high, log_low = log_as_pair(abs(x))
    high, error = double_word.two_product(y, log_high)
    size = where((y == 0) | (x == 1) | ((x == -1) & math.isinf(y)), 1, exp_of_pair((high, fma(y, log_low, error))))
    is_whole = math.floor(y) == y
    is_odd = is_whole & (math.floor(0.5 * y) != 0.5 * y)
    is_complex = (x < 0) & (x > -math.inf) & ~is_whole
    return where(is_complex, math.nan, flip_sign(size, where(is_odd, sign_bit(x), 0)))


def log_as_pair(x: Num) -> Pair:
    """`log(x)` with about 10 bits to spare, which `exp` uses up when the power is near overflow or underflow."""
    m, e = decompose(x)
    f = fence(m - 1)
    u = double_word.quotient(2 * f, double_word.fast_two_sum(2, f))  # log(m) = 2 * atanh(u / 2)
    square = double_word.product(u, u)
    twelfth_high, twelfth_low = _TWELFTH[x.dtype]
    series = double_word.fast_two_sum(twelfth_high, fence(fma(square[0], horner(square[0], _ATANH), twelfth_low)))
    log_m = double_word.ordered_sum(u, double_word.product(double_word.product(u, square), series))
    ln2_high, ln2_low = LN2_PARTS[x.dtype]
    high, low = double_word.fast_two_sum(*double_word.ordered_sum((e * ln2_high, e * ln2_low), log_m))
    return where(math.isfinite(e), high, e), low


def _refine_cube_root(root: Num, cube: Num) -> Num:
    """A step of Newton's method, which doubles the number of right bits."""
    square = fence(root * root)
    return fence(root - fence(fma(square, root, -cube)) / (3 * square))
