"""What cannot be compiled is refused with the line, the reason and a hint."""

import inspect
import re
import textwrap
import traceback

import numpy as np
import pytest

import kernelpy as kp
from tests.support.values import floats, ints

TABLE = np.arange(4)


def refusal(body, **options):
    """The error for a kernel with this body. Its first line is line 3."""
    text = f"def k(x, n, m, u, small):\n    i = kp.global_id()\n{textwrap.indent(body, '    ')}"
    refused = kp.kernel_from_source(text, {"TABLE": TABLE, "ITEMS": [1, 2], "HOLDER": {"table": TABLE}}, **options)
    with pytest.raises(kp.CompileError) as caught:
        arguments = floats(1), ints(1), np.zeros((1, 1), np.float32), np.uint32([1]), np.uint8([1])
        refused[1](*arguments, device="reference")
    return caught.value


def assert_refused(body, pattern, **options):
    """The line at fault ends with `#`, or else it is the last."""
    error, lines = refusal(body, **options), body.split("\n")
    culprit = next((number for number, line in enumerate(lines) if line.endswith("#")), len(lines) - 1)
    message = str(error)
    assert re.search(pattern, message, re.DOTALL), message
    assert f"line {culprit + 3}," in message and lines[culprit].strip() in message and "^" in message, message
    assert len(message.split("\n")) <= 12, message


def test_the_message_has_the_file_the_line_a_caret_and_the_hint():
    @kp.kernel
    def k(x):
        θ = x[0] + x[0.5]
        x[0] = θ

    with pytest.raises(kp.CompileError) as caught:
        k[1](floats(1), device="reference")
    assert str(caught.value).split("\n") == [
        "an index must be an integer, but this is a float",
        f'  File "{__file__}", line {inspect.getsourcelines(k.python_function)[1] + 2}, in k',
        "    θ = x[0] + x[0.5]",
        "               ^^^^^^",
        "Cast it with int(...).",
    ]


