"""Arrays that live on a device."""

import pickle

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.values import DTYPES, assert_same, counting, edge_values, for_dtypes, ints


@for_dtypes(*DTYPES)
def test_a_round_trip_keeps_every_bit(device, dtype):
    require(device, dtype)
    for count in (0, 1, 2, 3, 5, 1001):
        data = np.resize(edge_values(dtype), count)
        array = kp.asarray(data, device=device)
        assert (array.shape, array.dtype, array.device) == ((count,), dtype, device)
        assert_same(array.numpy(), data)
        assert_same(array[1:].numpy(), data[1:])


def test_an_array_describes_itself(device):
    array = kp.empty((2, 3), np.int16, device=device.name)
    assert (array.shape, array.ndim, array.size, array.nbytes, len(array)) == ((2, 3), 2, 6, 12, 2)
    assert array.dtype is kp.i16 and array.device is device and isinstance(array, kp.Array)
    assert repr(array) == f"<kp.Array of i16, shape (2, 3), on {device}>"


def test_slicing_is_numpys(device):
    data = counting(4, 5, 6, dtype=np.int16)
    array = kp.asarray(data, device=device)
    s = np.s_
    for index in (s[1], s[-1, 2], s[1, 2, 3], s[::-1], s[..., ::-2], s[1:3, None, 4:0:-3], s[9:], s[:, 2:2], s[()]):
        assert_same(array[index].numpy(), np.asarray(data[index]), str(index))
    assert_same(array[1:].T[::2, 1][np.int64(2)].numpy(), data[1:].T[::2, 1][2])
    assert [row.shape for row in array] == [(5, 6)] * 4


@pytest.mark.parametrize("index", [4, -5, (0, 0), [0, 1], np.array([0]), True, 0.5], ids=str)
def test_a_bad_or_advanced_index_is_refused(index):
    with pytest.raises(IndexError):
        kp.zeros(4, device="reference")[index]


def test_data_is_copied_in_and_out(device):
    data = ints(1, 2, 3)
    array = kp.asarray(data, device=device)
    data[0] = 7
    array.numpy()[1] = 7
    assert_same(array.numpy(), [1, 2, 3])


def test_any_layout_can_be_uploaded(device):
    data = counting(3, 4)
    for view in (data.T, data[::-1, 1::2], np.broadcast_to(data[0], (2, 4)), data.astype(">i4"), data[1, 2, ...]):
        assert_same(kp.asarray(view, device=device).numpy(), view.astype(np.int32))


def test_zeros_are_zero_in_memory_that_was_used_before(device):
    for count in (1, 7, 1001):
        kp.asarray(np.full(count, 255, np.uint8), device=device).numpy()
        assert_same(kp.zeros(count, kp.u8, device).numpy(), [0] * count)


def test_memory_is_pooled_but_a_view_keeps_its_own(device):
    def memory_of(array):
        # CuPy frees a block only once nothing holds its pointer object.
        return array._storage.address if device == "cuda" else array._storage.memory

    first = memory_of(kp.empty(123_456, kp.f32, device))
    device.synchronize()
    again = memory_of(kp.empty(123_456, kp.f32, device))
    assert again == first if device == "cuda" else again is first
    view = kp.asarray(counting(123_456), device=device)[-2:]
    other = kp.zeros(123_456, kp.i32, device)
    assert_same(view.numpy(), [123_454, 123_455])
    assert not other.numpy().any()


def test_asarray_moves_and_converts_only_when_it_has_to(device):
    array = kp.asarray([1.5, -2.5], device=device)
    assert kp.asarray(array) is kp.asarray(array, kp.f32, device.name) is array
    converted, moved = kp.asarray(array, kp.i8), kp.asarray(array[::-1], device="reference")
    assert (converted.device, converted.dtype, moved.device) == (device, kp.i8, "reference")
    assert (converted.numpy().tolist(), moved.numpy().tolist()) == ([1, -2], [-2.5, 1.5])


