"""The factorisations, held to bounds on their backward errors, on matrices that are hard for them."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import kernelpy as kp
from kernelpy.lib import linalg
from kernelpy.runtime.specialisation import Specialisation
from tests.support.devices import require

# Above 32 rows products use tiles, above 64 and 256 a GPU's workgroups grow, and above 128 a CPU's blocks do.
# Each dtype and schedule takes seconds to compile, so the devices share them out.
ON_GPUS = [("float32", 300), ("float64", 131), ("complex64", 40), ("complex128", 300)]
CASES = [
    ("reference", "complex128", 4),
    ("cpu", "float64", 12),
    ("cpu", "float64", 131),
    *((device, *case) for device in ("cuda", "webgpu") for case in [("float32", 12), *ON_GPUS]),
]


def on(cases):
    marked = [pytest.param(*case, marks=[pytest.mark.slow] * (case[2] > 32)) for case in cases]
    return pytest.mark.parametrize(("device", "dtype", "n"), marked, indirect=["device"])


class Trial:
    def __init__(self, device, dtype, n):
        self.device, self.dtype, self.n = device, np.dtype(dtype), n
        self.limits, self.rng = np.finfo(dtype), np.random.default_rng(n)
        self.tolerance = (8 + 4 * n**0.5) * float(self.limits.eps)

    def __call__(self, function, *operands, **options):
        """The results, in double precision."""
        arrays = [kp.asarray(np.asarray(x, self.dtype), device=self.device) for x in operands]
        results = function(*arrays, **options)
        hosts = [x.numpy() for x in (results if isinstance(results, tuple) else [results])]
        assert all(x.dtype in (self.dtype, self.limits.dtype) for x in hosts)
        return [widened(x) for x in hosts] if isinstance(results, tuple) else widened(hosts[0])

    def rounded(self, x):
        return widened(np.asarray(x, self.dtype))

    def normal(self, *shape):
        x = self.rng.normal(size=shape)
        return self.rounded(x + 1j * self.rng.normal(size=shape) if self.dtype.kind == "c" else x)

    def spectra(self, k):
        """Spread, graded to far below the rounding error, repeated, clustered, and mostly 0."""
        steps, eps = np.linspace(0, 1, k), float(self.limits.eps)
        return np.stack([1 - steps / 2, eps ** (2 * steps), 1 + (steps > 0.5), 1 + 40 * eps * steps, steps < 0.3])

    def with_spectra(self, spectra, m, n):
        u, v = (np.linalg.qr(self.normal(size, min(m, n)))[0] for size in (m, n))
        return u * spectra[:, None] @ adjoint(v)

    def hard(self, m, n):
        grades = float(self.limits.eps) ** np.linspace(-1, 1, max(m, n))
        special = [
            *(np.zeros((m, n)), np.ones((m, n)), np.eye(m, n), np.eye(m, n, 1), np.triu(np.ones((m, n)))),
            1 / (1 + np.arange(m)[:, None] + np.arange(n)),
            *(self.normal(m, n) * scale for scale in (1, grades[:n], grades[:m, None], *self.extremes)),
        ]
        return self.rounded([*special, *self.with_spectra(self.spectra(min(m, n)), m, n)])

    @property
    def extremes(self):
        """Their squares overflow and underflow."""
        return float(self.limits.max) ** 0.8, float(self.limits.tiny) ** 0.7

    def assert_small(self, errors, beside=1.0):
        """For each matrix of a batch."""
        error, scale = (np.abs(x).max(axis=(-2, -1), initial=0) for x in np.broadcast_arrays(errors, beside))
        assert (error <= self.tolerance * scale).all(), error / np.where(scale, scale, 1) / self.limits.eps

    def assert_orthonormal(self, q):
        """The roundings of a matrix of ones all go one way, so the error can grow as n does. LAPACK's does too."""
        self.assert_small(adjoint(q) @ q - np.eye(q.shape[-1]), max(1, self.n**0.5 / 3))


