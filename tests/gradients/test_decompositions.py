"""Gradients of decompositions, against finite differences of NumPy's."""

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import leave_to_a_gpu, require


@kp.kernel
def apply(function: kp.Const, kind: kp.Const, a, out):
    i = kp.global_id()
    for at, number in enumerate([number for result in function(kind(a[i])) for number in result.flat]):
        out[i, at] = number


def assert_gradients(function, a, device, tolerance, everywhere=False):
    leave_to_a_gpu(device, unless=everywhere)

    def values(matrix):
        return np.concatenate([np.ravel(result) for result in function(matrix)])

    exact, steps = a.astype(np.float64), 1e-6 * np.eye(a[0].size).reshape(-1, *a.shape[1:])
    slopes = np.array([[(values(x + step) - values(x - step)) / 2e-6 for step in steps] for x in exact])
    d_out = np.random.default_rng(1).normal(size=(len(a), slopes.shape[2])).astype(a.dtype)
    d_a, out = np.zeros_like(a), np.zeros_like(d_out)
    kp.vjp(apply)[len(a)](function, kp.mat(*a.shape[1:]), a, out, grads={"a": d_a, "out": d_out}, device=device)
    np.testing.assert_allclose(d_a, np.einsum("bij,bj->bi", slopes, d_out).reshape(a.shape), tolerance, tolerance)


def matrices(*shape):
    return np.random.default_rng(0).normal(size=(3, *shape))


def eliminations(a):
    lower = np.linalg.cholesky(a * 0.2 + 2 * np.eye(3))
    return np.linalg.solve(a, a.T), np.linalg.solve(a, a[0]), lower, np.array([np.linalg.det(a)])


def reflections(a):
    q, r = np.linalg.qr(a)
    whole = np.linalg.qr(a, "complete").Q
    return q, r, whole[:, -1] * whole[0, -1]


def singular_vectors(a):
    u, s, vh = np.linalg.svd(a)
    return s, np.outer(u[:, 0], vh[0]), u[:, -1] * u[0, -1], vh[-1] * vh[-1, 0]  # which no choice of signs changes


def eigenvectors(a):
    w, v = np.linalg.eigh(a)
    return w, v * v, np.outer(v[:, 0], v[:, 0])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (eliminations, (3, 3)),
        (reflections, (4, 3)),
        (reflections, (2, 3)),
        (singular_vectors, (3, 2)),
        (singular_vectors, (3, 4)),
        (eigenvectors, (4, 4)),
    ],
)
def test_each_decomposition(device, function, shape):
    require(device, kp.f64)
    assert_gradients(function, matrices(*shape), device, 1e-6)


def test_the_determinant_of_a_singular_matrix(device):
    require(device, kp.f64)
    a = matrices(3, 3)
    a[0, :, 0], a[1, 1], a[2] = 0, a[1, 0], 0
    assert_gradients(lambda a: [np.array([np.linalg.det(a)])], a, device, 1e-6)


def at_rest(dtype):
    rotation = np.linalg.qr(matrices(3, 3)[0])[0]
    nearly = np.eye(3) + np.finfo(dtype).eps * matrices(3, 3)[1]
    return np.array([np.eye(3), rotation, nearly, rotation * [2, 1, 2]], dtype)


def test_the_rotation_of_an_elastic_body_at_rest(device):
    def rotation(a):
        u, _, vh = np.linalg.svd(a)
        return [u @ vh]

    assert_gradients(rotation, at_rest(np.float32), device, 1e-5, everywhere=True)


def test_the_energy_of_an_elastic_body_at_rest(device):
    def energy(a):
        _, s, _ = np.linalg.svd(a)
        return [np.array([sum((s - 1) ** 2)])]

    assert_gradients(energy, at_rest(np.float32), device, 1e-5)


def test_a_function_of_equal_singular_values(device):
    def stress(a):
        u, s, vh = np.linalg.svd(a)
        return [u @ np.diag(np.log(s)) @ vh]

    assert_gradients(stress, at_rest(np.float32), device, 3e-3)


def test_a_function_of_equal_eigenvalues(device):
    def exponential(a):
        w, v = np.linalg.eigh(a)
        return [v @ np.diag(np.exp(w)) @ v.T]

    require(device, kp.f64)
    turn = np.linalg.qr(matrices(3, 3)[0])[0]
    assert_gradients(exponential, np.array([np.zeros((3, 3)), -np.eye(3), turn * [1, -2, 1] @ turn.T]), device, 1e-6)


def test_small_and_uniaxial_strains(device):
    def stretch(a):
        w, v = np.linalg.eigh(a)
        u, s, vh = np.linalg.svd(a)
        return v @ np.diag(np.expm1(w)) @ v.T, u @ np.diag(np.tanh(s)) @ vh

    strains = np.array([1e-4 * np.eye(3), np.diag([0, 0, 1]), np.diag([0, -1, 0]), np.zeros((3, 3))], np.float32)
    assert_gradients(stretch, strains, device, 3e-3)
