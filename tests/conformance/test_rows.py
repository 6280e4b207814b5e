"""Operations on whole rows and slices, against NumPy."""

import math

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import leave_to_a_gpu, only_on
from tests.support.gradients import assert_gradients, blank, values
from tests.support.numpy_threads import assert_as_in_numpy, each_thread
from tests.support.values import small_complex, small_numbers

N = 37  # threads


def numbers(*shape, seed=0, dtype=np.int32):
    return (small_numbers(shape, seed=seed, below=19) - 9).astype(dtype)


def assignments(i, x, y, z, order, out):
    j = order[i]
    out[0, i] = y[j]
    out[1, i, :] += 1
    out[2, i, 1:] = 2 * y[i, :-1] + z[j]
    out[3, i, ::-2] = -np.abs(y[j, ::2]) // 3
    out[4, i] = np.where(y[i] > y[j], y[i], z[i])
    row = out[5, i]
    row *= y[j] % 3
    row[2:4] = 7
    out[6, i] = y[j][order[: y.shape[1]] % len(y[j])]
    x[i] = y[i][:, None] * y[j] + y[0]
    x[i].T[1:] -= y[i]
    out[7, i] = x[i].sum(axis=0) + x[i] @ y[j] + (y[i] @ x[i]) - np.arange(len(row))


@pytest.mark.parametrize("width", [0, 5])
def test_assignments_and_arithmetic(device, width):
    arrays = numbers(N, width, width), numbers(N, width, seed=1), numbers(N, seed=2), small_numbers(N, below=N)
    assert_as_in_numpy(device, assignments, N, *arrays, numbers(8, N, width, seed=3))


def overlapping(i, x, m, shifts):
    x[0, i, 1:] = x[0, i, :-1]
    x[1, i, :-2] += x[1, i, 2:] * x[1, i, 1:-1]
    x[2, i, 1:-1] = x[2, i, :-2] + x[2, i, 2:]
    x[3, i] = x[3, i, ::-1]
    a, b = shifts[i, 0], shifts[i, 1]
    x[4, i, a : a + 4] = x[4, i, b : b + 4]
    x[5, i, ::-1][1:] = x[5, i, ::-1][:-1]
    x[6, i] -= x[6, i, 0] + x[6, i].sum()
    x[7, i, :4] = x[7, i, ::2]
    m[i, 0] = m[i, 0].T
    m[i, 1, 1:, :-1] = m[i, 1, :-1, 1:]
    m[i, 2, a % 3] = m[i, 2, :, b % 3].copy()  # NumPy itself would overwrite an element before it read it
    m[i, 3] += m[i, 3, 1]
    m[i, 4, a % 3] = m[i, 4, b % 3, ::-1]
    m[i, 5, 0] = m[i, 5] @ m[i, 5, 0]


def test_the_right_side_is_read_before_anything_is_stored(device):
    arrays = numbers(8, N, 8), numbers(N, 6, 3, 3, seed=1), small_numbers((N, 2), below=5)
    assert_as_in_numpy(device, overlapping, N, *arrays)


def named(i, x, out):
    difference = x[i, 0] - x[i, 1]
    x[i, 0] -= difference
    x[i, 1] += difference
    kept = x[i, 0].copy()
    x[i, 0] = x[i, 2]
    x[i, 2] = kept
    doubled = 2 * x[i, 1]
    for _ in range(i % 3):
        out[i, 0] += doubled
        x[i, 1] += 1
    changed = x[i, 1] + 1
    changed[0] = 5
    changed *= 2
    chosen = changed + 1 if i % 2 else x[i, 0] * 3
    out[i, 1] = chosen
    total = np.zeros(x.shape[2], x.dtype)
    for row in x[i]:
        total += row
    for _ in range(i % 4):
        before = total
        total = total + 2 * before[::-1]
        total[0] += before[1]
    out[i, 2] = total


@pytest.mark.parametrize("width", [pytest.param(3, marks=pytest.mark.slow), 20])
def test_a_named_expression_keeps_its_value(device, width):
    assert_as_in_numpy(device, named, N, numbers(N, 3, width), numbers(N, 3, width, seed=1))


