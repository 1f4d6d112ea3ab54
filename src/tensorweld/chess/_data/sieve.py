"""Applying the filters, and the user's own functions, to a piece of a file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from .._errors import ChessError
from . import chances
from .filters import FORMATS, Counts, Filter, Filters, Keep, check_format, default_filter, name_of
from .positions import GAME_FORMATS, Positions
from .records import (
    CAPTURE,
    CASTLING,
    CHECK,
    FACTS,
    GUESSED_FILLER,
    ONTO_ENEMY,
    PROMOTION,
    Array,
)
from .rules import NO_RULES, SimpleRules, broken_rules

STOCKFISH_VALUES = 208, 781, 825, 1276, 2538


class Sieve:
    """The built-in filter for each format, and the user's own functions."""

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
            return _simple_rules(self.filters[format], format)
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
        for reason, drop in self._verdicts(positions, seed, done, dropped) if len(dropped) else ():
            dropped |= drop
            if more := int(np.count_nonzero(dropped)) - total:
                counts.dropped[reason] += more
                total += more
        return np.flatnonzero(~dropped) if total else None

    def _verdicts(
        self, positions: Positions, seed: Sequence[int], done: SimpleRules, dropped: Array
    ) -> Iterator[tuple[str, Array]]:
        """`dropped` follows the verdicts as they are given."""
        rules, draws = self.filters[positions.format], 0

        def chance(count: int) -> Array:
            nonlocal draws
            draws += 1
            return np.random.default_rng([*seed, draws - 1]).random(count)

        if done == NO_RULES:
            yield from _simple_drops(_simple_rules(rules, positions.format), positions)
        yield from _other_drops(rules, positions)
        for reason, probability in _random_drops(rules, positions):
            yield reason, chance(len(positions)) < probability
        for function in self.functions:
            keep = np.asarray(function(positions))
            if keep.dtype != bool or keep.shape != (len(positions),):
                raise ChessError(
                    f"the filter {name_of(function)} must return {len(positions)} booleans, one "
                    f"for each position, not {keep.dtype} with shape {keep.shape}"
                )
            yield f"rejected by {name_of(function)}", ~keep
        if rules.piece_count_target is not None:  # last, since it shapes what the others leave
            left, surplus = np.flatnonzero(~dropped), np.zeros_like(dropped)
            aim = rules.piece_count_target, rules.piece_count_scale, rules.piece_count_least
            pieces = positions.piece_count.take(left)
            surplus[left] = chance(len(left)) >= chances.towards_target(pieces, *aim)
            yield "at random, towards the target of piece counts", surplus


def _simple_rules(rules: Filter, format: str) -> SimpleRules:
    flags = (CAPTURE | PROMOTION) * rules.filter_tactical | ONTO_ENEMY * rules.filter_captures
    flags |= CHECK * rules.filter_check | CASTLING * rules.filter_castling
    flags |= GUESSED_FILLER * (rules.filter_guessed_filler and format == "binpack")
    max_eval = NO_RULES.max_eval if rules.max_eval is None else rules.max_eval
    values = rules.filter_filler, rules.min_ply, rules.min_pieces, max_eval, flags
    return SimpleRules(*(math.ceil(min(value, 1 << 31)) for value in values))


def _simple_drops(rules: SimpleRules, positions: Positions) -> Iterator[tuple[str, Array]]:
    """Only the columns that the rules need are asked for, since a format may lack the others."""
    score = positions.score if rules.filler or rules.max_eval < NO_RULES.max_eval else 0
    ply = positions.ply if rules.min_ply else 0
    pieces = positions.piece_count if rules.min_pieces else 0
    facts = positions._row(FACTS, "moves") if rules.flags & ~CHECK else 0
    facts = facts | np.int32(CHECK) * positions.in_check if rules.flags & CHECK else facts
    verdicts = zip(rules.reasons, broken_rules(rules, score, ply, pieces, facts), strict=True)
    return ((reason, drop) for reason, drop in verdicts if drop is not False)


def _other_drops(rules: Filter, positions: Positions) -> Iterator[tuple[str, Array]]:
    if rules.max_eval_incorrectness is not None:
        score, lead = positions.score, positions.result.astype(np.int32) - 1
        error = np.abs(score) * (lead == 0) - score * lead
        yield "score contradicts the result", error > rules.max_eval_incorrectness
    if rules.max_exchange is not None:
        tactical = np.flatnonzero(positions.is_capture | positions.is_promotion)
        winning = np.zeros(len(positions), bool)
        winning[tactical] = positions[tactical].exchange >= rules.max_exchange
        yield f"capture or promotion that wins {rules.max_exchange} or more", winning
    if rules.min_imbalance:
        lead = chances.material(positions, STOCKFISH_VALUES, theirs=-1)
        yield f"material within {rules.min_imbalance} of level", np.abs(lead) < rules.min_imbalance


def _random_drops(rules: Filter, positions: Positions) -> Iterator[tuple[str, Array | float]]:
    """A new rule goes last, as each takes the random numbers of its place here."""
    if rules.random_fen_skip_probability:
        yield "at random", rules.random_fen_skip_probability
    if (by_count := rules.material_count_probabilities) is not None:
        yield "at random, by piece count", np.array(by_count).take(positions.piece_count)
    if rules.wdl_filtered:
        by_ply = rules.wdl_model == "nnue-pytorch"
        model = chances.result_by_ply if by_ply else chances.result_by_material
        yield "at random, by unlikely result", 1 - model(positions)
    if rules.soft_min_ply:
        yield "at random, by early ply", 1 - chances.late_enough(positions.ply, rules.soft_min_ply)
