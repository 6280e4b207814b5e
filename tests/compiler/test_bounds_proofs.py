"""A check goes only where it is proved."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.ir import ops
from tests.support.compiling import count, translation


def checks_on_x(body, workgroup=None):
    lines = "\n    ".join(body.split("; "))
    text = f"def f(x, k, out):\n    i, n = kp.global_id(), len(x)\n    {lines}"
    kernel = kp.kernel_from_source(text, workgroup=workgroup)
    return count(translation(kernel, np.zeros(4, np.int32), 1, np.zeros((), np.int32)).optimised, ops.CHECK)


@pytest.mark.parametrize(
    "body",
    [
        "if i < n: out[()] = x[i]",
        "if i >= n: return; out[()] = x[i]",
        "if 0 < i < n - 1: out[()] = x[i - 1] + x[i + 1]",
        "for j in range(n): out[()] += x[j]",
        "for j in range(n - 1, -1, -1): out[()] += x[j]",
        "if n > 0: out[()] = x[min(max(k, 0), n - 1)] + x[k % n] + x[-1]",
        "a = kp.local(8, kp.i32); a[k & 7] = 1; out[()] = a[i % 8]",
    ],
)
def test_a_proved_index_has_no_check(body):
    assert checks_on_x(body) == 0


@pytest.mark.parametrize(
    "body",
    [
        "out[()] = x[i] * x[i]",
        "if i <= n: out[()] = x[i]",
        "if k < n: out[()] = x[k]",
        "if i < n: out[()] = x[i + 1]",
        "if k >= 0 and k + 1 < n: out[()] = x[k]",  # k + 1 can wrap
        "out[()] = x[k % n]",  # n can be 0
        "for j in range(0, n, k): out[()] += 1",  # k can be 0
        "a = kp.local(8, kp.i32); out[()] = a[k & 8]",
    ],
)
def test_an_unproved_index_keeps_one_check(body):
    assert checks_on_x(body) == 1


def test_the_indices_of_a_tree_reduction_are_proved():
    body = (
        "part, t, step = kp.shared(64, kp.i32), kp.local_id(), 32; part[t] = k; while step > 0:; "
        "    kp.barrier();     if t < step: part[t] += part[t + step];     step //= 2; out[()] = part[0]"
    )
    assert checks_on_x(body, workgroup=64) == 0
