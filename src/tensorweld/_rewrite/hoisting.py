"""Take out of loops the work that does not wait for the step before.

What is the same in every step is done once. A product that only reads the sequences is made for all
steps beforehand, and one that no later step reads is made for all of them afterwards.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import reduce

from tensorweld import _ops as ops
from tensorweld._control.calls import Loop
from tensorweld._control.drafts import Carry, LoopDraft, opened
from tensorweld._control.pruning import Results, each_call
from tensorweld._core.index import bounds, never_negative, total
from tensorweld._graph import walk
from tensorweld._graph.body import Call
from tensorweld._graph.node import Node
from tensorweld._rewrite.requirements import requirements_of
from tensorweld._transforms.batch import batch

NAME = "leave_loop"
_MOST_GROWTH = 4  # a new stack may be so many times those that the loop reads and writes anyway


def hoisted(roots: Sequence[Node]) -> tuple[list[Node], bool]:
    """And whether anything has left a loop."""
    moved: list[Node] = []

    def change(call: Node, inputs: list[Node]) -> Results | None:
        if not isinstance(call.op, Loop):
            return None
        loop = opened(call, inputs)
        assert isinstance(loop, LoopDraft)
        mover = _Mover(loop)
        results = mover.results()
        moved.extend(mover.moved)
        return dict(enumerate(results))

    return each_call(roots, change), bool(moved)


class _Mover:
    def __init__(self, loop: LoopDraft) -> None:
        self.loop, self.moved = loop, list[Node]()
        self.room = _MOST_GROWTH * total(x.type.bytes for x in (*loop.sequences, *loop.rows))

    def results(self) -> list[Node]:
        self._take_in_broadcasts()
        self._constant_work()
        if self.loop.length is None:
            return self.loop.close()
        self._early_products()
        return self._late_products()

    def _swap(self, replacements: dict[Node, Node]) -> None:
        self.loop.outputs = walk.replace(self.loop.outputs, replacements)

    def _survey(self) -> list[Node]:
        """Find which nodes differ from step to step, and which of them cannot be moved."""
        loop, order = self.loop, walk.ordered(self.loop.outputs)
        carried = [x.parameter for x in loop.carries]
        self.varying = walk.dependents(order, [*carried, *loop.sequences])
        # A loop that does not run must not raise, nor wait for another that never ends.
        runs = loop.length is not None and bounds(loop.length)[0] > 0
        calls = [x for x in order if isinstance(x.op, Call) and (x in self.varying or not runs)]
        checks = [x for x in order if x not in self.varying and _can_raise(x)]
        self.risky = walk.dependents(order, calls if runs else calls + checks)
        self.bound = self.risky | walk.dependents(order, carried)
        return order

    def _take_in_broadcasts(self) -> None:
        """An operand that only repeats a smaller one need not be stored."""
        loop, inside = self.loop, {}
        for x, outer in [*loop.constants.items(), *loop.sequences.items()]:
            if (value := ops.uniform_value(outer)) is not None:
                inside[x] = ops.full_like(x, value)
            elif isinstance(outer.op, ops.Broadcast):
                (source,), axes = outer.inputs, outer.op.axes
                bind = loop.sequence if x in loop.sequences and 0 not in axes else loop.constant
                axes = tuple(n - 1 for n in axes if n) if x in loop.sequences else axes
                inside[x] = ops.broadcast(bind(source), x.shape, axes)
        self._swap(inside)

    def _constant_work(self) -> None:
        order, light = self._survey(), set[Node]()
        for node in order:
            op, inputs = node.op, node.inputs
            is_cheap = isinstance(op, ops.Elementwise) and op.cost <= 1 and node.type.size != 1
            spread = all(x in light and not isinstance(x.op, ops.Source) for x in inputs)
            if not inputs or isinstance(op, ops.View | ops.Identity) or (is_cheap and spread):
                light.add(node)
        fixed = {x for x in order if x not in self.bound and x not in self.varying} - light
        found = [x for x in walk.ordered(self.loop.outputs, stop=fixed) if x in fixed]
        outside = walk.replace(found, self.loop.constants)
        self._swap(dict(zip(found, map(self.loop.constant, outside), strict=True)))
        self.moved += found

    def _is_product_with_constant(self, node: Node) -> bool:
        is_product = isinstance(node.op, ops.Contract) and bool(node.op.summed)
        return is_product and sum(x in self.varying for x in node.inputs) == 1

    def _fits(self, *nodes: Node) -> bool:
        return never_negative(self.room - total(x.type.bytes for x in nodes))

    def _stacked(self, nodes: Sequence[Node], stacks: dict[Node, Node]) -> list[Node]:
        """For all steps at once, outside the loop."""
        assert self.loop.length is not None
        stand_ins = {x: ops.parameter("a row", x.type) for x in stacks}
        outside = walk.replace(nodes, stand_ins | self.loop.constants)
        rows = {stand_ins[x]: stack for x, stack in stacks.items()} | self.loop.sequences
        return batch(outside, rows, self.loop.length)

    def _early_products(self) -> None:
        order = self._survey()
        able = {x for x in order if x not in self.bound and self._is_product_with_constant(x)}
        able = set(filter(self._fits, able))
        found = [x for x in walk.ordered(self.loop.outputs, stop=able) if x in able]
        self._swap(dict(zip(found, map(self.loop.sequence, self._stacked(found, {})), strict=True)))
        self.moved += found

    def _late_products(self) -> list[Node]:
        loop, count = self.loop, len(self.loop.carries)
        carries, rows = dict(enumerate(loop.carries)), dict(enumerate(loop.rows, count))
        order, uses = self._survey(), walk.use_counts(loop.outputs)
        terms: dict[int, list[Node]] = {}
        kept: list[Node] = []
        for n, carry in carries.items():
            found = _terms(carry, uses)
            if late := [x for x in found if self._can_wait(x, uses)]:
                update = reduce(ops.add, [x for x in found if x not in late], carry.parameter)
                terms[n], carries[n] = late, carry._replace(update=update)
                kept += [x for term in late for x in self._kept_for([_beneath(term)])]
        needed = set(walk.ordered([*(x.update for x in carries.values()), *kept]))
        able = [x for x in order if x not in needed and self._is_product_with_constant(x)]
        after = walk.dependents(order, able)
        for n, row in list(rows.items()):
            work = [x for x in walk.ordered([row]) if x in after]
            if work and self._can_follow(work) and self._fits(*self._kept_for(work)):
                terms[n] = [rows.pop(n)]
                kept += self._kept_for(work)
        results = {n: x.first for n, x in carries.items()}
        staying = [n for n, x in carries.items() if n not in terms or x.update is not x.parameter]
        loop.carries = [carries[n] for n in staying]
        loop.rows = list(dict.fromkeys([*rows.values(), *kept]))
        closed = loop.close()
        stacks = dict(zip(loop.rows, closed[len(staying) :], strict=True))
        results |= dict(zip(staying, closed, strict=False)) | {
            n: stacks[x] for n, x in rows.items()
        }
        for n, late in terms.items():
            whole = self._stacked(late, {x: stacks[x] for x in kept})
            results[n] = reduce(_plus, map(_summed, whole), results[n]) if n < count else whole[0]
            self.moved += late
        return [results[n] for n in range(len(results))]

    def _kept_for(self, work: Sequence[Node]) -> list[Node]:
        """What must be kept of each step for `work` to be done afterwards."""
        inside = set(work)
        found = dict.fromkeys(_beneath(x) for node in work for x in node.inputs if x not in inside)
        return [x for x in found if x in self.varying and x not in self.loop.sequences]

    def _can_follow(self, work: Sequence[Node]) -> bool:
        """Whether it is plain work, of which nothing is much larger than what a step keeps."""
        is_safe = all(x in self.varying or x not in self.risky for y in work for x in y.inputs)
        return is_safe and all(not isinstance(x.op, Call) and self._fits(x) for x in work)

    def _can_wait(self, term: Node, uses: Counter[Node]) -> bool:
        product = _beneath(term)
        if not (isinstance(product.op, ops.Contract) and _used_once(term, uses)):
            return False
        is_safe = all(x in self.varying or x not in self.risky for x in product.inputs)
        return term in self.varying and is_safe and self._fits(*self._kept_for([product]))


def _can_raise(node: Node) -> bool:
    return isinstance(node.op, ops.CheckIndex) or bool(requirements_of([node]))


def _beneath(x: Node) -> Node:
    while isinstance(x.op, ops.Reshape | ops.Transpose | ops.Windows):
        (x,) = x.inputs
    return x


def _used_once(x: Node, uses: Counter[Node]) -> bool:
    return uses[x] == 1 and (_beneath(x) is x or _used_once(x.inputs[0], uses))


def _terms(carry: Carry, uses: Counter[Node]) -> list[Node]:
    """What each step adds to `carry`, if that is all that becomes of it."""
    found, waiting = [], [carry.update]
    while waiting:
        x = waiting.pop()
        if isinstance(x.op, ops.Add) and uses[x] == 1:
            waiting += reversed(x.inputs)
        else:
            found.append(x)
    is_sum = uses[carry.parameter] == 1 and carry.parameter in found
    return [x for x in found if x is not carry.parameter] if is_sum else []


def _plus(first: Node, products: Node) -> Node:
    """A sum of products starts from zero anyway."""
    return products if ops.uniform_value(first) == 0 else ops.add(first, products)


def _summed(stack: Node) -> Node:
    """Over axis 0, within the product that `stack` is a view of."""
    op = stack.op
    if isinstance(op, ops.Reshape):
        return ops.reshape(_summed(stack.inputs[0]), stack.shape[1:])
    if isinstance(op, ops.Transpose) and op.order[0] == 0:
        return ops.transpose(_summed(stack.inputs[0]), [n - 1 for n in op.order[1:]])
    if not isinstance(op, ops.Contract):
        return ops.Sum((0,))(stack)
    operands = []
    for x, own, other in zip(stack.inputs, (op.left, op.right), (op.right, op.left), strict=True):
        alone = op.out[0] in own and op.out[0] not in other
        operands.append((ops.Sum((0,))(x), own[1:]) if alone else (x, own))
    return ops.contract(*operands[0], *operands[1], op.out[1:])
