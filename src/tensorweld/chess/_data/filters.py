"""Which positions to train on, and a count of those dropped."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorweld._flags import check_flag_fields

from .._errors import ChessError
from .bitboards import pawns
from .bits import popcount
from .positions import GAME_FORMATS, Positions
from .records import CAPTURE, CASTLING, CHECK, PROMOTION, Array

FORMATS = ("bulletformat", "marlinformat", "viriformat", "binpack", "plain", "text", "book")
FILLER_SCORE = 32_002

Keep = Callable[[Positions], Array]


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Reasons to drop a position, named as in viriformat. `Filter()` drops nothing."""

    filter_filler: bool = False
    """Drop score 32002, which Stockfish's tools store only to keep a chain of moves unbroken."""
    min_ply: int = 0
    """Drop if 0 ≤ ply < this."""
    min_pieces: int = 0
    """Drop if there are fewer pieces, kings included."""
    max_eval: int | None = None
    """Drop if the score's magnitude is this or more."""
    filter_tactical: bool = False
    """Drop if the move captures or promotes."""
    filter_check: bool = False
    """Drop if the side to move is in check."""
    filter_castling: bool = False
    """Drop if the move castles."""
    max_eval_incorrectness: int | None = None
    """Drop if the score is more than this against the winner, or from zero in a draw."""
    random_fen_skip_probability: float = 0.0
    """Drop at random."""
    material_count_probabilities: tuple[float, ...] | None = None
    """Drop at random, with one of 33 probabilities chosen by the number of pieces."""
    wdl_filtered: bool = False
    """Drop at random, with the probability that the score and material give another result."""

    def __post_init__(self) -> None:
        check_flag_fields(self)
        by_count = self.material_count_probabilities
        if by_count is not None:
            if len(by_count) != 33:
                raise ChessError(f"material_count_probabilities needs 33, not {len(by_count)}")
            by_count = tuple(map(float, by_count))
            object.__setattr__(self, "material_count_probabilities", by_count)
        for probability in (self.random_fen_skip_probability, *(by_count or ())):
            if not 0 <= probability <= 1:
                raise ChessError(f"a probability must be from 0 to 1, not {probability}")
        for name in ("min_ply", "min_pieces", "max_eval", "max_eval_incorrectness"):
            if (getattr(self, name) or 0) < 0:
                raise ChessError(f"{name} must not be negative, but is {getattr(self, name)}")


_DEFAULTS = {
    "viriformat": Filter(
        min_ply=16, min_pieces=4, max_eval=31_339, filter_tactical=True, filter_check=True
    ),
    "binpack": Filter(
        filter_filler=True,
        min_ply=16,
        max_eval=10_001,
        filter_tactical=True,
        filter_check=True,
        filter_castling=True,
    ),
    "plain": Filter(filter_filler=True),
}

Filters = Filter | Mapping[str, Filter] | None


def check_format(format: str) -> str:
    if format not in FORMATS:
        raise ChessError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    return format


def default_filter(format: str) -> Filter:
    """The filter that files of `format` get unless another is given."""
    return _DEFAULTS.get(check_format(format), Filter())


@dataclass
class Counts:
    """Sound positions read, those dropped by reason, and faults skipped by cause.

    A position that several rules would drop counts under the first.
    """

    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    bad: Counter[str] = field(default_factory=Counter)

    @property
    def kept(self) -> int:
        """The positions that passed every filter."""
        return self.read - self.dropped.total()

    def copy(self) -> Counts:
        """The counts as they stand now."""
        return Counts(self.read, self.dropped.copy(), self.bad.copy())

    def add(self, other: Counts) -> None:
        """Count what `other` did as well."""
        self.read += other.read
        self.dropped.update(other.dropped)
        self.bad.update(other.bad)

    def __str__(self) -> str:
        lines = [f"{self.read:,} positions read, {self.kept:,} kept"]
        lines += [f"{n:>13,} dropped: {reason}" for reason, n in self.dropped.most_common()]
        lines += [f"{n:>13,} skipped as bad: {cause}" for cause, n in self.bad.most_common()]
        return "\n".join(lines)


class SimpleRules(NamedTuple):
    """The rules that a game decoder can apply itself, as plain integers. These drop nothing."""

    filler: int = 0
    min_ply: int = 0
    min_pieces: int = 0
    max_eval: int = 1 << 16
    flags: int = 0

    @classmethod
    def of(cls, rules: Filter) -> SimpleRules:
        flags = (CAPTURE | PROMOTION) * rules.filter_tactical
        flags |= CHECK * rules.filter_check | CASTLING * rules.filter_castling
        max_eval = cls().max_eval if rules.max_eval is None else rules.max_eval
        values = rules.filter_filler, rules.min_ply, rules.min_pieces, max_eval, flags
        return cls(*(math.ceil(min(value, 1 << 31)) for value in values))

    @property
    def reasons(self) -> tuple[str, ...]:
        return (
            f"filler (score {FILLER_SCORE})",
            f"ply below {self.min_ply}",
            f"fewer than {self.min_pieces} pieces",
            f"score of ±{self.max_eval} or beyond",
            "capture or promotion",
            "in check",
            "castling",
        )


