"""A call laid open: its bodies over parameters of their own, to be changed and closed again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensorweld._control.calls import Branch, Checkpoint, Loop
from tensorweld._core.index import Dim
from tensorweld._graph.body import Argument, Body, results_of
from tensorweld._graph.node import Node, Type
from tensorweld._graph.walk import ordered, replace
from tensorweld._ops import Source, parameter

Bindings: TypeAlias = dict[Node, Node]  # from a parameter inside to the node outside
Maker: TypeAlias = Callable[[Hashable, Type], Node]  # a parameter, given what it will stand for


def inner(type: Type) -> Node:
    return parameter("a value in a loop or a branch", type)


def _fresh(role: Hashable, type: Type) -> Node:
    return inner(type)


class Carry(NamedTuple):
    parameter: Node
    first: Node
    update: Node


@dataclass
class _Draft:
    constants: Bindings

    def constant(self, outer: Node) -> Node:
        """The parameter through which the bodies can read `outer`."""
        self.constants[made := inner(outer.type)] = outer
        return made


@dataclass
class LoopDraft(_Draft):
    length: Dim | None
    reverse: bool = False
    carries: list[Carry] = field(default_factory=list)
    sequences: Bindings = field(default_factory=dict)
    rows: list[Node] = field(default_factory=list)

    @property
    def outputs(self) -> list[Node]:
        return [*(carry.update for carry in self.carries), *self.rows]

    @outputs.setter
    def outputs(self, outputs: Sequence[Node]) -> None:
        pairs = zip(self.carries, outputs, strict=False)
        self.carries = [carry._replace(update=update) for carry, update in pairs]
        self.rows = list(outputs[len(self.carries) :])

    def sequence(self, stack: Node) -> Node:
        """The parameter that is each row of `stack` in turn."""
        self.sequences[made := inner(Type(stack.dtype, stack.shape[1:]))] = stack
        return made

    def close(self) -> list[Node]:
        """The last carries, and then the stacked rows."""
        leaves = _leaves(self.outputs)
        carried = [carry.parameter for carry in self.carries]
        groups = [[x] for x in carried]
        stacks = _shared((x for x in leaves if x in self.sequences), self.sequences)
        bound = {*carried, *self.sequences}
        constants = _shared((x for x in leaves if x not in bound), self.constants)
        body = _body([*groups, *stacks.values(), *constants.values()], self.outputs)
        op = Loop((body,), len(carried), len(stacks), self.length, self.reverse)
        return results_of(op, [*(carry.first for carry in self.carries), *stacks, *constants])


@dataclass
class BranchDraft(_Draft):
    """Without a `selector`, it is a checkpoint."""

    branches: list[list[Node]]
    selector: Node | None = None
    recomputes: bool = False

    def close(self) -> list[Node]:
        constants = _shared(_leaves([x for some in self.branches for x in some]), self.constants)
        bodies = tuple(_body([*constants.values()], outputs) for outputs in self.branches)
        if self.selector is None:
            return results_of(Checkpoint(bodies, self.recomputes), [*constants])
        return results_of(Branch(bodies), [*constants, self.selector])


Draft: TypeAlias = LoopDraft | BranchDraft


def opened(call: Node, inputs: Sequence[Node] | None = None, make: Maker = _fresh) -> Draft:
    """`call`, or the same on other `inputs`. Those may differ in type."""
    op, inputs = call.op, call.inputs if inputs is None else inputs
    if isinstance(op, Loop):
        end = op.carries + op.sequences
        roles = [*range(op.carries), *["row"] * op.sequences, *["constant"] * (len(inputs) - end)]
        parameters = list(map(make, zip(roles, inputs, strict=True), op.body.types))
        pairs, outputs = list(zip(parameters, inputs, strict=True)), op.body.applied(parameters)
        carries = [Carry(*pair, y) for pair, y in zip(pairs[: op.carries], outputs, strict=False)]
        sequences, rows = dict(pairs[op.carries : end]), outputs[op.carries :]
        return LoopDraft(dict(pairs[end:]), op.length, op.reverse, carries, sequences, rows)
    assert isinstance(op, Branch | Checkpoint)
    parameters = list(map(make, (("constant", x) for x in inputs), op.bodies[0].types))
    constants = dict(zip(parameters, inputs, strict=False))
    branches = [body.applied(parameters) for body in op.bodies]
    if isinstance(op, Branch):
        return BranchDraft(constants, branches, inputs[-1])
    return BranchDraft(constants, branches, None, op.recomputes)


def _leaves(outputs: Sequence[Node]) -> list[Node]:
    return [x for x in ordered(outputs) if isinstance(x.op, Source | Argument)]


def _shared(leaves: Iterable[Node], bindings: Mapping[Node, Node]) -> dict[Node, list[Node]]:
    """For each node outside, the leaves that stand for it. An unbound one stands for itself."""
    found: dict[Node, list[Node]] = {}
    for leaf in leaves:
        found.setdefault(bindings.get(leaf, leaf), []).append(leaf)
    return found


def _body(groups: Sequence[Sequence[Node]], outputs: Sequence[Node]) -> Body:
    arguments = {x: Argument(n, x.type)() for n, group in enumerate(groups) for x in group}
    return Body(tuple(group[0].type for group in groups), tuple(replace(outputs, arguments)))
