"""Inlined functions, compile-time constants, and names that mean something to a backend."""

import colorsys
import functools
import operator

import numpy as np
import pytest

import kernelpy as kp
from tests.support.running import assert_as_in_python, tabulate
from tests.support.values import assert_same, counting, floats, ints, small_numbers


def clamp(x, low=0, *, high=10):
    if x < low:
        return low
    if x > high:
        return high
    return x


def adder(amount):
    return lambda x: x + amount


class Line:
    def __init__(self, slope):
        self.slope = slope

    def __call__(self, x):
        return self.slope * x

    def shifted(self, x):
        return self(x) + 1


def test_any_plain_function_is_inlined(device):
    add_3, add_4, line, capped = adder(3), adder(4), Line(5), functools.partial(clamp, high=6)

    def calls(n):
        def twice(function, x):
            return function(function(x))

        def plus_offset(x):
            return x + offset

        def total(*items):
            return sum(items)

        offset = n * 2
        early = plus_offset(1)
        offset = 100
        keywords = (clamp(n), clamp(n, 2), clamp(high=n, x=5), capped(n))
        objects = (add_3(add_4(n)), line(n), line.shifted(n), operator.mul(n, n))
        return *keywords, *objects, early, plus_offset(1), twice(lambda x: x * x, n), total(n, 1, *keywords)

    assert_as_in_python(device, calls, np.arange(-3, 14, dtype=np.int32))


def test_a_function_from_the_standard_library_is_inlined(device):
    rgb = np.random.default_rng(0).uniform(0.1, 1, (3, 50)).astype(np.float32)
    expected = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in rgb.T.tolist()]).T
    np.testing.assert_allclose(tabulate(device, colorsys.rgb_to_hsv, 3, kp.f32, *rgb), expected, atol=1e-6)


def test_tuples_are_values(device):
    table = (5, 3, 8, 1)

    def rotate(pair):
        return pair[1], -pair[0]

    def tuples(n):
        point = (n, 1)
        for _ in range(n):
            point = rotate(point)
        squares = [k * n for k in range(4) if k != 2]
        picked = (table[n % 4], table[-1 - n % 4], ((1, 2), (n, 4))[n & 1][0], len(table[1:]))
        return *point, *squares, *picked, max(squares), any(s > 5 for s in squares), all(s < 9 for s in squares)

    assert_as_in_python(device, tuples, counting(9))


def test_helpers_take_and_return_arrays(device):
    def copy_of(row):
        copy = kp.local(4, row.dtype)
        for k in range(len(row)):
            copy[k] = row[k]
        return copy

    def swap(array, a, b):
        if array[a] <= array[b]:
            return
        array[a], array[b] = array[b], array[a]

    @kp.kernel
    def sort_rows(x, out):
        i = kp.global_id()
        row = copy_of(x[i])
        for pair in ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2)):
            swap(row, *pair)
        for k in range(4):
            out[i][k] = row[k]

    x, out = small_numbers((37, 4)), np.zeros((37, 4), np.int32)
    sort_rows[len(x)](x, out, device=device)
    assert_same(out, np.sort(x))


def test_each_kind_of_compile_time_argument(device):
    @kp.kernel
    def configured(out, n: kp.Const, negate: kp.Const, mode: kp.Const, dtype: kp.Const, taps: kp.Const, f: kp.Const):
        i = kp.global_id()
        v = f(i) * n + sum(taps)
        if mode == "square":
            v *= v
        out[i] = dtype(-v if negate else v)

    out = np.zeros(3, np.int32)
    configured[3](out, 2, False, "plain", kp.i32, (1, 2), adder(1), device=device)
    assert_same(out, [5, 7, 9])
    configured[3](out, 3, True, "square", np.uint8, (), abs, device=device)
    assert_same(out, [0, 256 - 9, 256 - 36])


GAIN = 3


def test_a_changed_global_recompiles(device, monkeypatch):
    @kp.kernel
    def gain(out):
        out[0] = GAIN

    out, seen = kp.zeros(1, kp.i32, device), []
    for value in (3, 3, 8, 8, 3):
        monkeypatch.setitem(globals(), "GAIN", value)
        gain[1](out)
        seen.append(out.numpy().item())
    assert seen == [3, 3, 8, 8, 3]


AWKWARD_NAMES = ["float", "loop", "main", "storage", "__x", "θ", "_", "int", "f32", "threadIdx", "select", "x_shape0"]


@pytest.mark.parametrize("name", ["float", "loop", "main", "storage", "__x", "θ", "_", "min", "sqrt", "memcpy"])
def test_a_kernel_may_have_any_name(device, name):
    named = kp.kernel_from_source(f"def {name}({name}):\n    {name}[kp.global_id()] += 2")
    x = floats(1, 2)
    named[2](x, device=device)
    assert_same(x, [3, 4])


@pytest.mark.parametrize("role", ["variable", "scalar", "local array"])
def test_a_variable_may_have_any_name(device, role):
    names = [*AWKWARD_NAMES, "var", "let", "fn", "this", "ref", "void", "register", "NULL", "vec4", "array", "a__b"]
    names += ["bitcast", "params", "args", "grid0", "entry", "i_1", "v0", "变量", "linux", "asm", "__shared__", "true"]
    definitions = {"variable": "{0} = x[i] + {1}", "scalar": "pass", "local array": "{0} = kp.local(2, kp.i32)"}
    uses = {"local array": "{0}[i] = x[i] + {1}; x[i] = {0}[i]", "variable": "x[i] = {0}", "scalar": "x[i] += {0}"}
    body = [f"    {line[role].format(name, n)}" for n, name in enumerate(names) for line in (definitions, uses)]
    parameters = names if role == "scalar" else []
    named = kp.kernel_from_source("\n".join([f"def f(x, {', '.join(parameters)}):", "    i = kp.global_id()", *body]))
    x = ints(1, 2)
    named[2](x, *range(len(parameters)), device=device)
    assert_same(x, ints(1, 2) + sum(range(len(names))))


@pytest.mark.parametrize("name", ["KP_FAULT", "kp_log", "kernel"])
def test_a_name_may_be_that_of_a_generated_helper(device, name):
    named = kp.kernel_from_source(f"def kp_load({name}, out):\n    out[0] = {name}[1]")
    out = ints(0)
    named[1](np.array([3, 4], np.uint8), out, device=device)
    assert_same(out, [4])
