"""`vmap`: a function of one example, applied to a stack of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tensorweld._core.errors import InputError, ShapeError
from tensorweld._core.index import Dim
from tensorweld._functional import trees
from tensorweld._functional.boundary import Flat, as_tensor
from tensorweld._functional.signature import Key, Signature, name_of
from tensorweld._graph.node import Node, Type
from tensorweld._ops import move_axis
from tensorweld._tensor.tensor import Tensor
from tensorweld._tensor.tracing import Trace, parameters, refuse_leaked
from tensorweld._transforms.batch import batch_where_needed


def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: Dim | None = None
) -> Callable[..., Any]:
    """A function that applies `fun` along an axis of its arguments, and stacks the results.

    `in_axes` gives that axis for all positional arguments, for each, or for each branch of their
    trees; None passes a value whole. Keyword arguments are mapped along axis 0. `out_axes` says
    likewise where the axis stands in the results. `axis_size` is needed if nothing is mapped.
    """
    name, signature = name_of(fun, "vmap"), Signature(fun)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        trace = Trace("vmap", name)
        if isinstance(in_axes, tuple) and len(in_axes) != len(args):
            raise InputError(
                f"{trace}: in_axes has {len(in_axes)} entries, but the call has {len(args)} "
                "positional arguments"
            )
        leaves, layout = trees.flatten((args, kwargs))
        axes = trees.spread((in_axes, 0), layout, _is_none, f"{trace}: in_axes")
        named: list[tuple[Key, Any]] = [*enumerate(args), *kwargs.items()]
        titles = [
            t for k, x in named for t in trees.titles(trees.flatten(x)[1], signature.title(k))
        ]
        stacks: dict[Node, Node] = {}
        sizes: dict[Dim, str] = {} if axis_size is None else {axis_size: "axis_size"}
        for position, (leaf, axis, title) in enumerate(zip(leaves, axes, titles, strict=True)):
            if axis is not None:
                x = as_tensor(leaf, f"{trace}: {title}", "; give it in_axes=None")._node
                x = move_axis(x, _checked(axis, x.rank, f"{trace}: {title} is {x.type}, which"), 0)
                example = trace.parameter(title, Type(x.dtype, x.shape[1:]), x.device)
                stacks[example], leaves[position] = x, Tensor(example)
                sizes.setdefault(x.shape[0], f"axis {axis} of {title}")
            elif isinstance(leaf, Tensor):  # its own object, lest `x += example` reach the caller
                leaves[position] = Tensor(leaf._node, leaf._weak)
        size = _agreed(sizes, trace)
        args, kwargs = trees.unflatten(layout, leaves)
        with trace:
            outputs = Flat.of(fun(*args, **kwargs), "result", str(trace))
            refuse_leaked(parameters(outputs.nodes))
        return outputs.tree(_stacked(outputs, stacks, size, out_axes, trace))

    return mapped


def _is_none(axis: Any) -> bool:
    return axis is None


def _checked(axis: Any, rank: int, subject: str) -> int:
    if not isinstance(axis, int) or isinstance(axis, bool) or not -rank <= axis < rank:
        raise ShapeError(f"{subject} has no axis {axis!r}; None stands for a value without one")
    return axis % rank


def _agreed(sizes: dict[Dim, str], trace: Trace) -> Dim:
    if not sizes:
        raise InputError(f"{trace}: no argument is mapped, so give axis_size")
    if len(sizes) > 1:
        found = ", but ".join(f"{source} is {size}" for size, source in sizes.items())
        raise ShapeError(f"{trace}: the mapped axes must have one size; {found}")
    return next(iter(sizes))


def _stacked(
    outputs: Flat, stacks: dict[Node, Node], size: Dim, out_axes: Any, trace: Trace
) -> list[Node]:
    axes = trees.spread(out_axes, outputs.layout, _is_none, f"{trace}: out_axes")
    results, batched = [], batch_where_needed(outputs.nodes, stacks, size)
    for x, axis, title in zip(batched, axes, outputs.titles, strict=True):
        if axis is not None:
            stack = x.stacked(size)
            subject = f"{trace}: {title} stacks to {stack.type}, which"
            results.append(move_axis(stack, 0, _checked(axis, stack.rank, subject)))
        elif x.mapped:
            raise ShapeError(f"{trace}: {title} differs among the examples, but out_axes is None")
        else:
            results.append(x.node)
    return results
