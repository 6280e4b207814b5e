"""The gamma function, its logarithm and the derivative of that."""

from __future__ import annotations

import math

from kernelpy.ir.types import f32, f64
from kernelpy.lang.intrinsics.maths import fma, rint, where
from kernelpy.mathlib.double_word import Pair, fast_two_sum, product, two_product, two_sum
from kernelpy.mathlib.exponential import exp_of_pair
from kernelpy.mathlib.floats import BIAS
from kernelpy.mathlib.polynomials import horner, odd_series
from kernelpy.mathlib.power import log_as_pair
from kernelpy.mathlib.primitives import Num, fence

_REFLECTED = -0.75  # up to here, gamma(x) comes from gamma(-x)
_STIRLING = 5.25  # and from here on, from Stirling's series
_STIRLING_CONSTANT = {f32: (0.41893855, -1.4168145e-08), f64: (0.4189385332046727, 1.6728209650585413e-17)}

# lgamma(2 + f) / f for f in [-0.75, 0.25]
_NEAR_TWO = {
    f32: (0.42278433, 0.32246697, -0.06735259, 0.020583889, -0.0073613324, 0.0028981639, -0.0014579466, -0.00018948733,
          -0.0008411857),
    f64: (0.42278433509846713, 0.32246703342411326, -0.06735230105319638, 0.020580808427771307, -0.007385551028874022,
          0.0028905103318641098, -0.0011927538992558236, 0.0005096694916489361, -0.0002231552018455854,
          9.94575405872298e-05, -4.49179325870804e-05, 2.0523584027205113e-05, -9.499699352102274e-06,
          4.0968976256452924e-06, -2.23551258562474e-06, 2.027225852168574e-06, 2.835085457313775e-06,
          4.531197012850319e-06, 2.8499944745598247e-06, 9.475838964955114e-07),
}  # fmt: skip

# x * (lgamma(x) - (x - 1/2) * log(x) + x - log(2 * pi) / 2) in terms of 1 / x**2, for x >= _STIRLING
_STIRLING_SERIES = {
    f32: (0.08333333, -0.0027769585, 0.0007544335),
    f64: (0.08333333333333329, -0.002777777777712726, 0.0007936507675588434, -0.0005952334039885787,
          0.000841300097691654, -0.001892497452864233, 0.005585680158068197, -0.01357895775009017),
}  # fmt: skip

# (sin(pi * r) / pi - r) / r**3 in terms of r**2, for abs(r) <= 1/2
_SINE = {
    f32: (-1.6449335, 0.8117187, -0.19046289, 0.024756864),
    f64: (-1.6449340668482264, 0.8117424252833467, -0.1907518241217047, 0.02614784780852559, -0.0023460809189918093,
          0.00014842794604725442, -6.9723445793590956e-06, 2.4526425771257155e-07),
}  # fmt: skip

# x**2 * (log(x) - 1 / (2 * x) - digamma(x)) in terms of 1 / x**2, for x >= 5
_DIGAMMA = {
    f32: (0.08333072, -0.008120991),
    f64: (0.08333333333332839, -0.008333333329302972, 0.003968252832504267, -0.004166510098403381, 0.007563624076434938,
          -0.02052975941927912, 0.0673338867363851, -0.16463832404908224),
}  # fmt: skip


def lgamma(x: Num) -> Num:
    high, _ = _log_gamma(x)
    is_infinite = _is_pole(x) | (abs(x) > 2.0 ** (BIAS[x.dtype] // 2)) & ~(abs(high) < math.inf)
    return where(is_infinite, math.inf, high)


def gamma(x: Num) -> Num:
    size = exp_of_pair(_log_gamma(where(abs(x) > 1000, math.copysign(1000.5, x), x)))
    half = 0.5 * math.floor(x)
    result = where((x < 0) & (math.floor(half) != half), -size, size)
    return where(x == 0, math.copysign(math.inf, x), where(_is_pole(x), math.nan, result))


def digamma(x: Num) -> Num:
    y, steps = where(x < 0, 1 - x, x), x.dtype(0)
    if y < 5:
        steps = sum(1 / (y + step) for step in (4, 3, 2, 1, 0))
        y += 5
    inverse = 1 / y
    result = math.log(y) - inverse * fma(inverse, horner(inverse * inverse, _DIGAMMA), 0.5) - steps
    if x < 0:
        result = where(_is_pole(x), math.nan, result - math.pi / math.tan(math.pi * fence(x - rint(x))))
    return result


def _is_pole(x: Num) -> Num:
    return (x <= 0) & (math.floor(x) == x)


def _log_gamma(x: Num) -> Pair:
    """`log(abs(gamma(x)))` with bits to spare, for `exp` and for where its terms cancel."""
    y = where(x <= _REFLECTED, -x, x)
    result = _by_recurrence(y) if y < _STIRLING else _by_stirling(y)
    if x <= _REFLECTED:  # gamma(x) * gamma(-x) = -pi / (x * sin(pi * x))
        r = abs(fence(x - rint(x)))
        result = _negated(_sum(result, _log(two_product(y, fence(odd_series(r, r * r, _SINE))))))
    return result


def _by_recurrence(x: Num) -> Pair:
    """`gamma(x)` is `gamma(2 + f)` times up to three factors, or divided by up to two."""
    steps = math.floor(fence(x + 0.75)) - 2
    steps = where(x < fence(steps + 1.25), steps - 1, steps)  # the sum may have been rounded up
    f = fence(x - fence(steps + 2))
    first = where(steps < 0, x, where(steps > 0, fence(x - 1), 1))
    second = two_sum(where(steps < -1, 1, where(steps > 1, -2, x.dtype(1))), where(abs(steps) > 1, x, 0))
    factors = product(two_product(abs(first), where(steps > 2, fence(x - 3), 1)), second)
    high, low = _log(factors)
    log = where(steps < 0, -high, high), where(steps < 0, -low, low)
    return _sum(two_product(f, fence(horner(f, _NEAR_TWO))), log)


def _by_stirling(x: Num) -> Pair:
    high, low = log_as_pair(x)
    leading = product(fast_two_sum(x, -0.5), (fence(high - 1), low))
    inverse, (constant, error) = 1 / x, _STIRLING_CONSTANT[x.dtype]
    series = fence(fma(inverse, horner(inverse * inverse, _STIRLING_SERIES), error))
    return _sum(leading, fast_two_sum(constant, series))


def _log(x: Pair) -> Pair:
    high, low = log_as_pair(x[0])
    return high, fence(low + x[1] / x[0])


def _sum(a: Pair, b: Pair) -> Pair:
    total, error = two_sum(a[0], b[0])
    return fast_two_sum(total, fence(error + fence(a[1] + b[1])))


def _negated(x: Pair) -> Pair:
    return -x[0], -x[1]
