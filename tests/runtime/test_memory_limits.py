"""Reading, limiting and releasing a device's pool."""

import gc

import numpy as np
import pytest

import kernelpy as kp

MIB = 2**20


@pytest.fixture
def settled(device):
    """The bytes in use, and those idle that cannot be freed: CuPy keeps a block while a part of it is in use."""
    gc.collect()
    device.synchronize()
    device.release_memory()
    assert device.memory_idle == 0 or device.family == "cuda"
    yield device.memory_used, device.memory_idle
    device.memory_limit = None


def test_idle_memory_is_counted_reused_and_released(device, settled):
    used, stuck = settled
    kept, size = kp.asarray(np.arange(64, dtype=np.int32), device=device), stuck + MIB
    for _ in range(2):
        kp.empty(size, kp.u8, device)
        assert size <= device.memory_idle <= 2 * stuck + MIB
    device.release_memory()
    assert device.memory_idle <= stuck
    assert device.memory_used == used + 256
    np.testing.assert_array_equal(kept.numpy(), np.arange(64))


def test_a_limit_frees_idle_memory_and_then_refuses(device, settled):
    used, stuck = settled
    assert device.memory_limit is None
    kp.empty(8 * MIB, kp.u8, device)
    device.memory_limit = used + 4 * MIB
    assert device.memory_idle <= max(stuck, 4 * MIB)
    kp.empty(2 * MIB, kp.u8, device)
    kept = kp.zeros(3 * MIB, kp.u8, device)
    assert device.memory_idle <= stuck + MIB
    with pytest.raises(MemoryError, match=f"memory_limit is {used + 4 * MIB}"):
        kp.empty(MIB + 1, kp.u8, device)
    with pytest.raises(ValueError, match="bytes are in use"):
        device.memory_limit = used
    with pytest.raises(TypeError):
        device.memory_limit = "1 GB"
    assert kp.empty(MIB, kp.u8, device).size == MIB
    assert not kept.numpy().any()
    device.memory_limit = None
    assert kp.empty(8 * MIB, kp.u8, device).size == 8 * MIB
