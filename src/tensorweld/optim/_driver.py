"""From gradients to the next weights and slots, for `Trainer` and `optim.step` alike.

Those two differ only in where the tensors are kept and where the scalars come from.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from tensorweld import _ops as ops
from tensorweld._core.dtypes import DType, working_dtype
from tensorweld._core.errors import GraphError, InputError
from tensorweld._graph.node import Node
from tensorweld._tensor.elementwise import clip
from tensorweld._tensor.inspection import astype
from tensorweld._tensor.operands import node_of
from tensorweld._tensor.tensor import Tensor
from tensorweld.optim._base import Optimiser, Tensors
from tensorweld.optim._clipping import clip_by_global_norm
from tensorweld.optim._rows import Lookup, lookups_in, touched_rows


class Gradient(NamedTuple):
    """Of a whole weight, unless `ids` or `uses` limits the update to some of its rows."""

    values: Node
    ids: Node | None = None  # the row that each row of `values` is for, or -1; none stands twice
    uses: Node | None = None  # how often each row was looked up


def check_names(optimiser: Optimiser, trainable: Collection[str]) -> None:
    if unknown := [name for name in optimiser.per_tensor if name not in trainable]:
        raise InputError(
            f"per_tensor names {', '.join(map(repr, unknown))}, but the trainable weights are "
            f"{', '.join(map(repr, trainable))}"
        )


def sparse_lookups(optimiser: Optimiser, name: str, gradient: Node) -> list[Lookup]:
    """The lookups whose rows alone are to be updated, or none if the whole weight is."""
    lookups = lookups_in(gradient) if optimiser.for_tensor(name).sparse else []
    if not lookups and optimiser.per_tensor.get(name, {}).get("sparse"):
        raise GraphError(
            f"weight {name!r} cannot have sparse updates: the loss must use it only by looking "
            "up its rows, as in `sparse_input @ weight` or `nn.embedding(ids, weight)`"
        )
    return lookups


def to_apply(optimiser: Optimiser, name: str, gradient: Node) -> Gradient:
    if lookups := sparse_lookups(optimiser, name, gradient):
        return Gradient(*touched_rows(lookups, gradient.shape[0]))
    return Gradient(gradient)


def advanced(
    optimiser: Optimiser,
    states: Mapping[str, Sequence[Node]],
    gradients: Mapping[str, Gradient],
    scalars: Callable[[Optimiser, DType], Tensors],
) -> dict[str, list[Node]]:
    """Each of `states` is a weight followed by its slots, and so is each result.

    `scalars` gives this step's numbers for one weight's settings and working dtype.
    """
    clipped = [Tensor(gradients[name].values) for name in states]
    if optimiser.clip_norm is not None:
        clipped = clip_by_global_norm(clipped, optimiser.clip_norm)
    result = {}
    for (name, old), values in zip(states.items(), clipped, strict=True):
        own, (_, ids, uses) = optimiser.for_tensor(name), gradients[name]
        rows = old if ids is None else [ops.Gather(masked=True)(table, ids) for table in old]
        new = _applied(own, rows, values, scalars(own, working_dtype(old[0].dtype)))
        if ids is not None:
            put, parts = (
                ops.ScatterSet(masked=True, distinct=True),
                zip(old, rows, new, strict=True),
            )
            new = [x if after is before else put(x, ids, after) for x, before, after in parts]
        elif uses is not None:
            used = ops.less(ops.full_like(uses, 0), uses)
            new = [
                ops.where(ops.broadcast(used, before.shape, range(1, before.rank)), after, before)
                for before, after in zip(old, new, strict=True)
            ]
        result[name] = new
    return result


def _applied(
    optimiser: Optimiser, state: Sequence[Node], gradient: Tensor, scalars: Tensors
) -> list[Node]:
    """`optimiser.apply`, in the weight's working dtype. Squared gradients underflow in 16 bits."""
    weight, *rest = map(Tensor, state)
    dtype, slots = working_dtype(weight.dtype), dict(zip(optimiser.slots, rest, strict=True))
    scalars = {name: astype(value, dtype) for name, value in scalars.items()}
    gradient = astype(gradient, dtype)
    if optimiser.clip_value is not None:
        gradient = clip(gradient, -optimiser.clip_value, optimiser.clip_value)
    new, slots = optimiser.apply(astype(weight, dtype), gradient, slots, scalars)
    return [astype(new, weight.dtype)._node, *(node_of(slots[slot]) for slot in optimiser.slots)]
