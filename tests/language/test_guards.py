"""All that a kernel reads from outside is a constant, and a change to any of it recompiles."""

import enum
import functools
import types

import numpy as np
import pytest

import kernelpy as kp
from tests.support.values import assert_same, floats

SETUP = """
import functools, types
A = 3
settings = types.SimpleNamespace(inner=types.SimpleNamespace(a=3))
items, table = [1, 3], {"a": 3}
def helper(a=1, *, b=2):
    return a + b
def through_helper():
    return A
class Model:
    a = 3
    def __call__(self):
        return 3
    def method(self):
        return self.a
    @property
    def computed(self):
        return A
model, bound = Model(), functools.partial(helper, b=2)
"""


def launch(kernel, *arguments):
    out = floats(0)
    kernel[1](out, *arguments, device="reference")
    return out[0]


@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("A", "A = 8"),
        ("settings.inner.a", "settings.inner.a = 8"),
        ("settings.inner.a", "settings.inner = types.SimpleNamespace(a=8)"),
        ("getattr(settings, 'b', 3)", "settings.b = 8"),
        ("items[1]", "items[1] = 8"),
        ("items[-1]", "items.append(8)"),
        ("items[kp.global_id() + 1]", "items[1] = 8"),
        ("items[1:][0]", "items[1] = 8"),
        ("len(items) + 1", "items.extend([0] * 5)"),
        ("sum(items) - 1", "items.append(5)"),
        ("3 if items else 8", "items.clear()"),
        ("3 if tuple(items) == (1, 3) else 8", "items[0] = 0"),
        ("8 if 5 in items else 3", "items.append(5)"),
        ("table['a']", "table['a'] = 8"),
        ("table.get('b', 3)", "table['b'] = 8"),
        ("sum(table.values())", "table['b'] = 5"),
        ("helper(**table, b=0)", "table['a'] = 8"),
        ("through_helper()", "A = 8"),
        ("helper()", "def helper():\n    return 8"),
        ("helper()", "helper.__defaults__ = (6,)"),
        ("helper()", "helper.__kwdefaults__['b'] = 7"),
        ("bound()", "bound.keywords['b'] = 7"),
        ("through_helper()", "through_helper.__code__ = (lambda: 8).__code__"),
        ("model.method()", "model.a = 8"),
        ("model.method()", "Model.method = lambda self: 8"),
        ("model()", "Model.__call__ = lambda self: 8"),
        ("model.computed", "A = 8"),
        ("abs(-3)", "abs = lambda x: 8"),
    ],
)
def test_a_change_is_seen_by_the_next_launch(expression, change):
    text = f"{SETUP}\ndef change():\n    global A, helper, abs\n"
    text += "".join(f"    {line}\n" for line in change.split("\n")) + f"def k(out):\n    out[0] = {expression}"
    k = kp.kernel_from_source(text)
    assert [launch(k), launch(k), launch(k)] == [3, 3, 3]
    k.python_function.__globals__["change"]()
    assert [launch(k), launch(k)] == [8, 8]


def test_a_closure_variable_is_guarded_by_type_and_sign_as_well_as_value():
    @kp.kernel
    def k(out):
        out[0] = kp.copysign(kp.f32(kp.u8(255) + value), value)

    results = []
    for value in (1, 1.0, True, 0.0, -0.0, np.int16(1), 1):  # noqa: B007
        results += [launch(k)]
    assert results == [0, 256, 0, 255, -255, 256, 0]


def test_a_deleted_global_is_an_error_and_not_a_stale_value():
    k = kp.kernel_from_source("def k(out):\n    out[0] = A", {"A": 3})
    assert launch(k) == launch(k) == 3
    del k.python_function.__globals__["A"]
    with pytest.raises(kp.CompileError, match="A is not defined"):
        launch(k)


def test_a_constant_argument_is_guarded_where_it_can_change():
    @kp.kernel
    def k(out, settings: kp.Const):
        out[0] = settings.gain

    settings = types.SimpleNamespace(gain=3)
    assert launch(k, settings) == launch(k, settings) == 3
    settings.gain = 8
    assert launch(k, settings) == 8


def test_constant_arguments_that_are_equal_but_differ_compile_apart():
    @kp.kernel
    def k(out, value: kp.Const):
        out[0] = kp.copysign(kp.f32(kp.u8(255) + value[0]), value[0])

    assert [launch(k, (value,)) for value in (1, 1.0, 0.0, -0.0, 1)] == [0, 256, 255, -255, 0]


def test_a_dead_branch_is_not_read():
    class Mode(enum.Enum):
        FAST = 1
        SLOW = 2

    @kp.kernel
    def k(out, mode: kp.Const):
        if mode is Mode.SLOW:
            raise NotImplementedError(undefined)  # noqa: F821
        elif out.ndim == 2:
            out[0, 0] = 1
        else:
            out[0] = mode.value if out.dtype == kp.f32 else "never"
        while False:
            import os  # noqa: F401

    assert launch(k, Mode.FAST) == 1
    with pytest.raises(kp.CompileError, match="raise"):
        launch(k, Mode.SLOW)


def test_kernels_from_one_factory_keep_their_own_constants():
    def make(gain):
        @kp.kernel
        def k(out):
            out[0] = gain

        return k

    kernels = [make(3), make(8)]
    assert [launch(k) for k in kernels * 2] == [3, 8, 3, 8]


def test_a_decorated_helper_runs_its_wrapper():
    def doubled(function):
        @functools.wraps(function)
        def wrapper(*args):
            return 2 * function(*args)

        return wrapper

    @doubled
    def successor(n):
        return n + 1

    @kp.kernel
    def k(out):
        out[0] = successor(out[0])

    assert_same(launch(k), 2)
