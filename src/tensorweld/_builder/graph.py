"""A built network: its weights, and the compiled functions of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from tensorweld._builder.entry import Entry
from tensorweld._builder.inputs import Batch, Input
from tensorweld._builder.weights import Store, Weight, handed_out
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import GraphError
from tensorweld._flags import check_flags
from tensorweld._graph.dot import to_dot
from tensorweld._graph.node import Node
from tensorweld._graph.text import to_text
from tensorweld._ops import full_like
from tensorweld._rewrite.optimise import before_gradient
from tensorweld._runtime.executable import Options
from tensorweld._runtime.plan import Plan
from tensorweld._transforms.differentiate import vjp


class Derivative(NamedTuple):
    loss: Node
    gradients: dict[str, Node]  # of the trainable weights
    rules: list[str]


class Graph:
    """A network and its weights. `GraphBuilder.build` makes one.

    A batch is a dict from input names to NumPy arrays with the batch as axis 0. It may leave out
    inputs that a method does not read. Each method compiles on its first call, once for all
    batch sizes.
    """

    def __init__(
        self,
        inputs: Mapping[str, Input],
        weights: Mapping[str, Weight],
        loss: Node | None,
        outputs: Mapping[str, Node],
        options: Options,
        seed: int,
    ) -> None:
        self._inputs, self._weights = dict(inputs), dict(weights)
        self._loss, self._outputs, self._options = loss, dict(outputs), options
        self._seed, self._store = seed, Store(self._weights, seed, options.device)

    @property
    def device(self) -> str:
        """Where it runs."""
        return self._options.device

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every weight, frozen ones included."""
        return {name: weight.shape for name, weight in self._weights.items()}

    def forward(self, batch: Batch) -> dict[str, Array]:
        """The outputs, by name."""
        return dict(zip(self._outputs, self._forward(batch, allow_empty=True), strict=True))

    def loss(self, batch: Batch) -> float:
        """The loss, reduced over the batch."""
        return float(self._evaluate(batch)[0])

    def gradients(self, batch: Batch) -> dict[str, Array]:
        """The gradient of the loss for each trainable weight, by name."""
        return dict(zip(self._derivative.gradients, self._backward(batch), strict=True))

    def get_weights(self, *, copy: bool = True) -> dict[str, Array]:
        """Every weight, by name. Without `copy` they are read-only, and good until they change."""
        check_flags("get_weights", copy=copy)
        return {name: handed_out(self._store[name], copy) for name in self._weights}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Copy in some or all of the weights. If one is refused, none is changed."""
        self._store.assign(weights)

    def plan(self, batch: Batch | int | None = None) -> Plan:
        """The kernels of `forward`, or of `loss` if there are no outputs.

        Its figures are for `batch`, which may be just a size, and is 1,024 by default. Without a
        real batch, `profile` runs on made-up inputs.
        """
        return (self._forward if self._outputs else self._evaluate).plan(batch)

    def dot(self) -> str:
        """The graph as written, in Graphviz's DOT language."""
        return to_dot(self._roots())

    def __deepcopy__(self, memo: object) -> Graph:
        twin = Graph(
            self._inputs, self._weights, self._loss, self._outputs, self._options, self._seed
        )
        twin.set_weights(self.get_weights(copy=False))
        return twin

    def __reduce__(self) -> NoReturn:
        raise GraphError(
            "a Graph cannot be pickled; save get_weights(), and build the graph again to load them"
        )

    def __str__(self) -> str:
        return to_text(self._roots())

    def __repr__(self) -> str:
        return (
            f"<Graph on {self.device}: inputs {list(self._inputs)}, "
            f"weights {list(self._weights)}, outputs {list(self._outputs)}>"
        )

    def _roots(self) -> dict[str, Node]:
        name = "reduced loss" if "loss" in self._outputs else "loss"
        return self._outputs | ({} if self._loss is None else {name: self._loss})

    def _held(self) -> dict[Node, Array]:
        return {weight.node: self._store[name] for name, weight in self._weights.items()}

    def _required_loss(self) -> Node:
        if self._loss is None:
            raise GraphError("this graph has no loss; give one to build")
        return self._loss

    def _move(self, options: Options) -> None:
        """Run with other threads or on another device from now on."""
        if options != self._options:
            self._options = options
            self._store.move(options.device)
            for compiled in ("_forward", "_evaluate", "_backward"):
                vars(self).pop(compiled, None)

    @cached_property
    def _derivative(self) -> Derivative:
        return self._differentiated(self._required_loss())

    def _differentiated(self, loss: Node) -> Derivative:
        roots, rules = [loss], list[str]()
        if self.device != "reference":  # the oracle differentiates the graph as written
            roots, rules = before_gradient(roots)
        trainable = {name: w.node for name, w in self._weights.items() if w.trainable}
        gradients = vjp(roots, [full_like(roots[0], 1)], list(trainable.values()))
        return Derivative(roots[0], dict(zip(trainable, gradients, strict=True)), rules)

    @cached_property
    def _forward(self) -> Entry:
        if not self._outputs:
            raise GraphError("this graph has no outputs; name some with build(outputs={...})")
        return Entry(self._inputs, self._held(), self._outputs, self._options)

    @cached_property
    def _evaluate(self) -> Entry:
        return Entry(self._inputs, self._held(), {"loss": self._required_loss()}, self._options)

    @cached_property
    def _backward(self) -> Entry:
        return Entry(self._inputs, self._held(), self._derivative.gradients, self._options)
