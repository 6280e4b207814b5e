"""A native launcher must do just what the Python launcher of its plan does."""

import gc
import itertools
import sys
import threading
import types
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from kernelpy.runtime.launch import dispatch, layouts
from tests.support.devices import only_on
from tests.support.launchers import is_native, launchers, python_calls, warm_up
from tests.support.pytorch import torch
from tests.support.values import assert_same, counting, floats, ints

pytestmark = [only_on("cpu"), pytest.mark.usefixtures("device")]


def add(n, x, out):
    i = kp.global_id()
    out[i] = x[i] + n


@pytest.mark.parametrize("make", [np.asarray, kp.asarray])
def test_one_launcher_serves_other_sizes_values_and_addresses(make):
    kernel = warm_up(kp.kernel(add), 4, 1, make(counting(4)), make(counting(4)))
    for size, n in [(1, -5), (9, 2**31 - 10), (300, 0)]:
        for x, out in itertools.permutations([make(counting(size)), make(counting(size))]):
            expected = np.array(x) + np.int32(n)
            assert is_native(kernel, size, n, x, out)
            assert_same(out, expected)


def test_grids_workgroups_constants_and_strides():
    @kp.kernel(workgroup=(2, 4))
    def scale(x, out, factor: kp.Const = 2):
        i, j = kp.global_id(0), kp.global_id(1)
        if i < out.shape[0] and j < out.shape[1]:
            out[i, j] = factor * x[i, j] + kp.grid_size(1)

    source = counting(12, 20)
    warm_up(scale, (3, 5), source[::-2, ::3], counting(3, 5), factor=3, device="cpu")
    x, out = source[::-1, 1::2], counting(5, 9)
    assert is_native(scale, (5, 9), x, out, factor=3, device="cpu")
    assert_same(out, 3 * x[:5, :9] + 12)
    assert not is_native(scale, (5, 9), x, out, device="cpu")
    assert_same(out, 2 * x[:5, :9] + 12)


@pytest.mark.parametrize(
    "values",
    [
        (0.1, -0.0, 1e-45, 3.4028234e38, -7.5),
        (True, False),
        (np.True_, np.False_),
        *(np.array([1, -1, 100]).astype(kind) for kind in ("i1", "u2", "i4", "u4", "i8", "u8", "f4", "f8")),
        np.array([1, np.inf, -np.inf, np.nan], "f4"),
    ],
    ids=lambda values: type(values[0]).__name__,
)
def test_scalars_arrive_whole(values):
    @kp.kernel
    def store(value, out):
        out[0] = value

    out = np.zeros(1, getattr(values[0], "dtype", np.float32))
    warm_up(store, 1, values[0], out)
    for value in values:
        store[1](value, out)
        assert_same(out, [value], repr(value))


def test_a_grid_whose_size_wraps_is_refused():
    @kp.kernel
    def touch(out):
        out[kp.global_id(0), kp.global_id(1)] = 1

    warm_up(touch, (2, 2), counting(2, 2))
    for grid in [(2**32, 2**32), (2**64 + 1, 1), (-1, -1)]:
        with pytest.raises((ValueError, OverflowError, kp.CompileError, kp.DeviceError)):
            touch[grid](counting(2, 2))


def test_a_large_grid_goes_to_the_thread_pool():
    kernel, n = warm_up(kp.kernel(add), 4, 1, counting(4), counting(4)), 2_000_000
    x, out = counting(n), counting(n)
    assert ("run" in python_calls(lambda: kernel[n](1, x, out))) == (kp.device("cpu").capabilities.cores > 1)
    assert_same(out, counting(n) + 1)


def test_a_call_by_position_runs_no_python_and_any_other_is_bound_as_before():
    x, out = counting(4), counting(4)
    kernel = warm_up(kp.kernel(add), 4, 1, x, out)
    assert python_calls(lambda: kernel[4](2, x, out)) == []
    assert_same(out, x + 2)
    kernel[4](3, out=out, x=x)
    assert_same(out, x + 3)
    kernel[4](np.int8(4), x, out)
    assert_same(out, x + 4)
    assert python_calls(lambda: kernel[4](2, x, out)) == []
    for arguments, cause in [((1, x), "missing .* 'out'"), ((1, x, out, None), "positional")]:
        with pytest.raises(TypeError, match=cause):
            kernel[4](*arguments)
    with pytest.raises(TypeError, match="grid"):
        kernel[None](1, x, out)


def test_a_launch_that_was_bound_early_needs_no_dispatch_key():
    x, out = counting(4), counting(4)
    early = (kernel := kp.kernel(add))[4]
    warm_up(kernel, 4, 1, x, out)
    assert "_kind" not in python_calls(lambda: early(2, x, out))
    assert_same(out, x + 2)
    assert "_kind" in python_calls(lambda: early(np.int8(3), x, out))
    assert_same(out, x + 3)


def test_a_keyword_is_not_taken_by_position():
    @kp.kernel
    def fill(out, *, value):
        out[0] = value

    warm_up(fill, 1, out := ints(0), value=1)
    with pytest.raises(TypeError, match="positional"):
        fill[1](out, 2)


