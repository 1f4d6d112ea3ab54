"""Stockfish's compression of a tensor: a marker, a count of bytes, and signed LEB128."""

from __future__ import annotations

import numpy as np

from .._data.records import Array
from .._errors import ChessError

MARKER = b"COMPRESSED_LEB128"
_HEAD = len(MARKER) + 4
_LONGEST = 5  # bytes of an int32
_PIECE = 1 << 20


def compressed(values: Array) -> bytes:
    pieces = [_encoded(values[start : start + _PIECE]) for start in range(0, len(values), _PIECE)]
    return b"".join([MARKER, sum(map(len, pieces)).to_bytes(4, "little"), *pieces])


def _encoded(values: Array) -> bytes:
    places = np.arange(-(-8 * values.itemsize // 7), dtype=np.int32)
    rest = values.astype(np.int32)[:, None] >> 7 * places
    more = (rest < -64) | (rest > 63)
    used = np.ones_like(more)
    used[:, 1:] = more[:, :-1]
    return bytes(((rest & 127) | more << 7).astype(np.uint8)[used].tobytes())


def expanded(data: bytes, start: int, count: int, dtype: str) -> tuple[bytes, int]:
    """The bytes of the `count` values that begin at `start`, and the offset after them."""
    if data[start : start + len(MARKER)] != MARKER:
        raise ChessError(f"expected {MARKER!r}, but found {data[start : start + len(MARKER)]!r}")
    length = int.from_bytes(data[start + len(MARKER) : start + _HEAD], "little")
    if (end := start + _HEAD + length) > len(data):
        raise ChessError(f"expected {end:,} bytes or more, but found {len(data):,}; it is cut")
    stream, pieces = np.frombuffer(data, np.uint8, length, start + _HEAD), []
    while len(stream):
        values, used = _decoded(stream[:_PIECE], dtype)
        pieces.append(values)
        stream = stream[used:]
    if (found := sum(map(len, pieces))) != count:
        raise ChessError(f"expected {count:,} compressed values, but found {found:,}")
    return b"".join(x.tobytes() for x in pieces), end


def _decoded(stream: Array, dtype: str) -> tuple[Array, int]:
    """The values that end within `stream`, and the bytes that they take."""
    ends = np.flatnonzero(stream < 128)
    lengths = np.diff(ends, prepend=-1)
    if not len(ends) or lengths.max() > _LONGEST:
        raise ChessError("expected compressed numbers, but found one that does not end")
    values = (stream[ends].astype(np.int64) ^ 64) - 64  # the last byte has the sign
    for back in range(1, int(lengths.max())):
        longer = np.flatnonzero(lengths > back)
        values[longer] = values[longer] << 7 | stream[ends[longer] - back] & 127
    if not np.array_equal(narrow := values.astype(dtype), values):
        raise ChessError(f"expected values of {narrow.dtype.name}, but found larger ones")
    return narrow, int(ends[-1]) + 1
