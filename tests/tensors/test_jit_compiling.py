"""A step goes on while its kernels compile in other processes, and ends as it would have without them."""

import gc
import itertools
import os
import pty
import random
import signal
import subprocess
import sys
import termios

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from kernelpy.backends import hooks, workers
from kernelpy.backends.compiling import Job
from tests.support.devices import only_on
from tests.support.running import search_path

compiled_devices = only_on("cpu", "cuda", "webgpu")
_numbers = itertools.count(random.randrange(1 << 20))  # so that no cache has the kernels


def new_op():
    """It adds 1. On the CPU, a launch of a user's kernel waits only if it has no check that could fail."""
    number = next(_numbers)

    @kp.kernel(checked=False)
    def increment(x, out):
        i = kp.global_id()
        out[i] = x[i] + (1 if x[i] != -number - 1 else 0)

    return T.custom_op(increment, outputs=lambda x: {"out": (x.shape, x.dtype)}, grid=lambda x: x.shape)


def chain(length):
    ops = [new_op() for _ in range(length)]

    def step(x):
        for op in ops:
            x = op(x)
        return x

    return step


@pytest.fixture(autouse=True)
def _two_workers(monkeypatch):
    monkeypatch.setenv("KERNELPY_COMPILE_WORKERS", "2")
    yield
    assert not hooks.active


@pytest.fixture
def started(monkeypatch):
    """The workers, each of which is ready before the step goes on."""
    found, start = [], workers._Worker.__init__

    def start_and_wait(worker):
        start(worker)
        worker.receive()
        found.append(worker)

    monkeypatch.setattr(workers, "START_SECONDS", 0)
    monkeypatch.setattr(workers._Worker, "__init__", start_and_wait)
    yield found
    assert found
    assert all(worker._process.returncode is not None for worker in found)


@pytest.fixture
def done_here(monkeypatch):
    names, result = [], Job.result
    monkeypatch.setattr(Job, "result", lambda job: names.extend([job._kernel] * (not job.is_done)) or result(job))
    return names


@compiled_devices
@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_workers_compile_the_kernels(device, frozen, started, done_here):
    step = T.jit(chain(3), frozen=frozen)
    assert [step(T.full(3, n, device=device)).tolist() for n in range(3)] == [[n + 3] * 3 for n in range(3)]
    assert "increment" not in done_here


@only_on("cpu")
def test_the_job_of_a_worker_that_dies_is_done_here(device, started, done_here, monkeypatch):
    send = workers._Worker.send
    monkeypatch.setattr(workers._Worker, "send", lambda worker, job: send(worker, job) or worker._process.kill())
    assert T.jit(chain(2))(T.zeros(1, device=device)).item() == 2
    assert done_here.count("increment") == 2


@compiled_devices
def test_a_read_or_another_library_sees_the_launches_so_far(device):
    first, second, seen = new_op(), new_op(), []

    @T.jit
    def step(x):
        y = first(x)
        seen.append(hooks.current_hook() is not None)
        seen.append(y.item())
        return second(y)

    result = step(T.zeros(1, device=device))
    assert (seen, hooks.current_hook(), result.item()) == ([True, 1], None, 2)


def test_an_op_on_shared_memory_runs_before_its_owner_writes():
    data, first, second = np.zeros(1, np.float32), new_op(), new_op()
    shared = T.from_dlpack(data)

    @T.jit
    def step(x):
        results = first(x), second(shared)
        data[0] = 10
        return results

    assert [x.item() for x in step(T.zeros(1))] == [1, 1]


def test_on_the_cpu_a_failed_check_is_raised_by_its_op():
    op, table = new_op(), T.arange(3.0)

    @T.jit
    def step(x, index):
        y = op(x)
        with pytest.raises(IndexError):
            T.take(table, index)
        return y

    assert step(T.zeros(1), T.asarray([3])).item() == 1


