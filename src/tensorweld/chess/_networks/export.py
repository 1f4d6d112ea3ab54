"""`quantised.bin`: float weights written as the integers that an engine loads."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import numpy as np

from tensorweld._files import PathLike, atomic_output
from tensorweld._flags import check_flag_fields, check_flags

from .._data.records import Array
from .._errors import ChessError, QuantisationError, QuantisationWarning
from .leb128 import compressed

TYPES = {"i8": "<i1", "i16": "<i2", "i32": "<i4", "f32": "<f4"}
ALIGNMENT = 64
_PIECE = 1 << 16

Limits = tuple[float, float] | None


@dataclass(frozen=True)
class SaveEntry:
    """One tensor of a save list. Weight matrices are `[inputs, outputs]`.

    In order: the tensor named `factoriser` is added to each block of its height, `transform` maps
    the array to another, `transpose` makes it `[outputs, inputs]`, and it is multiplied by `scale`.
    With `factors`, each row gets the factoriser's row that they name instead, or none for -1.
    Integers round halves away from zero, or are cut towards zero if `round` is false.
    With `compress` they are stored as newer versions of Stockfish store them, in LEB128.
    """

    name: str
    dtype: Literal["i8", "i16", "i32", "f32"] = "f32"
    scale: float = 1
    _: KW_ONLY
    round: bool = True
    transpose: bool = False
    factoriser: str | None = None
    transform: Callable[[Array], Array] | None = None
    factors: Sequence[int] | None = field(default=None, repr=False)
    compress: bool = False

    def __post_init__(self) -> None:
        check_flag_fields(self)
        if self.compress and self.dtype == "f32":
            raise ChessError(f"only integers can be compressed, and {self.name} is f32")
        if self.dtype not in TYPES:
            raise ChessError(f"{self.name}: type {self.dtype!r} is not one of {', '.join(TYPES)}")
        if not (math.isfinite(self.scale) and self.scale > 0):
            raise ChessError(f"{self.name}: the scale must be positive, not {self.scale}")
        if self.factors is not None:
            if self.factoriser is None:
                raise ChessError(f"{self.name}: factors need a factoriser")
            object.__setattr__(self, "factors", tuple(self.factors))


class _NoPadding(bytes):
    def __repr__(self) -> str:
        return "NO_PADDING"


NO_PADDING: bytes = _NoPadding()
"""In a save list: the file ends with its last entry."""

SaveList = Sequence[SaveEntry | bytes]


def standard_save_list(
    *, qa: int = 255, qb: int = 64, output_buckets: bool = False, factoriser: str | None = None
) -> list[SaveEntry]:
    """The usual all-i16 layout of a network with layers `l0` and `l1`."""
    check_flags("standard_save_list", output_buckets=output_buckets)
    return [
        SaveEntry("l0w", "i16", qa, factoriser=factoriser),
        SaveEntry("l0b", "i16", qa),
        SaveEntry("l1w", "i16", qb, transpose=output_buckets),
        SaveEntry("l1b", "i16", qa * qb),
    ]


def quantise(weights: Mapping[str, Array], save_list: SaveList) -> bytes:
    """The bytes of `quantised.bin`. Raises `QuantisationError` if a value does not fit."""
    if not save_list:
        raise ChessError("the save list is empty")
    file = io.BytesIO()
    for entry in save_list:
        file.writelines([entry] if isinstance(entry, bytes) else _encoded(entry, weights))
    if not any(isinstance(entry, _NoPadding) for entry in save_list):
        file.write(padding(file.tell()))
    return file.getvalue()


def save_quantised(path: PathLike, weights: Mapping[str, Array], save_list: SaveList) -> None:
    """Write `quantise(weights, save_list)` to `path`, which a failure leaves as it was."""
    data = quantise(weights, save_list)
    with atomic_output(path) as file:
        file.write(data)


def warn_of_overflow(
    weights: Mapping[str, Array], save_list: SaveList, limits: Limits | Mapping[str, Limits]
) -> list[str]:
    """Give a `QuantisationWarning` for each entry that `limits` let overflow; return their names.

    `limits` is the optimiser's `(lower, upper)`, for all tensors or by name; None or a missing
    name means unlimited. Only the shapes of `weights` matter. A `transform` is tried with every
    weight at each limit, which is exact for one that reorders, scales or adds.
    """
    at_risk = []
    for entry in save_list:
        if isinstance(entry, bytes):
            continue
        transformed(entry, weights)  # a wrong name or shape should also fail before training
        if entry.dtype != "f32" and (risk := _risk(entry, weights, limits)):
            message = f"{entry.name} may overflow on export: {risk}"
            warnings.warn(message, QuantisationWarning, stacklevel=2)
            at_risk.append(entry.name)
    return at_risk


def padding(size: int) -> bytes:
    return (b"bullet" * ALIGNMENT)[: -size % ALIGNMENT]


def _risk(
    entry: SaveEntry, weights: Mapping[str, Array], limits: Limits | Mapping[str, Limits]
) -> str | None:
    bounds = {}
    for name in filter(None, (entry.name, entry.factoriser)):
        bound = limits.get(name) if isinstance(limits, Mapping) else limits
        if bound is None:
            return f"{name} has no weight limits"
        bounds[name] = bound
    for end in (0, 1):
        extreme = {
            name: np.broadcast_to(np.float32(bound[end]), np.shape(weights[name]))
            for name, bound in bounds.items()
        }
        try:
            _check_range(entry, transformed(entry, extreme))
        except QuantisationError as error:
            return f"at the weight limits, {error.cause}"
    return None


def _tensor(name: str, weights: Mapping[str, Array]) -> Array:
    if name not in weights:
        raise ChessError(f"the save list names {name!r}, but the weights are {sorted(weights)}")
    return np.asarray(weights[name], np.float32)


def transformed(entry: SaveEntry, weights: Mapping[str, Array]) -> Array:
    values = _tensor(entry.name, weights)
    if entry.factoriser is not None or entry.transform is not None:
        values = values.copy()  # both may change it in place
    if entry.factoriser is not None:
        _add_factoriser(entry, values, _tensor(entry.factoriser, weights))
    if entry.transform is not None:
        values = np.asarray(entry.transform(values))
        if values.dtype.kind not in "fiu":
            raise ChessError(f"the transform of {entry.name} must return an array of numbers")
    if entry.transpose and values.ndim != 2:
        raise ChessError(f"only a matrix can be transposed; {entry.name} has shape {values.shape}")
    return values.T if entry.transpose else values


def _add_factoriser(entry: SaveEntry, values: Array, shared: Array) -> None:
    alike = shared.size and shared.shape[1:] == values.shape[1:]
    if entry.factors is None:
        if not alike or values.size % shared.size:
            raise ChessError(
                f"{entry.name} has shape {values.shape}, which is not a stack of blocks like "
                f"its factoriser {entry.factoriser}, {shared.shape}"
            )
        values.reshape(-1, *shared.shape)[...] += shared
        return
    rows = np.asarray(entry.factors)
    listed = shared.ndim and rows.shape == values.shape[:1] and rows.dtype.kind in "iu"
    if not (alike and listed and ((rows >= -1) & (rows < len(shared))).all()):
        raise ChessError(
            f"the factors must name a row of {entry.factoriser}, {shared.shape}, or -1, for each "
            f"row of {entry.name}, {values.shape}"
        )
    for row in np.flatnonzero(rows >= 0):
        values[row] += shared[rows[row]]


def _encoded(entry: SaveEntry, weights: Mapping[str, Array]) -> Iterator[bytes]:
    values = transformed(entry, weights)
    _check_range(entry, values)
    flat = values.ravel()  # in pieces, since a whole table in float64 is many times its export
    starts, dtype = range(0, flat.size, _PIECE), TYPES[entry.dtype]
    pieces = (_scaled(entry, flat[n : n + _PIECE]).astype(dtype).tobytes() for n in starts)
    yield from [compressed(np.frombuffer(b"".join(pieces), dtype))] if entry.compress else pieces


def _scaled(entry: SaveEntry, values: Array) -> Array:
    scaled: Array = values.astype(np.float64) * entry.scale
    if entry.dtype != "f32":
        whole = np.trunc(scaled)
        # Adding a half before cutting would carry 0.49999999999999994 up to 1.
        scaled = whole + np.trunc(2 * (scaled - whole)) if entry.round else whole
    return scaled


def _check_range(entry: SaveEntry, values: Array) -> None:
    ends = np.array([values.min(initial=0), values.max(initial=0)])
    if not np.isfinite(ends).all():
        raise QuantisationError(entry.name, "some values are NaN or infinite")
    if entry.dtype == "f32":
        highest = float(np.finfo(np.float32).max)
        lowest = -highest
    else:
        lowest, highest = np.iinfo(TYPES[entry.dtype]).min, np.iinfo(TYPES[entry.dtype]).max
    scaled = _scaled(entry, ends)
    if (outside := (scaled < lowest) | (scaled > highest)).any():
        worst = max(ends[outside], key=abs)
        raise QuantisationError(
            entry.name,
            f"{worst:g} times {entry.scale:g} is outside {entry.dtype} ({lowest} to {highest}); "
            f"lower the scale, widen the type, or keep it within ±{highest / entry.scale:.5g}",
        )
