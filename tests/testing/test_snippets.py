"""A snippet rebuilds the kernel and the arguments that it was given, wherever it is pasted."""

import enum
import functools
import importlib
import math
import operator
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelpy as kp
import kernelpy.testing
from kernelpy.ir.types import DTYPES
from kernelpy.testing.snippets import snippet
from kernelpy.testing.specs import output

SCALE = 3


@kp.kernel
def copy(x, out):
    out[kp.global_id()] = x[kp.global_id()]


@kp.kernel
def apply(x, out, f: kp.Const):
    out[kp.global_id()] = f(x[kp.global_id()])


def scaled(v, by=SCALE):
    """A docstring, whose quotes must not end the text around it."""
    return v * by + SCALE


def adder(amount):
    return lambda v: v + amount


def text_of(kernel=copy, reference=None, **arguments):
    return snippet(kernel, (4,), arguments, workgroup=None, devices=["cpu"], reference=reference)


def replay(text, **namespace):
    """The call that the text makes."""
    with mock.patch.object(kernelpy.testing, "check_parity", create=True) as recorder:
        exec(text, namespace)
    kernel, grid, arguments = recorder.call_args.args
    return SimpleNamespace(kernel=kernel, grid=grid, arguments=arguments, options=recorder.call_args.kwargs)


def rebuilt(value):
    return replay(text_of(x=value)).arguments["x"]


def result(kernel, **arguments):
    out = np.zeros(4, np.float32)
    kernel[4](np.arange(4, dtype=np.float32), out, **arguments, device="reference")
    return out.tolist()


def assert_same_result(kernel, **arguments):
    call = replay(text_of(kernel, **arguments))
    assert call.kernel is not kernel
    assert result(call.kernel, **call.arguments) == result(kernel, **arguments)


def assert_same_array(new, old):
    def layout(array):
        strides = [stride for stride, length in zip(array.strides, array.shape, strict=True) if length > 1]
        return array.size and (strides, array.ctypes.data % 16)

    assert (new.shape, new.dtype, new.flags.writeable) == (old.shape, old.dtype, old.flags.writeable)
    assert layout(new) == layout(old)
    assert new.tobytes() == old.tobytes()


def random_bits(dtype, count):
    if dtype is kp.bool:
        return np.random.default_rng(0).random(count) < 0.5
    return np.frombuffer(np.random.default_rng(0).bytes(count * dtype.itemsize), dtype.dtype).copy()


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_it_reads_as_a_person_would_write_it():
    x = np.ones(1000, np.float32)
    x[257] = np.nan
    y = np.zeros((3, 4), np.float32)[::-1, ::2].T
    y[...] = [[0.1, 2, 3], [4, 5, -0.0]]
    assert text_of(x=x, y=y, out=output(kp.f32, (4,)), reference=lambda x, y: x + y) == textwrap.dedent('''\
        import numpy as np
        import kernelpy as kp
        from kernelpy.testing import check_parity, output

        copy = kp.kernel_from_source("""
        @kp.kernel
        def copy(x, out):
            out[kp.global_id()] = x[kp.global_id()]
        """)

        x = np.full((1000,), 1.0, np.float32)
        x[257] = np.nan
        y = np.zeros((3, 4), np.float32)[::-1, :3:2].T
        y[...] = [[0.1, 2.0, 3.0], [4.0, 5.0, -0.0]]

        def reference(x, y):
            return x + y

        check_parity(
            copy,
            (4,),
            dict(x=x, y=y, out=output(kp.f32, (4,))),
            devices=['cpu'],
            reference=reference,
        )''')


def test_options_annotations_and_defaults_survive():
    element = kp.f32

    @kp.kernel(workgroup=(2, 4), checked=False, fast_math=True)
    def sum(x: kp.Array[element, 1], n: int, /, f: "kp.Const" = scaled, *, a: element = -0.0):
        x[0] = f(a)

    call = replay(snippet(sum, (2, 8), {}, workgroup=(1, 8), devices=["cpu", "webgpu"], reference=None))
    assert (call.grid, call.options) == ((2, 8), {"devices": ["cpu", "webgpu"], "workgroup": (1, 8)})
    assert (call.kernel._workgroup, call.kernel._options) == ((2, 4), {"checked": False, "fast_math": True})
    assert call.kernel._parameters.declared == sum._parameters.declared
    assert call.kernel.python_function.__defaults__[0](2) == 9
    assert repr(call.kernel.python_function.__kwdefaults__) == "{'a': -0.0}"


