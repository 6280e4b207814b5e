"""A user's signal handlers, during a launch or a compilation."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kernelpy.backends.compiling import compiling
from tests.support.devices import only_on
from tests.support.running import run_python
from tests.support.signals import arrays, handled_by, on_the_host, signalled_once, wait_for_reply
from tests.support.values import assert_same, counting


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    with handled_by(signal.default_int_handler):  # a shell makes its background jobs ignore SIGINT
        yield


@on_the_host
def test_a_handler_that_returns_lets_the_launch_go_on(device):
    flags, out, inner = np.zeros(2, np.int32), counting(512, dtype=np.float32), np.zeros(512, np.float32)

    def reply(*_):
        wait_for_reply[512](np.int32([0, 1]), inner, device=device)  # while the pool is busy
        thread.submit(keep_replying)

    def keep_replying():  # the interpreter's atomic is several steps of Python, so it can overwrite one store
        while not is_over.wait(0.001):
            flags[1] = 1

    is_over = threading.Event()
    with ThreadPoolExecutor(1) as thread, handled_by(reply), signalled_once(flags.any):
        try:
            wait_for_reply[512](flags, out, device=device)
        finally:
            is_over.set()
    assert_same(out, counting(512, dtype=np.float32) + 1)
    assert_same(inner, np.ones(512, np.float32))


has_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no interval timers")


@has_timers
@only_on("cpu")
@pytest.mark.parametrize("threads", [8, 1_000_000], ids=["alone", "in the pool"])
def test_a_handler_that_is_quicker_than_the_compiler_may_launch(device, threads):
    script = """
        import faulthandler, signal, sys, time
        import numpy as np
        import kernelpy as kp
        from tests.support.nests import count

        def launch(*_):
            count[len(x)](x, counts)
            launches.append(None)

        faulthandler.dump_traceback_later(60, exit=True)
        x, counts, launches = np.arange(int(sys.argv[1]), dtype=np.int32) % 8, np.zeros(8, np.int32), []
        signal.signal(signal.SIGALRM, launch)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        while len(launches) < 50:
            time.sleep(0.001)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(counts.sum() - len(launches) * len(x), signal.getsignal(signal.SIGALRM) is launch)
    """
    assert run_python(script, threads, KERNELPY_CACHE_MB=0) == "0 True"


@has_timers
def test_a_handler_never_meets_half_of_an_import(device):
    script = """
        import signal, sys, threading, traceback
        import numpy as np
        import kernelpy as kp

        def signal_in_each_import(event, arguments):
            if event == "import" and threading.current_thread() is threading.main_thread():
                importing.append(arguments[0])
                signal.raise_signal(signal.SIGALRM)

        def launch(*_):
            if any("importlib" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)):
                interrupted.append(importing[-1])
            else:
                add[4](counts)
                launches.append(None)

        add = kp.kernel_from_source("def add(x): kp.atomic_add(x, kp.global_id(), kp.i32(kp.cos(0.0 * x[4])))")
        counts, launches, importing, interrupted = np.zeros(5, np.int32), [], [], []
        signal.signal(signal.SIGALRM, launch)
        sys.addaudithook(signal_in_each_import)
        x = kp.zeros(5, kp.i32, device=sys.argv[1])
        for _ in range(1 if sys.argv[1] == "reference" else 2000):
            add[4](x)
        with kp.capture(device=sys.argv[1]) as graph:
            add[4](x)
        graph.replay()
        kp.lib.sum(kp.zeros(4, kp.bf16, device=sys.argv[1])).numpy()
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print(interrupted, counts[0] == len(launches) > 0)
    """
    assert run_python(script, device) == "[] True"


def test_a_signal_waits_for_the_outermost_compilation_and_is_handled_once():
    handled = []
    with handled_by(lambda *_: handled.append(None)), compiling("outer"):
        with compiling("inner"):
            signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert not handled
    assert len(handled) == 1


def test_ctrl_c_does_not_wait_for_a_compilation():
    with compiling("slow"), pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@has_timers
@only_on("cpu")
def test_a_handler_s_updates_outlast_the_plain_ones_that_it_interrupts(device):
    script = """
        import signal
        import numpy as np
        import kernelpy as kp

        add = kp.kernel_from_source('''
        def add(n, total):
            kp.atomic_add(total, 0, 1)
            for _ in range(n):
                for _ in range(4):
                    kp.atomic_add(total, 0, 1)
        ''')

        def launch(*_):
            add[1](0, total)
            launches.append(None)

        total, launches, n = np.zeros(1), [], 400_000_000
        assert "plain update" in add.explain(n, total, grid=1)
        add[1](0, np.zeros(1))
        signal.signal(signal.SIGALRM, launch)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        add[1](n, total)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(total[0] - 4 * n - 1 - len(launches))
    """
    assert run_python(script) == "0.0"


@on_the_host
def test_a_handler_s_own_exception_is_raised_with_its_traceback(device):
    def give_up(*_):
        raise TimeoutError("too slow")

    flags = np.zeros(2, np.int32)
    with handled_by(give_up), pytest.raises(TimeoutError, match="too slow") as caught, signalled_once(flags.any):
        wait_for_reply[8](flags, arrays()[1], device=device)
    assert caught.traceback[-1].name == "give_up"
