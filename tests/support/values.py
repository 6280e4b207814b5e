"""Edge-case inputs, exact answers from plain Python, and comparisons."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import kernelpy as kp

INTEGERS = (kp.i8, kp.u8, kp.i16, kp.u16, kp.i32, kp.u32, kp.i64, kp.u64)
FLOATS = (kp.f16, kp.bf16, kp.f32, kp.f64)
DTYPES = (kp.bool, *INTEGERS, *FLOATS)
COMPLEX = (kp.c64, kp.c128)
SIZES = (0, 1, 2, 3, 4, 5, 15, 16, 17, 63, 64, 65, 255, 256, 257, 1000, 1024, 4099)


def for_dtypes(*dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=str)


def ints(*values):
    return np.array(values, np.int32)


def floats(*values):
    return np.array(values, np.float32)


def counting(*shape, dtype=np.int32):
    return np.arange(math.prod(shape)).reshape(shape).astype(dtype)


def small_numbers(shape, dtype=np.int32, below=100, seed=0):
    """Random whole numbers from 0, which every dtype holds exactly."""
    return np.random.default_rng(seed).integers(0, 2 if dtype == kp.bool else below, shape).astype(dtype)


def small_complex(shape, dtype=kp.c64, seed=0):
    """Random numbers with whole parts from -4 to 4, so that their sums and products are exact."""
    return dtype(*(small_numbers(shape, below=9, seed=2 * seed + part) - 4 for part in range(2)))


def random_bits(count, dtype):
    return np.random.default_rng(count).integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)


def edge_values(dtype, subnormals=True):
    if dtype == kp.bool:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype.dtype)
        near = [0, 1, 2, 3, 4, 5, 7, 9, 31, 32, 33, 64, 100, info.bits - 1, info.bits, info.max // 2 + 1, info.max]
        near += [2 ** (info.bits // 2), info.max - 1, info.max // 3]
        signed = {*near, *(-n for n in near), info.min}
        return np.array(sorted(n for n in signed if info.min <= n <= info.max), dtype)
    info = ml_dtypes.finfo(dtype.dtype)
    eps, tiny, least = float(info.eps), float(info.tiny), float(info.smallest_subnormal)
    sizes = [0, 0.1, 1 / 3, 0.5, 0.5 - eps / 4, 1, 1 + eps, 1.5, 2, 2.5, 3, 7.5, 1000, 1 / eps + 1, 0.5 / eps + 0.5]
    sizes += [tiny, float(info.max), math.inf] + [least, 3 * least, tiny - least] * subnormals
    return np.array([*sizes, *(-float(size) for size in sizes), math.nan]).astype(dtype)


def all_pairs(values):
    return tuple(np.array(column, values.dtype) for column in zip(*itertools.product(values, repeat=2), strict=True))


def wrapped(numbers, dtype):
    """Python integers as an array of `dtype`, modulo its width."""
    return (np.array(numbers, object) % 2**64).astype(np.uint64).astype(dtype)


def rounded(number, dtype):
    """The float of `dtype` nearest to an exact number, with ties to even."""
    if number == 0 or (isinstance(number, float) and not math.isfinite(number)):
        return math.nan if math.isnan(number) else float(number)
    info, size = ml_dtypes.finfo(dtype.dtype), abs(Fraction(number))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    nearest = round(size / step) * step
    return math.copysign(math.inf if nearest > float(info.max) else float(nearest), -1 if number < 0 else 1)


def is_subnormal(x):
    with np.errstate(invalid="ignore"):
        size = np.abs(x.astype(np.float64))
    return (size > 0) & (size < float(ml_dtypes.finfo(x.dtype).tiny))


def assert_same(actual, expected, label="", operands=()):
    """The same shape and bits; all NaNs count as one. A list is read in the dtype of `actual`."""
    actual = np.asarray(actual)
    expected = expected if isinstance(expected, np.ndarray) else np.array(expected, actual.dtype)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if actual.dtype.kind == "c":
        assert_same(actual.real, expected.real, f"{label} real", operands)
        return assert_same(actual.imag, expected.imag, f"{label} imag", operands)
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        agrees = (actual.view(bits) == expected.view(bits)) | ((actual != actual) & (expected != expected))
    _assert_all(agrees, actual, expected, label, operands)


def assert_floats(device, actual, expected, label="", operands=(), webgpu_ulps=0):
    """The same bits, except that WebGPU may flush subnormals, lose the sign of zero, and be `webgpu_ulps` off."""
    expected = expected if isinstance(expected, np.ndarray) else np.array(expected, actual.dtype)
    if device.family != "webgpu":
        return assert_same(actual, expected, label, operands)
    with np.errstate(all="ignore"):
        a, e = actual.astype(np.float64), expected.astype(np.float64)
        info = ml_dtypes.finfo(actual.dtype)
        ulp = np.ldexp(float(info.eps), np.maximum(np.frexp(e)[1] - 1, info.minexp))
        agrees = (a == e) | (np.isnan(a) & np.isnan(e)) | (np.abs(a - e) <= webgpu_ulps * ulp)
    _assert_all(agrees | (is_subnormal(expected) & (a == 0)), actual, expected, label, operands)


def _assert_all(agrees, actual, expected, label, operands):
    wrong = [tuple(index) for index in np.argwhere(~agrees).tolist()]
    lines = [
        f"at {at}: {''.join(f'{x[at]!s}, ' for x in operands)}got {actual[at]!s}, expected {expected[at]!s}"
        for at in wrong[:8]
    ]
    assert not wrong, "\n".join([f"{label} differs in {len(wrong)} of {actual.size}", *lines])


def padded(x, origin, shape, fill=0):
    """What `tile.load` gives."""
    margin = 300
    whole = np.pad(x, margin, constant_values=fill)
    return whole[tuple(slice(margin + start, margin + start + n) for start, n in zip(origin, shape, strict=True))]


def signed(shape, dtype, seed=0):
    return (small_numbers(shape, below=5, seed=seed) - 2).astype(dtype)
