"""Work out a network's integer steps from its `forward` and the scales of its save list."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

import tensorweld as tw
from tensorweld._operations import BATCH, Operation

from .._errors import ChessError
from .._networks.board import Board
from .._networks.network import Network
from .._networks.rescaling import Rescaling, marker
from .arithmetic import NoIntegerFormError, Steps, Value
from .description import FORMAT, VERSION, Description, Input, StepType, Stored
from .layout import layout_of
from .programs import Inputs
from .sources import Sources, has_batch, number_in

Choice = Input | None  # the bucket whose part of a layer's outputs is wanted


class Traced(NamedTuple):
    """Without steps there are no `inputs`. With them, an `obstacle` only needs the definition."""

    description: Description
    inputs: Inputs | None


def traced(network: Network, scale: float) -> Traced:
    """`scale` is the evaluation that an output of 1 stands for."""
    board = Board(builder := tw.GraphBuilder())
    marks: dict[Operation, tuple[Operation, Rescaling]] = {}

    def mark(x: tw.Tensor, how: Rescaling) -> tw.Tensor:
        stand_in = builder.dense_input(f"rescaling {len(marks)}", x.shape[1:], x.dtype)
        marks[Operation.of(stand_in)] = Operation.of(x), how
        return stand_in

    token = marker.set(mark)
    try:
        output = network.forward(builder, board)
    finally:
        marker.reset(token)
    shapes = builder.build(outputs={"output": output}, device="reference").weight_shapes
    try:
        layout = layout_of(network.name, network.save_list, shapes)
    except ChessError as error:
        return Traced(Description(FORMAT, VERSION, network.name, obstacle=str(error)), None)
    tracer = _Tracer(Sources(layout, builder, board), marks)
    try:
        tracer.finish(Operation.of(output), scale)
    except NoIntegerFormError as error:
        return Traced(replace(layout, obstacle=str(error)), None)
    sources, steps = tracer.sources, tuple(tracer.steps.made.values())
    whole = replace(layout, steps=steps, obstacle=sources.obstacle, **sources.described)
    return Traced(whole, sources.inputs)


class _Bag(NamedTuple):
    table: Stored
    active: Input


class _Tracer:
    def __init__(
        self, sources: Sources, marks: dict[Operation, tuple[Operation, Rescaling]]
    ) -> None:
        self.sources, self.marks, self.steps = sources, marks, Steps()
        self._values: dict[tuple[Operation, str | None], Value] = {}

    def finish(self, output: Operation, scale: float) -> None:
        last = self.value(output)
        if last.is_real or not (output in self.marks and self.marks[output][1].final):
            last = self.steps.evaluation(last, scale)
        if last.step.type != "i32":
            last = self.steps.of("rescale", [last])
        made = self.steps.made
        made[last.step.name] = replace(made.pop(last.step.name), name="evaluation")

    def value(self, x: Operation, choice: Choice = None) -> Value:
        key = x, choice.name if choice else None
        if key not in self._values:
            if len(x.shape) > 2 or x.shape[:1] != (BATCH,):
                raise NoIntegerFormError(f"{x.name} gives {x.shape}, not a vector for a position")
            self._values[key] = self._chosen(x, choice) if choice else self._value(x, None)
        return self._values[key]

    def _chosen(self, x: Operation, choice: Input) -> Value:
        """A layer computes only its bucket. Anything else is computed whole."""
        if x.name in _PER_BUCKET and not self._accumulated(x):
            return self._value(x, choice)
        every = self.value(x)
        width = every.step.width // choice.size
        return self.steps.of("select", [every], width=width, bucket=choice.name)

    def _value(self, x: Operation, choice: Choice) -> Value:
        if x in self.marks:
            return self._rescaled(*self.marks[x], choice)
        if parts := self._accumulated(x):
            return self._accumulator(parts)
        if x.name == "parameter":
            raise NoIntegerFormError(f"it computes with the input {x.settings['title']!r}")
        if x.name not in _RULES or x.dtype.kind != "f":
            raise NoIntegerFormError(f"an engine's integers have no counterpart of {x.name}")
        return _RULES[x.name](self, x, choice)

    def _rescaled(self, x: Operation, how: Rescaling, choice: Choice) -> Value:
        if how.bits == 64 and (factors := _factors(x)):
            return self.steps.rescaled(self._product(factors, choice, "i64"), how)
        return self.steps.rescaled(self.value(x, choice), how)

    def _accumulated(self, x: Operation) -> list[_Bag | Stored]:
        """The bags and biases of which `x` is the sum, if they have one scale and kind."""
        terms = [*_terms(x)]
        if not (all(_is_bag(y) or _is_bias(y) for y in terms) and any(map(_is_bag, terms))):
            return []
        parts = [self._bag(y) if _is_bag(y) else self.sources.tensor(y) for y in terms]
        tensors = [y.table if isinstance(y, _Bag) else y for y in parts]
        return parts if len({(y.scale, y.type == "f32") for y in tensors}) == 1 else []

    def _bag(self, x: Operation) -> _Bag:
        table, ids = x.inputs[0].inputs
        return _Bag(self.sources.tensor(table), self.sources.active(ids, table.shape[0]))

    def _accumulator(self, parts: list[_Bag | Stored]) -> Value:
        bags = [x for x in parts if isinstance(x, _Bag)]
        tensors = [*(x.table for x in bags), *(x for x in parts if isinstance(x, Stored))]
        first, types = bags[0], {x.type for x in tensors}
        type: StepType = "f64" if "f32" in types else "i32" if "i32" in types else "i16"
        return self.steps.add(
            "accumulate",
            f"{_layer(first.table)}_{first.active.name}",
            type,
            math.prod(first.table.shape[1:]),
            first.table.scale,
            inputs=tuple(x.active.name for x in bags),
            tensors=tuple(x.name for x in tensors),
        )

    def contract(self, x: Operation, choice: Choice) -> Value:
        (rows, matrix), labels = x.inputs, x.settings
        usual = labels["left"] == (0, 1) and labels["right"][:1] == (1,) and labels["out"][0] == 0
        if not usual or has_batch(matrix) or 1 in labels["out"]:
            raise NoIntegerFormError("it has a product that is not activations @ weights")
        weights, value = self.sources.tensor(matrix), self.value(rows)
        if weights.type == "f32":
            value = self.steps.real(value)
        settings = _picking(weights, math.prod(x.shape[1:]), choice)
        return self.steps.of("product", [value], **settings, scale=value.scale * weights.scale)

    def broadcast(self, x: Operation, choice: Choice) -> Value:
        if not _is_bias(x):
            raise NoIntegerFormError("it broadcasts something that is not a weight")
        tensor, width = self.sources.tensor(x), math.prod(x.shape[1:])
        if math.prod(tensor.shape) != width:
            raise NoIntegerFormError(f"it repeats {tensor.name} to fill a width of {width}")
        type: StepType = "f64" if tensor.type == "f32" else "i32"
        settings = _picking(tensor, width, choice)
        settings["stem"] = tensor.name
        return self.steps.add("load", type=type, scale=tensor.scale, **settings)

    def gather(self, x: Operation, choice: Choice) -> Value:
        parts, ids = x.inputs
        if x.settings["shared"] != 1 or math.prod(ids.shape[1:]) != 1 or not has_batch(parts):
            raise NoIntegerFormError("it looks up rows, other than by @ or nn.select")
        whole = parts.inputs[0] if len(parts.shape) > 2 and parts.name == "reshape" else parts
        return self.value(whole, self.sources.bucket(ids, parts.shape[1]))

    def same(self, x: Operation, choice: Choice) -> Value:
        return self.value(x.inputs[0], choice)

    def slice(self, x: Operation, choice: Choice) -> Value:
        if (x.settings["axis"], x.settings["step"]) != (1, 1):
            raise NoIntegerFormError("it slices with a step, or along the batch")
        source = self.value(x.inputs[0])
        return self.steps.of("slice", [source], width=x.shape[1], start=x.settings["start"])

    def concat(self, x: Operation, choice: Choice) -> Value:
        parts = self.steps.alike(x.name, [*map(self.value, x.inputs)])
        return self.steps.of("concat", parts, width=math.prod(x.shape[1:]))

    def sum(self, x: Operation, choice: Choice) -> Value:
        if len(x.inputs[0].shape) > 2:
            raise NoIntegerFormError("its sparse inputs have values other than 1")
        return self.steps.of("sum", [self.value(x.inputs[0])], width=1)

    def add(self, x: Operation, choice: Choice) -> Value:
        first, second = x.inputs
        sign = -1 if x.name == "subtract" else 1
        if (constant := number_in(second)) is not None:
            return self._moved(self.value(first, choice), sign * constant)
        if (constant := number_in(first)) is not None:
            return self._moved(self._times(self.value(second, choice), sign), constant)
        operands = self.steps.alike(x.name, [self.value(y, choice) for y in x.inputs])
        leading = next((y for y in operands if y.step.op != "load"), operands[0])
        op: Any = x.name
        return self.steps.of(op, operands, stem=leading.stem)

    def _moved(self, x: Value, by: float) -> Value:
        return self.steps.of("offset", [x], by=self.steps.number(x, by)) if by else x

    def multiply(self, x: Operation, choice: Choice) -> Value:
        if factors := _factors(x):
            return self._product(factors, choice, "i32")
        first, second = x.inputs[:: -1 if number_in(x.inputs[1]) is None else 1]
        constant = number_in(second)
        if x.name == "power" or not constant or (x.name == "divide" and first != x.inputs[0]):
            raise NoIntegerFormError(f"an engine's integers have no counterpart of this {x.name}")
        factor = 1 / constant if x.name == "divide" else constant
        return self._times(self.value(first, choice), factor)

    def _product(self, factors: list[Operation], choice: Choice, type: StepType) -> Value:
        first, second = values = [self.value(x, choice) for x in factors]
        type = "f64" if first.is_real or second.is_real else type
        return self.steps.of("multiply", values, type=type, scale=first.scale * second.scale)

    def negative(self, x: Operation, choice: Choice) -> Value:
        return self._times(self.value(x.inputs[0], choice), -1)

    def _times(self, x: Value, factor: float) -> Value:
        if not math.isfinite(factor):
            raise NoIntegerFormError(f"it multiplies by {factor}")
        x = x._replace(scale=x.scale / abs(factor))
        return self.steps.of("rescale", [x], times=-1) if factor < 0 else x

    def abs(self, x: Operation, choice: Choice) -> Value:
        return self.steps.of("abs", [self.value(x.inputs[0], choice)])

    def rectify(self, x: Operation, choice: Choice) -> Value:
        return self._clamped(self.value(x.inputs[0], choice), low=0, high=x.settings["limit"])

    def _clamped(self, x: Value, **limits: float | None) -> Value:
        finite = {key: y for key, y in limits.items() if y is not None and math.isfinite(y)}
        return self.steps.of(
            "clamp", [x], **{k: self.steps.number(x, y) for k, y in finite.items()}
        )

    def extreme(self, x: Operation, choice: Choice) -> Value:
        op, operands = _extreme(x)
        first, second = operands[:: -1 if number_in(operands[1]) is None else 1]
        if (limit := number_in(second)) is not None:
            side = "low" if op == "maximum" else "high"
            return self._clamped(self.value(first, choice), **{side: limit})
        return self.steps.of(op, self.steps.alike(op, [self.value(y, choice) for y in operands]))


_RULES: dict[str, Callable[[_Tracer, Operation, Choice], Value]] = {
    **{x: getattr(_Tracer, x) for x in ("contract", "broadcast", "gather", "slice", "concat")},
    **{x: getattr(_Tracer, x) for x in ("sum", "negative", "abs", "rectify")},
    **dict.fromkeys(("reshape", "stop_gradient"), _Tracer.same),
    **dict.fromkeys(("add", "subtract"), _Tracer.add),
    **dict.fromkeys(("multiply", "divide", "power"), _Tracer.multiply),
    **dict.fromkeys(("maximum", "minimum", "where"), _Tracer.extreme),
}
_PER_BUCKET = {"parameter", *_RULES} - {"gather", "slice", "concat", "sum"}


def _terms(x: Operation) -> Iterator[Operation]:
    if x.name == "add":
        yield from (term for operand in x.inputs for term in _terms(operand))
    elif number_in(x) != 0:
        yield x


def _is_bag(x: Operation) -> bool:
    rows = x.inputs[0] if x.name == "sum" and x.settings["axes"] == (1,) else x
    is_lookup = rows != x and rows.name == "gather" and not rows.settings["shared"]
    return is_lookup and rows.settings["masked"] and not has_batch(rows.inputs[0])


def _is_bias(x: Operation) -> bool:
    return x.name == "broadcast" and not has_batch(x.inputs[0]) and number_in(x) is None


def _factors(x: Operation) -> list[Operation]:
    """Those of a product of two activations."""
    if x.name == "power" and number_in(x.inputs[1]) == 2:
        return [x.inputs[0]] * 2
    varying = x.name == "multiply" and all(number_in(y) is None for y in x.inputs)
    return x.inputs if varying else []


def _extreme(x: Operation) -> tuple[Any, list[Operation]]:
    """`clip` is written as choices between the two operands of a comparison."""
    if x.name != "where":
        return x.name, x.inputs
    condition, *options = x.inputs
    if condition.name in ("less", "less_equal") and {*condition.inputs} == {*options}:
        return "minimum" if condition.inputs == options else "maximum", options
    raise NoIntegerFormError("it has a where that is no minimum or maximum")


def _layer(tensor: Stored) -> str:
    return tensor.name.removesuffix("w") or tensor.name


def _picking(tensor: Stored, width: int, choice: Choice) -> dict[str, Any]:
    return {
        "stem": _layer(tensor),
        "tensors": (tensor.name,),
        "width": width // (choice.size if choice else 1),
        "bucket": choice and choice.name,
    }
