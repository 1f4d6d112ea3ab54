"""Name the likely cause of a disagreement, by making the usual mistakes until one reproduces it."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import tensorweld as tw

from .._data.records import Array, piece_count
from .._integers.description import Input, Stored
from .._integers.opening import Opened
from .evaluator import Arrays, Evaluator

_CONVINCING = 0.95  # of the positions, that a mistake must reproduce
_CLOSER = 3  # or else by which it must shrink the differences
_MOST_TURNED = 1 << 25  # elements of a tensor that is tried in other orders
_MOST_BUCKETS = 64


class Suspect(NamedTuple):
    cause: str
    scores: Array
    slack: float = 0  # further, where the mistake's own rounding is unknown


@dataclass(frozen=True)
class Case:
    opened: Opened
    evaluator: Evaluator
    tensors: Mapping[str, tw.Tensor]
    records: Array
    black: Array  # whether Black is to move
    theirs: Array
    slack: Array

    def scores(self, inputs: Arrays, **tensors: tw.Tensor) -> Array:
        last = self.opened.description.steps[-1].name
        return self.evaluator.steps(inputs, {**self.tensors, **tensors}, [last])[last][:, 0]

    def agrees(self, scores: Array, slack: float = 0) -> Array:
        return np.asarray(np.abs(scores - self.theirs) <= self.slack + slack)


def diagnose(case: Case) -> str:
    inputs = case.evaluator.inputs(case.records)
    ours = case.scores(inputs).astype(np.float64)
    makers = _signs, _sides, _mirrors, _buckets, _transpositions, _scales
    closest, least = "", np.abs(ours - case.theirs).mean() / _CLOSER
    before = case.agrees(ours)
    for suspect in (x for make in makers for x in make(case, inputs, ours)):
        fits = case.agrees(suspect.scores, suspect.slack)
        if min(fits.mean(), fits[~before].mean()) >= _CONVINCING:
            return f"{suspect.cause}. That explains {fits.sum():,} of {len(fits):,} positions"
        if (error := np.abs(suspect.scores - case.theirs).mean()) < least:
            closest, least = suspect.cause, error
    if np.abs(ours - case.theirs).max() <= 2 + case.slack.max():
        return "rounding: no difference is over 2. Compare each shift and division with --trace"
    if closest:
        return f"perhaps {closest}. That leaves a mean difference of {least:.1f}"
    return (
        "none of the usual ones. See that the engine loads this very file, as with --option "
        "EvalFile=..., and compare its layers with `tensorweld eval --trace`"
    )


def _signs(case: Case, inputs: Arrays, ours: Array) -> Iterator[Suspect]:
    yield Suspect("the sign: the engine's number is for the other side", -ours)
    cause = "the point of view: the engine's number is not for the side that --eval-side names"
    yield Suspect(cause, np.where(case.black, -ours, ours))


def _pairs(case: Case) -> list[tuple[str, str]]:
    """The lists of inputs that share a table: the side to move's, and the opponent's."""
    users: dict[str, dict[str, None]] = {}
    for step in (x for x in case.opened.description.steps if x.op == "accumulate"):
        for name, table in zip(step.inputs, step.tensors, strict=False):
            users.setdefault(table, {})[name] = None
    found = ([*names] for names in users.values() if len(names) == 2)
    sides = {x.name: x.side == "ntm" for x in case.opened.description.inputs}
    return [*{(a, b) if not sides[a] else (b, a): None for a, b in found}]


def _sides(case: Case, inputs: Arrays, ours: Array) -> Iterator[Suspect]:
    pairs = _pairs(case)
    swapped = case.scores({**inputs, **{a: inputs[b] for x in pairs for a, b in (x, x[::-1])}})
    yield Suspect("sides swapped: the opponent's accumulator goes first", swapped)
    for colour, when in (("White", case.black), ("Black", ~case.black)):
        cause = f"sides swapped: {colour}'s accumulator goes first, and not the side to move's"
        yield Suspect(cause, np.where(when, swapped, ours))


def _mirrors(case: Case, inputs: Arrays, ours: Array) -> Iterator[Suspect]:
    """Where inputs come in planes of 64 squares, a flip changes only the lowest bits."""
    lists = [x for x in case.opened.description.inputs if x.slots and _has_planes(x)]
    later = {second for _, second in _pairs(case)}
    every = np.ones(len(ours), bool)

    def flipped(flip: int, first: Array, second: Array) -> Array:
        changed = dict(inputs)
        for name in (x.name for x in lists):
            chosen = (second if name in later else first)[:, None] & (inputs[name] >= 0)
            changed[name] = np.where(chosen, inputs[name] ^ flip, inputs[name])
        return case.scores(changed)

    right = [case.records[king] & 4 != 0 for king in ("king", "their_king")]
    for words, flip, views in [
        ("left and right differ where a view's king is on files e to h", 7, right),
        ("left and right differ where a view's king is on files a to d", 7, [~x for x in right]),
        ("left and right are the other way round in every view", 7, [every, every]),
        ("Black's view is not turned upside down", 56, [case.black, ~case.black]),
        ("the opponent's view is not turned upside down", 56, [~every, every]),
        ("every view is upside down, as if a8 were square 0", 56, [every, every]),
    ]:
        yield Suspect(f"a mirror missed: {words}", flipped(flip, *views))
    blocks = {x.name: 768 if x.size % 768 == 0 else 704 for x in lists if x.size > 768}
    first = {n: np.where(inputs[n] < 0, -1, inputs[n] % size) for n, size in blocks.items()}
    yield Suspect("the king bucket: the first is always used", case.scores({**inputs, **first}))


def _has_planes(given: Input) -> bool:
    kinds = (None, "chess768", "king_buckets", "HalfKAv2_hm")
    return given.size % 64 == 0 and (given.features or {}).get("kind") in kinds


def _buckets(case: Case, inputs: Arrays, ours: Array) -> Iterator[Suspect]:
    """Whatever the engine's rule is, one of the buckets gives its number."""
    pieces = piece_count(case.records)
    for given in case.opened.description.inputs:
        if given.slots or not 1 < given.size <= _MOST_BUCKETS:
            continue
        own = inputs[given.name]
        each = np.array(
            [case.scores({**inputs, given.name: np.full_like(own, n)}) for n in range(given.size)]
        )
        own, best = own.ravel(), np.abs(each - case.theirs).argmin(axis=0)
        scores = each[best, np.arange(len(best))]
        wrong = ~case.agrees(ours) & case.agrees(scores)
        if wrong.any() and case.agrees(scores).mean() >= _CONVINCING:
            ((count, taken, right), _), *_ = Counter(
                zip(pieces[wrong], best[wrong], own[wrong], strict=True)
            ).most_common(1)
            cause = f"the output bucket: with {count} pieces the engine takes {taken}, not {right}"
            yield Suspect(cause, scores)


