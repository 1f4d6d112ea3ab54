"""`optim.step` for ranks that share each batch: two compiled functions around the messages."""

from __future__ import annotations

import numbers
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import InputError, ShapeError, TraceError
from tensorweld._flags import check_flags
from tensorweld._functional import trees
from tensorweld._functional.jit import jit
from tensorweld._graph.node import Node, Type
from tensorweld._runtime import devices, memory
from tensorweld._runtime.executable import Options
from tensorweld._tensor.creation import asarray
from tensorweld._tensor.operands import widened
from tensorweld._tensor.tensor import Tensor
from tensorweld._tensor.tracing import ACTIVE
from tensorweld._train.parallel import settings_of
from tensorweld._train.placement import options_of_rank
from tensorweld._train.ranks import Ranks
from tensorweld.optim import Optimiser, State, step
from tensorweld.optim._base import checked_rate
from tensorweld.optim._driver import Gradient, sparse_lookups
from tensorweld.optim._functional import Weights
from tensorweld.optim._rows import row_uses

_Tree = TypeVar("_Tree")


class _Intent(NamedTuple):
    """What a rank tells the others before it computes anything."""

    samples: int
    signature: int  # of all that must be the same on every rank
    assigned: bool  # its weights or state are not the last step's results


class _Part(NamedTuple):
    """What one share adds to a step."""

    value: Any
    gradients: dict[str, Tensor]  # weighted by the share's size
    uses: dict[str, Tensor]  # of each row of the tables that get sparse updates
    buffers: dict[int, Tensor]  # the leaves that the loss assigned to, by position


class _Outcome(NamedTuple):
    """What the others must know of a rank's `_Part` before the sums."""

    loss: Array
    tables: list[str]
    has_buffers: bool


