"""The patterns that backends turn into wide or shifted accesses must still touch only what each thread touches."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.values import DTYPES, assert_same, counting, for_dtypes, ints, small_numbers

SIZES = (1, 3, 16, 17, 64, 203, 1024, 1031)


@kp.kernel
def copy_chosen(chosen, x, out):
    i = kp.global_id()
    if chosen[i]:
        out[i] = x[i]


@for_dtypes(*DTYPES)
def test_a_conditional_store_leaves_its_neighbours(device, dtype):
    require(device, dtype)
    for size in SIZES:
        chosen, x, out = small_numbers(size, np.bool_), small_numbers(size, dtype, seed=1), np.ones(size, dtype)
        expected = np.where(chosen, x, out)
        copy_chosen[size](chosen, x, out, device=device)
        assert_same(out, expected, f"size {size}")


@for_dtypes(kp.bool, kp.i8, kp.u16, kp.bf16)
def test_scattered_narrow_stores_do_not_disturb_each_other(device, dtype):
    @kp.kernel
    def scatter(places, x, out):
        i = kp.global_id()
        out[places[i]] = x[i]

    places = np.random.default_rng(0).permutation(20_001).astype(np.int32)[:15_000]
    x, out = small_numbers(len(places), dtype), np.ones(20_001, dtype)
    expected = out.copy()
    expected[places] = x
    scatter[len(x)](places, x, out, device=device)
    assert_same(out, expected)


@for_dtypes(kp.f32, kp.f64)
def test_mixed_widths_in_one_kernel(device, dtype):
    @kp.kernel
    def mixed(small, half, wide, flags):
        i = kp.global_id()
        wide[i] += small[i] * half[i]
        small[i] += 1
        half[i] = wide[i] - small[i]
        flags[i] = small[i] > 5

    require(device, dtype)
    for size in SIZES:
        small, half, wide = (small_numbers(size, t, 10, seed) for seed, t in enumerate((np.int8, np.float16, dtype)))
        flags, total, next_small = np.zeros(size, np.bool_), wide + small * half, small + 1
        mixed[size](small, half, wide, flags, device=device)
        assert_same(wide, total)
        assert_same(small, next_small)
        assert_same(half, (total - next_small).astype(np.float16))
        assert_same(flags, next_small > 5)


def update(i, n, x, out):
    if i >= n:
        return
    out[i] = x[i] * 2
    if x[i] % 3 == 0:
        out[i] += 1
    elif x[i] % 3 == 1:
        return
    x[i] = out[i] + x[i]
    for k in range(x[i] % 4):
        out[i] += k


def test_a_thread_reads_back_its_own_stores_under_a_guard(device):
    @kp.kernel
    def each(n, x, out):
        update(kp.global_id(), n, x, out)

    for size in SIZES:
        x, out = small_numbers(size), np.full(size, -1, np.int32)
        expected = x.tolist(), out.tolist()
        for i in range(size):
            update(i, size, *expected)
        each[size + 21](size, x, out, device=device)
        assert_same(np.array([x, out]), expected, f"size {size}")


@for_dtypes(kp.u8, kp.f32)
def test_rows_that_are_aligned_ragged_or_wider_than_the_grid(device, dtype):
    @kp.kernel
    def add_margins(x, row, column, out):
        i, j = kp.global_id(0), kp.global_id(1)
        out[i, j] = x[i, j] + row[j] + column[i]

    for width, used in [(16, 16), (64, 64), (64, 61), (64, 1), (48, 17), (21, 21), (21, 16), (1, 1), (272, 257)]:
        x, row, column = (small_numbers(shape, dtype, 50) for shape in ((6, width), width, 6))
        out, expected = np.ones_like(x), np.ones_like(x)
        expected[:5, :used] = (x + row + column[:, None])[:5, :used]
        add_margins[5, used](x, row, column, out, device=device)
        assert_same(out, expected, f"{used} of {width}")


def neighbours(i, n, k, x):
    shifted = (x[i + 1], x[i + 4], x[i + k], x[i - 1], x[i - 5], x[i - k], x[i - len(x)])
    clamped = (x[max(i - 1, 0)], x[min(i + 1, n - 1)], x[min(max(i - k, 0), n - 1)], x[max(min(i + 2, n - 1), 3)])
    divided = (x[i // 2], x[i // 3], x[i // k], x[i >> 2], x[i % 4], x[i % 7], x[i % k], x[(i + 1) % n], x[(i - 1) % n])
    others = (x[n - 1 - i], x[-i], x[~i], x[2 * i], x[2 * i + 1], x[i ^ 1], x[i & 6], x[abs(i - 9)], x[k], x[x[i] % n])
    return *shifted, *clamped, *divided, *others, x[(i - 7) // 2], (x[i - 1] if i > 0 else 0), x[i + 1 if i % 3 else i]


@for_dtypes(kp.u8, kp.i32)
def test_shifted_clamped_and_divided_indices(device, dtype):
    @kp.kernel
    def gather(n, k, x, out):
        i = kp.global_id()
        for row, value in enumerate(neighbours(i, n, k, x)):
            out[row, i] = value

    for n, k in [(1, 1), (3, 2), (16, 8), (17, 3), (64, 20), (203, 5), (1031, 16)]:
        x = small_numbers(2 * n + 30, dtype)
        expected = np.array([neighbours(i, n, k, x.tolist()) for i in range(n)], dtype).T
        out = np.zeros(expected.shape, dtype)
        gather[n](n, k, x, out, device=device)
        assert_same(out, expected, f"size {n}")


def test_shifted_and_reversed_stores(device):
    @kp.kernel
    def scatter(out):
        i, n = kp.global_id(), kp.grid_size()
        for row, place in enumerate((i + 3, i - 1, i - 9, n - 1 - i, -1 - i, 2 * i + 1, (i + 5) % n, i ^ 3)):
            out[row, place] = i

    for n in SIZES:
        out, i = np.full((8, 2 * n + 16), -1, np.int32), np.arange(n)
        expected = out.copy()
        for row, place in enumerate((i + 3, i - 1, i - 9, n - 1 - i, -1 - i, 2 * i + 1, (i + 5) % n, i ^ 3)):
            expected[row, place] = i
        scatter[n](out, device=device)
        assert_same(out, expected, f"size {n}")


@for_dtypes(kp.i8, kp.u8, kp.i16, kp.u32, kp.i64, kp.u64)
def test_indices_of_each_integer_type_wrap_as_that_type(device, dtype):
    @kp.kernel
    def gather(x, out):
        i = kp.global_id()
        out[0, i] = x[dtype(i)]
        out[1, i] = x[dtype(i) + 3]
        out[2, i] = x[dtype(i + 5) - 2]
        out[3, i] = x[dtype(i) * 2]

    require(device, dtype)
    x, out, i = counting(700), np.zeros((4, 301), np.int32), np.arange(301).astype(dtype)
    gather[301](x, out, device=device)
    assert_same(out, x[np.array([i, i + 3, i + 3, i * 2])])


def test_positions_that_overflow_within_a_vector(device):
    @kp.kernel
    def near_the_top(base: kp.i32, x, out):
        i = kp.global_id()
        n = base + i
        out[0, i] = x[n % 10]
        out[1, i] = n > 0
        out[2, i] = kp.i32(kp.u32(n) >> 30)
        out[3, i] = x[n - base]

    out, n = np.zeros((4, 40), np.int32), counting(40) + np.int32(2**31 - 6)
    near_the_top[40](2**31 - 6, counting(40), out, device=device)
    assert_same(out, [n % 10, n > 0, n.view(np.uint32) >> 30, counting(40)])


@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (9, 16), (13, 37), (40, 130)], ids=str)
def test_stencils_with_clamped_and_periodic_edges(device, shape):
    clamped, periodic, x = np.zeros(shape, np.int32), np.zeros(shape, np.int32), small_numbers(shape)
    stencils[shape](x, clamped, periodic, device=device)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 2, mode="edge"), (5, 5))
    assert_same(clamped, windows.sum(axis=(2, 3), dtype=np.int32))
    assert_same(periodic, np.roll(x, 1, 0) + 2 * np.roll(x, 1, 1) + 3 * np.roll(x, -1, 1))


@kp.kernel
def stencils(x, clamped, periodic):
    i, j = kp.global_id(0), kp.global_id(1)
    height, width = x.shape
    for di in range(-2, 3):
        for dj in range(-2, 3):
            clamped[i, j] += x[min(max(i + di, 0), height - 1), min(max(j + dj, 0), width - 1)]
    periodic[i, j] = x[i - 1, j] + 2 * x[i, j - 1] + 3 * x[i, (j + 1) % width]


def test_a_flat_grid_over_a_matrix_and_a_grid_stride_loop(device):
    @kp.kernel
    def transpose(x, out):
        for flat in range(kp.global_id(), x.size, kp.grid_size()):
            i, j = divmod(flat, x.shape[1])
            out[j, i] = x[i, j]

    for shape, threads in [((5, 3), 15), ((9, 16), 200), ((13, 37), 50), ((40, 1), 7)]:
        x, out = counting(*shape), np.zeros(shape[::-1], np.int32)
        transpose[threads](x, out, device=device)
        assert_same(out, x.T)


def test_one_thread_of_many_stores_at_a_fixed_place(device):
    @kp.kernel
    def find(x, wanted, out):
        i = kp.global_id()
        if x[i] == wanted:
            out[0] = i

    for wanted in (0, 1, 7, 8, 21, 69, 70):
        out = ints(-1)
        find[70](counting(70), wanted, out, device=device)
        assert_same(out, [wanted if wanted < 70 else -1])
