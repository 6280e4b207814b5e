"""Every schedule of the CPU gives the same bits, and the same errors."""

import itertools
import math
import mmap
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.testing.programs import check
from kernelpy.testing.programs.comparison import results_on
from kernelpy.testing.programs.schedules import by_every_schedule
from kernelpy.testing.programs.series import Family, generate
from tests.support import nests
from tests.support.running import run_python


def uniform(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def below(limit, *shape, dtype=np.int32):
    return np.random.default_rng(shape).integers(limit, size=shape).astype(dtype)


def outcomes(run):
    def outcome():
        try:
            return run()
        except IndexError as error:
            return error

    found = list(by_every_schedule(outcome))
    assert len(found) > 1
    return found


def launcher(kernel, grid, *arguments, device="cpu"):
    def run():
        copies = [x.copy("K") if isinstance(x, np.ndarray) else x for x in arguments]
        kernel[grid](*copies, device=device)
        return [x.tobytes() for x in copies if isinstance(x, np.ndarray)]

    return run


STARTS = np.cumsum(below(40, 38)).astype(np.int32)
LAUNCHES = {
    "edges": (nests.smooth, (5, 77), uniform(5, 77), uniform(5, 77)),
    "fortran": (nests.smooth, (77, 5), uniform(5, 77).T, uniform(5, 77).T),
    "transposed": (nests.transpose, (19, 1030), uniform(1030, 19), uniform(19, 1030)),
    "edges of bands": (nests.smooth, (37, 45), uniform(45, 37).T, uniform(37, 45)),
    "a test in bands": (nests.inner_laplacian, (37, 41), uniform(41, 37).T, uniform(37, 41)),
    "short axis": (nests.scale, (3, 41, 3), uniform(3, 41, 3), uniform(3, 41, 3)),
    "flat": (nests.mirror, 5 * 41 * 3 - 4, uniform(5, 41, 3), uniform(5, 41, 3)),
    "bytes": (nests.soften, (2, 150), below(256, 2, 150, 3, dtype=np.uint8), np.zeros((2, 150, 3), np.uint8)),
    "some records": (nests.positive_points, 83, uniform(83, 3), uniform(83, 3)[::-1].copy()),
    "strips of doubles": (nests.running_sums, 19, uniform(19, 131).astype("f8"), np.zeros((19, 131))),
    "strips": (nests.running_sums, 19, uniform(19, 131), uniform(19, 131)),
    "a load of what a pack stores": (nests.second_order, 40, uniform(40, 7), 1, uniform(40, 7)),
    "shared rows": (nests.distances, (9, 37), uniform(9, 19), uniform(37, 19), uniform(9, 37)),
    "lists": (nests.list_sums, 37, STARTS, below(100, STARTS[-1]) - 50, uniform(50), uniform(37), abs),
    "updates": (nests.count, 999, below(20, 999), below(9, 20)),
    "local array": (nests.third_smallest, 70, uniform(70, 5), uniform(70)),
}


@pytest.mark.parametrize("name", LAUNCHES)
@pytest.mark.slow
def test_every_schedule_has_the_bits_of_the_interpreter(name):
    expected = launcher(*LAUNCHES[name], device="reference")()
    assert all(found == expected for found in outcomes(launcher(*LAUNCHES[name])))


@pytest.mark.parametrize(
    ("name", "argument", "axis"),
    [
        ("edges", 1, 1),
        ("fortran", 1, 0),
        ("transposed", 0, 0),
        ("transposed", 1, 0),
        ("edges of bands", 1, 1),
        ("short axis", 0, 2),
        ("flat", 1, 0),
        ("flat", 1, 2),
        ("bytes", 1, 1),
        ("strips", 0, 0),
        ("strips", 1, 1),
        ("shared rows", 1, 0),
        ("shared rows", 1, 1),
        ("lists", 1, 0),
        ("lists", 2, 0),
        ("updates", 1, 0),
    ],
)
def test_every_schedule_notices_an_array_that_is_one_short(name, argument, axis):
    kernel, grid, *arguments = LAUNCHES[name]
    arguments[argument] = np.delete(arguments[argument], -1, axis)
    for found in outcomes(launcher(kernel, grid, *arguments)):
        assert isinstance(found, IndexError)
        assert f"axis {axis} of" in str(found)


def with_a_shorter_input(number):
    program, choose = generate(1, number, length=3, family=Family.ARRAYS).program(), random.Random(number)
    inputs = [(name, data) for name, data in program.arrays.items() if data.grade is None and math.prod(data.shape)]
    inputs = [(name, data) for name, data in inputs if "frame" not in name]  # a frame's shape keeps the threads apart
    name, data = choose.choice(inputs)
    short = choose.randrange(len(data.shape))
    shape = tuple(length - (axis == short) for axis, length in enumerate(data.shape))
    return replace(program, checked=True, arguments={**program.arguments, name: replace(data, shape=shape)})


@pytest.mark.slow
@pytest.mark.parametrize("number", range(8))
def test_every_schedule_of_a_generated_program_fails_if_the_interpreter_does(number):
    program = with_a_shorter_input(number)
    try:
        results_on("reference", program)
    except IndexError:
        assert all(isinstance(found, IndexError) for found in outcomes(lambda: results_on("cpu", program)))
    else:
        check(program, "cpu")


@kp.kernel
def extrema(a, b, out):
    i = kp.global_id()
    x, y = a[i], b[i]
    out[0, i], out[1, i], out[2, i] = min(x, y), max(x, y), max(y, x, 1) < 2 or min(y, -x) == 0 or max(-y, x) != x
    out[3, i], out[4, i], out[5, i], out[6, i] = min(x, 0.0), max(x, 0.0), min(x, -0.0), max(x, -0.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extrema_keep_nan_and_order_the_zeros(dtype):
    a, b = np.array([*itertools.product([0.0, -0.0, 1.5, -2.0, math.inf, -math.inf, math.nan], repeat=2)], dtype).T

    def run(device="cpu"):
        out = np.zeros((7, len(a)), dtype)
        extrema[len(a)](a, b, out, device=device)
        return np.where(np.isnan(out), np.nan, out).tobytes()

    assert set(outcomes(run)) == {run("reference")}


def test_the_result_stays_the_same_while_schedules_are_timed():
    x, out = uniform(64, 20_000), np.empty((64, 20_000), np.float32)
    for _ in range(60):
        out[:] = np.nan
        nests.running_sums[64](x, out)
        assert np.array_equal(out, np.cumsum(x, 1))


def test_launches_of_one_size_class_share_a_schedule_and_keep_their_own_sizes():
    for rows, columns in ((300, 513), (511, 1023), (257, 700)):
        x, out = uniform(rows, columns), np.empty((rows, columns), np.float32)
        nests.running_sums[rows](x, out)
        assert np.array_equal(out, np.cumsum(x, 1))


def test_a_folded_grid_has_the_rows_of_each_launch():
    for shape in ((300, 130, 3), (290, 141, 3), (170, 255, 3)):
        x, out = uniform(*shape), np.zeros(shape, np.float32)
        nests.mirror[x.size](x, out)
        assert np.array_equal(out, x[:, ::-1] + x)


def test_private_copies_leave_the_gaps_of_a_strided_array_alone():
    x, block = below(50, 3_000_000), np.full(101, 7, np.int32)
    nests.count[len(x)](x, block[:0:-2])
    assert np.array_equal(block[:0:-2], 7 + np.bincount(x))
    assert (block[1::2] == 7).all()


def test_each_replay_has_empty_private_copies_of_its_own():
    x = below(50, 3_000_000)
    on_cpu, counts = kp.asarray(x, device="cpu"), kp.zeros(50, kp.i32, device="cpu")
    with kp.capture("cpu") as graph:
        nests.count[len(x)](on_cpu, counts)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: graph.replay(), range(60)))
    assert np.array_equal(counts.numpy(), 60 * np.bincount(x))