def test_an_error_deep_in_helpers_names_the_callers_and_stays_short():
    helpers = "".join(f"def h{n}(v):\n    return h{n - 1}(v)\n" for n in range(1, 30))
    message = str(refusal(f"def h0(v):\n    return v & 1\n{helpers}x[0] = h29(x[0])"))
    assert "line 4, in h0" in message and "line 6, in h1" in message and "line 63, in k" in message
    assert len(message.split("\n")) <= 10


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ("try:  #\n    pass\nfinally:\n    pass", "`try` is not supported"),
        ("with x: pass", "`with` is not supported"),
        ("import os", "`import` is not supported"),
        ("class A: pass", "`class` is not supported"),
        ("match i:  #\n    case 1: pass", "`match` is not supported"),
        ("async def f(): pass", "`async def` is not supported"),
        ("raise ValueError", "`raise`.*ValueError.message."),
        ("raise KeyError(1)", "`raise`.*one of ValueError"),
        ("yield i", "`yield` is not supported"),
        ("global TABLE", "`global`"),
        ("d = {1: 2}", "dict.*kp.local"),
        ("return 1", "cannot return a value.*array"),
        ("v = x[0.5:]", r"bounds must be single integers.*int"),
        ("v = tuple(x[n[0] :])", "unrolls an array.*`for` loop"),
        ("x.shape = 1", "assignment"),
        ("items = [1, 2]\nitems[0] = 3", "kp.local"),
        ("v = [k for k in range(3) if k < i]", "compile time"),
        ("v = open('f')", r"open\(\) cannot be called"),
        ("v = np.cumprod(x)", r"np.cumprod\(\) cannot be called.*loop"),
        ("v = math.factorial(n[0])", "factorial.*compile-time"),
        ("v = missing", "missing is not defined"),
        ("v = kp.missing", "missing"),
        ("v = TABLE[0]", "TABLE is an array.*Pass it"),
        ("v = HOLDER['table'][0]", "array.*Pass it"),
        ("def f(v):\n    return f(v - 1)  #\nf(i)", "recurse.*loop"),
        ("def f(v):\n    return g(v)\ndef g(v):\n    return f(v)  #\nf(i)", "recurse"),
        ("def f(v):\n    return v\nf(1, 2)", r"f\(\).*too many"),
    ],
)
def test_unsupported_python(body, pattern):
    assert_refused(body, pattern)


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ("n[0] = x[0]", "float in n.*cast"),
        ("n[0] = 1.0", "float in n.*cast"),
        ("n[0] /= 2", "float in n.*cast"),
        ("kp.atomic_add(n, 0, 0.5)", "float in n.*cast"),
        ("v = n[0] + u[0]", "i32 and u32.*Cast"),
        ("v = u[0] < i", "u32 and i32.*Cast"),
        ("v = kp.i64(i) + kp.u64(i)", "i64 and u64.*Cast"),
        ("v = small[0] + 256", "256 is out of range for u8"),
        ("v = u[0] * -1", "-1 is out of range for u32"),
        ("n[0] = 2**31", "out of range for i32"),
        ("x[0] = 1e39", "out of range for f32"),
        ("v = kp.f16(x[0]) + 70000", "out of range for f16"),
        ("v = kp.i8(200)", "out of range for i8"),
        ("v = x[0] << 1", "need integers"),
        ("v = x[x[0]]", "index must be an integer"),
        ("v = x[i > 0]", "index must be an integer"),
        ("v = x[0, 0]", "1 axis"),
        ("m[0] = m", "2 axes does not fit one with 1"),
        ("n[:] += x", "float in n.*cast"),
        ("x[x > 0] = x", "cannot be assigned.*np.where"),
        ("x[n] = 0", "array of indices.*loop"),
        ("m[:, :1].ravel()[0] = 1  #\npass", "view or a copy"),
        ("v = m[x > 0]", "must hold integers.*mask"),
        ("v = np.zeros(n[0])", "length does not follow"),
        ("v = x[:1] + kp.local(2, kp.f32) + kp.local(3, kp.f32)", "do not fit together"),
        ("v = m.sum(axis=2)", "axis 2 is out of range"),
        ("v = np.sort(m)", "one axis"),
        ("g = (v for v in x)\nv = sum(g) + sum(g)", "g is an iterator.*used up"),
        ("g = zip(x, x)\nfor k in range(i):\n    for a, b in g: pass", "g is an iterator"),
        ("s = 2\ng = (v * s for v in x)\ns = 5\nv = sum(g)", "reads s, which has changed"),
        ("g = (v for v in x)\nx[0] = 1\nv = sum(g)", "reads x, which has changed"),
        ("x[0] = x + 1", "1 axis does not fit.*Index it"),
        ("x[0] = (1, 2)", "expected a number"),
        ("x[0] = None", "expected a number"),
        ("if x: pass", "neither true nor false"),
        ("v = x is n", "cannot compare arrays"),
        ("v = ITEMS == [1, 2]", "list.*tuple"),
        ("v = f'{i}' == '0'", "cannot compare a formatted string"),
        ("v = range(i) == range(0)", "cannot compare a run-time range"),
        ("if range(i): pass", "neither true nor false"),
        ("v = i[0]", "cannot be indexed"),
        ("v = x.strides", "no .strides"),
        ("a, b = 1, 2, 3", "unpack 3 values into 2"),
        ("a, b, *c = (1,)", "unpack 1 values"),
        ("for k in range(x[0]): pass", "needs integers"),
        ("for k in range(0, 5, 0): pass", "zero"),
        ("for k in i: pass", "no items"),
        ("for k in kp.unroll(range(i)): pass", "compile time.*kp.Const"),
        ("v = kp.bitcast(x[0], kp.i64)", "one width"),
        ("v = kp.global_id(1)", "axis 1.*1-D"),
        ("v = kp.local(len(x), kp.f32)", "compile time"),
        ("v = kp.local(0, kp.f32)", "shape"),
        ("v = kp.local(4, np.object_)", "no dtype object"),
        ("kp.atomic_or(x, 0, 1)", "does not take f32"),
        ("kp.atomic_add(n[0], 0, 1)", "needs an array"),
        ("kp.atomic_add(kp.local(1, kp.i32), 0, 1)", "global or shared"),
        ("print(x)", "whole array"),
        ("print(f'{x[0]:d}')", "format code"),
        ("v = n[0] if i else u[0]", "no one type"),
        ("v = x if i else m", "chosen at run time"),
        ("v = (1, 2) if i else (1,)", "chosen at run time"),
        ("def f(v):\n    if v:\n        return 1\nx[0] = f(i)", "None"),
    ],
)
def test_type_errors(body, pattern):
    assert_refused(body, pattern)


