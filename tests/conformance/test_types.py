"""Values that depend on promotion, on default types, and on the types of variables where control flow joins."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.running import assert_as_in_python, tabulate
from tests.support.values import assert_floats, assert_same, edge_values, floats, for_dtypes, ints


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [(kp.i8, kp.u8, kp.i16), (kp.u16, kp.i16, kp.i32), (kp.u8, kp.u32, kp.u32), (kp.u32, kp.i64, kp.i64)],
    ids=str,
)
def test_mixed_integers_are_widened_before_the_operation(device, left, right, result):
    def operations(a, b):
        return a + b, a - b, a * b, a & b, a < b, a == b

    require(device, result)
    a, b = (x.ravel() for x in np.meshgrid(edge_values(left), edge_values(right)))
    assert_same(tabulate(device, operations, 6, result, a, b), np.array(operations(a, b), result))


def test_a_literal_takes_the_type_of_the_other_operand(device):
    out = tabulate(device, lambda x: (x + 100, x * 2, kp.i32(x) + 100, x + np.int16(100)), 4, kp.i32, np.uint8([200]))
    assert_same(out[:, 0], [44, 144, 300, 300])


def test_an_integer_with_a_float_gives_that_float(device):
    out = tabulate(device, lambda n, h: (n + h, n + 0.5, n * kp.f32(h)), 3, kp.f32, ints(2048), np.float16([0.5]))
    assert_same(out[:, 0], [2048, 2048.5, 1024])


@kp.kernel
def total(x, out):
    acc = 0
    for k in range(len(x)):
        acc += x[k]
    out[0] = acc


@pytest.mark.parametrize(
    ("dtype", "items", "wide", "expected"),
    [
        (kp.u8, [200, 200, 200], kp.i32, 600),
        (kp.bool, [1, 0, 1], kp.i32, 2),
        (kp.u32, [2**31, 1], kp.u32, 2**31 + 1),
        (kp.i64, [2**40, 1], kp.i64, 2**40 + 1),
        (kp.f16, [2048, 1, 0.5], kp.f32, 2049.5),
        (kp.f32, [0.25, 0.5], kp.f32, 0.75),
        (kp.f64, [1, 2.0**-40], kp.f64, 1 + 2.0**-40),
    ],
    ids=str,
)
def test_an_accumulator_that_starts_as_zero_fits_what_is_added(device, dtype, items, wide, expected):
    require(device, dtype)
    out = np.zeros(1, wide)
    total[1](np.array(items, dtype), out, device=device)
    assert_same(out, [expected])


def test_a_variable_has_the_promotion_of_all_that_was_assigned_to_it(device):
    def joins(n):
        v = 2
        if n > 0:
            v = 2.75
        halved = n
        for _ in range(n):
            halved = halved * 0.5
        first, second, third = 0, 0, 0
        for _ in range(n):  # a float reaches `first` only on the third time round
            first, second, third = second, third, third + 0.25
        flag = False
        if n == 2:
            flag = 5
        pair = (1, 2) if n % 2 else (0.5, n)
        nested = 0
        for i in range(n):
            for _ in range(i):
                nested += 0.5
            if nested > 2:
                break
        return v, halved, first, second, flag, *pair, nested, (n if n > 3 else 0.5), (n or 1.5)

    assert_as_in_python(device, joins, np.arange(7, dtype=np.int32), dtype=np.float32)


def test_a_variable_changes_type_freely_in_straight_code(device):
    def rebinding(n):
        v = n + 1
        exact = v % 10
        v = v * 0.5
        v = v > 3
        return exact, v

    assert_as_in_python(device, rebinding, ints(1, 2**24 + 2))


def test_a_join_with_a_literal_is_at_least_32_bits_wide(device):
    def sums(x):
        with_literal = x if x > 0 else 0
        typed_only = x if x > 0 else kp.u8(0)
        return with_literal + x, typed_only + x

    assert_same(tabulate(device, sums, 2, kp.i32, np.uint8([200])), [[400], [144]])


@kp.kernel
def scale(factor, x, out):
    i = kp.global_id()
    out[i] = x[i] * factor


def test_a_python_float_argument_scales_integers(device):
    out = floats(0, 0)
    scale[2](1.5, ints(2, 4), out, device=device)
    assert_same(out, [3, 6])


@for_dtypes(kp.f32, kp.f64)
def test_a_python_float_argument_has_the_default_float_type(device, dtype):
    require(device, dtype)
    out = np.zeros(1, dtype)
    scale[1](0.1, ints(3), out, device=device)
    assert_floats(device, out, np.array([0.1], dtype) * 3)


def test_an_int_argument_too_big_for_i32_is_i64(device):
    require(device, kp.i64)
    out = np.zeros(1, np.int64)
    scale[1](2**40 + 1, ints(3), out, device=device)
    assert_same(out, [3 * 2**40 + 3])
