"""The ops that are not elementwise, on every device: their gradients, and their kernels' edges."""

import array
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelpy as kp
import tensor as T
from tests.support.pytorch import torch
from tests.support.tensors import SEEDED, assert_close, check_against_torch, normal

nan, inf = math.nan, math.inf
WITH_ZEROS = np.array([[2, 0, 3, -1, 0.5], [0, 2, 0, 1, 3], [1, 2, 2, -2, -2]], np.float32)

# Ours and PyTorch's, of a matrix.
PAIRS = {
    "sum": (lambda x: T.sum(x, axis=0) * T.mean(x), lambda x: x.sum(0) * x.mean()),
    "prod": (lambda x: T.prod(x, axis=1), lambda x: x.prod(1)),
    "extremes": (lambda x: T.max(x, axis=1) * T.min(x, axis=1), lambda x: x.amax(1) * x.amin(1)),
    "spread": (lambda x: T.var(x, axis=1) + T.std(x, axis=1, correction=1), lambda x: x.var(1, False) + x.std(1)),
    "cumulative_sum": (lambda x: T.cumulative_sum(x, axis=1, include_initial=True)[:, 1:], lambda x: x.cumsum(1)),
    "cumulative_prod": (lambda x: T.cumulative_prod(x, axis=1), lambda x: x.cumprod(1)),
    "sort": (lambda x: T.sort(x, descending=True), lambda x: x.sort(descending=True, stable=True).values),
    "diff": (lambda x: T.diff(x, n=2, append=x), lambda x: x.diff(2, append=x)),
    "roll": (lambda x: T.roll(T.flip(x, axis=0), (1, -2), axis=(0, 1)), lambda x: x.flip(0).roll((1, -2), (0, 1))),
    "tile": (lambda x: T.tile(T.repeat(x, 2, axis=0), (2, 2)), lambda x: x.repeat_interleave(2, 0).tile(2, 2)),
    "repeat": (
        lambda x: T.repeat(x, T.asarray([2, 0, 3], device=x.device), axis=0),
        lambda x: x.repeat_interleave(torch.tensor([2, 0, 3]), 0),
    ),
    "triangles": (lambda x: T.tril(x, k=1) * T.triu(x), lambda x: x.tril(1) * x.triu()),
    "stack": (
        lambda x: T.moveaxis(T.stack(T.meshgrid(*T.unstack(x)[:2]), axis=1), 0, 2),
        lambda x: torch.stack(torch.meshgrid(x[0], x[1], indexing="xy"), 1).moveaxis(0, 2),
    ),
    "nested": (lambda x: T.asarray([[x[0, 0], 1], [2.0, x[1, 1]]])[[0, 1], [0, 1]], lambda x: x.diagonal()[:2]),
    "contractions": (
        lambda x: T.tensordot(x, x, axes=([1], [1])) * T.vecdot(x, x) + T.einsum("ii->i", x[:, :3]),
        lambda x: x @ x.T * (x * x).sum(1) + x.diagonal(),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.slow
def test_two_derivatives_with_zeros_and_ties(name):
    """The square gives a linear function a second derivative."""
    ours, theirs = (lambda x, function=function: (function(x) + 1) ** 2 for function in PAIRS[name])
    check_against_torch(kp.device("cpu"), ours, theirs, WITH_ZEROS, order=2)


@pytest.mark.parametrize("name", ["extremes", "cumulative_sum", "sort"])
def test_gradients_on_each_device(device, name):
    check_against_torch(device, *PAIRS[name], WITH_ZEROS, unfused=False)


def test_the_gradient_of_a_running_product_survives_underflow():
    x = T.asarray([1e-30, 1e-30, 2.0], requires_grad=True)
    T.cumulative_prod(x)[-1].backward()
    np.testing.assert_allclose(x.grad.numpy(), [2e-30, 2e-30, 0], rtol=1e-6)


@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((10**6, 2), 0), ((2, 10**6), 1)])
def test_a_million_tenths(device, shape, axis):
    np.testing.assert_allclose(T.sum(T.full(shape, 0.1, device=device), axis=axis).numpy(), 1e5, rtol=1e-5)


def test_nan_wins_an_extreme(device):
    x = T.asarray([2, nan, 9], device=device)
    assert math.isnan(x.max().item()) and x.argmax().item() == 1


def test_sets_and_searches(device):
    x = T.asarray([[3, nan, -0.0], [0, 3, nan]], device=device)
    values, *positions = T.unique_all(x)
    np.testing.assert_array_equal(values.numpy(), [0, 3, nan, nan])
    assert [each.tolist() for each in positions] == [[2, 0, 1, 5], [[1, 2, 0], [0, 1, 3]], [2, 2, 1, 1]]
    assert [each.tolist() for each in T.nonzero(x)] == [[0, 0, 1, 1], [0, 1, 1, 2]]
    assert T.searchsorted(values, x).tolist() == [[1, 2, 0], [0, 1, 2]]
    assert T.searchsorted(values, x, side="right").tolist() == [[2, 4, 1], [1, 2, 4]]
    assert T.argsort(x.flatten(), descending=True).tolist() == [1, 5, 0, 4, 2, 3]


