"""Factorisations of batches of matrices, and what follows from them."""

from kernelpy.lib.linalg.functions import (
    adjugate,
    cholesky,
    det,
    eigh,
    eigvalsh,
    inv,
    qr,
    slogdet,
    solve,
    solve_triangular,
    svd,
    svdvals,
)

__all__ = [
    "adjugate", "cholesky", "det", "eigh", "eigvalsh", "inv", "qr", "slogdet", "solve", "solve_triangular", "svd",
    "svdvals",
]  # fmt: skip
