"""Products and reductions of tiles stage less at a time on an adapter that has little shared memory."""

from dataclasses import replace

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from tests.support.devices import only_on


def multiply(a, b, out, shape: kp.Const):
    rows, columns, depth = shape
    product = tile.load(a, (0, 0), (rows, depth)) @ tile.load(b, (0, 0), (depth, columns))
    tile.store(out, (0, 0), product - tile.max(product, axis=1))


@only_on("webgpu")
@pytest.mark.parametrize(
    ("shape", "room"), [((32, 32, 256), 16384), ((16, 16, 256), 16384), ((32, 32, 256), 5000), ((32, 32, 24), 1700)]
)
def test_the_result_is_the_same(device, monkeypatch, shape, room):
    monkeypatch.setattr(device, "_dialect", replace(device._dialect, shared_bytes=room))
    monkeypatch.setitem(device.info["limits"], "shared_bytes", room)
    (rows, columns, depth), random = shape, np.random.default_rng(0)
    a, b = (random.integers(-9, 9, size).astype(np.float32) for size in ((rows, depth), (depth, columns)))
    out = np.empty((rows, columns), np.float32)
    kp.kernel(multiply)[1](a, b, out, shape, device=device)
    np.testing.assert_array_equal(out, a @ b - (a @ b).max(axis=1, keepdims=True))
