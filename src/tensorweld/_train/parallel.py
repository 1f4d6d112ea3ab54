"""The first half of a data-parallel step: one share's gradients, added up over all ranks."""

from __future__ import annotations

import math
import numbers
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld import _ops as ops
from tensorweld._builder.entry import Entry
from tensorweld._builder.graph import Graph
from tensorweld._builder.inputs import Batch, read_batch
from tensorweld._core import dtypes
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array, working_dtype
from tensorweld._core.errors import InputError, ShapeError
from tensorweld._graph.node import Node, Type
from tensorweld._graph.walk import ordered
from tensorweld._runtime import devices, memory
from tensorweld._train.placement import options_of_rank
from tensorweld._train.ranks import Ranks
from tensorweld._train.shares import loss_of_share
from tensorweld.optim import Optimiser
from tensorweld.optim._rows import Lookup, row_uses

_ALIGNMENT = 16  # elements, so that each gradient starts a cache line
_DIGIT = 1 << 24  # float32 holds every whole number below this
_PROBES = 16  # samples by which two ranks' batches are told apart


class _Status(NamedTuple):
    """Each rank fills its own row of a table of zeros, so the sum shows everyone all the rows."""

    loss: float = 0
    refused: float = 0
    assigned: float = 0  # weights or state have been set since the last step
    count_high: float = 0
    count_low: float = 0
    signature: float = 0  # of all that must be the same on every rank


