"""Telling the formats apart by content, since their extensions overlap."""

from __future__ import annotations

import os
import re
import stat

import numpy as np

from tensorweld._files import PathLike

from ..._errors import DataError
from ..bitboards import pieces_of, to_record
from ..filters import FORMATS, check_format
from ..marlin import read_marlin
from ..monty import HEADER, read_monty
from ..records import RECORD, columns, from_columns
from ..validity import fault_codes
from . import lines
from .base import Reader
from .fixed import BulletformatReader, MarlinformatReader, decode_marlinformat
from .games import BinpackReader, MontyformatReader, ViriformatReader
from .packed import HEAD, compression_of
from .pgn import PgnReader
from .plain import PlainReader
from .tables import Header
from .text import BookReader, TextReader, first_lines, table_in

READERS: dict[str, type[Reader]] = {
    reader.format: reader
    for reader in (
        BulletformatReader,
        MarlinformatReader,
        ViriformatReader,
        BinpackReader,
        PlainReader,
        TextReader,
        BookReader,
        MontyformatReader,
        PgnReader,
    )
}
OTHER_FILES = {
    b"PK\x03\x04": "it is a zip archive or a spreadsheet; unpack it, or save it as text",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the data with git lfs pull",
}
_PGN_TAG = re.compile(r'\s*+\[\w++\s++"')
_STARTS_WITH_BOARD = re.compile(rf"""(?i:fen\s++)?["']?{lines.BOARD_LIKE.pattern}""")
_EN_PASSANT = [64, *range(16, 24), *range(40, 48)]


def open_reader(path: PathLike, format: str | None = None) -> Reader:
    format = detect_format(path) if format is None else check_format(format)
    return READERS[format](os.fspath(path), _size(path))


def detect_format(path: PathLike) -> str:
    """Which of `FORMATS` the file is in, judged by its first bytes and never by its name."""
    reader = Reader(os.fspath(path), _size(path))
    head = reader.bytes_at(0, HEAD)
    if head.startswith(b"BINP"):
        return "binpack"
    if head[257:263] in (b"ustar\0", b"ustar "):
        raise DataError(path, "it is a tar archive; take the files out of it first")
    if format := _text_format(path, head) or _binary_format(head):
        return format
    reader.glance()
    if kind := compression_of(head):
        raise DataError(path, f"it starts like {kind} data, but is damaged or compressed twice")
    for magic, cause in OTHER_FILES.items():
        if head.startswith(magic):
            raise DataError(path, cause)
    if len(head) < 32:
        raise DataError(path, f"the file is cut: {len(head)} bytes hold no whole position", 0)
    raise DataError(
        path,
        f"it does not start like any of {', '.join(FORMATS)}; "
        "if its start is damaged, name the format to see where",
    )


def _size(path: PathLike) -> int:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise DataError(path, "it is a folder; name the files in it")
    if not stat.S_ISREG(status.st_mode):
        raise DataError(path, "it is a pipe or a device; save the data to a file first")
    if status.st_size == 0:
        raise DataError(path, "the file is empty")
    return status.st_size


def _text_format(path: PathLike, head: bytes) -> str | None:
    first = first_lines(head)
    text = "\n".join(first)
    if sum(text.count(chr(control)) for control in range(9)) > len(text) // 2:
        return None
    tidied = (lines.tidy(line) for line in first if lines.BOARD_LIKE.search(line))
    with_boards = [line for line in tidied if line][:50]
    if any(map(_PGN_TAG.match, first)) and not any(map(_STARTS_WITH_BOARD.match, with_boards)):
        return "pgn"
    if not with_boards and not "".join(first[1:]).strip() and Header.of(first[0]).is_plain:
        raise DataError(path, "the file has a header, but holds no positions")
    votes = [_line_format(line) for line in with_boards]
    format = max(("text", "plain", "book"), key=votes.count) if votes else None
    if format != "plain" and lines.BOARD_LIKE.search(text) and (table := table_in(path, first)):
        return "book" if table.layout.score is None else "text"
    return format


def _line_format(line: str) -> str:
    if re.match(r"(?i)fen\s", line):
        return "plain"
    if line.count("|") >= 2:
        return "text"
    try:
        if lines.score_after_result(lines.split_fen(line)[1]):
            return "text"
        lines.parse_book(line)
    except lines.LineError:
        is_epd = re.search(r"\s[A-Za-z]\w++\s[^|;,\t]*+;$", line[-200:])
        return "text" if re.search(r"[|;,\t]", line) and not is_epd else "book"
    return "book"


def _binary_format(head: bytes) -> str | None:
    data = np.frombuffer(head, np.uint8, min(len(head) // 32, 256) * 32)
    if not len(data):
        return None
    if _starts_as_monty(head):
        return "montyformat"
    as_bullet = fault_codes(data.view(RECORD)) == 0
    boards_sound = decode_marlinformat(data)[1] == 0
    as_marlin = boards_sound & np.isin(data[24::32] & 127, _EN_PASSANT)
    if as_bullet.mean() >= max(as_marlin.mean(), 0.5):
        return "bulletformat"
    if as_marlin[0] and not as_marlin[1:2].any() and _starts_a_game(head):
        return "viriformat"
    if as_marlin.sum() > as_bullet.sum() and (as_marlin[0] or as_marlin.mean() >= 0.5):
        return "marlinformat"
    # Sound boards with bad labels are damaged bulletformat, whose reader can say what is wrong.
    return "bulletformat" if as_bullet.any() or boards_sound.mean() >= 0.5 else None


def _starts_as_monty(head: bytes) -> bool:
    if len(head) < HEADER:
        return False
    black, heavy, minor, diagonal, *rest = np.frombuffer(head[:HEADER] + bytes(5), "<i8")[:, None]
    sound, board, state = read_monty((black, heavy, minor, diagonal), *rest)
    record = from_columns(to_record(board, state[0], 0, state[3]))
    return bool(sound[0] and fault_codes(record)[0] == 0)


def _starts_a_game(head: bytes) -> bool:
    """Whether entries follow the first record: moves from a side's pieces, then a terminator."""
    if len(head) < 36:
        return False
    as_marlin = decode_marlinformat(np.frombuffer(head, np.uint8, len(head) // 32 * 32)[:512])[1]
    if len(as_marlin) > 2 and (as_marlin == 0).mean() > 0.75:  # only the second record is damaged
        return False
    board, side = read_marlin(columns(np.frombuffer(head, RECORD, 1)))[:2]
    moves_own_piece = pieces_of(board, side)[0] >> (head[32] & 63) & 1
    return bool(moves_own_piece or head[32:36] == bytes(4) or head.endswith(bytes(4)))
