"""The policy for what is stored, on any device. Every other node is computed inside its readers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.index import Dim, bounds, never_negative, product
from tensorweld._graph.node import Node
from tensorweld._stages.normalise import NormalProgram

_RECOMPUTED_COST = 8  # vector instructions that are cheaper to repeat than to store
_PLACES = 4  # in how many places they may be repeated
_DEPTH = 48  # keeps kernels quick to compile, and their lowering far from the recursion limit
_REUSE = 4  # an operand that is read more often than this is computed first
_BLOCK_WORDS = 16  # blocks of quantised weights hold up to 64 bytes
MANY_PIECES = 8  # a concat of more is stored, since each piece would split its readers' loops
# A sum of so many terms repays the partial sums of tasks that share it: if it runs down the rows of
# its operands, and whichever way it runs.
_LONG_LEADING_SUM, _LONG_SUM = 2048, 8192
_TERMS_OVER_RESULTS = 2  # with fewer, there are results enough to share out instead
_SHARED_ROWS = 16  # the fewest along the first summed axis, of which every task must get some
_MANY_ROWS = 512  # are work enough for every thread
# A matrix of so many elements, in rows so long, comes from memory. For up to so many rows of
# results it is best read once, in the order in which it lies.
_STREAMED_SIZE, _STREAMED_ROW, _FEW_RESULT_ROWS = 2**20, 512, 32


class Demand(NamedTuple):
    """How a node would be read if it were not stored."""

    places: frozenset[Hashable]  # each is a stored node and a path of views down from it
    repeated: bool = False  # some element is read more than once from one place
    reused: bool = False  # and that happens in an inner loop, where only loads are affordable
    tangled: bool = False  # its indices are not simple sums of loop variables
    summed: bool = False  # it is read inside a reduction
    spent: int = 0  # the cost that its readers already repeat
    depth: int = 0

    @property
    def duplicated(self) -> bool:
        return self.repeated or len(self.places) > 1

    def joined(self, other: Demand) -> Demand:
        places = self.places if len(self.places) > _PLACES else self.places | other.places
        return Demand(places, *map(max, self[1:], other[1:]))  # type: ignore[arg-type]

    def through(self, step: Hashable) -> Demand:
        return self._replace(places=frozenset((place, step) for place in self.places))


def summed_sizes(node: Node) -> list[Dim]:
    op, types = node.op, [x.type for x in node.inputs]
    if isinstance(op, ops.Reduction):
        return [types[0].shape[axis] for axis in sorted(op.axes)]
    if isinstance(op, ops.Contract):
        return [op.extents(*types)[label] for label in op.summed]
    return []


def accumulates(node: Node) -> bool:
    """Whether a reduction is best shared out along what it sums, as one over a batch is."""
    sizes, op = summed_sizes(node), node.op
    count, results = product(sizes), node.type.size
    if count in (0, 1):
        return False
    if not isinstance(results, int):
        return False
    if not isinstance(count, int):
        return True
    if count >= max(_LONG_SUM, _TERMS_OVER_RESULTS * results):
        return not _has_many_rows(node)
    if isinstance(op, ops.Contract):
        leads = op.left[0] == op.right[0] == op.summed[0]
        if _streams_matrix(node, op):
            return True
    else:
        leads = isinstance(op, ops.Reduction) and 0 in op.axes
    return leads and count >= _LONG_LEADING_SUM and bounds(sizes[0])[0] >= _SHARED_ROWS


def _has_many_rows(node: Node) -> bool:
    """Whether it sums along the rows of a matrix, which are then best shared out whole."""
    op = node.op
    if not (isinstance(op, ops.Contract) and op.summed == op.left[-1:] == op.right[-1:]):
        return False
    return any(bounds(product(x.shape[:-1]))[0] >= _MANY_ROWS for x in node.inputs)


def _streams_matrix(node: Node, op: ops.Contract) -> bool:
    """Whether a few rows multiply a large matrix that is stored with the summed axis first."""
    for matrix, labels in zip(node.inputs, (op.left, op.right), strict=True):
        size, row = matrix.type.size, product(matrix.shape[1:])
        if labels[0] == op.summed[0] and not matrix.inputs and isinstance(size, int):
            few = int(node.type.size) <= _FEW_RESULT_ROWS * int(row)
            return few and size >= _STREAMED_SIZE and int(row) >= _STREAMED_ROW
    return False


def is_written_out(node: Node) -> bool:
    """Whether a sum becomes its few terms, and so may lie inside another.

    These are the dot products of one block of quantised weights, which a longer sum then scales.
    """
    if not (isinstance(node.op, ops.Sum) and isinstance(node.inputs[0].op, ops.DotBytes)):
        return False
    count = product(summed_sizes(node))
    return isinstance(count, int) and 1 < count <= _BLOCK_WORDS


def is_distinct(node: Node) -> bool:
    return isinstance(node.op, ops.ScatterSet) and node.op.distinct


def stored_nodes(program: NormalProgram, results: set[Node]) -> set[Node]:
    """The `results`, and the other nodes that deserve memory."""
    stored = set(results)
    demands: dict[Node, Demand] = {}
    readers: dict[Node, set[Node]] = defaultdict(set)
    donated = {program.inputs[position] for _, position in program.donations}
    for node in reversed(program.nodes):
        if not node.inputs or (node not in stored and node not in demands):
            continue
        stored.update(_needed_first(node, donated))
        if node in stored or _needs_memory(node, demands[node]):
            stored.add(node)
            # Scatters to the same distinct rows become one stage, and so are one place.
            demand = Demand(frozenset([(node.inputs[1],) if is_distinct(node) else node]))
        else:
            demand = demands[node]
        demand = demand._replace(depth=demand.depth + 1)
        for x, passed in zip(node.inputs, _passed_on(node, demand), strict=True):
            demands[x] = demands[x].joined(passed) if x in demands else passed
            readers[x].add(node)
    for node in program.nodes:
        if node in stored and node not in results and summed_sizes(node) and not accumulates(node):
            _store_after_epilogue(node, stored, readers)
    return stored


def _needed_first(node: Node, donated: set[Node]) -> Iterator[Node]:
    """A scatter's rows may come from the table, so they must be ready before it is overwritten."""
    if not isinstance(node.op, ops.Scatter) or is_distinct(node):
        return
    table, rows = node, node.inputs[2]
    while isinstance(table.op, ops.Scatter | ops.Reshape):
        table = table.inputs[0]
    while isinstance(rows.op, ops.View) and rows.inputs[0] is not table:
        rows = rows.inputs[0]
    if table in donated and rows.inputs:
        yield rows


