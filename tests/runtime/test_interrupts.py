"""Ctrl-C during a launch on the host."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from tests.support.devices import only_on
from tests.support.launchers import warm_up
from tests.support.running import run_python, start_python
from tests.support.signals import arrays, handled_by, on_the_host, signalled_once, wait_for_reply
from tests.support.values import assert_same

ENDLESS = 2**31 - 1


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    with handled_by(signal.default_int_handler):  # a shell makes its background jobs ignore SIGINT
        yield


def interrupt(launch, started):
    with pytest.raises(KeyboardInterrupt), signalled_once(started.any):
        launch()


@kp.kernel
def endless_while(n, started, out):
    i = kp.global_id()
    kp.atomic_exchange(started, 0, 1)
    x = kp.u32(2 * i + 1)
    while n > 0 and x != 0:
        x *= 3
    out[i] = x


@kp.kernel
def long_for(n, started, out):
    kp.atomic_exchange(started, 0, 1)
    x = 0.0
    for _ in range(kp.i64(n) << 30):
        x = 0.5 * x + 1
    out[kp.global_id()] = x


@kp.kernel
def nest_of_short_loops(n, started, out):
    kp.atomic_exchange(started, 0, 1)
    x, m = 0.0, min(n, 1000)
    for _a in range(m):
        for _b in range(m):
            for _c in range(m):
                for _d in range(m):
                    x = 0.5 * x + 1
    out[kp.global_id()] = x


@kp.kernel
def ragged_for(n, started, out):
    i = kp.global_id()
    kp.atomic_exchange(started, 0, 1)
    x = 0.0
    for _ in range(i, kp.i64(n) << 30):
        x = 0.5 * x + 1
    out[i] = x


@kp.kernel(workgroup=8)
def endless_barriers(n, started, out):
    part, t = kp.shared(8, kp.f32), kp.local_id()
    kp.atomic_exchange(started, 0, 1)
    x = 1.0
    while n > 0:
        part[t] = x
        kp.barrier()
        x = part[7 - t]
        kp.barrier()
    out[kp.global_id()] = x


@on_the_host
@pytest.mark.parametrize("kernel", [endless_while, long_for, nest_of_short_loops, ragged_for, endless_barriers])
@pytest.mark.parametrize("threads", [8, 512], ids=["alone", "in the pool"])
def test_ctrl_c_stops_any_loop_and_the_device_goes_on(device, kernel, threads):
    started, out = arrays(threads)
    interrupt(lambda: kernel[threads](ENDLESS, started, out, device=device), started)
    out[:] = np.nan
    kernel[threads](0, started, out, device=device)
    assert not np.isnan(out).any()


@only_on("cpu")
@pytest.mark.parametrize("tier", ["general", "generated", "native", "graph"])
def test_ctrl_c_stops_a_launch_on_every_path(device, tier):
    kernel = kp.kernel(endless_while.python_function)
    started, out = (kp.from_dlpack(x) for x in arrays())
    if tier == "generated":
        kernel[8](0, started, out)
    elif tier == "native":
        warm_up(kernel, 8, 0, started, out)
    elif tier == "graph":
        with kp.capture() as graph:
            kernel[8](ENDLESS, started, out)
    flag = np.from_dlpack(started)
    flag[:] = 0
    interrupt(graph.replay if tier == "graph" else lambda: kernel[8](ENDLESS, started, out), flag)


HUGE_GRID = """
        import signal, sys, threading
        import numpy as np
        import kernelpy as kp

        @kp.kernel
        def mark(started):
            if kp.global_id(1) == 0:
                kp.atomic_exchange(started, 0, 1)

        def send():
            while not started[0]:
                pass
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        started = np.zeros(1, np.int32)
        threading.Thread(target=send, daemon=True).start()
        try:
            mark[2**30, 2**30](started, device=sys.argv[1])
        except KeyboardInterrupt:
            print("stopped")
