"""The derivative of each op, and of helpers that declare their own."""

import numpy as np
import pytest

import kernelpy as kp
from kernelpy import kernel
from kernelpy.ir import ops
from tests.support.gradients import assert_gradients, blank, gradients, values

UNARY = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfc cbrt sqrt"
UNARY += " erfinv lgamma gamma j0 j1 i0 i1"
FUNCTIONS = (
    *(lambda a, b, f=f: f(a) for f in map(vars(kp).get, UNARY.split())),
    *(kp.atan2, kp.hypot, kp.pow, kp.min, kp.max, kp.fmod),
    lambda a, b: kp.acosh(1 + a) + kp.rsqrt(b),
    lambda a, b: (-a) % b + a // b + kp.floor(9 * a) * b,
    lambda a, b: abs(a - b) + kp.copysign(a - 0.5, b - 0.5),
    lambda a, b: kp.fma(a, b, -a) / b + (-a) ** 3 + (-b) ** 7,
)


@kernel
def every_function(x, y, out):
    i = kp.global_id()
    for row in kp.unroll(range(len(FUNCTIONS))):
        out[row, i] = FUNCTIONS[row](x[row, i], y[row, i])


def test_each_function_has_the_slope_of_its_differences(device):
    x, y = (values(len(FUNCTIONS), 4, seed=seed, low=0.1, high=0.9) for seed in (1, 2))
    assert_gradients(every_function, 4, device, x=x, y=y, out=np.zeros_like(x))


def test_every_float_op_that_a_kernel_can_write_has_a_derivative():
    internal = {ops.FENCE, ops.FMA_EXACT, ops.DIGAMMA, ops.DIV_MODERATE, ops.TF32}
    arithmetic = [op for op in ops.TABLE.values() if op.rule is ops.Rule.SAME and op.effect is ops.Effect.NONE]
    assert {op for op in arithmetic if "f" in op.kinds and op.derivative is None} == internal


@kernel
def singular(x, out):
    i = kp.global_id()
    root = kp.sqrt(x[1, i])
    out[0, i] = kp.where(x[0, i] > 0, kp.sqrt(x[0, i]), 0)
    if x[1, i] > 0:
        out[1, i] = root
    out[2, i] = kp.sqrt(x[2, i]) if x[2, i] > 0 else 0
    out[3, i] = kp.sqrt(max(x[3, i], 1e-30))
    out[4, i] = abs(x[4, i]) + max(x[4, i], x[4, i]) + kp.hypot(x[4, i], 0)
    out[5, i] = max(x[5, i], 0)


def test_what_was_not_chosen_adds_nothing_and_ties_share(device):
    x = np.tile(np.float32([-1, 0, 4]), (6, 1))
    found = gradients(singular, 3, device, {"out": np.ones_like(x)}, ["x"], x=x, out=blank(6, 3))
    np.testing.assert_allclose(found["x"], [*[[0, 0, 0.25]] * 4, [-1, 1, 3], [0, 0.5, 1]], rtol=1e-6)


@kernel
def scaled(a, x, out):
    i = kp.global_id()
    out[i] = a * kp.tanh(x[i])


@pytest.mark.parametrize(("dtype", "bound"), [(kp.f16, 2e-3), (kp.bf16, 2e-2), (kp.f64, 1e-14)])
def test_16_and_64_bit_floats(device, dtype, bound):
    if not kp.device(device).supports(dtype):
        pytest.skip(f"{device} has no {dtype}")
    x = np.linspace(-3, 3, 37).astype(dtype)
    found = gradients(scaled, 37, device, {"out": np.ones_like(x)}, ["x"], a=2.0, x=x, out=np.zeros_like(x))
    np.testing.assert_allclose(
        found["x"].astype(float), 2 / np.cosh(x.astype(float)) ** 2, rtol=bound * 10 ** (dtype is kp.f64)
    )


def test_a_float_argument_has_a_gradient(device):
    x, d_a = values(100), np.ones((), np.float32)
    kp.vjp(scaled)[100](2.0, x, blank(100), grads={"out": np.ones_like(x), "a": d_a}, device=device)
    np.testing.assert_allclose(d_a, 1 + np.tanh(x).sum(), rtol=1e-5)


@kp.derivative(lambda result, x: 1)
def rounded(x):
    return kp.rint(x)


@kp.derivative(lambda result, r, angle, table: ((result[0] / r, -result[1], None), (result[1] / r, result[0], None)))
def polar(r, angle, table):
    exact = kp.bitcast(kp.bitcast(r, kp.i32) + int(table[1]), kp.f32) * table[0]
    return exact * kp.cos(angle), exact * kp.sin(angle)


@kp.derivative(lambda length, v: (v / max(length, 1e-30),))
def length(v):
    return kp.norm(v)


@kp.derivative(lambda result, v: kp.mat2.identity())
def snapped(v):
    return kp.rint(v)


def test_vectors_in_declared_derivatives(device):
    @kernel
    def lengths(x, out):
        v = kp.vec2(x[kp.global_id()])
        out[kp.global_id()] = length(v) + kp.dot(snapped(v), kp.detach(v))

    x = np.float32([[0, 0], [3, 4]])
    found = gradients(lengths, 2, device, {"out": np.float32([1, 1])}, ["x"], x=x, out=blank(2))
    np.testing.assert_allclose(found["x"], [[0, 0], [3.6, 4.8]], rtol=1e-6)


def test_a_helper_declares_its_derivative(device):
    @kernel
    def declared(x, table, out):
        a, b = polar(x[0], table=table, angle=x[1])
        out[0] = a + 2 * b + rounded(x[2]) ** 2 + x[3] * kp.detach(x[3])

    x, table = np.float32([2, 0.5, 2.7, 5]), np.float32([1, 0])
    found = gradients(declared, 1, device, {"out": np.float32([1])}, ["x", "table"], x=x, table=table, out=blank(1))
    along, across = np.cos(0.5) + 2 * np.sin(0.5), 2 * np.cos(0.5) - np.sin(0.5)
    np.testing.assert_allclose(found["x"], [along, 2 * across, 6, 5], rtol=1e-4)
    np.testing.assert_allclose(found["table"], [2 * along, 0], rtol=1e-4)


@pytest.mark.parametrize("step", [lambda x: round(x), lambda x: x > 0, lambda x: 1 if x > 0 else 0, lambda x: 0.0])
def test_a_slope_is_refused_for_a_result_that_would_drop_it(step):
    step = kp.derivative(lambda result, x: 1)(step)

    @kernel
    def spikes(x, out):
        out[0] = 2.0 * step(x[0])

    with pytest.raises(kp.CompileError, match="only a run-time float carries a gradient"):
        gradients(spikes, 1, "reference", {"out": values(1)}, ["x"], x=values(1), out=blank(1))


@kernel
def lengths(x, out):
    out[kp.global_id()] = kp.norm(kp.vec2(x[kp.global_id()]))


def test_the_norm_of_a_zero_vector_has_a_gradient_of_zero(device):
    x, seeds = np.float32([[0, 0], [0, -4]]), {"out": np.ones(2, np.float32)}
    assert gradients(lengths, 2, device, seeds, ["x"], x=x, out=blank(2))["x"].tolist() == [[0, 0], [0, -1]]
