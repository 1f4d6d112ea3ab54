"""Gather and scatter, and the check that makes a bad index an error.

Gather and scatter never raise and never leave their buffers. Whoever takes indices from a user
passes them through `CheckIndex` first.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import DTypeError, IndexRangeError, ShapeError
from tensorweld._core.index import LARGEST, Dim, known, minimum, never_negative, product
from tensorweld._graph.node import Node, Op, Requirement, Sizes, Tangents, Type
from tensorweld._ops.arithmetic import divide, multiply
from tensorweld._ops.base import Linear, check_same_dtype
from tensorweld._ops.broadcasting import all_mapped, broadcast_to, full, full_like
from tensorweld._ops.elementwise import Identity, cast, equal, where
from tensorweld._ops.leaves import Iota
from tensorweld._ops.views import move_axis, reshape


@dataclass(frozen=True)
class CheckIndex(Identity):
    """Raise unless `low <= index < size` throughout. `subject` names the indices to the user."""

    name, kinds = "check_index", "iu"
    low: Dim
    size: Dim
    subject: str

    def error(self, index: int, sizes: Sizes) -> IndexRangeError:
        low, size = known(self.low, sizes), known(self.size, sizes)
        expected = f"expected {low} to {size - 1}" if size > low else "the axis is empty"
        return IndexRangeError(f"{self.subject}: index {index} is out of range; {expected}")

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        (ids,) = inputs
        stray = ids[(ids < known(self.low, sizes)) | (ids >= known(self.size, sizes))]
        if stray.size:
            raise self.error(int(stray[0]), sizes)
        return ids


@dataclass(frozen=True)
class Indexed(Op):
    """Pairs `table[*shared, n, *row]` with `ids[*shared, *picks]`.

    The first `shared` axes of both run together. If `masked`, a negative id names no row.
    """

    shared: int = 0
    masked: bool = False

    def rows_type(self, table: Type, ids: Type) -> Type:
        if not dtypes.is_integer(ids.dtype):
            raise DTypeError(f"{self.name}: indices must be integers, not {ids}")
        if table.rank <= self.shared or table.shape[: self.shared] != ids.shape[: self.shared]:
            raise ShapeError(
                f"{self.name}: {table} needs an axis to index after the {self.shared} that it "
                f"shares with the indices {ids}"
            )
        return Type(table.dtype, ids.shape + table.shape[self.shared + 1 :])

    def requirements(self, *inputs: Type) -> Iterable[Requirement]:
        table, ids = inputs[:2]
        if isinstance(rows := table.shape[self.shared], int):
            return []
        if never_negative(rows * LARGEST - ids.size):  # as when both have one run-time size
            return []
        message = f"{self.name}: there is nothing to index in the empty {table}"
        return [Requirement((minimum(rows, 1) - 1) * ids.size, message, IndexRangeError)]

    def positions(self, table: Array, ids: Array) -> tuple[tuple[Array, ...], Array]:
        """A NumPy index for the rows that `ids` names, and which of the ids name one."""
        present = (ids >= 0) | (not self.masked)
        grid = np.indices(ids.shape, sparse=True)[: self.shared]
        rows = np.minimum(ids.astype(np.uint64), table.shape[self.shared] - 1).astype(np.intp)
        return tuple(np.broadcast_arrays(*grid, rows)), np.asarray(present)


class Gather(Indexed, Linear):
    """The rows that `ids` names: `[*shared, *picks, *row]`. A masked id gives zeros."""

    name = "gather"

    def infer(self, *inputs: Type) -> Type:
        return self.rows_type(*inputs)

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        table, ids = inputs
        if table.size == 0:
            return np.zeros(node.type.sized(sizes), node.dtype)
        positions, present = self.positions(table, ids)
        rows = np.array(table[positions], copy=True if ids.ndim == 0 else None)
        rows[~present] = 0
        return rows

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        table, ids = node.inputs
        return ScatterAdd(self.shared, self.masked)(full_like(table, 0), ids, cotangent), None

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        if mapped[0]:
            return Gather(self.shared + 1, self.masked)(*all_mapped(inputs, mapped))
        rows = self(inputs[0], move_axis(inputs[1], 0, self.shared))
        return move_axis(rows, self.shared, 0)


@dataclass(frozen=True)
class Scatter(Indexed):
    """`(table, ids, rows)`: the table, with `rows` put where `ids` says."""

    combine: ClassVar[str | None]

    def infer(self, *inputs: Type) -> Type:
        table, ids, rows = inputs
        check_same_dtype(self.name, [table, rows])
        if rows != (expected := self.rows_type(table, ids)):
            raise ShapeError(f"{self.name}: {table} indexed by {ids} takes {expected}, not {rows}")
        return table

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        table, ids, rows = node.inputs
        return self(tangents[0] or full_like(table, 0), ids, tangents[2] or full_like(rows, 0))

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return replace(self, shared=self.shared + 1)(*all_mapped(inputs, mapped))


class ScatterAdd(Scatter):
    """Rows are added to the table, and those with the same id add up."""

    name, combine = "scatter_add", "add"

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        table, ids, rows = inputs
        result = table.astype(np.float64 if dtypes.is_float(node.dtype) else node.dtype)
        if table.size:
            positions, present = self.positions(table, ids)
            np.add.at(result, tuple(p[present] for p in positions), rows[present])
        return result.astype(node.dtype)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return cotangent, None, Gather(self.shared, self.masked)(cotangent, node.inputs[1])


class ScatterExtremum(Scatter):
    """NaN wins. Tied elements, the table's among them, share the gradient equally."""

    function: ClassVar[np.ufunc]

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        table, ids, rows = inputs
        result = table.copy()
        if table.size:
            positions, present = self.positions(table, ids)
            self.function.at(result, tuple(p[present] for p in positions), rows[present])
        return result

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (table, ids, rows), add = node.inputs, ScatterAdd(self.shared, self.masked)
        wide = dtypes.working_dtype(node.dtype)  # 16 bits cannot count the ties
        best = node, Gather(self.shared, self.masked)(node, ids)
        kept, won = (cast(equal(*pair), wide) for pair in zip((table, rows), best, strict=True))
        own, added = (
            multiply(cast(tangent, wide), chosen) if tangent else full_like(chosen, 0)
            for tangent, chosen in ((tangents[0], kept), (tangents[2], won))
        )
        return cast(divide(add(own, ids, added), add(kept, ids, won)), node.dtype)


