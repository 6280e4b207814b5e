"""Statistics and comparisons of integers that f32 cannot hold, and numbers that are too small for it."""

import math
import operator
import statistics
import warnings

import numpy as np
import pytest

import kernelpy as kp
import tensor as T

COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]


def rows_of(dtype):
    low, high = dtype.min, dtype.max
    rows = [[2**30 + n for n in range(4)], [high - n for n in (0, 1, 2, 5)], [low, high, low, high], [low] * 4]
    return rows + [[2**30 + 1, -(2**30), 0, 0], [-1, 0, 0, 0]] * (low < 0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [T.int32, T.uint32, T.int64, T.uint64], ids=str)
def test_statistics_keep_their_digits(device, dtype):
    x = T.asarray(rows := rows_of(dtype), dtype=dtype, device=device)
    assert T.mean(x, axis=1).tolist() == np.float32([statistics.mean(row) for row in rows]).tolist()
    np.testing.assert_allclose(T.var(x, axis=1).numpy(), [float(statistics.pvariance(row)) for row in rows], 1e-6)
    np.testing.assert_allclose(T.std(x, axis=1).numpy(), [statistics.pstdev(row) for row in rows], 1e-6)


def test_a_mean_is_exact_without_64_bits(monkeypatch):
    supports = type(cpu := kp.device("cpu")).supports
    monkeypatch.setattr(type(cpu), "supports", lambda self, dtype: dtype is not kp.i64 and supports(self, dtype))
    half = np.random.default_rng(0).integers(-(2**31) + 9, 2**31 - 9, 50_000, np.int32)
    assert T.mean(T.asarray(np.concatenate([half, -5 - half]))).item() == -2.5
    assert T.mean(T.full(100_000, -(2**31))).item() == -(2**31)


def test_the_statistics_of_no_integers_are_nan():
    assert all(math.isnan(f(T.zeros(0, dtype=T.int32)).item()) for f in (T.mean, T.var, T.std))


@pytest.mark.parametrize("dtype", [T.bool, T.int32, T.uint32, T.int64], ids=str)
def test_a_comparison_with_a_float_is_exact(device, dtype):
    values = [False, True] if dtype is T.bool else [dtype.min, 0, 1, 2**24, 2**24 + 1, dtype.max]
    x = T.asarray(values, dtype=dtype, device=device)
    for number in (1e-50, -0.5, 2.0**24, 2**24 + 0.5, 2.0**31, 2.0**63, -(2.0**63), 1e300, -math.inf, math.nan):
        for compare in COMPARISONS:
            assert compare(x, number).tolist() == [compare(n, number) for n in values], (compare, number)
        assert T.less(np.float64(number), x).tolist() == [number < n for n in values]


def test_a_float_that_becomes_infinite_gives_a_warning():
    for data, expected in ((1e300, math.inf), ([1, -1e39], [1, -math.inf]), ([1e300j], [complex(0, math.inf)])):
        with pytest.warns(RuntimeWarning, match="is too large for .* and becomes infinite"):
            assert T.asarray(data).tolist() == expected
    with pytest.raises(OverflowError):
        T.asarray([2**63, -1])


def test_floats_that_all_become_zero_give_a_warning():
    for data in (1e-50, [0.0, -1e-50]):
        with pytest.warns(RuntimeWarning, match="1e-50 is too small for f32"):
            assert not T.asarray(data).any()
    with warnings.catch_warnings(action="error"):
        assert T.asarray([1.0, 1e-50]).tolist() == [1, 0]
        assert T.asarray(1e-50, dtype=T.float32).item() == T.asarray(0.0).item() == 0
