"""`fuzz` passes right kernels, and finds and shrinks a fault that is planted in one."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

import kernelpy as kp
import missing_barrier
from kernelpy.testing import NothingCompared, ParityError, array, check_parity, fuzz, output, scalar
from kernelpy.testing.strategies import edge_cases
from tests.support.devices import only_on, require
from tests.testing.kernels import MATRIX, RESULT, RIGHT, VECTOR, saxpy, stable_softmax

PLANTED = {}


@only_on("cpu", "cuda", "webgpu")
@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.slow
def test_a_right_kernel_raises_no_alarm(device, name):
    case = RIGHT[name]
    require(device, *(spec.dtype for spec in case["args"].values() if hasattr(spec, "dtype")))
    reference = case["reference"] if device == "cpu" else None  # that comparison is the same for every device
    counts = fuzz(**case | dict(reference=reference), devices=[device], max_examples=12)
    assert counts[device.name] > 0


def planted(message, reference=None, grid="n", workgroup=None, **args):
    def register(function):
        kernel = kp.kernel(function, workgroup=workgroup)
        PLANTED[function.__name__] = message, dict(kernel=kernel, grid=grid, args=args, reference=reference)

    return register


@planted(r"differ at out\[0\]", lambda x: x * math.pi, x=VECTOR, out=RESULT)
def constant_wrong_by_a_thousandth(x, out):
    i = kp.global_id()
    out[i] = x[i] * (math.pi * 1.001)


@planted("differ", lambda x: x.sum(axis=1) / 3, grid="m", x=MATRIX, out=output(kp.f32, "m"))
def constant_wrong_after_a_long_sum(x, out):
    i, total = kp.global_id(), 0
    for value in x[i]:
        total += value
    out[i] = total * 0.333


@planted("The true result is finite", stable_softmax, grid="m", x=MATRIX, out=output(kp.f32, "m, n"))
def softmax_that_overflows(x, out):
    i, total = kp.global_id(), 0
    for value in x[i]:
        total += math.exp(value)
    for j in range(x.shape[1]):
        out[i, j] = math.exp(x[i, j]) / total


@planted("The true result is finite", lambda x: np.log(1 + np.exp(x)), x=VECTOR, out=RESULT)
def softplus_that_overflows_as_its_reference_does(x, out):
    i = kp.global_id()
    out[i] = math.log(1 + math.exp(x[i]))


@planted("differ", lambda x: x > 1, x=VECTOR, out=RESULT)
def wrong_at_the_threshold(x, out):
    i = kp.global_id()
    out[i] = 1 if x[i] >= 1 else 0


@planted("differ", np.rint, x=array(kp.f32, "n", elements=st.integers(0, 9).map(lambda k: k / 2)), out=RESULT)
def halves_rounded_up(x, out):
    i = kp.global_id()
    out[i] = math.floor(x[i] + 0.5)


@planted("differ at old", lambda x: (x + 1, x), x=array(kp.i32, "n"), old=output(kp.i32, "n"))
def new_value_of_an_atomic(x, old):
    i = kp.global_id()
    old[i] = kp.atomic_add(x, i, 1) + 1


@planted("The true result is finite", np.hypot, x=VECTOR, y=VECTOR, out=RESULT)
def length_that_overflows(x, y, out):
    i = kp.global_id()
    out[i] = math.sqrt(x[i] * x[i] + y[i] * y[i])


@planted(r"index 1 .*\(1,\)", workgroup=64, x=VECTOR, out=RESULT)
def missing_guard(x, out):
    i = kp.global_id()
    out[i] = x[i]


@planted(r"out\[0\] is left unwritten", grid="n // 2", x=VECTOR, out=RESULT)
def odd_element_left_out(x, out):
    i = 2 * kp.global_id()
    out[i], out[i + 1] = x[i + 1], x[i]


@planted(r"(?s)differ at out\[1000\].*\(1001,\)", lambda x: x, x=VECTOR, out=RESULT)
def wrong_past_a_thousand(x, out):
    i = kp.global_id()
    out[i] = x[i % 1000]


@planted("differ", lambda x: x.T, grid="n, n", x=array(kp.i32, "n, n"), out=output(kp.i32, "n, n"))
def axes_not_swapped(x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] = x[i, j]


@planted(
    "differ", lambda x, y: (x.astype(int) + y) // 2, x=array(kp.u8, "n"), y=array(kp.u8, "n"), out=output(kp.u8, "n")
)
def mean_that_wraps(x, y, out):
    i = kp.global_id()
    out[i] = (x[i] + y[i]) // 2


@planted("differ", lambda x: x.max(axis=1), grid="m", x=MATRIX, out=output(kp.f32, "m"))
def maximum_from_zero(x, out):
    i, top = kp.global_id(), 0.0
    for value in x[i]:
        top = max(top, value)
    out[i] = top


@planted("differ", lambda x: x.sum(), workgroup=32, x=VECTOR, total=output(kp.f32, 1, fill=0))
def last_element_not_summed(x, total):
    i = kp.global_id()
    kp.atomic_add(total, 0, x[i] if i < len(x) - 1 else 0)


@planted(r"race on most\[0\]", x=VECTOR, most=output(kp.f32, 1, fill=0))
def maximum_without_atomics(x, most):
    if x[kp.global_id()] > most[0]:
        most[0] = x[kp.global_id()]


@planted("uninitialised.*\n(.*\n)*.*fill=", x=VECTOR, out=RESULT)
def output_added_to(x, out):
    i = kp.global_id()
    out[i] += x[i]


@planted("still running after", x=array(kp.f32, 1, elements=st.sampled_from([1, 9, math.inf])), grid=1)
def loop_that_never_ends(x):
    while x[0] > 1:
        x[0] /= 2


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found_and_its_snippet_reproduces_it(name):
    message, case = PLANTED[name]
    with pytest.raises(ParityError, match=message) as caught:
        fuzz(**case, devices=["cpu"])
    report, snippet = str(caught.value).split("\n\nTo reproduce:\n\n")
    if name != "loop_that_never_ends":
        with pytest.raises(ParityError) as again:
            exec(snippet, {})
        assert str(again.value).splitlines()[0] == report.splitlines()[0]


def test_it_draws_every_key_size_and_layout_and_edge_case_values():
    seen = []

    def record(a, x, y):
        seen.append(x)
        return a * x + y

    fuzz(**RIGHT["saxpy"] | dict(reference=record), devices=[], max_examples=1)
    assert {len(x) for x in seen} >= {0, 1, 255, 256, 257, 1025}

    class Watched(kp.Kernel):
        def _read_arguments(self, grid, workgroup, given, in_host_memory):
            seen.append(given[1])
            return super()._read_arguments(grid, workgroup, given, in_host_memory)

    seen.clear()
    watched = RIGHT["saxpy"] | dict(kernel=Watched(saxpy.python_function))
    fuzz(**watched, devices=[], max_examples=1)
    assert {x.strides for x in seen} >= {(4,), (8,), (-4,)}
    assert any(x.ctypes.data % 16 and x.strides == (4,) for x in seen if x.size)
    values = np.concatenate(seen)
    assert np.isnan(values).any() and np.isinf(values).any() and ((values > 0) & (values < 1e-38)).any()


@pytest.mark.parametrize("seed", range(3))
def test_one_example_pairs_each_edge_case_value_with_others(seed):
    seen = []

    def record(a, x, y):
        seen.append((a, x, y))
        return a * x + y

    fuzz(**RIGHT["saxpy"] | dict(reference=record), devices=[], max_examples=1, seed=seed)
    a, x, y = seen[-1]
    assert a != 0 and np.isfinite(a)
    assert len(set(map(repr, x))) == len(set(map(repr, y))) == len(edge_cases(kp.f32))
    assert (np.isnan(x) & ~np.isnan(y)).any()


def test_sizes_strategies_and_plain_values_stand_for_arguments():
    @kp.kernel
    def affine(x, scale, shift, negate: kp.Const, out, step=1):
        i = kp.global_id()
        out[i] = (-1 if negate == "yes" else 1) * x[i * step] * scale + shift

    seen = set()

    def reference(negate, shift, scale, x):
        seen.add((len(x), negate, scale, shift in (1, 2), set(x) <= {3, 4}))
        return (-1 if negate == "yes" else 1) * x * scale + shift

    x = array(kp.i32, "n", elements=st.integers(3, 4))
    args = (x, 5, scalar(kp.i32, st.integers(1, 2)), st.sampled_from(["yes", "no"]), output(kp.i32, lambda n: n))
    fuzz(affine, grid=lambda n: n, args=args, reference=reference, devices="cpu", sizes=dict(n=7), max_examples=20)
    assert seen == {(7, "yes", 5, True, True), (7, "no", 5, True, True)}


def test_a_search_that_compares_nothing_fails():
    with pytest.raises(NothingCompared, match="with cpu"):
        fuzz(**RIGHT["saxpy"] | dict(reference=None), devices=["cpu"], sizes=dict(n=0), max_examples=3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(args=dict(x=VECTOR)), TypeError, "missing a required argument: 'a'"),
        (dict(grid="n; m"), ValueError, "a shape is names"),
        (dict(grid=lambda size: size), ValueError, "dimension size, but the dimensions are: n"),
        (dict(grid="n / 2"), ValueError, "integer arithmetic"),
        (dict(grid="N"), ValueError, "dimension N, but"),
        (dict(sizes=dict(k=1)), ValueError, "names k"),
        (dict(reference=lambda p: p), TypeError, "the inputs are: a, x, y"),
        (dict(reference=lambda a, x, y: (x, y)), TypeError, "returned 2 values, but the outputs are: out"),
        (dict(reference=lambda a, x, y: 1 / 0), ZeroDivisionError, "division"),
        (dict(devices=["tpu"]), kp.DeviceError, "no device 'tpu'"),
        (dict(max_examples=0), ValueError, "at least 1"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(change, error, message):
    with pytest.raises(error, match=message):
        fuzz(**RIGHT["saxpy"] | dict(devices=[]) | change)


@pytest.mark.slow
def test_the_example_shrinks_a_missing_barrier_to_one_element_past_a_tile():
    with pytest.raises(ParityError, match=r"(?s)race on [ab]_tile.*reads it here.*writes it here.*\(1, 9\).*\(9, 1\)"):
        missing_barrier.check(waits_to_refill=False)
    a = np.ones((9, 9), np.float32)
    assert check_parity(missing_barrier.matmul, a.shape, (a, a, a + 1, True), reference=np.matmul)["reference="] == 81
