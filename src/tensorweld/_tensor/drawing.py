"""Pictures of what lazy tensors are still to compute."""

from __future__ import annotations

from tensorweld._core.errors import DTypeError
from tensorweld._graph.dot import to_dot
from tensorweld._tensor.tensor import Tensor


def dot_graph(*tensors: Tensor) -> str:
    """The graph behind `tensors` as Graphviz source, which notebooks show as a picture.

    Nothing is computed. A tensor whose value was read has no history left, and is one node.
    """
    for x in tensors:
        if not isinstance(x, Tensor):
            raise DTypeError(
                f"dot_graph takes tensors, each as an argument, not {type(x).__name__}"
            )
    return to_dot({str(position): x._node for position, x in enumerate(tensors)})