class ScatterMax(ScatterExtremum):
    name, combine, function = "scatter_max", "maximum", np.maximum


class ScatterMin(ScatterExtremum):
    name, combine, function = "scatter_min", "minimum", np.minimum


@dataclass(frozen=True)
class ScatterSet(Scatter):
    """Rows replace the table's. Of those with the same id, the last stays.

    `distinct` promises that no id stands twice. Rows can then be updated in place, by any thread.
    `alone` promises that no result depends on the table's other rows, so they need not be copied.
    """

    name, combine = "scatter_set", None
    distinct: bool = False
    alone: bool = False

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        table, ids, rows = inputs
        result = table.copy()
        if table.size:
            positions, present = self.positions(table, ids)
            result[tuple(p[present] for p in positions)] = rows[present]
        return result

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        table, ids, rows = node.inputs
        gather, zeros = Gather(self.shared, self.masked), full_like(rows, 0)
        if ids.type.size == product(table.shape[: self.shared]):  # no two can name one row
            return self(cotangent, ids, zeros), None, gather(cotangent, ids)
        # Only the row that stayed gets the gradient, so find out which one that was.
        serials = reshape(Iota(ids.type.size, dtypes.int64)(), ids.shape)
        blank = full(table.shape[: self.shared + 1], 0, dtypes.int64)
        stayed = replace(self, alone=True)(blank, ids, serials)
        kept = reshape(
            equal(gather(stayed, ids), serials), ids.shape + (1,) * (rows.rank - ids.rank)
        )
        passed = where(broadcast_to(kept, rows.shape), gather(cotangent, ids), zeros)
        return self(cotangent, ids, zeros), None, passed
