"""Forward pass, backward pass and optimiser, compiled together."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorweld import _ops as ops
from tensorweld._builder.entry import Entry
from tensorweld._builder.graph import Graph
from tensorweld._builder.inputs import Batch, listed
from tensorweld._builder.weights import Weight, checked_values, handed_out
from tensorweld._core import dtypes
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.errors import GraphError, InputError
from tensorweld._graph.node import Node, Type
from tensorweld._runtime import memory
from tensorweld._runtime.plan import Plan
from tensorweld._tensor.tensor import Tensor
from tensorweld._train.rows import Lookup, lookups_in, touched_rows
from tensorweld.optim import AdamW, Optimiser, clip_by_global_norm
from tensorweld.optim._base import is_amount, updated, working_dtype


class _Scalars:
    """The changing numbers of the weights that share their settings. They are inputs."""

    def __init__(self, optimiser: Optimiser, dtype: DType) -> None:
        self.optimiser = optimiser
        names = list(self._at(1, optimiser.lr))
        self._values = np.zeros(len(names), dtype)
        self.tensors = {name: Tensor(ops.parameter(name, Type(dtype, ()))) for name in names}
        self.held = {x._node: self._values[n, ...] for n, x in enumerate(self.tensors.values())}

    def _at(self, step: int, lr: float) -> dict[str, Any]:
        rate = np.float64(lr * self.optimiser.lr_scale)
        return self.optimiser.scalars(np, np.float64(step), rate)

    def set(self, step: int, lr: float) -> None:
        self._values[:] = list(self._at(step, lr).values())


class Trainer:
    """Trains a graph's weights in place. The optimiser is `optim.AdamW()` by default.

    Attributes:
        lr: the learning rate of steps that are given none. Changing it recompiles nothing.
        steps: how many steps have been taken.
    """

    def __init__(self, graph: Graph, optimiser: Optimiser | None = None) -> None:
        optimiser = AdamW() if optimiser is None else optimiser
        if not (isinstance(graph, Graph) and isinstance(optimiser, Optimiser)):
            raise GraphError(
                f"Trainer takes a built Graph and an optimiser, not {graph!r} and {optimiser!r}"
            )
        self.graph, self.optimiser, self.lr, self.steps = graph, optimiser, optimiser.lr, 0
        gradients = graph._derivative.gradients
        if not gradients:
            raise GraphError("the graph has no trainable weights")
        if unknown := [name for name in optimiser.per_tensor if name not in gradients]:
            raise InputError(
                f"per_tensor names {listed(unknown)}, but the trainable weights are "
                f"{listed(gradients)}"
            )
        self._slots: dict[str, dict[str, Array]] = {slot: {} for slot in optimiser.slots}
        self._scalars: dict[tuple[Optimiser, DType], _Scalars] = {}
        self._held: dict[Node, Array] = {}
        self._updates: dict[Node, Node] = {}
        weights = [graph._weights[name] for name in gradients]
        parts = [self._part(weight, gradients[weight.name]) for weight in weights]
        clipped = [Tensor(gradient) for _, gradient in parts]
        if optimiser.clip_norm is not None:
            clipped = clip_by_global_norm(clipped, optimiser.clip_norm)
        for weight, (ids, _), gradient in zip(weights, parts, clipped, strict=True):
            self._add_update(weight, ids, gradient._node)

    def step(self, batch: Batch, lr: float | None = None) -> float:
        """Update the weights in one native call, and return the loss from before the update.

        A batch that is refused leaves the weights and the optimiser's state as they were.
        """
        self._prepare(lr)
        loss = self._step(batch)[0]
        self.steps += 1
        return float(loss)

    def plan(self, batch: Batch | int | None = None) -> Plan:
        """The kernels of `step`. `batch` is as for `Graph.plan`."""
        self._prepare(None)
        return self._step.plan(batch)

    def get_state(self, *, copy: bool = True) -> dict[str, dict[str, Array]]:
        """The optimiser's tensors, as in `state["momentum"]["l0w"]`.

        `copy` is as for `Graph.get_weights`.
        """
        return {
            slot: {name: handed_out(array, copy) for name, array in arrays.items()}
            for slot, arrays in self._slots.items()
        }

    def set_state(self, state: Mapping[str, Mapping[str, Any]], steps: int) -> None:
        """Go on from the `get_state()` and `steps` of an earlier trainer."""
        if not isinstance(steps, numbers.Integral) or steps < 0:
            raise InputError(f"steps must be a whole number from 0 up, not {steps!r}")
        if set(state) != set(self._slots):
            raise InputError(f"the state must hold {listed(self._slots)}, not {listed(state)}")
        checked = {}
        for slot, arrays in self._slots.items():
            shapes = {name: array.shape for name, array in arrays.items()}
            checked[slot] = checked_values(state[slot], shapes, f"{slot} of")
            if missing := [name for name in arrays if name not in checked[slot]]:
                raise InputError(f"the state lacks the {slot} of {listed(missing)}")
        for slot, arrays in checked.items():
            for name, array in arrays.items():
                self._slots[slot][name][...] = array
        self.steps = int(steps)

    def _prepare(self, lr: float | None) -> None:
        lr = self.lr if lr is None else lr
        if not is_amount(lr):
            raise InputError(f"the learning rate must be a finite number, 0 or more, not {lr!r}")
        for scalars in self._scalars.values():
            scalars.set(self.steps + 1, lr)

    @cached_property
    def _step(self) -> Entry:
        graph, (loss, _, rules) = self.graph, self.graph._derivative
        held = graph._held() | self._held
        return Entry(graph._inputs, held, {"loss": loss}, graph._options, self._updates, rules)

    def _hold(self, title: str, shape: tuple[int, ...], dtype: DType) -> Node:
        node = ops.parameter(title, Type(dtype, shape))
        self._held[node] = memory.zeros(shape, dtype, self.graph.device)
        return node

    def _part(self, weight: Weight, gradient: Node) -> tuple[Node | None, Node]:
        """The rows to update, or None for all, and their gradient."""
        sparse = self.optimiser.for_tensor(weight.name).sparse
        if not (sparse and (lookups := self._lookups(weight.name, gradient))):
            return None, gradient
        owners = self._hold(f"row owners of {weight.name}", weight.shape[:1], dtypes.int32)
        ids, gradient, self._updates[owners] = touched_rows(lookups, owners)
        return ids, gradient

    def _add_update(self, weight: Weight, ids: Node | None, gradient: Node) -> None:
        key = optimiser, dtype = self.optimiser.for_tensor(weight.name), working_dtype(weight.dtype)
        if key not in self._scalars:
            self._scalars[key] = _Scalars(optimiser, dtype)
            self._held |= self._scalars[key].held
        state = [weight.node]
        for slot in optimiser.slots:
            state.append(self._hold(f"{slot} of {weight.name}", weight.shape, dtype))
            self._slots[slot][weight.name] = self._held[state[-1]]
        if ids is not None:
            rows = [ops.Gather(masked=True)(table, ids) for table in state]
            pairs = zip(state, _next_values(rows, gradient, self._scalars[key]), strict=True)
            new = [ops.ScatterSet(masked=True)(table, ids, rows) for table, rows in pairs]
        else:
            new = _next_values(state, gradient, self._scalars[key])
        self._updates.update(zip(state, new, strict=True))

    def _lookups(self, name: str, gradient: Node) -> list[Lookup]:
        lookups = lookups_in(gradient)
        if not lookups and self.optimiser.per_tensor.get(name, {}).get("sparse"):
            raise GraphError(
                f"weight {name!r} cannot have sparse updates: the loss must use it only by looking "
                f"up its rows, as in `sparse_input @ weight`"
            )
        return lookups


def _next_values(state: list[Node], gradient: Node, scalars: _Scalars) -> list[Node]:
    """`state` is a weight followed by its slots, and so is the result."""
    optimiser, (weight, *rest) = scalars.optimiser, map(Tensor, state)
    slots = dict(zip(optimiser.slots, rest, strict=True))
    weight, slots = updated(optimiser, weight, Tensor(gradient), slots, scalars.tensors)
    return [weight._node, *(slots[slot]._node for slot in optimiser.slots)]
