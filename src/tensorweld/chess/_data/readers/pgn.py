"""PGN whose comments hold evaluations. python-chess plays the moves."""

from __future__ import annotations

import importlib
import re
from collections import Counter
from typing import Any

import numpy as np

from tensorweld._errors import MissingPackageError

from ..._errors import DataError
from ..bitboards import (
    CASTLES,
    EN_PASSANT,
    ORDINARY,
    PROMOTES,
    move_facts,
    pack_rights,
    played_record,
)
from ..positions import Positions
from ..records import OPENS_GAME, Array, from_columns
from ..status import GAME_CAUSES, LONGEST_GAME, SHORT
from ..validity import CAUSES, fault_codes
from .base import Cursor, Piece
from .lines import LineError, in_plain_characters
from .movetext import EVALUATION, Game, split_games
from .text import LineReader

WINDOW, LARGE_WINDOW = 1 << 18, 1 << 23  # bytes; where pieces end is part of a stream's position
MARGIN = 2048  # characters at a window's end, where a tag may have been cut in two
CHESS = re.compile(r"|standard|normal|chess|fromposition|(d?frc|.*960|fischer+andom(chess)?)")
_LINE_END = re.compile(r"\r*+\n|\r")
_COLUMNS = 18

Row = tuple[int, ...]