@pytest.mark.parametrize(
    "body",
    [
        "if i:\n    v = 1\nx[0] = v",
        "for k in range(i):\n    v = 1\nx[0] = v",
        "for v in range(i):\n    pass\nx[0] = v",
        "for v in range(0):\n    pass\nx[0] = v",
        "for k in range(3):\n    if k:\n        x[0] = v  #\n    v = k",
        "for k in range(3):\n    if k == i:\n        break\n    v = k\nx[0] = v",
        "for k in range(3):\n    if i:\n        continue\n    v = k\nx[0] = v",
        "if i or (v := 1):\n    x[0] = v",
        "v = 1\nfor k in range(3):\n    x[0] = v  #\n    del v",
        "v += 1",
    ],
)
def test_a_variable_that_may_be_unassigned(body):
    assert_refused(body, "v may be unassigned.*every path")


@pytest.mark.parametrize(
    "call", ["barrier()", "shared(4, kp.f32)", "local_id()", "group_id()", "num_groups()", "group_sum(i)"]
)
def test_cooperation_needs_a_workgroup(call):
    assert_refused(f"kp.{call}", "needs a workgroup.*workgroup=")


@pytest.mark.parametrize(
    "body",
    [
        "if i % 2:\n    kp.barrier()",
        "for k in range(4):\n    if i % 2:\n        continue\n    kp.barrier()",
        "for k in kp.unroll(range(4)):\n    if i % 2:\n        continue\n    kp.barrier()",
        "for k in range(4):\n    kp.barrier()  #\n    if k == i:\n        break",
        "for k in range(4):\n    kp.barrier()  #\n    for j in range(2):\n        if j == i:\n            return",
        "if i >= len(x):\n    return\nkp.barrier()",
        "for k in range(kp.local_id()):\n    kp.barrier()",
        "while x[i] > 0:\n    kp.barrier()",
        "v = 0\nif i:\n    v = 1\nif v:\n    kp.barrier()",
        "v = 0\nwhile v < i:\n    v += 1\nif v:\n    kp.barrier()",
        "for k in range(9):\n    if k == i:\n        break\nif k:\n    kp.barrier()",
        "a = b = 0\nfor k in range(3):\n    if a:\n        kp.barrier()  #\n    a, b = b, i",
        "own = kp.local(1, kp.i32)\nown[0] = i\nif own[0]:\n    kp.barrier()",
        "if kp.atomic_add(n, 0, 1):\n    kp.barrier()",
        "if kp.group_scan(1) > 2:\n    kp.barrier()",
        "def wait():\n    kp.barrier()  #\nif i:\n    wait()",
        "x[0] = kp.group_sum(1) if i else 0",
        "x[0] = i > 1 and kp.group_max(i) > 2",
    ],
)
def test_a_barrier_that_some_threads_may_skip(body):
    assert_refused(body, r"may skip.*part ways at line \d.*Every thread", workgroup=8)


def test_text_that_is_not_python():
    with pytest.raises(kp.CompileError, match=r"(?s)not valid Python.*line 2"):
        kp.kernel_from_source("def k(x):\n    x[0] = = 1")


def test_a_refused_kernel_compiles_once_the_cause_is_gone():
    settings = {}

    @kp.kernel
    def k(out):
        out[0] = settings["value"]

    out = ints(0)
    with pytest.raises(kp.CompileError, match="value"):
        k[1](out, device="reference")
    settings["value"] = 4
    k[1](out, device="reference")
    assert out[0] == 4


def test_a_position_means_nothing_outside_a_kernel():
    with pytest.raises(RuntimeError, match="only inside a kernel"):
        kp.global_id()


def test_the_compilers_own_frames_do_not_bury_the_message():
    shown = "".join(traceback.format_exception(refusal("x[i] = 1 + (2 * x[::0])")))
    assert "slice step cannot be zero" in shown
    assert "visit_" not in shown
