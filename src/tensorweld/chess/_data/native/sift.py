"""The filter's simple rules, applied while decoding so that a dropped record is never built.

`filters._simple_drops` defines these rules and their order; a test holds the two together.
"""

from __future__ import annotations

from ..bitboards import Bitboards, Move, in_check, move_facts, to_record
from ..bits import popcount
from ..filters import FILLER_SCORE, SimpleRules
from ..records import CAPTURE, CASTLING, CHECK, PROMOTION, Array
from .compiling import inline, store

# Records, details, and drops by rule: a row of totals and a row for the game being decoded.
Output = tuple[Array, Array, Array]
State = tuple[int, int, int, int]  # the mover's score and result, the ply, the halfmove clock


@inline
def offer(
    out: Output,
    index: int,
    rules: SimpleRules,
    board: Bitboards,
    side: int,
    move: Move,
    state: State,
) -> int:
    """Store the position at `index` or count it as dropped, and return the next free index."""
    records, details, drops = out
    score, result, ply, clock = state
    facts = move_facts(board, side, move)
    if score == FILLER_SCORE and rules.filler:
        rule = 0
    elif 0 <= ply < rules.min_ply:
        rule = 1
    elif popcount(board[0]) < rules.min_pieces:
        rule = 2
    elif abs(score) >= rules.max_eval:
        rule = 3
    elif facts & rules.flags & (CAPTURE | PROMOTION):
        rule = 4
    else:
        facts |= CHECK * in_check(board, side)
        if facts & rules.flags & (CHECK | CASTLING) == 0:
            store(records, details, index, to_record(board, side, score, result), ply, clock, facts)
            return index + 1
        rule = 5 if facts & rules.flags & CHECK else 6
    drops[1, rule] += 1
    return index


@inline
def accept_game(out: Output) -> None:
    """A game's drops count only once it has turned out to be whole."""
    drops = out[2]
    for rule in range(drops.shape[1]):
        drops[0, rule] += drops[1, rule]
        drops[1, rule] = 0