@compiled_devices
def test_a_kernel_that_does_not_compile_stops_the_step_there(device, monkeypatch):
    good, bad, kept, total = new_op(), new_op(), [], T.zeros(1, device=device)
    good(total).item()
    total += good(total)

    @T.jit
    def step(x):
        kept.append(good(x))
        kept.append(good(bad(x)))
        total.__iadd__(kept[-1])

    def fail(job):
        raise kp.DeviceError("too large")

    with monkeypatch.context() as patch, pytest.raises(kp.DeviceError, match="too large"):
        patch.setattr(Job, "result", fail)
        step(total)
    assert (kept[0].item(), total.item()) == (2, 1)
    with pytest.raises(RuntimeError, match="never computed"):
        kept[1].item()
    step(total)
    assert total.item() == 4


def test_a_frozen_step_whose_kernel_does_not_compile_changes_nothing(monkeypatch):
    op, w = new_op(), T.ones(1, requires_grad=True)

    @T.jit(frozen=True)
    def step(x):
        w.grad = None
        (w * op(x)).sum().backward()

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(workers.Compilations, "wait", lambda _: 1 / 0)
        step(T.zeros(1))
    assert w.grad is None
    step(T.ones(1))
    assert w.grad.item() == 2


def test_a_signal_handler_may_launch_while_the_step_waits(monkeypatch):
    @kp.kernel
    def count(calls):
        calls[0] += 1

    calls, prepare = np.zeros(1, np.int32), type(kp.device("cpu"))._prepare
    monkeypatch.setattr(type(kp.device("cpu")), "_prepare", lambda *args: count[1](calls) or prepare(*args))
    assert (T.jit(chain(2))(T.zeros(1)).item(), calls[0] >= 2) == (2, True)


@compiled_devices
def test_ctrl_c_does_not_wait_for_the_compiler_and_loses_nothing(device, done_here):
    f, kept = chain(2), []

    @T.jit
    def step(x):
        kept.append(f(x))
        signal.default_int_handler(signal.SIGINT, None)

    with pytest.raises(KeyboardInterrupt):
        step(T.zeros(1, device=device))
    assert "increment" not in done_here
    assert kept[0].item() == 2


@compiled_devices
@pytest.mark.parametrize("is_limited", [False, True])
def test_launches_that_wait_keep_no_more_memory(device, is_limited):
    x = T.asarray(np.zeros(1000, np.float32), device=device)
    gc.collect()
    device.reset_peak_memory()
    before = device.memory_used
    device.memory_limit = before + 8000 if is_limited else None
    ops = [new_op(), new_op()]

    @T.jit
    def step(x):
        for number in range(6):
            x = ops[number % 2](x[: len(x) - number // 2])
        return x

    try:
        result = step(x)
    finally:
        device.memory_limit = None
    assert device.peak_memory - before <= 3 * 4000  # the first result is kept, since it is older than the backlog
    assert device.memory_used - before == 4 * len(result)
    assert result.tolist() == [6] * 994


def test_no_workers_are_wanted(monkeypatch):
    monkeypatch.setenv("KERNELPY_COMPILE_WORKERS", "0")
    op = new_op()
    assert T.jit(lambda x: (op(x), hooks.current_hook()))(T.zeros(1))[1] is None
    monkeypatch.setenv("KERNELPY_COMPILE_WORKERS", "many")
    with pytest.raises(ValueError, match="KERNELPY_COMPILE_WORKERS is 'many'"):
        T.jit(new_op())(T.zeros(1))


SCRIPT = """
import os, threading, time
import tensor as T
from kernelpy.backends import workers
from tests.tensors.test_jit_compiling import chain

workers.START_SECONDS = 0
print("imported")
first, second = chain(3), chain(1)
print(T.jit(lambda x: second((first(x), time.sleep(2.1))[0]))(T.zeros(1)).item(), threading.active_count())
try:
    os.wait()
except ChildProcessError:
    print("alone")
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_script_needs_no_guard_and_a_terminal_shows_progress(tmp_path, is_terminal):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    ours, theirs = pty.openpty() if is_terminal else os.pipe()
    if is_terminal:
        termios.tcsetwinsize(theirs, (24, 80))
    environment = os.environ | {"PYTHONPATH": search_path(os.getcwd())}
    printed = subprocess.check_output([sys.executable, script], stderr=theirs, env=environment, text=True, timeout=120)
    os.write(theirs, b".")
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert printed.split() == ["imported", "4.0", "1", "alone"]
    assert "Compiling kernels: " in shown if is_terminal else shown == "."
