"""Recurrent layers, with torch's equations and the names and layouts of its weights."""

from __future__ import annotations

import itertools
from typing import Any, ClassVar

from tensorweld import random
from tensorweld._core import dtypes
from tensorweld._core.errors import InputError, ShapeError
from tensorweld._flags import check_flags
from tensorweld._functional.loops import scan
from tensorweld._tensor.creation import zeros
from tensorweld._tensor.elementwise import tanh
from tensorweld._tensor.manipulation import concat, moveaxis, stack
from tensorweld._tensor.operands import Operand, node_of, promoted
from tensorweld._tensor.tensor import Tensor
from tensorweld.init import Uniform
from tensorweld.nn._activations import sigmoid
from tensorweld.nn._dense import linear
from tensorweld.nn._dropout import Dropout
from tensorweld.nn._module import Module
from tensorweld.nn._parameters import Seed, drawn, float_dtype, generator, whole

State = tuple[Tensor, ...]


class _Recurrent(Module):
    _gates: ClassVar[int]
    _parts: ClassVar[int]  # of the state

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        seed: Seed = None,
        dtype: Any = dtypes.float32,
    ) -> None:
        name = type(self).__name__
        check_flags(name, bias=bias, batch_first=batch_first, bidirectional=bidirectional)
        self.input_size = whole(name, "input_size", input_size)
        self.hidden_size = size = whole(name, "hidden_size", hidden_size)
        self.num_layers = whole(name, "num_layers", num_layers)
        self.batch_first, self.bidirectional = bool(batch_first), bool(bidirectional)
        self.dropout = Dropout(dropout)
        init, numbers = Uniform(-(size**-0.5), size**-0.5), generator(seed)
        dtype, rows = float_dtype(name, dtype), self._gates * size
        for layer, ending in itertools.product(range(self.num_layers), self._endings):
            inputs = size * len(self._endings) if layer else self.input_size
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (rows, inputs),
                "weight_hh": (rows, size),
            }
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
            for kind, shape in shapes.items():
                setattr(self, f"{kind}_l{layer}{ending}", drawn(shape, init, numbers, dtype))

    @property
    def _endings(self) -> list[str]:
        return ["", "_reverse"][: 1 + self.bidirectional]

    def _step(self, state: State, given: Tensor, recurrent: Tensor) -> State:
        """The next state, from the gates' shares of the input and of the last output."""
        raise NotImplementedError

    def _gate(self, gates: Tensor, number: int) -> Tensor:
        return gates[..., number * self.hidden_size : (number + 1) * self.hidden_size]

    def _run(self, x: Operand, state: Any, key: Operand | None) -> tuple[Tensor, State]:
        name = type(self).__name__
        steps = Tensor(promoted(x, vars(self)["weight_ih_l0"])[0])
        if steps.ndim not in (2, 3) or steps.shape[-1] != self.input_size:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ShapeError(
                f"{name}: the input must be [{axes}, {self.input_size}], or lack the batch; "
                f"it is {steps._node.type}"
            )
        time = int(self.batch_first and steps.ndim == 3)
        steps = moveaxis(steps, time, 0)
        firsts, lasts = self._first_states(state, steps), list[State]()
        for layer in range(self.num_layers):
            if layer:
                steps = self.dropout(steps, key=None if key is None else random.fold_in(key, layer))
            outputs = []
            for ending in self._endings:
                first = tuple(part[len(lasts)] for part in firsts)
                last, output = self._layer(f"_l{layer}{ending}", steps, first, bool(ending))
                lasts.append(last)
                outputs.append(output)
            steps = concat(outputs, axis=-1)
        return moveaxis(steps, 0, time), tuple(map(stack, zip(*lasts, strict=True)))

    def _first_states(self, state: Any, steps: Tensor) -> State:
        shape = (self.num_layers * len(self._endings), *steps.shape[1:-1], self.hidden_size)
        if state is None:
            return (zeros(shape, dtype=steps.dtype),) * self._parts
        found = tuple(Tensor(node_of(part, steps.dtype)) for part in state)
        if stray := [part._node.type for part in found if part.shape != shape]:
            raise ShapeError(
                f"{type(self).__name__}: a state is [layers × directions, batch, hidden_size], "
                f"which here is {list(shape)}, not {stray[0]}"
            )
        return found

    def _layer(
        self, ending: str, steps: Tensor, first: State, reverse: bool
    ) -> tuple[State, Tensor]:
        own = vars(self)

        def step(state: State, given: Tensor) -> tuple[State, Tensor]:
            if (bias := own.get("bias_ih" + ending)) is not None:
                given = given + bias
            recurrent = linear(state[0], own["weight_hh" + ending], own.get("bias_hh" + ending))
            state = self._step(state, given, recurrent)
            return state, state[0]

        return scan(step, first, linear(steps, own["weight_ih" + ending]), reverse=reverse)


class LSTM(_Recurrent):
    """Long short-term memory. It takes torch's arguments but `proj_size`, and loads its weights.

    A call takes `[steps, batch, input_size]` and optionally the first `(h, c)`, and gives the last
    layer's `h` at every step and the last `(h, c)`. Dropout between layers needs a `key`.
    """

    _gates, _parts = 4, 2

    def __call__(
        self,
        x: Operand,
        state: tuple[Operand, Operand] | None = None,
        *,
        key: Operand | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise InputError("LSTM: the state must be a pair (h, c)")
        outputs, (h, c) = self._run(x, state, key)
        return outputs, (h, c)

    def _step(self, state: State, given: Tensor, recurrent: Tensor) -> State:
        gates = given + recurrent
        admit, keep, new, show = (self._gate(gates, number) for number in range(4))
        cell = sigmoid(keep) * state[1] + sigmoid(admit) * tanh(new)
        return sigmoid(show) * tanh(cell), cell


class GRU(_Recurrent):
    """Gated recurrent units. It is made and called like `LSTM`, but its state is `h` alone."""

    _gates, _parts = 3, 1

    def __call__(
        self, x: Operand, state: Operand | None = None, *, key: Operand | None = None
    ) -> tuple[Tensor, Tensor]:
        outputs, (h,) = self._run(x, None if state is None else (state,), key)
        return outputs, h

    def _step(self, state: State, given: Tensor, recurrent: Tensor) -> State:
        reset, keep = (sigmoid(self._gate(given, n) + self._gate(recurrent, n)) for n in range(2))
        new = tanh(self._gate(given, 2) + reset * self._gate(recurrent, 2))
        return (new + keep * (state[0] - new),)