@pytest.mark.parametrize("change", ["A = 8", "settings.a = 8", "items[0] = 8", "abs = eight"])
def test_what_the_kernel_read_is_read_again(change):
    text = "def eight(x):\n    return 8\n@kernel\ndef f(out):\n    out[0] = A + settings.a + items[0] + abs(1)"
    kernel = kp.kernel_from_source(text, {"A": 1, "settings": types.SimpleNamespace(a=1), "items": [1]})
    out, scope = ints(0), kernel.python_function.__globals__
    warm_up(kernel, 1, out)
    exec(change, scope)
    kernel[1](out)
    assert out[0] == 11


def test_a_deleted_global_is_a_compile_error():
    kernel = kp.kernel_from_source("@kernel\ndef f(out):\n    out[0] = A", {"A": 1})
    warm_up(kernel, 1, ints(0))
    del kernel.python_function.__globals__["A"]
    with pytest.raises(kp.CompileError, match="A"):
        kernel[1](ints(0))


def test_errors_and_prints_get_out(capsys):
    @kp.kernel
    def pick(x, at):
        if x[at]:
            print("found", x[at])

    warm_up(pick, 1, ints(0, 7), 0)
    with pytest.raises(IndexError, match="5"):
        pick[1](ints(0, 7), 5)
    assert is_native(pick, 1, ints(0, 7), 1)
    assert capsys.readouterr().out == "found 7\n"


def test_a_capture_sees_the_launch():
    x = kp.zeros(4, kp.i32)
    kernel = warm_up(kp.kernel(add), 4, 0, x, x)
    with kp.capture("cpu") as graph:
        kernel[4](1, x, x)
    assert_same(x, [0] * 4)
    graph.replay()
    assert_same(x, [1] * 4)


def test_it_keeps_no_argument_and_goes_with_its_kernel():
    x, out, n = kp.asarray(floats(1, 2)), floats(0, 0), 1.5
    counts = [sys.getrefcount(thing) for thing in (n, out)]
    kernel = warm_up(kp.kernel(add), 2, n, x, out)
    assert [sys.getrefcount(thing) for thing in (n, out)] == counts
    storage, compiled = weakref.ref(x._storage), weakref.ref(launchers(kernel)[0].native)
    del x
    assert storage() is None
    del kernel
    gc.collect()
    assert compiled() is None


def test_other_threads_run_during_a_launch():
    @kp.kernel
    def wait_for(flag, iterations):
        for _ in range(iterations):
            if kp.atomic_add(flag, 0, 0):
                flag[1] = 1
                break

    flag = ints(0, 0)
    warm_up(wait_for, 1, flag, 0)
    setter = threading.Timer(0.05, flag.__setitem__, (0, 1))
    setter.start()
    assert is_native(wait_for, 1, flag, 2**31 - 1)
    setter.join()
    assert flag[1] == 1


@pytest.mark.parametrize("make", [T.asarray, lambda x: torch.from_numpy(x)], ids=["tensor", "torch"])
def test_tensors_have_native_launchers(make):
    kernel = warm_up(kp.kernel(add), 4, 1, make(counting(4)), make(counting(4)))
    x, out = make(counting(9)), make(counting(9))
    assert is_native(kernel, 9, 5, x, out)
    assert_same(out.numpy(), counting(9) + 5)
    with pytest.raises(ValueError, match="overlaps x"):
        kernel[4](1, out[:4], out[1:5])


def test_a_wrapper_hears_of_a_write_once_and_may_refuse_it():
    class Wrapper:
        def __kernelpy_array__(self, written):
            heard.append(written)
            if written and refuses:
                raise PermissionError
            return out

    x, out, heard, refuses = kp.asarray(counting(4)), kp.zeros(4, kp.i32), [], False
    kernel = warm_up(kp.kernel(add), 4, 1, x, Wrapper())
    heard.clear()
    references = sys.getrefcount(out)
    assert is_native(kernel, 4, 2, x, Wrapper())
    assert heard == [False, True]
    refuses = True
    with pytest.raises(PermissionError):
        kernel[4](3, x, Wrapper())
    assert sys.getrefcount(out) == references
    assert_same(out, counting(4) + 2)


def test_structs_vectors_and_any_number_of_arguments_need_no_python():
    class Scaled(NamedTuple):
        by: kp.mat2
        x: kp.Array

    @kp.kernel
    def total(out, *terms):
        out[0] = sum(term.by[1, 0] * term.x[0] for term in terms)

    out, term = floats(0), Scaled(kp.mat2(1.0, 2.0, 3.0, 4.0), floats(5))
    warm_up(total, 1, out, term, term._replace(x=floats(1)))
    other = Scaled(kp.mat2(0.0, 0.0, 7.0, 0.0), floats(2))
    assert python_calls(lambda: total[1](out, term, other)) == []
    assert out[0] == 29
    total[1](out, other)
    assert out[0] == 14


@pytest.mark.parametrize(("field", "offset"), [("data", 32), ("ndim", 0), ("shape", 24), ("flags", 4096)])
def test_the_python_launcher_takes_over_if_objects_are_not_laid_out_as_expected(monkeypatch, request, field, offset):
    monkeypatch.setitem(layouts._NUMPY, field, offset)
    request.addfinalizer(layouts.layouts.cache_clear)
    layouts.layouts.cache_clear()
    kernel, x, out = kp.kernel(add), counting(8), counting(4)
    for n in range(dispatch.COMPILE_AFTER + 3):
        kernel[4](n, x[::2], out)
    (launcher,) = launchers(kernel)
    assert (launcher.native, launcher.python_launches) == (None, dispatch.COMPILE_AFTER + 2)
    assert_same(out, x[::2] + n)
