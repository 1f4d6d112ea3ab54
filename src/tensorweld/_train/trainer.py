"""Forward pass, backward pass and optimiser, compiled together."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorweld import _ops as ops
from tensorweld._builder.entry import Entry
from tensorweld._builder.graph import Graph
from tensorweld._builder.inputs import Batch, listed
from tensorweld._builder.weights import Weight, checked_values, handed_out
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array, DType, working_dtype
from tensorweld._core.errors import GraphError, InputError, TensorweldError
from tensorweld._core.overwrites import BEGUN, begun_since
from tensorweld._flags import check_flags
from tensorweld._graph.node import Node, Type
from tensorweld._runtime import memory
from tensorweld._runtime.executable import search_seconds
from tensorweld._runtime.plan import Plan
from tensorweld._tensor.tensor import Tensor
from tensorweld._train.parallel import Exchange, settings_of
from tensorweld._train.ranks import Ranks
from tensorweld.optim import AdamW, Optimiser
from tensorweld.optim._base import checked_rate
from tensorweld.optim._driver import Gradient, advanced, check_names, sparse_lookups, to_apply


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

    With `comm`, an mpi4py communicator, its ranks share each batch. They all make the trainer and
    take each step, and they all have the weights and state of rank 0.

    Attributes:
        lr: the learning rate of steps that are given none. Changing it recompiles nothing.
        ranks: the `Ranks` of `comm`.
        steps: how many steps have been taken.
    """

    def __init__(
        self, graph: Graph, optimiser: Optimiser | None = None, *, comm: Any = None
    ) -> None:
        optimiser = AdamW() if optimiser is None else optimiser
        if not (isinstance(graph, Graph) and isinstance(optimiser, Optimiser)):
            raise GraphError(
                f"Trainer takes a built Graph and an optimiser, not {graph!r} and {optimiser!r}"
            )
        self.graph, self.optimiser, self.lr, self.steps = graph, optimiser, optimiser.lr, 0
        self.ranks, self._exchange = Ranks(comm), None
        if self.ranks.size > 1:
            self._exchange = Exchange(graph, self.ranks, {"the optimiser": settings_of(optimiser)})
        gradients = (self._exchange.derivative if self._exchange else graph._derivative).gradients
        if not gradients:
            raise GraphError("the graph has no trainable weights")
        check_names(optimiser, gradients)
        self._slots: dict[str, dict[str, Array]] = {slot: {} for slot in optimiser.slots}
        self._scalars: dict[tuple[Optimiser, DType], _Scalars] = {}
        self._held: dict[Node, Array] = {}
        self._updates: dict[Node, Node] = {}
        self._stepping: int | None = None  # the thread that is inside a step
        weights = {name: graph._weights[name] for name in gradients}
        parts = {name: self._part(weight, gradients[name]) for name, weight in weights.items()}
        states = {name: self._state(weight) for name, weight in weights.items()}
        new = advanced(optimiser, states, parts, lambda *key: self._scalars[key].tensors)
        for name, state in states.items():
            self._updates.update(zip(state, new[name], strict=True))
        if self._exchange:
            self._held |= self._exchange.allocate()
            self._follow_first_rank(self._exchange)

    def step(self, batch: Batch, lr: float | None = None) -> float:
        """Update the weights in one native call, and return the loss from before the update.

        A batch that is refused leaves the weights and the optimiser's state as they were.
        Ctrl-C leaves them, and `steps`, as before the step or as after it.
        With `comm`, every rank passes the same whole batch, and computes its share of it.
        """
        if self._exchange:
            return self._shared_step(self._exchange, batch, lr, None, whole=True)
        self._prepare(lr)
        return float(self._counted_step(batch)[0])

    def step_share(self, share: Batch, lr: float | None = None, total: int | None = None) -> float:
        """`step` on the batch that the ranks' shares make together. Some may be empty.

        `total`, the size of that batch, saves a message. Give it on every rank or on none.
        """
        if self._exchange:
            return self._shared_step(self._exchange, share, lr, total, whole=False)
        return self.step(share, lr)

    def plan(self, batch: Batch | int | None = None) -> Plan:
        """The kernels of `step`, or with `comm` those before the all-reduce.

        `batch` is as for `Graph.plan`.
        """
        self._prepare(None)
        return self._main.plan(batch)

    def tune(self, batch: Batch, seconds: bool | float = True) -> None:
        """Search for a faster schedule of `step`, and use it. No weight is changed.

        True is 30 seconds. The result is kept on disk. With `comm`, every rank calls this with the
        same whole batch, and they all take the schedule of rank 0.
        """
        if not (budget := search_seconds(seconds)):
            return
        self._prepare(None)
        search = self._exchange.tune if self._exchange else self._step.tune
        self.ranks._told(lambda: (search(batch, budget), None))
        if self._exchange:
            self.set_choices(self.ranks.on_first(self.get_choices))

    def get_choices(self) -> str:
        """All that the compiler chose about the schedule of `step`, as JSON.

        Schedules add in different orders, so store it with the state to repeat a run's bits. Its
        "searched" tells whether a search made it.
        """
        return self._main.runner.choices()

    def set_choices(self, choices: str) -> bool:
        """Use the schedule of an earlier `get_choices()`. With `comm`, every rank calls this.

        Returns False, and changes nothing, if it no longer applies: the graph, the optimiser, the
        threads, the width of the processor's vectors, the kind of GPU or `deterministic` differ, or
        this version chooses otherwise.
        """
        return all(self.ranks._told(lambda: (None, self._main.runner.adopt(choices)))[1])

    def get_state(self, *, copy: bool = True) -> dict[str, dict[str, Array]]:
        """The optimiser's tensors, as in `state["momentum"]["l0w"]`.

        `copy` is as for `Graph.get_weights`.
        """
        check_flags("get_state", copy=copy)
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
        if self._exchange:
            self._exchange.note_assignment()

    def _shared_step(
        self, exchange: Exchange, batch: Batch, lr: float | None, total: int | None, whole: bool
    ) -> float:
        while (loss := exchange.reduce(batch, total, whole, lambda: self._prepare(lr))) is None:
            self._follow_first_rank(exchange)
        self._counted_step({})
        return loss

    def _counted_step(self, batch: Batch) -> list[Array]:
        steps, begun = self.steps, BEGUN[0]
        try:
            self._stepping = threading.get_ident()
            results = self._step(batch)
            self.steps = steps + 1
        except BaseException as error:  # such as Ctrl-C, which may come after the update
            self.steps = steps + (begun_since(begun) and not isinstance(error, TensorweldError))
            raise
        finally:
            self._stepping = None
        return results

    def _follow_first_rank(self, exchange: Exchange) -> None:
        exchange.broadcast([array for slot in self._slots.values() for array in slot.values()])
        self.steps = self.ranks.on_first(lambda: self.steps)

    def _prepare(self, lr: float | None) -> float:
        if self._stepping == threading.get_ident():
            raise GraphError("a signal's handler cannot use a trainer in the middle of its step")
        lr = self.lr if lr is None else lr
        checked_rate(lr)
        for scalars in self._scalars.values():
            scalars.set(self.steps + 1, lr)
        return lr

    @property
    def _main(self) -> Entry:
        return self._exchange.backward if self._exchange else self._step

    @cached_property
    def _step(self) -> Entry:
        graph, held = self.graph, self.graph._held() | self._held
        if self._exchange:  # the optimiser alone, which must give every rank the same bits
            return Entry({}, held, {}, replace(graph._options, tune=False), self._updates)
        loss, _, rules = graph._derivative
        return Entry(graph._inputs, held, {"loss": loss}, graph._options, self._updates, rules)

    def _hold(self, title: str, shape: tuple[int, ...], dtype: DType) -> Node:
        node = ops.parameter(title, Type(dtype, shape))
        self._held[node] = memory.zeros(shape, dtype, self.graph.device)
        return node

    def _part(self, weight: Weight, gradient: Node) -> Gradient:
        if not self._exchange:
            return to_apply(self.optimiser, weight.name, gradient)
        lookups = sparse_lookups(self.optimiser, weight.name, gradient)
        uses = self._exchange.uses(weight.name, lookups) if lookups else None
        return Gradient(self._exchange.summed(f"gradient of {weight.name}", gradient), uses=uses)

    def _state(self, weight: Weight) -> list[Node]:
        """The weight followed by its slots. They and its scalars are held from here on."""
        key = optimiser, dtype = self.optimiser.for_tensor(weight.name), working_dtype(weight.dtype)
        if key not in self._scalars:
            self._scalars[key] = _Scalars(optimiser, dtype)
            self._held |= self._scalars[key].held
        state = [weight.node]
        for slot in optimiser.slots:
            shape = optimiser._slot_shape(weight.shape)
            state.append(self._hold(f"{slot} of {weight.name}", shape, dtype))
            self._slots[slot][weight.name] = self._held[state[-1]]
        return state
