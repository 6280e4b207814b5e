"""The kinds, layouts and axes that the library takes, and transposes."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.running import run_python
from tests.support.values import assert_same, small_numbers

VIEWS = {
    "permuted": lambda x: x.transpose(2, 0, 1),
    "sliced": lambda x: x[::-1, 1:, None, ::2],
    "broadcast": lambda x: np.broadcast_to(x[:, :1], (2, 2, 4)),
    "big-endian": lambda x: x.astype(">i4"),
}


@only_on("reference")
@pytest.mark.parametrize("view", VIEWS)
def test_any_layout_and_axes(device, view):
    x = VIEWS[view](small_numbers((2, 3, 4)))
    for axis in (None, 0, -2, (0, -1), ()):
        for keepdims in (False, True):
            expected = np.asarray(x.sum(axis, np.int64, keepdims=keepdims))
            assert_same(kp.lib.sum(x, axis, keepdims=keepdims, device=device), expected)
    for axis in (None, 1):
        assert_same(kp.lib.cumsum(x, axis, device=device), x.cumsum(axis, np.int64))
        expected = x.argmin(axis, keepdims=True).astype(np.int32)
        assert_same(kp.lib.argmin(x, axis, keepdims=True, device=device), expected)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((132, 68), None), ((2, 3, 70, 3), (1, 0, 3, 2)), ((2, 3, 2, 5), (2, 1, 0, -1)), ((0, 2), None)],
    ids=str,
)
def test_transpose(device, shape, axes):
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    result = kp.lib.transpose(x, axes, device=device)
    assert_same(result, x.transpose(axes))
    assert result.flags.c_contiguous


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [((255, 70), (1, 0), np.int32), ((131, 3, 67), (2, 1, 0), np.int64), ((2, 255, 33), (0, 2, 1), np.int16)],
    ids=str,
)
def test_transpose_to_rows_that_start_anywhere(device, shape, axes, dtype):
    x = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    assert_same(kp.lib.transpose(x, axes, device=device), x.transpose(axes))


def test_device_arrays_stay_on_their_device_and_nothing_waits(device, monkeypatch):
    data = small_numbers((3, 70))
    x = kp.asarray(data, device=device).T
    with monkeypatch.context() as patch:
        for name in ("synchronize", "_read", "_write"):
            patch.setattr(device, name, None)
        result = kp.lib.sum(x, 1, dtype=kp.i32, checked=True)
    assert result.device is device
    assert_same(result.numpy(), data.sum(0, np.int32))


def test_a_whole_sum_of_a_numpy_array_is_a_scalar():
    assert repr(kp.lib.sum(np.int32([1, 2]))) == repr(np.int64(3))


def test_an_axis_is_an_integer_whatever_was_called_before():
    x = np.ones((2, 3), np.float32)
    assert kp.lib.sum(x, np.array(0)).shape == kp.lib.sum(x, (0,)).shape == (3,)
    for axis in (0.0, (0.0,), [0]):
        with pytest.raises(TypeError, match="cannot be interpreted as an integer"):
            kp.lib.sum(x, axis)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: kp.lib.sum(x, 2), np.exceptions.AxisError),
        (lambda x: kp.lib.sum(x, (0, -2)), ValueError),
        (lambda x: kp.lib.argmax(x, (0, 1)), TypeError),
        (lambda x: kp.lib.transpose(x, (0,)), ValueError),
        (lambda x: kp.lib.sort(x.astype(complex)), TypeError),
        (lambda x: kp.lib.max(np.ma.array(x)), TypeError),
        (lambda x: kp.lib.sum(kp.asarray(x), device="reference"), ValueError),
    ],
)
def test_mistakes_are_refused(call, error):
    with pytest.raises(error):
        call(np.zeros((2, 3), np.float32))


def test_the_library_is_imported_on_first_use():
    text = "import sys, kernelpy as kp; print('kernelpy.lib' in sys.modules, kp.lib.__name__)"
    assert run_python(text) == "False kernelpy.lib"
