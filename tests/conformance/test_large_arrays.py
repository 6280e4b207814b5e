"""Arrays that are larger than a WebGPU binding. All but one test shrink the binding, so that small arrays are."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import kernel
from tests.support.devices import only_on
from tests.support.values import assert_same

pytestmark = only_on("webgpu")
WINDOW_BYTES = 256


@pytest.fixture
def small_windows(device, monkeypatch):
    """A kernel keeps the size that it was compiled with, so each test defines its own."""
    monkeypatch.setitem(device.info["limits"], "binding_bytes", WINDOW_BYTES)


def test_narrow_views_are_read_and_written_across_windows(device, small_windows):
    @kernel
    def increment(x, out):
        out[kp.global_id(0)] = x[kp.global_id(0)] + 1

    edge = WINDOW_BYTES // 2
    host = np.arange(3 * edge, dtype=np.int16)
    x = kp.asarray(host, device=device)
    whole, backwards, one_over = slice(None), slice(-2, 0, -2), slice(edge, 2 * edge + 1)
    for part in (whole, backwards, one_over, slice(2 * edge + 16, None)):  # the last needs only one window
        out, expected = kp.zeros(len(host), kp.i16, device), np.zeros_like(host)
        increment[len(host[part])](x[part], out[part])
        expected[part] = host[part] + 1
        assert_same(out.numpy(), expected)


def test_atomics_faults_and_replays_with_views_of_one_allocation(device, small_windows):
    @kernel
    def tally(places, counts):
        kp.atomic_add(counts, places[kp.global_id(0)], 1)

    places = np.arange(300, dtype=np.int32) * 7 % 150
    both = kp.asarray(np.concatenate([places, np.zeros(150, np.int32)]), device=device)
    with kp.capture(device) as graph:
        tally[300](both[:300], both[300:])
    graph.replay()
    graph.replay()
    assert both.numpy().tolist() == [*places, *[4] * 150]
    with pytest.raises(IndexError, match="149"):
        tally[300](both[:300], both[300:-1])
        device.synchronize()


def test_too_many_windows_are_refused(device, small_windows):
    @kernel
    def mark_the_end(x):
        x[len(x) - 1] = 1

    limit = device.info["limits"]["arrays"]
    x = kp.zeros((limit + 1) * WINDOW_BYTES // 4, kp.i32, device)
    with pytest.raises(kp.DeviceError, match=rf"each 256 bytes .* is {limit + 1}, but the limit .* is {limit}"):
        mark_the_end[1](x)
    mark_the_end[1](x[:100])
    assert x.numpy().nonzero()[0].tolist() == [99]


def test_an_array_over_the_adapters_own_limit(device):
    @kernel
    def scatter(places, x):
        x[places[kp.global_id(0)]] += kp.global_id(0) + 1

    limits = device.info["limits"]
    edge = limits["binding_bytes"] // 4
    if 4 * (edge + 2) > limits["buffer_bytes"]:
        pytest.skip("this adapter can bind any buffer whole")
    x = kp.zeros(edge + 2, kp.i32, device)
    scatter[4](kp.asarray(np.int32([0, edge - 1, edge, edge + 1]), device=device), x)
    assert x[:2].numpy().tolist() == [1, 0]
    assert x[edge - 2 :].numpy().tolist() == [0, 2, 3, 4]
