"""Linear equations, least squares and powers of a matrix."""

from __future__ import annotations

import operator
from typing import NamedTuple

import numpy as np

from tensorweld._core.dtypes import DType
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._functional.custom import custom_jvp
from tensorweld._tensor.creation import eye
from tensorweld._tensor.manipulation import broadcast_to
from tensorweld._tensor.operands import Operand, common_shape, node_of, promoted
from tensorweld._tensor.tensor import Tensor
from tensorweld.linalg._factorisations import svdvals
from tensorweld.linalg._inverses import inv, inverse
from tensorweld.linalg._lapack import Routine, check_matrices, matrices
from tensorweld.linalg._norms import rank_of, tolerance

Two = tuple[Tensor, Tensor]


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


_SOLVE = Routine("solve", np.linalg.solve, lambda n, _, __, count: [(n, count)])
_PINV = Routine(
    "pinv",
    # Under `vmap`, the tolerance may have an axis that the matrix lacks.
    lambda x, rtol: np.linalg.pinv(np.broadcast_arrays(x, rtol)[0], rtol=rtol[..., 0, 0]),
    lambda m, n, *_: [(n, m)],
)


@custom_jvp
def _solve(a: Tensor, b: Tensor) -> Tensor:
    return _SOLVE.of(a, b)[0]


@_solve.defjvp
def _solve_tangent(primals: Two, tangents: Two) -> Two:
    x, (da, db) = _solve(*primals), tangents
    # Reverse mode transposes this, which it can do to a product and not to a callback.
    return x, inverse(primals[0]) @ (db - da @ x)


@custom_jvp
def _pinv(x: Tensor, rtol: Tensor) -> Tensor:
    return _PINV.of(x, rtol[..., None, None])[0]


@_pinv.defjvp
def _pinv_tangent(primals: Two, tangents: Two) -> Two:
    """It holds for as long as the rank stays the same."""
    y, x, dx = _pinv(*primals), primals[0], tangents[0]
    # Worked out for a tall matrix, so that no product is a square of the longer side.
    is_wide = all(isinstance(n, int) for n in x.shape[-2:]) and x.shape[-2] < x.shape[-1]
    a, p, da = (x.mT, y.mT, dx.mT) if is_wide else (x, y, dx)
    first, second = p @ p.mT @ da.mT, da.mT @ p.mT @ p
    dp = first - first @ a @ p + second - p @ a @ second - p @ da @ p
    return y, dp.mT if is_wide else dp


def _system(name: str, x1: Operand, x2: Operand, square: bool) -> tuple[Tensor, Tensor, DType]:
    """The matrices and the right-hand sides as stacks of one rank, and the result's dtype."""
    left, right = map(Tensor, promoted(x1, x2, floating=True))
    a, dtype = matrices(name, left, square=square)
    b = (right[:, None] if right.ndim == 1 else right).astype(a.dtype)
    if b.ndim < 2 or b.shape[-2] != a.shape[-2]:
        raise ShapeError(
            f"{name}: {left._node.type} needs a vector of {a.shape[-2]} or matrices of so many "
            f"rows, not {right._node.type}"
        )
    rank = len(common_shape(a.shape[:-2], b.shape[:-2])) + 2
    a, b = (x.reshape(*[1] * (rank - x.ndim), *x.shape) for x in (a, b))
    return a, b, dtype


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """The `x` for which `x1 @ x` is `x2`. It is NaN where `x1` is singular.

    `x2` is one vector, or matrices whose stack broadcasts with that of `x1`.
    """
    x2 = Tensor(node_of(x2))
    a, b, dtype = _system("solve", x1, x2, square=True)
    x: Tensor = _solve(a, b).astype(dtype)
    return x[..., 0] if x2.ndim == 1 else x


def pinv(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """The pseudo-inverse of each matrix, with `rtol` as in `matrix_rank`."""
    x, dtype = matrices("pinv", x)
    result: Tensor = _pinv(x, tolerance("pinv", x, rtol))
    return result.astype(dtype)


def lstsq(a: Operand, b: Operand, rcond: Operand | None = None) -> LstsqResult:
    """NumPy's: the least `solution` among those that bring `a @ solution` nearest to `b`.

    Also the `residuals`, as a sum of squares for each column of `b`, and the `rank` and the
    `singular_values` of `a`. `rcond` is the `rtol` of `matrix_rank`. Unlike NumPy's, it takes
    stacks, and gives residuals whatever the rank.
    """
    b = Tensor(node_of(b))
    left, right, dtype = _system("lstsq", a, b, square=False)
    rtol = tolerance("lstsq", left, rcond)
    x, values = _pinv(left, rtol) @ right, svdvals(left)
    errors = left @ x - right
    return LstsqResult(
        (x[..., 0] if b.ndim == 1 else x).astype(dtype),
        (errors * errors).sum(-2).astype(dtype),
        rank_of(values, rtol),
        values.astype(dtype),
    )


def matrix_power(x: Operand, n: int, /) -> Tensor:
    """Each matrix times itself `n` times. A negative `n` gives a power of the inverse."""
    base = Tensor(node_of(x))
    check_matrices("matrix_power", base, square=True)
    if not hasattr(n, "__index__"):
        raise DTypeError(f"matrix_power: the exponent must be an integer, not {n!r}")
    if not (count := operator.index(n)):
        return broadcast_to(
            eye(base.shape[-1], dtype=base.dtype, device=base._node.device), base.shape
        )
    result = base = inv(base) if count < 0 else base
    for bit in f"{abs(count):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result
