"""Writing viriformat and binpack. Positions that follow from one another become one game."""

from __future__ import annotations

from ..bitboards import (
    CASTLES,
    EN_PASSANT,
    PROMOTES,
    Bitboards,
    Move,
    from_nibbles,
    kings,
    move_in,
    pawns,
    piece_on,
    pieces_of,
    to_record,
    turned,
    turned_labels,
    unpack_rights,
)
from ..bits import lowest, minus, popcount, signed16
from ..records import BLACK, CLOCK, FACTS, KING, OPENS_GAME, PLY, RIGHTS, ROOK, Array
from ..status import LONGEST_GAME
from .binpack import legal_en_passant
from .compiling import inline, kernel, leading_zeros
from .moves import destinations, is_playable, leapt_over, next_clock, next_rights, play

MOST_BYTES = 40  # for a position, in either format
KINDS = (0, 3, 2, 1)  # viriformat's number for each of ours
CORNERS = 1 | 1 << 7 | 1 << 56 | -1 << 63

# The board as played, the side to move, its move, the castling rooks and the en-passant square.
Position = tuple[Bitboards, int, Move, int, int]


@inline
def _position(records: Array, details: Array, index: int) -> Position:
    side = int(details[FACTS, index] & BLACK != 0)
    board = turned(from_nibbles(records[index, 0], records[index, 1], records[index, 2]), side)
    rights, en_passant = unpack_rights(details[RIGHTS, index])
    origin, target, kind, promoted = move_in(details[FACTS, index])
    if kind == CASTLES and not pieces_of(board, side) >> target & 1:  # written as e1g1
        target = (origin & 56) + 7 * (target > origin)
    return board, side, (origin, target, kind, promoted), rights, en_passant


@inline
def _labels(records: Array, index: int) -> tuple[int, int]:
    return signed16(records[index, 3]), records[index, 3] >> 16 & 255


@inline
def _follows(records: Array, details: Array, index: int, before: Position, now: Position) -> bool:
    """Whether a decoder would arrive at this position, with all its details, by itself."""
    board, side, move, rights, _ = before
    if index == 0 or details[FACTS, index] & OPENS_GAME or not is_playable(board, side, move):
        return False
    return bool(
        play(board, side, move) == now[0]
        and side != now[1]
        and next_rights(board, side, move, rights) == now[3]
        and next_clock(board, side, move, details[CLOCK, index - 1]) == details[CLOCK, index]
        and details[PLY, index - 1] + 1 == details[PLY, index]
        and _labels(records, index - 1)[1] + _labels(records, index)[1] == 2
    )


@inline
def _put(out: Array, at: int, value: int, size: int) -> int:
    """`size` little-endian bytes. Returns the offset after them."""
    for byte in range(size):
        out[at + byte] = value >> 8 * byte & 255
    return at + size


