"""`pure_callback`: a Python function of NumPy arrays as a step of a graph."""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorweld._control.callbacks import VMAP_METHODS, Callback
from tensorweld._core.dtypes import Array, as_dtype
from tensorweld._core.errors import DTypeError, InputError
from tensorweld._functional import trees
from tensorweld._functional.boundary import Flat
from tensorweld._functional.signature import name_of
from tensorweld._graph.body import results_of
from tensorweld._graph.node import Type
from tensorweld._tensor import tracing
from tensorweld._tensor.operands import as_shape
from tensorweld._tensor.tensor import Tensor


@dataclass(frozen=True)
class _OnLeaves:
    """`callback`, from the leaves of its arguments to those of its result.

    It is known by its `identity`, since objects that call themselves equal may compute differently.
    """

    callback: Callable[..., Any] = field(compare=False)
    identity: Hashable
    subject: str
    arguments: trees.Layout
    results: trees.Layout

    def __call__(self, arrays: list[Array]) -> list[Array]:
        args, kwargs = trees.unflatten(self.arguments, arrays)
        # Reading a value under `grad` runs the function, which is no part of that trace.
        outside = tracing.ACTIVE.set(())
        try:
            found = self.callback(*args, **kwargs)
            return [np.asarray(x) for x in _leaves(self.results, found, self.subject)]
        finally:
            tracing.ACTIVE.reset(outside)


def _leaves(layout: trees.Layout, found: Any, subject: str) -> list[Any]:
    """Any tuple or list will do for another, since NumPy and SciPy return their own kinds."""
    if layout is not None and layout[0] in (tuple, list) and isinstance(found, tuple | list):
        found = layout[0](found)
    return trees.matching(layout, found, subject)


def _identity(callback: Callable[..., Any]) -> Hashable:
    """A method is a new object each time that it is looked up."""
    if isinstance(callback, types.MethodType):
        return id(callback.__self__), id(callback.__func__)
    return id(callback)


def _declared(leaf: Any, subject: str) -> Type:
    if isinstance(leaf, type) or not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise DTypeError(
            f"{subject} must have a shape and a dtype, as a ShapeDtypeStruct or a tensor does, "
            f"but is {leaf!r:.60}"
        )
    return Type(as_dtype(leaf.dtype), as_shape(leaf.shape))


def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    /,
    *args: Any,
    vmap_method: str = "sequential",
    **kwargs: Any,
) -> Any:
    """`callback(*args, **kwargs)` as a step of the graph, which runs in Python on NumPy arrays.

    The function must be pure: calls may be dropped, merged or repeated. It is given copies. It has
    no derivative, unless `custom_jvp` or `custom_vjp` gives it one.

    Args:
        result_shape_dtypes: a tree like the function's result, of `ShapeDtypeStruct`s or of
            anything else with a `shape` and a `dtype`. The result must match it exactly.
        vmap_method: "sequential" calls the function once for each example. The others call it
            once, with the mapped axis in front of every argument. Where an argument is not mapped,
            that axis has size 1 under "expand_dims", and the full size under "broadcast_all".
    """
    title = name_of(callback, "pure_callback")
    context = f"pure_callback({title})"
    if not isinstance(vmap_method, str) or vmap_method not in VMAP_METHODS:
        choices = ", ".join(map(repr, VMAP_METHODS))
        raise InputError(f"{context}: vmap_method must be one of {choices}, not {vmap_method!r}")
    advice = "; bind it with functools.partial"
    inputs = Flat.joined(
        [Flat.of(args, "args", context, advice), Flat.of(kwargs, "kwargs", context, advice)]
    )
    leaves, layout = trees.flatten(result_shape_dtypes)
    pairs = zip(leaves, trees.titles(layout, "result_shape_dtypes"), strict=True)
    gives = tuple(_declared(leaf, f"{context}: {name}") for leaf, name in pairs)
    subject = f"{context}: the result"
    function = _OnLeaves(callback, _identity(callback), subject, inputs.layout, layout)
    takes, titles = tuple(x.type for x in inputs.nodes), tuple(trees.titles(layout, "result"))
    op = Callback((), function, title, takes, gives, titles, vmap_method)
    return trees.unflatten(layout, [Tensor(x) for x in results_of(op, inputs.nodes)])