def _transpositions(case: Case, inputs: Arrays, ours: Array) -> Iterator[Suspect]:
    description = case.opened.description
    widths = {x.tensors[0]: x.width for x in description.steps if x.op == "product"}
    for tensor in description.tensors:
        values = case.opened.integers[tensor.name]
        if values.ndim != 2 or values.size > _MOST_TURNED or tensor.places:
            continue
        rows, width = len(values), widths.get(tensor.name, values.shape[1])
        sizes = {"inputs": rows, "buckets": values.shape[1] // width, "outputs": width}
        sizes = {axis: size for axis, size in sizes.items() if size > 1}
        flat = _in_file_order(values, tensor)
        for order in itertools.permutations(sizes):
            read = flat.reshape([sizes[axis] for axis in order])
            other = read.transpose([order.index(axis) for axis in sizes]).reshape(values.shape)
            if not np.array_equal(other, values):
                cause = f"a transposed layer: {tensor.name} is read as [{']['.join(order)}]"
                yield Suspect(
                    cause, case.scores(inputs, **case.evaluator.prepared({tensor.name: other}))
                )


def _in_file_order(values: Array, tensor: Stored) -> Array:
    order = np.argsort([-abs(stride) for stride in tensor.strides], kind="stable")
    return values.reshape(tensor.dims).transpose(order).ravel()


def _scales(case: Case, inputs: Arrays, ours: Array) -> Iterator[Suspect]:
    if not ours.std():
        return
    factor = float(ours @ case.theirs / (ours @ ours))
    unit = case.opened.description.steps[-1].scale
    words = f"the engine's numbers are {factor:.4g} times ours, as if 1 were {factor * unit:.4g}"
    if not math.isclose(factor, 0, abs_tol=1e-3) and abs(factor - 1) * np.abs(ours).max() > 2:
        yield Suspect(f"a scale: {words} and not {unit:g}", factor * ours, 1 + abs(factor))
    if abs(offset := float(np.median(case.theirs - ours))) > 2:
        cause = f"the last bias, or its scale: the engine's numbers are ours {offset:+.0f}"
        yield Suspect(cause, ours + offset, 1)