@pytest.mark.parametrize("size", [2_000, 1_000_000])
def test_python_threads_that_update_one_array_lose_nothing(size):
    x, counts, repeats = below(4, size), np.zeros(4, np.int32), 4_000_000 // size

    def work():
        for _ in range(repeats):
            nests.count[size](x, counts)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.array_equal(counts, 3 * repeats * np.bincount(x))


@kp.kernel
def wait(flags, tries):
    kp.atomic_exchange(flags, 0, 1)
    while kp.atomic_add(flags, 1, 0) == 0:
        kp.atomic_add(tries, 0, 1)


def test_a_launch_may_release_one_that_waits_in_another_thread():
    flags = np.zeros(2, np.int32)
    waiting = threading.Thread(target=wait[1], args=[flags, np.zeros(1, np.int64)], daemon=True)
    waiting.start()
    while not flags[0]:
        pass
    releasing = threading.Thread(target=nests.count[5], args=[np.ones(5, np.int32), flags], daemon=True)
    releasing.start()
    waiting.join(30)
    assert flags[1] == 5
    assert not waiting.is_alive()


def test_memory_that_another_process_may_share_is_updated_atomically():
    x, shared = below(4, 2000), np.frombuffer(mmap.mmap(-1, 16), np.int32)
    assert "counts: plain update" in nests.count.explain(x, shared.copy()[::-1], grid=2000, device="cpu")
    assert "counts: atomic update" in nests.count.explain(x, shared, grid=2000, device="cpu")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_processes_that_update_one_array_lose_nothing():
    script = """
        import mmap, os
        import numpy as np
        from tests.support.nests import count

        counts, x = np.frombuffer(mmap.mmap(-1, 16), np.int32), np.arange(1_000_000, dtype=np.int32) % 4
        for size in (2000, len(x)):
            count[size](x, np.zeros(4, np.int32))  # so that a launcher exists, which was planned for private memory
        child = os.fork()
        for size in [2000] * 5000 + [len(x)] * 10:
            count[size](x, counts)
        if not child:
            os._exit(0)
        os.waitpid(child, 0)
        print(counts.sum())
    """
    assert run_python(script) == "40000000"