@pytest.fixture
def trial(device, dtype, n):
    if device.is_software and (dtype, n) in ON_GPUS:
        pytest.skip("this size takes minutes on a software adapter")
    require(device, kp.f64 if np.finfo(dtype).bits == 64 else kp.f32)
    return Trial(device, dtype, n)


def widened(x):
    return x.astype(np.result_type(x, np.float64))


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def norms(a):
    return np.linalg.norm(a, 2, axis=(-2, -1), keepdims=True)


@on(CASES)
def test_solve_and_inv(trial):
    n, eps = trial.n, float(trial.limits.eps)
    conditioned = trial.with_spectra(np.stack([eps ** np.linspace(0, power, n) for power in (0.1, 0.8)]), n, n)
    scaled = [trial.normal(n, n) * scale for scale in (*trial.extremes, eps ** np.linspace(-1, 1, n))]
    a, b = trial.rounded([*conditioned, *scaled, np.eye(n)[::-1]]), trial.normal(n, 3)
    x = trial(linalg.solve, a, b)
    trial.assert_small(a @ x - b, norms(a) * norms(x))
    inverse = trial(linalg.inv, a)
    trial.assert_small(a @ inverse - np.eye(n), norms(a) * norms(inverse))


@on(CASES)
def test_solve_triangular_reads_one_triangle(trial):
    n = trial.n
    a, b = trial.rounded(trial.normal(2, n, n) / n + 2 * np.eye(n)), trial.normal(2, n, 35)
    for upper, unit in (True, False), (False, True):
        is_read = np.triu(np.ones((n, n), bool)) if upper else np.tril(np.ones((n, n), bool), -1)
        x = trial(linalg.solve_triangular, np.where(is_read, a, np.nan), b, upper=upper, unitriangular=unit)
        trial.assert_small((a * is_read + unit * np.eye(n)) @ x - b, b)


@on(CASES)
def test_determinants(trial):
    n, (large, _) = trial.n, trial.extremes
    unitary = np.linalg.qr(trial.normal(n, n))[0]
    # The last one's pivots overflow as they are multiplied, and then come back.
    columns = np.concatenate([[large, large, 1 / large, 1 / large], np.ones(n - 4)])
    a = trial.rounded([unitary, np.eye(n)[::-1], unitary * columns, unitary * large, np.ones((n, n))])
    (signs, logarithms), values = trial(linalg.slogdet, a), trial(linalg.det, a)
    expected_signs, expected_logarithms = np.linalg.slogdet(a)
    np.testing.assert_allclose(signs, expected_signs, rtol=n * trial.tolerance)
    np.testing.assert_allclose(logarithms, expected_logarithms, rtol=trial.tolerance, atol=30 * n * trial.tolerance)
    np.testing.assert_allclose(values[:3], expected_signs[:3], rtol=n * trial.tolerance)
    assert np.isinf(values[3]) and values[4] == 0


@on(CASES)
def test_cholesky(trial):
    n, eps = trial.n, float(trial.limits.eps)
    roots = trial.with_spectra(np.stack([eps ** np.linspace(0, power, n) for power in (0.1, 0.3)]), n, n)
    a, grades = roots @ adjoint(roots), eps ** np.linspace(-1, 1, n)
    a = trial.rounded([*a, a[0] * grades * grades[:, None], *(a[0] * scale for scale in trial.extremes)])
    is_lower = np.tri(n, dtype=bool)
    factor = trial(linalg.cholesky, np.where(is_lower, a, np.nan))
    sizes = np.sqrt(np.einsum("bii->bi", a).real)
    trial.assert_small((factor @ adjoint(factor) - a) * is_lower / sizes[:, None] / sizes[..., None])
    assert not np.triu(factor, 1).any()
    upper = trial(linalg.cholesky, np.where(is_lower.T, adjoint(a), np.nan), upper=True)
    np.testing.assert_allclose(upper, adjoint(factor), rtol=0, atol=0)


