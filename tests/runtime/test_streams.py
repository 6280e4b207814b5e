"""Work on `cuda` goes to CuPy's current stream, even one that the default stream does not wait for."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.values import assert_same

pytestmark = only_on("cuda")

LENGTH, STEPS = 1 << 18, 20_000


@kp.kernel
def write_slowly(steps, x):
    i = kp.global_id()
    state = x[i]
    for _ in range(steps):
        state = (state * 5 + 3) & 1023
    x[i] = state


@kp.kernel
def add_up(x, total):
    kp.atomic_add(total, 0, x[kp.global_id()])


def written(start):
    states = np.arange(1024, dtype=np.int32)
    for _ in range(STEPS):
        states = (states * 5 + 3) & 1023
    return states[start]


@pytest.fixture
def stream(device):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream
    stream.synchronize()


def test_a_write_and_then_a_sum_on_a_non_blocking_stream(device, stream):
    start = np.arange(LENGTH, dtype=np.int32) % 1000
    expected = written(start)
    for _ in range(3):  # the later rounds take the fast path, and memory from the pool
        x = kp.asarray(start, device=device)
        write_slowly[LENGTH](STEPS, x)
        total = kp.zeros(1, kp.i32, device)
        add_up[LENGTH](x, total)
        assert total.numpy()[0] == expected.sum()
    write_slowly[LENGTH](STEPS, start, device=device)
    assert_same(start, expected)


def test_cupy_sees_a_launch_on_its_stream_in_order(device, stream):
    from cupy.cuda import runtime

    x, seen = kp.zeros(LENGTH, kp.i32, device), np.full(LENGTH, -1, np.int32)
    write_slowly[LENGTH](STEPS, x)
    runtime.memcpyAsync(seen.ctypes.data, x._storage.address, seen.nbytes, runtime.memcpyDeviceToHost, stream.ptr)
    stream.synchronize()
    assert_same(seen, written(np.zeros(LENGTH, np.int32)))


def test_a_bad_index_on_a_non_blocking_stream_is_raised(device, stream):
    x, total = kp.zeros(4, kp.i32, device), kp.zeros(1, kp.i32, device)
    add_up[5](x, total)
    with pytest.raises(IndexError, match="index 4"):
        total.numpy()
    add_up[4](x, total)
    assert_same(total, [0])


def test_an_export_makes_the_consumers_stream_wait(device, stream):
    from cupy.cuda import Stream, runtime

    consumer, seen = Stream(non_blocking=True), np.full(LENGTH, -1, np.int32)
    for _ in range(2):  # in the first round, compiling could hide a missing wait
        x = kp.zeros(LENGTH, kp.i32, device)
        write_slowly[LENGTH](STEPS, x)
        x.__dlpack__(stream=consumer.ptr)
        runtime.memcpyAsync(seen.ctypes.data, x._address, seen.nbytes, runtime.memcpyDeviceToHost, consumer.ptr)
        consumer.synchronize()
        assert_same(seen, written(np.zeros(LENGTH, np.int32)))
    with pytest.raises(ValueError, match="stream must be"):
        x.__dlpack__(stream=0)


def test_an_import_waits_for_the_producers_stream(device, stream):
    import cupy

    class Producer:
        """It works on its own stream."""

        def __init__(self):
            self.stream = cupy.cuda.Stream(non_blocking=True)
            with self.stream:
                self.array = cupy.zeros(LENGTH, np.int32)
                write_slowly[LENGTH](STEPS, kp.from_dlpack(self.array))
            self.__dlpack_device__ = self.array.__dlpack_device__

        def __dlpack__(self, **keywords):
            with self.stream:
                return self.array.__dlpack__(**keywords)

    expected = LENGTH * written(0)
    for _ in range(2):
        total, producer = kp.zeros(1, kp.i32, device), Producer()
        add_up[LENGTH](kp.from_dlpack(producer), total)
        assert total.numpy()[0] == expected
