"""Random games from python-chess, written in every format by independent encoders."""

import random
import struct
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

SHARED = Path(__file__).parents[3] / "shared" / "data"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real data files in ../shared/data are absent")
    return SHARED


@pytest.fixture
def write(tmp_path):
    def write(data, name="data"):
        path = tmp_path / name
        if isinstance(data, np.ndarray):
            data = data.tobytes()
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write


@dataclass
class Ply:
    board: object
    move: object
    score: int  # for White
    result: int  # for White: 0, 1 or 2

    @property
    def sign(self):
        return 1 if self.board.turn else -1


def nibbles(board, code):
    codes = [code(square, piece) for square, piece in sorted(board.piece_map().items())]
    return sum(code << 4 * index for index, code in enumerate(codes)).to_bytes(16, "little")


def bulletformat(ply):
    board = ply.board if ply.board.turn else ply.board.mirror()
    pieces = nibbles(board, lambda _, piece: piece.piece_type - 1 + 8 * (not piece.color))
    labels = ply.sign * ply.score, 1 + ply.sign * (ply.result - 1)
    kings = board.king(True), board.king(False) ^ 56
    return struct.pack("<Q16shBBB3x", board.occupied, pieces, *labels, *kings)


def marlinformat(ply):
    board = ply.board

    def code(square, piece):
        return (6 if board.castling_rights >> square & 1 else piece.piece_type - 1) + 8 * (
            not piece.color
        )

    state = 128 * (not board.turn) + (board.ep_square or 64), board.halfmove_clock
    labels = board.fullmove_number, ply.score, ply.result
    return struct.pack("<Q16sBBHhBx", board.occupied, nibbles(board, code), *state, *labels)


def kind_and_target(ply):
    """In binpack's numbering, with castling as the king taking its rook."""
    board, move = ply.board, ply.move
    if board.is_castling(move):
        rook = (move.from_square & 56) + 7 * board.is_kingside_castling(move)
        return 2, move.to_square if board.chess960 else rook
    return 3 if board.is_en_passant(move) else int(bool(move.promotion)), move.to_square


def viriformat(game):
    data = marlinformat(game[0])
    for ply in game:
        kind, target = kind_and_target(ply)
        move = ply.move.from_square | target << 6 | (ply.move.promotion or 2) - 2 << 12
        data += struct.pack("<Hh", move | (0, 3, 2, 1)[kind] << 14, ply.score)
    return data + bytes(4)


def montyformat(game):
    board = game[0].board
    planes = (
        board.occupied_co[False],
        board.rooks | board.queens | board.kings,
        board.knights | board.bishops | board.kings,
        board.pawns | board.bishops | board.queens,
    )
    held, files = 0, [0, 7, 0, 7]
    for rook in (square for square in range(64) if board.castling_rights >> square & 1):
        right = 2 * (rook > 7) + (rook > board.king(rook < 8))
        held, files[right] = held | 8 >> right, rook & 7
    files = files if board.chess960 else [0] * 4
    state = not board.turn, board.ep_square or 0, held, board.halfmove_clock, board.fullmove_number
    data = struct.pack("<4Q4BH5B", *planes, *state, *files, game[0].result)
    for ply in game:
        board, move = ply.board, ply.move
        origin, target, kind = move.from_square, move.to_square, 4 * board.is_capture(move)
        if board.is_castling(move):
            kind = 2 + board.is_queenside_castling(move)
            target = (origin & 56) + (6 if kind == 2 else 2)
        elif move.promotion:
            kind += 6 + move.promotion
        elif board.piece_type_at(origin) == 1:
            kind += board.is_en_passant(move) or abs(origin - target) == 16
        data += struct.pack("<Hh", origin << 10 | target << 4 | kind, ply.score)
    return data + bytes(4)


def zig(value):
    value = (value + 32768) % 65536 - 32768
    return 2 * value if value >= 0 else -2 * value - 1


def choice_bits(index, choices):
    return format(index, f"0{(choices - 1).bit_length()}b") if choices > 1 else ""


def move_bits(ply):
    board, move = ply.board, ply.move
    ours = sorted(s for s, piece in board.piece_map().items() if piece.color == board.turn)
    moves = board.generate_pseudo_legal_moves(1 << move.from_square)
    plain = [m for m in moves if not board.is_castling(m)]
    if not board.has_legal_en_passant():
        plain = [m for m in plain if not board.is_en_passant(m)]
    options = sorted((m.to_square, m.promotion or 0) for m in plain)
    if move.from_square == board.king(board.turn):
        options += [(s, "castle") for s in ours if board.castling_rights >> s & 1]
    kind, target = kind_and_target(ply)
    index = options.index((target, "castle" if kind == 2 else move.promotion or 0))
    return choice_bits(ours.index(move.from_square), len(ours)) + choice_bits(index, len(options))


