"""A hot shortcut is machine code for every device, which it reaches through that device's own launcher."""

import sys

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.runtime import devices, tiers
from tests.support.heating import heat, is_native, tier
from tests.support.values import assert_same, counting


def add(n, x, out):
    i, j = kp.global_id(0), kp.global_id(1)
    out[i, j] = x[i, j] + n


def pair(device, *shape):
    return kp.asarray(counting(*shape), device=device), kp.zeros(shape, kp.i32, device)


def test_one_trace_serves_other_grids_values_and_arrays(device):
    kernel = heat(kp.kernel(add), (2, 4), 1, *pair(device, 2, 4))
    for shape, n in [((3, 8), -5), ((70, 300), 2**30)]:
        x, out = pair(device, *shape)
        assert is_native(kernel, shape, n, x, out)
        assert_same(out, counting(*shape) + np.int32(n))


def test_an_index_error_gets_out(device):
    x, out = pair(device, 2, 4)
    kernel = heat(kp.kernel(add), (2, 4), 1, x, out)
    with pytest.raises(IndexError, match=r"x\[i, j\]"):
        kernel[3, 4](1, x, out)
        device.synchronize()


def test_it_keeps_no_storage(device):
    x, out = pair(device, 2, 4)
    kernel = heat(kp.kernel(add), (2, 4), 1, x, out)
    device.synchronize()
    counts = sys.getrefcount(x._storage), sys.getrefcount(out._storage)
    assert all(is_native(kernel, (2, 4), 1, x, out) for _ in range(5))
    device.synchronize()
    assert (sys.getrefcount(x._storage), sys.getrefcount(out._storage)) == counts


def test_launches_go_on_without_a_cpu_to_compile_them(monkeypatch):
    def refuse(name):
        raise kp.DeviceError("no CPU")

    kernel, (x, out) = kp.kernel(add), pair("reference", 1, 4)
    monkeypatch.setattr(tiers, "HOT_LAUNCHES", 0)
    kernel[1, 4](0, x, out)
    monkeypatch.setattr(devices, "device", refuse)
    for n in range(3):
        kernel[1, 4](n, x, out)
    assert tier(kernel).compiled is None
    assert_same(out, counting(1, 4) + 2)