def test_ranges(device):
    with T.default_device(device):
        assert T.arange(250, 0, -100, dtype=T.uint8).tolist() == [250, 150, 50]
        assert T.arange(-(2**31), 2**31 - 1, 2**31 + 5).tolist() == [-(2**31), 5]
        assert_close(T.arange(1, 2, 0.3), [1, 1.3, 1.6, 1.9])
        assert T.linspace(0.1, 0.7, 7).numpy()[[0, -1]].tolist() == np.float32([0.1, 0.7]).tolist()
        assert T.linspace(0.1, 0.7, 6, endpoint=False).tolist() == T.linspace(0.1, 0.7, 7).tolist()[:-1]
        assert T.linspace(-(2.0**127), 2.0**127, 2).tolist() == [-(2.0**127), 2.0**127]
        assert T.eye(2, 3, k=1, dtype=T.bool).tolist() == [[False, True, False], [False, False, True]]
        assert T.eye(2, k=2**70).tolist() == [[0, 0], [0, 0]]


@st.composite
def einsums(draw):
    lengths = {label: draw(st.integers(1, 3)) for label in "abcD"}
    terms = draw(st.lists(st.text("abcD", max_size=3), min_size=1, max_size=4))
    batches = [draw(st.sampled_from([None, (), (2,), (3, 1)])) for _ in terms]
    subscripts = ",".join(term + "..." * (batch is not None) for term, batch in zip(terms, batches, strict=True))
    if draw(st.booleans()):
        subscripts += "->..." + "".join(draw(st.permutations(sorted({*"".join(terms)})))[: draw(st.integers(0, 4))])
    return subscripts, [(*map(lengths.get, term), *(batch or ())) for term, batch in zip(terms, batches, strict=True)]


@settings(SEEDED, max_examples=12)
@given(einsums())
def test_drawn_einsums(case):
    subscripts, shapes = case
    operands = [np.round(3 * normal(*shape, seed=seed)) for seed, shape in enumerate(shapes)]
    assert_close(T.einsum(subscripts, *map(T.asarray, operands)), np.einsum(subscripts, *operands))


def test_einsum_multiplies_matrices_in_a_good_order():
    a, b, v = T.asarray(normal(300, 300)), T.asarray(normal(300, 300, seed=1)), T.asarray(normal(300))
    a.device.reset_peak_memory()
    before = a.device.memory_used
    assert_close(T.einsum("ij,jk,k", a, b, v), a.numpy() @ (b.numpy() @ v.numpy()))
    assert a.device.peak_memory - before < 300 * 300


def test_tensors_of_buffers_and_foreign_arrays():
    numbers = array.array("d", [1, 2])
    copied, shared = T.asarray(numbers), T.asarray(numbers, copy=False)
    numbers[0] = 5
    assert (copied.dtype, copied.tolist(), shared.tolist()) == (T.float64, [1, 2], [5, 2])
    assert T.asarray(b"ab").tolist() == [97, 98]
    swapped = np.array([1, 2], ">i2")
    assert T.asarray(swapped).tolist() == [1, 2]
    with pytest.raises(ValueError, match="copy=False is impossible"):
        T.asarray(swapped, copy=False)
    with T.default_device("reference"):
        assert T.asarray(torch.ones(2)).device == T.asarray(numbers).device == "reference"
        assert T.asarray([copied, copied]).device == T.asarray(kp.zeros(2, device="cpu"), copy=False).device == "cpu"


X = T.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: T.arange(0, 1, 0), ValueError, "steps of 0"),
        (lambda: T.arange(300, dtype=T.uint8), OverflowError, "does not fit u8"),
        (lambda: T.arange(0, 2, 0.5, dtype=T.int32), TypeError, "cannot be of i32"),
        (lambda: T.take(X, T.arange(1)), ValueError, "needs an axis"),
        (lambda: T.take(X, X, axis=0), TypeError, "integers as indices"),
        (lambda: T.take(X, T.arange(1, device="reference"), axis=0), ValueError, "both cpu and reference"),
        (lambda: T.stack([X, X.T]), ValueError, "one shape"),
        (lambda: T.expand_dims(X, 3), IndexError, "axis 3"),
        (lambda: T.repeat(X, T.asarray([2, -1]), axis=0), ValueError, "cannot be negative"),
        (lambda: T.repeat(X, T.asarray([2**31 - 1] * 3), axis=1), ValueError, "must fit i32"),
        (lambda: T.nonzero(X[0, 0]), ValueError, "at least one axis"),
        (lambda: T.vecdot(X, X[:, :1]), ValueError, "one length"),
        (lambda: T.tensordot(X, X, axes=1), ValueError, "cannot pair"),
        (lambda: T.einsum("ij,jk", X, X), ValueError, "lengths 3 and 2 of 'j'"),
        (lambda: T.einsum("ii", X), ValueError, "one length"),
        (lambda: T.einsum("i", X), ValueError, "2 axes"),
        (lambda: T.einsum("ij->k", X), ValueError, "must occur in an operand"),
        (lambda: T.jit(T.unique_values, frozen=True)(X), kp.CaptureError, "size depends on the data"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
