"""The schedule that the CPU chooses for a launch, as `explain` tells it."""

import math
import re

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.backends.cpu import kernel as cpu_kernel
from kernelpy.backends.cpu.trials import Trial
from kernelpy.ir import ops
from tests.support import nests
from tests.support.compiling import count
from tests.support.machines import ARM_LINUX, AVX2, AVX512, SSE2, candidates, explained

on_every_machine = pytest.mark.parametrize("machine", [SSE2, AVX2, AVX512, ARM_LINUX], ids=lambda m: m.model)
MANY = 1 << 20


def floats(*shape, order="C"):
    return np.empty(shape, np.float32, order)


def integers(*shape):
    return np.empty(shape, np.int32)


@pytest.mark.parametrize(("order", "axis"), [("C", 1), ("F", 0)])
def test_the_lanes_follow_the_strides_and_the_interior_has_no_checks(order, axis):
    text = explained(nests.smooth, (900, 700), floats(900, 700, order=order), floats(900, 700, order=order))
    assert f"across the threads along axis {axis}" in text
    assert "x: contiguous load\n" in text
    assert "out: contiguous store" in text
    assert not re.search("gather|scatter|check remains", text)


@pytest.mark.parametrize("machine", [AVX2, AVX512], ids=lambda m: m.model)
@pytest.mark.parametrize("kernel", [nests.transpose, nests.smooth, nests.inner_laplacian])
def test_arrays_that_lie_across_each_other_are_transposed_in_bands(machine, kernel):
    x = floats(900, 900, order="C" if kernel is nests.transpose else "F")
    text = explained(kernel, (900, 900), x, floats(900, 900), machine=machine)
    assert "across the threads along axis 0" in text
    assert "axis 1: each lane loops over 1024 threads" in text
    assert "x: contiguous load\n" in text
    assert "out: rows are transposed" in text
    assert not re.search("gather|scatter|check remains", text)


def test_bands_go_across_the_two_axes_along_which_the_arrays_lie():
    text = explained(nests.scale, (99, 99, 99), floats(99, 99, 99, order="F"), floats(99, 99, 99))
    assert "across the threads along axis 0" in text
    assert "axis 2: each lane loops over 1024 threads" in text
    assert not re.search("gather|scatter", text)


def test_a_short_last_axis_becomes_a_loop():
    text = explained(nests.scale, (900, 700, 3), floats(900, 700, 3), floats(900, 700, 3))
    assert "across the threads along axis 1" in text
    assert "axis 2: each lane loops over 3 threads" in text
    assert not re.search("gather|scatter", text)


def test_a_flat_index_is_folded_into_the_axes_that_it_stands_for():
    text = explained(nests.mirror, 900 * 700 * 3, floats(900, 700, 3), floats(900, 700, 3))
    assert "axis 0: folded into rows of x_shape2" in text
    assert "axis 0: folded into rows of x_shape1" in text
    assert not re.search("gather|scatter|check remains", text)


def test_a_folded_grid_uses_no_more_workers_than_it_has_units():
    text = explained(nests.mirror, 60 * 70 * 3, floats(60, 70, 3), floats(60, 70, 3), workers=5000)
    assert "folded" in text
    assert int(re.search(r"workers: (\d+) of 5000", text)[1]) <= 60 * 70


def test_scalar_code_on_records_is_timed_with_short_vectors_too():
    @kp.kernel
    def blend(points, where, out):
        i = kp.global_id()
        out[i] = 2 * kp.vec4(points[where[i]]) + kp.vec4(points[where[i] + 1])

    schedules = candidates(blend, MANY, floats(MANY, 4), integers(MANY), floats(MANY, 4), machine=AVX2)
    assert {schedule.vectorises_fields for schedule in schedules if not schedule.threads_are_lanes} == {True, False}


def test_extrema_that_are_only_compared_share_one_test_for_nan():
    @kp.kernel
    def inside(x, out):
        i = kp.global_id()
        out[i] = max(x[i, 0], x[i, 1], x[i, 2]) < min(x[i, 3], x[i, 4])

    schedule, *_ = candidates(inside, MANY, floats(MANY, 5), floats(MANY))
    assert [count(schedule.main, op) for op in (ops.MIN, ops.MAX, ops.ISNAN)] == [0, 0, 5]


def test_scalar_code_is_timed_where_few_lanes_may_enter_a_loop():
    @kp.kernel
    def rarely(x, table, out):
        i, total = kp.global_id(), 0.0
        if x[i] > 0.99:
            for k in range(len(table)):
                total += table[k] / (x[i] + k)
        out[i] = total

    schedules = candidates(rarely, MANY, floats(MANY), floats(100), floats(MANY), machine=AVX2)
    assert {schedule.threads_are_lanes for schedule in schedules} == {True, False}


@on_every_machine
@pytest.mark.parametrize("channels", [3, 4])
def test_channels_of_bytes_are_shuffled_and_summed_in_narrow_lanes(machine, channels):
    image, out = np.empty((2, 900, 700, channels), np.uint8)
    text = explained(nests.soften, (900, 700), image.copy(), out.copy(), machine=machine)
    assert f"image: strided load (stride {channels}, by shuffles)\n" in text
    assert f"out: strided store (stride {channels}, by shuffles)" in text
    assert "lanes of 16 bits" in text
    assert not re.search("gather|scatter|check remains", text)


