"""Large batches of small matrices, where each thread takes one."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import kernelpy as kp
from kernelpy.lib import linalg
from tests.support.devices import leave_to_a_gpu

A = np.random.default_rng(0).normal(size=(2, 150, 3, 3)).astype(np.float32)
POSITIVE = A @ A.swapaxes(-1, -2) + np.eye(3, dtype=np.float32)
CALLS = {
    "solve": lambda m: m.solve(POSITIVE.swapaxes(-1, -2), A[..., :2]),
    "solve_broadcast": lambda m: m.solve(POSITIVE, np.stack([A, -A])[..., :1]),
    "inv": lambda m: m.inv(POSITIVE),
    "det": lambda m: m.det(A),
    "cholesky": lambda m: m.cholesky(np.triu(POSITIVE), upper=True),
    "qr": lambda m: m.qr(A[..., :2], mode="complete"),
    "eigvalsh": lambda m: m.eigvalsh(A),
    "eigh": lambda m: (lambda w, v: v * np.exp(w / 4)[..., None, :] @ v.swapaxes(-1, -2))(*m.eigh(A)),
    "svdvals": lambda m: m.svdvals(A[..., :2]),
    "svd": lambda m: (lambda u, s, vh: u * s[..., None, :] ** 2 @ vh)(*m.svd(A[..., :2, :], full_matrices=False)),
}


class On:
    def __init__(self, device):
        self.device = device

    def __getattr__(self, name):
        return lambda *operands, **options: getattr(linalg, name)(*operands, **options, device=self.device)


@pytest.mark.parametrize("name", CALLS)
def test_results(device, name):
    leave_to_a_gpu(device, unless=name in ("inv", "eigh"))
    ours, theirs = CALLS[name](On(device)), CALLS[name](np.linalg)
    for x, expected in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
        np.testing.assert_allclose(x, expected, 1e-4, 1e-5, strict=True)


def test_it_is_one_launch():
    a = kp.asarray(POSITIVE, device="cpu")
    with kp.profile() as profile:
        linalg.eigh(a)
    assert [event.name for event in profile.events] == ["_each"]


@pytest.mark.parametrize(
    ("name", "options", "bad", "message"),
    [
        ("inv", {}, 1, "is singular"),
        ("cholesky", {"upper": True}, 1, "is not positive definite"),
        ("eigh", {}, np.inf, "has an infinity or a NaN"),
        ("eigvalsh", {}, np.nan, "has an infinity or a NaN"),
    ],
)
def test_bad_matrices_are_errors(device, name, options, bad, message):
    leave_to_a_gpu(device, unless=name in ("inv", "eigh"))
    a = POSITIVE.copy()
    a[1, 7] = bad
    with pytest.raises(LinAlgError, match=f"matrix 157 {message}"):
        getattr(linalg, name)(a, **options, device=device)


def test_a_matrix_with_nan_is_not_called_singular(device):
    a = POSITIVE.copy()
    a[0, 0, 1, 2] = np.nan
    assert np.isnan(linalg.inv(a, device=device)).sum() == 9