def test_pickling(device):
    copy = pickle.loads(pickle.dumps(kp.asarray(counting(4), device=device)[::2]))
    assert copy.device is device
    assert_same(copy.numpy(), [0, 2])


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1, 2], kp.i32),
        ([1, 2**31], kp.i64),
        ([1, 2**63 + 1], kp.u64),
        ([2**70, 0.5], kp.f32),
        ([[1, 2.5]], kp.f32),
        ([True], kp.bool),
        ([], kp.f32),
        (3, kp.i32),
        (np.float64(3), kp.f64),
        (np.arange(2), kp.i64),
    ],
    ids=str,
)
def test_python_numbers_get_32_bits_and_numpy_values_keep_their_type(data, dtype):
    assert_same(kp.asarray(data, device="reference").numpy(), np.array(data, dtype))


def test_the_defaults_are_f32_on_the_cpu():
    for array in (kp.empty(2), kp.zeros(2), kp.asarray([1.0])):
        assert (array.dtype, array.device) == (kp.f32, "cpu")


@pytest.mark.parametrize(
    ("data", "dtype", "error"),
    [
        (["a"], None, TypeError),
        ([None], kp.f32, TypeError),
        ([1j], kp.f32, TypeError),
        (np.ma.array([1], mask=[True]), None, TypeError),
        ([1], "datetime64[s]", TypeError),
        ([300], kp.u8, OverflowError),
        ([-1, 2**63], None, OverflowError),
        ([[1], [1, 2]], None, ValueError),
    ],
    ids=str,
)
def test_data_that_an_array_cannot_hold_is_refused(data, dtype, error):
    with pytest.raises(error):
        kp.asarray(data, dtype, "reference")


@pytest.mark.parametrize(
    ("shape", "error"), [(-1, ValueError), ((2, -1), ValueError), (2.5, TypeError), ((0, 2**70), ValueError)], ids=str
)
def test_a_bad_shape_is_refused(shape, error):
    with pytest.raises(error):
        kp.zeros(shape, device="reference")


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.reshape(6, -1),
        lambda x: x.transpose(1, -1, 0).reshape((12, 2)),
        lambda x: x[::-1, :, 1::2].reshape(2, 6).transpose(),
        lambda x: x[1, 2, 3, ...].reshape(1, 1).reshape(()),
    ],
)
def test_reshaped_and_transposed_views_are_numpys(device, view):
    data = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    array = view(kp.asarray(data, device=device))
    assert_same(array.numpy(), view(data))
    assert array.strides == view(data).strides


@pytest.mark.parametrize("view", [lambda x: x.reshape(4), lambda x: x.transpose(0, 0)])
def test_a_view_that_cannot_exist_is_refused(view):
    with pytest.raises(ValueError):
        view(kp.zeros((2, 3)))


def test_comparisons_and_conversions_have_numpy_s_meaning(device):
    x, same = (kp.asarray([[0.0, 2.5, np.nan]], device=device) for _ in range(2))
    assert_same(x == same, [[True, True, False]])
    assert_same(x != x, [[False, False, True]])
    assert_same(np.float32(2.5) == x, [[False, True, False]])
    assert_same(x != [0, 1, 2], [[False, True, True]])
    assert kp.lib.max(x[0, :1]) == 0
    assert (bool(x[0, 0]), bool(x[0, 1]), int(x[0, 1]), float(x[0, 1])) == (False, True, 2, 2.5)
    assert 2.5 in x[0]
    for convert, error in ((bool, ValueError), (int, TypeError), (float, TypeError)):
        with pytest.raises(error):
            convert(x)
    assert {x: 1, same: 2}[same] == 2


def test_a_python_float_beyond_f32_does_not_become_infinite():
    with pytest.raises(OverflowError, match=r"1e\+300 is too large for f32.*kp.f64"):
        kp.asarray([1.0, 1e300])
    assert kp.asarray([1e300], kp.f64).numpy() == 1e300
    assert kp.asarray([float("inf")]).numpy() == np.inf
