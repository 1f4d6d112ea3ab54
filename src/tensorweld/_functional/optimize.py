"""`optimize`: a function whose graph is rewritten, and still lazy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorweld._core.dtypes import is_float
from tensorweld._flags import check_flags
from tensorweld._functional import trees
from tensorweld._functional.boundary import Flat
from tensorweld._functional.signature import name_of
from tensorweld._graph.node import Node, Tangents
from tensorweld._graph.walk import replace
from tensorweld._ops import StopGradient
from tensorweld._rewrite.optimise import optimise
from tensorweld._tensor.tensor import Tensor
from tensorweld._tensor.tracing import Trace, parameters, refuse_leaked
from tensorweld._transforms.custom import Custom, without_markers


def optimize(
    fun: Callable[..., Any], *, passes: Iterable[Any] = (), fast_math: bool = False
) -> Callable[..., Any]:
    """`fun`, with the graph that it builds rewritten as `jit` would rewrite it.

    Nothing is compiled or run, so `dot_graph` of the results shows the rewritten graph. The
    derivatives stay those of `fun` as it was written.
    """
    check_flags("optimize", fast_math=fast_math)
    name, rules = name_of(fun, "optimize"), tuple(passes)

    @functools.wraps(fun, updated=())
    def optimized(*args: Any, **kwargs: Any) -> Any:
        leaves, layout = trees.flatten((args, kwargs))
        values: dict[Node, Node] = {}
        with Trace("optimize", name) as trace:
            for position, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    x = leaf._node
                    stand_in = trace.parameter(f"argument {position}", x.type, x.device, x)
                    values[stand_in], leaves[position] = x, Tensor(stand_in, leaf._weak)
            args, kwargs = trees.unflatten(layout, leaves)
            outputs = Flat.of(fun(*args, **kwargs), "result", str(trace))
            refuse_leaked(parameters(outputs.nodes))
        better = replace(optimise(without_markers(outputs.nodes), rules, fast_math)[0], values)
        written = replace(outputs.nodes, values)
        if not parameters(written):  # nothing can differentiate it any more
            return outputs.tree(better)
        # Rewrites keep values, but may drop a stop_gradient or move a kink.
        marker = Custom(name, 0, _as_written)
        pairs = zip(better, written, strict=True)
        return outputs.tree(
            [marker(StopGradient()(y), x) if is_float(y.dtype) else y for y, x in pairs]
        )

    return optimized


def _as_written(primals: Sequence[Node], tangents: Tangents) -> Tangents:
    return tangents
