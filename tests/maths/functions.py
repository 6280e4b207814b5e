"""The library's functions: their true values, the inputs that try them, and how error is counted."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import mpmath
import numpy as np

import kernelpy as kp
from kernelpy.ir import ops

PRECISION = 160  # bits; mpmath adds what reducing a huge angle needs


def every_binade(rng, dtype, count):
    """Finite floats of both signs with uniformly random bits, and a share of subnormals."""
    unsigned, info = np.dtype(f"u{np.dtype(dtype).itemsize}"), np.finfo(dtype)
    bits = rng.integers(1, info.max.view(unsigned), count, unsigned, endpoint=True)
    bits[::32] = (bits[::32] >> rng.integers(info.nexp, info.bits, len(bits[::32]), unsigned)) | 1
    return bits.view(dtype) * rng.choice([-1, 1], count).astype(dtype)


def positive(rng, dtype, count):
    return abs(every_binade(rng, dtype, count))


def between(low, high):
    return lambda rng, dtype, count: rng.uniform(low, high, count)


def near(centre, signs=(-1, 1)):
    """At every distance from `centre` that rounding can tell, and a little closer."""
    return lambda rng, dtype, count: (
        centre + rng.choice(signs, count) * 2 ** rng.uniform(-np.finfo(dtype).nmant - 4, 0, count)
    )


def exponents(unit):
    """Multiples of `unit` from past underflow to past overflow."""

    def draw(rng, dtype, count):
        info = np.finfo(dtype)
        return unit * rng.uniform(info.minexp - info.nmant - 3, info.maxexp + 2, count)

    return draw


def near_quarter_turns(rng, dtype, count):
    return np.rint(2 ** rng.uniform(0, np.finfo(dtype).nmant, count)) * (math.pi / 2)


def erfc_tail(rng, dtype, count):
    return np.sqrt(rng.uniform(0, 3 - math.log(np.finfo(dtype).smallest_subnormal), count))


def powers_in_range(bases):
    """Exponents that spread the powers of `bases` over the whole range, where errors are magnified most."""

    def draw(rng, dtype, count):
        x = np.asarray(bases(rng, dtype, count), dtype)
        return x, exponents(1)(rng, dtype, count) / np.log2(np.where(x == 1, 2, x))

    return draw


def whole_powers(rng, dtype, count):
    return rng.uniform(-9, 9, count), rng.integers(-30, 30, count)


def pairs(draw):
    return lambda rng, dtype, count: (draw(rng, dtype, count), draw(rng, dtype, count))


def similar_pairs(rng, dtype, count):
    x = every_binade(rng, dtype, count)
    return x, x * rng.uniform(-1, 1, count)


@dataclass(frozen=True)
class Function:
    name: str
    numpy: Callable
    mpmath: Callable
    draws: tuple[Callable, ...]
    floor: Callable = lambda x: 0.0 * (x < 0)  # smaller results have the error that one of this size has

    def __str__(self):
        return self.name

    @property
    def arity(self):
        return len(self.inputs(np.float32, 0))

    def inputs(self, dtype, count, seed=0):
        """One row for each operand."""
        rng = np.random.default_rng(seed)
        parts = [np.atleast_2d(draw(rng, dtype, count // len(self.draws))) for draw in self.draws]
        return np.concatenate(parts, axis=1).astype(dtype)

    def on(self, device, operands):
        return run(getattr(kp, self.name), device, *operands)

    def in_double(self, operands):
        with np.errstate(all="ignore"):
            return self.numpy(*operands.astype(np.float64))

    def errors(self, operands, results):
        """How far each result is from the truth, in units of the last place of the truth."""
        floors = self.floor(operands[0].astype(np.float64))
        if results.dtype == np.float32:
            return ulps(results, self.in_double(operands), floors)
        with mpmath.workprec(PRECISION):
            truths = [self.mpmath(*map(mpmath.mpf, column)) for column in operands.T.tolist()]
            return np.array([_exact_ulps(*each) for each in zip(results.tolist(), truths, floors, strict=True)])

    def worst_error(self, device, dtype, count):
        """The worst error among the inputs that the device's bound covers, and the operands that gave it."""
        operands = self.inputs(dtype, count)
        if device.family == "webgpu":
            covered = is_moderate(operands, dtype).all(axis=0) & is_moderate(self.in_double(operands), dtype)
            operands = operands[:, covered]
        errors = self.errors(operands, self.on(device, operands))
        return errors.max(), operands[:, errors.argmax()]


