"""Between an export's bytes and its tensors, by its description."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace

from .._data.records import Array
from .._errors import ChessError, DataError, QuantisationWarning
from .._networks import leb128
from .._networks.export import ALIGNMENT, TYPES, padding
from .description import Description, Run, Stored, unpacked
from .layout import itemsize

_PIECE = 1 << 20


def signed(description: Description, data: bytes) -> Description:
    """For the file that holds `data`, and no other."""
    return replace(description, sha256=hashlib.sha256(data).hexdigest())


def split_file(path: object, data: bytes, description: Description) -> tuple[bytes, bytes]:
    """The file's contents without compression, and the padding that follows them."""
    plain, size = _expanded(path, data, description.compressed), description.size
    for offset, text in description.fixed:
        expected = bytes.fromhex(text)
        if not expected.startswith(found := plain[offset : offset + len(expected)]):
            first = next(
                n for n, pair in enumerate(zip(expected, found, strict=False)) if len({*pair}) > 1
            )
            shown = (x[first : first + 16].hex(" ") for x in (expected, found))
            cause = "expected the bytes {}, but found {}".format(*shown)
            raise DataError(path, f"it is not {description.name}: {cause}", offset + first)
    tail, sizes = plain[size:], f"{size:,} bytes for {description.name}, but found {len(plain):,}"
    if len(plain) < size:
        raise DataError(path, f"expected {sizes}; it is cut, or is another network")
    if len(tail) >= ALIGNMENT or tail not in (padding(len(data) - len(tail)), bytes(len(tail))):
        raise DataError(path, f"expected {sizes}, and the rest is no padding")
    if description.sha256 not in ("", found_sum := hashlib.sha256(data).hexdigest()):
        raise DataError(
            path,
            f"expected the SHA-256 {description.sha256[:12]}… of its description, but found "
            f"{found_sum[:12]}…; it is damaged, or is another export, which --net can open",
        )
    return plain[:size], tail


def _expanded(path: object, data: bytes, runs: Iterable[Run]) -> bytes:
    parts, done, at = [], 0, 0
    for run in runs:
        start = at + run.offset - done
        try:
            values, end = leb128.expanded(data, start, run.count, TYPES[run.type])
        except ChessError as error:
            raise DataError(path, str(error), start) from None
        parts += [data[at:start], values]
        done, at = run.offset + len(values), end
    return b"".join([*parts, data[at:]]) if parts else data


def joined_file(plain: bytes, runs: Iterable[Run]) -> bytes:
    parts, done = [], 0
    for run in runs:
        values = np.frombuffer(plain, TYPES[run.type], run.count, run.offset)
        parts += [plain[done : run.offset], leb128.compressed(values)]
        done = run.offset + values.nbytes
    return b"".join([*parts, plain[done:]]) if parts else plain


def run_of(tensor: Stored) -> Run:
    """The one stretch of the file that holds `tensor`."""
    if tensor.type == "f32":
        raise ChessError(f"only integers can be compressed, and {tensor.name} is f32")
    count, size = math.prod(tensor.shape), itemsize(tensor.type)
    if tensor.places:
        first, span = tensor.offset, int(unpacked(tensor.places, "int64").max())
    else:
        reaches = [(n - 1) * stride for n, stride in zip(tensor.dims, tensor.strides, strict=True)]
        first, span = tensor.offset + sum(x for x in reaches if x < 0), sum(map(abs, reaches))
    if span != size * (count - 1):
        raise ChessError(
            f"{tensor.name} is not one stretch of the file, so it cannot be compressed"
        )
    return Run(first, count, tensor.type)


def _elements(plain: bytes | bytearray, tensor: Stored) -> tuple[Array, Any]:
    """An array on the file's own memory, and the index of the tensor's elements in it."""
    dtype = TYPES[tensor.type]
    if not tensor.places:
        return np.ndarray(tensor.dims, dtype, plain, tensor.offset, tensor.strides), ...
    count = len(plain) - tensor.offset - itemsize(tensor.type) + 1
    return np.ndarray(count, dtype, plain, tensor.offset, 1), unpacked(tensor.places, "int64")


def read_tensor(plain: bytes, tensor: Stored) -> Array:
    """In the shape of its weight."""
    memory, index = _elements(plain, tensor)
    return np.asarray(memory[index]).reshape(tensor.shape)


def write_tensor(plain: bytearray, tensor: Stored, values: Array) -> None:
    memory, index = _elements(plain, tensor)
    memory[index] = values.reshape(-1 if tensor.places else tensor.dims)


def as_floats(values: Array, tensor: Stored) -> Array:
    """The float32 weights whose export is `values` again."""
    whole, floats, is_exact = values.ravel(), np.empty(values.size, np.float32), True
    for start in range(0, values.size, _PIECE):
        exact, part = whole[start : start + _PIECE].astype(np.float64), floats[start:][:_PIECE]
        part[:] = exact / tensor.scale
        if tensor.type != "f32" and not tensor.rounded:  # or cutting would lose one
            short = np.abs(part.astype(np.float64) * tensor.scale) < np.abs(exact)
            part[short] = np.nextafter(part[short], 2 * part[short])
        if tensor.type == "i32":
            error = np.abs(part.astype(np.float64) * tensor.scale - exact).max()
            is_exact &= bool(error < (0.5 if tensor.rounded else 1))
    if not is_exact:
        message = f"{tensor.name} has integers with more digits than float32 keeps"
        warnings.warn(message, QuantisationWarning, stacklevel=2)
    return floats.reshape(values.shape)