def test_rows_that_threads_walk_are_transposed():
    text = explained(nests.running_sums, 4096, floats(4096, 1000), floats(4096, 1000))
    assert "x: rows are transposed" in text
    assert "out: rows are transposed" in text
    assert not re.search("gather|scatter", text)


@on_every_machine
def test_threads_share_the_rows_that_they_all_walk(machine):
    text = explained(
        nests.distances, (2000, 2000), floats(2000, 50), floats(2000, 50), floats(2000, 2000), machine=machine
    )
    assert "b: rows are transposed" in text
    assert "axis 0: each lane loops over 64 threads" in text
    assert "gather" not in text


def test_few_long_threads_have_lanes_along_their_loop_and_use_every_core():
    text = explained(nests.sums_of_sines, 16, floats(16, MANY), floats(16))
    assert "loop: lanes along it; its float sum is added in order" in text
    assert "x: contiguous load" in text
    assert "workers: 16 of 16" in text


def test_a_loop_that_runs_backwards_has_lanes_too():
    @kp.kernel
    def backwards(x, out):
        for k in reversed(range(len(x))):
            out[k] = math.sin(x[k])

    assert "x: contiguous load" in explained(backwards, 1, floats(MANY), floats(MANY))


@pytest.mark.parametrize(("term", "has_lanes"), [(abs, False), (math.sin, True)])
def test_ragged_lists_have_lanes_only_for_arithmetic(term, has_lanes):
    text = explained(nests.list_sums, MANY, integers(MANY + 1), integers(MANY), floats(MANY), floats(MANY), term)
    assert ("loop: scalar code" not in text) == has_lanes
    assert "check remains: the index for axis 0 of x" in text


def test_a_loop_between_loaded_bounds_is_checked_once():
    text = explained(nests.list_sums, MANY, integers(MANY + 1), integers(MANY), floats(MANY), floats(MANY), abs)
    assert "axis 0 of where" not in text


@pytest.mark.parametrize(
    ("threads", "bins", "workers", "expected"),
    [
        (64 * MANY, 256, 16, ["a copy for each worker", "plain update", "workers: 16 of"]),
        (64 * MANY, 256, 1, ["plain update", "workers: 1 of"]),
        (100, 256, 16, ["plain update", "workers: 1 of"]),
        (4 * MANY, 64 * MANY, 16, ["atomic update", "workers: 16 of"]),
    ],
)
def test_updates_are_atomic_only_where_nothing_is_cheaper(threads, bins, workers, expected):
    text = explained(nests.count, threads, integers(threads), integers(bins), workers=workers)
    assert all(fact in text for fact in expected)
    assert ("a copy" in text) == ("a copy for each worker" in expected)


@pytest.mark.parametrize("threads", [100, 64 * MANY])
def test_an_update_whose_old_value_is_used_stays_atomic(threads):
    text = explained(nests.number, threads, integers(threads), integers(256), integers(threads))
    assert "counts: atomic update" in text
    assert "a copy" not in text


def test_an_update_does_not_keep_work_of_unknown_length_on_one_core():
    @kp.kernel
    def total_steps(x, steps):
        n, count = x[kp.global_id()], 0
        while n > 1:
            n, count = 3 * n + 1 if n % 2 else n // 2, count + 1
        steps[0] += count

    assert "workers: 16 of 16" in explained(total_steps, 2000, integers(2000), integers(1))


def test_sorting_in_a_local_array_needs_no_gather():
    text = explained(nests.third_smallest, MANY, floats(MANY, 5), floats(MANY))
    assert "local held: contiguous load" in text
    assert not re.search("gather|scatter", text)


def run_trial(seconds, launches=20):
    trial, tried = Trial(list(seconds)), []
    while not trial.is_over and len(tried) < launches:
        tried.append(trial.current)
        trial.record(trial.current, seconds[trial.current], threads=1, cores=1)
    return trial, "".join(tried)


def test_a_trial_ends_with_the_fastest_and_drops_a_hopeless_one_at_once():
    trial, tried = run_trial({"a": 0.11, "b": 0.5, "c": 0.1})
    assert (trial.is_over, trial.current, tried.count("b")) == (True, "c", 1)


def test_a_trial_compiles_nothing_more_for_a_kernel_that_takes_little_time():
    assert run_trial({"a": 1e-4, "b": 1e-5})[1] == "a" * 20
    trial, tried = run_trial({"a": 1e-6, "b": 1e-7})
    assert (trial.is_over, tried) == (True, "aaa")


def test_a_loop_that_passes_its_counter_does_not_enter_the_compiler_each_time(monkeypatch):
    @kp.kernel
    def add(x, steps):
        for _ in range(steps):
            x[kp.global_id()] += 1

    x = np.zeros(4096, np.float32)
    add[4096](x, 600)
    entered, compiling = [], cpu_kernel.compiling
    monkeypatch.setattr(cpu_kernel, "compiling", lambda name: entered.append(name) or compiling(name))
    for steps in range(601, 901):
        add[4096](x, steps)
    assert (x == sum(range(600, 901))).all() and len(entered) < 30
