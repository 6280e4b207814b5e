"""`nn.init`, against PyTorch's."""

import math

import mpmath
import numpy as np
import pytest

import tensor as T
from tensor import nn
from tests.support.pytorch import torch
from tests.support.tensors import assert_close


def filled(name, shape, device="reference", **options):
    T.manual_seed(0)
    weight = nn.Parameter(T.full(shape, math.nan, device=device))
    assert getattr(nn.init, name)(weight, **options) is weight and weight.is_leaf
    return weight.numpy()


def test_gains():
    for given in [("linear",), ("conv_transpose2d",), ("tanh",), ("relu",), ("selu",), ("leaky_relu", 0.2)]:
        assert nn.init.calculate_gain(*given) == pytest.approx(torch.nn.init.calculate_gain(*given))


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("constant_", (3,), {"val": 0.3}),
        ("ones_", (), {}),
        ("eye_", (3, 5), {}),
        ("dirac_", (6, 2, 3, 4), {"groups": 2}),
        ("kaiming_normal_", (3, 0), {}),
        ("orthogonal_", (0, 3), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_fixed_values(name, shape, options):
    assert_close(filled(name, shape, **options), getattr(torch.nn.init, name)(torch.empty(shape), **options))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 1, "std": 0.1}),
        ("trunc_normal_", {"std": 0.02}),
        ("trunc_normal_", {"mean": 1, "std": 2, "a": 0, "b": 5}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": math.sqrt(5)}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
    ],
)
def test_distributions(name, options):
    torch.manual_seed(0)
    shape, levels = (200, 30, 2, 3), np.linspace(0.02, 0.98, 13)
    expected = getattr(torch.nn.init, name)(torch.empty(shape), **options).numpy()
    actual = np.quantile(filled(name, shape, **options), levels)
    np.testing.assert_allclose(actual, np.quantile(expected, levels), atol=0.06 * expected.std())


@pytest.mark.parametrize(("a", "b"), [(-100, 100), (7, math.inf), (-9, -8)])
def test_a_truncated_normal_is_the_quantile_of_a_uniform_draw(device, a, b):
    actual, fractions = filled("trunc_normal_", 30, device, a=a, b=b), filled("uniform_", 30, device)
    with mpmath.workdps(40):
        below, mass = mpmath.ncdf(a), mpmath.ncdf(b) - mpmath.ncdf(a)
        expected = [float(mpmath.erfinv(2 * (below + mass * float(u)) - 1)) * math.sqrt(2) for u in fractions]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", [(40, 40), (9, 2, 2), (4, 3, 3)])
def test_orthogonal(shape):
    matrix = filled("orthogonal_", shape, gain=2).reshape(shape[0], -1)
    assert_close(np.linalg.svdvals(matrix), np.full(min(matrix.shape), 2.0))
    assert shape[0] < 40 or 12 < (np.diagonal(matrix) > 0).sum() < 28  # a plain QR makes most of them negative


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.init.calculate_gain("gelu"), ValueError, "no gain for 'gelu'"),
        (lambda x: nn.init.xavier_uniform_(x[0]), ValueError, "at least two axes"),
        (lambda x: nn.init.kaiming_normal_(x, mode="both"), ValueError, "not 'both'"),
        (lambda x: nn.init.normal_(x > 0), TypeError, "takes floats"),
        (lambda x: nn.init.trunc_normal_(x, a=1, b=0), ValueError, "a < b"),
        (lambda x: nn.init.trunc_normal_(x, mean=50), ValueError, "next to nothing"),
        (lambda x: nn.init.eye_(x[0]), ValueError, "a matrix"),
        (lambda x: nn.init.dirac_(x), ValueError, "weight of a convolution"),
        (lambda x: nn.init.zeros_(x.numpy()), TypeError, "not ndarray"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(T.ones((2, 3)))
