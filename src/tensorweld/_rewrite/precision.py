"""Mixed precision: round to bfloat16 what is read many times, and go on computing in float32.

It runs on the finished graph, derivatives and optimiser included, so nothing is differentiated
through a rounding. Results, and whatever an optimiser reads of its state, are left as they are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.index import Dim, bounds, product
from tensorweld._graph.body import each_body
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered

NAME = "mixed_precision"

_LEAST_COLUMNS = 32  # a narrower row of bfloat16 would not fill a cache line
_SLOTS_FOR_A_ROW = 2  # with fewer, rounding a table takes longer than reading it as it is
_LEAST_SIDE = 32  # of a product whose operands repay their rounding


def narrowed(roots: Sequence[Node], products: bool) -> list[Node]:
    """`products` says whether the device multiplies bfloat16 faster than float32."""
    roots = each_body(roots, lambda outputs: narrowed(outputs, products))
    graph = _Graph(roots)
    gathers, values = set[Node](), set[Node]()
    for node in (x for x in graph.nodes if x.dtype == dtypes.float32):
        if isinstance(node.op, ops.ScatterAdd):
            values.update(_repeated_rows(node))
        elif (bag := graph.bag_of(node)) and graph.repays_rounding(node):
            gathers.add(node)
            values.update(graph.saved_from(bag))
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        inputs = [_rounded(new[x]) if x in values and x.inputs else new[x] for x in node.inputs]
        if node in gathers:
            new[node] = ops.cast(node.op(_narrow(inputs[0]), inputs[1]), node.dtype)
        elif products and _is_large_product(node):
            new[node] = node.op(*map(_rounded, inputs))
        else:
            new[node] = node.with_inputs(inputs)
    return [new[root] for root in roots]


def _narrow(x: Node) -> Node:
    if isinstance(x.op, ops.Cast) and dtypes.is_bfloat16(x.inputs[0].dtype):
        return x.inputs[0]
    return ops.cast(x, dtypes.bfloat16)


def _rounded(x: Node) -> Node:
    if isinstance(x.op, ops.Transpose):  # one copy then serves the way there and the way back
        return x.op(_rounded(x.inputs[0]))
    return ops.cast(_narrow(x), x.dtype)


def _at_least(size: Dim, least: int) -> bool:
    return bounds(size)[1] >= least


def _has_wide_rows(node: Node, op: ops.Indexed) -> bool:
    return _at_least(product(node.inputs[0].shape[op.shared + 1 :]), _LEAST_COLUMNS)


def _is_large_product(node: Node) -> bool:
    if not isinstance(op := node.op, ops.Contract) or node.dtype != dtypes.float32:
        return False
    if any(map(_slides, node.inputs)):  # overlapping windows would have to be copied out
        return False
    extents = op.extents(*(x.type for x in node.inputs))
    sides = op.summed, set(op.left) - set(op.right), set(op.right) - set(op.left)
    return all(_at_least(product(extents[n] for n in side), _LEAST_SIDE) for side in sides)


def _slides(x: Node) -> bool:
    while isinstance(x.op, ops.View) and not isinstance(x.op, ops.Windows):
        x = x.inputs[0]
    return isinstance(x.op, ops.Windows)


def _repeated_rows(scatter: Node) -> Iterator[Node]:
    """The rows that a scatter adds for several ids each, as the gradient of a bag does."""
    op, (_, ids, rows) = scatter.op, scatter.inputs
    assert isinstance(op, ops.ScatterAdd)
    parts = rows.inputs if isinstance(rows.op, ops.Multiply | ops.Where) else [rows]
    for part in parts if _has_wide_rows(scatter, op) else ():
        if isinstance(part.op, ops.Broadcast) and part.dtype == dtypes.float32:
            repeats = product(part.shape[axis] for axis in part.op.axes)
            if max(part.op.axes) < ids.rank and 0 not in part.op.axes and repeats != 1:
                yield part.inputs[0]


class _Graph:
    def __init__(self, roots: Sequence[Node]) -> None:
        self.nodes, self.roots = ordered(roots), set(roots)
        self.readers: dict[Node, set[Node]] = defaultdict(set)
        for node in self.nodes:
            for x in node.inputs:
                self.readers[x].add(node)
        self.bags = {bag for node in self.nodes if (bag := self.bag_of(node))}

    def only_reader(self, node: Node) -> Node | None:
        readers = self.readers[node]
        return next(iter(readers)) if len(readers) == 1 and node not in self.roots else None

    def bag_of(self, gather: Node) -> Node | None:
        """The sum of the rows that `gather` looks up, which may be masked or weighted first."""
        if not isinstance(op := gather.op, ops.Gather) or not _has_wide_rows(gather, op):
            return None
        picks, waiting = set(range(op.shared, gather.inputs[1].rank)), [gather]
        for rows in waiting:
            for reader in self.readers[rows]:
                if isinstance(reader.op, ops.Sum) and picks.issuperset(reader.op.axes):
                    return reader
                if isinstance(reader.op, ops.Contract) and reader.op.summed:
                    labels = reader.op.left if rows is reader.inputs[0] else reader.op.right
                    if {labels[axis] for axis in picks}.issuperset(reader.op.summed):
                        return reader
                if isinstance(reader.op, ops.Multiply | ops.Where) and _spread(reader, rows):
                    waiting.append(reader)
        return None

    def repays_rounding(self, gather: Node) -> bool:
        """A batch of unknown size counts as large if the table's whole gradient is made for it."""
        table, ids = gather.inputs
        same = [x for x in self.readers[table] if isinstance(x.op, ops.Gather)]
        elements = sum(x.type.size for x in same)
        if isinstance(elements, int) and isinstance(table.type.size, int):
            return elements >= _SLOTS_FOR_A_ROW * table.type.size
        scatters = (x for x in self.readers[ids] if isinstance(x.op, ops.ScatterAdd))
        return any(x.type == table.type and _starts_empty(x) for x in scatters)

    def saved_from(self, bag: Node) -> Iterator[Node]:
        """What a bag becomes after its bias and activation, if that is kept for several readers."""
        last = bag
        while (reader := self.only_reader(last)) and isinstance(reader.op, ops.Elementwise):
            others = [x for x in reader.inputs if x is not last and x not in self.bags]
            if not all(isinstance(x.op, ops.Broadcast) for x in others):
                return
            last = reader
        if len(self.readers[last]) > 1 and last.dtype == dtypes.float32:
            yield last


def _spread(reader: Node, rows: Node) -> bool:
    return all(x is rows or isinstance(x.op, ops.Broadcast) for x in reader.inputs)


def _starts_empty(scatter: Node) -> bool:
    while isinstance(scatter.op, ops.ScatterAdd):
        scatter = scatter.inputs[0]
    return ops.uniform_value(scatter) is not None
