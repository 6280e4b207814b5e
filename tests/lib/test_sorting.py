"""Stable sorts."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on, require
from tests.support.values import assert_same, edge_values, for_dtypes


def with_repeats(dtype, *shape):
    return np.random.default_rng(0).choice(edge_values(dtype), shape)


@for_dtypes(kp.bool, kp.i8, kp.u64, kp.f16, kp.f64)
def test_short_rows_follow_numpys_order(device, dtype):
    require(device, dtype)
    x = with_repeats(dtype, 3, 50)
    assert_same(kp.lib.argsort(x, device=device), x.argsort(kind="stable").astype(np.int32))


def test_long_rows(device):
    x = with_repeats(kp.f32, 2, 2100)
    x[0, ::2] = np.random.default_rng(0).normal(size=1050)
    assert_same(kp.lib.argsort(x, device=device), x.argsort(kind="stable").astype(np.int32))
    assert_same(kp.lib.sort(x, device=device), np.sort(x, kind="stable"))


@only_on("cpu")
@pytest.mark.parametrize(("shape", "axis"), [((70_000,), 0), ((2, 200, 3), 1), ((5, 4), None), ((0, 3), 0)], ids=str)
def test_any_axis(device, shape, axis):
    x = with_repeats(kp.f32, *shape)
    assert_same(kp.lib.sort(x, axis, device=device), np.sort(x, axis, kind="stable"))
