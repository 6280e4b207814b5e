"""Memory levels off, and running out of it leaves each device usable."""

import gc
import sys
import weakref

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.running import run_python
from tests.support.values import assert_same, counting

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PRELUDE = """
        import ctypes, gc, resource, sys
        import numpy as np
        import kernelpy as kp

        device, MiB = sys.argv[1], 2**20

        def mapped_and_resident():
            with open("/proc/self/statm") as file:
                return [int(pages) * resource.getpagesize() for pages in file.read().split()[:2]]

        def resident():
            gc.collect()
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
            return mapped_and_resident()[1]

        def allow_only(nbytes):
            hard = resource.getrlimit(resource.RLIMIT_AS)[1]
            resource.setrlimit(resource.RLIMIT_AS, (mapped_and_resident()[0] + nbytes, hard))

        @kp.kernel
        def increment(x):
            x[kp.global_id()] += 1
"""


@kp.kernel
def increment(x):
    x[kp.global_id()] += 1


def adding(amount):
    return kp.kernel_from_source(f"def add(x):\n    x[kp.global_id()] += {amount}")


@on_linux
@only_on("cpu")
def test_compiling_and_dropping_kernels_takes_no_more_memory(device):
    script = f"""{PRELUDE}
        x = np.zeros(1, np.float32)

        def after(amounts):
            for amount in amounts:
                kp.kernel_from_source(f"def add(x): x[0] += {{amount}}")[1](x)
                if amount % 10 == 0:
                    gc.collect()
            return resident()

        before = after(range(104))  # the first hundred take half a megabyte that later ones reuse
        print((after(range(104, 168)) - before) // 64, x[0])
    """
    growth, total = run_python(script, device).split()
    assert float(total) == sum(range(168))
    assert int(growth) < 10_000  # bytes for each kernel


@only_on("cpu", "cuda", "webgpu")
def test_nothing_keeps_a_dropped_kernel(device):
    add, x = adding(2), kp.zeros(3, kp.i32, device)
    for _ in range(2):
        add[3](x)
    ((specialisation,),) = add._specialisations.values()
    parts = add, add.python_function, specialisation.translation.unoptimised, specialisation.executable(device)
    references = list(map(weakref.ref, parts))
    del add, specialisation, parts
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert_same(x, [4, 4, 4])


@pytest.mark.slow
@only_on("cpu")
def test_a_kernel_outlives_those_that_were_loaded_beside_it(device, monkeypatch):
    monkeypatch.setattr("kernelpy.backends.cpu.jit._LIBRARIES_PER_LINKER", 2)
    kept, x = adding(1000), np.zeros(1, np.int32)
    kept[1](x)
    for amount in range(5):
        adding(amount)[1](x)
        gc.collect()
    kept[1](x)
    assert x[0] == 2010


@pytest.mark.slow
@only_on("cuda", "webgpu")
def test_a_gpu_lets_go_of_kernels_though_nobody_waits_for_it_and_loses_no_error(device, monkeypatch):
    monkeypatch.setattr("kernelpy.backends.gpu.device._KERNELS_BETWEEN_WAITS", 1)
    x = kp.zeros(3, kp.i32, device)
    for amount in range(4):
        adding(amount)[3](x)
        gc.collect()
    assert len(device._unreported) == 1
    assert len(device._dropped_modules) == 1 if device == "cuda" else not device._bind_groups
    assert_same(x, [6, 6, 6])
    adding(4)[4](x)
    adding(5)[3](x)
    with pytest.raises(IndexError, match="index 3"):
        device.synchronize()


@on_linux
@only_on("cpu", "webgpu")
def test_allocating_and_dropping_arrays_takes_no_more_memory(device):
    script = f"""{PRELUDE}
        data = np.ones(MiB, np.uint8)

        def after(rounds):
            for length in list(range(1, MiB, MiB // 50)) * rounds:
                kp.asarray(data[:length], device=device)
                kp.empty(length, kp.u8, device)
            return resident()

        before = after(4)
        print((after(16) - before) // MiB)
    """
    assert int(run_python(script, device)) < 40  # of the 400 that passed through


@only_on("cuda")
def test_dropped_cuda_arrays_go_back_to_the_pool(device):
    pool = pytest.importorskip("cupy").get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    held = kp.zeros(1 << 16, kp.i32, device)
    assert pool.used_bytes() > before
    for length in range(1, 1 << 16, 1000):
        increment[length](kp.zeros(length, kp.i32, device))
    del held
    gc.collect()
    assert pool.used_bytes() <= before


@pytest.mark.slow
@on_linux
@only_on("reference", "cpu", "webgpu")
def test_a_device_whose_memory_is_full_raises_and_recovers(device):
    if device.family == "webgpu" and not device.is_software:
        pytest.skip("only a software adapter can be given little memory")
    script = f"""{PRELUDE}
        data, held = np.ones(100 * MiB, np.uint8), []
        increment[1](kp.zeros(1, kp.u8, device))
        spare = kp.empty(len(data), kp.u8, device)
        kp.device(device).synchronize()
        allow_only(300 * MiB)
        try:
            while True:
                held.append(kp.empty(4 * MiB, kp.u8, device))
        except MemoryError:
            del spare
        x = kp.asarray(data, device=device)  # into the spare memory, with none to be had beside it
        try:
            x.numpy()
        except MemoryError:
            held.clear()
        increment[2](x[:2])
        print(len(held), x[:3].numpy(), kp.zeros(150 * MiB, kp.u8, device)[-1].numpy())
    """
    assert run_python(script, device) == "0 [2 2 1] 0"


@on_linux
@only_on("cpu")
def test_a_cpu_launch_with_no_memory_for_its_local_arrays_raises(device):
    script = f"""{PRELUDE}
        @kp.kernel(workgroup=1024)
        def greedy(x):
            own = kp.local(1 << 16, kp.i32)
            own[x[0]] = 1
            if kp.global_id() == 0:
                x[1] = own[x[1]]

        x = np.zeros(2, np.int32)
        greedy[0](x)
        increment[2](x)
        allow_only(100 * MiB)
        try:
            greedy[1](x)
        except MemoryError:
            increment[2](x)
        print(x)
    """
    assert run_python(script, device) == "[2 2]"


@only_on("cuda")
def test_cuda_out_of_memory_raises_and_recovers(device):
    pool = pytest.importorskip("cupy").get_default_memory_pool()
    x, limit = kp.asarray(counting(100), device=device), pool.get_limit()
    with pytest.raises(MemoryError):  # the driver itself refuses this, since some of the card is in use
        kp.empty(device.info["limits"]["memory_bytes"], kp.u8, device)
    room = pool.total_bytes() + (1 << 20)
    pool.set_limit(size=room)
    try:
        with pytest.raises(MemoryError):
            increment[1](np.zeros(2 * room, np.uint8), device=device)
    finally:
        pool.set_limit(size=limit)
    increment[100](x)
    assert_same(x, counting(100) + 1)


def test_memory_that_was_freed_with_a_cycle_can_be_used_again(device):
    cycle = [kp.zeros(1234, kp.i32, device=device)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    x = kp.asarray(np.arange(1234, dtype=np.int32), device=device)
    increment[1234](x)
    assert_same(x.numpy(), np.arange(1, 1235, dtype=np.int32))
