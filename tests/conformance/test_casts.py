"""Casts between every pair of types, explicit and at a store."""

import math

import numpy as np

import kernelpy as kp
from tests.support.devices import require
from tests.support.running import tabulate
from tests.support.values import (
    DTYPES,
    FLOATS,
    INTEGERS,
    assert_floats,
    assert_same,
    edge_values,
    floats,
    for_dtypes,
    ints,
    is_subnormal,
    random_bits,
    rounded,
    wrapped,
)

MIN, MAX = -(2**31), 2**31 - 1


@kp.kernel
def cast_to_all(x, o0, o1, o2, o3, o4, o5, o6, o7, o8, o9, o10, o11, o12):
    i = kp.global_id()
    for out in (o0, o1, o2, o3, o4, o5, o6, o7, o8, o9, o10, o11, o12):
        out[0, i] = out.dtype(x[i])
        out[1, i] = x[i].astype(out.dtype) if x.dtype in FLOATS and out.dtype in INTEGERS else x[i]


def near_limits_and_ties():
    """Integers near the limits of each integer type, and near the ties of each float, where rounding twice shows."""
    limits = [2**bits + offset for bits in (7, 8, 15, 16, 31, 32, 63, 64) for offset in (-1024, -128, -1, 0, 1)]
    ties = [
        2**top + odd * 2 ** (top - kept) for top in (13, 30, 31, 62, 63) for kept in (8, 11, 24, 53) for odd in (1, 3)
    ]
    sizes = limits + [tie + offset for tie in [65520, *ties] if isinstance(tie, int) for offset in (-1, 0, 1)]
    return sizes + [-size for size in sizes]


def inputs(dtype):
    if dtype == kp.bool:
        return edge_values(dtype)
    if dtype in INTEGERS:
        return np.concatenate([edge_values(dtype), wrapped(near_limits_and_ties(), dtype), random_bits(200, dtype)])
    ties = [1 + 2.0**-8, 1 + 2.0**-11, 1 + 2.0**-24, 2.0**-25, 3 * 2.0**-25, 2.0**-134, 2.0**-150, 2.0**128 - 2.0**119]
    numbers = [tie * (1 + nudge) for tie in ties for nudge in (-(2.0**-40), -(2.0**-23), 0, 2.0**-23, 2.0**-40)]
    numbers += [*map(float, near_limits_and_ties()), 127.9, -128.9, 255.9, -0.9, 2.0**31 - 0.5, -(2.0**31) - 0.5]
    with np.errstate(all="ignore"):
        others = [edge_values(other).astype(dtype) for other in FLOATS]
        return np.concatenate([*others, np.array(numbers).astype(dtype), random_bits(300, dtype)])


def saturated(x, dtype):
    info = np.iinfo(dtype.dtype)
    return 0 if math.isnan(x) else int(min(max(x, info.min), info.max))


def exact_cast(x, dtype):
    is_float = x.dtype in FLOATS
    with np.errstate(invalid="ignore"):
        numbers = x.astype(np.float64).tolist() if is_float else x.tolist()
    if dtype == kp.bool:
        return np.array([bool(n) for n in numbers])
    if dtype in FLOATS:
        return np.array([rounded(n, dtype) for n in numbers]).astype(dtype)
    return wrapped([saturated(n, dtype) for n in numbers] if is_float else numbers, dtype)


@for_dtypes(*DTYPES)
def test_every_cast_from(device, dtype):
    require(device, dtype)
    x = inputs(dtype)
    if device.family == "webgpu" and dtype in FLOATS:
        x = x[~is_subnormal(x)]
    targets = [target if device.supports(target) else kp.i32 for target in DTYPES]
    outputs = [np.ones((2, len(x)), target) for target in targets]
    cast_to_all[len(x)](x, *outputs, device=device)
    for target, out in zip(targets, outputs, strict=True):
        expected, label = exact_cast(x, target), f"{dtype} to {target}"
        for actual in out:
            if target in FLOATS:  # WGSL lets an inexact conversion round either way
                assert_floats(device, actual, expected, label, (x,), webgpu_ulps=1)
            else:
                assert_same(actual, expected, label, (x,))


def test_a_cast_to_an_integer_truncates_and_saturates(device):
    x = floats(math.nan, math.inf, 3e9, -3e9, -2.7)
    results = tabulate(device, lambda x: (kp.i32(x), kp.i32(kp.rint(x))), 2, kp.i32, x)
    assert_same(results, [[0, MAX, MAX, MIN, -2], [0, MAX, MAX, MIN, -3]])


def test_a_narrowed_value_stays_narrow_when_it_is_widened_again(device):
    def there_and_back(x):
        return kp.i8(x), kp.u8(x), np.int16(x), np.uint16(x), kp.bool(x), int(kp.f16(x)), int(kp.bf16(x)), bool(x)

    out = tabulate(device, there_and_back, 8, kp.i32, ints(-1, 384, -40000 - 1))
    assert_same(out[:5], [[-1, -128, -65], [255, 128, 191], [-1, 384, 25535], [65535, 384, 25535], [1, 1, 1]])
    assert_same(out[5:], [[-1, 384, -40000], [-1, 384, -39936], [1, 1, 1]])


@for_dtypes(*FLOATS)
def test_bitcast_in_both_directions(device, dtype):
    unsigned = getattr(kp, f"u{dtype.bits}")
    require(device, dtype, unsigned)
    x = edge_values(dtype, subnormals=device.family != "webgpu")[:-1]  # a NaN's bits are not promised
    bits = x.view(unsigned)
    assert_same(tabulate(device, lambda x: (kp.bitcast(x, unsigned),), 1, unsigned, x)[0], bits)
    assert_same(tabulate(device, lambda n: (kp.bitcast(n, dtype),), 1, dtype, bits)[0], x)


def test_calling_a_dtype_casts_outside_a_kernel_too():
    assert (kp.u8(np.int32(257)), kp.i32(3e9), kp.i8(-2.7), kp.bool(0.5)) == (1, MAX, -2, True)
    assert type(kp.f16(1)) is np.float16
