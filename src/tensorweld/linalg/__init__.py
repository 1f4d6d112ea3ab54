"""The array API's linear algebra extension, for real dtypes, and NumPy's `norm` and `lstsq`.

Matrices are the last two axes, and any before them form a stack. Factorisations run on the host,
in NumPy's LAPACK. A matrix that has no result, or that holds a NaN or an infinity, gives NaN.
"""

from tensorweld._tensor.manipulation import matrix_transpose
from tensorweld._tensor.products import matmul, tensordot, vecdot
from tensorweld.linalg._equations import lstsq, matrix_power, pinv, solve
from tensorweld.linalg._factorisations import cholesky, eigh, eigvalsh, qr, svd, svdvals
from tensorweld.linalg._inverses import det, inv, slogdet
from tensorweld.linalg._norms import matrix_norm, matrix_rank, norm, vector_norm
from tensorweld.linalg._products import cross, diagonal, outer, trace

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
