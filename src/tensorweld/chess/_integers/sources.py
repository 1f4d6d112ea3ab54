"""What a network's arithmetic starts from: saved tensors, constants, active inputs and buckets."""

from __future__ import annotations

import itertools
import math

import numpy as np
from msgspec.structs import replace

import tensorweld as tw
from tensorweld._operations import BATCH, Operation

from .._networks.board import Board
from .arithmetic import NoIntegerFormError
from .description import Description, Input, Stored, unpacked
from .programs import Inputs, Recorder

_VIEWS = ("broadcast", "reshape", "stop_gradient")


def number_in(value: Operation) -> float | None:
    """The one constant that fills `value`."""
    while value.name in _VIEWS:
        value = value.inputs[0]
    return float(x.item()) if (x := value.array) is not None and x.size == 1 else None


def has_batch(value: Operation) -> bool:
    return BATCH in value.shape


class Sources:
    def __init__(self, layout: Description, builder: tw.GraphBuilder, board: Board) -> None:
        self._saved = {x.name: x for x in layout.tensors}
        self._tensors: dict[Operation, Stored] = {}
        self._recorder, self._known = Recorder(board), dict[Operation, Input]()
        self.inputs = Inputs(builder, board, {})
        self.obstacle = ""  # that keeps some input out of the description

    @property
    def described(self) -> dict[str, object]:
        return {"inputs": (*self._known.values(),), "program": (*self._recorder.program,)}

    def tensor(self, value: Operation) -> Stored:
        """The saved tensor that `value` is, with its factoriser if it has one."""
        while value.name in _VIEWS and _same_elements(value, value.inputs[0]):
            value = value.inputs[0]
        if value not in self._tensors:
            self._tensors[value] = self._tensor(value)
        return self._tensors[value]

    def _tensor(self, value: Operation) -> Stored:
        names = [x.settings["title"] for x in value.history() if x.name == "parameter"]
        if not names:
            raise NoIntegerFormError("it computes with an array that is no saved weight")
        shared = {x.factoriser for x in self._saved.values()}
        if missing := [x for x in names if x not in self._saved and x not in shared]:
            raise NoIntegerFormError(f"the save list lacks {missing[0]}")
        for part in value.inputs if value.name == "add" else [value]:
            tensor = self._saved.get(part.settings["title"]) if part.name == "parameter" else None
            if tensor and {*names} == {tensor.name, tensor.factoriser or tensor.name}:
                if tensor.factoriser:
                    self._check_factoriser(tensor, *(x for x in value.inputs if x != part))
                if tensor.factoriser or part == value:
                    return tensor
        raise NoIntegerFormError(
            f"it applies {value.name} to {' and '.join(names)}, and so differs from what is saved"
        )

    def _check_factoriser(self, tensor: Stored, added: Operation) -> None:
        assert tensor.factoriser
        graph = self.inputs.builder.build(outputs={"added": added.tensor}, device="reference")
        shape = graph.weight_shapes[tensor.factoriser]
        shared = np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)
        graph.set_weights({tensor.factoriser: shared})
        rows = np.arange(tensor.shape[0]) % len(shared)
        rows = unpacked(tensor.factors, "int32") if tensor.factors else rows
        expected = np.concatenate([shared, np.zeros_like(shared[:1])])[rows]
        if not np.array_equal(graph.forward({})["added"], expected):
            raise NoIntegerFormError(
                f"it adds {tensor.factoriser} to {tensor.name} otherwise than the save list does"
            )

    def active(self, ids: Operation, size: int) -> Input:
        if len(ids.shape) != 2 or ids.shape[0] != BATCH:
            raise NoIntegerFormError(f"a list of inputs has the shape {ids.shape}")
        for made, kind, side in self.inputs.board._source.listed:
            if Operation.of(made) == ids:
                given = Input(side, size, ids.shape[1], side, kind)
                return self._registered(ids, given)
        return self._registered(ids, Input("inputs", size, ids.shape[1]))

    def bucket(self, ids: Operation, count: int) -> Input:
        return self._registered(ids, Input("bucket", count))

    def _registered(self, ids: Operation, given: Input) -> Input:
        if ids not in self._known:
            taken = self.inputs.tensors
            names = itertools.chain([given.name], (f"{given.name}{n}" for n in itertools.count(2)))
            given = replace(given, name=next(x for x in names if x not in taken))
            if not given.features and (obstacle := self._recorder.obstacle(ids)):
                self.obstacle = f"its input {given.name} is computed with {obstacle}"
            elif not given.features:
                given = replace(given, value=self._recorder.number(ids))
            self._known[ids], taken[given.name] = given, ids.tensor
        return self._known[ids]


def _same_elements(view: Operation, source: Operation) -> bool:
    """Whether it only repeats `source` for each position, or adds and drops axes of size 1."""
    return [n for n in view.shape if n > 1] == [n for n in source.shape if n > 1]
