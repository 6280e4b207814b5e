"""A repeated launch takes the fast path, which must make every check that the first launch does."""

import itertools
import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import kernelpy as kp
from kernelpy.runtime.launch import dispatch
from tests.support.devices import only_on, require
from tests.support.values import DTYPES, assert_same, counting, floats, ints


def add(n, x, out):
    i = kp.global_id()
    out[i] = x[i] + n


@pytest.fixture(autouse=True, params=["python", "native"])
def launcher(request, monkeypatch):
    """For "native", each plan is compiled after one launch, so that the next call meets the machine code."""
    if request.param == "native":
        monkeypatch.setattr(dispatch, "COMPILE_AFTER", 1)
        monkeypatch.setattr(dispatch.Dispatcher, "_start_compiling", dispatch.Dispatcher._compile)


@pytest.fixture
def warm(device):
    """A kernel whose launchers for plain calls on host and device arrays are in place."""
    kernel = kp.kernel(add)
    for _ in range(2):
        kernel[4](1, counting(4), counting(4), device=device)
        kernel[4](1, kp.zeros(4, kp.i32, device), kp.zeros(4, kp.i32, device), device=device)
    return kernel


def read_only(x):
    x.flags.writeable = False
    return x


def test_bad_writes_are_refused(device, warm):
    x, on_device = counting(8), kp.asarray(counting(8), device=device)
    launches = device.launches
    for source, out, message in [
        (x[:4], x[3:7], "overlaps x"),
        (x[1:5], x[:4], "overlaps x"),
        (x[:4], x[:5], "overlaps x"),
        (x[:4], x[3::-1], "overlaps x"),
        (x[:4].view(np.int16), x[:4], "overlaps x"),
        (on_device[:4], on_device[3:7], "overlaps x"),
        (on_device[:4], on_device, "overlaps x"),
        (counting(4), read_only(x[:4]), "read-only"),
        (x, read_only(x[:]), "read-only"),
        (counting(4), np.frombuffer(bytes(16), np.int32), "read-only"),
        (counting(4), as_strided(x, (4,), (0,)), "more than once"),
        (counting(4), as_strided(x, (4,), (2,)), "more than once"),
    ]:
        with pytest.raises(ValueError, match=message):
            warm[4](1, source, out, device=device)
    assert device.launches == launches
    assert_same(x, counting(8))
    assert_same(on_device, counting(8))


def test_an_array_that_changes_between_launches_is_read_again(device, warm):
    x, out = counting(4), counting(4)
    warm[4](1, x, out, device=device)
    x[0] = 50
    out.resize(4000, refcheck=False)
    warm[4](1, x, out, device=device)
    assert_same(out[:5], [51, 2, 3, 4, 0])
    with pytest.raises(ValueError, match="read-only"):
        warm[4](1, x, read_only(out), device=device)


def test_a_read_only_view_may_be_read_while_its_array_is_written(device, warm):
    x = counting(4)
    warm[4](1, read_only(x[:]), x, device=device)
    assert_same(x, [1, 2, 3, 4])


def test_other_arrays_get_their_own_code(device, warm):
    base = counting(8) - 3
    unaligned = np.frombuffer(b"\0" + base.tobytes(), np.int32, offset=1)
    on_device = kp.asarray(base, device=device)
    others = [base.astype(np.int8), base[::2], base[::-1], base.astype(">i4"), unaligned, base.view(np.recarray)]
    for x in [base, *others, on_device, on_device[1:], on_device[::2], kp.asarray(base, kp.i8, device)] * 2:
        for out in (counting(4), kp.zeros(4, kp.i32, device)):
            warm[4](1, x, out, device=device)
            assert_same(out, (np.asarray(x)[:4] + 1).tolist())
    with pytest.raises(kp.CompileError, match="does not fit a single element"):
        warm[4](1, counting(4, 1), counting(4), device=device)
    with pytest.raises(TypeError, match="mask"):
        warm[4](1, np.ma.array(counting(4)), counting(4), device=device)


def test_other_scalars_get_their_own_code(device):
    require(device, kp.i64)
    kernel, out = kp.kernel(add), np.zeros(1, np.int64)
    wrapping = [(1, -(2**31)), (2**31, 2**32 - 1), (2**31 - 1, -2), (-(2**31) - 1, -2), (-(2**31), -1)]
    for n, expected in [*wrapping, (True, -(2**31)), (np.int64(1), 2**31), (np.int8(-1), 2**31 - 2)] * 2:
        kernel[1](n, ints(2**31 - 1), out, device=device)
        assert out[0] == expected, repr(n)
    with pytest.raises(OverflowError):
        kernel[1](2**63, ints(0), out, device=device)
    with pytest.raises(kp.CompileError, match="cast"):
        kernel[1](1.0, ints(0), out, device=device)