def _needs_memory(node: Node, demand: Demand) -> bool:
    op = node.op
    if isinstance(op, ops.Scatter | ops.Fold) or demand.depth > _DEPTH:
        return True
    if is_written_out(node):
        return demand.duplicated
    if product(summed_sizes(node)) != 1:
        return demand.duplicated or demand.summed or demand.tangled or accumulates(node)
    if demand.reused and demand.tangled and not isinstance(op, ops.Reshape | ops.Broadcast):
        return True
    if isinstance(op, ops.Piecewise):
        return len(node.inputs) > MANY_PIECES or (demand.reused and len(node.inputs) == 1)
    if isinstance(op, ops.Gather):  # single elements cannot be loaded as vectors
        return demand.reused and node.type.size == node.inputs[1].type.size
    if isinstance(op, ops.View) or not demand.duplicated:
        return False
    if _widens(node) or _narrows(node):  # of the two, the half float takes less room
        return _narrows(node)
    if demand.reused:
        return _cost(node) > 0 and not _widens_integers(node)
    wide = {x for x in node.inputs if not _is_light(x, node)}
    if len(demand.places) > (_PLACES if len(wide) < 2 else 1):
        return True
    return demand.spent + _cost(node) > _RECOMPUTED_COST


def _cost(node: Node) -> int:
    cost = node.op.cost if isinstance(node.op, ops.Elementwise) else 1
    return min(cost, 1) if node.type.size == 1 else cost  # a scalar leaves the loops


