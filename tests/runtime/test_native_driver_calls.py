"""A native launcher calls a driver itself, if its device says how."""

import ctypes
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelpy as kp
from kernelpy.backends.device import DriverCall, NativeCall
from tests.support.devices import only_on
from tests.support.launchers import is_native, python_calls, warm_up
from tests.support.values import assert_same, counting


def add(n, x):
    x[kp.global_id()] += n


class Driver:
    """Records what it is asked, and runs nothing."""

    def __init__(self):
        self.events, self.stream, self.status = [], 2**40 + 1, 0
        self.block = ctypes.create_string_buffer(256)
        self.function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 8)(self.call)

    def call(self, *words):
        self.events.append((*words, *struct.unpack_from("2q", self.block)))
        return self.status

    def begin(self):
        self.events.append("begin")
        if isinstance(self.stream, Exception):
            raise self.stream
        return self.stream

    def fail(self, block, status):
        raise kp.DeviceError(f"status {status}")

    def get(self, run):
        """Stands in for a device's table of native calls."""
        return NativeCall(
            ctypes.cast(self.function, ctypes.c_void_p).value,
            (2**50, "groups", 1, 1, 0, 7, "stream", 9),
            self.fail,
            most_groups=3,
            coarsening=2,
            group_threads=2,
            driver=DriverCall(self.begin, lambda: self.events.append("end"), ctypes.addressof(self.block)),
        )


@pytest.fixture
def warm(monkeypatch):
    driver, x = Driver(), kp.zeros(16, kp.i32, "reference")
    monkeypatch.setattr(x.device, "_native_calls", driver)
    kernel = warm_up(kp.kernel(add), 4, 0, x)
    driver.events.clear()
    return driver, kernel, x


def test_the_driver_gets_its_words_and_the_block(warm):
    driver, kernel, x = warm
    references = sys.getrefcount(driver.stream)
    assert is_native(kernel, 9, -5, x)
    assert driver.events == ["begin", (2**50, 3, 1, 1, 0, 7, 2**40 + 1, 9, 9, -5), "end"]
    afterwards = sys.getrefcount(driver.stream)
    assert afterwards == references
    assert not x.numpy().any()


def test_the_executable_takes_what_the_driver_cannot(warm):
    driver, kernel, x = warm
    kernel[13](1, x)
    assert driver.events == []
    driver.stream = None
    kernel[2](10, x)
    assert driver.events == ["begin"]
    assert x.numpy().tolist() == [11] * 2 + [1] * 11 + [0] * 3


def test_only_what_began_is_ended_after_an_error(warm):
    driver, kernel, x = warm
    driver.status = 719
    with pytest.raises(kp.DeviceError, match="status 719"):
        kernel[4](1, x)
    driver.stream = LookupError("no stream")
    with pytest.raises(LookupError, match="no stream"):
        kernel[4](1, x)
    assert [event for event in driver.events if isinstance(event, str)] == ["begin", "end", "begin"]


def test_both_launchers_ask_the_same_of_a_mock_of_cuda(request):
    command = [sys.executable, "-m", "tests.runtime.fake_cuda"]
    result = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("the number of workgroups for add") == 4


@only_on("cuda")
def test_cuda_runs_one_python_function_and_follows_the_current_stream(device):
    import cupy

    x = kp.zeros(3000, kp.i32, device)
    kernel = warm_up(kp.kernel(add), 3000, 0, x)
    assert python_calls(lambda: kernel[3000](0, x)) == ["begin"]
    device.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            assert is_native(kernel, 2000, 7, x)
        finally:
            graph = stream.end_capture()
        assert not x.numpy().any()
        graph.launch(stream)
        assert x.numpy().tolist() == [7] * 2000 + [0] * 1000


@only_on("cuda")
def test_cuda_launches_from_new_threads(device):
    xs = [kp.asarray(counting(3000), device=device) for _ in range(4)]
    kernel = warm_up(kp.kernel(add), 3000, 0, xs[0])

    def work(n):
        for _ in range(2000):
            kernel[3000](n, xs[n])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    for n, x in enumerate(xs):
        assert_same(x, counting(3000) + 2000 * n)


@only_on("cuda")
def test_a_launch_that_cuda_refuses_is_an_error_and_frees_the_device(device, monkeypatch):
    class TooManyThreads(dict):
        def get(self, run):
            call = self[run]
            return call._replace(arguments=(*call.arguments[:4], 4096, *call.arguments[5:]))

    monkeypatch.setattr(device, "_native_calls", TooManyThreads())
    x = kp.zeros(8, kp.i32, device)
    with pytest.raises(kp.DeviceError, match="cuda failed: CUDA_ERROR_INVALID"):
        warm_up(kp.kernel(add), 8, 0, x)
    other = threading.Thread(target=kp.kernel(add)[8], args=(1, x), daemon=True)
    other.start()
    other.join(60)
    assert x.numpy().tolist() == [1] * 8