@kernel
def viriformat(records: Array, details: Array, out: Array, ends: Array) -> tuple[int, int]:
    """Fill `out`, which is zeros, and note in `ends` the offset after each game.

    Returns the number of games, and the index of a position that cannot be written, or -1.
    """
    at = games = length = 0
    before = _position(records, details, 0)
    for index in range(len(records)):
        now = board, side, move, rights, en_passant = _position(records, details, index)
        if not is_playable(board, side, move):
            return games, index
        score, result = _labels(records, index)
        score, result = turned_labels(side, score, result)
        if length == LONGEST_GAME - 1 or not _follows(records, details, index, before, now):
            at, games, length = at + 4 * (index > 0), games + 1, 0
            marked = board[0], board[1] & ~rights, board[2], board[3] | rights, board[4]
            for word in to_record(marked, 0, 0, 0)[:3]:
                at = _put(out, at, word, 8)
            at = _put(out, at, side << 7 | (en_passant if en_passant else 64), 1)
            at = _put(out, at, min(details[CLOCK, index], 255), 1)
            at = _put(out, at, min(max(details[PLY, index] // 2 + 1, 0), 0xFFFF), 2)
            at = _put(out, at, result << 16, 4)
        packed = move[0] | move[1] << 6 | max(move[3] - 1, 0) << 12 | KINDS[move[2]] << 14
        at = _put(out, at, packed | score << 16, 4)
        before, length, ends[games - 1] = now, length + 1, at + 4
    return games, -1


@inline
def _put_bits(out: Array, bit: int, value: int, width: int) -> int:
    """Most significant first. Returns the place of the bit after them."""
    for place in range(width):
        out[bit + place >> 3] |= (value >> width - 1 - place & 1) << 7 - (bit + place & 7)
    return bit + width


@inline
def _put_choice(out: Array, bit: int, index: int, choices: int) -> int:
    return _put_bits(out, bit, index, 64 - leading_zeros(max(choices - 1, 0)))


@inline
def _zig(value: int) -> int:
    value = int(signed16(value))
    return value << 1 ^ value >> 63


@inline
def _before(squares: int, square: int) -> int:
    return popcount(squares & minus(1 << square, 1))  # type: ignore[no-any-return]


@inline
def _capturable(board: Bitboards, side: int, square: int) -> int:
    """An en-passant square as binpack has it: a bitboard, and only if the capture is legal."""
    victim = (pawns(board) & pieces_of(board, side ^ 1)) >> (square ^ 8) & 1
    possible = victim and square >> 3 == 5 - 3 * side and not board[0] >> square & 1
    if not possible:
        return 0
    return legal_en_passant(board, side, square)


@inline
def _is_standard(board: Bitboards, rights: int) -> bool:
    for side in range(2):
        home = kings(board) & pieces_of(board, side) == 1 << 56 * side + 4
        if rights & 255 << 56 * side and not home:
            return False
    return rights & ~CORNERS == 0


@inline
def _put_stem(out: Array, bit: int, now: Position, labels: tuple[int, int, int, int]) -> int:
    board, side, (origin, target, kind, promoted), rights, en_passant = now
    score, result, ply, clock = labels
    squares, victim = board[0], _capturable(board, side, en_passant)
    bit = _put_bits(out, bit, squares, 64)
    for index in range(popcount(board[0])):
        square = lowest(squares)
        squares &= minus(squares, 1)
        piece, colour = piece_on(board, square), board[4] >> square & 1
        code = 2 * piece + colour
        if victim >> (square ^ 8) & 1:
            code = 12
        elif piece == ROOK and rights >> square & 1:
            code = 13 + colour
        elif piece == KING and colour & side:
            code = 15
        _put_bits(out, bit + 4 * (index ^ 1), code, 4)
    ply = min(max(ply + 2 * (ply < 0), 0), 0x3FFF)  # a game from move 0 starts at move 1
    move = kind << 14 | origin << 8 | target << 2 | max(promoted - 1, 0)
    for field in (move, _zig(score), _zig(result - 1) << 14 | ply, min(clock, 0xFFFF)):
        _put_bits(out, bit + 128, field, 16)
        bit += 16
    return bit + 128 + 16


@inline
def _put_move(out: Array, bit: int, now: Position, en_passant: int) -> int:
    board, side, (origin, target, kind, promoted), rights, _ = now
    ours, targets = pieces_of(board, side), destinations(board, side, origin, en_passant)
    bit = _put_choice(out, bit, _before(ours, origin), popcount(ours))
    index, count = _before(targets, target), popcount(targets)
    if kind == PROMOTES:
        return _put_choice(out, bit, 4 * index + promoted - 1, 4 * count)
    castles = rights & 255 << 56 * side if piece_on(board, origin) == KING else 0
    index = count + _before(castles, target) if kind == CASTLES else index
    return _put_choice(out, bit, index, count + popcount(castles))


@kernel
def binpack(records: Array, details: Array, out: Array, ends: Array) -> tuple[int, int]:
    """As `viriformat`, for chains without their chunks."""
    bit = chains = length = count_at = last_score = 0
    before = _position(records, details, 0)
    for index in range(len(records)):
        now = board, side, move, rights, _ = _position(records, details, index)
        if not _is_standard(board, rights):
            return chains, index
        score, result = _labels(records, index)
        en_passant = _capturable(board, side, leapt_over(before[0], before[2]))
        allowed = en_passant if move[2] == EN_PASSANT else rights if move[2] == CASTLES else -1
        listed = allowed >> move[1] & 1 and is_playable(board, side, move)
        if listed and length < 0xFFFF and _follows(records, details, index, before, now):
            bit, change = _put_move(out, bit, now, en_passant), _zig(score + last_score)
            while change > 15:
                bit, change = _put_bits(out, bit, 16 | change & 15, 5), change >> 4
            bit, length = _put_bits(out, bit, change, 5), length + 1
            out[count_at], out[count_at + 1] = length >> 8, length & 255
        else:
            labels = score, result, details[PLY, index], details[CLOCK, index]
            bit = _put_stem(out, bit + 7 & ~7, now, labels)
            chains, length, count_at = chains + 1, 0, (bit >> 3) - 2
        before, last_score, ends[chains - 1] = now, score, bit + 7 >> 3
    return chains, -1
