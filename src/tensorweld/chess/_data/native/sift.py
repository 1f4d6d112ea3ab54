"""Where the game decoders put each position, unless one of the simple rules drops it."""

from __future__ import annotations

import numpy as np

from ..bitboards import Bitboards, Move, in_check, move_facts, to_record
from ..bits import lowest, popcount
from ..records import CHECK, RIGHTS, Array
from ..rules import NO_RULES, SimpleRules, broken_rules
from .compiling import inline, store

RULES = len(NO_RULES.reasons)

# Records, details, and drops by rule: a row of totals and a row for the game being decoded.
Output = tuple[Array, Array, Array]
# The mover's score and result, the ply, the halfmove clock, further facts, and the packed rights.
State = tuple[int, int, int, int, int, int]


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
    score, result, ply, clock, facts, rights = state
    facts |= move_facts(board, side, move) | CHECK * in_check(board, side)
    verdicts, broken = broken_rules(rules, score, ply, popcount(board[0]), facts), 0
    for rule in range(RULES):
        broken |= verdicts[rule] << rule
    # A dropped record is stored too, and then overwritten: a branch here would be mispredicted.
    drops[1, np.uint64(lowest(broken | 1 << RULES - 1))] += broken != 0
    store(records, details, index, to_record(board, side, score, result), ply, clock, facts)
    details[RIGHTS, np.uint64(index)] = rights
    return index + (broken == 0)


@inline
def accept_game(out: Output) -> None:
    """A game's drops count only once it has turned out to be whole."""
    drops = out[2]
    for rule in range(drops.shape[1]):
        drops[0, rule] += drops[1, rule]
        drops[1, rule] = 0
