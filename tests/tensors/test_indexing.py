import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelpy as kp
import tensor as T
from tests.support.pytorch import torch
from tests.support.tensors import SEEDED, check_against_torch, normal

SHAPE = 3, 4, 2, 5
MASK = np.arange(12).reshape(3, 4) % 3 != 1
KEYS = {
    "rows": np.array([[2, 0], [-1, 2]]),
    "adjacent": (slice(1, None), [0, 3, 0], np.array([[1], [-1]], np.int8)),
    "apart": (1, slice(None, None, -2), None, ..., [4, 0, 4]),
    "mask": (MASK, ..., slice(1, 3)),
}


def check_key(device, key, as_tensors):
    host = np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)
    x, ours = T.asarray(host, device=device), key
    if as_tensors:
        ours = tuple(T.asarray(item, device=device) if isinstance(item, np.ndarray) else item for item in key)
    np.testing.assert_array_equal(x[ours].numpy(), host[key], strict=True)
    values = normal(*host[key].shape)
    host[key], x[ours] = values, T.asarray(values, device=device)
    np.testing.assert_array_equal(x.numpy(), host)


@pytest.mark.parametrize("name", KEYS)
def test_reading_and_writing_as_numpy_does(device, name):
    check_key(device, KEYS[name], as_tensors=False)


@st.composite
def keys(draw):
    """An item for each axis, in which the arrays broadcast; then a run of them gives way to an ellipsis."""
    rng, count = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(0, 2))
    items, lengths = [], list(SHAPE)
    while lengths:
        kind = draw(st.sampled_from(["array", "slice", "mask", "int", "new"]))
        if kind == "mask":
            shape = [lengths.pop(0) for _ in lengths[: draw(st.integers(1, 2))]]
            items.append(rng.permutation(np.prod(shape)).reshape(shape) < count)
        elif kind == "array":
            shape, length = draw(st.sampled_from([(count,), (2, 1), ()])), lengths.pop(0)
            items.append(np.asarray(rng.integers(-length, length, shape, np.int32)))
        elif kind == "slice":
            items.append(draw(st.slices(lengths.pop(0))))
        elif kind == "int":
            items.append(int(rng.integers(-lengths[0], lengths.pop(0))))
        else:
            items.append(draw(st.sampled_from([None, True])))
    start, stop = sorted(draw(st.integers(0, len(items))) for _ in range(2))
    return (*items[:start], ..., *items[stop:])


@settings(SEEDED, max_examples=12)
@given(keys())
def test_drawn_keys(key):
    check_key("cpu", key, as_tensors=True)


def test_repeated_indices_add_their_gradients(device):
    x = T.ones(3, device=device, requires_grad=True)
    x[[2, 0, 2, 2]].sum().backward()
    assert x.grad.tolist() == [1, 0, 3]


def test_16_bit_floats_add_their_gradients_in_f32(device):
    x = T.ones(3, dtype=T.float16, device=device, requires_grad=True)
    x[T.zeros(3000, dtype=T.int32, device=device)].backward(T.ones(3000, dtype=T.float16, device=device))
    assert x.grad.tolist() == [3000, 0, 0]  # in f16, the count would stop at 2048


def depth_on(device):
    """Second derivatives use the same indexing kernels as the first, so one device is enough for them."""
    return {"order": 2} if device == "cpu" else {"order": 1, "unfused": False}


def test_gradients_of_gathers(device):
    def picked(along):
        return lambda x, i: along(x, i)[:, :2] * x[i[:, 0], 1:3] * x[:, [1, 1]]

    ours, theirs = picked(T.take_along_axis), picked(lambda x, i: torch.take_along_dim(x, i, -1))
    positions = np.array([[2, 2, 0], [0, 1, 0], [2, 1, 1]], np.int32)
    check_against_torch(device, ours, theirs, normal(3, 4), positions, **depth_on(device))


def test_gradients_of_writes(device):
    def written(rows, source_rows):
        def function(x, values):
            y = x * x
            y[rows] = values[source_rows]
            y[x > 0.5] = values[0, 0]
            y[1:][x[1:] < -0.5] = x[1:][x[1:] < -0.5]
            return y * y

        return function

    ours, theirs = written([2, 0, 2], slice(None)), written([0, 2], slice(1, None))
    check_against_torch(device, ours, theirs, normal(4, 5), normal(3, 5), **depth_on(device))


