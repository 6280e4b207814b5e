"""`kp.benchmark` and `kp.profile`."""

import json
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.values import assert_same


@kp.kernel
def add_into(x, out):
    i = kp.global_id()
    out[i] += x[i]


@kp.kernel
def fill(value, out):
    out[kp.global_id()] = value


def clock_of(device):
    if device.family == "webgpu" and "timestamp-query" not in device._features:
        pytest.skip("the adapter has no timestamp queries")
    return {"cuda": "CUDA events", "webgpu": "WebGPU timestamp queries"}.get(device.family, "the host's clock")


def test_benchmark_finds_the_device_and_names_its_clock(device):
    x, clock = kp.zeros(64, kp.i32, device), clock_of(device)
    timing = kp.benchmark(lambda: fill[64](3, x), seconds=0.02)
    assert (timing.device, timing.clock) == (device, clock)
    assert len(timing.samples) >= 3 and timing.best == min(timing.samples)
    assert clock in str(timing)
    assert_same(x, [3] * 64)


def test_benchmark_gives_the_time_of_one_call_without_its_setup(monkeypatch):
    clock = types.SimpleNamespace(ticks=0, perf_counter=lambda: clock.ticks / 2**20)
    for module in ("kernelpy.runtime.tuning.timing", "kernelpy.backends.stopwatch"):
        monkeypatch.setattr(f"{module}.time", clock)

    def spend(ticks):
        return lambda: setattr(clock, "ticks", clock.ticks + ticks)

    assert set(kp.benchmark(spend(16), "cpu").samples) == {16 / 2**20}
    assert set(kp.benchmark(spend(16), "cpu", setup=spend(1000)).samples) == {16 / 2**20}


def test_setup_runs_before_every_call(device):
    one, total = kp.asarray([1], device=device), kp.asarray([50], device=device)
    kp.benchmark(lambda: add_into[1](one, total), seconds=0, setup=lambda: fill[1](0, total))
    assert_same(total, [1])


def test_benchmark_asks_which_device_to_time():
    with pytest.raises(ValueError, match="launches on no device"):
        kp.benchmark(lambda: None)
    with pytest.raises(ValueError, match="launches on cpu and reference"):
        kp.benchmark(lambda: [kp.zeros(1, device=name) for name in ("cpu", "reference")])


@only_on("webgpu")
def test_an_adapter_without_timestamps_says_so(device, monkeypatch):
    monkeypatch.setattr(device, "_features", device._features - {"timestamp-query"})
    x = kp.zeros(4, kp.i32, device)
    with pytest.warns(RuntimeWarning, match="no timestamp queries"):
        assert kp.benchmark(lambda: fill[4](1, x), seconds=0).clock == "the host's clock"


def test_a_profile_has_every_launch_with_its_bytes_and_prints_and_writes_them(device, capsys, tmp_path):
    x, clock, before = kp.zeros(100, kp.i32, device), clock_of(device), device.launches
    fill[100](1, x)
    with kp.profile(tmp_path / "trace.json") as profile:
        fill[100](2, x)
        out = kp.zeros(100, kp.i32, device)
        with kp.capture(device) as graph:
            add_into[100](x, out)
        graph.replay()
        add_into[100](np.broadcast_to(np.int32(5), 100), out)
    fill[100](3, x)
    assert_same(out, [7] * 100)
    assert device.launches == before + 5
    events = [("fill", 400), ("kp.zeros", 400), ("add_into", 1200), ("add_into", 804)]
    assert [(event.name, event.nbytes) for event in profile.events] == events

    header, *rows, footer = capsys.readouterr().out.splitlines()
    assert header.split() == ["kernel", "device", "calls", "total", "each", "GB/s"]
    assert sorted(row.split()[:3:2] for row in rows) == [["add_into", "2"], ["fill", "1"], ["kp.zeros", "1"]]
    assert clock in footer

    track, *spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert track["args"]["name"] == device
    assert [(span["ph"], span["name"], span["ts"], span["dur"]) for span in spans] == [
        ("X", event.name, event.start * 1e6, event.seconds * 1e6) for event in profile.events
    ]


@only_on("cuda", "webgpu")
def test_a_long_profile_keeps_its_order(device):
    x = kp.zeros(300, kp.i32, device)
    with kp.profile(quiet=True) as profile:
        for length in range(1, 301):
            fill[length](1, x[:length])
    assert [event.nbytes for event in profile.events] == list(range(4, 1204, 4))


def test_a_profile_raises_a_bad_index_and_leaves_other_threads_out(device):
    x = kp.zeros(2, kp.i32, device)
    with pytest.raises(IndexError, match="fill"), kp.profile():
        fill[3](1, x)
    with ThreadPoolExecutor(1) as other, kp.profile(quiet=True) as profile:
        other.submit(fill[2], 4, x).result()
    assert profile.events == []
    assert_same(x, [4, 4])