def reductions(i, a, b, out):
    x, y = a[i], b[(i + 1) % len(b)]
    results = (
        *(x.sum(), x[:3].prod(), x.mean(), x.var(), np.std(x, ddof=1), x.min(), np.max(x), x.argmin(), np.argmax(x)),
        *((x > 8).any(), np.all(x > -9), np.count_nonzero(x), np.ptp(x), np.dot(x, y), x @ y, ((x - y) ** 2).sum()),
        *(np.linalg.norm(x - y), np.linalg.norm(x, 1), np.linalg.norm(x, np.inf), a[: i + 1].sum(), a[i:].argmax()),
        *(np.median(x), np.sort(x)[1], np.cumsum(x)[-2], np.searchsorted(np.sort(y), 2), np.diff(x).max(), 3 in x),
    )
    for k, result in enumerate(results):
        out[i, k] = result


def test_reductions(device):
    a = numbers(N, 6, dtype=np.float32)
    if device in ("reference", "cpu", "cuda"):
        a[-1, 2], a[-2, 1], a[-3] = np.nan, np.inf, -np.inf
    out = np.zeros((N, 27), np.float32)
    assert_as_in_numpy(device, reductions, N, a, numbers(N, 6, seed=1, dtype=np.float32), out, rtol=2e-6)


@only_on("cpu", "cuda", "webgpu")
def test_a_long_sum_keeps_its_digits(device):
    @kp.kernel
    def statistics(x, out):
        i = kp.global_id()
        out[i] = kp.vec3(x[i].mean(), np.dot(x[i], x[i]), x[:, 1:].sum())

    # A software adapter ends a shader after 65,535 iterations in all.
    for length in 7, 9_001 if device.is_software else 2_000_003:
        x, out = np.full((2, length), 0.1, np.float32), np.zeros((2, 3), np.float32)
        statistics[2](x, out, device=device)
        np.testing.assert_allclose(out, [[0.1, 0.01 * length, 0.2 * (length - 1)]] * 2, rtol=5e-5)


def test_sums_are_as_wide_as_numpys(device):
    def sums(i, pixels, large, halves, z, out):
        out[i, 0] = pixels[i].sum() + pixels[i].mean() + (pixels[i] > 200).sum() + np.dot(pixels[i], pixels[i])
        out[i, 1] = large[i].sum() // 2**20
        out[i, 2] = halves[i].sum()
        out[i, 3] = np.linalg.norm(z[i]) + np.dot(z[i], z[i]).imag + z[i].mean().real

    pixels, large = small_numbers((3, 9), np.uint8, 256), np.full((3, 9), 2**31 - 1, np.int32)
    arrays = pixels, large, np.ones((3, 3000), np.float16), small_complex((3, 4)), np.zeros((3, 4), np.float32)
    assert_as_in_numpy(device, sums, 3, *arrays, rtol=1e-6)


def generators(i, x, counts, out):
    n, row = counts[i], x[i]
    out[i, 0] = sum(row[k] * k for k in range(n))
    out[i, 1] = sum((v for v in row if v > 0 if v % 2), 100)
    out[i, 2] = sum(row[j] * row[k] for j in range(n) for k in range(j) if j != 2 * k)
    out[i, 3] = max((sum(row[:k]) for k in range(n)), default=-99)
    out[i, 4] = min(abs(a - b) for a, b in zip(row, counts[:7], strict=True))
    out[i, 5] = any(row[k] > 5 or k == len(row) - 1 for k in range(1000))  # it would pass the end
    out[i, 6] = all(v != w for k, v in enumerate(row) for w in row[:k])
    out[i, 7] = math.prod(1 + k % 2 for k in range(n))
    out[i, 8] = min(range(len(row)), key=lambda k: abs(row[k] - 3))
    out[i, 9], out[i, 10] = max((row[k] % 3, k) for k in range(len(row)))
    out[i, 11] = sum(k * n for k in range(300)) + sum(row) + max(row) + sum(1 for k in (1, 2) if k < n)
    for v in (row[j] + k for j in range(n) for k in (0, 1)):
        if v == 7:
            break
        out[i, 12] += v
    else:
        out[i, 12] += 1000
    for v in (row[k] for k in (0, 1)):
        row[1] += v
    out[i, :7] += sum(x[i] * k for k in range(n))
    for j, k in np.ndindex(2, n):
        out[i, 13] += j * row[k]


