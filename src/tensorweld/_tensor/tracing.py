"""What a traced parameter stands for when Python asks to read a value."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from tensorweld._core.callers import calling_line
from tensorweld._core.errors import TraceError
from tensorweld._graph.node import Node, Type
from tensorweld._graph.walk import ordered, replace
from tensorweld._ops import Parameter, parameter

ACTIVE: ContextVar[tuple[Trace, ...]] = ContextVar("traces", default=())
"""The transforms that this thread is inside, from the outermost in."""

_ADVICE = {
    "jit": "Use tw.where, tw.cond or tw.while_loop, list the argument in static_argnums or "
    "static_argnames, or return the tensor and read it outside",
    "vmap": "Use tw.where, tw.cond or tw.while_loop, give the argument in_axes=None, or return "
    "the tensor and read it outside",
}
_GENERAL_ADVICE = (
    "Use tw.where, tw.cond or tw.while_loop; for a slice that moves, x[i : i + n]; to index "
    "a NumPy array, tw.asarray of it; or return the tensor and read it outside"
)


class Trace:
    """One application of a transform. Its parameters mean something only while it is entered."""

    def __init__(self, transform: str, function: str) -> None:
        self.transform, self.function = transform, function
        self.entered: list[None] = []  # a list, because threads append and pop atomically
        self.rules: list[str] = []  # rewrites that transforms inside this one have applied

    @property
    def repeats(self) -> bool:
        return self.transform in ("scan", "while_loop", "fori_loop")

    def __str__(self) -> str:
        return f"{self.transform}({self.function})"

    def __enter__(self) -> Self:
        self.entered.append(None)
        ACTIVE.set((*ACTIVE.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        ACTIVE.set(ACTIVE.get()[:-1])
        self.entered.pop()

    def parameter(
        self, title: str, type: Type, device: str | None, value: Node | None = None
    ) -> Node:
        """A fresh parameter. Reading it gives `value`, or without one an error."""
        node = parameter(title, type, device)
        _BINDINGS[node] = _Binding(self, value)
        return node


class _Binding(NamedTuple):
    trace: Trace
    value: Node | None


_BINDINGS: WeakKeyDictionary[Node, _Binding] = WeakKeyDictionary()


def parameters(roots: Sequence[Node]) -> list[Node]:
    """The parameters that `roots` depend on."""
    return [node for node in ordered(roots) if isinstance(node.op, Parameter)]


def concrete(roots: Sequence[Node]) -> list[Node]:
    """`roots` with each parameter replaced by its value, or an error if one has none."""
    result = list(roots)
    while free := parameters(result):  # a value may depend on the transform next further out
        refuse_leaked(free)
        result = replace(result, {node: _value(node) for node in free})
    return result


def refuse_leaked(free: Sequence[Node]) -> None:
    """Raise if one of these parameters belongs to a transform that has returned."""
    for node in free:
        binding = _BINDINGS.get(node)
        if binding and not binding.trace.entered:
            raise misuse(
                f"this tensor leaked out of {binding.trace}: it was computed from "
                f"{_title(node)} in there, and kept in a global, an attribute or a closure. "
                "Return it from the function instead (under grad, with has_aux=True), and give "
                "a custom derivative rule its tensors as arguments"
            )


def _value(node: Node) -> Node:
    binding = _BINDINGS.get(node)
    if binding is None:
        raise misuse(f"this tensor depends on {_title(node)}, which has no value yet")
    if binding.value is None:
        trace = binding.trace
        state = "a value for each example" if trace.transform == "vmap" else "no value yet"
        raise misuse(
            f"Python cannot read or branch on this tensor: it depends on {_title(node)}, which "
            f"has {state} while {trace} is traced. {_ADVICE.get(trace.transform, _GENERAL_ADVICE)}"
        )
    return binding.value


def _title(node: Node) -> str:
    assert isinstance(node.op, Parameter)
    return repr(node.op.title)


def misuse(message: str) -> TraceError:
    """An error that quotes the innermost line of the caller's own code."""
    return TraceError(message + calling_line())
