"""Branches, loops and sequences.

Branches and loops are compiled as such where our control flow can express them. Where shapes
change from one step or branch to the next, Python follows them, and needs the conditions' values.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends import values
from tensorweld._frontends.onnx.graphs import Body, integers, value
from tensorweld._frontends.onnx.operators.table import operator
from tensorweld._frontends.sizes import at_least, greatest

_NOT_UNIFORM = (tw.TraceError, tw.ShapeError, tw.DTypeError, tw.InputError, tw.IndexRangeError)
_ENDLESS = 2**31 - 1  # exporters write such a count, or a larger one, for none
_MOST_UNROLLED = 10_000


@operator("If")
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    if values.at_hand(condition) is None:
        with contextlib.suppress(*_NOT_UNIFORM):
            return tuple(tw.cond(condition.reshape(()), then_branch, else_branch))
    return tuple((then_branch if value(condition).item() else else_branch)())


def _is_true(condition: Tensor) -> bool:
    known = values.at_hand(condition)
    return known is not None and bool(known.all())


@operator("Loop")
def loop(
    limit: Tensor | None, condition: Tensor | None, *carried: Any, body: Body
) -> tuple[Any, ...]:
    with contextlib.suppress(*_NOT_UNIFORM):
        if (results := _compiled(limit, condition, [*carried], body)) is not None:
            return tuple(results)
    going, rows = tw.asarray(True) if condition is None else condition, []
    for number in itertools.count() if limit is None else range(integers(limit)[0]):
        if condition is not None and not value(going).item():
            break
        if number == _MOST_UNROLLED:
            raise tw.GraphError(f"a loop whose shapes change may take {_MOST_UNROLLED:,} steps")
        going, *made = body(tw.asarray(number), going, *carried)
        carried = tuple(made[: len(carried)])
        rows.append(made[len(carried) :])
    if rows:
        return *carried, *map(tw.stack, zip(*rows, strict=True))
    if len(body.graph.outputs) == 1 + len(carried):
        return carried
    unmade = body(tw.asarray(0), going, *carried)[1 + len(carried) :]
    return *carried, *(y[None][:0] for y in unmade)


def _compiled(
    limit: Tensor | None, condition: Tensor | None, carried: list[Any], body: Body
) -> list[Any] | None:
    count, going = (
        len(carried),
        tw.ones(() if condition is None else condition.shape, dtype=tw.bool),
    )
    known = None if limit is None else values.at_hand(limit)
    if (
        known is not None
        and not at_least(known.item(), _ENDLESS)
        and (condition is None or _is_true(condition))
    ):
        may_stop = []

        def step(state: list[Any], number: Tensor) -> tuple[list[Any], list[Any]]:
            again, *made = body(number, going, *state)
            may_stop.append(condition is not None and not _is_true(again))
            return made[:count], made[count:]

        last, rows = tw.scan(step, carried, tw.arange(greatest(known.item(), 0)))
        if not any(may_stop):
            return [*last, *rows]
    if len(body.graph.outputs) > 1 + count:  # how many rows there are depends on data
        return None

    def goes_on(state: list[Any]) -> Tensor:
        within = tw.asarray(True) if limit is None else state[0] < limit.reshape(())
        return within if condition is None else within & state[1]

    def advance(state: list[Any]) -> list[Any]:
        again, *made = body(state[0], going, *state[2:])
        return [state[0] + 1, again.reshape(()), *made]

    start = [tw.asarray(0), (going if condition is None else condition).reshape(()), *carried]
    return tw.while_loop(goes_on, advance, start)[2:]


@operator("Scan", oldest=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    count = len(inputs) - num_scan_inputs

    def step(state: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        made = body(*state, *row)
        return made[:count], made[count:]

    given = itertools.zip_longest(
        inputs[count:], scan_input_axes, scan_input_directions, fillvalue=0
    )
    stacks = [tw.flip(tw.moveaxis(x, axis, 0), axis=[0] * back) for x, axis, back in given]
    last, rows = tw.scan(step, [*inputs[:count]], stacks)
    made = itertools.zip_longest(rows, scan_output_axes, scan_output_directions, fillvalue=0)
    return *last, *(tw.moveaxis(tw.flip(y, axis=[0] * back), 0, axis) for y, axis, back in made)


def _place(sequence: list[Tensor], position: Tensor | None, room: int = 0) -> int:
    (place,) = [len(sequence) + room - 1] if position is None else integers(position)
    if not -len(sequence) <= place < len(sequence) + room:
        raise tw.IndexRangeError(f"a sequence of {len(sequence)} has no position {place}")
    return place + len(sequence) * (place < 0)


@operator("SequenceEmpty", "SequenceConstruct")
def make_sequence(*inputs: Tensor, dtype: Any = None) -> list[Tensor]:
    return [*inputs]


@operator("SequenceAt")
def element(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_place(sequence, position)]


@operator("SequenceInsert")
def insert(sequence: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    place = _place(sequence, position, room=1)
    return [*sequence[:place], x, *sequence[place:]]


@operator("SequenceErase")
def erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    place = _place(sequence, position)
    return [*sequence[:place], *sequence[place + 1 :]]


@operator("SequenceLength")
def length(sequence: list[Tensor]) -> Tensor:
    return tw.asarray(len(sequence))


@operator("ConcatFromSequence")
def join(sequence: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return tw.stack(sequence, axis=axis) if new_axis else tw.concat(sequence, axis=axis)


@operator("SequenceMap")
def map_sequence(*inputs: Any, body: Body) -> tuple[list[Tensor], ...]:
    rows = [
        body(*(x[n] if isinstance(x, list) else x for x in inputs)) for n in range(len(inputs[0]))
    ]
    return tuple([row[n] for row in rows] for n in range(len(body.graph.outputs)))
