"""Gradients through complex numbers, against PyTorch's and against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelpy as kp
from kernelpy.testing import check_parity, output
from tests.support import pytorch
from tests.support.devices import only_on
from tests.support.gradients import values
from tests.support.values import small_complex

NAMES = "sqrt exp exp2 expm1 log log2 log1p sinh cosh tanh sin cos tan asin acos atan asinh acosh atanh abs angle conj"


def numbers(*shape, seed=0):
    return kp.c64(values(*shape, seed=2 * seed, low=-1.5), values(*shape, seed=2 * seed + 1, low=-1.5))


def everything(m, z, w):
    functions = [getattr(m, name) for name in NAMES.split()]
    return [*(f(z) for f in functions), z * w, z / w, z**w, z**3, z**1.5, z**w.real, z.imag * w, z / abs(z)]


@kp.kernel
def tabulate(z, w, out):
    i = kp.global_id()
    for row, value in enumerate(everything(kp, z[i], w[i])):
        out[row, i] = value


@only_on("reference", "cuda")
def test_each_function_has_pytorchs_gradient(device):
    torch = pytorch.torch
    z, w = kp.c128(numbers(40)), kp.c128(numbers(40, seed=1))
    inputs = [torch.tensor(x, requires_grad=True) for x in (z, w)]
    results = torch.stack([x.to(torch.complex128) for x in everything(torch, *inputs)])
    seeds = kp.c128(numbers(*results.shape, seed=2))
    expected = torch.autograd.grad(results, inputs, torch.tensor(seeds))
    grads = {"out": seeds, "z": np.zeros_like(z), "w": np.zeros_like(w)}
    kp.vjp(tabulate)[40](z, w, np.empty_like(seeds), grads=grads, device=device)
    assert_allclose([grads["z"], grads["w"]], torch.stack(expected).numpy(), rtol=1e-12)


def test_no_gradient_passes_where_there_is_no_direction(device):
    @kp.kernel
    def flat(z, out):
        out[0] = abs(z[0]) + kp.angle(z[0]) + kp.sign(z[0]) + kp.detach(z[0]) + z[0] ** 2

    grads = {"out": kp.c64([1 + 1j]), "z": np.zeros(1, kp.c64)}
    kp.vjp(flat)[1](np.zeros(1, kp.c64), np.zeros(1, kp.c64), grads=grads, device=device)
    assert grads["z"][0] == 0


@kp.derivative(lambda result, z: 3 * z * z)
def cube(z):
    return kp.detach(z) ** 3


@kp.kernel(workgroup=4)
def recur(gain, x, state, out):
    """Has a complex number as an argument, a loop, an overwritten store, updates in place and a group's sum."""
    i, total = kp.global_id(), 0
    out[i] = x[i, 0]
    for k in range(x.shape[1]):
        total = 0.5 * total * x[i, k] + gain
    for k in range(1, state.shape[1]):
        state[i, k] *= state[i, k - 1] * cube(x[i, 1])
    if x[i, 0].real > 0:
        out[i] = kp.sign(total)
    out[i] += kp.group_sum(x[i, 2])


@kp.kernel
def multiply(gain, a, b, out):
    product = kp.tile.load(a, (0, 0), (4, 8)) @ kp.tile.load(b, (0, 0), (8, 4)).conjugate()
    kp.tile.store(out, (0, 0), gain * product)


def test_against_finite_differences(device):
    check_parity(
        recur, 8, (0.5 - 1j, numbers(8, 3), numbers(8, 3, seed=1), output(kp.c64, 8)), devices=device, gradients=True
    )


def test_small_matrices():
    @kp.kernel
    def solve(m, v, out):
        a = kp.mat2(m)
        out[:] = kp.normalize(kp.solve(a, kp.vec2(v))) * np.linalg.det(a) + kp.inverse(a)[0]

    check_parity(solve, 1, (numbers(2, 2), numbers(2, seed=1), output(kp.c64, 2)), devices=[], gradients=True)


@pytest.mark.slow
def test_tiles(device):
    arguments = np.complex64(2j), numbers(3, 7), numbers(7, 4, seed=1), output(kp.c64, (3, 4))
    check_parity(multiply, 1, arguments, devices=device, gradients=True)


@kp.kernel
def scale(gain, x, out):
    i = kp.global_id()
    out[i] = gain * x[i]


def test_a_gradient_of_many_terms_keeps_its_digits(device):
    count = 1 << 17 if device != "reference" else 1 << 10
    x, grads = np.full(count, 0.1 + 0.3j, kp.c64), {"out": np.ones(count, kp.c64), "gain": np.zeros((), kp.c64)}
    kp.vjp(scale)[count](2j, x, np.empty_like(x), grads=grads, device=device)
    assert_allclose(grads["gain"], count * x[0].conj(), rtol=1e-6)


@pytest.mark.parametrize(
    ("gradient", "error", "message"),
    [(np.zeros((3, 2), kp.f32), TypeError, "holds f32, but must hold c64"), (np.zeros(2, kp.c64), ValueError, "shape")],
)
def test_a_gradient_is_like_its_array(gradient, error, message):
    x = np.ones(3, kp.c64)
    with pytest.raises(error, match=message):
        kp.vjp(scale)[3](2j, x, x.copy(), grads={"out": x, "x": gradient}, device="reference")


def scale_op(make):
    return make(scale, outputs=lambda gain, x: {"out": (x.shape, x.dtype)}, grid=lambda gain, x: len(x))


@only_on("cpu", "cuda")
def test_torch_op(device):
    torch = pytorch.torch
    x = torch.tensor(small_complex(5), device=device.family, requires_grad=True)
    op = scale_op(kp.interop.torch_op)
    weights = torch.tensor(small_complex(5, seed=1), device=device.family)
    for gain in (1 - 2j, np.complex64(3j)):
        for given in (x, x.conj()):
            ours, theirs = op(gain, given), complex(gain) * given
            assert torch.equal(ours, theirs)
            grads = (torch.autograd.grad((y.conj() * weights).imag.sum(), x)[0] for y in (ours, theirs))
            assert torch.equal(*grads)


def test_jax_op():
    jax = pytest.importorskip("jax")
    op, x = scale_op(kp.interop.jax_op), jax.device_put(small_complex(5), jax.devices("cpu")[0])

    def gradients(function):
        return jax.grad(lambda gain, x: (function(gain, x) * x).imag.sum(), (0, 1))(1 - 2j, x)

    for ours, theirs in zip(gradients(op), gradients(lambda gain, x: gain * x), strict=True):
        assert_array_equal(ours, theirs)