def is_moderate(values, dtype):
    """Whether WebGPU's bound covers these: they are zero, or they and their reciprocals are normal."""
    least = np.finfo(dtype).smallest_normal
    return (values == 0) | ((abs(values) >= least) & (abs(values) <= 1 / least))


def ulps(results, truths, floors=0):
    """For truths of a wider type. An infinity is right exactly where the truth rounds to it."""
    info = np.finfo(results.dtype)
    with np.errstate(all="ignore"):
        rounded = truths.astype(results.dtype)
        exponent = np.frexp(np.maximum(np.maximum(abs(truths), floors), info.smallest_normal))[1]
        errors = np.ldexp(abs(results - truths), info.nmant + 1 - exponent)
    matches = (results == rounded) | (np.isnan(results) & np.isnan(rounded))
    return np.where(np.isfinite(rounded) & np.isfinite(results), errors, np.where(matches, 0, np.inf))


def _exact_ulps(result, truth, floor):
    if not (math.isfinite(result) and math.isfinite(float(truth))):
        return 0.0 if result == float(truth) or (math.isnan(result) and mpmath.isnan(truth)) else math.inf
    return float(abs(result - truth) / math.ulp(max(abs(float(truth)), floor)))


@kp.kernel
def _unary(function: kp.Const, x, out):
    i = kp.global_id()
    out[i] = function(x[i])


@kp.kernel
def _binary(function: kp.Const, x, y, out):
    i = kp.global_id()
    out[i] = function(x[i], y[i])


def run(function, device, *operands, dtype=None):
    """`function` of each element of one or two arrays, in a kernel."""
    out = np.empty(len(operands[0]), dtype or operands[0].dtype)
    (_unary, _binary)[len(operands) - 1][len(out)](function, *operands, out, device=device)
    return out


def _real_cbrt(x):
    return mpmath.sign(x) * mpmath.cbrt(abs(x))


def _of_gamma(op, exact):
    """Python's own is good enough to judge an f32 by, but not an f64. So a few ordinary values come from mpmath."""

    def function(x):
        results = op.evaluate(x)
        if x.size < 100:
            with mpmath.workprec(PRECISION):
                is_ordinary = np.isfinite(results) & ((results != 0) | (x > 0))
                results[is_ordinary] = [float(exact(each)) for each in x[is_ordinary]]
        return results

    return function


def _true_gamma(x):
    return mpmath.inf if x == 0 else mpmath.nan if x < 0 and x == int(x) else mpmath.gamma(x)


def _true_lgamma(x):
    return mpmath.inf if x <= 0 and x == int(x) else mpmath.loggamma(x).real


def _wave_height(x):
    return np.where((abs(x) >= 2) & np.isfinite(x), np.sqrt(2 / np.pi / np.maximum(abs(x), 2)), 0)


def _near_poles(rng, dtype, count):
    return near(0)(rng, dtype, count) - rng.integers(0, 40, count)


def _near_overflow(rng, dtype, count):
    return math.log(np.finfo(dtype).max) + rng.uniform(-4, 6, min(count, 60))


def _tiny(rng, dtype, count):
    x = every_binade(rng, dtype, count)
    return x[abs(x) < 1]