def _widens(node: Node) -> bool:
    return isinstance(node.op, ops.Cast) and dtypes.is_half(node.inputs[0].dtype)


def _widens_integers(node: Node) -> bool:
    """To the type in which dot instructions add them up."""
    source = node.inputs[0].dtype
    is_narrow = dtypes.is_integer(source) and source.itemsize < node.dtype.itemsize
    return isinstance(node.op, ops.Cast) and node.dtype == dtypes.int32 and is_narrow


def _narrows(node: Node) -> bool:
    return isinstance(node.op, ops.Cast) and dtypes.is_half(node.dtype) and node.type.size != 1


def _is_light(x: Node, reader: Node) -> bool:
    """Whether reading the input `x` again adds little memory traffic."""
    if isinstance(x.op, ops.Comparison):
        return all(y in reader.inputs or isinstance(y.op, ops.Broadcast) for y in x.inputs)
    return isinstance(x.op, ops.Broadcast) or x.type.size != reader.type.size or x.type.size == 1


def _passed_on(node: Node, demand: Demand) -> Iterator[Demand]:
    """The demand that `node` puts on each of its inputs."""
    op, types = node.op, [x.type for x in node.inputs]
    if product(summed_sizes(node)) != 1:
        demand = demand._replace(summed=True)
    if isinstance(op, ops.Elementwise):
        spent = demand.spent + _cost(node) * demand.duplicated
        passed = [demand._replace(spent=spent)] * len(types)
        if isinstance(op, ops.DotBytes):  # weights are unpacked as they are read, but not inputs
            passed[1] = passed[1]._replace(reused=isinstance(node.inputs[1].op, ops.Broadcast))
        yield from passed
    elif isinstance(op, ops.Contract):
        extents = op.extents(*types)
        for position, labels in enumerate((op.left, op.right)):
            reuse = bounds(product(n for label, n in extents.items() if label not in labels))[1]
            yield _repeating(demand.through((node, position)), reuse > 1, reuse > _REUSE)
    elif isinstance(op, ops.Gather):
        table, ids = types
        many = not never_negative(table.shape[op.shared] - product(ids.shape[op.shared :]))
        source = _repeating(demand.through(node), many, many)
        yield source._replace(summed=True)
        yield demand.through((node, 1))._replace(repeated=node.type.size != ids.size, reused=False)
    elif isinstance(op, ops.Scatter):
        yield demand.through(0)
        yield demand.through(1)._replace(repeated=True, summed=True)
        yield demand._replace(summed=True)
    elif isinstance(op, ops.Reshape):
        merges = any(sum(n != 1 for n in types[0].shape[g]) > 1 for _, g in op.groups(types[0]))
        yield demand.through(op)._replace(tangled=demand.tangled or merges)
    elif isinstance(op, ops.Windows):
        overlap = not never_negative(types[0].size - node.type.size)
        yield _repeating(demand.through(op), overlap, False)._replace(tangled=True)
    else:
        grows = isinstance(op, ops.View) and not never_negative(types[0].size - node.type.size)
        yield from (_repeating(demand.through((op, n)), grows, False) for n in range(len(types)))


def _repeating(demand: Demand, repeated: bool, reused: bool) -> Demand:
    return demand._replace(repeated=demand.repeated or repeated, reused=demand.reused or reused)


def _store_after_epilogue(node: Node, stored: set[Node], readers: dict[Node, set[Node]]) -> None:
    """Store a reduction after its bias and activation, so that no reader repeats them."""
    last = node
    while len(readers[last]) == 1:
        (reader,) = readers[last]
        others = [x for x in reader.inputs if x is not last]
        if reader in stored or not isinstance(reader.op, ops.Elementwise) or _widens(reader):
            break
        if not all(isinstance(x.op, ops.Broadcast | ops.Gather) for x in others):
            break
        last = reader
    stored.remove(node)
    stored.add(last)
