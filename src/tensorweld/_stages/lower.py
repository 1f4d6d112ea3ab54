"""Write each stored node as stages, with the nodes that are not stored spelled out inside them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.index import Shape, Var, ravel
from tensorweld._graph.node import Node
from tensorweld._graph.walk import use_counts
from tensorweld._stages.expression import (
    FALSE,
    TRUE,
    Apply,
    Buffer,
    Load,
    Lookup,
    Number,
    Position,
    Rewriter,
    Value,
    apply,
    clamp,
    holds,
    identity,
    number,
    reduce,
)
from tensorweld._stages.normalise import Check, NormalProgram
from tensorweld._stages.placement import (
    MANY_PIECES,
    accumulates,
    is_distinct,
    is_written_out,
    stored_nodes,
    summed_sizes,
)
from tensorweld._stages.stage import Stage, Store, axes_over

_LOGICAL = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


@dataclass(frozen=True)
class Lowered:
    stages: list[Stage]
    inputs: list[Buffer]  # the program's, then its constant tables
    outputs: list[Buffer]
    checks: list[tuple[Check, Buffer]]


def lower(program: NormalProgram) -> Lowered:
    return _Lowering(program).run()


class _Lowering:
    def __init__(self, program: NormalProgram) -> None:
        self.program, self.uses = program, use_counts(program.roots)
        self.stages: list[Stage] = []
        self.ready: dict[Node, Buffer] = {}
        self.values: dict[tuple[Node, Shape, bool], Value] = {}

    def run(self) -> Lowered:
        program = self.program
        sources = [*program.inputs, *program.tables]
        inputs = [Buffer(f"in{n}", x.dtype, x.shape, "external") for n, x in enumerate(sources)]
        self.ready.update(zip(sources, inputs, strict=True))
        homes = {
            check.furthest: Buffer(f"check{n}", check.furthest.dtype, (), "workspace")
            for n, check in enumerate(program.checks)
        }
        outputs, copies = [], []
        for position, node in enumerate(program.outputs):
            while isinstance(node.op, ops.Reshape):  # a row-major buffer is its own reshape
                node = node.inputs[0]
            outputs.append(Buffer(f"out{position}", node.dtype, node.shape, "external"))
            if node in homes or not node.inputs:
                copies.append((node, outputs[-1]))
            else:
                homes[node] = outputs[-1]
        stored = stored_nodes(program, set(homes))
        self._find_homes(stored, homes)
        for node in program.nodes:
            if node in stored:
                self._compute(node, homes[node])
                self.ready[node] = homes[node]
                self.values.clear()  # from now on this node is loaded, not spelled out
        for node, buffer in copies:
            self._fill("copy", node, buffer)
        return Lowered(
            self.stages, inputs, outputs, [(c, homes[c.furthest]) for c in program.checks]
        )

    def _find_homes(self, stored: set[Node], homes: dict[Node, Buffer]) -> None:
        for position, node in reversed(list(enumerate(self.program.nodes))):
            if node in stored:
                homes.setdefault(node, Buffer(f"t{position}", node.dtype, node.shape, "scratch"))
                if isinstance(node.op, ops.Scatter) and self.uses[node.inputs[0]] == 1:
                    # Nobody else wants the table, so the scatter goes on in the same memory.
                    homes.setdefault(node.inputs[0], homes[node])

    def _emit(self, name: str, axes: Sequence[Var], store: Store) -> None:
        if all(axis.extent != 0 for axis in axes) and store.buffer.size != 0:
            self.stages.append(Stage(name, tuple(axes), (store,)))

    def _fill(self, name: str, node: Node, buffer: Buffer) -> None:
        axes, index = axes_over(node.shape)
        self._emit(name, axes, Store(buffer, ravel(index, node.shape), self._at(node, index)))

    def _compute(self, node: Node, buffer: Buffer) -> None:
        op = node.op
        if isinstance(op, ops.Scatter):
            self._scatter(node, op, buffer)
        elif isinstance(op, ops.Fold):
            self._clear(node, buffer, "add")
            axes, index = axes_over(node.inputs[0].shape)
            offset = ravel(op.windows.source(index, node.type), node.shape)
            self._emit(op.name, axes, Store(buffer, offset, self._at(node.inputs[0], index), "add"))
        elif accumulates(node):
            self._accumulate(node, buffer)
        elif isinstance(op, ops.Concat) and len(node.inputs) > MANY_PIECES:
            for x, part in zip(node.inputs, op.slices(*(x.type for x in node.inputs)), strict=True):
                axes, index = axes_over(x.shape)
                offset = ravel(part.source(index, node.type), node.shape)
                self._emit(op.name, axes, Store(buffer, offset, self._at(x, index)))
        else:
            self._fill(op.name, node, buffer)

    def _scatter(self, node: Node, op: ops.Scatter, buffer: Buffer) -> None:
        table, ids, rows = node.inputs
        is_hidden = isinstance(op, ops.ScatterSet) and op.alone
        if self.ready.get(table) is not buffer and not is_hidden:
            self._fill("fill", table, buffer)
        axes, index = axes_over(rows.shape)
        place, guard = self._row(op, table, ids, index, False)
        value, combine = self._at(rows, index), None
        if op.combine:
            combine = _combine(op.combine, node)
            if isinstance(value, Apply) and value.name == "where" and value.operands[0] is guard:
                value = value.operands[1]
        elif table.shape[op.shared] == 1 and guard is TRUE:
            # Every id names the one row, so the store would look plain. Only the last stays.
            for position, size in zip(index[op.shared :], ids.shape[op.shared :], strict=False):
                guard = apply("and", dtypes.bool_, guard, holds(position + 1 - size))
        value = Rewriter({guard: TRUE}).value(value)
        store = Store(buffer, ravel(place, node.shape), value, combine, guard, is_distinct(node))
        self._emit(op.name, axes, store)

    def _clear(self, node: Node, buffer: Buffer, combine: str) -> None:
        axes, index = axes_over(node.shape)
        self._emit(
            "fill", axes, Store(buffer, ravel(index, node.shape), identity(combine, node.dtype))
        )

    def _accumulate(self, node: Node, buffer: Buffer) -> None:
        sizes = summed_sizes(node)
        axes, index = axes_over([*sizes, *node.shape])
        combine, term = self._term(node, index[len(sizes) :], index[: len(sizes)], False)
        self._clear(node, buffer, combine)
        offset = ravel(index[len(sizes) :], node.shape)
        self._emit(node.op.name, axes, Store(buffer, offset, term, combine))

    def _at(self, node: Node, index: Shape, unsure: bool = False) -> Value:
        """One element. If `unsure`, the index may be outside, and the value is then unused."""
        key = (node, index, unsure)
        if key not in self.values:
            self.values[key] = self._element(node, index, unsure)
        return self.values[key]

    def _element(self, node: Node, index: Shape, unsure: bool) -> Value:
        op, inputs = node.op, node.inputs
        if node.type.size == 0:
            return number(0, node.dtype)
        if node in self.ready:
            offset = ravel(index, node.shape)
            return Load(self.ready[node], clamp(offset, node.type.size) if unsure else offset)
        if isinstance(op, ops.Constant):
            return Number(node.dtype, op.bits)
        if isinstance(op, ops.Iota | ops.Size):
            return apply("cast", node.dtype, Position(index[0] if index else op.size))
        if isinstance(op, ops.View):
            return self._at(inputs[0], op.source(index, inputs[0].type), unsure)
        if isinstance(op, ops.Piecewise):
            return self._pieces(node, op, index, unsure)
        if isinstance(op, ops.Gather):
            place, guard = self._row(op, inputs[0], inputs[1], index, unsure)
            row = self._at(inputs[0], place, unsure)
            return apply("where", node.dtype, guard, row, number(0, node.dtype))
        if is_written_out(node):
            places = itertools.product(*(range(int(size)) for size in summed_sizes(node)))
            terms = (self._term(node, index, place, unsure)[1] for place in places)
            return functools.reduce(functools.partial(apply, "add", node.dtype), terms)
        if isinstance(op, ops.Reduction | ops.Contract):
            axes, summed = axes_over(summed_sizes(node), "r")
            combine, term = self._term(node, index, summed, unsure)
            return reduce(combine, axes, term)
        if simpler := op.decompose(node):
            return self._at(simpler, index, unsure)
        return _elementwise(node, [self._at(x, index, unsure) for x in inputs])

    def _pieces(self, node: Node, op: ops.Piecewise, index: Shape, unsure: bool) -> Value:
        result = number(0, node.dtype)
        for piece in reversed(op.pieces(index, *(x.type for x in node.inputs))):
            condition = TRUE
            for margin in piece.margins:
                condition = apply("and", dtypes.bool_, condition, holds(margin))
            if condition is not FALSE:
                value = self._at(node.inputs[piece.operand], piece.source, True)
                result = apply("where", node.dtype, condition, value, result)
        return result

    def _row(
        self, op: ops.Indexed, table: Node, ids: Node, index: Shape, unsure: bool
    ) -> tuple[Shape, Value]:
        """The element of `table` that belongs to `index` of the rows, and whether one does."""
        chosen, guard = self._at(ids, index[: ids.rank], unsure), TRUE
        if op.masked and dtypes.kind(ids.dtype) == "i":
            guard = apply("less_equal", dtypes.bool_, number(0, ids.dtype), chosen)
        row = Lookup(chosen, table.shape[op.shared], False, 0).index
        return (*index[: op.shared], row, *index[ids.rank :]), guard

    def _term(self, node: Node, index: Shape, summed: Shape, unsure: bool) -> tuple[str, Value]:
        """How a reduction combines its terms, and the term at `summed` of its element `index`."""
        op = node.op
        if isinstance(op, ops.Contract):
            places = dict(zip(op.out + op.summed, index + summed, strict=True))
            pairs = zip(node.inputs, (op.left, op.right), strict=True)
            x, y = (self._at(x, tuple(places[n] for n in labels), unsure) for x, labels in pairs)
            return "add", apply("multiply", node.dtype, x, y)
        assert isinstance(op, ops.Reduction)
        kept, gone = iter(index), iter(summed)
        place = tuple(next(gone if a in op.axes else kept) for a in range(node.inputs[0].rank))
        return _combine(op.combine, node), self._at(node.inputs[0], place, unsure)


def _combine(name: str, node: Node) -> str:
    return _LOGICAL[name] if node.dtype == dtypes.bool_ else name


def _elementwise(node: Node, operands: list[Value]) -> Value:
    name = node.op.name
    if name == "where":
        operands[1] = _given(operands[0], operands[1])
    if name == "cast" and _is_masked(x := operands[0]):  # a sum can then skip unused slots
        row = apply(name, node.dtype, x.operands[1])
        return apply("where", node.dtype, x.operands[0], row, number(0, node.dtype))
    if name in ("where", "cast", "bitcast") or not dtypes.is_half(operands[0].dtype):
        return apply(name, node.dtype, *operands)
    # Like NumPy, compute on half floats in float32 and round after every operation.
    wide = [apply("cast", dtypes.float32, x) for x in operands]
    result = apply(name, dtypes.bool_ if node.dtype == dtypes.bool_ else dtypes.float32, *wide)
    return apply("cast", node.dtype, result)


def _is_masked(x: Value) -> bool:
    return isinstance(x, Apply) and x.name == "where" and x.operands[2] is number(0, x.dtype)


def _given(condition: Value, value: Value) -> Value:
    """`value` without its own masks by `condition`, such as a masked gather has.

    Other choices by it stay, since the other branch may share the work that follows them.
    """
    if not (isinstance(condition, Apply) and condition.name == "less_equal"):
        return value

    def unmasked(x: Value) -> Value:
        return x.operands[1] if _is_masked(x) and x.operands[0] is condition else x

    return Rewriter({}, unmasked).value(value)
