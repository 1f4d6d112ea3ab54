"""Which positions to train on, and a count of those dropped."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tensorweld._flags import check_flag_fields

from .._errors import ChessError
from .chances import spline
from .positions import Positions
from .records import Array

FORMATS = (
    *("bulletformat", "marlinformat", "viriformat", "binpack", "plain", "text", "book"),
    *("montyformat", "pgn"),
)
_LAST_PLY = 1 << 16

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
    wdl_model: Literal["viriformat", "nnue-pytorch"] = "viriformat"
    """Whose model gives that probability. nnue-pytorch's looks at the ply, not the material."""
    filter_guessed_filler: bool = False
    """In a binpack, drop a score of 0 that follows one beyond ±100 in a decisive game."""
    filter_captures: bool = False
    """Drop if the move lands on an enemy piece. En passant and quiet promotions stay."""
    max_exchange: int | None = None
    """Drop if the move captures or promotes, and its `Positions.exchange` is this or more."""
    min_imbalance: int = 0
    """Drop if neither side leads by this much material, at Stockfish's values (a pawn is 208)."""
    soft_min_ply: int = 0
    """Drop at random before this ply, from 90% at ply 0 downwards on nnue-pytorch's curve."""
    piece_count_target: tuple[float, ...] | None = None
    """Drop at random, towards these 33 relative shares of the positions with 0 to 32 pieces."""
    piece_count_scale: float = 0.5
    """The chance of being kept for a number of pieces that already has its target share."""
    piece_count_least: float | None = None
    """In place of that, the chance for the number that is furthest over its target."""

    def __post_init__(self) -> None:
        check_flag_fields(self)
        for name in ("material_count_probabilities", "piece_count_target"):
            if (by_count := getattr(self, name)) is not None:
                if len(by_count) != 33:
                    raise ChessError(f"{name} needs 33, not {len(by_count)}")
                object.__setattr__(self, name, tuple(map(float, by_count)))
        by_count, target = self.material_count_probabilities or (), self.piece_count_target
        for probability in (self.random_fen_skip_probability, *by_count):
            if not 0 <= probability <= 1:
                raise ChessError(f"a probability must be from 0 to 1, not {probability}")
        for name in ("piece_count_scale", "piece_count_least"):
            if (chance := getattr(self, name)) is not None and not 0 < chance <= 1:
                raise ChessError(f"{name} must be above 0 and at most 1, not {chance}")
        if target and not (min(target) >= 0 and 0 < sum(target) < math.inf):
            raise ChessError("piece_count_target must be finite, never negative and not all zero")
        for name in (
            "min_ply",
            "min_pieces",
            "max_eval",
            "max_eval_incorrectness",
            "min_imbalance",
        ):
            if (getattr(self, name) or 0) < 0:
                raise ChessError(f"{name} must not be negative, but is {getattr(self, name)}")
        if self.soft_min_ply not in range(_LAST_PLY):
            raise ChessError(f"soft_min_ply must be a whole number from 0 to {_LAST_PLY - 1:,}")
        object.__setattr__(self, "soft_min_ply", int(self.soft_min_ply))
        if self.wdl_model not in ("viriformat", "nnue-pytorch"):
            raise ChessError(f"wdl_model is viriformat or nnue-pytorch, not {self.wdl_model!r}")


FILTERS = {
    "nnue-pytorch": Filter(
        filter_filler=True,
        filter_guessed_filler=True,
        filter_check=True,
        filter_captures=True,
        wdl_filtered=True,
        wdl_model="nnue-pytorch",
        soft_min_ply=20,
        piece_count_target=spline([0, 0.4, 1, 1, 0.75]),
        piece_count_least=0.025,
    ),
    "pawnocchio": Filter(
        min_ply=16,
        min_pieces=4,
        max_eval=10_000,
        max_eval_incorrectness=2500,
        filter_tactical=True,
        filter_check=True,
        filter_castling=True,
        random_fen_skip_probability=0.15,
        piece_count_target=tuple(1 - (count - 16) ** 2 / 512 for count in range(33)),
    ),
}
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
_DEFAULTS["pgn"] = _DEFAULTS["viriformat"]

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


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
