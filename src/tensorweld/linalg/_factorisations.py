"""Cholesky, eigenvalue, QR and singular value decompositions."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorweld._core.errors import InputError
from tensorweld._core.index import minimum
from tensorweld._flags import check_flags
from tensorweld._functional.custom import custom_jvp
from tensorweld._tensor.creation import eye, tril, triu
from tensorweld._tensor.elementwise import where
from tensorweld._tensor.manipulation import concat
from tensorweld._tensor.operands import Operand
from tensorweld._tensor.tensor import Tensor
from tensorweld.linalg._inverses import One, inverse
from tensorweld.linalg._lapack import Routine, matrices

Several = tuple[Tensor, ...]


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _symmetric(x: Any) -> Any:
    """LAPACK reads one triangle. With both, a gradient is symmetric too."""
    return x / 2 + x.mT / 2


_CHOLESKY = Routine("cholesky", lambda x: np.linalg.cholesky(_symmetric(x)), lambda n, _: [(n, n)])
_EIGH = Routine("eigh", lambda x: np.linalg.eigh(_symmetric(x)), lambda n, _: [(n,), (n, n)])
_EIGVALSH = Routine("eigvalsh", lambda x: np.linalg.eigvalsh(_symmetric(x)), lambda n, _: [(n,)])
_THIN_QR = Routine("qr", np.linalg.qr, lambda m, n: [(m, minimum(m, n)), (minimum(m, n), n)])
_FULL_QR = Routine("qr", partial(np.linalg.qr, mode="complete"), lambda m, n: [(m, m), (m, n)])
_THIN_SVD = Routine(
    "svd",
    partial(np.linalg.svd, full_matrices=False),
    lambda m, n: [(m, minimum(m, n)), (minimum(m, n),), (minimum(m, n), n)],
)
_FULL_SVD = Routine("svd", np.linalg.svd, lambda m, n: [(m, m), (minimum(m, n),), (n, n)])
_SVDVALS = Routine("svdvals", np.linalg.svdvals, lambda m, n: [(minimum(m, n),)])


def _inverse_gaps(values: Tensor) -> Tensor:
    """`1 / (values[j] - values[i])`, with zeros on the diagonal."""
    same = eye(values.shape[-1], dtype=np.bool_)
    return where(same, 0, 1 / where(same, 1, values[..., None, :] - values[..., :, None]))


def _paired(left: Tensor, middle: Tensor, right: Tensor) -> Tensor:
    """The diagonal of `left.mT @ middle @ right`."""
    return (left * (middle @ right)).sum(-2)


def _completed(basis: Tensor, tangent: Tensor) -> Tensor:
    """The tangent of an orthogonal `basis`, given that of its first columns.

    The others are not unique, and turn only as far as they must to stay orthogonal to those.
    """
    count = tangent.shape[-1]
    if count == basis.shape[-1]:
        return tangent
    return concat([tangent, -(basis[..., :count] @ (tangent.mT @ basis[..., count:]))], axis=-1)


@custom_jvp
def _cholesky(x: Tensor) -> Tensor:
    return _CHOLESKY.of(x)[0]


@_cholesky.defjvp
def _cholesky_tangent(primals: One, tangents: One) -> tuple[Tensor, Tensor]:
    lower = _cholesky(*primals)
    undo = inverse(lower)
    inner = undo @ _symmetric(*tangents) @ undo.mT
    return lower, tril(lower @ ((tril(inner) + tril(inner, k=-1)) / 2))


@custom_jvp
def _eigh(x: Tensor) -> Several:
    return _EIGH.of(x)


@_eigh.defjvp
def _eigh_tangent(primals: One, tangents: One) -> tuple[Several, Several]:
    (values, vectors), dx = _eigh(*primals), _symmetric(*tangents)
    turn = _inverse_gaps(values) * (vectors.mT @ (dx @ vectors))
    return (values, vectors), (_paired(vectors, dx, vectors), vectors @ turn)


@custom_jvp
def _eigvalsh(x: Tensor) -> Tensor:
    return _EIGVALSH.of(x)[0]


@_eigvalsh.defjvp
def _eigvalsh_tangent(primals: One, tangents: One) -> tuple[Tensor, Tensor]:
    values, vectors = _eigh(*primals)
    return values, _paired(vectors, _symmetric(*tangents), vectors)


@partial(custom_jvp, nondiff_argnums=[0])
def _qr(full: bool, x: Tensor) -> Several:
    return (_FULL_QR if full else _THIN_QR).of(x)


@_qr.defjvp
def _qr_tangent(full: bool, primals: One, tangents: One) -> tuple[Several, Several]:
    (x,), (dx,), (q, r) = primals, tangents, _qr(full, *primals)
    count = minimum(*x.shape[-2:])  # so many columns of `x` decide those of `q`
    thin, moved = q[..., :count], dx[..., :count] @ inverse(r[..., :count, :count])
    inner = thin.mT @ moved
    below = tril(inner, k=-1)
    dq = _completed(q, moved + thin @ (below - below.mT - inner))
    return (q, r), (dq, triu(q.mT @ dx + dq.mT @ x))


@partial(custom_jvp, nondiff_argnums=[0])
def _svd(full: bool, x: Tensor) -> Several:
    return (_FULL_SVD if full else _THIN_SVD).of(x)


@_svd.defjvp
def _svd_tangent(full: bool, primals: One, tangents: One) -> tuple[Several, Several]:
    (dx,), (u, s, vh) = tangents, _svd(full, *primals)
    count, row = s.shape[-1], s[..., None, :]
    left, right = u[..., :count], vh.mT[..., :count]
    gaps = _inverse_gaps(s * s)

    def moved(own: Tensor, image: Tensor) -> Tensor:
        """The tangent of one side's vectors, from what `dx` makes of the other side's."""
        inner = own.mT @ image
        within: Tensor = own @ (gaps * (inner * row + (inner * row).mT))
        if own.shape[-2] != count:
            within = within + (image - own @ inner) / row
        return within

    du, dv = _completed(u, moved(left, dx @ right)), _completed(vh.mT, moved(right, dx.mT @ left))
    return (u, s, vh), (du, _paired(left, dx, right), dv.mT)


@custom_jvp
def _svdvals(x: Tensor) -> Tensor:
    return _SVDVALS.of(x)[0]


@_svdvals.defjvp
def _svdvals_tangent(primals: One, tangents: One) -> tuple[Tensor, Tensor]:
    u, s, vh = _svd(False, *primals)
    return s, _paired(u, tangents[0], vh.mT)


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` for which `L @ L.mT` is the symmetric part of `x`, or its transpose.

    It is NaN for a matrix that is not positive definite.
    """
    check_flags("cholesky", upper=upper)
    x, dtype = matrices("cholesky", x, square=True)
    lower: Tensor = _cholesky(x).astype(dtype)
    return lower.mT if upper else lower