def binpack(game):
    first, board = game[0], game[0].board

    def code(square, piece):
        if board.has_legal_en_passant() and square == board.ep_square ^ 8:
            return 12
        if board.castling_rights >> square & 1:
            return 14 - piece.color
        return (
            15
            if piece.symbol() == "k" and not board.turn
            else 2 * piece.piece_type - 1 - piece.color
        )

    kind, target = kind_and_target(first)
    move = kind << 14 | first.move.from_square << 8 | target << 2 | (first.move.promotion or 2) - 2
    labels = zig(first.sign * first.score), board.ply() | zig(first.sign * (first.result - 1)) << 14
    counts = board.halfmove_clock, len(game) - 1
    stem = struct.pack(">Q16s5H", board.occupied, nibbles(board, code), move, *labels, *counts)
    bits = ""
    for before, ply in zip(game, game[1:]):  # noqa: B905, RUF007
        bits += move_bits(ply)
        change = zig(ply.sign * ply.score + before.sign * before.score)
        while change > 15:
            bits, change = bits + format(16 | change & 15, "05b"), change >> 4
        bits += format(change, "05b")
    return stem + bytes(int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8))


def chunk(games):
    payload = b"".join(map(binpack, games))
    return b"BINP" + struct.pack("<I", len(payload)) + payload


def plain(ply):
    labels = (
        f"score {ply.sign * ply.score}\nply {ply.board.ply()}\nresult {ply.sign * (ply.result - 1)}"
    )
    return f"fen {ply.board.fen()}\nmove {ply.move.uci()}\n{labels}\ne\n"


def pgn(game, lichess=False):
    """As cutechess writes it, or with Lichess's evaluations of the position after each move."""
    board, result = game[0].board, ("0-1", "1/2-1/2", "1-0")[game[0].result]
    tags = {"Event": "A {test}", "Result": result, "FEN": board.fen()}
    tags |= {"Variant": "fischerandom"} if board.chess960 else {}
    words = []
    for ply in game:
        words += [f"{{ [%eval {ply.score / 100}] [%clk 0:01:00] }}"] * lichess
        words += [f"{ply.board.fullmove_number}{'.' if ply.board.turn else '...'}"]
        words += [ply.board.san(ply.move)]
        words += [f"{{{ply.sign * ply.score / 100:+.2f}/12 0.51s}}"] * (not lichess)
    header = "".join(f'[{name} "{value}"]\n' for name, value in tags.items())
    return f"{header}\n{textwrap.fill(' '.join([*words, result]), break_on_hyphens=False)}\n\n"


class Games:
    def __init__(self, count, chess960):
        # This folder would pass for a package named chess, so ask for a module of the real one.
        chess = pytest.importorskip("chess.polyglot", reason="needs python-chess").chess
        generator = random.Random(count)
        self.games = []
        for number in range(count):
            board = (
                chess.Board.from_chess960_pos(generator.randrange(960))
                if chess960
                else chess.Board()
            )
            game, result, score = [], number % 3, 0
            while len(game) < 150 and (moves := list(board.legal_moves)):
                rare = [
                    m
                    for m in moves
                    if board.is_castling(m) or board.is_en_passant(m) or m.promotion
                ]
                if len(game) < 40:  # leave the kings and rooks at home, so that castling happens
                    moves = [
                        m for m in moves if board.piece_type_at(m.from_square) not in (4, 6)
                    ] or moves
                move = generator.choice(rare if rare and generator.random() < 0.5 else moves)
                wild = generator.choice([-32767, 32002, -32002, 10_000, 10_001, 31_339])
                score = wild if generator.random() < 0.05 else generator.randint(-300, 300)
                game.append(Ply(board.copy(stack=False), move, score, result))
                board.push(move)
            start = generator.choice([0, 0, len(game) // 3, len(game) - 1])
            self.games.append(game[start:])
        self.plies = [ply for game in self.games for ply in game]
        self.expected = b"".join(map(bulletformat, self.plies))

    def encode(self, format):
        plies, games = self.plies, self.games
        lines = {
            "plain": plain,
            "text": lambda p: f"{p.board.fen()} | {p.score} | {p.result / 2}\n",
            "book": lambda p: f"{p.board.fen()} [{p.result / 2}]\n",
        }
        if format in lines:
            return "".join(map(lines[format], plies)).encode()
        if format == "pgn":
            return "".join(pgn(game, number % 2) for number, game in enumerate(games)).encode()
        if format == "binpack":
            return b"".join(chunk(games[at : at + 4]) for at in range(0, len(games), 4))
        if writer := {"viriformat": viriformat, "montyformat": montyformat}.get(format):
            return b"".join(map(writer, games))
        return self.expected if format == "bulletformat" else b"".join(map(marlinformat, plies))


@pytest.fixture(scope="session")
def games():
    return Games(24, chess960=False)


@pytest.fixture(scope="session")
def games960():
    return Games(20, chess960=True)


@pytest.fixture(scope="session")
def encoded(games):
    """The games' bytes in a format, skipping the test if it needs numba and that is absent."""
    cache = {}

    def encoded(format):
        if format in ("viriformat", "binpack", "montyformat"):
            pytest.importorskip("numba")
        if format not in cache:
            cache[format] = games.encode(format)
        return cache[format]

    return encoded
