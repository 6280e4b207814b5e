"""The linear algebra of the array API standard, and a little more of NumPy's and PyTorch's, on `kp.lib.linalg`."""

from numpy.linalg import LinAlgError

from tensor._ops import matmul, matrix_transpose, tensordot, vecdot
from tensor.linalg._decompositions import cholesky, eigh, eigvalsh, qr, svd, svdvals
from tensor.linalg._least_squares import lstsq, matrix_rank, pinv
from tensor.linalg._norms import matrix_norm, norm, vector_norm
from tensor.linalg._products import cross, diagonal, outer, trace
from tensor.linalg._solving import det, inv, matrix_power, slogdet, solve, solve_triangular

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "lstsq", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip
