"""Turning pieces of positions into the bytes of a file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tensorweld._errors import MissingPackageError

from .._errors import ChessError, DataError
from .positions import FORMATS_WITH_MOVES, Positions
from .readers.base import Reader, have_numba
from .records import Array, words

OUTPUT_FORMATS = ("bulletformat", "text", "viriformat", "binpack")
GAME_OUTPUTS = OUTPUT_FORMATS[2:]
CHUNK = 1 << 20  # a binpack chunk is closed once it has this many bytes

Pieces = Iterable[tuple[Reader, Positions]]
Encode = Callable[[Array, Array, Array, Array], tuple[int, int]]


def check_writable(to: str, readers: Iterable[Reader]) -> None:
    if to not in OUTPUT_FORMATS:
        raise ChessError(f"cannot write {to!r}; choose from {', '.join(OUTPUT_FORMATS)}")
    if to not in GAME_OUTPUTS:
        return
    for reader in readers:
        if reader.format not in FORMATS_WITH_MOVES:
            raise DataError(reader.path, f"{reader.format} does not store moves, which {to} needs")
    if not have_numba():
        raise MissingPackageError(
            f"writing {to} needs numba: install tensorweld's chess extra, "
            "or run `pip install numba`"
        )


def encoded(pieces: Pieces, to: str) -> Iterable[bytes | memoryview]:
    if to == "bulletformat":
        return (positions.records.view(np.uint8).data for _, positions in pieces)
    if to == "text":
        return (positions.to_text().encode() for _, positions in pieces)
    from .native import encoding

    if to == "viriformat":
        cause = "viriformat cannot hold a position whose move is missing or cannot be played"
        return (data.data for data, _ in _games(pieces, encoding.viriformat, cause))
    cause = "binpack cannot hold the castling rights of Chess960"
    return _chunks(_games(pieces, encoding.binpack, cause))


def _games(pieces: Pieces, encode: Encode, refusal: str) -> Iterator[tuple[Array, Array]]:
    """The bytes of each piece, and the offset after each of its games."""
    from .native.encoding import MOST_BYTES

    for reader, positions in pieces:
        out = np.zeros(MOST_BYTES * len(positions), np.uint8)
        ends = np.empty(len(positions), np.int64)
        details = np.ascontiguousarray(positions._details, np.int64)
        games, refused = encode(words(positions.records), details, out, ends)
        if refused >= 0:
            fen = positions[refused : refused + 1].to_text().partition(" |")[0]
            raise DataError(reader.path, f"{refusal}: {fen}")
        yield out[: ends[games - 1]], ends[:games]


def _chunks(games: Iterator[tuple[Array, Array]]) -> Iterator[bytes]:
    def chunk(payload: bytes) -> bytes:
        return b"BINP" + len(payload).to_bytes(4, "little") + payload

    payload = b""
    for data, ends in games:
        start = 0
        while (last := ends.searchsorted(start + CHUNK - len(payload))) < len(ends):
            yield chunk(payload + data[start : ends[last]].tobytes())
            payload, start = b"", ends[last]
        payload += data[start:].tobytes()
    if payload:
        yield chunk(payload)
