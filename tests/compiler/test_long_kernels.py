"""A long kernel reaches LLVM as functions of a bounded size, and means the same."""

import re

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import only_on
from tests.support.values import assert_same, counting


def wander(n, x, out):
    i = kp.global_id()
    seen, first, is_odd = kp.local(4, kp.i32), x[i], i % 2 == 1
    total = first
    for k in range(n):
        seen[k % 4] += total
        step = 0
        while step < i:
            step += 3
            if x[step] == 13 + k:
                break
            total ^= step * first
        if total % 5 == 0:
            continue
        if k == n - 2 and is_odd:
            break
        if total % 11 == 3:
            out[i] = -k
            return
        total += seen[(i + k) % 4] // (k + 1)
    out[i] = total + seen[1] if is_odd else first - total


def exchange(n, x, out):
    i, t = kp.global_id(), kp.local_id()
    part, own = kp.shared(37, kp.i32), kp.local(2, kp.i32)
    first = total = x[i]
    for k in range(n):
        part[t] = total
        own[k % 2] += t
        kp.barrier()
        total += part[(t + k) % 37] - own[1]
        is_last = part[0] > 100
        kp.barrier()
        if is_last:
            break
    out[i] = total * first + kp.group_sum(own[0])


def functions_in(kernel, *arguments):
    return re.findall(r"(?s)^define.*?\n}", kernel.source("llvm", *arguments), re.MULTILINE)


@only_on("cpu")
@pytest.mark.parametrize("part_cost", [1, 30])
@pytest.mark.parametrize(("function", "workgroup"), [(wander, None), (exchange, 37)])
def test_a_kernel_that_is_cut_anywhere_means_the_same(device, monkeypatch, function, workgroup, part_cost):
    monkeypatch.setattr("kernelpy.backends.cpu.parts.MAX_WHOLE_COST", 1)
    monkeypatch.setattr("kernelpy.backends.cpu.parts._PART_COST", part_cost)
    kernel, x, (out, expected) = kp.kernel(function, workgroup=workgroup), counting(80), np.zeros((2, 74), np.int32)
    assert len(functions_in(kernel, 7, x, out)) > 6
    kernel[74](7, x, expected, device="reference")
    kernel[74](7, x, out, device=device)
    assert_same(out, expected)
    with pytest.raises(IndexError, match="of out"):
        kernel[74](7, x, out[:20], device=device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement", ["x[k, i] = a", "for _ in range(len(x)): a = a * a + k", "kp.barrier(); a += x[k, i]"]
)
def test_a_longer_kernel_has_no_longer_functions(statement):
    def longest(repeats):
        text = f"""
            def k(x):
                i, a = kp.global_id(), x[0, 0]
                for _ in range(len(x)):
                    for k in kp.unroll(range({repeats})):
                        {statement}
                x[0, i] = a
        """
        functions = functions_in(kp.kernel_from_source(text, workgroup=8), np.zeros((1, 1), np.float32))
        return max(function.count("\n") for function in functions)

    assert longest(1000) < 1.2 * longest(500)


def test_an_ordinary_kernel_is_one_function():
    assert "@part" not in kp.kernel(wander).source("llvm", 7, counting(8), counting(8))
