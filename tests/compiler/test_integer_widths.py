"""Python's integers cost nothing in the usual kernel: no 64-bit arithmetic, and no check for overflow."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import tile
from kernelpy.ir import ops
from kernelpy.ir.traversal import instructions
from tests.support.compiling import translation
from tests.support.launchers import is_native, warm_up

X, BYTES, OFFSETS = np.zeros(100_000, np.float32), np.zeros(100_000, np.uint8), np.zeros(100, np.int32)


def costs(kernel, *arguments, grid=1000):
    """How many instructions work in 64 bits, and how many check for overflow."""
    body = list(instructions(translation(kp.kernel(kernel), *arguments, grid=grid).optimised.body))
    checks = [instr for instr in body if instr.op is ops.CHECK and instr.message.error is OverflowError]
    return sum(instr.dtype is kp.i64 and instr.op is not ops.CAST for instr in body), len(checks)


def rows(x, pixels, offsets, n):
    i = kp.global_id()
    for k in range(n):
        x[i * n + k] = x[(i + 1) * n - k - 1] + x[i // n * n + i % n]


def escape_time(x, pixels, offsets, n):
    count = 0
    while count < n and x[count] < 4:
        count += 1
    offsets[0] = count * 255 // n


def strided(x, pixels, offsets, n):
    k = kp.global_id()
    while k < len(x):
        x[k] = 2 * k + 1
        k += kp.grid_size()


def sums(x, pixels, offsets, n):
    total = count = 0
    for _ in range(n):
        for k in range(n):
            if pixels[k] > 3:
                total += pixels[k]
                count += 1
    offsets[0] = total + count


def halving(x, pixels, offsets, n):
    step = n
    while step > 0:
        x[kp.global_id() + step] = 0
        step //= 2


def clamped(x, pixels, offsets, n):
    row, column = int(offsets[0]), min(max(int(offsets[1]), 0), n - 1)
    if row < 0:
        row = 0
    if row >= n:
        row = n - 1
    x[row * n + column] = 0


def guarded(x, pixels, offsets, n):
    row, column = int(offsets[0]), int(offsets[1])
    if 0 <= row < n and not (column < 0 or column >= n):
        x[row * n + column] = 0


def sparse(x, pixels, offsets, n):
    i = kp.global_id()
    for k in range(offsets[i], offsets[i + 1]):
        x[k + 1] = pixels[k] * i


def stack(x, pixels, offsets, n):
    nodes, top = kp.local(32, kp.i32), 1
    while top > 0:
        top -= 1
        if x[nodes[top]] > 0:
            for child in range(2):
                nodes[top] = offsets[child]
                top += 1


def tiles(x, pixels, offsets, n):
    first = kp.global_id() * 64
    tile.store(x, first, kp.where(first + tile.columns(64) < n, 1.0, 0.0))


@pytest.mark.parametrize("kernel", [rows, escape_time, strided, sums, halving, clamped, guarded, sparse, stack, tiles])
def test_the_usual_kernel_pays_nothing(kernel):
    assert costs(kernel, X, BYTES, OFFSETS, 100) == (0, 0)


def test_the_neighbours_of_a_truncated_float_need_no_check_of_their_own():
    def interpolate(x):
        k = int(x[0])
        x[1] = x[k - 1] + x[k + 2]

    assert costs(interpolate, X) == (0, 1)


def test_a_count_without_a_bound_is_checked_in_32_bits():
    def count(x):
        steps = 0
        while x[0] * steps < 5:
            steps += 1

    assert costs(count, X) == (0, 1)


def test_only_what_a_launch_would_overflow_is_widened():
    def resample(x, out):
        i = kp.global_id()
        out[i * 8 + 1] = x[i * len(x) // len(out)]

    assert costs(resample, X, X.copy(), grid=21_475) == (0, 0)
    assert costs(resample, X, X.copy(), grid=21_476) == (2, 0)


def test_spirv_assumes_nothing_of_sizes_that_an_application_picks():
    @kp.kernel
    def product(n, out):
        out[0] = n * n

    assert len(product.source("spirv", 3, X)) > len(product.source("spirv", np.int32(3), X))


@pytest.mark.parametrize("make", [np.asarray, kp.asarray])
def test_a_native_launcher_tests_the_same_ranges(make):
    @kp.kernel
    def last(x, n, step, out):
        for k in range(step):
            out[0] = min(len(x) // n, 900) * n * k

    x, out = make(X[:1000]), make(np.zeros(1, np.float32))
    warm_up(last, 1, x, 2, np.int32(3), out)
    assert is_native(last, 1, make(X[:5000]), 5, np.int32(4), out)
    assert np.array(out)[0] == 900 * 5 * 3
    assert not is_native(last, 1, make(X), 100, np.int32(100_001), out)
    assert np.array(out)[0] == np.float32(900 * 100 * 100_000)
