"""Rules whose pattern is a traced function, so that users write no pattern by hand.

A trace holds the shapes and dtypes of its arguments. So a node is matched twice: loosely, against
the trace of an example, to find what the parameters stand for; then exactly, against a trace on
those very nodes. The second match is what makes a rule sound at every shape.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import RewriteError, TensorweldError
from tensorweld._graph.node import Node, Op
from tensorweld._rewrite import patterns
from tensorweld._rewrite.patterns import Pattern, Uses, named, of, such_that, uniform
from tensorweld._rewrite.rule import Rule


class Trace(NamedTuple):
    root: Node
    used_once: Container[Node]


Tracer: TypeAlias = Callable[[Sequence[Node]], Trace]


def traced_rule(
    name: str,
    trace: Tracer,
    replacement: Callable[[Sequence[Node]], Node | None],
    examples: Sequence[Sequence[Node]],
    changes_rounding: bool,
) -> Rule:
    roots = [trace(example).root for example in examples]
    outlines = []
    for root, example in zip(roots, examples, strict=True):
        if root in example:
            raise RewriteError(f"rule {name!r}: its pattern must do something to its arguments")
        outlines.append(_pattern(root, {x: str(n) for n, x in enumerate(example)}, None))
    outline, names = patterns.either(*outlines), [str(n) for n in range(len(examples[0]))]

    def arguments(node: Node, uses: Uses) -> Iterator[tuple[Node, ...]]:
        tried = set()
        for captures in outline.matches(node, {}, uses):
            if unused := [position for position in names if position not in captures]:
                raise RewriteError(f"rule {name!r}: its pattern ignores argument {unused[0]}")
            if (found := tuple(captures[position] for position in names)) not in tried:
                tried.add(found)
                if _is_traced_by(node, trace, found, uses):
                    yield found

    def apply(node: Node, uses: Uses) -> Node | None:
        results = map(replacement, arguments(node, uses))
        return next((result for result in results if result and result is not node), None)

    return Rule(name, changes_rounding, outline.kinds(), apply, lambda: roots)


def _is_traced_by(node: Node, trace: Tracer, arguments: Sequence[Node], uses: Uses) -> bool:
    try:
        root, once = trace(arguments)
    except (TensorweldError, OverflowError):
        return False  # the pattern cannot be written for these types
    captures = {f"argument {n}": x for n, x in enumerate(arguments)}
    exact = _pattern(root, {x: title for title, x in captures.items()}, once)
    return root.type == node.type and next(exact.matches(node, captures, uses), None) is not None


def _pattern(root: Node, arguments: Mapping[Node, str], once: Container[Node] | None) -> Pattern:
    """`root` as a pattern. It is loose, and ignores every setting, if `once` is None."""
    seen = dict(arguments)

    def convert(node: Node) -> Pattern:
        if node in seen:
            result = named(seen[node], of(Op))
        else:
            title = seen[node] = f"inner {len(seen)}"
            result = named(title, fresh(node))
        return patterns.used_once(result) if once and node in once else result

    def fresh(node: Node) -> Pattern:
        if (filling := uniform(node)) is not None:
            if once is None:
                return such_that(of(Op), lambda x: uniform(x) is not None)
            return such_that(of(Op), lambda x: x.type == node.type and _has_bits(x, filling))
        result = of(type(node.op), *map(convert, node.inputs))
        return result if once is None else such_that(result, lambda x: x.op == node.op)

    return convert(root)


def _has_bits(x: Node, filling: Array) -> bool:
    return (found := uniform(x)) is not None and found.tobytes() == filling.tobytes()


def agree(found: Array, expected: Array, exactly: bool) -> bool:
    """Bit for bit, with all NaNs alike; or else to half of the digits."""
    if not dtypes.is_float(expected.dtype):
        return np.array_equal(found, expected)
    a, b = found.astype(np.float64), expected.astype(np.float64)
    if exactly:
        return bool(
            np.all(((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b)))
        )
    tolerance = {2: 0.1, 4: 3e-4, 8: 1.5e-8}[expected.dtype.itemsize]
    scale = np.abs(b[np.isfinite(b)]).max(initial=0)
    return np.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
