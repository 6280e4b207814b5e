"""A hot shortcut on the CPU is machine code, which must do just what its Python does."""

import gc
import itertools
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.heating import heat, is_native, python_calls, tier
from tests.support.values import assert_same, counting, floats, ints

pytestmark = [only_on("cpu"), pytest.mark.usefixtures("device")]


def add(n, x, out):
    i = kp.global_id()
    out[i] = x[i] + n


@pytest.mark.parametrize("make", [np.asarray, kp.asarray])
def test_one_trace_serves_other_sizes_values_and_addresses(make):
    kernel = heat(kp.kernel(add), 4, 1, make(counting(4)), make(counting(4)))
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
    heat(scale, (3, 5), source[::-2, ::3], counting(3, 5), factor=3, device="cpu")
    x, out = source[::-1, 1::2], counting(5, 9)
    assert is_native(scale, (5, 9), x, out, factor=3, device="cpu")
    assert_same(out, 3 * x[:5, :9] + 12)
    assert not is_native(scale, (5, 9), x, out, device="cpu")
    assert_same(out, 2 * x[:5, :9] + 12)


@pytest.mark.parametrize(
    "values",
    [
        (0.1, -0.0, 1e-45, 1e-60, 3.4028234e38, -7.5),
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
    heat(store, 1, values[0], out)
    for value in values:
        store[1](value, out)
        assert_same(out, [value], repr(value))


def test_a_grid_whose_size_wraps_is_refused():
    @kp.kernel
    def touch(out):
        out[kp.global_id(0), kp.global_id(1)] = 1

    heat(touch, (2, 2), counting(2, 2))
    for grid in [(2**32, 2**32), (2**64 + 1, 1), (-1, -1)]:
        with pytest.raises((ValueError, OverflowError, kp.CompileError, kp.DeviceError)):
            touch[grid](counting(2, 2))


def test_a_large_grid_goes_to_the_thread_pool():
    kernel, n = heat(kp.kernel(add), 4, 1, counting(4), counting(4)), 2_000_000
    x, out = counting(n), counting(n)
    assert ("run" in python_calls(lambda: kernel[n](1, x, out))) == (kp.device("cpu").capabilities.cores > 1)
    assert_same(out, counting(n) + 1)


def test_a_call_by_position_runs_no_python_and_any_other_is_bound_as_before():
    x, out = counting(4), counting(4)
    kernel = heat(kp.kernel(add), 4, 1, x, out)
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


def test_a_launch_that_was_bound_early_finds_no_route():
    x, out = counting(4), counting(4)
    early = (kernel := kp.kernel(add))[4]
    heat(kernel, 4, 1, x, out)
    assert "_kind" not in python_calls(lambda: early(2, x, out))
    assert_same(out, x + 2)
    assert "_kind" in python_calls(lambda: early(np.int8(3), x, out))
    assert_same(out, x + 3)


def test_a_keyword_is_not_taken_by_position():
    @kp.kernel
    def fill(out, *, value):
        out[0] = value

    heat(fill, 1, out := ints(0), value=1)
    with pytest.raises(TypeError, match="positional"):
        fill[1](out, 2)


@pytest.mark.parametrize("change", ["A = 8", "settings.a = 8", "items[0] = 8", "abs = eight"])
def test_what_the_kernel_read_is_read_again(change):
    text = "def eight(x):\n    return 8\n@kernel\ndef f(out):\n    out[0] = A + settings.a + items[0] + abs(1)"
    kernel = kp.kernel_from_source(text, {"A": 1, "settings": types.SimpleNamespace(a=1), "items": [1]})
    out, scope = ints(0), kernel.python_function.__globals__
    heat(kernel, 1, out)
    exec(change, scope)
    kernel[1](out)
    assert out[0] == 11


def test_a_deleted_global_is_a_compile_error():
    kernel = kp.kernel_from_source("@kernel\ndef f(out):\n    out[0] = A", {"A": 1})
    heat(kernel, 1, ints(0))
    del kernel.python_function.__globals__["A"]
    with pytest.raises(kp.CompileError, match="A"):
        kernel[1](ints(0))


def test_errors_and_prints_get_out(capsys):
    @kp.kernel
    def pick(x, at):
        if x[at]:
            print("found", x[at])

    heat(pick, 1, ints(0, 7), 0)
    with pytest.raises(IndexError, match="5"):
        pick[1](ints(0, 7), 5)
    assert is_native(pick, 1, ints(0, 7), 1)
    assert capsys.readouterr().out == "found 7\n"


def test_a_capture_sees_the_launch():
    x = kp.zeros(4, kp.i32)
    kernel = heat(kp.kernel(add), 4, 0, x, x)
    with kp.capture("cpu") as graph:
        kernel[4](1, x, x)
    assert_same(x, [0] * 4)
    graph.replay()
    assert_same(x, [1] * 4)


def test_it_keeps_no_argument_and_goes_with_its_kernel():
    x, out, n = kp.asarray(floats(1, 2)), floats(0, 0), 1.5
    counts = [sys.getrefcount(thing) for thing in (n, out)]
    kernel = heat(kp.kernel(add), 2, n, x, out)
    assert [sys.getrefcount(thing) for thing in (n, out)] == counts
    storage, compiled = weakref.ref(x._storage), weakref.ref(tier(kernel).compiled)
    del x
    assert storage() is None
    del kernel
    gc.collect()
    assert compiled() is None


def test_other_threads_run_during_a_launch():
    @kp.kernel
    def wait_for(flag, trips):
        for _ in range(trips):
            if kp.atomic_add(flag, 0, 0):
                flag[1] = 1
                break

    flag = ints(0, 0)
    heat(wait_for, 1, flag, 0)
    setter = threading.Timer(0.05, flag.__setitem__, (0, 1))
    setter.start()
    assert is_native(wait_for, 1, flag, 2**31 - 1)
    setter.join()
    assert flag[1] == 1
