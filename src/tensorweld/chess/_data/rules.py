"""The filter's simple rules, which look at one position and draw no random number.

The same source runs on whole columns under NumPy, and inside the game decoders.
"""

from __future__ import annotations

from typing import NamedTuple

from .bits import Word, shared
from .records import CAPTURE, CASTLING, CHECK, GUESSED_FILLER, ONTO_ENEMY, PROMOTION

FILLER_SCORE = 32_002


class SimpleRules(NamedTuple):
    """As plain integers, for the decoders. The defaults drop nothing."""

    filler: int = 0
    min_ply: int = 0
    min_pieces: int = 0
    max_eval: int = 1 << 16
    flags: int = 0  # of the facts that drop a position

    @property
    def reasons(self) -> tuple[str, ...]:
        """For each of `broken_rules`."""
        return (
            f"filler (score {FILLER_SCORE})",
            "probably a filler (score 0)",
            f"ply below {self.min_ply}",
            f"fewer than {self.min_pieces} pieces",
            f"score of ±{self.max_eval} or beyond",
            "capture or promotion",
            "capture",
            "in check",
            "castling",
        )


NO_RULES = SimpleRules()


@shared
def broken_rules(
    rules: SimpleRules, score: Word, ply: Word, pieces: Word, facts: Word
) -> tuple[Word, ...]:
    """For each rule, whether it drops the position."""
    facts = facts & rules.flags
    return (
        (score == FILLER_SCORE) & (rules.filler != 0),
        facts & GUESSED_FILLER != 0,
        (ply >= 0) & (ply < rules.min_ply),
        pieces < rules.min_pieces,
        abs(score) >= rules.max_eval,
        facts & (CAPTURE | PROMOTION) != 0,
        facts & ONTO_ENEMY != 0,
        facts & CHECK != 0,
        facts & CASTLING != 0,
    )
