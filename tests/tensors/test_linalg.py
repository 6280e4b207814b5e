"""`T.linalg` against NumPy's values and PyTorch's gradients. `tests/lib/test_linalg.py` has the hard matrices."""

import math

import numpy as np
import pytest

import kernelpy as kp
import tensor as T
from tensor import linalg
from tests.support.devices import only_on
from tests.support.pytorch import torch
from tests.support.tensors import normal


def adjoint(x):
    return x.mT.conj() if hasattr(x, "grad_fn") else T.conj(x.mT)


def hermitian(x):
    return x + adjoint(x)


def complement(q, k):
    """Of the columns past k, only this projection has a derivative."""
    return q[..., k:] @ adjoint(q[..., k:])


def projection(L, x):
    return x @ L.pinv(x)


def vectors_of_eigh(L, x):
    values, vectors = L.eigh(hermitian(x))
    return vectors * values[..., None, :] ** 2 @ adjoint(vectors)


def vectors_of_svd(L, x):
    u, s, vh = L.svd(x, full_matrices=False)
    return (u * s[..., None, :] ** 2 @ vh)[..., :3, :3] + (u @ adjoint(u) * abs(u[..., :1]))[..., :3, :3]


def both_of_qr(L, x):
    q, r = L.qr(x)
    return q @ (r * r)


def sign_and_logarithm(L, x):
    sign, logarithm = L.slogdet(x)
    return sign * logarithm


SQUARE, TALL, WIDE = (2, 3, 3), (2, 5, 3), (2, 3, 5)
FUNCTIONS = {
    "solve": (lambda L, a, b: L.solve(a, b), SQUARE, (4, 1, 3, 2)),
    "solve a vector": (lambda L, a, b: L.solve(a, b), SQUARE, (3,)),
    "upper": (lambda L, a, b: L.solve_triangular(a, b, upper=True), SQUARE, WIDE),
    "unit": (lambda L, a, b: L.solve_triangular(a, b, upper=True, left=False, unitriangular=True), SQUARE, TALL),
    "inv": (lambda L, x: L.inv(x), SQUARE),
    "det": (lambda L, x: L.det(x), SQUARE),
    "slogdet": (sign_and_logarithm, SQUARE),
    "power": (lambda L, x: L.matrix_power(x, -5), SQUARE),
    "cholesky": (lambda L, x: L.cholesky(x @ adjoint(x)), WIDE),
    "upper cholesky": (lambda L, x: L.cholesky(x @ adjoint(x), upper=True), WIDE),
    "tall qr": (both_of_qr, TALL),
    "wide qr": (both_of_qr, WIDE),
    "eigh": (vectors_of_eigh, SQUARE),
    "eigvalsh": (lambda L, x: L.eigvalsh(x), SQUARE),
    "tall svd": (vectors_of_svd, TALL),
    "wide svd": (vectors_of_svd, WIDE),
    "svdvals": (lambda L, x: L.svdvals(x), TALL),
    "tall pinv": (lambda L, x: L.pinv(x), TALL),
    "deficient pinv": (lambda L, a, b: L.pinv(a @ b, rtol=1e-4), (2, 3, 2), (2, 2, 5)),
    "norm": (lambda L, x: L.vector_norm(x, axis=-1), TALL),
    "3-norm": (lambda L, x: L.vector_norm(x, axis=-1, ord=3), TALL),
    "nuclear norm": (lambda L, x: L.matrix_norm(x, ord="nuc"), TALL),
}
# Where PyTorch's function differs or has no gradient, the same in other terms.
EQUIVALENTS = {
    "lstsq": (lambda a, b: linalg.lstsq(a, b).solution, lambda a, b: torch.linalg.pinv(a) @ b, TALL, (5, 2)),
    "wide lstsq": (lambda a, b: linalg.lstsq(a, b).solution, lambda a, b: torch.linalg.pinv(a) @ b, WIDE, (3,)),
    "complete qr": (
        lambda x: complement(linalg.qr(x, mode="complete").Q, 3),
        lambda x: torch.eye(5) - projection(torch.linalg, x),
        TALL,
    ),
    "full svd": (
        lambda x: complement(linalg.svd(x).U, 3),
        lambda x: torch.eye(5) - projection(torch.linalg, x),
        TALL,
    ),
}
QUICK = "solve", "det", "cholesky", "tall qr", "eigh", "tall svd"


@pytest.fixture(autouse=True)
def _unfused():
    """So the tests share their kernels."""
    with T.fusion(False):
        yield