class Exchange:
    """Owns the flat buffer. The backward pass writes views of it, and the optimiser reads them.

    Attributes:
        derivative: of this rank's share of the loss.
        held: the arrays of the nodes that `summed` and `uses` return.
    """

    def __init__(self, graph: Graph, ranks: Ranks, settings: Mapping[str, object]) -> None:
        self.graph, self.ranks = graph, ranks
        types = {f"weight {w.name!r}": str(w.node.type) for w in graph._weights.values()}
        trainable = [w.name for w in graph._weights.values() if w.trainable]
        ranks.require_same({**types, "the trainable weights": trainable, **settings})
        loss = graph._required_loss()
        self._total = np.zeros((), working_dtype(loss.dtype))
        self._total_node = ops.parameter("samples in all shares", Type(self._total.dtype, ()))
        self.derivative = graph._differentiated(loss_of_share(loss, self._total_node))
        graph._move(options_of_rank(graph._options, ranks.comm))
        self._sums: dict[Node, Node] = {}
        self._assignments = -1

    def summed(self, title: str, value: Node) -> Node:
        """The sum of `value` over the ranks, as the optimiser may read it."""
        node = ops.parameter(title, Type(self._dtype, value.shape))
        self._sums[node] = ops.cast(value, self._dtype)
        return ops.cast(node, working_dtype(value.dtype))

    def uses(self, name: str, lookups: Sequence[Lookup]) -> Node:
        """How often all the ranks together have looked up each row of a table."""
        rows = self.graph._weights[name].shape[0]
        return self.summed(f"uses of {name}", row_uses(lookups, rows, self._dtype))

    @cached_property
    def _dtype(self) -> dtypes.DType:
        wide = any(x.dtype == dtypes.float64 for x in self.derivative.gradients.values())
        return dtypes.float64 if wide else dtypes.float32

    def allocate(self) -> dict[Node, Array]:
        """Lay out the buffer, after the last `summed`. Returns the arrays behind those nodes."""
        shapes = [node.type.sized({}) for node in self._sums]
        shapes.append((self.ranks.size, len(_Status._fields)))
        sizes = [math.prod(shape) for shape in shapes]
        ends = np.cumsum([size + -size % _ALIGNMENT for size in sizes]).tolist()
        self.flat = memory.zeros((ends[-1],), self._dtype)
        *views, self._table = (
            self.flat[start : start + size].reshape(shape)
            for start, size, shape in zip([0, *ends[:-1]], sizes, shapes, strict=True)
        )
        device = self.graph.device
        held = [memory.placed(view, device) for view in views]
        self._mirrors = list(zip(views, held, strict=True)) if devices.is_gpu(device) else []
        self._held = dict(zip(self._sums, held, strict=True))
        return self._held

    @cached_property
    def backward(self) -> Entry:
        graph, (loss, _, rules) = self.graph, self.derivative
        held = graph._held() | self._held | {self._total_node: self._total}
        return Entry(
            graph._inputs, held, {"loss": loss}, graph._options, self._sums, rules, expendable=True
        )

    @cached_property
    def _needed(self) -> list[str]:
        read = set(ordered([self.derivative.loss]))
        return [name for name, declared in self.graph._inputs.items() if declared.node in read]

    def tune(self, batch: Batch, seconds: float) -> None:
        """Each rank searches on its share, so that they crowd the machine as they will in use."""
        arrays, count = read_batch(batch, self.graph._inputs, self._needed)
        share = self.ranks.share(count)
        if share.stop > share.start or not count:
            self._total[...] = count
            pairs = zip(self._needed, arrays, strict=True)
            self.backward.tune({name: array[share] for name, array in pairs}, seconds)

    def reduce(
        self, batch: Batch, total: int | None, whole: bool, rate: Callable[[], float]
    ) -> float | None:
        """Sum the gradients, and return the loss; or None if a rank's weights were set by hand.

        `batch` is either `whole` or this rank's share. `rate` gives the learning rate, or refuses
        it. Whatever goes wrong on one rank is raised on all.
        """
        error, inputs, count, signature = None, dict[str, Array](), 0, 0
        try:
            signature = zlib.crc32(b"%a" % float(rate()))
            arrays, count = read_batch(batch, self.graph._inputs, self._needed)
            if whole:
                for array in arrays:
                    signature = zlib.crc32(array[:: count // _PROBES + 1].tobytes(), signature)
                share, total = self.ranks.share(count), count
                arrays, count = [array[share] for array in arrays], share.stop - share.start
            elif not (total is None or (isinstance(total, numbers.Integral) and total >= count)):
                raise InputError(f"total must be a whole number from {count} up, not {total!r}")
            inputs = dict(zip(self._needed, arrays, strict=True))
        except Exception as caught:
            error = caught
        if total is None and not whole:
            total = int(self.ranks.total(count))
        try:
            loss = 0.0 if error else self._differentiate(inputs, count, total or 0)
        except Exception as caught:
            error, loss = caught, 0.0
        signature = zlib.crc32(b"" if error else b"%d" % (total or 0), signature) % _DIGIT
        assigned = self._assignments != self.graph._store.assignments
        self._table[:] = 0
        self._table[self.ranks.rank] = _Status(
            loss, error is not None, assigned, *divmod(count, _DIGIT), signature
        )
        self.ranks._add_up(self.flat)
        return self._outcome(error, total)

    def _differentiate(self, inputs: Batch, count: int, total: int) -> float:
        if not total:
            raise ShapeError("the batch is empty; a loss needs at least one sample")
        if not count:
            self.flat[:] = 0
            return 0.0
        self._total[...] = total
        loss = float(self.backward(inputs)[0])
        for view, held in self._mirrors:
            view[...] = held.copy()
        return loss

    def _outcome(self, error: Exception | None, total: int | None) -> float | None:
        sums = _Status(*self._table.sum(0, float).tolist())
        if sums.refused:
            self.ranks._raise_together(error)
        if (self._table[:, -1] != self._table[0, -1]).any():
            raise InputError(
                "the ranks were given different batches or learning rates; `step` takes the same "
                "whole batch on every rank, and `step_share` takes each rank's own part"
            )
        if (count := int(sums.count_high * _DIGIT + sums.count_low)) != total:
            raise InputError(f"total is {total}, but the ranks' shares hold {count} samples")
        if sums.assigned:
            return None
        for view, held in self._mirrors:
            held[...] = view
        return sums.loss

    def note_assignment(self) -> None:
        self._assignments = -1

    def broadcast(self, state: Sequence[Array]) -> None:
        """Give every rank the weights of rank 0, and its arrays of `state`."""
        for array in [*self.graph._held().values(), *state]:
            on_host = np.asarray(array)
            self.ranks._broadcast(on_host)
            if on_host is not array:
                array[...] = on_host
        self._assignments = self.graph._store.assignments


def settings_of(optimiser: Optimiser) -> str:
    """As text. A subclass may hold objects whose addresses differ from process to process."""
    return re.sub(r" at 0x\w+", "", repr(optimiser))
