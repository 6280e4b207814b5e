"""Threads that take different paths get what Python gives each of them."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import require
from tests.support.running import assert_as_in_python, combinations, tabulate
from tests.support.values import assert_same, counting, for_dtypes, ints, small_numbers, wrapped

NUMBERS = np.random.default_rng(0).permutation(np.arange(-20, 111, dtype=np.int32))


def test_branches_and_conditional_expressions(device):
    def classify(n):
        if n < 0:
            kind = 0
        elif n % 15 == 0:
            kind = 1
        elif n % 5 == 0:
            kind = 2 if n % 2 else 3
        else:
            kind = 4
            if n > 50:
                pass
            else:
                kind += n
        logic = (n > 3 and n % 7, n % 4 or n // 4, not n % 3, (n % 2 and n % 3) or -1)
        return kind, *logic, 0 <= n < 10, 5 < n <= 2 * n - 20 != 40, n in (1, 4, 9), n not in (0, 2), (n, 1) == (3, 1)

    assert_as_in_python(device, classify, NUMBERS)


def collatz_steps(n):
    steps = 0
    while n > 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def first_factors(n):
    for a in range(2, n):
        if a == 3:
            continue
        b = a
        while True:
            if a * b == n:
                return a, b
            if a * b > n:
                break
            b += 1
    return -1, n


def nested_jumps(n):
    total = 0
    for i in range(n % 7):
        if (n + i) % 3 == 0:
            continue
        for j in range(i, 6):
            if j == n % 5:
                break
            if (i + j) % 2:
                continue
            total += 10 * i + j
        if total > 100:
            break
        total += 1
    return total


def test_divergent_loops_with_break_continue_and_return(device):
    assert_as_in_python(device, lambda n: (collatz_steps(n), *first_factors(n), nested_jumps(n)), NUMBERS)


def test_jumps_in_unrolled_loops(device):
    def search(n):
        total = 0
        for outer in (1, 2, 3):
            for k in range(n % 4):
                for inner in (5, 7):
                    if (n + k) % inner == 0:
                        break
                    if (n + outer) % inner == 1:
                        continue
                    if n == 9 * inner + outer:
                        return -total
                    total += inner * outer
            if total % 4 == 1:
                continue
            if total > 50:
                break
            total += 1
        return total

    assert_as_in_python(device, lambda n: (search(n), search(n + 1)), NUMBERS)


def test_unroll_makes_the_loop_variable_a_constant(device):
    weights = {0: 1, 1: 10, 2: 100, 3: 1000}

    def weigh(n):
        total = 0
        for k in kp.unroll(range(4)):
            if k == n:
                break
            total += weights[k]
        return total, k

    assert_same(tabulate(device, weigh, 2, kp.i32, ints(0, 2, 9)), [[0, 11, 1111], [0, 2, 3]])


def test_loop_variables_behave_as_in_python(device):
    def loops(n):
        for k in range(4):  # noqa: B007
            pass
        last = -7
        for last in range(n % 5):  # noqa: B007
            pass
        count, stop = 0, n % 6
        for j in range(stop):
            stop += 1
            j += 10
            count += j
        for found in range(10):
            if found * found >= n:
                break
        backwards = 0
        for position, item in enumerate(reversed(range(n % 4)), 1):
            backwards = backwards * 10 + position * item
        return k, last, count, found, backwards

    assert_as_in_python(device, loops, NUMBERS)


def test_tuple_assignment_reads_before_it_writes(device):
    def fibonacci(n):
        a, b = 4, 7
        for _ in range(n):
            a, b = b, a + b
        x, (y, z) = 1, (2, 3)
        for _ in range(n):
            x, y, z = y, z, x
        p = q = n + 1
        head, *rest = a, b, x
        return a, b, x, y, z, p, q, head, *rest

    assert_as_in_python(device, fibonacci, counting(20))


def walk(start, stop, step):
    count, total, last = 0, start ^ start, start
    for k in range(start, stop, step):
        count += 1
        total += k
        last = k
    return count, total, last


def test_range_with_any_run_time_step(device):
    assert_as_in_python(device, walk, *combinations((-7, 0, 9), (-8, 0, 1, 9, 20), (-30, -3, -1, 1, 2, 7)))


def test_range_with_a_step_that_is_an_argument(device):
    @kp.kernel
    def sum_range(step, out):
        out[0] = walk(9, 0, step)[1]

    out = ints(0)
    sum_range[1](-3, out, device=device)
    assert_same(out, [18])


@for_dtypes(kp.i32, kp.u32, kp.i64, kp.u64)
def test_range_does_not_overflow_near_the_limits(device, dtype):
    require(device, dtype)
    low, high = np.iinfo(dtype.dtype).min, np.iinfo(dtype.dtype).max
    ranges = [(high - 5, high, 1), (high - 5, high, 3), (high - 1, high, high), (low, high, high), (high, low, 1)]
    ranges += [(low, high, high // 3), (low, low, 1)]
    if low:
        ranges += [(low + 5, low, -3), (high, low, low), (high, low, -(high // 2)), (low, high, -1), (-1, low, low)]
    out = tabulate(device, walk, 3, dtype, *np.array(ranges, dtype).T.copy())
    assert_same(out, wrapped([walk(*bounds) for bounds in ranges], dtype).T)


def test_range_with_a_literal_step_does_not_overflow(device):
    def near_limits(n):
        up, down = walk(2**31 - 1 - n, 2**31 - 1, 4), walk(-(2**31) + n, -(2**31), -4)
        return up[0], up[2], down[0], down[2], walk(2**31 - 1 - n, 2**31 - 1, 1)[0]

    assert_as_in_python(device, near_limits, counting(11))


def test_early_return_leaves_later_stores_undone(device):
    @kp.kernel
    def mark(x, out):
        i = kp.global_id()
        if x[i] < 0:
            return
        for k in range(4):
            out[i, k] = k
            if x[i] % 5 == k:
                return
        out[i, 4] = 4

    out = np.full((len(NUMBERS), 5), -1, np.int32)
    mark[len(NUMBERS)](NUMBERS, out, device=device)
    assert_same(out, [[k if n >= 0 and k <= n % 5 else -1 for k in range(5)] for n in NUMBERS])


def test_short_circuits_skip_what_python_skips(device):
    @kp.kernel
    def guarded(x, out):
        i = kp.global_id()
        out[0, i] = i < 2 and x[i] > 0
        out[1, i] = i >= 2 or x[i] > 0
        out[2, i] = x[i] if i < 2 else -1
        out[3, i] = i < 2 < x[i]
        out[4, i] = any(x[k] == 0 for k in range(9)) + 2 * all(x[k] > i for k in range(9))

    out = np.zeros((5, 4), np.int32)
    guarded[4](ints(3, 0), out, device=device)
    assert_same(out, [[1, 0, 0, 0], [1, 0, 1, 1], [3, 0, -1, -1], [1, 0, 0, 0], [1] * 4])


def test_side_effects_happen_once_and_in_pythons_order(device):
    def bump(row):
        row[0] += 1
        return row[0]

    def effects(row):
        row[bump(row)] += 10 * bump(row)
        row[bump(row)] = bump(row)
        row[5] = row[0] + bump(row) + row[0]
        row[6] = 0 < bump(row) < 100
        row[7] = bump(row) < 0 and bump(row)
        row[2], row[3] = row[3], row[2]
        while (seen := bump(row)) < 10:
            row[8] += seen

    @kp.kernel
    def each_row(x):
        effects(x[kp.global_id()])

    x, expected = np.zeros((19, 9), np.int32), [0] * 9
    effects(expected)
    each_row[len(x)](x, device=device)
    assert_same(x, [expected] * len(x))


def test_loops_over_arrays(device):
    @kp.kernel
    def products(a, v, out):
        i = kp.global_id()
        for x, y in zip(a[i], v):  # noqa: B905
            out[i, 0] += x * y
        for k, x in enumerate(a[i]):
            out[i, 1] += k * x

    a, v, out = small_numbers((21, 9)), small_numbers(9, seed=1), np.zeros((21, 2), np.int32)
    products[21](a, v, out, device=device)
    assert_same(out, np.stack([a @ v, a @ counting(9)], axis=1))


def test_a_long_loop_finishes_or_says_that_it_could_not(device):
    @kp.kernel
    def count(limit, out):
        steps = state = 0
        while steps < limit:
            state = (state * 5 + 1) % 1009
            steps += 1
        out[0], out[1] = steps, state

    out, state = ints(0, 0), 0
    for _ in range(100_000):
        state = (state * 5 + 1) % 1009
    try:
        count[1](100_000, out, device=device)
    except kp.DeviceError:  # older versions of lavapipe cut loops short
        assert device.family == "webgpu" and device.is_software
    else:
        assert_same(out, [100_000, state])


@pytest.mark.slow
def test_a_long_elif_chain(device):
    branches = 150  # WGSL nests braces 127 deep at most
    chain = "".join(f"    elif i == {n}:\n        out[i] = {n * n}\n" for n in range(1, branches))
    squares = kp.kernel_from_source(
        f"def squares(out):\n    i = kp.global_id()\n    if i == 0:\n        out[i] = 0\n{chain}"
    )
    out = np.full(branches + 1, -1, np.int32)
    squares[len(out)](out, device=device)
    assert_same(out, [*(n * n for n in range(branches)), -1])
