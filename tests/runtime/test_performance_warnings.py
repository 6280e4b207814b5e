import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends.cuda.architectures import HOPPER
from kernelpy.backends.cuda.emitter import emit
from kernelpy.backends.cuda.tensor_cores.misses import warn_of_misses
from tests.support.compiling import translation
from tests.support.devices import only_on

GAIN = 0
settings = SimpleNamespace(gain=0)


def warnings_of(action, count=1):
    with warnings.catch_warnings(record=True, action="default") as caught:
        for step in range(count):
            action(step)
    return [each for each in caught if each.category is kp.PerformanceWarning]


def from_a_global(x):
    x[0] = GAIN


def from_an_attribute(x):
    x[0] = settings.gain


@pytest.mark.parametrize(("function", "name"), [(from_a_global, "GAIN"), (from_an_attribute, "gain")])
def test_a_number_from_outside_that_keeps_changing(function, name, monkeypatch):
    kernel, x = kp.kernel(function), np.zeros(1, np.int32)

    def launch(step):
        monkeypatch.setitem(globals(), "GAIN", step)
        settings.gain = step
        kernel[1](x, device="reference")
        assert x[0] == step

    (warning,) = warnings_of(launch, 30)
    assert f"{name}, which it reads from outside" in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, function.__code__.co_firstlineno)


def test_a_list_from_outside_that_keeps_changing():
    weights, x = [0, 1], np.zeros(1, np.int32)

    @kp.kernel
    def total(x):
        x[0] = sum(weights)

    def launch(step):
        weights[0] = step
        total[1](x, device="reference")
        assert x[0] == step + 1

    (warning,) = warnings_of(launch, 15)
    assert "a number, which it reads from outside" in str(warning.message)


def scaled(x, gain: kp.Const, offset: kp.Const = 0):
    x[0] = gain + offset


def test_a_constant_that_keeps_changing():
    kernel, x = kp.kernel(scaled), np.zeros(1, np.int32)
    (warning,) = warnings_of(lambda step: kernel[1](x, step, device="reference"), 30)
    assert "the constant gain" in str(warning.message)


def test_a_shape_that_keeps_changing():
    @kp.kernel
    def first(x, shape: kp.Const):
        x[0] = shape[0]

    assert len(warnings_of(lambda step: first[1](np.zeros(1, np.int32), (step, 2), device="reference"), 15)) == 1


def test_a_few_values_of_each_constant_and_the_candidates_of_autotune_are_fine():
    kernel, x = kp.kernel(scaled), np.zeros(1, np.int32)
    assert not warnings_of(lambda step: kernel[1](x, *divmod(step, 5), device="reference"), 50)

    @kp.autotune(unused=list(range(13)))
    @kp.kernel
    def tuned(x, unused: kp.Const):
        x[0] = 1

    assert not warnings_of(lambda _: tuned[1](x))


def product(a, out, width: kp.Const):
    kp.tile.store(out, (0, 0), kp.tile.load(a, (0, 0), (64, 64)) @ kp.tile.load(a, (0, 0), (64, width)))


@pytest.mark.parametrize(
    ("dtype", "width", "count"), [(np.float16, 520, 1), (np.float16, 40, 0), (np.float16, 1, 0), (np.float32, 520, 0)]
)
def test_only_a_large_product_of_a_tensor_core_type_that_misses_them(dtype, width, count):
    given = np.zeros((64, 64), dtype), np.zeros((64, 64), np.float32), width
    obstacles = emit(translation(kp.kernel(product), *given, for_gpu=True), HOPPER).obstacles
    caught = warnings_of(lambda _: warn_of_misses("product", obstacles, HOPPER), 3)
    assert [each.lineno for each in caught] == [product.__code__.co_firstlineno + 1] * count
    assert all("registers" in str(each.message) for each in caught)


@only_on("cuda")
def test_a_launch_on_cuda_gives_it(device):
    with pytest.warns(kp.PerformanceWarning, match="not on tensor cores"):
        kp.kernel(product)[1](np.zeros((64, 64), np.float16), np.zeros((64, 64), np.float32), 520, device=device)
