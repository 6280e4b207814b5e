"""The gradients of gathers that are large enough to be summed by a method of their own; and of `topk`."""

import ml_dtypes
import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor._ops import row_sums, scattered_sums
from tests.support.devices import only_on
from tests.support.pytorch import torch
from tests.support.tensors import check_against_torch, normal
from tests.support.values import small_numbers


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(scattered_sums, "_MIN_ELEMENTS", 1)


def check_gradient(device, shape, key, gathered, dtype=np.float32):
    """Sums of small integers are exact in f32, in any order. Gives the kernels that were launched."""
    x = T.asarray(np.zeros(shape, dtype), device=device, requires_grad=True)
    y = gathered(x)
    weights, expected = small_numbers(y.shape, below=8), np.zeros(shape)
    np.add.at(expected, key, weights)
    with kp.profile(quiet=True) as profile:
        y.backward(T.asarray(weights.astype(dtype), device=device))
        np.testing.assert_array_equal(x.grad.numpy(), expected.astype(dtype))
    return [event.name for event in profile.events]


def drawn(low, high, *shape):
    return np.random.default_rng(0).integers(low, high, shape, np.int32)


def test_an_embedding_with_runs_of_every_length(device):
    indices = np.random.default_rng(0).permutation(np.repeat([1, 2, 3, 5, 6, 7, 8], [3, 700, 1, 16, 17, 31, 232]))
    on_device = T.asarray(indices.astype(np.int32), device=device)
    launched = check_gradient(device, (10, 40), indices, lambda x: T.nn.embedding(on_device, x), ml_dtypes.bfloat16)
    assert launched[-1] == "_sum_runs"  # with no cast after it


@only_on("cpu")
@pytest.mark.parametrize(
    ("shape", "key"),
    [
        ((2, 5, 32), (slice(None), drawn(-5, 5, 3, 4))),
        ((3, 4, 32), (drawn(-3, 3, 4, 1), drawn(-4, 4, 3))),
        ((3, 8, 4, 4), (drawn(-3, 3, 12), slice(None), drawn(0, 4, 12))),
        ((66_000, 32), drawn(0, 2, 12) * 65_536 + 7),
    ],
    ids=["a middle axis", "two axes", "axes apart", "more rows than u16 counts"],
)
def test_slices_by_any_indices(device, shape, key):
    assert "_sum_runs" in check_gradient(device, shape, key, lambda x: x[key])


@pytest.mark.parametrize(("rows", "length", "terms"), [(200, 50, 70), (2, 9001, 5000)])
def test_along_rows_that_straddle_blocks(device, rows, length, terms):
    indices = drawn(-length, length, rows, terms)
    key, on_device = (np.arange(rows)[:, None], indices), T.asarray(indices, device=device)
    launched = check_gradient(device, (rows, length), key, lambda x: T.take_along_axis(x, on_device))
    assert "add_in_block" in launched or device.family not in ("cuda", "reference")


def test_few_values_in_a_large_result(device):
    key = drawn(-2, 2, 5, 4), drawn(0, 3, 5, 4) * 200
    assert check_gradient(device, (2, 500), key, lambda x: x[key], np.float16)[-1] == "_write_totals"


def test_a_gradient_that_no_view_can_reshape(device):
    x, indices = T.zeros((5, 32), device=device, requires_grad=True), drawn(0, 5, 3, 4)
    (x[indices] * T.arange(4, device=device)[:, None]).mT.sum().backward()
    x[indices].backward(T.ones((4, 3, 32), device=device).transpose(1, 0, 2))
    assert x.grad[:, 7].tolist() == np.bincount(indices.flatten(), np.tile([1, 2, 3, 4], 3), 5).tolist()


@pytest.mark.parametrize(("shape", "axis"), [((5, 32), 0), ((32, 5), 1)])
def test_an_index_out_of_range_is_reported_even_after_the_backward_pass(device, shape, axis):
    x = T.ones(shape, device=device, requires_grad=True)
    with pytest.raises(IndexError, match=f"index 999999 is out of range for axis {axis} of tensor"):
        T.take(x, T.asarray([0, 999_999], device=device), axis=axis).sum().backward()
        x.grad.numpy()


@pytest.mark.slow
def test_two_derivatives_of_slices_and_the_top_k():
    def ours(x, i):
        return T.topk(x[i] * x[i], 3, axis=0, largest=False).values

    def theirs(x, i):
        return torch.topk(x[i] * x[i], 3, 0, largest=False).values

    check_against_torch(kp.device("cpu"), ours, theirs, normal(5, 32), np.int32([4, 0, 2, 4]), order=2)


@pytest.mark.parametrize("frozen", [False, True])
def test_under_jit(device, frozen):
    table = T.asarray(normal(9, 32), device=device, requires_grad=True)

    def step(indices):
        table.grad = None
        values, positions = T.topk(T.nn.embedding(indices, table), 2)
        values.sum().backward()
        return positions, table.grad

    fast = T.jit(step, frozen=frozen)
    for turn in range(4):
        indices = T.asarray(drawn(0, 5, 20) + turn, device=device)
        assert [each.tolist() for each in fast(indices)] == [each.tolist() for each in step(indices)]


def test_rows_are_written_in_packs():
    values, indices, out = np.zeros((4, 8), np.float16), np.zeros((4, 8), np.int32), np.zeros(32, np.float16)
    assert "*(kp_Pack<f16, 8>*)&flat[" in row_sums._kernel(kp.f32).source("cuda", values, indices, 8, out, grid=512)