def test_size_classes_that_share_their_code_have_private_copies_of_their_own_size():
    @kp.kernel(checked=False)
    def count_pairs(x, y, counts):
        i = kp.global_id()
        kp.atomic_add(counts, (x[i], y[i]), 2 if counts.shape[0] == 1 else 1)

    for rows in (2, 16):
        x, y = (below(limit, 3_000_000, dtype=np.uint8) for limit in (rows, 200))
        count_pairs[len(x)](x, y, counts := np.zeros((rows, 200), np.int32))
        assert np.array_equal(counts.ravel(), np.bincount(x.astype(int) * 200 + y, minlength=counts.size))


def test_a_bound_of_2_to_the_63_or_more_is_not_taken_for_a_negative_one():
    @kp.kernel
    def segments(starts, x, out):
        i = kp.global_id()
        for k in range(starts[i], starts[i] + 30):
            out[i] += x[k]

    starts = np.zeros(9, np.uint64)
    starts[5] = 2**64 - 40
    assert all(
        isinstance(found, IndexError) for found in outcomes(launcher(segments, 9, starts, uniform(30), uniform(9)))
    )


def test_an_index_that_goes_through_a_float_may_repeat():
    @kp.kernel
    def bins(first, x, out):
        i = kp.global_id()
        for k in range(x.shape[1]):
            j = kp.u32(first + k)
            out[i, j] = out[i, j] + x[i, k]

    launch = bins, 2, np.float32(-5.5), uniform(2, 100), uniform(2, 100)
    assert all(found == launcher(*launch, device="reference")() for found in outcomes(launcher(*launch)))


@pytest.mark.parametrize("start", [kp.global_id, kp.grid_size])
def test_a_bound_may_come_from_a_long_chain_of_operations(start):
    @kp.kernel
    def hashed(x, out):
        i, h = kp.global_id(), kp.u32(start())
        for _ in kp.unroll(range(400)):
            h = (h ^ (h >> 7)) * kp.u32(2654435761)
        for k in range(kp.i32(h & 3)):
            out[i, k] = x[i, 1]

    launch = hashed, 2000, uniform(2000, 3), np.zeros((2000, 3), np.float32)
    assert launcher(*launch)() == launcher(*launch, device="reference")()