def derivatives(X, function, inputs, grad):
    """The result, the gradients of a weighted sum of it, and those of a weighted sum of the gradients."""
    results = latest = [function(*inputs)]
    for order in 1, 2:
        weights = [X.asarray(draw(y.shape, y.dtype != X.float64), device=y.device) for y in latest]
        total = sum(X.real(y * weight).sum() for y, weight in zip(latest, weights, strict=True))
        results = results + (latest := list(grad(total, inputs, order == 1)))
    return results


def draw(shape, is_complex, seed=0):
    x = normal(*shape, seed=seed, dtype=np.float64)
    return x + 1j * normal(*shape, seed=seed + 100, dtype=np.float64) if is_complex else x


def our_gradients(total, inputs, create_graph):
    for x in inputs:
        x.grad = None
    total.backward(create_graph=create_graph)
    return [T.zeros_like(x) if x.grad is None else x.grad for x in inputs]


def their_gradients(total, inputs, create_graph):
    return torch.autograd.grad(total, inputs, create_graph=create_graph, materialize_grads=True)


def assert_same_derivatives(device, ours, theirs, shapes, is_complex):
    hosts = [draw(shape, is_complex, seed) for seed, shape in enumerate(shapes, 1)]
    expected = derivatives(torch, theirs, [torch.tensor(x, requires_grad=True) for x in hosts], their_gradients)
    inputs = [T.asarray(x, device=device, requires_grad=True) for x in hosts]
    actual = derivatives(T, ours, inputs, our_gradients)
    for x, wanted in zip(actual, expected, strict=True):
        wanted = wanted.numpy(force=True)
        np.testing.assert_allclose(x.numpy(), wanted, rtol=0, atol=1e-10 * abs(wanted).max() + 1e-13, strict=True)


# The rules are the same on every device, and for real numbers. `reference` compiles them soonest.
@pytest.mark.parametrize(
    ("device", "is_complex"), [("reference", True), ("cuda", True), ("cuda", False)], indirect=["device"]
)
@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in [*FUNCTIONS, *EQUIVALENTS]]
)
def test_values_and_two_derivatives(device, name, is_complex):
    if name in EQUIVALENTS:
        ours, theirs, *shapes = EQUIVALENTS[name]
    else:
        function, *shapes = FUNCTIONS[name]
        ours, theirs = (lambda *x, L=L: function(L, *x) for L in (linalg, torch.linalg))
    assert_same_derivatives(device, ours, theirs, shapes, is_complex)


def gradient(function, x):
    return T.grad(lambda x: function(x).sum())(T.asarray(np.array(x, np.float64))).numpy()


def test_gradients_at_singular_matrices_and_repeated_values():
    cofactors = [[-3, 6, -3], [6, -12, 6], [-3, 6, -3]]
    np.testing.assert_allclose(gradient(linalg.det, np.arange(1, 10).reshape(3, 3)), cofactors, rtol=1e-13)
    for singular, expected in ([[1, 2], [2, 4]], [[4, -2], [-2, 1]]), ([[0, 3], [0, 0]], [[0, 0], [-3, 0]]):
        np.testing.assert_allclose(gradient(linalg.det, singular), expected, atol=1e-14)
    np.testing.assert_allclose(gradient(linalg.det, np.zeros((3, 3))), 0, atol=1e-300)
    for function in linalg.eigvalsh, linalg.svdvals:
        np.testing.assert_allclose(gradient(function, np.eye(3)), np.eye(3), atol=1e-15)
    np.testing.assert_allclose(gradient(linalg.pinv, np.eye(3)), -np.ones((3, 3)), rtol=1e-14)
    assert not gradient(linalg.vector_norm, [0, 0]).any()


@pytest.mark.parametrize("order", [None, 0, 1, 2, 3.5, -1, math.inf, -math.inf])
def test_vector_norms(order):
    x = np.array([[3, -4, 12], [0, 1, 2], [0, 0, 0], [math.inf, 1, 2], [math.nan, 1, 2]])
    with np.errstate(divide="ignore"):
        expected = np.linalg.norm(x, order, 1, True)
    np.testing.assert_allclose(linalg.norm(T.asarray(x), order, 1, True).numpy(), expected, rtol=1e-15, strict=True)


def test_a_norm_overflows_only_if_its_result_does():
    scales = np.array([2.0**1000, 2.0**-1070, 1])
    assert linalg.vector_norm(T.asarray(np.outer(scales, [5, 12])), axis=1).tolist() == list(13 * scales)


