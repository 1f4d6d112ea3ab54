"""NumPy's routines as steps of a graph, in which one bad matrix of a stack spoils only itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.errors import ShapeError
from tensorweld._core.index import Shape
from tensorweld._functional.arguments import ShapeDtypeStruct
from tensorweld._functional.callbacks import pure_callback
from tensorweld._graph.walk import ordered
from tensorweld._ops import Parameter, Size
from tensorweld._tensor import tracing
from tensorweld._tensor.evaluation import settle
from tensorweld._tensor.operands import Operand, common_shape, floating
from tensorweld._tensor.tensor import Tensor


def matrices(name: str, x: Operand, *, square: bool = False) -> tuple[Tensor, DType]:
    """`x` in a dtype that LAPACK has, and the dtype that results are to have."""
    tensor = Tensor(floating(x))
    check_matrices(name, tensor, square=square)
    return tensor.astype(dtypes.working_dtype(tensor.dtype)), tensor.dtype


def check_matrices(name: str, x: Tensor, *, square: bool = False) -> None:
    if x.ndim < 2:
        raise ShapeError(f"{name} takes a matrix or a stack of them, not {x._node.type}")
    if square and x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"{name} takes square matrices, not {x._node.type}")


class Routine:
    """`function` takes stacks of matrices. `shapes` gives those of its results for one of each."""

    def __init__(
        self, name: str, function: Callable[..., Any], shapes: Callable[..., Sequence[Shape]]
    ) -> None:
        self.__name__, self._function, self._shapes = f"linalg.{name}", function, shapes

    def of(self, *operands: Tensor) -> tuple[Tensor, ...]:
        """The operands have one dtype and one rank, and their stacks broadcast."""
        dtype = operands[0].dtype
        structs = tuple(ShapeDtypeStruct(x, dtype) for x in self._result_shapes(operands))
        results: tuple[Tensor, ...] = pure_callback(
            self, structs, *operands, vmap_method="expand_dims"
        )
        # Left lazy, the routine would run again for each result and each use of one.
        if not tracing.ACTIVE.get() and _is_closed(results):
            settle(results)
        return results

    def _result_shapes(self, operands: Sequence[Any]) -> list[Shape]:
        stack = common_shape(*(x.shape[:-2] for x in operands))
        sizes = [size for x in operands for size in x.shape[-2:]]
        return [(*stack, *shape) for shape in self._shapes(*sizes)]

    def __call__(self, *arrays: Array) -> tuple[Array, ...]:
        # LAPACK may never return from what is not finite.
        if all(np.isfinite(x).all() for x in arrays):
            with contextlib.suppress(np.linalg.LinAlgError):
                return self._attempt(arrays)
        shapes: list[Any] = self._result_shapes(arrays)
        results = tuple(np.full(shape, np.nan, arrays[0].dtype) for shape in shapes)
        stack = np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
        whole = [np.broadcast_to(x, (*stack, *x.shape[-2:])) for x in arrays]
        for index in np.ndindex(stack):
            if all(np.isfinite(x[index]).all() for x in whole):
                with contextlib.suppress(np.linalg.LinAlgError):
                    found = self._attempt([x[index] for x in whole])
                    for result, value in zip(results, found, strict=True):
                        result[index] = value
        return results

    def _attempt(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            found = self._function(*arrays)
        return tuple(found) if isinstance(found, tuple) else (found,)


def _is_closed(results: Sequence[Tensor]) -> bool:
    """Whether they can be computed now. A builder's tensors cannot, although no trace is active."""
    return not any(
        isinstance(node.op, Parameter | Size) or not all(isinstance(n, int) for n in node.shape)
        for node in ordered(x._node for x in results)
    )
