"""Sums, extremes and scans over a workgroup."""

import math

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.values import DTYPES, INTEGERS, assert_same, for_dtypes, random_bits, small_numbers


@kp.kernel
def all_four(x, out):
    i = kp.global_id()
    for row, operation in enumerate((kp.group_sum, kp.group_min, kp.group_max, kp.group_scan)):
        out[row, i] = operation(x[i])


def expected_of(groups, dtype):
    """`groups` has a row for each workgroup."""
    whole = [reduce(groups, axis=1, keepdims=True) for reduce in (np.sum, np.min, np.max)]
    return np.array(np.broadcast_arrays(*whole, np.cumsum(groups, axis=1))).astype(dtype).reshape(4, -1)


def run(device, x, workgroup, dtype=None):
    out = np.zeros((4, len(x)), dtype or x.dtype)
    all_four[len(x)](x, out, workgroup=workgroup, device=device)
    return out


@pytest.mark.parametrize("workgroup", [1, 3, 8, 32, 33, 64, 100, 256, 1024])
def test_workgroups_of_any_size(device, workgroup):
    x = small_numbers(3 * workgroup, below=10_000) - 5000
    assert_same(run(device, x, workgroup), expected_of(x.reshape(3, -1), np.int32))


@for_dtypes(*DTYPES)
def test_every_type(device, dtype):
    require(device, dtype)
    x = random_bits(192, dtype) if dtype in INTEGERS else small_numbers(192, dtype, below=4)
    result = kp.i32 if dtype == kp.bool else dtype
    exact = x if dtype in INTEGERS else x.astype(np.float64)
    assert_same(run(device, x, 64, result), expected_of(exact.reshape(3, -1), result))


@pytest.mark.parametrize("workgroup", [(4, 8), (3, 5), (7, 1)], ids=str)
def test_a_scan_follows_the_last_axis_first(device, workgroup):
    @kp.kernel(workgroup=workgroup)
    def scan(x, out):
        here = kp.global_id(0), kp.global_id(1)
        out[0][here], out[1][here] = kp.group_sum(x[here]), kp.group_scan(x[here])

    height, width = workgroup
    x, out = small_numbers((2 * height, 3 * width)), np.zeros((2, 2 * height, 3 * width), np.int32)
    scan[x.shape](x, out, device=device)
    groups = x.reshape(2, height, 3, width).swapaxes(1, 2).reshape(6, -1)
    actual = out.reshape(2, 2, height, 3, width).swapaxes(2, 3).reshape(2, -1)
    assert_same(actual, expected_of(groups, np.int32)[[0, 3]])


@pytest.mark.parametrize("workgroup", [64, 100])
def test_nan_and_signed_zeros_in_extremes(device, workgroup):
    groups = np.zeros((4, workgroup), np.float32)
    groups[0, 41], groups[1, 5], groups[2], groups[3, -1] = math.nan, -0.0, -math.inf, math.inf
    _, least, greatest, _ = run(device, groups.ravel(), workgroup)
    assert_same(least, np.float32([math.nan, -0.0, -math.inf, 0]).repeat(workgroup))
    assert_same(greatest, np.float32([math.nan, 0, -math.inf, math.inf]).repeat(workgroup))


@pytest.mark.parametrize("workgroup", [64, 100])
def test_float_sums_are_accurate_repeatable_and_the_same_in_every_thread(device, workgroup):
    x = np.random.default_rng(0).normal(size=(20, workgroup)).astype(np.float32)
    out = run(device, x.ravel(), workgroup)
    bound = workgroup * 2.0**-24 * np.abs(x).sum(axis=1).repeat(workgroup)
    assert (np.abs(out - expected_of(x.astype(np.float64), np.float64)) <= bound).all()
    assert_same(out[0], out[0, ::workgroup].repeat(workgroup))
    assert_same(run(device, x.ravel(), workgroup)[:3], out[:3])


def test_group_operations_in_loops_and_in_conditions(device):
    @kp.kernel(workgroup=48)
    def halve_until_small(x, rounds):
        i = kp.global_id()
        value, count = x[i], 0
        while kp.group_max(value) > 10:
            value //= 2
            count += kp.group_sum(1)
        if kp.group_min(value) == 0:
            value += kp.group_scan(kp.group_sum(value > 5))
        x[i] = value
        if kp.local_id() == 0:
            rounds[kp.group_id()] = count

    x = small_numbers((3, 48), below=1000) >> np.array([[0], [3], [7]], np.int32)
    expected, counts, rounds = x.copy(), [0, 0, 0], np.zeros(3, np.int32)
    for group, row in enumerate(expected):
        while row.max() > 10:
            row //= 2
            counts[group] += 48
        row += (row.min() == 0) * (row > 5).sum() * np.arange(1, 49)
    halve_until_small[x.size](x.reshape(-1), rounds, device=device)
    assert_same(x, expected)
    assert_same(rounds, counts)
