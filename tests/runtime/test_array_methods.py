"""What a `kp.Array` does without going through NumPy."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on, require
from tests.support.values import assert_same

DATA = np.arange(12, dtype=np.float32).reshape(3, 4) - 2.5


@pytest.mark.parametrize(
    ("index", "value"),
    [
        (np.s_[1], lambda x: 7),
        (np.s_[1, -1], lambda x: x[0, 0]),
        (np.s_[:, ::-2], lambda x: [1, 2]),
        (np.s_[...], lambda x: np.float64([[[1], [2], [3]]])),
        (np.s_[1:], lambda x: x[:-1]),
        (np.s_[:, :3], lambda x: x[:, 1:].T),
        (np.s_[:0], lambda x: x[0]),
    ],
)
def test_an_assignment_is_numpys(device, index, value):
    x, expected = kp.asarray(DATA, device=device), DATA.copy()
    x[index], expected[index] = value(x), value(expected)
    assert_same(x.numpy(), expected)


def test_copies_and_casts_have_memory_of_their_own(device):
    x = kp.asarray(DATA, device=device)
    results = [x.copy(), x.T.copy(), x.astype(kp.i32), x.T.reshape(-1), x.reshape(2, 6, copy=True)]
    views = [x.reshape(2, 6), x.astype(kp.f32, copy=False)]
    x.fill(1)
    expected = [DATA, DATA.T, DATA.astype(np.int32), DATA.T.reshape(-1), DATA.reshape(2, 6)]
    for result, wanted in zip(results, expected, strict=True):
        assert result.device is device
        assert_same(result.numpy(), wanted)
    assert all((view == 1).all() for view in views)


def test_items_are_pythons_numbers():
    x = kp.asarray(DATA)
    found = [x.item(-1), x.T.item(1), x.item(1, 2), x.item((2, 0)), x[1:2, :1].item(), x[0].item(1), x[0, 0].item(0)]
    assert [(type(number), number) for number in found] == [(float, n) for n in (8.5, 1.5, 3.5, 5.5, 1.5, -1.5, -2.5)]
    assert x.tolist() == DATA.tolist()


def test_new_arrays_take_their_dtype_and_device_from_what_they_are_given(device):
    x = kp.asarray(DATA, device=device).T
    made = {
        (1, kp.f32): [kp.ones((4, 3), device=device), kp.ones_like(x), kp.ones_like(DATA.T, device=device)],
        (0, kp.i32): [kp.zeros_like(x, kp.i32), kp.full((4, 3), 0, device=device)],
        (2.5, kp.f32): [kp.full((4, 3), 2.5, device=device), kp.full_like(x, 2.5), kp.full((4, 3), x[1, 1])],
        (True, kp.bool): [kp.full((4, 3), True, device=device)],
    }
    for (value, dtype), arrays in made.items():
        assert {(each.device, each.dtype, each.shape) for each in arrays} == {(device, dtype, (4, 3))}
        assert all((each == value).all() for each in arrays)
    assert (kp.empty_like(x).device, kp.empty_like(x).strides, kp.empty_like(DATA).device) == (device, (12, 4), "cpu")


@only_on("cpu", "cuda")
def test_a_number_keeps_its_digits(device):
    require(device, kp.f64)
    numbers = {kp.f64: 0.1, kp.u64: 2**64 - 1, kp.c128: 0.1 + 0.2j}
    assert {dtype: kp.full((), number, dtype, device).item() for dtype, number in numbers.items()} == numbers


def test_nothing_passes_through_the_host(device):
    x = kp.asarray(DATA, device=device)
    with kp.capture(device) as graph:
        x[1:] = x[:-1]
        x[0].fill(3)
        result = x.T.reshape(-1).astype(kp.i32)
    graph.replay()
    assert result.tolist()[:3] == [3, -2, 1]


def read_only():
    return kp.from_dlpack(np.broadcast_to(np.float32(0), 3))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: x.__setitem__(0, [1, 2]), ValueError, r"cannot broadcast an array of shape \(2,\)"),
        (lambda x: x.__setitem__(0, x), ValueError, "cannot broadcast"),
        (lambda x: x.__setitem__([0, 1], 0), IndexError, "integers, slices"),
        (lambda x: x.__setitem__(0, kp.zeros(4, device="reference")), ValueError, "move it with kp.asarray"),
        (lambda x: x.__setitem__(0, kp.zeros(4, kp.c64)), TypeError, "imaginary part"),
        (lambda x: x.as_strided((2,), (0,)).fill(0), ValueError, "more than once"),
        (lambda x: read_only().fill(0), ValueError, "read-only"),
        (lambda x: x.fill([1, 2, 3, 4]), ValueError, "one number"),
        (lambda x: x.astype(kp.u8).fill(256), OverflowError, "256"),
        (lambda x: x.item(), ValueError, "no one element"),
        (lambda x: x.item(12), IndexError, "out of range"),
        (lambda x: x.T.reshape(12, copy=False), ValueError, "copy"),
    ],
)
def test_misuse_is_an_error_and_writes_nothing(action, error, message):
    with pytest.raises(error, match=message):
        action(x := kp.asarray(DATA))
    assert_same(x.numpy(), DATA)
