"""The formats with 32 bytes a position: bulletformat and marlinformat."""

from __future__ import annotations

from ..positions import BLACK
from ..records import Array
from ..validity import NIBBLE_BITS
from .bits import deposit, extract, fault_code, inline, kernel, load, signed16
from .board import Board, store, to_record


@kernel
def check_bulletformat(records: Array, codes: Array) -> None:
    for index in range(len(records)):
        record = records[index, 0], records[index, 1], records[index, 2], records[index, 3]
        codes[index] = fault_code(record)


@inline
def _squares_with(bit: int, occupied: int, low: int, high: int) -> int:
    packed = extract(low >> bit, NIBBLE_BITS) | extract(high >> bit, NIBBLE_BITS) << 16
    return deposit(packed, occupied)


@inline
def read_marlin(data: Array, at: int) -> tuple[Board, int, int, int, int, int]:
    """The board, side to move, halfmove clock and ply, and White's score and result."""
    occupied, low, high = load(data, at), load(data, at + 8), load(data, at + 16)
    ones, twos = _squares_with(0, occupied, low, high), _squares_with(1, occupied, low, high)
    fours, black = _squares_with(2, occupied, low, high), _squares_with(3, occupied, low, high)
    castling_rooks = twos & fours & ~ones  # code 6, which must become 3
    board = occupied, ones | castling_rooks, twos, fours ^ castling_rooks, black
    rest = load(data, at + 24)
    side = rest >> 7 & 1
    ply = 2 * ((rest >> 16 & 0xFFFF) - 1) + side
    return board, side, rest >> 8 & 255, ply, signed16(rest >> 32), rest >> 48 & 255


@inline
def for_mover(side: int, score: int, result: int) -> tuple[int, int]:
    return (min(-score, 32_767), 2 - result) if side else (score, result)


@kernel
def decode_marlinformat(data: Array, records: Array, details: Array, codes: Array) -> None:
    for index in range(len(records)):
        board, side, clock, ply, score, result = read_marlin(data, 32 * index)
        score, result = for_mover(side, score, result)
        record = to_record(board, side, score, result)
        store(records, details, index, record, ply, clock, BLACK * side)
        codes[index] = fault_code(record)