def test_the_last_of_many_writes_wins(device):
    x, positions = T.zeros(7, dtype=T.int16, device=device), T.arange(3000, device=device)
    x[positions % 5] = positions
    assert x.tolist() == [2995, 2996, 2997, 2998, 2999, 0, 0]


def test_a_write_reads_its_operands_first(device):
    x = T.asarray([1, 2, 3, 0], device=device)
    before = x + 0
    x[x] = x[::-1]
    assert (x.tolist(), before.tolist()) == ([1, 0, 3, 2], [1, 2, 3, 0])


def test_a_gradient_uses_the_indices_as_they_were():
    x, positions = T.ones(3, requires_grad=True), T.asarray([0, 0])
    picked = x[positions]
    positions += 1
    picked.sum().backward()
    assert x.grad.tolist() == [2, 0, 0]


@pytest.mark.parametrize("frozen", [False, True])
def test_masks_and_positions_under_jit(device, frozen):
    @T.jit(frozen=frozen)
    def step(x, position):
        y = x * 1
        y[y < 0] = 0
        y[position] = 9
        return y[[2, 1, 0]]

    for values, position, expected in ([-1.0, 2, 3], 1, [3, 9, 0]), ([4.0, -5, 6], 2, [9, 0, 4]):
        assert step(T.asarray(values, device=device), T.asarray(position, device=device)).tolist() == expected
    with pytest.raises(kp.CaptureError, match="size depends on the data"):
        T.jit(lambda x: x[x > 0], frozen=True)(T.ones(3, device=device))


def test_an_index_out_of_range(device):
    x = T.ones((4, 5), device=device)
    with pytest.raises(IndexError, match=r"index 5 is out of range for axis 1 of tensor, whose shape is \(4, 5\)"):
        x[:, [0, 5]].numpy()
    with pytest.raises(IndexError, match="index -5 is out of range"):
        x[[-5, -5]] = 0
        x.numpy()
    assert x.tolist() == [[1] * 5] * 4


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        (T.int32, [0, -300], [0, -301]),
        (T.int32, [299], [300]),
        (T.uint32, [0, 299], [0, 2**32 - 1]),
        (T.int8, [-128, 127], []),
    ],
    ids=str,
)
def test_an_assignment_with_a_bad_index_writes_nothing(device, dtype, good, bad):
    x = T.zeros(300, device=device)
    x[T.asarray(good, dtype=dtype, device=device)] = 1
    with pytest.raises(IndexError) if bad else contextlib.nullcontext():
        x[T.asarray(bad, dtype=dtype, device=device)] = 2
        x.numpy()
    expected = np.zeros(300)
    expected[good] = 1
    assert x.tolist() == expected.tolist()


def test_an_empty_mask_fits_any_axis():
    assert T.ones((2, 3))[T.ones((0, 3), dtype=T.bool)].shape == (0,)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ((0, 0, 0), "has 2 axes, but 3 were indexed"),
        ((..., ...), "only one ellipsis"),
        (0.5, "an index is an integer"),
        ([0.5], "integers or bools, not f32"),
        (np.zeros(1), "integers or bools, not float64"),
        ([True, False, True], r"mask of shape \(3,\) does not match"),
        (([0, 1], [0, 1, 2]), "cannot broadcast indices"),
        (np.array([2**32]), "index 4294967296 is out of range"),
        (np.array([2**64 - 1], np.uint64), "index 18446744073709551615 is out of range"),
    ],
    ids=str,
)
def test_bad_keys(key, message):
    with pytest.raises(IndexError, match=message):
        T.ones((2, 3))[key]


@pytest.mark.parametrize("key", [0, [0, 1], [True, False]], ids=str)
def test_bad_values(key):
    x = T.ones((2, 3), dtype=T.int32)
    for value, error, message in (
        (0.5, TypeError, "cannot write floats into a tensor of i32"),
        (T.ones(3), TypeError, "cannot write floats into a tensor of i32"),
        (T.ones(3, dtype=T.int32, device="reference"), ValueError, "on reference into one on cpu"),
        (T.ones(4, dtype=T.int32), ValueError, r"cannot write a tensor of shape \(4,\)"),
        ([1, 2, 3], TypeError, "use T.asarray"),
        (2**31, OverflowError, "out of bounds"),
    ):
        with pytest.raises(error, match=message):
            x[key] = value
    assert x.tolist() == [[1] * 3] * 2