def test_generators(device):
    assert_as_in_numpy(device, generators, N, numbers(N, 7), small_numbers(N, below=8), np.zeros((N, 14), np.int32))


def swaps(i, a, b, steps, out):
    old, new = a[i], b[i]
    for _ in range(steps[i]):
        new[1:-1] = old[:-2] + old[2:]
        new[0] += 1
        old, new = new, old
    out[0, i] = old
    first, second, third = np.zeros(len(old), a.dtype), np.ones(len(old), a.dtype), out[1, i]
    for step in range(steps[i]):
        third[:] = first + 2 * second + step
        first, second, third = second, third, first
    out[2, i] = second
    rest = (a if i % 2 else b)[i]
    while len(rest) > 1 and rest[0] < 5:
        rest = rest[1:]
    out[3, i, : len(rest)] = rest
    here, there = out[4, i], out[5, i]
    for _ in range(steps[i]):
        there[...] += here
        here, there = there, here


def test_arrays_are_swapped_and_chosen(device):
    assert_as_in_numpy(
        device, swaps, N, numbers(N, 6), numbers(N, 6, seed=1), small_numbers(N, below=5), numbers(6, N, 6)
    )


def test_shared_arrays_are_swapped_between_barriers(device):
    @kp.kernel(workgroup=32)
    def scan(x, out):
        t, old, new = kp.local_id(), kp.shared(32, kp.i32), kp.shared(32, kp.i32)
        old[t], step = x[kp.global_id()], 1
        while step < 32:
            kp.barrier()
            new[t] = old[t] + (old[t - step] if t >= step else 0)
            old, new, step = new, old, 2 * step
        out[kp.global_id()] = old[t]

    x, out = numbers(64), np.zeros(64, np.int32)
    scan[64](x, out, device=device)
    assert out.tolist() == x.reshape(2, 32).cumsum(1).ravel().tolist()


def test_threads_that_update_one_row_lose_nothing(device):
    def scatter(i, x, labels, even, odd):
        sums = odd if labels[i] % 2 else even
        sums[labels[i]] += x[i]
        sums[0, 0] -= 1
        even[1] += 2 * x[i]

    assert_as_in_numpy(device, scatter, 500, numbers(500, 3), small_numbers(500, below=4), numbers(4, 3), numbers(4, 3))


def mistakes(i, x, y, case):
    if case == 0:
        x[i] = y[i]
    elif case == 1:
        x[i, 0] = (x[i] * y[i]).sum()
    elif case == 2:
        x[i, 0] = x[i, 9:].min()
    elif case == 3:
        x[i, 0] = max(v for v in x[i] if v > 99)
    else:
        x[i, 0] = x[i] @ y[i]


@pytest.mark.parametrize(
    ("case", "message"),
    list(
        enumerate([r"\(4,\) does not fit one of shape \(3,\)", "do not fit together", "no minimum", "empty", "product"])
    ),
)
def test_mismatched_lengths_and_empty_rows_are_errors(device, case, message):
    with pytest.raises(ValueError, match=message):
        each_thread[2](mistakes, numbers(2, 3), numbers(2, 4), case, device=device)


def test_gradients(device):
    @kp.kernel
    def sums(a, b, out):
        i = kp.global_id()
        difference = a[i] - b[(i + 1) % len(b)]
        out[i, 1:] = difference[:-1] * (a if i % 2 else b)[i, 1:]
        out[i, 0] = np.linalg.norm(difference) + sum(v * v for v in b[i] if v > 1)

    assert_gradients(sums, 5, device, a=values(5, 4), b=values(5, 4, seed=1), out=blank(5, 4))


@pytest.mark.slow
def test_gradients_through_recurrences(device):
    leave_to_a_gpu(device, unless=device.family == "cpu")  # lavapipe takes minutes to compile so many loops

    @kp.kernel
    def steps(a, b, out):
        i = kp.global_id()
        old, new = a[i] * b[i].max(), b[i]
        for _ in range(i % 3):
            old, new = np.sin(old) + new, old
        out[i] = old * min(v for v in a[i])

    assert_gradients(steps, 5, device, a=values(5, 4), b=values(5, 4, seed=1), out=blank(5, 4))
