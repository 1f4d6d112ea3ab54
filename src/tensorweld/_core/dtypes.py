"""The element types. They are NumPy's dtype objects, so arrays cross over without translation.

`bfloat16`, and the lists that hold it, are made on first use: importing `ml_dtypes` takes longer
than importing everything else. Ask `is_bfloat16` where a comparison would load it for nothing.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tensorweld._core.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

SIGNED = (int8, int16, int32, int64)
UNSIGNED = (uint8, uint16, uint32, uint64)
NATIVE = (bool_, *SIGNED, *UNSIGNED, float16, float32, float64)
bfloat16: DType
FLOATS: tuple[DType, ...]
ALL: tuple[DType, ...]

_NATIVE_FLOATS = frozenset([np.float16, np.float32, np.float64])
_CANONICAL = {dtype: dtype for dtype in NATIVE}
# NumPy's `dtype.name` takes microseconds, which shows when every node of a graph asks.
NAMES = {dtype: dtype.name for dtype in NATIVE}


def _load_bfloat16() -> None:
    global bfloat16, FLOATS, ALL
    import ml_dtypes

    bfloat16 = np.dtype(ml_dtypes.bfloat16)
    FLOATS = (float16, bfloat16, float32, float64)
    ALL = (bool_, *SIGNED, *UNSIGNED, *FLOATS)
    _CANONICAL[bfloat16], NAMES[bfloat16] = bfloat16, "bfloat16"


if not TYPE_CHECKING:  # a type checker would take it to allow any name

    def __getattr__(name: str) -> Any:
        if name not in ("bfloat16", "FLOATS", "ALL"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _load_bfloat16()
        return globals()[name]


def as_dtype(spec: Any) -> DType:
    """The supported dtype that `spec` (a dtype, a scalar type or a name) stands for."""
    try:
        return _CANONICAL[np.dtype(spec).newbyteorder("=")]
    except (KeyError, TypeError):
        _load_bfloat16()
    try:
        return _CANONICAL[np.dtype(spec).newbyteorder("=")]
    except (KeyError, TypeError):
        raise DTypeError(f"unsupported dtype {spec}; use {', '.join(NAMES.values())}") from None


def is_bfloat16(dtype: DType) -> bool:
    # Its `kind` is that of any record or raw bytes. No bfloat16 exists until ml_dtypes is loaded.
    return dtype.type is getattr(sys.modules.get("ml_dtypes"), "bfloat16", None)


def finfo(dtype: DType) -> Any:
    """The limits of a float dtype. NumPy's own `finfo` does not know bfloat16."""
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def kind(dtype: DType) -> str:
    """One letter: b(ool), i(nteger), u(nsigned) or f(loat). Any other dtype gives "?"."""
    if is_float(dtype):
        return "f"
    return dtype.kind if dtype.kind in "biu" else "?"


def is_float(dtype: DType) -> bool:
    """Whether it is one of the four that are supported. NumPy's `kind` takes in others."""
    return dtype.type in _NATIVE_FLOATS or is_bfloat16(dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_half(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def working_dtype(dtype: DType) -> DType:
    """What intermediate results are kept in. In 16 bits, sums stall and squares leave the range."""
    return float32 if is_half(dtype) else dtype


def unsigned_like(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def short_name(dtype: DType) -> str:
    if dtype == bool_:
        return "bool"
    return "bf16" if is_bfloat16(dtype) else f"{dtype.kind}{8 * dtype.itemsize}"


def extremes(dtype: DType) -> tuple[float, float]:
    """The values that compare below and above all others."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == bool_:
        return False, True
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def promote(first: DType, second: DType) -> DType:
    """The array API's promotion, and NumPy's where the standard leaves it open."""
    if first == second:
        return first
    if not (is_bfloat16(first) or is_bfloat16(second)):
        return as_dtype(np.promote_types(first, second))
    half, other = (first, second) if is_bfloat16(first) else (second, first)
    return half if other.itemsize == 1 else as_dtype(np.promote_types(float32, other))


def convert(values: Array, dtype: DType) -> Array:
    """`astype`, with float-to-integer defined everywhere: NaN gives 0 and the rest saturates.

    NumPy leaves those cases to the processor, so its answers differ between machines.
    """
    with np.errstate(all="ignore"):
        if is_bfloat16(dtype) and values.dtype.itemsize >= 4 and values.dtype != float32:
            values = _nearest_bfloat16(values)
        if (is_bfloat16(values.dtype) or is_bfloat16(dtype)) and values.dtype != dtype:
            values = values.astype(float32)
        if not (is_float(values.dtype) and is_integer(dtype)):
            return values.astype(dtype)
        wide, limits = values.astype(float64), np.iinfo(dtype)
        below, above = wide <= float(limits.min), wide >= float(limits.max)
        result = np.where(below | above | np.isnan(wide), 0, wide).astype(dtype)
        result[below], result[above] = limits.min, limits.max
        return result


def _nearest_bfloat16(values: Array) -> Array:
    """As float64. Going through float32 alone would round twice."""
    wide = values.astype(float64)
    if is_integer(values.dtype) and values.dtype.itemsize == 8:
        fitting = (values | (values & 0x7FF) + 0x7FF) >> 11 << 11  # stays off a tie if it was
        wide = np.where(np.abs(wide) < 2.0**53, wide, fitting)
    last_place = np.maximum(np.frexp(wide)[1], -125) - 8
    return np.asarray(np.ldexp(np.rint(np.ldexp(wide, -last_place)), last_place))