NO_RULES = SimpleRules()


class Sieve:
    """The built-in filter for each format, followed by the user's own functions."""

    def __init__(self, filter: Filters, keep: Keep | Sequence[Keep]) -> None:
        self.functions = [keep] if callable(keep) else list(keep)
        if isinstance(filter, Filter):
            filter = dict.fromkeys(FORMATS, filter)
        elif filter is not None and not isinstance(filter, Mapping):
            raise ChessError("filter takes a Filter, or one by format; pass functions as keep")
        self.filters = {format: default_filter(format) for format in FORMATS}
        self.filters |= {check_format(format): rules for format, rules in (filter or {}).items()}

    def for_decoder(self, format: str) -> SimpleRules:
        """The rules to apply while decoding: none if a user's function must see every position."""
        if format in GAME_FORMATS and not self.functions:
            return SimpleRules.of(self.filters[format])
        return NO_RULES

    def apply(
        self,
        positions: Positions,
        counts: Counts,
        seed: Sequence[int],
        done: SimpleRules = NO_RULES,
    ) -> Array | None:
        """The indices to keep, or None for all. The decoder has applied the rules in `done`."""
        counts.read += len(positions)
        dropped, total = np.zeros(len(positions), bool), 0
        for reason, drop in self._verdicts(positions, seed, done) if len(positions) else ():
            dropped |= drop
            if more := int(np.count_nonzero(dropped)) - total:
                counts.dropped[reason] += more
                total += more
        return np.flatnonzero(~dropped) if total else None

    def _verdicts(
        self, positions: Positions, seed: Sequence[int], done: SimpleRules
    ) -> Iterator[tuple[str, Array]]:
        rules = self.filters[positions.format]
        if done == NO_RULES:
            yield from _simple_drops(SimpleRules.of(rules), positions)
        if rules.max_eval_incorrectness is not None:
            score = positions.score
            error = np.choose(positions.result, [score, np.abs(score), -score])
            yield "score contradicts the result", error > rules.max_eval_incorrectness
        for draw, (reason, probability) in enumerate(_random_drops(rules, positions)):
            yield reason, np.random.default_rng([*seed, draw]).random(len(positions)) < probability
        for function in self.functions:
            keep = np.asarray(function(positions))
            if keep.dtype != bool or keep.shape != (len(positions),):
                raise ChessError(
                    f"the filter {name_of(function)} must return {len(positions)} booleans, one "
                    f"for each position, not {keep.dtype} with shape {keep.shape}"
                )
            yield f"rejected by {name_of(function)}", ~keep


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _simple_drops(rules: SimpleRules, positions: Positions) -> Iterator[tuple[str, Array]]:
    filler, early, empty, extreme, tactical, check, castling = rules.reasons
    if rules.filler:
        yield filler, positions.score == FILLER_SCORE
    if rules.min_ply:
        yield early, (positions.ply >= 0) & (positions.ply < rules.min_ply)
    if rules.min_pieces:
        yield empty, positions.piece_count < rules.min_pieces
    if rules.max_eval < NO_RULES.max_eval:
        yield extreme, np.abs(positions.score) >= rules.max_eval
    if rules.flags & CAPTURE:
        yield tactical, positions.is_capture | positions.is_promotion
    if rules.flags & CHECK:
        yield check, positions.in_check
    if rules.flags & CASTLING:
        yield castling, positions.is_castling


def _random_drops(rules: Filter, positions: Positions) -> Iterator[tuple[str, Array | float]]:
    if rules.random_fen_skip_probability:
        yield "at random", rules.random_fen_skip_probability
    if (by_count := rules.material_count_probabilities) is not None:
        yield "at random, by piece count", np.array(by_count)[positions.piece_count]
    if rules.wdl_filtered:
        yield "at random, by unlikely result", 1 - _probability_of_result(positions)


def _probability_of_result(positions: Positions) -> Array:
    """viriformat's model of the result, given the score and the material left."""
    _, ones, twos, fours, _ = board = positions._bitboards
    worth = (1, pawns(board)), (3, (ones ^ twos) & ~fours), (5, ones & twos), (9, fours & ~ones)
    material = sum(value * popcount(squares) for value, squares in worth)
    x = np.clip(material, 17, 78) / 58
    centre = np.polyval([6.87155862, -39.65226391, 90.68460352, 170.66996364], x)
    spread = 1.5 * np.polyval([-7.19890710, 56.13947185, -139.91091183, 182.81007427], x)
    win, loss = (
        0.5 + 0.5 * np.tanh((score - centre) / spread / 2)
        for score in (positions.score, -positions.score)
    )
    probability: Array = np.choose(positions.result, [loss, np.maximum(1 - win - loss, 0), win])
    return probability
