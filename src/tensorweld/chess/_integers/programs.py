"""A network's inputs and buckets as stored data: built-in sets by name, and others as code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import tensorweld as tw
from tensorweld._operations import BATCH, Operation, applied

from .._networks.board import Board
from .._networks.features import FeatureSet, chess768, king_buckets
from .._networks.stockfish import half_king_pieces
from .._networks.threats import pawn_pairs, threats
from .description import Description, Instruction, packed, unpacked

# Their names and settings are part of the description's format.
OPERATIONS = {
    "add", "subtract", "multiply", "negative", "abs", "floor_divide", "remainder", "maximum",
    "minimum", "and", "or", "xor", "not", "shift_left", "shift_right", "count_bits", "less",
    "less_equal", "equal", "not_equal", "where", "cast", "bitcast", "reshape", "broadcast",
    "transpose", "slice", "pad", "concat", "gather", "check_index", "iota", "sum", "max", "min",
}  # fmt: skip
FIELDS = ("piece_count", "king", "their_king", "present", "square", "kind", "theirs", "records")
_KINDS: dict[str, Callable[..., FeatureSet]] = {
    "chess768": chess768,
    "king_buckets": king_buckets,
    "threats": threats,
    "pawn_pairs": pawn_pairs,
    "HalfKAv2_hm": half_king_pieces,
    "joined": lambda parts: reduce(FeatureSet.__add__, map(feature_set, parts)),
}


class Inputs(NamedTuple):
    """A description's inputs as tensors, by name."""

    builder: tw.GraphBuilder
    board: Board
    tensors: dict[str, tw.Tensor]


def feature_set(kind: Mapping[str, Any]) -> FeatureSet:
    return _KINDS[kind["kind"]](**{key: x for key, x in kind.items() if key != "kind"})


def _fields(board: Board) -> dict[str, tw.Tensor]:
    return {x: getattr(board._source if x == "records" else board, x) for x in FIELDS}


class Recorder:
    """Lists the integer operations that lead from the board's fields to some tensors."""

    def __init__(self, board: Board) -> None:
        self._fields = {Operation.of(x): name for name, x in _fields(board).items()}
        self._numbers: dict[Operation, int] = {}
        self.program: list[Instruction] = []

    def obstacle(self, value: Operation) -> str:
        """What keeps `value` from being recorded, if anything."""
        for each in value.history([*self._fields]):
            if each in self._fields:
                continue
            if each.name == "parameter":
                return f"{each.settings['title']!r}, which comes from Python"
            is_known = each.name in OPERATIONS or each.array is not None
            mixes = BATCH in each.shape[1:] or _crosses_batch(each)
            if not is_known or mixes or each.dtype.kind not in "biu":
                return f"{each.name} on {each.dtype}"
        return ""

    def number(self, value: Operation) -> int:
        for each in value.history([*self._fields]):
            if each not in self._numbers:
                self._numbers[each] = len(self.program)
                self.program.append(self._instruction(each))
        return self._numbers[value]

    def _instruction(self, each: Operation) -> Instruction:
        kind = each.dtype.name, each.shape
        if each in self._fields:
            return Instruction("board", *kind, settings={"field": self._fields[each]})
        if (array := each.array) is None:
            inputs = tuple(self._numbers[x] for x in each.inputs)
            return Instruction(each.name, *kind, inputs, each.settings)
        if array.size == 1:
            return Instruction("number", *kind, settings={"value": int(array.item())})
        return Instruction("table", *kind, data=packed(array))


def _crosses_batch(each: Operation) -> bool:
    """Whether one position's result could depend on the others of its batch."""
    settings, has_batch = each.settings, any(BATCH in x.shape for x in each.inputs)
    if each.name == "gather":
        return BATCH in each.inputs[0].shape and not settings["shared"]
    along = settings.get("axis") == 0 or (each.name == "iota" and BATCH in each.shape)
    return (has_batch and BATCH not in each.shape) or (along and BATCH in each.shape)


def inputs_of(description: Description) -> Inputs:
    board = Board(builder := tw.GraphBuilder())
    values, tensors = _replayed(description.program, board), {}
    for given in description.inputs:
        if given.features:
            tensors[given.name] = feature_set(given.features)(board)[given.side == "ntm"].indices
        elif given.value is not None:
            tensors[given.name] = values[given.value]
    return Inputs(builder, board, tensors)


def _replayed(program: Sequence[Instruction], board: Board) -> list[tw.Tensor]:
    values: list[tw.Tensor] = []
    for each in program:
        if each.op == "board":
            value = _fields(board)[each.settings["field"]]
        elif each.op == "number":
            value = tw.full(each.shape, each.settings["value"], dtype=each.type)
        elif each.op == "table":
            value = tw.asarray(unpacked(each.data, each.type).reshape(each.shape))
        elif each.op in OPERATIONS:
            inputs = [values[n] for n in each.inputs]
            value = applied(each.op, each.settings, inputs, board.king.shape[0])
        else:
            raise KeyError(each.op)
        if (value.dtype.name, Operation.of(value).shape) != (each.type, each.shape):
            raise TypeError(f"{each.op} does not give {each.type}{list(each.shape)}")
        values.append(value)
    return values