@only_on("reference", "cpu")
def test_scalars_are_packed_alike_on_both_paths(device):
    @kp.kernel
    def store(value, out):
        out[0] = value

    numpy_scalars = [np.array(-1.5 if dtype.is_float else -2).astype(dtype)[()] for dtype in DTYPES]
    for value in [0.1, -0.0, math.inf, math.nan, 1e-45, 3.4028235e38, *numpy_scalars]:
        for _ in range(3):
            out = np.zeros(1, getattr(value, "dtype", np.float32))
            store[1](value, out, device=device)
            assert_same(out, [value], repr(value))
    for value in (1e39, 1e-60):
        with pytest.raises(OverflowError):
            store[1](value, floats(0), device=device)


def test_passing_one_array_twice_and_then_two_arrays(device):
    @kp.kernel
    def digits(a, b, out):
        out[0] = 10 * a[0] + b[0]

    for a, b in [(ints(1), ints(2)), (kp.asarray([1], device=device), kp.asarray([2], device=device))]:
        out, seen = kp.zeros(1, kp.i32, device), []
        for second in (a, a, b, b, a):
            digits[1](a, second, out)
            seen.append(out.numpy().item())
        assert seen == [11, 11, 12, 12, 11]


def test_other_grids(device, warm):
    for grid, count in [(0, 0), ((3,), 3), ([2], 2), (np.int32(1), 1), ((3, 1), 3), ((2, 0), 0)]:
        out = np.zeros(4, np.int32)
        warm[grid](1, np.zeros(4, np.int32), out, device=device)
        assert_same(out, [1] * count + [0] * (4 - count), str(grid))
    with pytest.raises(IndexError):
        warm[5](1, counting(4), counting(4), device=device)


def test_one_specialisation_serves_every_size_and_value(device, monkeypatch):
    compiled, compile_ = [], device._compile
    monkeypatch.setattr(device, "_compile", lambda translation: compiled.append(1) or compile_(translation))
    kernel = kp.kernel(add)
    for size in (8, 1, 0, 3, 1000):
        kernel[size](size, counting(size), counting(size), device=device)
    assert len(compiled) == 1
    for _ in range(2):
        kernel[1](1, floats(1), floats(1), device=device)
        kernel[1](1, ints(1), ints(1), device=device)
    assert len(compiled) == 2


def test_a_plain_repeated_call_skips_the_general_path(device, warm, monkeypatch):
    monkeypatch.setattr(warm, "_read_arguments", None)
    out = kp.zeros(9, kp.i32, device)
    warm[9](5, kp.zeros(9, kp.i32, device), out, device=device)
    assert_same(out, [5] * 9)


def test_more_kinds_of_call_than_there_are_launchers():
    @kp.kernel
    def store(value: kp.Const, out):
        out[0] = value

    out = ints(0)
    for value in [*range(40)] * 2:
        store[1](value, out, device="reference")
        assert out[0] == value


def test_views_launched_in_turn_each_keep_their_own_geometry(device):
    @kp.kernel
    def copy_cells(x, out):
        i, j = kp.global_id(0), kp.global_id(1)
        out[i, j] = x[i, j]

    views = [lambda a: a[:4, 1:5], lambda a: a[::2, ::2], lambda a: a[7:3:-1, ::-2], lambda a: a[:4, :4].T]
    source = np.arange(64, dtype=np.float32).reshape(8, 8)
    for read, write in 2 * list(itertools.product(views, repeat=2)):
        out, expected = np.zeros((2, 8, 8), np.float32)
        copy_cells[4, 4](read(source), write(out), device=device)
        write(expected)[...] = read(source)
        assert_same(out, expected)

    repeating = np.lib.stride_tricks.as_strided(out, (4, 4), (8, 8))
    frozen = out[::2, ::2]
    frozen.flags.writeable = False
    for x, bad, reason in [
        (source[::2, ::2], repeating, "more than once"),
        (source[::2, ::2], frozen, "read-only"),
        (source[::2, ::2], source[6::-2, ::2], "overlaps x"),
    ]:
        with pytest.raises(ValueError, match=reason):
            copy_cells[4, 4](x, bad, device=device)
