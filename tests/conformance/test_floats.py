"""IEEE arithmetic: the same bits as NumPy's, except for the freedoms that WebGPU's drivers have."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on, require
from tests.support.running import tabulate
from tests.support.values import (
    FLOATS,
    all_pairs,
    assert_floats,
    assert_same,
    edge_values,
    floats,
    for_dtypes,
    ints,
    is_subnormal,
    random_bits,
    rounded,
)

NAN, INF = math.nan, math.inf
IEEE_DEVICES = ("reference", "cpu", "cuda")


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def operands(device, dtype):
    """Pairs of edge values, of random bits and of ordinary numbers. WebGPU may flush subnormals, so it gets none."""
    require(device, dtype)
    ordinary = (np.random.default_rng(0).normal(size=(2, 500)) * 10).astype(dtype)
    pairs = np.hstack([all_pairs(edge_values(dtype)), random_bits(1000, dtype).reshape(2, -1), ordinary])
    return tuple(
        np.ascontiguousarray(pairs[:, ~is_subnormal(pairs).any(axis=0)]) if device.family == "webgpu" else pairs
    )


def widened(x):
    """NumPy computes on 16-bit floats in f32."""
    return x.astype(np.float32) if x.itemsize == 2 else x


def assert_like_numpy(device, function, *inputs, webgpu_ulps=0):
    dtype = inputs[0].dtype
    expected = function(*map(widened, inputs))
    for row, actual in enumerate(tabulate(device, function, len(expected), dtype, *inputs)):
        assert_floats(device, actual, expected[row].astype(dtype), f"item {row}", inputs, webgpu_ulps)


@for_dtypes(kp.f32, kp.f64)
def test_roundings_at_every_magnitude(device, dtype):
    require(device, dtype)
    sizes = np.add.outer(2.0 ** np.arange(-2, 55), [-1.5, -0.5, -0.3, 0, 0.5, 1.5]).ravel()
    x = np.concatenate([sizes, -sizes]).astype(dtype.dtype)
    out = np.zeros((4, len(x)), x.dtype)

    @kp.kernel
    def roundings(x, out):
        i = kp.global_id()
        out[0, i], out[1, i], out[2, i], out[3, i] = np.floor(x[i]), np.ceil(x[i]), np.trunc(x[i]), np.rint(x[i])

    roundings[len(x)](x, out, device=device)
    np.testing.assert_array_equal(out, [np.floor(x), np.ceil(x), np.trunc(x), np.rint(x)])


@for_dtypes(*FLOATS)
def test_exact_operations(device, dtype):
    def operations(a, b):
        roundings = (np.floor(a), np.ceil(a), np.trunc(a), np.rint(a))
        return (a + b, a - b, a * b, -a, +a, abs(a), np.square(a), *roundings)

    assert_like_numpy(device, operations, *operands(device, dtype))


@for_dtypes(*FLOATS)
def test_division_and_square_root(device, dtype):
    a, b = operands(device, dtype)
    if device.family == "webgpu":  # WGSL bounds the error only where a reciprocal stays normal
        tiny, wide = float(ml_dtypes.finfo(a.dtype).tiny), np.abs(np.array([a, b, a / b]).astype(np.float64))
        is_bounded = ((wide >= 4 * tiny) & (wide <= 1 / (4 * tiny))).all(axis=0)
        a, b = a[is_bounded], b[is_bounded]
    assert_like_numpy(device, lambda a, b: (a / b, np.sqrt(abs(a)), 1 / b, a / 3, a / 4), a, b, webgpu_ulps=3)


def test_division_by_a_number_whose_reciprocal_is_subnormal(device):
    a, b = all_pairs(floats(3.4e38, -2e38, 2.0**126, 8.6e37, 1e30, -5))
    assert_like_numpy(device, lambda a, b: (a / b, a / 3e38), a, b, webgpu_ulps=3)


@pytest.mark.parametrize(
    ("fast_math", "divisor", "is_scaled"), [(False, 3e38, True), (False, 3.0, False), (True, 3e38, False)]
)
def test_wgsl_scales_only_a_divisor_that_needs_it(fast_math, divisor, is_scaled):
    """A software adapter divides exactly, so only the text can show this without a GPU."""

    @kp.kernel(fast_math=fast_math)
    def divide(x):
        x[0] /= divisor

    assert ("0.25" in divide.source("wgsl", floats(1))) == is_scaled


@for_dtypes(*FLOATS)
def test_comparisons_and_classification(device, dtype):
    def tests(a, b):
        ordered = (a < b, a <= b, a > b, a >= b, a == b, a != b, a == a, a != a)
        negated = (np.logical_not(a < b), np.logical_not(a >= b), np.logical_not(a == b), np.logical_not(a))
        against_constants = (a < INF, a == -INF, a == NAN, a != NAN, a >= NAN, a != 1.0, a > 0)
        return (*ordered, *negated, *against_constants, np.isnan(a), np.isinf(a), np.isfinite(a))

    a, b = operands(device, dtype)
    expected = np.array(tests(widened(a), widened(b)))
    for row, actual in enumerate(tabulate(device, tests, len(expected), kp.bool, a, b)):
        assert_same(actual, expected[row], f"item {row}", (a, b))


@for_dtypes(*FLOATS)
def test_nan_wins_min_and_max_and_minus_zero_is_below_zero(device, dtype):
    def expected(choose, a, b):
        pairs = zip(a.astype(np.float64).tolist(), b.astype(np.float64).tolist(), strict=True)
        chosen = [NAN if any(map(math.isnan, p)) else choose(p, key=lambda x: (x, math.copysign(1, x))) for p in pairs]
        return np.array(chosen).astype(dtype)

    a, b = operands(device, dtype)
    out = tabulate(device, lambda a, b: (min(a, b), max(a, b), max(a, 0), min(4, a), max(a, NAN)), 5, dtype, a, b)
    others = [(min, b), (max, b), (max, np.zeros_like(a)), (min, np.full_like(a, 4)), (max, np.full_like(a, NAN))]
    for actual, (choose, other) in zip(out, others, strict=True):
        assert_same(actual, expected(choose, a, other), choose.__name__, (a, other))


@for_dtypes(*FLOATS)
def test_choosing_by_a_comparison_is_not_min_or_max(device, dtype):
    require(device, dtype)
    a, b = np.array([NAN, 1, 9, NAN]).astype(dtype), np.array([2, NAN, 3, NAN]).astype(dtype)

    def choices(a, b):
        return a if a < b else b, a if a > b else b, 4 if a > 4 else a, a if a <= 4 else 4

    expected = [[2, NAN, 3, NAN], [2, NAN, 9, NAN], [NAN, 1, 4, NAN], [4, 1, 4, 4]]
    assert_same(tabulate(device, choices, 4, dtype, a, b), np.array(expected).astype(dtype))


@for_dtypes(*FLOATS)
def test_signs(device, dtype):
    a, b = operands(device, dtype)
    a, b = a[~np.isnan(b)], b[~np.isnan(b)]
    assert_like_numpy(device, lambda a, b: (np.copysign(a, b), np.sign(a), np.signbit(b)), a, b)


@for_dtypes(*FLOATS)
def test_floor_division_and_remainder_take_the_sign_of_the_divisor(device, dtype):
    require(device, dtype)
    a, b = all_pairs(np.array([-9, -7.5, -4, -2, -0.75, 0.25, 1, 2, 3, 7, 9, 100]).astype(dtype))
    if device.family != "webgpu":
        a, b = np.hstack([(a, b), operands(device, dtype)])
    assert_like_numpy(device, lambda a, b: (a // b, a % b, np.fmod(a, b)), a, b)


@only_on(*IEEE_DEVICES)
@for_dtypes(*FLOATS)
def test_nothing_is_fused_reordered_or_simplified_unsafely(device, dtype):
    def traps(a, b):
        fusable = (a * b + a, a * a - b * b, b - a * b)
        reorderable = ((a + b) - a, a * b / b, (a + 1) + 2, a * 3 * 5, a / 10)
        return (*fusable, *reorderable, a + 0.0, a - 0.0, 0.0 - a, a * 0.0, a * 1.0, a - a, a / a, a / 0.0, np.sqrt(a))

    class Operand(np.lib.mixins.NDArrayOperatorsMixin):
        """Rounds after each operation; NumPy would widen bf16 where it meets a Python float."""

        def __init__(self, x):
            self.x = widened(x.astype(dtype))

        def __array_ufunc__(self, ufunc, method, *inputs):
            return Operand(ufunc(*(x.x if isinstance(x, Operand) else x for x in inputs)))

    a, b = operands(device, dtype)
    expected = traps(Operand(a), Operand(b))
    for row, actual in enumerate(tabulate(device, traps, len(expected), dtype, a, b)):
        assert_same(actual, expected[row].x.astype(dtype), f"item {row}", (a, b))


@only_on(*IEEE_DEVICES)
@for_dtypes(*FLOATS)
def test_fma_rounds_once(device, dtype):
    def exact(a, b, c):
        if not all(map(math.isfinite, (a, b))) or a == 0 or b == 0:
            return a * b + c
        return rounded(Fraction(a) * Fraction(b) + Fraction(c), dtype) if math.isfinite(c) else c

    a, b = operands(device, dtype)
    least = np.full_like(a, ml_dtypes.finfo(a.dtype).smallest_subnormal)
    a, b, c = np.tile(a, 3), np.tile(b, 3), np.concatenate([-(a * b), np.roll(a, 7), least])
    expected = [exact(*row) for row in np.array([a, b, c]).astype(np.float64).T.tolist()]
    actual = tabulate(device, lambda a, b, c: (kp.fma(a, b, c),), 1, dtype, a, b, c)[0]
    assert_same(actual, np.array(expected).astype(dtype), "fma", (a, b, c))


@for_dtypes(*FLOATS)
def test_infinite_nan_and_extreme_constants(device, dtype):
    require(device, dtype)
    info = ml_dtypes.finfo(dtype.dtype)
    constants = (INF, -INF, NAN, float(info.max), -float(info.max), float(info.tiny), 1 + float(info.eps))
    out = tabulate(device, lambda _: constants, len(constants), dtype, ints(0))
    assert_same(out[:, 0], np.array(constants).astype(dtype))


def test_a_literal_is_rounded_once(device):
    assert tabulate(device, lambda _: (1 / 9,), 1, kp.f32, ints(0)).view(np.uint32) == 0x3DE38E39


def test_a_running_maximum_can_start_from_minus_infinity(device):
    @kp.kernel
    def greatest(x, out):
        best = -math.inf
        for k in range(len(x)):
            best = max(best, x[k])
        out[0] = best

    out = floats(0)
    greatest[1](floats(-5, -2), out, device=device)
    assert_same(out, [-2])


def test_true_division_of_integers(device):
    out = tabulate(device, lambda a, b: (a / b,), 1, kp.f32, ints(7, -1), ints(2, 4))
    assert_floats(device, out[0], [3.5, -0.25], webgpu_ulps=3)


def test_ties_round_to_even(device):
    x = floats(0.5, 1.5, 2.5, -2.5, -3.5, 0.49999997, 2.7, 8388609)
    out = tabulate(device, lambda x: (round(x), int(kp.rint(x))), 2, kp.i32, x)
    assert_same(out, [[0, 2, 2, -2, -4, 0, 3, 8388609]] * 2)


def test_powers_of_negative_bases_and_of_zero(device):
    base, exponent = floats(-3, -3, -3, 0, -2), floats(2, 3, 0.5, 0, -1)
    out = tabulate(device, lambda a, b: (a**b, pow(a, b), a**2.0, a**3.0, a**0.0), 5, kp.f32, base, exponent)
    np.testing.assert_allclose(out[:2], [[9, -27, NAN, 1, -0.5]] * 2, rtol=4 * 2.0**-23)
    assert_same(out[2:], [[9, 9, 9, 0, 4], [-27, -27, -27, 0, -8], [1] * 5])


def test_tanh_saturates(device):
    assert_same(tabulate(device, lambda x: (math.tanh(x),), 1, kp.f32, floats(44, 60, -200)), [[1, 1, -1]])


def test_math_functions_never_raise(device):
    out = tabulate(device, lambda x: (math.sqrt(x - 1), math.log(x), math.exp(x + 1000)), 3, kp.f32, floats(0))
    assert_same(out[:, 0], [NAN, -INF, INF])


def test_one_function_has_the_same_meaning_under_each_of_its_names(device):
    def spellings(x):
        floors, roots = (math.floor(x), np.floor(x), kp.floor(x)), (math.sqrt(x), np.sqrt(x), kp.sqrt(x))
        return (*floors, *roots, 1 / kp.rsqrt(x), kp.clip(x, 0, 2), np.clip(x, 0, 2), np.where(x > 1, 7, x))

    out = tabulate(device, spellings, 10, kp.f32, floats(6.25))
    assert_floats(device, out[:, 0], [6, 6, 6, 2.5, 2.5, 2.5, 2.5, 2, 2, 7], webgpu_ulps=3)


def test_fast_math_stays_close(device):
    @kp.kernel(fast_math=True)
    def blend(x, y, out):
        i = kp.global_id()
        out[i] = (x[i] * y[i] + math.exp(x[i])) / math.sqrt(y[i]) + math.log(y[i] + 2) + kp.fma(x[i], y[i], 1)

    x, y = np.random.default_rng(0).uniform(0.5, 2, (2, 1000)).astype(np.float32)
    out = np.empty_like(x)
    blend[len(x)](x, y, out, device=device)
    np.testing.assert_allclose(out, (x * y + np.exp(x)) / np.sqrt(y) + np.log(y + 2) + x * y + 1, rtol=1e-5)


def test_a_fast_quotient_by_a_root_is_refined(device):
    @kp.kernel(fast_math=True)
    def inverse_roots(a, x, out):
        i = kp.global_id()
        out[0, i], out[1, i] = a / math.sqrt(x[i]), kp.rsqrt(x[i])

    x, out = np.geomspace(1e-30, 1e30, 1001, dtype=np.float32), np.empty((2, 1001), np.float32)
    inverse_roots[len(x)](-3.0, x, out, device=device)
    np.testing.assert_allclose(out, [[-3], [1]] / np.sqrt(x, dtype=np.float64), rtol=1e-6)


def test_constants_keep_their_bits_whatever_numpy_prints(device):
    bits = [0x3DE38E39, 0x15AE43FD]  # the second's shortest digits round to its neighbour by way of f64
    ninth, awkward = np.array(bits, np.uint32).view(np.float32)

    @kp.kernel
    def store(out):
        out[0], out[1] = ninth, awkward

    out = floats(0, 0)
    with np.printoptions(legacy="1.13"):
        store[1](out, device=device)
    assert_same(out.view(np.uint32), bits)