def eigh(x: Operand, /) -> EighResult:
    """The ascending `eigenvalues` of the symmetric part of `x`, and `eigenvectors` as columns."""
    x, dtype = matrices("eigh", x, square=True)
    return EighResult(*(y.astype(dtype) for y in _eigh(x)))


def eigvalsh(x: Operand, /) -> Tensor:
    """The eigenvalues of the symmetric part of `x`, in ascending order."""
    x, dtype = matrices("eigvalsh", x, square=True)
    values: Tensor = _eigvalsh(x)
    return values.astype(dtype)


def qr(x: Operand, /, *, mode: str = "reduced") -> QRResult:
    """`Q` with orthonormal columns and the upper triangle `R`, for which `Q @ R` is `x`.

    `Q` has no more columns than `x`, unless `mode` is "complete", which makes it square.
    """
    if mode not in ("reduced", "complete"):
        raise InputError(f"qr: mode must be 'reduced' or 'complete', not {mode!r}")
    x, dtype = matrices("qr", x)
    return QRResult(*(y.astype(dtype) for y in _qr(mode == "complete", x)))


def svd(x: Operand, /, *, full_matrices: bool = True) -> SVDResult:
    """The descending singular values `S`, with their vectors as columns of `U` and rows of `Vh`.

    `full_matrices` completes both to square matrices. Without it, `(U * S) @ Vh` is the matrix.
    """
    check_flags("svd", full_matrices=full_matrices)
    x, dtype = matrices("svd", x)
    return SVDResult(*(y.astype(dtype) for y in _svd(bool(full_matrices), x)))


def svdvals(x: Operand, /) -> Tensor:
    """The singular values of each matrix, in descending order."""
    x, dtype = matrices("svdvals", x)
    values: Tensor = _svdvals(x)
    return values.astype(dtype)
