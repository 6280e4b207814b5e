"""Every device gets native launchers, which are compiled in the background unless the device is the CPU."""

import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.runtime.launch import dispatch
from tests.support.devices import only_on
from tests.support.launchers import is_native, launchers, wait_for_compilation, warm_up
from tests.support.values import assert_same, counting


def add(n, x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] = x[i, j] + n


def pair(device, *shape):
    return kp.asarray(counting(*shape), device=device), kp.zeros(shape, kp.i32, device)


def test_one_launcher_serves_other_grids_values_and_arrays(device):
    kernel = warm_up(kp.kernel(add), (2, 4), 1, *pair(device, 2, 4))
    for shape, n in [((3, 8), -5), ((70, 300), 2**30)]:
        x, out = pair(device, *shape)
        assert is_native(kernel, shape, n, x, out)
        assert_same(out, counting(*shape) + np.int32(n))


def test_an_index_error_gets_out(device):
    x, out = pair(device, 2, 4)
    kernel = warm_up(kp.kernel(add), (2, 4), 1, x, out)
    with pytest.raises(IndexError, match=r"x\[i, j\]"):
        kernel[3, 4](1, x, out)
        device.synchronize()


def test_it_keeps_no_storage(device):
    x, out = pair(device, 2, 4)
    kernel = warm_up(kp.kernel(add), (2, 4), 1, x, out)
    device.synchronize()
    counts = sys.getrefcount(x._storage), sys.getrefcount(out._storage)
    assert all(is_native(kernel, (2, 4), 1, x, out) for _ in range(5))
    device.synchronize()
    assert (sys.getrefcount(x._storage), sys.getrefcount(out._storage)) == counts


def test_launches_go_on_without_llvm(monkeypatch):
    kernel, (x, out) = kp.kernel(add), pair("reference", 1, 4)
    monkeypatch.setattr(dispatch, "COMPILE_AFTER", 1)
    monkeypatch.setitem(sys.modules, "kernelpy.runtime.launch.native_launcher", None)
    for n in range(4):
        kernel[1, 4](n, x, out)
        wait_for_compilation()
    assert [launcher.native for launcher in launchers(kernel)] == [None]
    assert_same(out, counting(1, 4) + 3)


@only_on("reference", "webgpu", "cuda")
def test_launches_do_not_wait_for_the_compiler(device, monkeypatch):
    may_compile, compile = threading.Event(), dispatch.Dispatcher._compile
    monkeypatch.setattr(dispatch, "COMPILE_AFTER", 1)
    monkeypatch.setattr(dispatch.Dispatcher, "_compile", lambda *both: may_compile.wait(60) and compile(*both))
    kernel, (x, out) = kp.kernel(add), pair(device, 1, 4)
    assert not any(is_native(kernel, (1, 4), n, x, out) for n in range(5))
    may_compile.set()
    wait_for_compilation()
    assert is_native(kernel, (1, 4), 7, x, out)
    assert_same(out, counting(1, 4) + 7)


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "atexit.register(lambda: [launch(other) for _ in range(3)])",
        "if not (child := os.fork()): [launch(each) for each in (fill, other) * 3]; sys.exit()\n"
        "assert os.waitpid(child, 0)[1] == 0",
    ],
    ids=["exit", "launch at exit", "fork"],
)
def test_a_program_may_end_or_fork_while_llvm_is_loading(ending):
    program = """
        import atexit, os, sys
        import kernelpy as kp
        from kernelpy.runtime.launch import dispatch

        dispatch.COMPILE_AFTER = 1
        fill, other = (kp.kernel_from_source("@kernel\\ndef f(x):\\n    x[0] = 1") for _ in range(2))
        launch = lambda kernel: kernel[1](kp.zeros(1, device="reference"))
        launch(fill)
        assert "llvmlite" not in sys.modules
        launch(fill)
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(program) + ending]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
