"""Atomics on global and shared arrays: the final values, and the old values that they return."""

import math

import numpy as np
import pytest

import kernelpy as kp
from tests.support.atomics import atomics_of, in_both_memories, mostly_slow, on_cells
from tests.support.devices import only_on
from tests.support.values import (
    FLOATS,
    INTEGERS,
    assert_same,
    counting,
    edge_values,
    floats,
    for_dtypes,
    ints,
    random_bits,
    small_numbers,
)

QUICK = (kp.i32, kp.u32, kp.f32, kp.i64, kp.u64, kp.f64, kp.u8, kp.f16)
ARITHMETIC = ((kp.atomic_add, np.add), (kp.atomic_min, np.minimum), (kp.atomic_max, np.maximum))
BITWISE = ((kp.atomic_and, np.bitwise_and), (kp.atomic_or, np.bitwise_or), (kp.atomic_xor, np.bitwise_xor))


@in_both_memories
@for_dtypes(*mostly_slow((*INTEGERS, *FLOATS), QUICK))
def test_every_operation_with_and_without_contention(device, dtype, is_shared):
    atomics, ufuncs = zip(*ARITHMETIC, *(() if dtype.is_float else BITWISE), strict=True)

    def work(t, cells, values, old):
        for row, atomic in enumerate(atomics):
            old[row, t] = atomic(cells, (row, t), values[t])
            atomic(cells, (row, 200), values[t])
            if t % 3:
                atomic(cells[row], -1 - t % 7, values[t])

    most = 1 if dtype.is_half else 50  # so that every sum is exact
    whole = small_numbers(1500, below=2 * most + 1) - most
    numbers = whole.astype(dtype) if dtype.is_float else random_bits(1500, dtype)
    cells, values, t = numbers[: 208 * len(atomics)].reshape(-1, 208), numbers[-200:], np.arange(200)
    before, expected, old = cells.copy(), cells.copy(), np.zeros((len(atomics), 200), dtype)
    for row, ufunc in zip(expected, ufuncs, strict=True):
        for places, chosen in ((t, t >= 0), (t * 0 + 200, t >= 0), (-1 - t % 7, t % 3 > 0)):
            ufunc.at(row, places[chosen], values[chosen])
    with atomics_of(device, dtype):
        on_cells[200](work, cells.shape if is_shared else None, cells, values, old, device=device)
        assert_same(cells, expected)
        assert_same(old, before[:, :200])


@in_both_memories
@for_dtypes(*mostly_slow([dtype for dtype in (*INTEGERS, *FLOATS) if dtype.max > 200], QUICK))
def test_contending_threads_see_one_order(device, dtype, is_shared):
    def work(t, cells, values, old):
        old[0, t] = kp.atomic_add(cells, (0, 0), 1)
        old[1, t] = kp.atomic_exchange(cells, (0, 1), values[t])
        old[2, t] = kp.atomic_cas(cells, (0, 2), 0, values[t])
        old[3, t] = kp.atomic_cas(cells, (0, 3), values[t], 9)

    cells, values, old = np.zeros((1, 4), dtype), counting(200, dtype=dtype) + 1, np.ones((4, 200), dtype)
    with atomics_of(device, dtype):
        on_cells[200](work, cells.shape if is_shared else None, cells, values, old, device=device)
        count, last, winner, untouched = cells[0].tolist()
        assert sorted([*old[0], count]) == sorted([*old[1], last]) == list(range(201))
        assert old[2].tolist() == [0 if value == winner else winner for value in values]
        assert sorted(old[2])[:2] == [0, winner]
        assert untouched == 0 and not old[3].any()


@in_both_memories
@for_dtypes(kp.f16, kp.bf16, kp.f32)
def test_float_extremes_treat_nan_and_zeros_as_min_and_max_do(device, dtype, is_shared):
    def work(t, cells, values, old):
        if t < len(values):
            old[0, t] = kp.atomic_min(cells, (0, t), values[t])
            old[1, t] = kp.atomic_max(cells, (1, t), values[t])

    nan, inf = math.nan, math.inf
    start, values = floats(nan, 1, -nan, 1, 0.0, -0.0, -1, -inf, -2), floats(1, nan, 1, -nan, -0.0, 0.0, -2, inf, 3)
    cells, values, old = np.array([start, start], dtype), values.astype(dtype), np.zeros((2, 9), dtype)
    on_cells[200](work, cells.shape if is_shared else None, cells, values, old, device=device)
    assert_same(cells, [[nan] * 4 + [-0.0, -0.0, -2, -inf, -2], [nan] * 4 + [0.0, 0.0, -1, inf, 3]])
    assert_same(old, np.array([start, start], dtype))


