"""The faults of Metal and DirectX 12, on devices that stand in for them."""

import re

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.stand_ins import stand_in
from tests.support.values import assert_same

on_webgpu = pytest.mark.parametrize("device", ["webgpu"], indirect=True)  # neither takes SPIR-V


@kp.kernel
def compare_with_itself(x, out):
    i = kp.global_id()
    out[0, i] = x[i] != x[i]
    out[1, i] = x[i] == x[i]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_float_differs_from_itself_if_it_is_nan(device, dtype):
    require(device, dtype)
    x, out = np.array([np.nan, -np.nan, np.inf, -np.inf, -0.0, 1], dtype), np.zeros((2, 6), bool)
    compare_with_itself[6](x, out, device=device)
    assert_same(out, [np.isnan(x), ~np.isnan(x)])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_wgsl_asks_that_of_the_bits_since_metal_would_fold_it(dtype):
    @kp.kernel
    def clear_nan(x):
        i = kp.global_id()
        if x[i] != x[i]:
            x[i] = 0

    x, infinity = np.zeros(6, dtype), 0x7F800000
    for text in (clear_nan.source("wgsl", x), compare_with_itself.source("wgsl", x, np.zeros((2, 6), np.int32))):
        comparisons = [line for line in text.split("\n") if re.search(r"\b[a-z]\w* == [a-z]\w*\)", line)]
        assert comparisons
        assert all(f"> {infinity}u" in line for line in comparisons)


@on_webgpu
def test_on_metal_a_timed_pass_is_never_empty(device, monkeypatch):
    metal, events = stand_in(device, "Metal"), []
    if "timestamp-query" not in metal._features:
        pytest.skip("this adapter has no timestamps")
    encoder = type(kp.to_wgpu(metal).create_command_encoder().begin_compute_pass())
    for name in ("dispatch_workgroups", "end"):
        method = getattr(encoder, name)
        monkeypatch.setattr(encoder, name, lambda *a, name=name, method=method: (events.append(name), method(*a)))
    stopwatch = metal._stopwatch()
    with stopwatch.lap():
        pass
    metal.synchronize()
    assert events == ["dispatch_workgroups", "end"] * 2
    assert len(stopwatch.laps()) == 1