def test_colliding_names_keep_their_meanings():
    helper = globals()["scaled"]
    one, two, SCALE, np, min = adder(1), adder(20), 500, math, kp.max

    @kp.kernel
    def scaled(x, out, first: kp.Const = helper):
        amount_2 = (lambda min, np=np: min + np.pi)(min=1)
        assert amount_2 > 0, 'a """quoted""" \\ message'
        out[kp.global_id()] = min(first(one(two(x[kp.global_id()]))), 70) + SCALE + amount_2

    assert_same_result(scaled)


def test_a_kernel_from_source_that_calls_another_kernel():
    text = "def shift(x, out):\n    apply(x, out, lambda v: math.sqrt(v) + table['a'][1])"
    assert_same_result(kp.kernel_from_source(text, {"apply": apply, "table": {"a": [1, 2.5]}}))


def test_a_module_of_the_user_is_not_needed(tmp_path, monkeypatch):
    (tmp_path / "users_helpers.py").write_text("STEP = 7\ndef step(v):\n    return v + STEP\n")
    monkeypatch.syspath_prepend(tmp_path)
    helpers = importlib.import_module("users_helpers")
    del sys.modules["users_helpers"]
    text = text_of(apply, f=lambda v: helpers.step(v) * helpers.STEP)
    (tmp_path / "users_helpers.py").unlink()
    call = replay(text)
    assert result(call.kernel, **call.arguments) == [49, 56, 63, 70]


@dataclass
class Line:
    slope: float

    def at(self, v):
        return self.slope * v


class Pair(NamedTuple):
    first: object
    second: object


def recursive(v, depth=2):
    return v if depth == 0 else recursive(v + 1, depth - 1)


PAIR = Pair(adder(1), adder(2))
FUNCTIONS = {
    "def": scaled,
    "closure": adder(0.1),
    "ufunc": np.sqrt,
    "math": math.exp,
    "partial": functools.partial(scaled, by=0.5),
    "method": Line(2.5).at,
    "named tuple": lambda v: PAIR.first(v) * PAIR[1](v),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_constant_functions(name):
    assert_same_result(apply, f=FUNCTIONS[name])


@pytest.mark.parametrize("function", [*FUNCTIONS.values(), recursive, lambda v: result(copy)[int(v)]])
def test_references(function):
    assert replay(text_of(reference=function)).options["reference"](2.0) == function(2.0)


def test_a_reference_may_capture_an_array():
    weights = np.arange(3.0)
    assert replay(text_of(reference=lambda x: weights @ x)).options["reference"](np.ones(3)) == 3


@pytest.mark.parametrize("value", [operator.add, np.linalg.norm, kp.exp, kp.random.uniform, kp.bf16, np.float16, int])
def test_what_is_installed_is_imported(value):
    assert rebuilt(value) is value


class Mode(enum.Enum):
    FAST = 1


def test_a_class_is_imported_from_its_module():
    assert rebuilt(Mode.FAST) is Mode.FAST


def test_what_cannot_be_written_is_left_to_define():
    lock = threading.Lock()
    text = text_of(apply, f=lambda v: v + lock.locked())
    assert "# Define lock first" in text
    assert replay(text, lock=lock).arguments["f"](1) == 1


def test_a_kernel_without_source_is_left_to_define():
    kernel = kp.kernel(eval("lambda x: None"))
    assert replay(text_of(kernel), function=kernel).kernel is kernel


def test_a_list_that_holds_itself_is_left_to_define():
    loop = []
    loop += [loop, loop]
    assert replay(text_of(x=loop), x=loop).arguments["x"] is loop


@pytest.mark.parametrize(
    "value", [True, 2**70, 0.1, -0.0, -math.inf, 5e-324, "it's\n", None, (1, (2.0,)), np.dtype("f2")]
)
def test_python_values(value):
    assert (type(rebuilt(value)), repr(rebuilt(value))) == (type(value), repr(value))


def test_a_python_nan_keeps_its_sign_and_payload():
    for pattern in (0x7FF8 << 48, 0xFFF8 << 48, 0x7FF8 << 48 | 5):
        new = rebuilt(np.uint64(pattern).view(np.float64).item())
        assert type(new) is float and np.float64(new).view(np.uint64) == pattern


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_elements_keep_their_bits(dtype):
    edges = np.array([dtype.min, dtype.max, 0], dtype.dtype)
    if dtype.is_float:
        infinity = np.array(np.inf, dtype.dtype).view(dtype.unsigned.dtype)
        subnormal, signalling = np.array([1, infinity + 1], dtype.unsigned.dtype).view(dtype.dtype)
        edges = np.concatenate([edges, np.array([np.nan, -np.nan, -np.inf, -0.0], dtype.dtype), [subnormal]])
        assert_same_array(rebuilt(np.array([signalling, subnormal])), np.array([signalling, subnormal]))
        assert rebuilt(signalling).tobytes() == signalling.tobytes()
    for scalar in (*edges, *random_bits(dtype, 20)):
        new = rebuilt(scalar)
        assert (type(new), new.tobytes()) == (type(scalar), scalar.tobytes())
        assert_same_array(rebuilt(np.full(3, scalar)), np.full(3, scalar))
    mostly_zero = np.concatenate([edges, np.zeros(500, dtype.dtype)])
    for array in (edges, mostly_zero, *(random_bits(dtype, count) for count in (60, 1000, 100_000))):
        text = text_of(x=array)
        assert len(text) < 15_000
        assert_same_array(replay(text).arguments["x"], array)


BASE = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
LAYOUTS = {
    "fortran": np.asfortranarray(BASE),
    "broadcast": np.broadcast_to(BASE[0, :, :1], (2, 5, 3)),
    "windows": np.lib.stride_tricks.sliding_window_view(BASE[0, 0], 3),
    "0-d": np.array(2.5),
    "0-d view": BASE[0, 0, 1, ...],
    "empty": np.zeros((3, 0), np.int8),
    "swapped": BASE.astype(">f4")[0, ::2],
    "swapped and large": BASE.astype(">f8"),
    "unaligned": np.arange(13, dtype=np.uint8)[1:].view(np.int32),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name):
    assert_same_array(rebuilt(LAYOUTS[name]), LAYOUTS[name])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.tuples(*map(st.slices, BASE.shape)), st.permutations(range(3)), st.integers(0, 2))
