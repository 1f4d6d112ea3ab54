"""Turn a graph with calls into steps, and give each value that passes between steps its memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorweld import _ops as ops
from tensorweld._control.calls import Branch, Loop
from tensorweld._core.index import Dim
from tensorweld._graph.body import Body, Call, Result
from tensorweld._graph.node import Node, Type
from tensorweld._graph.program import Program
from tensorweld._graph.walk import replace
from tensorweld._stages import in_place
from tensorweld._stages.expression import Buffer
from tensorweld._stages.flow import Choose, Flow, Pass, Point, Repeat, Straight, Swap
from tensorweld._stages.stretches import Stretch, stretches, unshaped


class Setting(NamedTuple):
    owned: Collection[Buffer] = ()  # given buffers that may be overwritten once nothing reads them
    steady: frozenset[Buffer] = frozenset()  # those that the loop around the block never changes
    trips: Dim | None = 1
    precious: Collection[Buffer] = ()  # the caller's, which only the last stretch may overwrite
    expendable: bool = True


def block(
    outputs: Sequence[Node],
    given: Mapping[Node, Buffer],
    destinations: Sequence[Buffer],
    setting: Setting,
) -> list[Flow]:
    """Steps that put the `outputs` into their `destinations`."""
    return _Block(list(map(unshaped, outputs)), given, destinations, setting).steps


def _pointer(type: Type) -> Buffer:
    return Buffer("pointer", type.dtype, type.shape, "external")


class _Block:
    def __init__(
        self,
        outputs: Sequence[Node],
        given: Mapping[Node, Buffer],
        destinations: Sequence[Buffer],
        setting: Setting,
    ) -> None:
        self.steps: list[Flow] = []
        self.homes, self.setting, self.destinations = dict(given), setting, set(destinations)
        self.owned = {*setting.owned, *destinations}.difference(setting.precious)
        pairs = reversed(list(zip(outputs, destinations, strict=True)))
        self.wishes = {node: buffer for node, buffer in pairs if buffer in self.owned}
        *parts, last = stretches(outputs, given)
        for node, buffer in list(self.wishes.items()):
            while (source := in_place.handed_on(node)) and source not in self.wishes:
                self.wishes[node := source] = buffer
        self.needed_until: dict[Node, int] = {}  # each stretch and each barrier is a moment
        for number, part in enumerate([*parts, last]):
            self.needed_until |= dict.fromkeys(part.reads, 2 * number)
            taken = map(unshaped, part.barrier.inputs) if part.barrier else outputs
            self.needed_until |= dict.fromkeys(taken, 2 * number + 1)
        self.tenants = {buffer: node for node, buffer in given.items()}
        for number, part in enumerate(parts):
            self.now = 2 * number
            self._stretch(part)
            self.now += 1
            assert part.barrier
            self._barrier(part.barrier)
        self._finish(last, outputs, destinations)

    def _until(self, buffer: Buffer) -> int:
        return self.needed_until.get(self.tenants[buffer], -1) if buffer in self.tenants else -1

    def _house(self, node: Node, buffer: Buffer) -> Buffer:
        self.homes[node], self.tenants[buffer] = buffer, node
        self.needed_until[node] = max(self.needed_until.get(node, 0), self.now)
        return buffer

    def _vacant(self, node: Node, wanted: bool = True) -> Buffer:
        """Memory for `node` that holds nothing of use: its destination, if that is free."""
        buffer = self.wishes.get(node) if wanted else None
        if buffer is None or self._until(buffer) >= self.now:
            self.owned.add(buffer := Buffer("value", node.dtype, node.shape, "scratch"))
        return self._house(node, buffer)

    def _dying(self, node: Node | None, among: Sequence[Node]) -> Buffer | None:
        """The memory of `node`, if only one of the operands at hand still needs it."""
        if node is None or among.count(node) != 1:
            return None
        buffer = self.homes[node]
        is_over = self.tenants.get(buffer) is node and self._until(buffer) == self.now
        return buffer if is_over and buffer in self.owned else None

    def _straight(
        self,
        reads: Iterable[tuple[Node, Buffer]],
        stores: Sequence[tuple[Node, Buffer]],
        last: bool,
    ) -> None:
        inputs = dict(reads)
        parameters = {x: ops.parameter("a stored value", x.type) for x in inputs}
        outputs, buffers = [x for x, _ in stores], [buffer for _, buffer in stores]
        places = {buffer: n for n, buffer in enumerate(inputs.values())}
        program = Program(
            tuple(parameters.values()),
            tuple(replace(outputs, parameters)),
            tuple((n, places[buffer]) for n, buffer in enumerate(buffers) if buffer in places),
            expendable=self.setting.expendable or not last,
        )
        steady, trips = self.setting.steady, self.setting.trips
        self.steps.append(Straight(program, tuple(inputs.values()), tuple(buffers), steady, trips))

    def _stretch(self, part: Stretch) -> None:
        reads, stores = [(x, self.homes[x]) for x in part.reads], []
        for node in part.stores:
            buffer = self._dying(in_place.origin_among(node, part.reads), part.reads)
            stores.append((node, self._house(node, buffer) if buffer else self._vacant(node)))
        if stores:
            self._straight(reads, stores, False)

    def _finish(
        self, part: Stretch, outputs: Sequence[Node], destinations: Sequence[Buffer]
    ) -> None:
        stored = [x for x in outputs if x not in part.stores]
        stores = [
            (node, buffer)
            for node, buffer in zip(outputs, destinations, strict=True)
            if node in part.stores or self.homes[node] is not buffer
        ]
        # A precious buffer is an input even if nothing reads it, so that it waits for the checks.
        old = [self.tenants[buffer] for _, buffer in stores if buffer in self.setting.precious]
        if stores:
            self._straight(((x, self.homes[x]) for x in (*part.reads, *stored, *old)), stores, True)

    def _own_copy(self, node: Node, result: Node, among: Sequence[Node], moves: bool) -> Buffer:
        """Memory that holds `node`, and in which `result` can be made."""
        buffer, source = self._dying(node, among), self.homes[node]
        if buffer and not (moves and buffer in self.destinations):
            return self._house(result, buffer)
        buffer = self._vacant(result, not moves)
        self._straight([(node, source)], [(node, buffer)], False)
        return buffer

    def _barrier(self, node: Node) -> None:
        op, inputs = node.op, list(map(unshaped, node.inputs))
        buffers = [self.homes[x] for x in inputs]
        if isinstance(op, ops.SortKeys):
            self.steps.append(Pass(node, (), self._own_copy(inputs[0], node, inputs, False)))
        elif not isinstance(op, Call):
            self.steps.append(Pass(node, tuple(buffers), self._vacant(node)))
        else:
            results = [Result(position, x)(node) for position, x in enumerate(op.results)]
            if isinstance(op, Loop):
                self._loop(op, inputs, results)
            else:
                self._branches(node, op, inputs, results)

    def _branches(self, call: Node, op: Call, inputs: list[Node], results: list[Node]) -> None:
        buffers, homes, owned = [self.homes[x] for x in inputs], [], []
        for position, result in enumerate(results):
            source = in_place.passed_through(call, position)
            buffer = self._dying(source and unshaped(source), inputs)
            homes.append(self._house(result, buffer) if buffer else self._vacant(result))
            owned += [buffer] if buffer else []
        if isinstance(op, Branch):
            branches = [_body(body, buffers, homes, Setting(owned)) for body in op.bodies]
            self.steps.append(Choose(buffers[-1], branches))
        else:
            setting = Setting(owned, self.setting.steady, self.setting.trips)
            self.steps += _body(op.bodies[0], buffers, homes, setting)

    def _loop(self, loop: Loop, inputs: list[Node], results: list[Node]) -> None:
        count, end = loop.carries, loop.carries + loop.sequences
        buffers, given, destinations = [self.homes[x] for x in inputs], [], []
        advances: list[Flow] = []
        for position, result in enumerate(results[:count]):
            moves = not in_place.stays(loop, position)
            current = following = self._own_copy(inputs[position], result, inputs, moves)
            if moves:
                first, current, following = current, _pointer(result.type), _pointer(result.type)
                second = Buffer("value", result.dtype, result.shape, "scratch")
                self.steps += [Point(current, first), Point(following, second)]
                advances.append(Swap(current, following))
                self.owned.add(self._house(result, current))
            given.append(current)
            destinations.append(following)

        def row(stack: Buffer, type: Type) -> Buffer:
            assert loop.length is not None
            pointer = _pointer(type)
            step = -pointer.bytes if loop.reverse else pointer.bytes
            self.steps.append(Point(pointer, stack, (1 - loop.length) * step * loop.reverse))
            advances.append(Point(pointer, pointer, step))
            return pointer

        setting = Setting(tuple(given), frozenset(buffers[end:]), loop.length)
        given += [*map(row, buffers[count:end], loop.body.types[count:end]), *buffers[end:]]
        stacks = map(self._vacant, results[count:])
        destinations += map(row, stacks, (x.type for x in loop.body.outputs[count:]))
        body = [*_body(loop.body, given, destinations, setting), *advances]
        self.steps.append(Repeat(given[0] if loop.length is None else loop.length, body))


def _body(
    body: Body, buffers: Sequence[Buffer], destinations: Sequence[Buffer], setting: Setting
) -> list[Flow]:
    return block(
        body.outputs, dict(zip(body.arguments, buffers, strict=False)), destinations, setting
    )
