"""The 8-bit floats, which are few enough to try every value and every pair, against ml_dtypes."""

import math
from fractions import Fraction

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from tests.support.devices import require
from tests.support.values import assert_floats, assert_same, for_dtypes, rounded

pytestmark = for_dtypes(kp.f8e4m3, kp.f8e5m2)


def every_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype.dtype)


@kp.kernel
def convert(x, out):
    out[kp.global_id()] = x[kp.global_id()]


def converted(device, x, dtype):
    out = np.zeros(len(x), dtype.dtype)
    convert[len(x)](x, out, device=device)
    return out


def test_widening_is_exact(device, dtype):
    assert_same(converted(device, every_value(dtype), kp.f32), every_value(dtype).astype(np.float32))


def test_narrowing_rounds_once_to_nearest_even(device, dtype):
    values = np.unique(every_value(dtype).astype(np.float32))[:-1]
    values = values[np.isfinite(values)]
    ties = np.float32([*(values[1:] + values[:-1]) / 2, 1.5 * values[-1] - 0.5 * values[-2], 1e30, math.inf, math.nan])
    x = np.concatenate([values, ties, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.float32(math.inf))])
    assert_floats(device, converted(device, x, dtype), x.astype(dtype.dtype))

    require(device, kp.f64)
    near = ties[:-4].astype(np.float64) * (1 + 2.0**-40)
    expected = np.array([rounded(Fraction(number), dtype) for number in near]).astype(dtype.dtype)
    assert_floats(device, converted(device, near, dtype), expected)


def test_arithmetic_on_every_pair(device, dtype):
    @kp.kernel
    def pairs(x, out, tests):
        i, j = kp.global_id(0), kp.global_id(1)
        a, b = x[i], x[j]
        out[0, i, j], out[1, i, j], out[2, i, j] = a + b, a * b - a, -abs(a)
        tests[0, i, j], tests[1, i, j], tests[2, i, j] = a < b, kp.isfinite(a), kp.isinf(a)

    x, out, tests = every_value(dtype), np.zeros((3, 256, 256), np.float32), np.zeros((3, 256, 256), bool)
    pairs[256, 256](x, out, tests, device=device)
    a, b = np.broadcast_arrays(x[:, None], x)
    with np.errstate(all="ignore"):
        assert_floats(device, out, np.array([a + b, a * b - a, -abs(a)]).astype(np.float32))
        assert_same(tests, [a < b, np.isfinite(a), np.isinf(a)])


def test_arguments_atomics_and_group_operations(device, dtype):
    @kp.kernel(workgroup=8)
    def together(x, step, out):
        i = kp.global_id()
        out[0] += step
        kp.atomic_max(out, 1, x[i])
        kp.atomic_min(out, 2, x[i])
        out[3 + i] = kp.group_max(x[i])

    x, out = np.array([-3, 2, 0.5, 6, -12, 1, 0, 4]).astype(dtype.dtype), np.zeros(11, dtype.dtype)
    together[8](x, dtype(0.25), out, device=device)
    assert_same(out, [2, 6, -12, *[6] * 8])


def test_a_product_accumulates_in_f32(device, dtype):
    @kp.kernel
    def multiply(a, b, out):
        tile.store(out, (0, 0), tile.load(a, (0, 0), (16, 32)) @ tile.load(b, (0, 0), (16, 32)).T)

    a, b = (np.random.default_rng(0).integers(-400, 400, (2, 15, 30)) / 4).astype(dtype.dtype)
    out = np.zeros((15, 15), np.float32)
    multiply[1](a, b, out, device=device)
    assert_same(out, a.astype(np.float32) @ b.astype(np.float32).T)


def test_a_gradient_passes_through_a_cast_and_is_kept_in_f32(device, dtype):
    @kp.kernel
    def scaled(x, scale, out):
        i = kp.global_id()
        out[i] = kp.f32(x[i]) * kp.f32(dtype(scale[i]))

    x, scale, (dx, dscale, out) = (
        np.array([1.5, -6]).astype(dtype.dtype),
        np.float32([2.01, 7]),
        np.zeros((3, 2), np.float32),
    )
    kp.vjp(scaled)[2](x, scale, out, grads=dict(out=np.float32([0.3, 1]), x=dx, scale=dscale), device=device)
    assert_same(dx, [0.6, 7])
    assert_same(dscale, [np.float32(0.3) * np.float32(1.5), -6])


def test_arrays_keep_their_bits_through_dlpack(dtype):
    array = kp.from_dlpack(kp.asarray(every_value(dtype)))
    assert array.dtype is dtype
    assert array.numpy().tobytes() == bytes(range(256))


def test_pytorch_s_types_are_the_same(dtype):
    torch = pytest.importorskip("torch")
    theirs = torch.arange(256, dtype=torch.uint8).view(
        {kp.f8e4m3: torch.float8_e4m3fn, kp.f8e5m2: torch.float8_e5m2}[dtype]
    )
    assert_same(converted("cpu", theirs, kp.f32), theirs.float().numpy())
    assert torch.from_dlpack(kp.asarray(every_value(dtype))).dtype == theirs.dtype


def test_a_literal_that_the_type_lacks_is_refused(dtype):
    literal = "1e5" if dtype.has_infinity else "-kp.inf"
    with pytest.raises(kp.CompileError, match=f"out of range for {dtype}"):
        kp.kernel_from_source(f"def wrong(x): x[0] = max(x[1], {literal})")[1](every_value(dtype))


def test_an_integer_beside_it_keeps_its_value(device, dtype):
    @kp.kernel
    def mixed(x, out):
        out[0], out[1], out[2] = x[0] / len(x), x[0] < len(x), x[0] * kp.i8(17)

    out = np.zeros(3, np.float32)
    mixed[1](np.full(512, 256, dtype.dtype), out, device=device)
    assert_same(out, [0.5, 1, 4352])


def test_the_library_s_product_is_f32(device, dtype):
    a = np.full((9, 1001), 3, dtype.dtype)
    assert_same(kp.lib.matmul(a, a.T, device=device), np.full((9, 9), 9009, np.float32))
