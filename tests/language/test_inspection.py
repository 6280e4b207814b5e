"""`kernel.source` shows the code for any target, with no device."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.running import run_python
from tests.support.values import floats

MARKS = {"ir": "brighten", "llvm": "define ", "cuda": "__global__", "wgsl": "@compute"}


@kp.kernel
def brighten(gain, pixels, result):
    position = kp.global_id()
    running_total = 0
    for _ in range(position):
        running_total += pixels[position] * gain
    result[position] = running_total


@pytest.mark.parametrize("target", MARKS)
def test_the_text_is_for_its_target_keeps_the_users_names_and_is_repeatable(target):
    text = brighten.source(target, 2.0, floats(1), floats(1))
    assert all(word in text for word in (MARKS[target], "pixels", "result", "gain", "running_total"))
    assert kp.kernel(brighten.python_function).source(target, 3.0, floats(1, 2), result=floats(1, 2)) == text


@pytest.mark.parametrize("target", MARKS)
def test_the_grid_and_workgroup_can_be_given(target):
    @kp.kernel
    def tile(x):
        x[kp.global_id(0), kp.global_id(1)] = kp.local_id(1)

    x = np.zeros((2, 2), np.int32)
    assert tile.source(target, x, grid=(2, 2), workgroup=(2, 2)) != tile.source(target, x, grid=(2, 2), workgroup=4)
    with pytest.raises(kp.CompileError, match="1-D grid"):
        tile.source(target, x, workgroup=4)


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(ValueError, match="wgsl"):
        brighten.source("metal", 2.0, floats(1), floats(1))


def test_checks_are_removed_where_proved_and_dropped_on_request():
    def unproved(x):
        x[kp.global_id()] = 1

    def proved(x):
        i = kp.global_id()
        own = kp.local(4, kp.f32)
        for k in range(len(x)):
            own[k % 4] += x[k]
        if i < len(x):
            x[i] = own[i & 3]

    assert "check" in kp.kernel(unproved).source("ir", floats(1))
    assert "check" not in kp.kernel(unproved, checked=False).source("ir", floats(1))
    assert "check" not in kp.kernel(proved).source("ir", floats(1))


def test_neither_importing_nor_showing_gpu_source_loads_a_driver():
    script = """
        import sys
        import numpy as np
        import kernelpy as kp

        print(*{"llvmlite", "wgpu", "cupy"} & set(sys.modules), "imported")

        @kp.kernel
        def k(x):
            x[kp.global_id()] = 1

        for target in ("ir", "wgsl", "cuda"):
            k.source(target, np.zeros(1))
        print(*{"llvmlite", "wgpu", "cupy"} & set(sys.modules), "shown")
    """
    assert run_python(script) == "imported\nshown"
