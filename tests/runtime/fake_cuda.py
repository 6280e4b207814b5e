"""A script that launches on the real CUDA backend over a mock of CuPy, and compares what the driver is asked."""

import ctypes
import itertools
import sys
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import kernelpy as kp
from kernelpy.runtime.arrays import foreign
from kernelpy.runtime.launch import dispatch
from tests.support.launchers import python_calls, warm_up

launches, streams, addresses = [], SimpleNamespace(cupy=0, torch=0), itertools.count(1 << 40, 1 << 30)


def launch_kernel(*words):
    """Records its own arguments, and the first three of the kernel's after the one that names the launch."""
    table = (ctypes.c_void_p * 4).from_address(words[-2])
    launches.append((*words, *(ctypes.c_int32.from_address(place).value for place in table[1:])))
    return 0


cupy = MagicMock(ndarray=type("ndarray", (), {}))
sys.modules |= {"cupy": cupy, "cupy.cuda": cupy.cuda, "kernelpy.backends.cuda.compiler": MagicMock()}
driver, runtime = cupy.cuda.driver, cupy.cuda.runtime
driver.CUDADriverError = runtime.CUDARuntimeError = type("CUDAError", (Exception,), {})
driver.launchKernel, driver.ctxGetCurrent, driver.moduleGetFunction = launch_kernel, lambda: 5, lambda *_: 1 << 50
runtime.getDeviceCount, runtime.driverGetVersion, runtime.streamIsCapturing = lambda: 1, lambda: 13000, lambda _: False
runtime.getDeviceProperties.return_value = dict(
    name=b"mock", major=9, minor=0, multiProcessorCount=4, totalGlobalMem=1 << 36, sharedMemPerBlockOptin=1 << 16
) | dict(maxThreadsPerBlock=1024, maxThreadsDim=(1024, 1024, 64), maxGridSize=(1000, 65535, 65535))
cupy.cuda.alloc = lambda _: SimpleNamespace(ptr=next(addresses))
cupy.cuda.get_current_stream = lambda _: SimpleNamespace(ptr=streams.cupy)
from_machine_code = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 11)(launch_kernel)
libcuda = sys.modules["kernelpy.backends.cuda.libcuda"] = MagicMock()
libcuda.address_of.return_value = ctypes.cast(from_machine_code, ctypes.c_void_p).value


class Foreign:
    """Stands for a tensor of PyTorch on the GPU."""

    __dlpack__ = None


class MockTorch(foreign._Torch):
    def view(self, tensor):
        descriptor = x._descriptor
        return (
            foreign.descriptor_of(device, descriptor.dtype, descriptor.view, foreign.Access.IMPORTED, self),
            x._storage,
            x._address,
        )


def add(n, x):
    x[kp.global_id(0), kp.global_id(1)] += n


def requests(kernel, argument):
    launches.clear()
    for grid, streams.cupy, streams.torch in itertools.product([(1, 1), (3, 1025), (70, 300)], [0, 1 << 45], [0, 77]):
        kernel[grid](-grid[1], argument)
    streams.cupy = streams.torch = 0
    return launches.copy()


device = kp.device("cuda")
device._read_log = lambda start, stop: kp.zeros(stop - start, kp.u8).numpy()
x = kp.zeros((70, 1028), kp.i32, device)
torch = MagicMock()
torch._C._cuda_getCurrentRawStream = lambda _: streams.torch
foreign._ANY = MockTorch(torch)

for argument, workgroup in itertools.product([x, Foreign()], [None, (2, 32)]):
    kernel = kp.kernel(add, workgroup=workgroup)
    expected = requests(kernel, argument)
    assert len(expected) == 12 < dispatch.COMPILE_AFTER
    warm_up(kernel, (2, 2), 1, argument)
    assert requests(kernel, argument) == expected
    assert "run" not in python_calls(lambda: kernel[2, 2](1, argument))  # noqa: B023
    try:
        kernel[4000, 1028](1, argument)
    except kp.DeviceError as error:
        print(error)

other = threading.Thread(target=kernel[2, 2], args=(1, x), daemon=True)  # it would wait for a lock that was kept
other.start()
other.join(60)
assert not other.is_alive()