"""


@on_the_host
@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_a_huge_grid(device, threads):
    assert run_python(HUGE_GRID, device, KERNELPY_NUM_THREADS=threads) == "stopped"


@only_on("cpu")
def test_ctrl_c_stops_a_kernel_on_tiles(device):
    @kp.kernel
    def squares(n, x, out):
        t = tile.load(x, (0, 0), (16, 16))
        for _ in range(n):
            for _ in range(n):
                tile.store(out, (0, 0), t)
                t = t @ t

    x, out = np.eye(16, dtype=np.float32), np.zeros((16, 16), np.float32)
    interrupt(lambda: squares[1](ENDLESS, x, out), out)


@only_on("cpu")
def test_ctrl_c_stops_a_long_graph_of_short_launches(device):
    @kp.kernel
    def step(count, x):
        total = x[0]
        for _ in range(10_000):
            total = 0.5 * total + 1
        x[0] = total
        count[0] += 1

    count, x, launches = np.zeros(1, np.int32), kp.zeros(1), 200_000
    with kp.capture() as graph:
        step[1](kp.from_dlpack(count), x)
    interrupt(kp.device(device)._link(graph._steps * launches), count)
    assert count[0] < launches


@only_on("cpu")
def test_ctrl_c_stops_the_workers_while_the_caller_waits(device):
    @kp.kernel(workgroup=1)
    def last_group_spins(started):
        if kp.group_id() == 1:
            while kp.atomic_exchange(started, 0, 1) < 2:
                pass
        while kp.atomic_add(started, 0, 0) == 0:  # so the second group is another thread's
            pass

    if kp.device(device).capabilities.cores == 1:
        pytest.skip("there are no workers")
    started, _ = arrays()
    interrupt(lambda: last_group_spins[2](started), started)


@on_the_host
def test_ctrl_c_is_not_lost_while_a_kernel_prints(device, monkeypatch):
    class Interrupted:
        def write(self, text):
            raise KeyboardInterrupt

    @kp.kernel
    def chatter(n):
        for k in range(n):
            print(k)

    monkeypatch.setattr(sys, "stdout", Interrupted())
    with pytest.raises(KeyboardInterrupt):
        chatter[1](ENDLESS, device=device)


@only_on("cpu")
def test_ctrl_c_leaves_the_launches_of_other_threads_alone(device):
    flags, theirs = np.zeros(2, np.int32), np.zeros(512, np.float32)
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(wait_for_reply[512], flags, theirs)
        while not (flags[0] or other.done()):
            pass
        started, out = arrays(512)
        try:
            interrupt(lambda: endless_while[512](ENDLESS, started, out), started)
            assert not other.done()
        finally:
            flags[1] = 1
        other.result()
    assert_same(theirs, np.ones(512, np.float32))


@only_on("cpu")
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
def test_polls_leave_a_long_loop_s_values_as_they_were(device, dtype):
    @kp.kernel
    def sums(start, stop, out):
        i = kp.global_id()
        total, steps = kp.u32(0), kp.u32(i)
        for k in range(start, stop):
            total = total * 3 + (kp.u32(k) ^ kp.u32(i))
        while steps < 1_000_000:
            total ^= steps
            steps += 1
        out[i] = total

    stop, count = np.iinfo(dtype).max, 300_001
    out, lanes = np.zeros(64, np.uint32), np.arange(64, dtype=np.uint32)
    sums[64](dtype(stop - count), dtype(stop), out)
    ks = np.arange(stop - count, stop, dtype=dtype).astype(np.uint32)
    powers = np.cumprod(np.uint32([1, *[3] * (count - 1)]), dtype=np.uint32)[::-1]
    totals = [((ks ^ i) * powers).sum(dtype=np.uint32) for i in lanes]
    assert_same(out, totals ^ np.uint32([np.bitwise_xor.reduce(np.arange(i, 1_000_000)) for i in lanes]))


def test_a_long_loop_may_leave_at_once(device):
    @kp.kernel
    def first(start, stop, out):
        for k in range(start, stop):
            out[kp.global_id()] = k
            break

    out = np.zeros(4, np.int32)
    first[4](7, ENDLESS, out, device=device)
    assert_same(out, [7] * 4)


@only_on("cpu")
def test_the_last_worker_wakes_the_caller_without_a_timer(device):
    """A timer's shortest sleep is 15 ms on Windows. Here it is made an hour."""
    script = """
        import numpy as np
        import kernelpy as kp
        from kernelpy.backends.cpu import pool

        pool._WAIT_MICROSECONDS, pool._SPINS = 3600 * 10**6, 0

        @kp.kernel(workgroup=1)
        def uneven(lengths, out):
            i, x = kp.group_id(), 0.0
            for _ in range(lengths[i]):
                x = 0.5 * x + 1
            out[i] = x

        generator, out = np.random.default_rng(0), np.zeros(6, np.float32)
        for _ in range(300):
            uneven[6](generator.integers(100, 100_000, 6, np.int32), out)
        print(out.sum())
    """
    assert run_python(script, KERNELPY_NUM_THREADS=3) == "12.0"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@only_on("cpu")
def test_a_signal_from_outside_stops_a_child_that_another_thread_forked(device):
    script = """if True:
        import os, signal, threading
        import numpy as np
        import kernelpy as kp

        spin = kp.kernel_from_source('''
def spin(n, x):
    print(n)
    while n > 0:
        x[0] += 1
''')

        def fork():
            if os.fork() == 0:
                try:
                    spin[1](os.getpid(), np.zeros(1))
                except KeyboardInterrupt:
                    print("stopped", flush=True)
                os._exit(0)
            os.wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        spin[1](0, np.zeros(1))
        threading.Thread(target=fork).start()
    """
    with start_python("-u", "-c", script) as process:
        assert process.stdout.readline() == "0\n"
        child = int(process.stdout.readline())
        os.kill(child, signal.SIGINT)
        try:
            assert process.communicate(timeout=60)[0] == "stopped\n"
        except subprocess.TimeoutExpired:
            os.kill(child, signal.SIGKILL)
            raise