_GAMMA = between(-6, 8), between(-40, 40), between(-185, 175), near(1), near(2), _near_poles, _tiny
_WAVES = every_binade, between(-6, 6), between(-40, 40), near(0)
_EXPONENTIAL = exponents(math.log(2)), between(-3, 3), near(0)
_GROWING = (
    between(-9, 9),
    between(-95, 95),
    near(0),
    _tiny,
    _near_overflow,
)
_LOGARITHMIC = positive, between(0.25, 4), near(1)
_PERIODIC = every_binade, between(-10, 10), between(-2e5, 2e5), near_quarter_turns
_UNIT = between(-1, 1), near(0), near(1, [-1]), near(-1, [1])
_ANYWHERE = every_binade, between(-6, 6), near(0)
_PLANE = pairs(every_binade), pairs(between(-4, 4)), similar_pairs
_POWERS = *map(powers_in_range, (positive, between(0.5, 2), near(1))), whole_powers

FUNCTIONS = (
    Function("exp", np.exp, mpmath.exp, _EXPONENTIAL),
    Function("exp2", np.exp2, lambda x: 2**x, (exponents(1), between(-3, 3), near(0))),
    Function("expm1", np.expm1, mpmath.expm1, _EXPONENTIAL),
    Function("log", np.log, mpmath.log, _LOGARITHMIC),
    Function("log2", np.log2, lambda x: mpmath.log(x, 2), _LOGARITHMIC),
    Function("log10", np.log10, mpmath.log10, _LOGARITHMIC),
    Function("log1p", np.log1p, mpmath.log1p, (positive, between(-1, 3), near(0), near(-1, [1]))),
    Function("pow", np.float_power, mpmath.power, _POWERS),
    Function("cbrt", np.cbrt, _real_cbrt, _ANYWHERE),
    Function("hypot", np.hypot, mpmath.hypot, _PLANE),
    Function("sin", np.sin, mpmath.sin, _PERIODIC),
    Function("cos", np.cos, mpmath.cos, _PERIODIC),
    Function("tan", np.tan, mpmath.tan, _PERIODIC),
    Function("asin", np.arcsin, mpmath.asin, _UNIT),
    Function("acos", np.arccos, mpmath.acos, _UNIT),
    Function("atan", np.arctan, mpmath.atan, _ANYWHERE),
    Function("atan2", np.arctan2, mpmath.atan2, _PLANE),
    Function("sinh", np.sinh, mpmath.sinh, _EXPONENTIAL),
    Function("cosh", np.cosh, mpmath.cosh, _EXPONENTIAL),
    Function("tanh", np.tanh, mpmath.tanh, (*_ANYWHERE, between(-25, 25))),
    Function("asinh", np.arcsinh, mpmath.asinh, _ANYWHERE),
    Function("acosh", np.arccosh, mpmath.acosh, (lambda *how: 1 + positive(*how), between(1, 6), near(1, [1]))),
    Function("atanh", np.arctanh, mpmath.atanh, _UNIT),
    Function("erf", np.vectorize(math.erf), mpmath.erf, _ANYWHERE),
    Function("erfc", np.vectorize(math.erfc), mpmath.erfc, (erfc_tail, between(-6, 6), near(0))),
    Function("erfinv", ops.ERFINV.evaluate, mpmath.erfinv, (*_UNIT, _tiny)),
    Function("gamma", _of_gamma(ops.GAMMA, _true_gamma), _true_gamma, _GAMMA),
    Function("lgamma", _of_gamma(ops.LGAMMA, _true_lgamma), _true_lgamma, (*_GAMMA, positive), lambda x: 1.0 * (x < 0)),
    Function("j0", ops.J0.evaluate, mpmath.j0, _WAVES, _wave_height),
    Function("j1", ops.J1.evaluate, mpmath.j1, _WAVES, _wave_height),
    Function("i0", ops.I0.evaluate, lambda x: mpmath.besseli(0, x), _GROWING),
    Function("i1", ops.I1.evaluate, lambda x: mpmath.besseli(1, x), _GROWING),
)
