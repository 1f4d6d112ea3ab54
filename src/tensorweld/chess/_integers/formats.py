"""Engines' files that are known by their headers."""

from __future__ import annotations

import struct
from dataclasses import replace
from pathlib import Path

from .._data.readers.packed import decompressor_for
from .._errors import DataError
from .._networks import stockfish, threat_network
from .._networks.network import Network

_CBNF_HEADER, _FLAGS, _ZSTD, _HIDDEN, _SPARE, _NAME = 64, 6, 1, 11, 8, 15
_MOST_TEXT = 1 << 20
_MOST_BYTES = 8 << 30


def known_format(path: Path, data: bytes) -> tuple[Network, bytes] | None:
    """The network whose export is these very bytes, and the bytes without zstd."""
    if data.startswith(threat_network.MAGIC):
        return _stormphrax(path, data)
    return (_stockfish(path, data), data) if data.startswith(stockfish.MAGIC) else None


def with_header(network: Network, header: bytes) -> Network:
    return replace(network, save_list=[header, *network.save_list[1:]])


def _stockfish(path: Path, data: bytes) -> Network:
    if len(data) < 12:
        raise DataError(path, f"expected a header of 12 bytes, but found {len(data)}; it is cut")
    architecture, length = struct.unpack_from("<II", data, 4)
    if architecture != stockfish.ARCHITECTURE:
        raise DataError(
            path,
            f"expected Stockfish 15.1's architecture, {stockfish.ARCHITECTURE:#010x}, but found "
            f"{architecture:#010x}; another version's file needs its definition, with --net",
        )
    if length > min(_MOST_TEXT, len(data) - 12):
        raise DataError(path, f"expected {length:,} bytes of text, but found fewer; it is cut", 12)
    return with_header(stockfish.stockfish_network(), stockfish.header(data[12 : 12 + length]))


def _stormphrax(path: Path, data: bytes) -> tuple[Network, bytes]:
    if len(data) < _CBNF_HEADER:
        cause = f"expected a header of {_CBNF_HEADER} bytes, but found {len(data)}; it is cut"
        raise DataError(path, cause)
    header, hidden = bytearray(data[:_CBNF_HEADER]), struct.unpack_from("<H", data, _HIDDEN)[0]
    if not hidden or hidden % 4:
        raise DataError(path, f"expected a width that is a multiple of 4, but found {hidden}")
    network = threat_network.threat_network(hidden=hidden)
    if header[_FLAGS] & _ZSTD:
        header[_FLAGS] ^= _ZSTD
        data = bytes(header) + _expanded(path, data[_CBNF_HEADER:])
    usual = network.save_list[0]
    assert isinstance(usual, bytes)
    # The engine does not look at the spare byte or the name.
    own = usual[:_SPARE] + header[_SPARE : _SPARE + 1] + usual[_SPARE + 1 : _NAME] + header[_NAME:]
    return with_header(network, bytes(own)), data


def _expanded(path: Path, data: bytes) -> bytes:
    make, fault = decompressor_for(str(path), "zstd")
    try:
        return bytes(make().decompress(data, _MOST_BYTES))
    except fault as error:
        raise DataError(path, f"expected zstd after the header: {error}", _CBNF_HEADER) from None
