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


def reverse(x):
    part, t = kp.shared(512, kp.f32), kp.local_id()
    part[t] = x[t]
    kp.barrier()
    x[t] = part[511 - t]


RAW_REVERSE = """
    // fn raw() { is below.
    var<workgroup> part: array<f32, 512>;
    @compute fn raw(@builtin(local_invocation_index) t: u32 /* { */) {
        part[t] = x[t];
        workgroupBarrier();
        x[t] = part[511u - t];
    }
"""


def large_workgroups():
    @kp.raw_kernel(wgsl=RAW_REVERSE, updates="x", workgroup=512)
    def raw(x: kp.Array[kp.f32]): ...

    return kp.kernel(reverse, workgroup=512), raw


@on_webgpu
def test_on_metal_a_large_workgroup_runs_once_if_the_driver_takes_it(device):
    metal = stand_in(device, "Metal")
    for kernel in large_workgroups():
        x = np.arange(512, dtype=np.float32)
        kernel[512](x, device=metal)
        assert_same(x, np.arange(512, dtype=np.float32)[::-1])


@on_webgpu
def test_on_metal_a_dispatch_that_would_be_skipped_is_an_error(device, monkeypatch):
    metal = stand_in(device, "Metal")
    encoder = type(kp.to_wgpu(metal).create_command_encoder().begin_compute_pass())
    monkeypatch.setattr(encoder, "dispatch_workgroups", lambda *_: None)
    for kernel in large_workgroups():
        with pytest.raises(kp.DeviceError, match="workgroups of 512 threads; use a workgroup of 256 or fewer"):
            kernel[512](np.zeros(512, np.float32), device=metal)


@on_webgpu
@pytest.mark.parametrize(("api", "has_large_workgroups"), [("Metal", False), ("Vulkan", True)])
def test_the_library_keeps_to_256_threads_on_metal_alone(device, monkeypatch, api, has_large_workgroups):
    where, sizes = stand_in(device, api), []
    emit = where._emit
    monkeypatch.setattr(where, "_emit", lambda shader: sizes.append(shader.program.hardware_threads) or emit(shader))
    row, matrix = np.ones((1, 16384), np.float32), np.ones((16384, 8), np.float32)
    np.testing.assert_allclose(kp.lib.softmax(row, device=where), row / 16384, rtol=1e-6)
    assert_same(kp.lib.matmul(row, matrix, device=where), row @ matrix)
    assert (max(sizes) > 256) == has_large_workgroups


@on_webgpu
@pytest.mark.parametrize(("api", "is_proved"), [("D3D12", True), ("Vulkan", False)])
def test_on_directx_a_barrier_s_condition_is_provably_uniform(device, monkeypatch, api, is_proved):
    @kp.kernel(workgroup=(1, 8), checked=False)
    def rotate(turns, x):
        part, row, t = kp.shared(8, kp.i32), kp.global_id(0), kp.local_id(1)
        for _ in range(turns[row]):
            part[t] = x[row, t]
            kp.barrier()
            x[row, t] = part[(t + 1) % 8]
            kp.barrier()
        if t == 0:
            turns[row] = 0

    where, modules = stand_in(device, api), []
    emit = where._emit
    monkeypatch.setattr(where, "_emit", lambda shader: modules.append(emit(shader)) or modules[-1])
    x = np.int32([range(8), range(8)])
    rotate[2, 8](np.int32([3, 5]), x, device=where)
    assert_same(x, [np.roll(range(8), -3), np.roll(range(8), -5)])
    assert ("workgroupUniformLoad" in modules[0].code) == is_proved
