"""What arrays and graphs hold, a capture that reuses memory, and a pause in a capture."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends import memory_pool
from tests.support.devices import only_on
from tests.support.values import assert_same, counting

LENGTH, NBYTES = 100, 400


@kp.kernel
def add(x, out):
    i = kp.global_id()
    out[i] += x[i] + 1


def successor(x):
    out = kp.zeros(len(x), kp.i32, x.device)
    add[len(x)](x, out)
    return out


@pytest.fixture
def used(device):
    gc.collect()
    before = device.memory_used
    return lambda: device.memory_used - before


def test_memory_used_and_its_peak(device, used):
    device.reset_peak_memory()
    view = kp.empty(1000, kp.u8, device)[:1]
    kp.empty(30, kp.f32, device)
    assert (used(), device.peak_memory - device.memory_used) == (1000, 120)
    device.reset_peak_memory()
    del view
    assert (used(), device.peak_memory - device.memory_used) == (0, 1000)


@pytest.mark.slow
@pytest.mark.parametrize(("reuse_memory", "arrays"), [(False, 11), (True, 4)])
def test_a_graph_holds_its_peak_or_its_sum(device, used, reuse_memory, arrays):
    x = kp.asarray(counting(LENGTH), device=device)
    with kp.capture(device, reuse_memory=reuse_memory) as graph:
        last = successor(x)
        kept = last[1:]  # a view keeps its array's memory from the later ones
        for _ in range(9):
            last = successor(last)
    assert used() == arrays * NBYTES
    others = [kp.zeros(LENGTH, kp.i32, device) for _ in range(4)]
    for _ in range(2):
        graph.replay()
        assert_same(last, counting(LENGTH) + 10)
        assert_same(kept, counting(LENGTH)[1:] + 1)
    assert not np.any(others)
    del graph, others, x, kept
    gc.collect()
    assert used() == NBYTES


def test_memory_from_outside_the_capture_is_not_reused(device):
    x = kp.asarray(counting(LENGTH), device=device)
    with kp.capture(device, reuse_memory=True) as graph:
        with graph.paused():
            y = successor(x)
        first, second = successor(x), successor(y)
        del x, y
        third = successor(successor(first))
    for _ in range(2):
        graph.replay()
        assert_same(np.stack([first, second, third]), counting(LENGTH) + np.int32([[1], [2], [3]]))


def test_a_smaller_array_takes_a_block_unless_it_is_far_smaller(device, used):
    with kp.capture(device, reuse_memory=True):
        kp.zeros(1000, kp.u8, device)
        tiny, smaller = kp.zeros(10, kp.u8, device), kp.zeros(600, kp.u8, device)
        assert (used(), tiny.offset) == (1010, 0)
        with pytest.raises(ValueError, match="an allocation that has 600"):
            smaller.as_strided((601,), (1,))


@only_on("reference", "cpu", "cuda")
def test_large_blocks_are_split_and_joined_again(device, used):
    quarter, pool = 1 << 16, kp.GraphPool()
    with kp.capture(device, reuse_memory=pool):
        kp.empty(4 * quarter, kp.u8, device)
        parts = [kp.empty(quarter, kp.u8, device) for _ in range(4)]
        assert [part._address - parts[0]._address for part in parts] == list(range(0, 4 * quarter, quarter))
        pool.reserve(kept := parts[0])
        del parts
        kp.empty(3 * quarter, kp.u8, device)
    assert used() == 4 * quarter
    with kp.capture(device, reuse_memory=pool):
        assert kp.empty(3 * quarter, kp.u8, device)._address == kept._address + quarter


@only_on("reference", "cpu", "cuda")
def test_a_large_array_can_follow_many_smaller_ones(device, used):
    with kp.capture(device, reuse_memory=True):
        kept = [kp.empty(1 << 18, kp.u8, device), *(kp.empty(1 << 16, kp.u8, device) for _ in range(4))]
        del kept[1:]
        kp.empty(1 << 18, kp.u8, device)
        assert used() == 2 << 18


def test_a_pause_runs_at_once_and_records_nothing(device):
    total = kp.zeros(2, kp.i32, device)
    with kp.capture(device) as graph:
        with graph.paused(), graph.paused():
            x = successor(kp.asarray(counting(2), device=device))
            assert_same(x.numpy(), [1, 2])
        add[2](x, total)
        with pytest.raises(kp.CaptureError, match="reading"):
            x.numpy()
    graph.replay()
    assert (graph.launches, total.numpy().tolist()) == (1, [2, 3])


def test_only_the_capturing_thread_can_pause_and_only_inside():
    with kp.capture() as graph, ThreadPoolExecutor() as others:
        assert isinstance(others.submit(graph.paused().__enter__).exception(), kp.CaptureError)
        with graph.paused(), kp.capture(), pytest.raises(kp.CaptureError, match="innermost"), graph.paused():
            pass
    with pytest.raises(kp.CaptureError, match="only inside its capture"), graph.paused():
        pass


def test_a_pool_frees_its_oldest_idle_blocks(monkeypatch):
    monkeypatch.setattr(memory_pool, "_MAX_IDLE_BYTES", 3000)
    created = []
    blocks = memory_pool.Pool(lambda size: (created.append(size), 0), largest=4096)
    for nbytes in (1024, 512, 1024, 1280, 768, 1024, 1280, 512):
        blocks.allocate(nbytes)
    assert created == [1024, 512, 1280, 768, 1024, 1280, 512]
