"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import tensorweld as tw
from tensorweld import Tensor, nn
from tensorweld._frontends.arrays import pieces, widened
from tensorweld._frontends.onnx.operators.table import operator

Direction = Literal["forward", "reverse", "bidirectional"]
Activations = list[Literal["Sigmoid", "Tanh", "Relu", "sigmoid", "tanh", "relu"]] | None
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": nn.sigmoid,
    "tanh": tw.tanh,
    "relu": nn.relu,
}


class _Layer(NamedTuple):
    """What one direction's cell needs. Each activation clips first."""

    direction: int
    weight: Tensor
    bias: Tensor
    activations: Sequence[Callable[[Tensor], Tensor]]


Cell = Callable[[_Layer, Tensor, Sequence[Tensor]], Sequence[Tensor]]


def _gates(x: Tensor, count: int) -> list[Tensor]:
    return pieces(x, -1, [x.shape[-1] // count] * count)


def _run(
    cell: Cell,
    inputs: Sequence[Any],
    firsts: Sequence[Tensor | None],
    names: Sequence[str],
    direction: str,
    layout: int,
    clip: float | None,
) -> tuple[Tensor, ...]:
    x, weights, recurrent, biases, lengths = inputs
    dtype, x = x.dtype, widened(x.swapaxes(0, 1) if layout else x)
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    shape, each = (len(backwards), x.shape[1], recurrent.shape[-1]), len(names) // len(backwards)
    states = [
        tw.zeros(shape, dtype=x.dtype) if y is None else widened(y.swapaxes(0, 1) if layout else y)
        for y in firsts
    ]
    if biases is None:
        biases = tw.zeros((len(backwards), 2 * weights.shape[1]), dtype=x.dtype)

    def activation(name: str) -> Callable[[Tensor], Tensor]:
        return lambda y: _FUNCTIONS[name.lower()](y if clip is None else tw.clip(y, -clip, clip))

    def one_way(number: int) -> tuple[Tensor, ...]:
        first, second = _gates(biases[number], 2)
        layer = _Layer(
            number, recurrent[number], second, [*map(activation, names[number * each :])]
        )

        def step(old: Any, now: tuple[Tensor, Tensor]) -> tuple[Any, Tensor]:
            new = [*cell(layer, now[0], old)]
            if lengths is None:
                return new, new[0]
            going = (now[1] < lengths)[:, None]
            return [tw.where(going, *pair) for pair in zip(new, old, strict=True)], tw.where(
                going, new[0], 0
            )

        rows = nn.linear(x, weights[number], first), tw.arange(x.shape[0])
        last, outputs = tw.scan(step, [y[number] for y in states], rows, reverse=backwards[number])
        if lengths is not None:  # as in onnxruntime, an empty sequence ends in zeros
            last = [tw.where((lengths > 0)[:, None], y, 0) for y in last]
        return outputs, *last

    outputs, *lasts = zip(*map(one_way, range(len(backwards))), strict=True)
    whole = tw.stack(outputs, axis=1)
    results = (
        whole.transpose(2, 0, 1, 3) if layout else whole,
        *(tw.stack(y, axis=layout) for y in lasts),
    )
    return tuple(y.astype(dtype) for y in results)


def _names(given: Sequence[str] | None, usual: list[str], direction: str) -> Sequence[str]:
    count = len(usual) * (2 if direction == "bidirectional" else 1)
    if given and len(given) < count:
        raise tw.GraphError(f"it needs {count} activations, not {given}")
    return (given or usual * 2)[:count]


@operator("RNN")
def plain(
    *inputs: Any,
    direction: Direction,
    activations: Activations = None,
    hidden_size: int = 0,
    layout: int = 0,
    clip: float | None = None,
) -> tuple[Tensor, ...]:
    def cell(layer: _Layer, x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return [layer.activations[0](x + nn.linear(state[0], layer.weight, layer.bias))]

    given, names = [*inputs, None, None, None], _names(activations, ["tanh"], direction)
    return _run(cell, given[:5], given[5:6], names, direction, layout, clip)


@operator("GRU")
def gated(
    *inputs: Any,
    direction: Direction,
    linear_before_reset: int,
    activations: Activations = None,
    hidden_size: int = 0,
    layout: int = 0,
    clip: float | None = None,
) -> tuple[Tensor, ...]:
    def cell(layer: _Layer, x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (hidden,), (gate, squash, *_), given = state, layer.activations, _gates(x, 3)
        own, last = _gates(nn.linear(hidden, layer.weight, layer.bias), 3), -hidden.shape[-1]
        update, reset = gate(given[0] + own[0]), gate(given[1] + own[1])
        if linear_before_reset:
            kept = reset * own[2]
        else:
            kept = nn.linear(reset * hidden, layer.weight[last:], layer.bias[last:])
        return [(1 - update) * squash(given[2] + kept) + update * hidden]

    given, names = [*inputs, None, None, None], _names(activations, ["sigmoid", "tanh"], direction)
    return _run(cell, given[:5], given[5:6], names, direction, layout, clip)


@operator("LSTM")
def long_short(
    *inputs: Any,
    direction: Direction,
    input_forget: Literal[0],
    activations: Activations = None,
    hidden_size: int = 0,
    layout: int = 0,
    clip: float | None = None,
) -> tuple[Tensor, ...]:
    given = [*inputs, *[None] * 5]
    names = _names(activations, ["sigmoid", "tanh", "tanh"], direction)

    def cell(layer: _Layer, x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (hidden, memory), (gate, squash, *_) = state, layer.activations
        enter, leave, forget, fresh = _gates(x + nn.linear(hidden, layer.weight, layer.bias), 4)
        peepholes = None if given[7] is None else _gates(given[7][layer.direction], 3)
        if peepholes:
            enter, forget = enter + peepholes[0] * memory, forget + peepholes[2] * memory
        memory = gate(forget) * memory + gate(enter) * squash(fresh)
        leave = leave + peepholes[1] * memory if peepholes else leave
        return [gate(leave) * _FUNCTIONS[names[3 * layer.direction + 2].lower()](memory), memory]

    return _run(cell, given[:5], given[5:7], names, direction, layout, clip)
