"""Launches from several threads, and from a forked child."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.running import run_python
from tests.support.values import assert_same, counting

FILL = """
        import os, sys
        import numpy as np
        import kernelpy as kp

        @kp.kernel
        def fill(value, out):
            out[kp.global_id()] = value

        def total(value):
            out = np.zeros(1_000_000, np.int32)
            fill[len(out)](value, out, device=sys.argv[1])
            return out.sum()
"""


@pytest.mark.slow
def test_eight_threads_make_the_first_launches_of_a_process(device):
    script = f"""{FILL}
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as threads:
            print(*threads.map(total, range(8)))
    """
    assert run_python(script, device).split() == [str(n * 1_000_000) for n in range(8)]


def test_threads_that_share_a_kernel_get_their_own_results(device):
    @kp.kernel
    def accumulate(n, x):
        x[kp.global_id()] += n

    together = threading.Barrier(4)

    def work(n):
        x = kp.asarray(counting(20_000), device=device)
        together.wait()
        for _ in range(50):
            accumulate[len(x)](n, x)
        return x.numpy()

    with ThreadPoolExecutor(4) as threads:
        for n, result in enumerate(threads.map(work, range(4))):
            assert_same(result, counting(20_000) + 50 * n)


@only_on("cpu")
def test_python_runs_while_a_cpu_kernel_does(device):
    @kp.kernel
    def wait_for_reply(flags):
        kp.atomic_exchange(flags, 0, 1)
        for _ in range(2**31 - 1):
            if kp.atomic_add(flags, 1, 0):
                flags[2] = 1
                return

    flags = np.zeros(3, np.int32)
    with ThreadPoolExecutor(1) as thread:
        launch = thread.submit(wait_for_reply[1], flags, device=device)
        while not (flags[0] or launch.done()):
            pass
        flags[1] = 1
        launch.result()
    assert_same(flags, [1, 1, 1])


@only_on("cpu")
@pytest.mark.parametrize("threads", [1, 5])
def test_any_number_of_cpu_threads(device, threads):
    assert run_python(f"{FILL}\n        print(total(2))", device, KERNELPY_NUM_THREADS=threads) == "2000000"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_can_use_the_host_and_is_told_to_spawn_for_a_gpu(device):
    script = f"""{FILL}
        total(1)
        if os.fork() == 0:
            import signal
            signal.alarm(120)
            try:
                print(total(2), flush=True)
            except kp.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        print(os.wait()[1], total(3))
    """
    *child, parent = run_python(script, device).split("\n")
    assert parent == "0 3000000"
    assert ("2000000" if device in ("cpu", "reference") else "spawn") in "".join(child)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@only_on("cuda", "webgpu")
def test_a_forked_child_is_refused_every_use_of_the_gpu_and_still_has_the_cpu(device):
    script = f"""{FILL}
        x = kp.zeros(4, kp.i32, sys.argv[1])
        fill[4](1, x)
        if os.fork() == 0:
            import signal
            signal.alarm(120)
            for use in (lambda: fill[4](2, x), x.numpy, x.device.synchronize, lambda: kp.empty(4, kp.i32, x.device)):
                try:
                    use()
                except kp.DeviceError as error:
                    print("spawn" in str(error), flush=True)
            out = np.zeros(2, np.int32)
            fill[2](3, out)
            print(out, flush=True)
            os._exit(0)
        print(os.wait()[1], x.numpy())
    """
    assert run_python(script, device).split("\n") == ["True"] * 4 + ["[3 3]", "0 [1 1 1 1]"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@only_on("cpu")
def test_a_child_forked_while_another_thread_compiles_can_compile(device):
    script = f"""{FILL}
        import signal, threading, time
        compiling = threading.Event()

        class Slow:
            @property
            def value(self):
                compiling.set()
                time.sleep(0.2)
                return 1

        slow = kp.kernel_from_source("def slow(x): x[0] = SLOW.value", dict(SLOW=Slow()))
        threading.Thread(target=slow[1], args=[np.zeros(1)]).start()
        compiling.wait()
        if os.fork() == 0:
            signal.alarm(120)
            print(total(2), flush=True)
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_python(script, device).split() == ["2000000", "0"]
