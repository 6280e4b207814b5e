"""How a call's arguments, annotations and options are read."""

from typing import Annotated

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.values import assert_same, counting, floats, ints


@kp.kernel
def affine(x, out, /, scale=2, *, shift=0):
    """Scales and shifts."""
    i = kp.global_id()
    out[i] = x[i] * scale + shift


def test_arguments_by_position_by_name_and_by_default():
    out, seen = ints(0), []
    for args, keywords in [((), {}), ((3,), {}), ((), {"shift": 1, "scale": 4}), ((), {})]:
        affine[1](ints(10), out, *args, **keywords, device="reference")
        seen.append(out.item())
    assert seen == [20, 30, 41, 20]


@pytest.mark.parametrize(
    ("count", "keywords", "message"),
    [(1, {}, "missing.*out"), (4, {}, "positional"), (2, {"size": 1}, "size"), (3, {"scale": 1}, "multiple")],
)
def test_a_call_that_does_not_fit_the_parameters(count, keywords, message):
    with pytest.raises(TypeError, match=f"affine.*{message}"):
        affine[1](*[ints(0)] * count, **keywords)


def test_a_parameter_named_like_an_option_is_passed_by_position():
    @kp.kernel
    def k(out, device, workgroup, grid, grads, _owner=5):
        out[kp.local_id()] = device + workgroup + grid + grads + _owner

    out = ints(0, 0)
    k(out, 1, 2, 3, 4, grid=2, workgroup=2, device="reference")
    assert_same(out, [15, 15])


def test_a_kernel_looks_like_its_function_and_needs_a_grid():
    assert (affine.__name__, affine.__doc__) == ("affine", "Scales and shifts.")
    with pytest.raises(TypeError, match=r"affine\[n\]"):
        affine(ints(0), ints(0))


@pytest.mark.parametrize("function", [print, 256, lambda **keywords: None, lambda *, device: None])
def test_what_cannot_be_a_kernel(function):
    with pytest.raises(TypeError):
        kp.kernel(function)


@pytest.mark.parametrize(
    "value", [[1], {1}, "1", b"1", np.datetime64(1, "s"), np.array(["a"]), np.ma.array([1])], ids=repr
)
def test_an_argument_of_no_kernel_type_is_refused_by_name(value):
    with pytest.raises(TypeError, match="argument scale of kernel affine"):
        affine[1](ints(1), ints(0), value, device="reference")


@pytest.mark.parametrize("value", [2**63, -(2**63) - 1, 10**400, 1e39], ids=["2^63", "-2^63-1", "10^400", "1e39"])
def test_a_number_too_large_is_refused_and_not_wrapped(value):
    with pytest.raises(OverflowError, match="argument scale"):
        affine[1](floats(1), floats(0), value, device="reference")


@kp.kernel
def annotated(x: kp.Array[kp.f32, 2], n: kp.u8, a: "kp.f32", out: kp.Array[np.int32]):
    out[0] = (n + 200) + int(a * x[0, 0])


@kp.kernel
def for_type_checkers(x: Annotated[kp.Array, kp.Array[kp.f32, 2]], n: Annotated[int, kp.u8, "a remark"], out):
    out[0] = (n + 200) + int(x[0, 0])


def test_an_annotation_may_be_wrapped_in_annotated():
    out = ints(0)
    for_type_checkers[1](np.ones((1, 1), np.float32), 100, out, device="reference")
    assert_same(out, [44 + 1])
    with pytest.raises(TypeError, match=r"argument x .*2-D"):
        for_type_checkers[1](floats(1), 100, out, device="reference")


