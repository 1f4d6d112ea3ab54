"""Declaring inputs and weights, and turning a loss into a graph."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tensorweld import _ops as ops
from tensorweld._builder.affine import Affine
from tensorweld._builder.graph import Graph
from tensorweld._builder.inputs import BATCH, Input
from tensorweld._builder.weights import Weight
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, GraphError, ShapeError
from tensorweld._flags import check_flags
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered
from tensorweld._runtime import devices
from tensorweld._runtime.executable import Options
from tensorweld._tensor.creation import asarray
from tensorweld._tensor.tensor import Tensor
from tensorweld.init import Initialiser, Normal, Zeros
from tensorweld.nn import SparseTensor


class GraphBuilder:
    """Declares a network's named inputs and weights. Array code on them describes the rest.

    A weight's first values depend only on `seed` and its own name, shape and initialiser.
    """

    def __init__(self, seed: int = 0) -> None:
        if not isinstance(seed, numbers.Integral) or seed < 0:
            raise GraphError(f"the seed must be a whole number from 0 up, not {seed!r}")
        self._seed: int = int(seed)
        self._inputs: dict[str, Input] = {}
        self._weights: dict[str, Weight] = {}

    def dense_input(
        self, name: str, shape: int | Sequence[int] = (), dtype: Any = dtypes.float32
    ) -> Tensor:
        """An input with `shape` for each sample. The tensor has the batch as axis 0 as well."""
        self._check_free(name)
        self._inputs[name] = Input(name, _shape(name, shape), dtypes.as_dtype(dtype))
        return Tensor(self._inputs[name].node)

    def sparse_input(
        self, name: str, size: int, nnz: int, *, values: bool = False, columns: int | None = None
    ) -> SparseTensor:
        """A vector of `size` elements for each sample, of which at most `nnz` are not zero.

        A batch gives it as integers of shape `[batch, nnz]`, with -1 in unused slots. With `values`
        it also gives floats of that shape, as `<name>_values`. With `columns`, each sample has that
        many vectors, and the shape is `[batch, columns, nnz]`.
        """
        check_flags("sparse_input", values=values)
        self._check_free(name, *([f"{name}_values"] if values else []))
        size = _count(name, "size", size)
        shape = (*_columns(name, "columns", columns), _count(name, "nnz", nnz))
        dtype = dtypes.int32 if size <= 2**31 else dtypes.int64
        indices = self._inputs[name] = Input(name, shape, dtype, span=(-1, size - 1))
        weights = self.dense_input(f"{name}_values", shape) if values else None
        return SparseTensor(Tensor(indices.node), size, weights, name)

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        """A fixed array, which is copied. Floats become float32 unless `dtype` says otherwise."""
        array = np.array(value)
        if dtype is None and array.dtype == np.float64:
            dtype = dtypes.float32
        return asarray(array, dtype=dtype)

    def weights(
        self,
        name: str,
        shape: int | Sequence[int],
        init: Initialiser = Zeros(),  # noqa: B008 (it is immutable)
        *,
        trainable: bool = True,
        dtype: Any = dtypes.float32,
    ) -> Tensor:
        """A named weight. One that is not `trainable` changes only through `set_weights`."""
        check_flags(f"weight {name!r}", trainable=trainable)
        self._check_free(name)
        dtype = dtypes.as_dtype(dtype)
        if not dtypes.is_float(dtype):
            raise DTypeError(f"weight {name!r} must hold floats, not {dtype}")
        if not isinstance(init, Initialiser):
            raise GraphError(
                f"weight {name!r}: init must be an initialiser such as init.Zeros(), not {init!r}"
            )
        self._weights[name] = Weight(name, _shape(name, shape), dtype, init, trainable)
        return Tensor(self._weights[name].node)

    def affine(
        self,
        name: str,
        inputs: int,
        outputs: int,
        *,
        effective_inputs: int | None = None,
        bias_columns: int | None = None,
        trainable: bool = True,
        dtype: Any = dtypes.float32,
    ) -> Affine:
        """A layer with weights `<name>w`, normal with deviation √(2/inputs), and zeros `<name>b`.

        Args:
            effective_inputs: stands for `inputs` in the deviation; for a sparse input, about how
                many features are active.
            bias_columns: the layer takes `[batch, bias_columns, inputs]`. The columns share the
                weights, each has its own bias, and the deviation is √(2/(inputs·bias_columns)).
        """
        _check_name(name)
        self._check_free(f"{name}w", f"{name}b")
        shape = _count(name, "inputs", inputs), _count(name, "outputs", outputs)
        columns = _columns(name, "bias_columns", bias_columns)
        if effective_inputs is not None:
            inputs = _count(name, "effective_inputs", effective_inputs)
        init = Normal(0.0, math.sqrt(2 / (inputs * math.prod(columns))))
        return Affine(
            name,
            self.weights(f"{name}w", shape, init, trainable=trainable, dtype=dtype),
            self.weights(f"{name}b", (*columns, outputs), trainable=trainable, dtype=dtype),
        )

    def build(
        self,
        loss: Tensor | None = None,
        outputs: Mapping[str, Tensor] | None = None,
        *,
        device: str = devices.DEFAULT,
        threads: int | None = None,
        reduce: Literal["mean", "sum"] = "mean",
        passes: Sequence[Any] = (),
        fast_math: bool = False,
        tune: bool | float = False,
        precision: str = "float32",
        deterministic: bool = False,
        strict_promotion: bool = False,
    ) -> Graph:
        """A graph with weights of its own. The builder can go on to build others.

        Args:
            loss: a scalar, or a tensor with the batch as axis 0, of which each sample's elements
                add up to that sample's loss. A graph without one can only run `forward`.
            outputs: the tensors that `forward` returns, by name.
            threads: by default, every core that the process may use.
            reduce: how the samples' losses become one.
            passes: rewrites of your own, run with the built-in ones.
            fast_math: allow rewrites that change rounding or special values.
            tune: search for a faster schedule on the first call, and keep it on disk.
                A number gives the seconds that this may take; True is 30.
            precision: "mixed" lets what is read many times be rounded to bfloat16. Weights, sums
                and the optimiser stay float32.
            deterministic: on a GPU, add floats in a fixed order, so that every run gives the same
                bits. The CPU always does.
            strict_promotion: raise `DTypeError`, which names the line, where a narrower float
                becomes float64 without an `astype`.
        """
        check_flags(
            "build",
            fast_math=fast_math,
            deterministic=deterministic,
            strict_promotion=strict_promotion,
        )
        if reduce not in ("mean", "sum"):
            raise GraphError(f"reduce must be 'mean' or 'sum', not {reduce!r}")
        if not isinstance(outputs, Mapping | None):
            raise GraphError(f"outputs must be a dict of tensors, not {type(outputs).__name__}")
        if loss is None and not outputs:
            raise GraphError("there is nothing to build; give a loss, outputs or both")
        options = Options(
            device,
            threads,
            tuple(passes),
            fast_math,
            tune,
            precision=precision,
            deterministic=deterministic,
            strict_promotion=strict_promotion,
        )
        nodes = {name: self._own(x, f"output {name!r}") for name, x in (outputs or {}).items()}
        total = None if loss is None else _reduced(self._own(loss, "the loss"), reduce)
        return Graph(self._inputs, self._weights, total, nodes, options, self._seed)

    def _check_free(self, *names: str) -> None:
        for name in names:
            _check_name(name)
            if name in self._inputs or name in self._weights:
                holder = "an input" if name in self._inputs else "a weight"
                raise GraphError(f"duplicate name {name!r}: it already names {holder}")

    def _own(self, tensor: object, subject: str) -> Node:
        if not isinstance(tensor, Tensor):
            raise GraphError(f"{subject} must be a Tensor, not {type(tensor).__name__}")
        known = {x.node for x in self._inputs.values()} | {w.node for w in self._weights.values()}
        for node in ordered([tensor._node]):
            if isinstance(node.op, ops.Parameter) and node not in known:
                raise GraphError(
                    f"{subject} depends on {node.op.title!r}, which is not from this builder"
                )
        return tensor._node


def _reduced(loss: Node, reduce: str) -> Node:
    if not dtypes.is_float(loss.dtype):
        raise DTypeError(f"the loss must hold floats, not {loss.type}")
    if loss.type.size == 1:
        return ops.reshape(loss, ())
    if loss.shape[0] != BATCH.index or not all(isinstance(n, int) for n in loss.shape[1:]):
        raise ShapeError(
            f"the loss must be a scalar or have the batch as axis 0 alone, but is {loss.type}"
        )
    if dtypes.is_half(loss.dtype):  # neither a batch's sum nor its size need fit in 16 bits
        loss = ops.cast(loss, dtypes.float32)
    total = ops.Sum(tuple(range(loss.rank)))(loss)
    if reduce == "sum":
        return total
    return ops.divide(total, ops.cast(ops.Size(BATCH.index)(), total.dtype))


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise GraphError(f"a name must be a string that is not empty, not {name!r}")


def _count(name: str, setting: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ShapeError(f"{name!r}: {setting} must be a whole number from 1 up, not {value!r}")
    return int(value)


def _columns(name: str, setting: str, value: int | None) -> tuple[int, ...]:
    return () if value is None else (_count(name, setting, value),)


def _shape(name: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return tuple(_count(name, f"each size in the shape {shape}", size) for size in sizes)