def test_any_view(slices, order, dropped):
    view = BASE[slices].transpose(order)
    view = view[(0,) * dropped] if view.size else view
    assert_same_array(rebuilt(view), view)


def test_an_array_on_a_device_is_written_as_its_elements():
    assert rebuilt(kp.asarray(BASE[0, 0], device="reference")).tolist() == [0, 1, 2, 3, 4, 5]


def test_arguments_share_what_they_shared():
    memory = np.arange(12, dtype=np.int32)
    old = {"np": memory[:4], "b": memory[8:], "c": memory[2:10].view(np.uint8), "same": memory[:4], "other": BASE}
    new = replay(text_of(**old, again=BASE)).arguments
    assert new["again"] is new["other"]
    new["c"][:] = old["c"][:] = 1
    for name in old:
        assert_same_array(new[name], old[name])


LAUNCH_INSTEAD = """\
import kernelpy.testing
def launch(kernel, grid, arguments, devices, reference):
    kernel[grid](**arguments, device="reference")
    print(arguments["out"].tolist(), reference(1))

kernelpy.testing.check_parity = launch
"""


@pytest.mark.slow
@pytest.mark.parametrize("place", ["file", "function", "-c", "repl"])
def test_it_runs_in_a_fresh_process(place, tmp_path, monkeypatch, pytestconfig):
    def reference(v):
        half = v / 2

        def twice():
            return scaled(half) * 2

        return twice()

    text = text_of(apply, reference, x=np.arange(200, dtype=np.float32), out=np.zeros(4), f=lambda v: scaled(v))
    if place == "function":
        text = f"def test():\n{textwrap.indent(text, '    ')}\ntest()"
    text = f"{LAUNCH_INSTEAD}{text}\n"
    (tmp_path / "pasted.py").write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    options = {"-c": ["-c", text], "repl": ["-i"]}.get(place, ["pasted.py"])
    done = subprocess.run([sys.executable, *options], input=text, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[3.0, 6.0, 9.0, 12.0] 9.0\n", done.stderr