def test_annotations_give_python_numbers_their_type():
    out = ints(0)
    annotated[1](np.ones((1, 1), np.float32), 100, 3, out, device="reference")
    assert_same(out, [44 + 3])


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"x": np.ones((1, 1))}, TypeError, "x .*2-D array of f32.*f64"),
        ({"x": floats(1)}, TypeError, "x .*2-D.*1-D"),
        ({"x": 1.0}, TypeError, "x .*array"),
        ({"n": 1.5}, TypeError, "n .*u8"),
        ({"n": np.int32(1)}, TypeError, "n .*u8.*i32"),
        ({"n": ints(1)}, TypeError, "n .*u8"),
        ({"n": 256}, OverflowError, "n .*u8"),
        ({"a": np.float64(1)}, TypeError, "a .*f32.*f64"),
        ({"out": floats(1)}, TypeError, "out .*i32"),
    ],
)
def test_annotations_are_checked_on_every_call(wrong, error, message):
    right = {"x": np.ones((1, 1), np.float32), "n": 1, "a": 1.0, "out": ints(0)}
    annotated[1](**right, device="reference")
    with pytest.raises(error, match=f"argument {message}"):
        annotated[1](**right | wrong, device="reference")


def test_an_array_cannot_be_a_constant():
    @kp.kernel
    def k(table: kp.Const):
        pass

    with pytest.raises(TypeError, match="array cannot be"):
        k[1](ints(1), device="reference")


@pytest.mark.parametrize(
    ("grid", "workgroup", "error"),
    [
        (-1, None, ValueError),
        ((1, 1, 1, 1), None, ValueError),
        ((2**40, 2**40), None, ValueError),
        (1.0, None, TypeError),
        (True, None, TypeError),
        (slice(1), None, TypeError),
        (1, 0, ValueError),
        (1, (1, 1), ValueError),
        (1, 1.0, TypeError),
        (1, True, TypeError),
        (1, (1.0,), TypeError),
    ],
    ids=str,
)
def test_a_bad_grid_or_workgroup_is_refused_on_every_call(grid, workgroup, error):
    x, out = ints(1), ints(0)
    k = kp.kernel(affine.python_function)
    for good in (None, (1,) if isinstance(workgroup, tuple) else 1):
        k[1](x, out, workgroup=good, device="reference")
    with pytest.raises(error, match=r"grid|workgroup"):
        k[grid](x, out, workgroup=workgroup, device="reference")


def test_a_grid_may_be_made_of_numpy_integers():
    out = ints(0, 0, 0)
    affine[np.int64(2)](counting(3), out, shift=1, workgroup=np.uint8(1), device="reference")
    assert_same(out, [1, 3, 0])


@pytest.mark.parametrize("name", ["gpu", "CPU", "", "cpu:1", "cuda:x", "cuda:99", "webgpu:99"])
def test_a_device_that_does_not_exist_is_an_error_and_nothing_runs(name):
    out = ints(0)
    with pytest.raises(kp.DeviceError):
        affine[1](ints(1), out, device=name)
    assert_same(out, [0])


def test_each_device_is_listed_or_says_what_to_install():
    listed = kp.devices()
    assert {"cpu", "reference"} <= set(listed)
    for name in {"cuda", "webgpu"} - set(listed):
        with pytest.raises(kp.DeviceError, match=r"(?i)install"):
            affine[1](ints(1), ints(0), device=name)


def test_numpy_arrays_run_on_the_cpu_by_default():
    launches, out = kp.device("cpu").launches, ints(0)
    affine[1](ints(4), out)
    assert (kp.device("cpu").launches, out[0]) == (launches + 1, 8)


@only_on("cpu", "cuda", "webgpu")
def test_arrays_on_another_device_are_refused_and_not_moved(device):
    here, there = kp.zeros(1, kp.i32, device), kp.zeros(1, kp.i32, "reference")
    affine[1](here, kp.zeros(1, kp.i32, device))
    with pytest.raises(ValueError, match=f"out .* is on reference, but x is on {device}"):
        affine[1](here, there)
    with pytest.raises(ValueError, match=r"kp\.asarray"):
        affine[1](here, here, device="reference")


def test_a_numpy_scalar_with_dlpack_is_still_a_number(device):
    class Exported(np.float32):  # as every scalar is from NumPy 2.6 on
        def __dlpack__(self, **options):
            return np.asarray(self).__dlpack__(**options)

        def __dlpack_device__(self):
            return 1, 0

    @kp.kernel
    def double(value, out):
        out[0] = 2 * value

    out = np.zeros(1, np.float32)
    double[1](Exported(1.5), out, device=device)
    assert out[0] == 3
