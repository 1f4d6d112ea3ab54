"""Inverses and determinants. The other derivatives are written in terms of `inverse`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorweld._core.dtypes import Array
from tensorweld._functional.custom import custom_jvp
from tensorweld._tensor.creation import zeros_like
from tensorweld._tensor.operands import Operand
from tensorweld._tensor.tensor import Tensor
from tensorweld.linalg._lapack import Routine, matrices

One = tuple[Tensor]


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _cofactors_by_svd(x: Array) -> Array:
    """Unlike the determinant times the inverse, this holds for singular matrices too."""
    left, values, right = np.linalg.svd(x.astype(np.float64))
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(axis=-1)
    sign = np.sign(np.linalg.det(left) * np.linalg.det(right))
    return np.asarray((left * (others * sign[..., None])[..., None, :]) @ right, x.dtype)


_INV = Routine("inv", np.linalg.inv, lambda n, _: [(n, n)])
_DET = Routine("det", np.linalg.det, lambda *_: [()])
_SLOGDET = Routine("slogdet", np.linalg.slogdet, lambda *_: [(), ()])
_COFACTORS = Routine("det's derivative", _cofactors_by_svd, lambda n, _: [(n, n)])


def _inner(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum((-2, -1))


@custom_jvp
def inverse(x: Tensor) -> Tensor:
    return _INV.of(x)[0]


@inverse.defjvp
def _inverse_tangent(primals: One, tangents: One) -> tuple[Tensor, Tensor]:
    y = inverse(*primals)
    return y, -(y @ tangents[0] @ y)


@custom_jvp
def _cofactors(x: Tensor) -> Tensor:
    return _COFACTORS.of(x)[0]


@_cofactors.defjvp
def _cofactors_tangent(primals: One, tangents: One) -> tuple[Tensor, Tensor]:
    y, turned, (dx,) = _cofactors(*primals), inverse(*primals).mT, tangents
    return y, y * _inner(turned, dx)[..., None, None] - y @ dx.mT @ turned


@custom_jvp
def _det(x: Tensor) -> Tensor:
    return _DET.of(x)[0]


@_det.defjvp
def _det_tangent(primals: One, tangents: One) -> tuple[Tensor, Tensor]:
    return _det(*primals), _inner(_cofactors(*primals), *tangents)


@custom_jvp
def _slogdet(x: Tensor) -> tuple[Tensor, ...]:
    return _SLOGDET.of(x)


@_slogdet.defjvp
def _slogdet_tangent(primals: One, tangents: One) -> tuple[tuple[Tensor, ...], ...]:
    found = _slogdet(*primals)
    return found, (zeros_like(found[0]), _inner(inverse(*primals).mT, *tangents))


def inv(x: Operand, /) -> Tensor:
    """The inverse of each matrix. That of a singular one is NaN."""
    x, dtype = matrices("inv", x, square=True)
    result: Tensor = inverse(x)
    return result.astype(dtype)


def det(x: Operand, /) -> Tensor:
    """The determinant of each matrix."""
    x, dtype = matrices("det", x, square=True)
    result: Tensor = _det(x)
    return result.astype(dtype)


def slogdet(x: Operand, /) -> SlogdetResult:
    """The `sign` of each determinant, and `logabsdet`, the logarithm of its magnitude."""
    x, dtype = matrices("slogdet", x, square=True)
    return SlogdetResult(*(y.astype(dtype) for y in _slogdet(x)))