@pytest.mark.parametrize(("extra", "mode"), [(3, "reduced"), (3, "complete"), (-3, "reduced")])
@on(CASES)
def test_qr(trial, extra, mode):
    a = trial.hard(trial.n + extra, trial.n)
    q, r = trial(linalg.qr, a, mode=mode)
    trial.assert_orthonormal(q)
    column_sizes = np.abs(a).max(axis=-2, keepdims=True) * a.shape[-2] ** 0.5
    trial.assert_small((q @ r - a) / np.where(column_sizes, column_sizes, 1))
    assert not np.tril(r, -1).any()
    expected = np.linalg.qr(a[-5], mode)[1]  # this one is well conditioned, so even the signs must agree
    trial.assert_small(r[-5] - expected, 4 * expected)


@on([case for case in CASES if case[2] > 32])
def test_a_very_tall_matrix_is_factored_in_pieces(trial):
    a = trial.rounded([trial.normal(4103, 3) @ trial.normal(3, 35), trial.normal(4103, 35)])
    (q, r), (u, s, vh) = trial(linalg.qr, a), trial(linalg.svd, a, full_matrices=False)
    for left, right in (q, r), (u, s[..., None] * vh):
        trial.assert_orthonormal(left)
        trial.assert_small(left @ right - a, norms(a))
    assert not np.tril(r, -1).any()


@on(CASES)
def test_eigh(trial):
    n, q = trial.n, np.linalg.qr(trial.normal(trial.n, trial.n))[0]
    beside = np.eye(n, k=1) + np.eye(n, k=-1)
    wilkinson = np.diag(np.abs(np.arange(n) - n // 2)) + beside
    glued = np.diag(np.arange(n) % 3) + beside * np.where(np.arange(n) % 3, 1, trial.limits.eps**0.5)
    a = trial.rounded([*trial.hard(n, n), *(q * trial.spectra(n)[:, None] @ adjoint(q)), beside, wilkinson, glued])
    values, vectors = trial(linalg.eigh, np.where(np.tri(n, dtype=bool), a, np.nan))
    a = np.tril(a, -1) + adjoint(np.tril(a, -1)) + a.real * np.eye(n)
    trial.assert_orthonormal(vectors)
    trial.assert_small(a @ vectors - vectors * values[:, None], norms(a))
    trial.assert_small((values - np.linalg.eigvalsh(a))[:, None], norms(a))
    assert (np.diff(values) >= 0).all()
    trial.assert_small((trial(linalg.eigvalsh, a) - values)[:, None], norms(a))


@pytest.mark.parametrize(("extra", "is_full"), [(0, True), (3, False), (-3, True)])
@on(CASES)
def test_svd(trial, extra, is_full):
    m, n = trial.n + extra, trial.n
    a, k = trial.hard(m, n), min(m, n)
    u, s, vh = trial(linalg.svd, a, full_matrices=is_full)
    assert (u.shape[1:], vh.shape[1:]) == (((m, m), (n, n)) if is_full else ((m, k), (k, n)))
    trial.assert_orthonormal(u)
    trial.assert_orthonormal(adjoint(vh))
    trial.assert_small(u[..., :k] * s[:, None] @ vh[:, :k] - a, norms(a))
    # LAPACK is less exact than this on a cluster, so the values that are known come from there.
    expected = np.concatenate([np.linalg.svd(a[:-5], compute_uv=False), -np.sort(-trial.spectra(k))])
    trial.assert_small((s - expected)[:, None], norms(a))
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    trial.assert_small((trial(linalg.svdvals, a) - s)[:, None], norms(a))


@on(CASES)
def test_bad_matrices_are_errors(trial):
    n, good = trial.n, np.eye(trial.n)
    repeated, with_nan, with_infinity = np.stack([good] * 3).astype(trial.dtype)
    repeated[:4, :4], with_nan[2, 1], with_infinity[2, 1] = trial.normal(3, 4)[[0, 1, 2, 1]], np.nan, np.inf
    for function, bad, message in [
        (linalg.inv, np.ones((n, n)), "is singular"),
        (linalg.inv, repeated, "is singular"),
        (linalg.inv, trial.normal(n, n) * (np.arange(n) != 2), "is singular"),
        (lambda a: linalg.solve(a, a), np.zeros((n, n)), "is singular"),
        (lambda a: linalg.solve_triangular(a, a, upper=True), np.eye(n, k=1), "is singular"),
        (linalg.cholesky, np.diag(n - 1.5 - np.arange(n)), "is not positive definite"),
        (linalg.cholesky, np.ones((n, n)), "is not positive definite"),
        (linalg.cholesky, with_nan, "is not positive definite"),
        (linalg.eigh, with_nan, "has an infinity or a NaN"),
        (linalg.eigvalsh, with_infinity, "has an infinity or a NaN"),
        (linalg.svd, with_infinity, "has an infinity or a NaN"),
        (linalg.svdvals, with_nan, "has an infinity or a NaN"),
    ]:
        with pytest.raises(LinAlgError, match=f"matrix 1 {message}"):
            trial(function, [good, bad])
    for function in linalg.inv, linalg.det, lambda a: linalg.qr(a)[1]:
        result = trial(function, [good, with_nan])
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).any()


@pytest.mark.parametrize(
    ("a", "b"), [((9, 9), (9,)), ((2, 9, 9), (9,)), ((9, 9), (4, 9, 2)), ((2, 1, 9, 9), (3, 1, 4, 9, 2))]
)
def test_solve_broadcasts_numpy_arrays(a, b):
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in (a, b))
    np.testing.assert_allclose(linalg.solve(a, b), np.linalg.solve(a, b), rtol=1e-10, strict=True)


