"""Decompositions of small matrices in kernels, on matrices that are hard for them."""

import functools

import numpy as np
import pytest

import kernelpy as kp
from tests.support.devices import leave_to_a_gpu, require

CASES = [((2, 2), kp.f32), ((3, 3), kp.f32), ((4, 4), kp.f32), ((5, 5), kp.f64)]
RECTANGLES = [((5, 3), kp.f32), ((1, 4), kp.f32)]


@kp.kernel
def apply(function: kp.Const, kind: kp.Const, a, *outs):
    i = kp.global_id()
    for out, result in zip(outs, function(kind(a[i])), strict=True):
        out[i] = result


def launched(function, a, device):
    kind = kp.mat(*a.shape[1:])
    outs = [np.zeros((len(a), *np.shape(result)), a.dtype) for result in function(kind.identity())]
    apply[len(a)](function, kind, a, *outs, device=device)
    return [out.astype(np.float64) for out in outs]


@functools.cache
def hard_matrices(shape, dtype):
    """The first four are well-conditioned."""
    random, eps, (m, n), k = np.random.default_rng(0), np.finfo(dtype.dtype).eps, shape, min(shape)

    def with_values(values):
        u, v = (np.linalg.qr(random.normal(size=(size, size)))[0][:, :k] for size in shape)
        return (u * values) @ (u if m == n else v).T

    usual, size = with_values(np.linspace(1, 2, k)) + random.normal(size=shape) / 10, dtype.max**0.8
    spectra = np.ones(k), np.geomspace(1, eps, k), np.arange(k) // 2, 1 + 3 * eps * np.arange(k), np.arange(k) - 1
    graded = usual * np.geomspace(1, eps, n), usual * np.geomspace(eps, 1, m)[:, None]
    exact = np.zeros(shape), np.ones(shape), np.eye(m, n, 1), np.eye(m, n)[::-1], usual * (np.arange(m) > 0)[:, None]
    matrices = usual, usual * size, usual / size, np.eye(m, n), *map(with_values, spectra), *graded, *exact
    return np.array([*matrices, *random.integers(-2, 3, (4, m, n))], dtype.dtype)


def transposed(a):
    return a.swapaxes(-1, -2)


def assert_small(error, a, size=None):
    """Beside the largest entry of `a`, or beside `size`."""
    size = abs(a).max((1, 2)) if size is None else size
    assert np.all(abs(error).reshape(len(a), -1).max(1) <= 4 * max(a.shape[1:]) * np.finfo(a.dtype).eps * size)


def assert_orthonormal(q, a):
    assert_small(transposed(q) @ q - np.eye(q.shape[2]), a, 1)


def results_and_failures(function, a, device):
    """Also checks that a matrix that is not finite gives NaN throughout, and that exact devices give Python's bits."""
    spoiled = a[:3].copy()
    spoiled[:, -1, 0] = np.nan, np.inf, -np.inf
    results = launched(function, np.concatenate([a, spoiled]), device)
    assert all(np.isnan(result[len(a) :]).all() for result in results)
    if not kp.device(device).name.startswith(("webgpu", "vulkan")):
        for result, expected in zip(results, function(kp.mat(*a.shape[1:])(a[0])), strict=True):
            np.testing.assert_array_equal(result[0], expected)
    return [result[: len(a)] for result in results]


def svd_and_qr(a):
    return *np.linalg.svd(a), *np.linalg.qr(a)


def our_svd_and_qr(a):
    return *kp.svd(a), *kp.qr(a)


@pytest.mark.parametrize(("shape", "dtype"), CASES + RECTANGLES, ids=str)
def test_svd_and_qr(device, shape, dtype):
    require(device, dtype)
    leave_to_a_gpu(device, unless=shape == (3, 3))
    a, k = hard_matrices(shape, dtype), min(shape)
    u, s, vh, q, r = results_and_failures(our_svd_and_qr, a, device)
    expected = svd_and_qr(a.astype(np.float64))
    assert [x.shape for x in (u, s, vh, q, r)] == [x.shape for x in expected]
    assert_small(s - expected[1], a, expected[1][:, 0])
    assert_small((u[..., :k] * s[:, None]) @ vh[:, :k] - a, a)
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    assert_small(q @ r - a, a)
    assert_small((q - expected[3])[:4], a[:4], 1)  # so the signs are NumPy's
    assert (np.tril(r, -1) == 0).all()
    for vectors in (u, vh, q):
        assert_orthonormal(vectors, a)


def symmetric(a):
    return *kp.eigh(a), kp.cholesky(a)


@pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
def test_eigh_and_cholesky_read_the_lower_triangle(device, shape, dtype):
    require(device, dtype)
    leave_to_a_gpu(device, unless=shape == (5, 5) if device == "cpu" else shape == (3, 3))
    a = hard_matrices(shape, dtype)
    meant = (np.tril(a) + transposed(np.tril(a, -1))).astype(np.float64)
    w, v, lower = results_and_failures(symmetric, np.where(np.tri(*shape), a, np.nan).astype(a.dtype), device)
    expected = np.linalg.eigvalsh(meant)
    size = abs(expected).max(1)
    assert_small(w - expected, a, size)
    assert_small(meant @ v - v * w[:, None], a, size)
    assert_orthonormal(v, a)
    has_failed = np.isnan(lower).all((1, 2))
    assert not has_failed[expected[:, 0] > 1e-4 * size].any() and has_failed[expected[:, 0] <= -1e-4 * size].all()
    assert_small((lower @ transposed(lower) - meant)[~has_failed], a[~has_failed])
    assert (np.triu(lower[~has_failed], 1) == 0).all()


def solutions(a):
    return kp.solve(a, a[0]), kp.solve(a, kp.mat(len(a)).identity())


@pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
def test_solve(device, shape, dtype):
    require(device, dtype)
    leave_to_a_gpu(device, unless=shape == (3, 3))
    a = hard_matrices(shape, dtype)
    x, inverse = results_and_failures(solutions, a, device)
    is_singular = np.isnan(inverse).all((1, 2))
    assert is_singular[[11, 12, 13, 15]].all() and not is_singular[[0, 1, 2, 3, 4, 9, 10, 14]].any()
    a, x, inverse = a[~is_singular], x[~is_singular], inverse[~is_singular]
    assert_small(np.einsum("bij,bj->bi", a, x) - a[:, 0], a, abs(a).max((1, 2)) * abs(x).max(1))
    assert_small(a @ inverse - np.eye(shape[0]), a, abs(a).max((1, 2)) * abs(inverse).max((1, 2)))


def test_numpys_names_and_options(device):
    leave_to_a_gpu(device, unless=False)

    def function(a):
        square = a.T @ a
        thin = np.linalg.svd(a, full_matrices=False)
        products = thin.U @ np.diag(thin.S) @ thin.Vh, np.linalg.qr(a, "complete").R, np.linalg.qr(a, mode="r")
        values = np.linalg.svd(a, compute_uv=False), np.linalg.eigvalsh(square, UPLO="U"), np.linalg.norm(a)
        solved = np.linalg.inv(square), np.linalg.solve(square, a.T), np.linalg.det(square)
        return *products, *values, *solved, np.linalg.cholesky(square, upper=True)

    a = hard_matrices((3, 2), kp.f32)[:1]
    expected = function(a[0].astype(np.float64))
    outs = [np.zeros((1, *np.shape(each)), np.float32) for each in expected]
    apply[1](function, kp.mat3x2, a, *outs, device=device)
    for out, each in zip(outs, expected, strict=True):
        np.testing.assert_allclose(out[0], each, 1e-5, 1e-6)


def determinant_and_inverse(a):
    return kp.determinant(a), kp.inverse(a)


def test_a_large_determinant_and_inverse(device):
    leave_to_a_gpu(device, unless=False)
    usual = hard_matrices((5, 5), kp.f32)[0][::-1]
    a = np.array([usual, usual * [1e30, 1e30, 1, 1e-30, 1e-30], usual * [1, 0, 1, 1, 1]], np.float32)
    determinant, inverse = results_and_failures(determinant_and_inverse, a, device)
    np.testing.assert_allclose(determinant, np.linalg.det(a.astype(np.float64)), 1e-5)
    np.testing.assert_allclose(inverse[:2], np.linalg.inv(a[:2].astype(np.float64)), 1e-4)
    assert np.isnan(inverse[2]).all()


def test_small_singular_values_of_scaled_columns_keep_their_digits():
    a = hard_matrices((3, 3), kp.f32)[0] * np.float32([1e-5, 1, 1e-10])
    np.testing.assert_allclose(kp.svd(kp.mat3(a)).S, np.linalg.svd(a[:, [1, 0, 2]].astype(np.float64))[1], 1e-6)


def test_types():
    assert kp.svd(kp.mat2(np.float16(1))).S.dtype is kp.f16
    assert kp.solve(kp.mat2.identity(kp.f32), kp.vec2(np.float64(1))).dtype is kp.f64
    assert repr(kp.eigh(kp.mat2(2, 1, 1, 2)).eigenvalues) == "vec2(1.0, 3.0)"