class PgnReader(LineReader):
    format = "pgn"
    nothing_found = (
        "it is PGN, but no finished game has evaluations such as {+0.31/12} or {[%eval 0.31]}"
    )

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, size)
        try:
            importlib.import_module("chess.pgn")  # a folder named chess has no such module
        except ImportError:
            raise MissingPackageError(
                f"{path} is PGN, and reading that needs python-chess: "
                "install tensorweld's pgn extra, or run `pip install chess`"
            ) from None

    def check_end(self) -> None:
        if self.size <= WINDOW and not EVALUATION.search(self._decode(self.bytes_at(0, WINDOW))):
            raise DataError(self.path, self.nothing_found)
        if self.size > WINDOW:
            tail = self._decode(self.bytes_at((self.size - 4096) // 4 * 4, 8192))
            if (games := list(split_games(tail))) and games[-1].tags and not games[-1].ending:
                raise DataError(self.path, GAME_CAUSES[SHORT], self.size)

    def read(self, cursor: Cursor) -> Piece:
        offset, line = cursor
        text, games, used = self._games_at(offset)
        rows: list[Row] = []
        faults: list[tuple[int, LineError]] = []
        dropped: Counter[str] = Counter()
        for game in games:
            try:
                rows += _rows(game, text, dropped)
            except LineError as fault:
                faults.append((game.fault[0] if game.fault else game.start, fault))
        positions, starts = _positions(rows)
        codes = fault_codes(positions.records)
        impossible = dict(zip(starts[codes != 0].tolist(), codes[codes != 0].tolist(), strict=True))
        faults += [(at, LineError(CAUSES[n], text[at : at + 80])) for at, n in impossible.items()]
        ends = np.array([match.end() for match in _LINE_END.finditer(text)], int)
        piece = Piece(positions[codes == 0], (offset + used, line + len(ends)), dropped=dropped)
        for at, error in sorted(faults, key=lambda placed: placed[0]):
            number = line + int(ends.searchsorted(at, "right"))
            piece.report(DataError(self.path, str(error), line=number), error.cause)
        return piece

    def _games_at(self, offset: int) -> tuple[str, list[Game], int]:
        """The text of the whole games in a window, those games, and the bytes that they take."""
        errors = "surrogateescape" if self._width == 1 else "replace"  # either keeps the length
        for window in (WINDOW, LARGE_WINDOW):
            data = self.bytes_at(offset, window)
            text = (self._mark + data).decode(self.encoding, errors)
            is_last = offset + len(data) == self.size
            games: list[Game] = []
            for game in split_games(text):
                if (game.end > len(text) - MARGIN and not is_last) or (games and game.end > WINDOW):
                    break
                games.append(game)
            else:
                if is_last or not games:
                    return text, games, len(data)
            if games:
                text = text[: games[-1].end]
                return text, games, len(text.encode(self.encoding, errors)) - len(self._mark)
        cause = f"the game that starts here is longer than {LARGE_WINDOW >> 20} MiB"
        game.fault = game.start, LineError(cause, text[game.start : game.start + 80])
        return text, [game], len(data)


def _rows(game: Game, text: str, dropped: Counter[str]) -> list[Row]:
    """A row for each scored position. Raises `LineError`, leaving its place in `game.fault`."""
    if game.fault:
        raise game.fault[1]
    in_first_tag = game.is_cut and text[game.start] == "["
    if not (game.tags or game.is_scored or in_first_tag):  # a title, or a note between games
        return []
    if game.ending is None:
        cause = "the game that starts here does not end with a result"
        cause = GAME_CAUSES[SHORT] if game.is_cut else cause
        raise LineError(cause, text[max(game.end - 60, game.start) : game.end])
    if len(game.moves) >= LONGEST_GAME:
        raise LineError(f"the game has {LONGEST_GAME:,} moves or more", game.moves[0][0])
    variant = re.sub(r"[\s_-]", "", game.tags.get("variant", "").lower())
    result = game.result()
    rows: list[Row] = []
    if not CHESS.fullmatch(variant):
        reason = "in a variant of chess"
    elif result is None:
        reason = "in an unfinished game"
    else:
        reason, rows = "no evaluation", _played(game, result) if game.is_scored else []
    dropped += Counter({reason: len(game.moves) - len(rows)})
    return rows


def _played(game: Game, result: int) -> list[Row]:
    chess: Any = importlib.import_module("chess")
    fen = in_plain_characters(game.tags.get("fen") or chess.STARTING_FEN)
    rows: list[Row] = []
    try:
        board = chess.Board(fen, chess960=True)  # so that castling is the king taking its rook
    except ValueError:
        raise LineError("the game's FEN cannot be read", fen) from None
    for number, word in enumerate(game.moves):
        try:
            move = board.parse_san(in_plain_characters(word[0]))
        except ValueError:
            move = None
        if not move:
            error = LineError("not a legal move", f"{word[0][:20]} in {board.fen()}")
            game.fault = word.start(), error
            raise error
        score = game.of_white.get(number)
        if number in game.of_mover:
            score = game.of_mover[number] * (1 if board.turn else -1)
        if score is not None:
            rows.append((*_state(board, move), score + (1 << 15), result, not rows, game.start))
        board.push(move)
    return rows


def _state(board: Any, move: Any) -> Row:
    kind = PROMOTES if move.promotion else EN_PASSANT if board.is_en_passant(move) else ORDINARY
    return (
        board.occupied,
        board.knights | board.rooks | board.kings,
        board.bishops | board.rooks,
        board.queens | board.kings,
        board.occupied_co[False],
        move.from_square,
        move.to_square,
        CASTLES if board.is_castling(move) else kind,
        (move.promotion or 1) - 1,
        not board.turn,
        min(board.ply(), 1 << 30),
        min(board.halfmove_clock, 1 << 30),
        board.clean_castling_rights(),
        board.ep_square or 0,
    )


def _positions(rows: list[Row]) -> tuple[Positions, Array]:
    """And where the game of each starts."""
    table = np.array(rows, np.uint64).reshape(-1, _COLUMNS).view(np.int64).T.copy()
    board, move = (*table[:5],), (*table[5:9],)
    side, ply, clock, rooks, en_passant, score, result, opens, starts = table[9:]
    records = from_columns(played_record(board, side, score - (1 << 15), result))
    facts = move_facts(board, side, move) | OPENS_GAME * opens
    details = np.array([ply, clock, facts, pack_rights(rooks, en_passant)], np.int32)
    return Positions(records, "pgn", details), starts
