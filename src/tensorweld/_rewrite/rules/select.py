"""Select first: compute one bucket for each sample, and not all of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tensorweld._core import dtypes
from tensorweld._core.index import Dim, Shape, product
from tensorweld._graph.node import Node
from tensorweld._ops import (
    Broadcast,
    Contract,
    Elementwise,
    Gather,
    Identity,
    Rectify,
    Reshape,
    StopGradient,
    ToDevice,
    add,
    broadcast,
    broadcast_to,
    contract,
    multiply,
    reshape,
    transpose,
)
from tensorweld._rewrite.patterns import Uses, of
from tensorweld._rewrite.rule import rule, some


def _examples() -> list[Node]:
    product = contract(some(5, 3), [0, 1], some(3, 8), [1, 2], [0, 2])
    hidden = Rectify()(add(product, broadcast_to(some(8), (5, 8))))
    batched = contract(some(5, 4, 3), [0, 1, 2], some(4, 3), [1, 2], [0, 1])
    tables = [reshape(multiply(hidden, hidden), (5, 4, 2)), batched]
    return [Gather(shared=1)(table, some(5, dtype=dtypes.int32)) for table in tables]


@rule(of(Gather, "table", "ids"), examples=_examples)
def select_first(node: Node, table: Node, ids: Node, uses: Uses) -> Node | None:
    """The gathered weights of a product are only an address to the back end, and never stored."""
    if node.op != Gather(shared=ids.rank) or table.type.size == 0:
        return None
    selection = _Selection(table.shape, ids)
    region = selection.region(table, uses)
    if all(isinstance(inner.op, Reshape) for inner in region):
        return None
    picked: dict[Node, Node] = {}
    for inner in reversed(region):
        if isinstance(inner.op, Contract):
            picked[inner] = selection.of_product(inner, inner.op)
            continue
        operands = [picked.get(x) or selection.of_leaf(x) for x in inner.inputs]
        picked[inner] = operands[0] if isinstance(inner.op, Reshape) else inner.op(*operands)
    # If every bucket is alike the ids would go unread, and a bad one would no longer raise.
    return picked[table] if selection.reads_ids else None


class _Selection:
    """Takes one bucket of any node that can be reshaped to `shape`.

    The axes of `shape` serve as labels: first those of the samples, then the bucket's, then the
    rest. Negative labels are axes that a product sums over.
    """

    def __init__(self, shape: Shape, ids: Node) -> None:
        self.shape, self.ids, self.bucket = shape, ids, ids.rank
        self.samples = list(range(ids.rank))
        self.result = [axis for axis in range(len(shape)) if axis != self.bucket]
        self.reads_ids = False

    def region(self, table: Node, uses: Uses) -> list[Node]:
        """The nodes whose other buckets nobody reads, each before its inputs."""
        region: list[Node] = []
        reads: Counter[Node] = Counter()
        stack = [table]
        while stack:
            node = stack.pop()
            reads[node] += 1
            if self._passes_through(node) and reads[node] == uses(node):
                region.append(node)
                stack += () if isinstance(node.op, Contract) else node.inputs
        return region

    def _passes_through(self, node: Node) -> bool:
        if isinstance(node.op, Contract):
            return self._split(node.shape) is not None
        if isinstance(node.op, Identity):  # a check, for one, must see every element
            return isinstance(node.op, StopGradient | ToDevice)
        return isinstance(node.op, Elementwise | Reshape)

    def _split(self, shape: Shape) -> list[list[int]] | None:
        """For each axis of `shape`, the labels that it divides into."""
        groups: list[list[int]] = []
        label = 0
        for size in shape:
            groups.append([])
            while product(self.shape[n] for n in groups[-1]) != size:
                if label == len(self.shape):
                    return None
                groups[-1].append(label)
                label += 1
        if not groups:
            return None
        groups[-1] += range(label, len(self.shape))  # what is left has size 1
        return groups

    def of_leaf(self, node: Node) -> Node:
        labels = list(range(len(self.shape)))
        if isinstance(node.op, Broadcast) and (groups := self._split(node.shape)):
            labels = [n for a, group in enumerate(groups) if a not in node.op.axes for n in group]
            node = node.inputs[0]
        node, labels = self._pick(reshape(node, [self.shape[n] for n in labels]), labels)
        absent = [axis for axis, n in enumerate(self.result) if n not in labels]
        return broadcast(node, [self.shape[n] for n in self.result], absent)

    def of_product(self, node: Node, op: Contract) -> Node:
        groups = dict(zip(op.out, self._split(node.shape) or (), strict=True))

        def operand(x: Node, old: Sequence[int]) -> tuple[Node, list[int]]:
            sizes: dict[int, Dim] = {}
            for label, size in zip(old, x.shape, strict=True):
                kept = groups.get(label)
                sizes |= {-1 - label: size} if kept is None else {n: self.shape[n] for n in kept}
            return self._pick(reshape(x, list(sizes.values())), list(sizes))

        left, right = operand(node.inputs[0], op.left), operand(node.inputs[1], op.right)
        return contract(*left, *right, self.result)

    def _pick(self, x: Node, labels: list[int]) -> tuple[Node, list[int]]:
        """Each sample's bucket of `x`, and the labels of its axes."""
        if self.bucket not in labels:
            return x, labels
        self.reads_ids = True
        shared = [n for n in self.samples if n in labels]
        rest = [n for n in labels if n != self.bucket and n not in shared]
        x = transpose(x, [labels.index(n) for n in (*shared, self.bucket, *rest)])
        if shared:
            absent = [n for n in self.samples if n not in shared]
            x = broadcast(x, self.ids.shape + x.shape[len(shared) :], absent)
        return Gather(shared=self.ids.rank if shared else 0)(x, self.ids), self.samples + rest
