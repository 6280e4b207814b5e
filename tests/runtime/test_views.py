"""Views of one allocation, and objects that stand for arrays, on the general path and on the fast path."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.testing import check_parity
from tests.support.values import assert_same, counting


def difference(a, b, out):
    i = kp.global_id()
    out[i] = a[i] - b[i]


def allow_only_shortcuts(monkeypatch):
    monkeypatch.setattr(kp.Kernel, "_read_arguments", None)


class Holder:
    def __init__(self, array):
        self.array, self.writes = array, 0

    def __kernelpy_array__(self, written):
        self.writes += written
        return self.array


@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [((3, 2), (8, -8), 8), ((4, 3), (4, 4), -8), ((2, 5), (0, 8), 4), ((), (), 36), ((1, 2), (2**70, 4), 0)],
)
def test_as_strided_agrees_with_numpy(device, shape, strides, offset):
    view = kp.asarray(counting(12), device=device)[2:].as_strided(shape, strides, offset)
    assert view.offset == 8 + offset
    assert_same(view, np.ndarray(shape, np.int32, counting(12), 8 + offset, view.strides))
    assert all(ours == given for n, ours, given in zip(shape, view.strides, strides, strict=True) if n > 1)


def test_as_strided_stays_inside_the_allocation():
    x = kp.zeros(12, kp.i32)[2:]
    for arguments, message in [
        (((11,), (4,)), "bytes 8 to 52 of an allocation that has 48"),
        (((2,), (-12,)), "bytes -4 to 12"),
        (((), (), 40), "bytes 48 to 52"),
        (((2,), (2**70,)), "outside any allocation"),
        (((2,), (6,)), "multiples of 4"),
        (((2,), (4,), 2), "multiples of 4"),
        (((2,), (4, 4)), "differ in length"),
        (((-1,), (4,)), "cannot have the shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            x.as_strided(*arguments)
    assert x.as_strided((0, 99), (4, 4), 400).numpy().shape == (0, 99)


@pytest.mark.parametrize(
    "view", [kp.empty, kp.zeros(2).reshape, lambda n: kp.zeros(4)[:n], lambda n: kp.zeros(4).as_strided((n,), (4,))]
)
def test_a_float_is_refused_though_an_equal_integer_was_seen(view):
    assert view(2).shape == (2,)
    with pytest.raises(TypeError, match="integer"):
        view(2.0)


def test_views_of_one_allocation_take_a_shortcut(device, monkeypatch):
    kernel, data = kp.kernel(difference), counting(24) ** 2
    for _ in range(2):
        x, out = kp.asarray(data, device=device), kp.zeros(8, kp.i32, device)
        kernel[8](x[1:], x[:-1], out)
        assert_same(out, np.diff(data)[:8])
        kernel[8](x[::3], x[1::3], x[2::3])
        assert_same(x[2::3], data[::3] - data[1::3])
        kernel[8](x[:8], out, x[:8])
        assert_same(x[:2], [-1, -2])
        allow_only_shortcuts(monkeypatch)


def test_a_shortcut_for_views_refuses_a_bad_write(device):
    kernel, x, y = kp.kernel(difference), kp.zeros(24, kp.i32, device), kp.zeros(24, kp.i32, device)
    for _ in range(2):
        kernel[4](x[::3], x[1::3], x[2::3])
        kernel[4](x[::3], x[1::3], y[2::3])
    for out, message in [
        (x[3::3], "overlaps a"),
        (x[4::6], "overlaps b"),
        (y.as_strided((4,), (0,)), "more than once"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernel[4](x[::3], x[1::3], out)


def test_a_kernel_keeps_a_shortcut_for_each_of_many_constants(monkeypatch):
    @kp.kernel
    def fill(value: kp.Const, out):
        out[0] = value

    out = kp.zeros(1, kp.i32, "reference")
    for _ in range(2):
        for value in range(1000, 1020):
            fill[1](value, out)
            assert out.numpy()[0] == value
        allow_only_shortcuts(monkeypatch)


def test_an_object_that_stands_for_an_array_hears_of_each_write(device, monkeypatch):
    kernel = kp.kernel(difference)
    a, b = (Holder(kp.asarray(counting(2) * n, device=device)) for n in (10, 1))
    same_as_a = Holder(a.array)
    for _ in range(3):
        kernel[2](a, b, same_as_a)
        allow_only_shortcuts(monkeypatch)
    assert (a.writes, b.writes, same_as_a.writes) == (0, 0, 3)
    assert kp.asarray(a) is a.array
    assert_same(a.array, [0, 7])


def test_such_an_object_works_wherever_an_array_does():
    kernel = kp.kernel(difference)
    a, b, out = (Holder(kp.asarray(counting(2) * n)) for n in (10, 1, 0))
    assert kernel.source("ir", a, b, out) == kernel.source("ir", a.array, b.array, out.array)
    assert check_parity(kernel, 2, (a, b, out), devices="cpu") == {"cpu": 2}
    tuned = kp.autotune(workgroup=[1, 2], expected=lambda a, b, out: np.subtract(a, b, out))(kernel)
    tuned[2](a, b, out)
    assert (a.writes, out.writes, out.array.numpy().tolist()) == (0, 1, [0, 9])
    with pytest.raises(TypeError, match=r"Holder.__kernelpy_array__ gave list"):
        kernel[2](a, b, Holder([1]))
    with pytest.raises(TypeError, match=r"argument out .* but got type"):
        kernel[2](a, b, Holder)
    with pytest.raises(kp.CompileError, match="an array that the kernel captures"):
        kp.kernel_from_source("def k(out): out[0] = a[0]", {"a": a})[1](out)