def test_many_workgroups_add_to_the_same_elements(device):
    @kp.kernel
    def histogram(x, weights, counts, sums):
        i = kp.global_id()
        kp.atomic_add(counts, x[i], 1)
        kp.atomic_add(sums, x[i], weights[i])

    x, weights = small_numbers(100_003, np.uint8, 16), np.random.default_rng(0).normal(size=100_003).astype(np.float32)
    counts, sums = np.zeros(32, np.uint32), np.zeros(16, np.float32)
    histogram[len(x)](x, weights, counts[::-2], sums, device=device)
    assert_same(counts[::-2], np.bincount(x).tolist())
    assert not counts[::2].any()
    assert (np.abs(sums - np.bincount(x, weights)) <= 1e-5 * np.bincount(x, np.abs(weights))).all()


@pytest.mark.parametrize("share", [1, 0.8])
def test_runs_of_threads_with_one_element_some_of_which_skip_it(device, share):
    @kp.kernel
    def gathered(at, x, takes_part, sums, least):
        i = kp.global_id()
        if takes_part[i]:
            kp.atomic_add(sums, at[i], x[i])
            kp.atomic_min(least, at[i], int(x[i]))

    random = np.random.default_rng(0)
    at = np.repeat(np.arange(170, dtype=np.int32) % 50, [*range(70), *[1] * 100])
    x, takes_part = random.integers(1, 1000, len(at)).astype(np.float32), random.random(len(at)) < share
    sums, (least, expected) = np.zeros(50, np.float32), np.full((2, 50), 1000, np.int32)
    gathered[len(at)](at, x, takes_part, sums, least, device=device)
    np.minimum.at(expected, at[takes_part], x[takes_part].astype(np.int32))
    assert_same(sums, np.bincount(at, x * takes_part).tolist())
    assert_same(least, expected.tolist())


def test_a_histogram_through_shared_memory(device):
    @kp.kernel(workgroup=256)
    def histogram(x, counts):
        bins, t = kp.shared(256, kp.i32), kp.local_id()
        bins[t] = 0
        kp.barrier()
        for i in range(kp.global_id(), len(x), kp.grid_size()):
            kp.atomic_add(bins, x[i], 1)
        kp.barrier()
        kp.atomic_add(counts, t, bins[t])

    x, counts = small_numbers(50_001, np.uint8, 256), np.zeros(256, np.int32)
    histogram[20 * 256](x, counts, device=device)
    assert_same(counts, np.bincount(x).tolist())


def test_tickets_compact_a_stream(device):
    @kp.kernel
    def keep_odd(x, count, out):
        value = x[kp.global_id()]
        if value % 2:
            out[kp.atomic_add(count, 0, 1)] = value

    x, count, out = small_numbers(20_001), ints(0), np.zeros(20_001, np.int32)
    keep_odd[len(x)](x, count, out, device=device)
    assert_same(np.sort(out[: count.item()]), np.sort(x[x % 2 == 1]))


def test_a_compare_and_swap_loop(device):
    @kp.kernel
    def multiply(x, product):
        expected = kp.atomic_or(product, 0, 0)
        while (seen := kp.atomic_cas(product, 0, expected, expected * x[kp.global_id()])) != expected:
            expected = seen

    x, product = np.tile(edge_values(kp.u32) | 1, 10), np.ones(1, np.uint32)
    multiply[len(x)](x, product, device=device)
    assert product.item() == math.prod(x.tolist()) % 2**32


def test_a_threads_plain_and_atomic_accesses_keep_their_order(device):
    @kp.kernel
    def mixed(x, out):
        i = kp.global_id()
        x[i] = i
        kp.atomic_add(x, i, 5)
        out[i] = x[i]
        x[i] *= 2
        out[i] += kp.atomic_exchange(x, i, 1) + x[i]

    x, out = np.zeros(70, np.int32), np.zeros(70, np.int32)
    mixed[70](x, out, device=device)
    assert_same(out, 3 * (counting(70) + 5) + 1)


@only_on("cpu")
@for_dtypes(kp.f32, kp.f64)
def test_rows_of_floats_that_many_threads_add_to(device, dtype):
    """Aligned ones share a compare-and-swap. The kernel reads the array, so that there are no private copies."""

    @kp.kernel
    def add_rows(x, totals, start):
        j = kp.global_id(1)
        kp.atomic_add(totals, start + j, x[j] + totals[-1])

    x = small_numbers(150, dtype.dtype)
    for start in range(4):
        totals = np.frombuffer(bytearray(200 * dtype.itemsize), dtype.dtype)  # which one worker may not have to itself
        add_rows[5000, 150](x, totals, start, device=device)
        assert_same(totals, np.pad(5000 * x, (start, 50 - start)))
