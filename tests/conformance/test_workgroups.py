"""Local and shared arrays, and barriers."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.values import DTYPES, assert_same, counting, for_dtypes, ints, small_numbers


@for_dtypes(*DTYPES)
def test_neighbouring_elements_of_local_and_shared_arrays(device, dtype):
    @kp.kernel(workgroup=37)
    def shuffle(x, out):
        i, t = kp.global_id(), kp.local_id()
        together, own = kp.shared(37, x.dtype), kp.local(5, x.dtype)
        together[t] = x[i]
        kp.barrier()
        own[t % 5] = together[-1 - t]
        own[(t + 1) % 5] = x[i]
        for k in range(5):
            out[i, k] = own[k]

    require(device, dtype)
    x = small_numbers(74, dtype) if dtype == kp.bool else (small_numbers(74) - 50).astype(dtype)
    out, expected, i = np.ones((74, 5), dtype), np.zeros((74, 5), dtype), np.arange(74)
    expected[i, i % 37 % 5] = x.reshape(2, 37)[:, ::-1].ravel()
    expected[i, (i % 37 + 1) % 5] = x
    shuffle[74](x, out, device=device)
    assert_same(out, expected)


def test_a_local_array_is_private_and_zeroed_each_time_it_is_made(device):
    @kp.kernel
    def most_common(x, out):
        i = kp.global_id()
        for half in range(2):
            counts = kp.local((2, 3), np.int32)
            for k in range(10 * half, 10 * half + i % 11):
                counts[x[i, k] // 3, x[i, k] % 3] += 1
            out[i, half] = max(counts[a, b] for a in range(2) for b in range(3))

    x, out = small_numbers((300, 20), below=6), np.zeros((300, 2), np.int32)
    most_common[300](x, out, device=device)
    expected = [[np.bincount(part[: i % 11], minlength=1).max() for part in (row, row[10:])] for i, row in enumerate(x)]
    assert_same(out, expected)


@kp.kernel
def block_sums(x, out):
    part = kp.shared(kp.group_size(), x.dtype)
    i, t = kp.global_id(), kp.local_id()
    part[t] = x[i] if i < len(x) else 0
    step = 512
    while step > 0:
        kp.barrier()
        if t < step and t + step < kp.group_size():
            part[t] += part[t + step]
        step //= 2
    if t == 0:
        out[kp.group_id()] = part[0]


@pytest.mark.parametrize("workgroup", [1, 3, 100, 256, 1024])
def test_a_tree_sum(device, workgroup):
    for size in (1, 1000, 5000):
        x, starts = small_numbers(size, np.float32), np.arange(0, size, workgroup)
        out = np.zeros(len(starts), np.float32)
        block_sums[size](x, out, workgroup=workgroup, device=device)
        assert_same(out, np.add.reduceat(x, starts), f"size {size}")


@pytest.mark.parametrize("workgroup", [(4, 8), (16, 16), (3, 5)], ids=str)
def test_a_tiled_matrix_product(device, workgroup):
    @kp.kernel(workgroup=workgroup)
    def product(a, b, out):
        i, j, ti, tj = kp.global_id(0), kp.global_id(1), kp.local_id(0), kp.local_id(1)
        height, width = workgroup
        a_tile, b_tile = kp.shared((height, height), kp.f32), kp.shared((height, width), kp.f32)
        total = 0
        for start in range(0, len(b), height):
            if tj < height:
                a_tile[ti, tj] = a[i, start + tj] if i < len(a) and start + tj < len(b) else 0
            b_tile[ti, tj] = b[start + ti, j] if start + ti < len(b) and j < b.shape[1] else 0
            kp.barrier()
            for k in range(height):
                total += a_tile[ti, k] * b_tile[k, tj]
            kp.barrier()
        if i < len(out) and j < out.shape[1]:
            out[i, j] = total

    a, b = small_numbers((19, 35), np.float32), small_numbers((35, 21), np.float32)
    out = np.zeros((19, 21), np.float32)
    product[out.shape](a, b, out, device=device)
    assert_same(out, a @ b)


def test_a_three_dimensional_workgroup(device):
    @kp.kernel(workgroup=(2, 3, 5))
    def mirror(x):
        here, there = (kp.global_id(0), kp.global_id(1), kp.global_id(2)), [kp.local_id(axis) for axis in range(3)]
        block = kp.shared((2, 3, 5), x.dtype)
        block[there] = x[here]
        kp.barrier()
        x[here] = block[[-1 - t for t in there]]

    x = counting(4, 9, 10)
    expected = x.reshape(2, 2, 3, 3, 2, 5)[:, ::-1, :, ::-1, :, ::-1].reshape(x.shape)
    mirror[x.shape](x, device=device)
    assert_same(x, expected)


@for_dtypes(kp.u8, kp.i32)
def test_a_barrier_orders_global_memory(device, dtype):
    @kp.kernel(workgroup=128)
    def rotate(x, turns):
        group, t = kp.group_id(), kp.local_id()
        for _ in range(turns):
            left = x[group, t - 37]
            kp.barrier()
            x[group, t] = left + 1
            kp.barrier()

    x = small_numbers((9, 128), dtype)
    expected = np.roll(x, 5 * 37, axis=1) + 5
    rotate[x.size](x, 5, device=device)
    assert_same(x, expected)


@pytest.mark.parametrize("workgroup", [3, 100])
def test_values_of_every_kind_are_carried_across_barriers(device, workgroup):
    @kp.kernel(workgroup=workgroup)
    def carry(x, out):
        i = kp.global_id()
        loaded, is_odd, narrow, half, own = x[i], x[i] % 2 == 1, kp.i8(x[i] * 3), kp.f16(x[i]), kp.local(3, kp.i32)
        same, chosen = kp.group_id() * 7, 0
        if is_odd:
            chosen = loaded + 1
        own[i % 3] = loaded
        x[i] = -1  # so a backend cannot load it again after the barrier
        kp.barrier()
        a, b = loaded, 1
        for k in range(kp.group_id() % 4):
            kp.barrier()
            a, b = b, a + k
            same += 1
        kp.barrier()
        for row, value in enumerate(
            (loaded, is_odd, narrow, int(half), own[i % 3], own[i % 3 - 1], same, chosen, a, b)
        ):
            out[i, row] = value

    def expected(i, n):
        group, a, b = i // workgroup, n, 1
        for k in range(group % 4):
            a, b = b, a + k
        return n, n % 2, (n * 3 + 128) % 256 - 128, n, n, 0, group * 7 + group % 4, (n + 1) * (n % 2), a, b

    x, out = small_numbers(6 * workgroup), np.zeros((6 * workgroup, 10), np.int32)
    rows = [expected(*pair) for pair in enumerate(x.tolist())]
    carry[len(x)](x, out, device=device)
    assert_same(out, rows)


def test_whole_workgroups_may_branch_loop_and_return_around_barriers(device):
    def passed_left(value, part):
        part[kp.local_id() - 1] = value
        kp.barrier()
        value = part[kp.local_id()]
        kp.barrier()
        return value

    @kp.kernel(workgroup=24)
    def rotate(turns, x):
        group, t, part = kp.group_id(), kp.local_id(), kp.shared(24, kp.i32)
        if turns[group] < 0:
            return
        value, done = x[group, t], 0
        while True:
            if done == turns[group]:
                break
            done += 1
            if done == 2:
                continue
            value = passed_left(value, part) if group % 2 else passed_left(value + 100, part)
        if t % 5 == 0:
            return
        x[group, t] = value

    turns, x = ints(3, -1, 0, 4, 1, 2), counting(6, 24)
    expected, moved = x.copy(), np.arange(24) % 5 != 0
    for group, count in enumerate([2, 0, 0, 3, 1, 1]):
        expected[group, moved] = np.roll(x[group], -count)[moved] + 100 * count * (group % 2 == 0)
    rotate[x.size](turns, x, device=device)
    assert_same(x, expected)


def test_a_loop_with_barriers_may_end_on_a_flag_in_shared_memory(device):
    @kp.kernel(workgroup=32)
    def sort(x):
        row, t, swapped = x[kp.group_id()], kp.local_id(), kp.shared(1, kp.i32)
        while True:
            if t == 0:
                swapped[0] = 0
            for phase in range(2):
                kp.barrier()
                k = 2 * t + phase
                if k + 1 < len(row) and row[k] > row[k + 1]:
                    row[k], row[k + 1] = row[k + 1], row[k]
                    kp.atomic_or(swapped, 0, 1)
            kp.barrier()
            is_sorted = swapped[0] == 0
            kp.barrier()
            if is_sorted:
                break

    x = small_numbers((3, 64))
    expected = np.sort(x)
    sort[3 * 32](x, device=device)
    assert_same(x, expected)


def test_each_call_of_a_helper_has_its_own_shared_array(device):
    def share(value):
        part = kp.shared(8, kp.i32)
        part[kp.local_id()] = value
        return part

    @kp.kernel(workgroup=8)
    def both(out):
        t = kp.local_id()
        first, second = share(t), share(10 * t)
        kp.barrier()
        out[t] = first[7 - t] + second[t - 1]

    out = np.zeros(8, np.int32)
    both[8](out, device=device)
    assert_same(out, counting(8)[::-1] + 10 * np.roll(counting(8), 1))


@pytest.mark.parametrize("workgroup", [(1, 8), (1, 1)])
def test_a_position_that_the_workgroup_shares_may_decide_its_barriers(device, workgroup):
    @kp.kernel(workgroup=workgroup)
    def count_rows(out):
        row, column = kp.global_id(0), kp.global_id(1)
        for _ in range(row):
            kp.barrier()
            out[row, column] += 1
        for _ in range(kp.local_id(0), row):
            kp.barrier()
            out[row, column] += 10

    out = np.zeros((3, 8), np.int32)
    count_rows[out.shape](out, device=device)
    assert_same(out, [[0] * 8, [11] * 8, [22] * 8])
