"""Every function keeps its error bound over the whole range of its type."""

import re

import mpmath
import numpy as np
import pytest

import kernelpy as kp
from tests.maths.functions import FUNCTIONS, run, ulps
from tests.support.devices import only_on, require

BOUND = 4
WEBGPU_BOUND = 8  # docs/maths.md derives it
SAMPLES = {np.float32: 30_000, np.float64: 360}

every_function = pytest.mark.parametrize("function", FUNCTIONS, ids=str)
every_float = pytest.mark.parametrize("dtype", SAMPLES)


@every_function
@every_float
@only_on("cpu", "cuda", "webgpu")
def test_error_is_within_the_bound(device, dtype, function):
    require(device, np.dtype(dtype))
    error, operands = function.worst_error(device, dtype, SAMPLES[dtype])
    assert error <= (WEBGPU_BOUND if device.family == "webgpu" else BOUND), f"at {operands}"


@pytest.mark.parametrize("function", [each for each in FUNCTIONS if str(each) in "erfinv j0 j1 i0 i1".split()], ids=str)
def test_the_interpreters_own_special_functions(function):
    assert function.worst_error(kp.device("reference"), np.float64, 120)[0] <= 3


@every_function
@every_float
@only_on("cuda")
def test_cuda_gives_the_bits_of_the_cpu(device, dtype, function):
    operands = function.inputs(dtype, 100_000, seed=1)
    ours, theirs = (function.on(where, operands) for where in (device, "cpu"))
    assert np.where(np.isnan(ours), np.nan, ours).tobytes() == np.where(np.isnan(theirs), np.nan, theirs).tobytes()


@pytest.mark.parametrize("angle", [np.float32(16367173 * 2.0**72), np.float64(6381956970095103 * 2.0**797)])
@only_on("cpu", "cuda", "webgpu")
def test_the_angles_nearest_to_a_quarter_turn(device, angle):
    require(device, angle.dtype)
    assert ulps(run(kp.cos, device, np.array([angle])), np.float64(mpmath.cos(float(angle)))) <= BOUND


@only_on("cpu", "cuda", "webgpu")
def test_an_element_does_not_depend_on_the_path_that_its_neighbours_take(device):
    def function(x):
        return kp.sin(x) + kp.log(x) + kp.fmod(x, 0.3)

    x = np.linspace(0.5, 9, 256, dtype=np.float32)
    mixed = x.copy()
    mixed[::3] = np.resize(np.float32([1e30, 1e-42, -1, np.inf, np.nan]), len(x[::3]))
    common = x == mixed
    np.testing.assert_array_equal(run(function, device, mixed)[common], run(function, device, x)[common])


def test_f32_needs_no_64_bit_type():
    calls = tuple((getattr(kp, function.name), function.arity) for function in FUNCTIONS)

    @kp.kernel
    def everything(x):
        for function, arity in (*calls, (kp.fmod, 2)):
            x[0] = function(*(x[0], x[1])[:arity])

    assert not re.search(r"\b[iuf]64\b", everything.source("wgsl", np.zeros(2, np.float32)))