@pytest.mark.parametrize("shape", [(0, 0), (0, 9, 9), (2, 0, 9), (9, 0)])
def test_empty_matrices(shape):
    a, names = np.ones(shape), ["qr", "svd", "svdvals"]
    for name in names + ["inv", "det", "slogdet", "cholesky", "eigh", "eigvalsh"] * (shape[-1] == shape[-2]):
        ours, theirs = (getattr(module, name)(a) for module in (linalg, np.linalg))
        for x, expected in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
            np.testing.assert_array_equal(x, expected, strict=True)


def test_a_diagonal_matrix_gives_its_elements_exactly():
    values = np.array([1e-200, 0, 3, 1, 1, 7e-30, -5, 2, 0.1])
    np.testing.assert_array_equal(linalg.eigvalsh(np.diag(values)), np.sort(values))
    np.testing.assert_array_equal(linalg.svdvals(np.diag(values)), np.sort(abs(values))[::-1])


def test_a_new_shape_compiles_nothing_and_the_launches_depend_on_it_alone(monkeypatch):
    def launches(a):
        before = kp.device("cpu").launches
        linalg.svd(a), linalg.solve(a @ a.mT + np.eye(a.shape[-2]), a)
        return kp.device("cpu").launches - before

    launches(np.ones((2, 12, 10)))
    monkeypatch.setattr(Specialisation, "__init__", lambda *_, **__: pytest.fail("a kernel was compiled"))
    assert launches(np.zeros((3, 16, 9))) == launches(np.random.default_rng(0).random((5, 16, 9))) < 110


def test_bad_arguments():
    with pytest.raises(LinAlgError, match=r"inv takes square matrices, but got the shape \(2, 3\)"):
        linalg.inv(np.ones((2, 3)))
    with pytest.raises(TypeError, match="single or double precision, not f16"):
        linalg.qr(np.ones((2, 3), np.float16))
    with pytest.raises(TypeError, match="one dtype"):
        linalg.solve(np.eye(2), np.ones(2, np.float32))
    with pytest.raises(ValueError, match=r"right side of \(3,\)"):
        linalg.solve(np.eye(2), np.ones(3))
    with pytest.raises(ValueError, match="not 'raw'"):
        linalg.qr(np.eye(2), mode="raw")
