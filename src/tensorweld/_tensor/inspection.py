"""Questions about dtypes and devices, and conversion between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType, as_dtype
from tensorweld._core.errors import DTypeError
from tensorweld._flags import check_flags
from tensorweld._runtime import devices as registry
from tensorweld._tensor.operands import (
    DTypeLike,
    Operand,
    join_dtypes,
    node_of,
    placed,
    scalar_kind,
)
from tensorweld._tensor.tensor import Tensor

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "",
    "numeric": "iuf",
}


def astype(
    x: Operand, dtype: DTypeLike, /, *, copy: bool = True, device: str | None = None
) -> Tensor:
    """`x` in another dtype. A float that an integer cannot hold saturates, and NaN gives 0."""
    check_flags("astype", copy=copy)
    if dtype is None:
        raise DTypeError("astype needs a dtype, not None")
    result = Tensor(placed(node_of(node_of(x), as_dtype(dtype)), device))
    if not copy and isinstance(x, Tensor) and (x.dtype, x.device) == (result.dtype, result.device):
        return x if not x._weak else result
    return result


def to_device(x: Operand, device: str, /) -> Tensor:
    """The same values on `device`, where everything computed from them will run."""
    return Tensor(node_of(x)).to_device(device)


def devices() -> list[str]:
    """The names of the devices that this machine can run on."""
    return registry.names()


def _dtype_of(x: Any) -> DType:
    return as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype of an operation on these tensors, dtypes and Python scalars."""
    if not arrays_and_dtypes:
        raise ValueError("result_type needs at least one tensor or dtype")
    strong = [_dtype_of(x) for x in arrays_and_dtypes if not scalar_kind(x)]
    return join_dtypes(strong, filter(None, map(scalar_kind, arrays_and_dtypes)))


def can_cast(from_: Any, to: DTypeLike, /) -> bool:
    """Whether promotion takes `from_` to `to`, so that `result_type(from_, to)` is `to`."""
    target = as_dtype(to)
    return result_type(from_, target) == target


def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "integral", or a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) == as_dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"there is no kind {kind!r}; choose from {', '.join(_KINDS)}")
    return dtypes.kind(as_dtype(dtype)) in _KINDS[kind]


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype, or of a tensor's."""
    dtype = _dtype_of(type)
    if not dtypes.is_float(dtype):
        raise DTypeError(f"finfo takes a float dtype, not {dtype}; use iinfo for integers")
    info = dtypes.finfo(dtype)
    eps, high, tiny = float(info.eps), float(info.max), float(info.smallest_normal)
    return FloatInfo(info.bits, eps, high, -high, tiny, dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's."""
    dtype = _dtype_of(type)
    if not dtypes.is_integer(dtype):
        raise DTypeError(f"iinfo takes an integer dtype, not {dtype}; use finfo for floats")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


class NamespaceInfo:
    """The array API's inspection interface."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        return registry.DEFAULT

    def devices(self) -> list[str]:
        return devices()

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType | None]:
        return {
            "real floating": registry.default_dtype(dtypes.float64, device),
            "complex floating": None,
            "integral": registry.default_dtype(dtypes.int64, device),
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes by name. It has no names for the two half floats."""
        lacking = registry.lacking(device)
        standard = [x for x in dtypes.NATIVE if not dtypes.is_half(x) and x not in lacking]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """What this namespace supports."""
    return NamespaceInfo()
