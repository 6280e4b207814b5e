"""Kernels that take `*args`."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy.testing import ParityError, check_parity, output


@kp.kernel
def total(out, *terms, scale=1):
    i = kp.global_id(0)
    result = 0
    for term in terms:
        result += term[i] if term.ndim else term
    out[i] = result * scale


def ints(*values):
    return np.array(values, np.int32)


def test_each_number_of_arguments_gets_its_own_kernel_and_shortcut(device, monkeypatch):
    out, a, b = (kp.asarray(ints(n, 2 * n), device=device) for n in (0, 1, 10))
    calls = {(): [0, 0], (a,): [2, 4], (a, 100, b): [222, 244], (a, a): [4, 8]}
    for _ in range(2):
        for terms, expected in calls.items():
            total[2](out, *terms, scale=2)
            assert out.numpy().tolist() == expected
        monkeypatch.setattr(kp.Kernel, "_read_arguments", None)  # only the general path needs it


def test_errors_name_the_argument():
    with pytest.raises(TypeError, match=r"argument terms\[1\] of kernel total: expected"):
        total[1](ints(0), 1, "2")
    with pytest.raises(IndexError, match=r"terms\[1\]"):
        total[2](ints(0, 0), ints(1, 2), ints(1), device="reference")
    with pytest.raises(ValueError, match="parameters"):
        total[1](ints(0), *range(1000))


def test_the_annotation_applies_to_each():
    @kp.kernel
    def compose(out, *functions: kp.Const):
        for function in functions:
            out[0] = function(out[0])

    out = ints(-3)
    compose[1](out, abs, lambda x: x + 1, device="reference")
    assert out[0] == 4


def test_source():
    assert "terms_1" in total.source("cuda", ints(0), ints(1), ints(2))


def test_tuning():
    @kp.autotune(step=[1, 2])
    @kp.kernel
    def add(step: kp.Const, out, *terms):
        for first in range(0, 2, step):
            for i in range(first, first + step):
                out[i] = sum(term[i] for term in terms)

    out = ints(0, 0)
    add[1](out, ints(1, 2), ints(3, 4))
    assert out.tolist() == [4, 6]


def test_parity_and_its_snippet():
    args = output(kp.i32, 2), ints(1, 2), ints(3, 4)
    assert check_parity(total, 2, args, devices="cpu", reference=lambda a, b, c: (a + b) * c)["cpu"] == 2
    with pytest.raises(ParityError) as first:
        check_parity(total, 2, args, devices=[], reference=lambda a, b, c: a - b)
    finding, _, code = str(first.value).partition("To reproduce:")
    with pytest.raises(ParityError) as again:
        exec(code, {})
    assert str(again.value).splitlines()[0] == finding.splitlines()[0]
