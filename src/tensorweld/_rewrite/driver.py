"""The driver: it owns the graph and the use counts, and applies rules until none fires.

Nodes are immutable, so a rewrite is a forwarding pointer from the old node to the new one. Use
counts follow those pointers, which keeps them exact without ever rescanning the graph.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from tensorweld._core.errors import DeviceError, DTypeError, RewriteError, ShapeError
from tensorweld._graph.node import Node, Op
from tensorweld._graph.verify import fault_in_replacement
from tensorweld._graph.walk import use_counts
from tensorweld._ops import ToDevice
from tensorweld._rewrite.rule import Rule

_MOST_SWEEPS = 16
_FIRINGS_FOR_EACH_NODE = 20
_SPARE_FIRINGS = 2000


def rewrite(roots: Sequence[Node], rules: Sequence[Rule]) -> tuple[list[Node], list[str]]:
    """The roots at a fixed point, and the rules that fired, in the order of their first firing.

    Inputs are settled before their readers, and of the rules that fit a node the first wins.
    """
    fired: dict[str, None] = {}
    for _ in range(_MOST_SWEEPS):
        sweep = _Sweep(roots, rules)
        roots = [sweep.settle(root) for root in roots]
        fired |= sweep.fired
        if not sweep.has_freed_a_node():
            break
    return list(roots), list(fired)


class _Sweep:
    def __init__(self, roots: Sequence[Node], rules: Sequence[Rule]) -> None:
        self.fired: dict[str, None] = {}
        self._rules = rules
        self._rules_by_op: dict[type[Op], list[Rule]] = {}
        self._uses: dict[Node, int] = dict(use_counts(roots))
        self._asked: dict[Node, int] = {}  # the counts above 1 that rules have seen
        self._forward: dict[Node, Node] = {}
        self._history: dict[Node, tuple[Node, str | None]] = {}
        self._settled: set[Node] = set()
        self._budget = _SPARE_FIRINGS + _FIRINGS_FOR_EACH_NODE * len(self._uses)
        self._latest: deque[str] = deque(maxlen=_SPARE_FIRINGS // 4)

    def has_freed_a_node(self) -> bool:
        """Whether a node lost readers after a rule declined because it had them."""
        return any(0 < self._uses.get(node, 0) < seen for node, seen in self._asked.items())

    def settle(self, root: Node) -> Node:
        stack = [root]
        waiting: dict[Node, None] = {}  # the path of nodes whose inputs are being settled
        while stack:
            node = self._current(stack.pop())
            if node in self._settled:
                continue
            inputs = [self._current(x) for x in node.inputs]
            if pending := [x for x in inputs if x not in self._settled]:
                waiting[node] = None
                if any(x in waiting for x in pending):
                    raise self._cycle(
                        x for n in waiting for x in n.inputs if self._current(x) in waiting
                    )
                stack += [node, *reversed(pending)]
                continue
            waiting.pop(node, None)
            if (rebuilt := node.with_inputs(inputs)) is not node:
                self._move(node, rebuilt, None)
            elif not self._try_rules(node):
                self._settled.add(node)
                continue
            stack.append(node)
        return self._current(root)

    def _try_rules(self, node: Node) -> bool:
        kind = type(node.op)
        if kind not in self._rules_by_op:
            self._rules_by_op[kind] = [r for r in self._rules if issubclass(kind, r._kinds)]
        for rule in self._rules_by_op[kind]:
            try:
                result = rule._apply(node, self._count)
            except (DeviceError, DTypeError, ShapeError) as error:
                raise RewriteError(f"rule {rule.name!r} failed on {node}: {error}") from error
            if result is None:
                continue
            if node.device and not result.device:
                result = ToDevice(node.device)(result)
            if result is node:
                continue
            if fault := fault_in_replacement(node, result):
                raise RewriteError(f"rule {rule.name!r} {fault}")
            self._spend(rule)
            self._move(node, result, rule.name)
            return True
        return False

    def _spend(self, rule: Rule) -> None:
        self.fired[rule.name] = None
        self._latest.append(rule.name)
        self._budget -= 1
        if self._budget < 0:
            raise _endless(self._latest)

    def _count(self, node: Node) -> int:
        count = self._uses.get(node, 0)
        if count > 1:
            self._asked[node] = max(count, self._asked.get(node, 0))
        return count

    def _current(self, node: Node) -> Node:
        end = node
        while end in self._forward:
            end = self._forward[end]
        while node is not end:
            following = self._forward[node]
            self._forward[node], node = end, following
        return end

    def _move(self, old: Node, new: Node, cause: str | None) -> None:
        """Make every reader of `old` read `new`."""
        self._history[old] = (new, cause)
        if self._current(new) is old:
            raise self._cycle([old])
        self._add_uses([new], self._uses.pop(old, 0))
        self._forward[old] = new
        self._add_uses(old.inputs, -1)

    def _add_uses(self, nodes: Iterable[Node], change: int) -> None:
        """A node that gains its first reader, or loses its last, passes that on to its inputs."""
        stack = [(node, change) for node in nodes]
        while stack:
            node, change = stack.pop()
            node = self._current(node)
            before = self._uses.get(node, 0)
            self._uses[node] = before + change
            if (before > 0) != (before + change > 0):
                stack += [(x, 1 if change > 0 else -1) for x in node.inputs]

    def _cycle(self, starts: Iterable[Node]) -> RewriteError:
        causes: dict[Node, str | None] = {}
        for node in starts:
            while node in self._history and node not in causes:
                following, causes[node] = self._history[node]
                node = following
        return _endless([cause for cause in causes.values() if cause] or self._latest)


def _endless(names: Iterable[str]) -> RewriteError:
    listed = ", ".join(map(repr, sorted(set(names))))
    return RewriteError(
        f"the graph never settles, because of a cycle among these rules: {listed}; "
        "a rule must not undo another, nor match its own result for ever"
    )