class SharedStep:
    """`optim.step`, compiled, for the ranks of the mpi4py communicator `comm` to take together.

    Call it as `value, weights, state = step(weights, state, *args, samples=n, lr=None)`. Each rank
    passes its own `n` samples in `args`, and `loss(weights, *args)` is their mean loss. `value` is
    the mean over all ranks' samples. Without `comm` there is one rank.

    Args:
        has_aux: as for `optim.step`. The second item is this rank's own, or None without samples.
        donate: let the results take over the memory of `weights` and `state`.
        device, threads: as for `jit`. A host's cores and GPUs are divided among its ranks.
        deterministic: as for `jit`.

    Attributes:
        ranks: the `Ranks` of `comm`.
    """

    def __init__(
        self,
        optimiser: Optimiser,
        loss: Callable[..., Any],
        comm: Any = None,
        *,
        has_aux: bool = False,
        donate: bool = False,
        device: str | None = None,
        threads: int | None = None,
        deterministic: bool = False,
    ) -> None:
        check_flags("SharedStep", has_aux=has_aux, donate=donate, deterministic=deterministic)
        if not (isinstance(optimiser, Optimiser) and callable(loss)):
            raise InputError(
                f"SharedStep takes an optimiser and a function, not {optimiser!r} and {loss!r}"
            )
        self._optimiser, self._loss, self._has_aux = optimiser, loss, has_aux
        self.ranks = Ranks(comm)
        if self.ranks.size > 1:
            self.ranks.require_same({"the optimiser": settings_of(optimiser)})
            options = options_of_rank(Options(device or devices.DEFAULT, threads), comm)
            device, threads = device and options.device, options.threads
        where = {"device": device, "threads": threads, "deterministic": deterministic}
        donated = (0, 1) if donate else ()
        self._alone = jit(self._whole_step, donate_argnums=donated, **where)
        self._backward = jit(self._part, **where)
        self._update = jit(self._updated, donate_argnums=donated, **where)
        self._sums: dict[tuple[str, Type], Array] = {}
        self._results: list[weakref.ref[Node]] = []  # weak, or they could not be donated

    def __call__(
        self, weights: _Tree, state: State, *args: Any, samples: int, lr: float | None = None
    ) -> tuple[Any, _Tree, State]:
        if ACTIVE.get():
            raise TraceError("a SharedStep compiles itself; call it outside jit, grad and vmap")
        checked, intents = self.ranks._told(lambda: self._intent(weights, state, samples, lr))
        types, rate = checked
        if len({theirs.signature for theirs in intents}) > 1:
            raise InputError("the ranks were given different learning rates or trainable weights")
        if not (total := sum(theirs.samples for theirs in intents)):
            raise ShapeError("the batch is empty; a loss needs at least one sample")
        if self.ranks.size == 1:
            value, weights, state = self._alone(weights, state, rate, args)
            return value, weights, state
        if any(theirs.assigned for theirs in intents):
            weights, state = self._of_first_rank((weights, state))
        part, told = self.ranks._told(lambda: self._share(weights, samples / total, args))
        outcomes = {rank: outcome for rank, outcome in enumerate(told) if outcome}
        sums = self._exchanged(types, part, outcomes)
        weights, state = self._update(weights, state, rate, *sums)
        self._results = [weakref.ref(x._node) for x in trees.flatten((weights, state))[0]]
        losses = np.array([outcome.loss for outcome in outcomes.values()])
        mean = np.average(losses.astype(float), weights=[intents[n].samples for n in outcomes])
        value = asarray(np.asarray(mean), dtype=losses.dtype)
        return (value, *part.value[1:]) if self._has_aux else value, weights, state

    def _intent(
        self, weights: Any, state: State, samples: int, lr: float | None
    ) -> tuple[tuple[dict[str, Type], float], _Intent]:
        if not isinstance(samples, numbers.Integral) or samples < 0:
            raise InputError(f"samples must be a whole number from 0 up, not {samples!r}")
        rate = float(checked_rate(self._optimiser.lr if lr is None else lr))
        types = {name: x._node.type for name, x in Weights(weights).named().items()}
        nodes = [getattr(x, "_node", x) for x in trees.flatten((weights, state))[0]]
        assigned = list(map(id, nodes)) != [id(result()) for result in self._results]
        signature = zlib.crc32(b"%a" % [rate, *types])
        return (types, rate), _Intent(int(samples), signature, assigned)

    def _of_first_rank(self, tree: _Tree) -> _Tree:
        leaves, layout = trees.flatten(tree)
        tensors, _ = self.ranks._told(lambda: ([asarray(leaf) for leaf in leaves], None))
        titles = trees.titles(layout, "(weights, state)")
        self.ranks.require_same(
            {title: str(x._node.type) for title, x in zip(titles, tensors, strict=True)}
        )
        for position, x in enumerate(tensors):
            array = np.array(x)
            self.ranks._broadcast(array)
            tensors[position] = asarray(array, device=x._node.device)
        result: _Tree = trees.unflatten(layout, tensors)
        return result

    def _share(
        self, weights: Any, fraction: float, args: Sequence[Any]
    ) -> tuple[_Part, _Outcome | None]:
        if not fraction:
            return _Part((None, None), {}, {}, {}), None
        part: _Part = self._backward(weights, fraction, args)
        loss = np.asarray(part.value[0] if self._has_aux else part.value)
        return part, _Outcome(loss, list(part.uses), bool(part.buffers))

    def _exchanged(
        self, types: Mapping[str, Type], part: _Part, outcomes: Mapping[int, _Outcome]
    ) -> tuple[dict[str, Array], dict[str, Array], dict[int, Array]]:
        """The summed gradients and uses, and the buffers of the first rank that has samples."""
        first = min(outcomes)
        _, tables, has_buffers = outcomes[first]
        if any(outcome.tables != tables for outcome in outcomes.values()):
            raise InputError("the ranks' losses must look up the same tables")
        rows = {name: Type(dtypes.float32, types[name].shape[:1]) for name in tables}
        own = {position: np.asarray(x) for position, x in part.buffers.items()}
        return (
            self._summed("gradient", types, part.gradients),
            self._summed("uses", rows, part.uses),
            self.ranks.comm.bcast(own, first) if has_buffers else {},
        )

    def _summed(
        self, kind: str, types: Mapping[str, Type], own: Mapping[str, Tensor]
    ) -> dict[str, Array]:
        """The sums over the ranks. A rank without samples has nothing of its `own`."""
        sums = {}
        for name, type_ in types.items():
            if (key := (f"{kind} of {name}", type_)) not in self._sums:
                self._sums[key] = memory.zeros(type_.sized({}), dtypes.working_dtype(type_.dtype))
            sums[name] = self._sums[key]
            sent = np.asarray(own[name]) if own else np.zeros_like(sums[name])
            self.ranks._add_up(sums[name], sent)
        return sums

    def _whole_step(self, weights: Any, state: State, lr: Tensor, args: Sequence[Any]) -> Any:
        optimiser, loss = self._optimiser, self._loss
        return step(optimiser, loss, weights, state, *args, lr=lr, has_aux=self._has_aux)

    def _part(self, weights: Any, fraction: Tensor, args: Sequence[Any]) -> _Part:
        own = Weights(weights)
        before = [x._node for x in own.leaves]
        value, gradients = own.differentiate(self._loss, args, self._has_aux)
        uses = {
            name: Tensor(row_uses(lookups, gradient.shape[0], dtypes.float32))
            for name, gradient in gradients.items()
            if (lookups := sparse_lookups(self._optimiser, name, gradient))
        }
        return _Part(
            value,
            {name: Tensor(widened(gradient)) * fraction for name, gradient in gradients.items()},
            uses,
            {n: x for n, x in enumerate(own.leaves) if x._node is not before[n]},
        )

    def _updated(
        self,
        weights: Any,
        state: State,
        lr: Tensor,
        sums: Mapping[str, Tensor],
        uses: Mapping[str, Tensor],
        buffers: Mapping[int, Tensor],
    ) -> tuple[Any, State]:
        own = Weights(weights)
        own.leaves = [buffers.get(position, x) for position, x in enumerate(own.leaves)]
        gradients = {
            name: Gradient(x._node, uses=uses[name]._node if name in uses else None)
            for name, x in sums.items()
        }
        return own.advance(self._optimiser, gradients, state, lr)
