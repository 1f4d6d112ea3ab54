"""Linear layers, embeddings and chains of layers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tensorweld import _ops as ops
from tensorweld import random
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, InputError, ShapeError
from tensorweld._core.index import product
from tensorweld._flags import check_flags
from tensorweld._tensor.operands import Operand, as_axis, node_of, promoted
from tensorweld._tensor.subscripts import index_node
from tensorweld._tensor.tensor import Tensor
from tensorweld.init import Initialiser, Normal
from tensorweld.nn._blocks import BlockMatrix
from tensorweld.nn._module import Module
from tensorweld.nn._parameters import Seed, drawn, float_dtype, generator, weight_and_bias, whole


def linear(x: Operand, weight: Operand | BlockMatrix, bias: Operand | None = None) -> Tensor:
    """`x @ weight.T + bias`. Weights of a narrower dtype than `x` are widened as they are read."""
    if isinstance(weight, BlockMatrix):
        y = weight(x if bias is None else Tensor(promoted(x, bias)[0]))
        return with_bias("linear", y, bias, y.ndim - 1)
    inputs, matrix = promoted(x, weight)
    if matrix.rank != 2 or inputs.shape[-1:] != matrix.shape[1:]:
        raise ShapeError(
            f"linear: the input {inputs.type} must end in the second axis of the weight, "
            f"{matrix.type}, which is [outputs, inputs]"
        )
    lead = range(inputs.rank - 1)
    y = Tensor(ops.contract(inputs, [*lead, -1], matrix, [-2, -1], [*lead, -2]))
    return with_bias("linear", y, bias, y.ndim - 1)


def with_bias(subject: str, y: Tensor, bias: Operand | None, axis: int) -> Tensor:
    """`y` plus one number for each place along `axis`."""
    if bias is None:
        return y
    if (node := node_of(bias)).shape != (y.shape[axis],):
        raise ShapeError(f"{subject}: the bias must have shape ({y.shape[axis]},), not {node.type}")
    return y + Tensor(ops.broadcast(node, y.shape, (a for a in range(y.ndim) if a != axis)))


def embedding(ids: Operand, weight: Operand | BlockMatrix) -> Tensor:
    """The rows of `weight` that `ids` names. A negative id is out of range."""
    picks = index_node(ids)
    if not dtypes.is_integer(picks.dtype):
        raise DTypeError(f"embedding: the ids must be integers, not {picks.type}")
    if isinstance(weight, BlockMatrix):
        return weight._rows(Tensor(ops.CheckIndex(0, weight.shape[0], "embedding")(picks)))
    if (table := node_of(weight)).rank != 2:
        raise ShapeError(f"embedding: the weight must be [rows, width], not {table.type}")
    return Tensor(ops.Gather()(table, ops.CheckIndex(0, table.shape[0], "embedding")(picks)))


def flatten(x: Operand, start: int = 1) -> Tensor:
    """`x` with its axes from `start` on merged into one."""
    node = node_of(x)
    first = as_axis("flatten", start, node.rank)
    return Tensor(ops.reshape(node, (*node.shape[:first], product(node.shape[first:]))))


class Linear(Module):
    """`x @ weight.T + bias`, with a weight of shape `[outputs, inputs]`.

    Args:
        init: how to draw the weight, after which the bias starts at zero. By default both are
            uniform within `1 / sqrt(inputs)`.
        seed: a number or a NumPy generator. Layers without one share a generator of fixed seed.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = True,
        *,
        init: Initialiser | None = None,
        seed: Seed = None,
        dtype: Any = dtypes.float32,
    ) -> None:
        check_flags("Linear", bias=bias)
        shape = whole("Linear", "outputs", outputs), whole("Linear", "inputs", inputs)
        biases = shape[0] if bias else None
        self.weight, self.bias = weight_and_bias("Linear", shape, biases, init, seed, dtype)

    def __call__(self, x: Operand) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table of `rows` vectors, standard normal at first, that is called with their ids."""

    def __init__(
        self,
        rows: int,
        width: int,
        *,
        init: Initialiser | None = None,
        seed: Seed = None,
        dtype: Any = dtypes.float32,
    ) -> None:
        shape = whole("Embedding", "rows", rows), whole("Embedding", "width", width)
        dtype = float_dtype("Embedding", dtype)
        self.weight = drawn(shape, init or Normal(), generator(seed), dtype)

    def __call__(self, ids: Operand) -> Tensor:
        return embedding(ids, self.weight)


class Sequential(Module):
    """Modules and functions, applied in turn.

    Each layer that has a parameter named `key` gets a random key of its own, made from `key`.
    """

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for position, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise InputError(
                    f"Sequential: layer {position} must be a module or a function, not {layer!r}"
                )
        self.layers = list(layers)

    def __getitem__(self, position: int) -> Any:
        return self.layers[position]

    def __len__(self) -> int:
        return len(self.layers)

    def __call__(self, x: Any, key: Operand | None = None) -> Any:
        for position, layer in enumerate(self.layers):
            if key is not None and "key" in inspect.signature(layer).parameters:
                x = layer(x, key=random.fold_in(key, position))
            else:
                x = layer(x)
        return x
