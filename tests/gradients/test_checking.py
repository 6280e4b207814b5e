"""The parity tools and the program fuzzer, on gradients."""

import pytest

import kernelpy as kp
from kernelpy import kernel
from kernelpy.ir import ops
from kernelpy.testing import NothingCompared, ParityError, array, check_parity, fuzz, output, scalar
from kernelpy.testing.programs import Mismatch, check
from kernelpy.testing.programs.generator import generate
from tests.support.gradients import blank, values


@kp.derivative(lambda result, x: 2 * x if x < 1.4 else x)
def wrong_above(x):
    return x * x


@kernel
def squares(x, out):
    out[kp.global_id()] = wrong_above(x[kp.global_id()])


@kernel
def norms(a, x, out):
    i, total = kp.global_id(), 0
    for j in range(x.shape[1]):
        total += abs(x[i, j]) * a
    out[i] = kp.sqrt(kp.f32(total) ** 2 + 1)


def test_fuzz_passes_a_right_gradient_with_kinks_and_awkward_values(device):
    args = dict(
        a=scalar(kp.f32), x=array(kp.f32, "m, 3", layout="contiguous"), out=output(kp.f32, "m", layout="contiguous")
    )
    compared = fuzz(norms, grid="m", args=args, devices=[device], gradients=True, max_examples=10, sizes={"m": [1, 9]})
    assert compared["finite differences"] > 10


def test_a_wrong_derivative_is_located_and_reproduced():
    x = values(40, high=1.3)
    check_parity(squares, 40, (x, blank(40)), devices=["cpu"], gradients=True)
    x[17] = 1.5
    with pytest.raises(ParityError, match=r"the gradient of x\[17\] is not what finite differences give") as caught:
        check_parity(squares, 40, (x, blank(40)), devices=["cpu"], gradients=True)
    assert "gradients=True" in str(caught.value)


def test_a_gradient_that_is_zero_everywhere_proves_nothing():
    steps = kp.kernel_from_source("def steps(x, out): out[0] = kp.floor(x[0])")
    with pytest.raises(NothingCompared, match="finite differences"):
        check_parity(steps, 1, (values(1), blank(1)), devices=["cpu"], gradients=True)


@pytest.mark.parametrize("number", range(4))
def test_generated_programs(number):
    check(generate(0, number, 4, gradients=True).program(), "reference")


def test_the_program_fuzzer_finds_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(vars(ops.ABS), "derivative", lambda g, y, x: g)
    with pytest.raises(Mismatch, match="finite differences"):
        check(generate(0, 0, 4, gradients=True).program(), "reference")
