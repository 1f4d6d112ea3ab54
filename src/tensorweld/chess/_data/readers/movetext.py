"""PGN text split into games, and the evaluations that engine matches and Lichess put in comments.

python-chess's own reader says neither where a fault is nor that a game was cut, so only the moves
are left to it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from .lines import RESULTS, LineError, in_plain_characters

MATE = 32_000
_TAG = r'\[[ \t]*+(?P<name>\w++)[ \t]++"(?P<value>(?:[^"\r\n]|"(?![ \t]*+\])){0,1000}+)"[ \t]*+\]'
_TOKEN = re.compile(
    rf"""(?P<tag>{_TAG})
    | (?P<comment> \{{ (?:[^}}\[]++ | \[(?!Event\ ))*+ \}}? | ;[^\r\n]*+ )
    | (?P<bracket>[()])
    | (?P<end> (?:1[-–]0 | 0[-–]1 | 1/2[-–]1/2 | ½[-–]½ | \*) (?![^\s\[\x1a]) )
    | (?<![^\r\n])%[^\r\n]*+ | \d++[.…]++ | [.…!?]++ | \$\d++
    | (?P<word>[^\s{{();$!?\ufeff\x1a]++)""",
    re.VERBOSE,
)
_PAWNS = r"\d{1,9}(?:[.,]\d{1,9})?"
# `+0.31/12 0.5s` and `-M4/20 0.1s`, or OpenBench's `+0.31 12/20 500 12345`.
_OF_MOVER = re.compile(r"[{;]\s*+([+-]?)(?:M(\d{1,9})|(\d{1,9}[.,]\d{1,9}))(?:\s++\d++)?/\d")
_OF_WHITE = re.compile(
    rf"\[%eval\b\s*+(?:(?:#([+-]?)(\d{{1,9}})|([+-]?)({_PAWNS}))(?:,\d++)?\s*+\])?", re.IGNORECASE
)
EVALUATION = re.compile(f"{_OF_MOVER.pattern}|%eval", re.IGNORECASE)


@dataclass
class Game:
    """Places are indices into the text. A score is for the position before the move it is at."""

    start: int
    end: int = 0
    tags: dict[str, str] = field(default_factory=dict)
    moves: list[re.Match[str]] = field(default_factory=list)
    of_mover: dict[int, int] = field(default_factory=dict)
    of_white: dict[int, int] = field(default_factory=dict)
    ending: str | None = None
    is_cut: bool = False  # by the end of the text
    fault: tuple[int, LineError] | None = None

    @property
    def is_scored(self) -> bool:
        return bool(self.of_mover or self.of_white)

    def result(self) -> int | None:
        """For White, or None if the game was not finished."""
        stated = self.ending or "", self.tags.get("result", "")
        keys = ("".join(in_plain_characters(text).split()) for text in stated)
        if len(results := {RESULTS[key] for key in keys if key in RESULTS}) > 1:
            raise LineError("the game's Result tag disagrees with its end", " and ".join(stated))
        return results.pop() if results else None


def split_games(text: str) -> Iterator[Game]:
    """A game that lacks its `ending` runs into the next one's tags, or is the last."""
    game, depth = None, 0
    for token in _TOKEN.finditer(text):
        if (kind := token.lastgroup) is None:
            continue
        if game and kind == "tag" and (game.moves or not game.tags or _repeats(token, game)):
            game.end = token.start()
            yield game
            game = None
        if game is None:
            game, depth = Game(token.start()), 0
        if kind == "tag":
            game.tags[token["name"].lower()] = token["value"].strip()
        elif kind == "bracket":
            depth += 1 if token[0] == "(" else -1
        elif kind == "comment":
            _note_comment(game, token, in_main_line=depth == 0)
        elif depth > 0:
            continue
        elif kind == "word":
            game.moves.append(token)
        else:
            if depth:
                game.fault = token.start(), LineError("the game's brackets do not match", token[0])
            game.ending, game.end = token[0], token.end()
            yield game
            game = None
    if game:
        game.end, game.is_cut = len(text), True
        yield game


def _repeats(tag: re.Match[str], game: Game) -> bool:
    return tag["name"].lower() == "event" and "event" in game.tags


def _note_comment(game: Game, token: re.Match[str], in_main_line: bool) -> None:
    comment = in_plain_characters(token[0])
    if comment[0] == "{" and comment[-1] != "}":
        game.fault = token.start(), LineError("a comment is not closed", comment)
    elif not in_main_line:
        return
    elif game.moves and (match := _OF_MOVER.match(comment)):
        sign, plies, pawns = match.groups()
        game.of_mover[len(game.moves) - 1] = _score(sign, plies and int(plies), pawns)
    elif match := _OF_WHITE.search(comment):
        mate_sign, moves, sign, pawns = match.groups()
        if moves or pawns:
            score = _score(mate_sign or sign, moves and 2 * int(moves), pawns)
            game.of_white[len(game.moves)] = score
        else:
            cause = "an evaluation must be in pawns, as 0.31, or a mate, as #-4"
            game.fault = token.start(), LineError(cause, comment)


def _score(sign: str | None, plies: int | str | None, pawns: str | None) -> int:
    if pawns is None:
        size = MATE - min(int(plies or 0), 500)
    else:
        size = min(round(100 * float(pawns.replace(",", "."))), 32_767)
    return -size if sign == "-" else size