@pytest.mark.parametrize("order", [None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf])
def test_matrix_norms(order):
    x = draw(TALL, False)
    actual = linalg.norm(T.asarray(x), order, (2, 0), keepdims=True).numpy()
    np.testing.assert_allclose(actual, np.linalg.norm(x, order, (2, 0), keepdims=True), rtol=1e-14, strict=True)


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
def test_a_deficient_matrix_has_numpys_rank_and_least_squares(shape):
    a, b = draw((shape[0], 2), False) @ draw((2, shape[1]), False), draw(shape[:1], False)
    x, residuals, rank, s = (each.numpy() for each in linalg.lstsq(T.asarray(a), T.asarray(b)))
    expected = np.linalg.lstsq(a, b)
    np.testing.assert_allclose(x, expected[0], rtol=1e-12, strict=True)
    np.testing.assert_allclose(s, expected[3], atol=1e-14, strict=True)
    np.testing.assert_allclose(residuals, [((a @ x - b) ** 2).sum()] * (shape[0] > shape[1]), rtol=1e-12)
    assert rank == linalg.matrix_rank(T.asarray(a)).item() == 2
    assert linalg.matrix_rank(T.asarray(a), rtol=T.asarray([1e-3, 0.999, 1])).tolist() == [2, 1, 0]


def test_products_and_diagonals():
    a, b = np.arange(24, dtype=np.int32).reshape(2, 3, 4) ** 2, np.int32([[1], [5], [-2]])
    x, y = T.asarray(a), T.asarray(b)
    assert linalg.cross(x, y, axis=-2).tolist() == np.cross(a, b, axis=-2).tolist()
    assert linalg.outer(x[0, 0], y[:, 0]).tolist() == np.outer(a[0, 0], b).tolist()
    for offset in range(-4, 6):
        assert linalg.diagonal(x, offset=offset).tolist() == np.linalg.diagonal(a, offset=offset).tolist()
    assert linalg.trace(x, offset=1).tolist() == np.linalg.trace(a, offset=1).tolist()
    for n in 0, 1, 2:
        assert linalg.matrix_power(x[..., :3], n).tolist() == np.linalg.matrix_power(a[..., :3], n).tolist()


def test_an_error_comes_from_the_call_itself(device):
    x = T.ones((2, 2), device=device)
    for function in linalg.inv, linalg.cholesky:
        with pytest.raises(linalg.LinAlgError):
            function(x)
    assert linalg.det(x).item() == 0


@only_on("cpu", "cuda")
@pytest.mark.parametrize("frozen", [False, True])
def test_a_recorded_step_replays_on_new_matrices(device, frozen):
    w = T.asarray(draw(WIDE, False), device=device, requires_grad=True)

    def step(x):
        w.grad = None
        a = (x + w) @ (x + w).mT
        loss = linalg.solve(linalg.cholesky(a), linalg.qr(a).R).sum() + linalg.lstsq(a, x).solution.sum()
        (loss + linalg.det(a).sum() + linalg.eigvalsh(a).sum()).backward()
        return w.grad

    recorded = T.jit(step, frozen=frozen)
    for seed in range(1, 5):
        x = T.asarray(draw(WIDE, False, seed), device=device)
        np.testing.assert_allclose(recorded(x).numpy(), step(x).numpy(), rtol=1e-12)
    assert recorded.recordings == 1
    with pytest.raises(linalg.LinAlgError, match="not positive definite"):
        recorded(-w.detach()).numpy()


@only_on("cpu", "cuda")
def test_a_step_catches_an_error_after_it_was_replayed(device):
    @T.jit
    def with_jitter(a):
        a = 4 * a
        try:
            return linalg.cholesky(a)
        except linalg.LinAlgError:
            return linalg.cholesky(a + 13 * eye)

    eye = T.eye(3, dtype=T.float64, device=device)
    assert [with_jitter(sign * eye)[0, 0].item() for sign in (1, 1, 1, -1, 1, -1)] == [2, 2, 2, 3, 2, 3]


def test_bad_arguments():
    x = T.ones((2, 3))
    for call, error, message in [
        (lambda: linalg.matrix_power(x, 2), linalg.LinAlgError, "square matrices"),
        (lambda: linalg.pinv(x[0]), linalg.LinAlgError, r"pinv takes matrices, but got the shape \(3,\)"),
        (lambda: linalg.lstsq(x, x[0]), linalg.LinAlgError, "right side"),
        (lambda: linalg.det(np.eye(2)), TypeError, "det takes tensors"),
        (lambda: linalg.svd(x.astype(kp.f16)), TypeError, "not f16"),
        (lambda: linalg.cross(x, x, axis=0), ValueError, "length 3"),
        (lambda: linalg.outer(x, x), ValueError, "two vectors"),
        (lambda: linalg.matrix_norm(x, ord=3), ValueError, "not 3"),
        (lambda: linalg.norm(x[0], "fro"), ValueError, "not 'fro'"),
    ]:
        with pytest.raises(error, match=message):
            call()
