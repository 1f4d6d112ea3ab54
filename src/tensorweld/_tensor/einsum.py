"""Einstein summation, as a chain of contractions of two operands."""

from __future__ import annotations

import re
import string
from typing import Any, NamedTuple

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._core.index import Dim
from tensorweld._graph.node import Node
from tensorweld._tensor.operands import Operand, promoted, widened
from tensorweld._tensor.tensor import Tensor

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_TYPICAL_SIZE = 1024  # stands for a run-time size when the order of the products is chosen


class _Factor(NamedTuple):
    """An operand with a label on each axis: a letter's code, or -1, -2, ... under the ellipsis."""

    node: Node
    labels: list[int]


def einsum(subscripts: str, /, *operands: Operand, optimize: Any = True) -> Tensor:
    """NumPy's `einsum`. The order of the products is always chosen greedily, for least work."""
    if not isinstance(subscripts, str):
        raise DTypeError("einsum takes its subscripts first, in a string such as 'ij,jk->ik'")
    factors, out = _parse(subscripts, promoted(*operands))
    sizes = _sizes(subscripts, factors)
    factors = [_plain(factor, sizes) for factor in factors]
    dtype, used = factors[0].node.dtype, [*out, *(n for factor in factors for n in factor.labels)]
    if len(factors) > 2 or any(used.count(label) == 1 for label in used):
        factors = [_Factor(widened(node), labels) for node, labels in factors]  # for partial sums
    for step in _path(factors, out, sizes):
        chosen = [factors.pop(position) for position in sorted(step, reverse=True)]
        result = chosen.pop()
        while chosen:
            other = chosen.pop()
            needed = [*out, *(label for rest in factors + chosen for label in rest.labels)]
            result = _product(result, other, needed)
        factors.append(result)
    node, labels = _summed(factors[0], out)
    return Tensor(ops.transpose(ops.cast(node, dtype), [labels.index(label) for label in out]))


def _labels(subscripts: str, term: str, rank: int) -> list[int]:
    if not (match := _TERM.fullmatch(term)):
        raise ShapeError(f"einsum {subscripts!r}: {term!r} is not letters and at most one '...'")
    front, dots, back = match.groups()
    hidden = rank - len(front + back) if dots else 0
    return [*map(ord, front), *range(-hidden, 0), *map(ord, back)]


def _parse(subscripts: str, nodes: list[Node]) -> tuple[list[_Factor], list[int]]:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(nodes):
        raise ShapeError(f"einsum {subscripts!r} takes {len(terms)} operands, not {len(nodes)}")
    factors = []
    for term, node in zip(terms, nodes, strict=True):
        factors.append(_Factor(node, _labels(subscripts, term, node.rank)))
        if len(factors[-1].labels) != node.rank:
            raise ShapeError(f"einsum {subscripts!r}: {term!r} does not fit {node.type}")
    used = [label for factor in factors for label in factor.labels]
    hidden = {label for label in used if label < 0}
    if not arrow:
        return factors, sorted(hidden | {label for label in used if used.count(label) == 1})
    out = _labels(subscripts, output, len(output.replace(".", "")) + len(hidden))
    if len(set(out)) < len(out) or not hidden <= set(out) <= set(used):
        raise ShapeError(
            f"einsum {subscripts!r}: the output takes letters of the operands, each at most once, "
            "and needs a '...' if theirs stands for any axis"
        )
    return factors, out


def _sizes(subscripts: str, factors: list[_Factor]) -> dict[int, Dim]:
    sizes: dict[int, Dim] = {}
    for node, labels in factors:
        for label, size in zip(labels, node.shape, strict=True):
            known = sizes.get(label, 1)
            if size != node.shape[labels.index(label)] or (
                known != size and 1 not in (known, size)
            ):
                name = chr(label) if label > 0 else "..."
                raise ShapeError(f"einsum {subscripts!r}: {name!r} has sizes {known} and {size}")
            sizes[label] = size if known == 1 else known
    return sizes


def _plain(factor: _Factor, sizes: dict[int, Dim]) -> _Factor:
    """The factor without the axes that broadcast, and with diagonals for repeated labels."""
    pairs = zip(factor.labels, factor.node.shape, strict=True)
    labels = [label for label, size in pairs if size == sizes[label]]
    node = ops.reshape(factor.node, [sizes[label] for label in labels])
    while twice := [label for label in labels if labels.count(label) > 1]:
        both = [axis for axis, label in enumerate(labels) if label == twice[0]][:2]
        order = both + [axis for axis in range(node.rank) if axis not in both]
        diagonal = ops.Iota(sizes[twice[0]], dtypes.int64)()
        node = ops.Gather(shared=1)(ops.transpose(node, order), diagonal)
        labels = [labels[axis] for axis in order[1:]]
    return _Factor(node, labels)


def _path(factors: list[_Factor], out: list[int], sizes: dict[int, Dim]) -> list[Any]:
    """Which factors to multiply in turn. Each product joins the end of the list."""
    if len(factors) < 3 or len(sizes) > len(string.ascii_letters):
        return [range(len(factors))]
    numbers = {label: number for number, label in enumerate(sizes)}
    arguments: list[Any] = []
    for node, labels in factors:
        shape = [size if isinstance(size, int) else _TYPICAL_SIZE for size in node.shape]
        arguments += [np.broadcast_to(False, shape), [numbers[label] for label in labels]]
    arguments.append([numbers[label] for label in out])
    return list(np.einsum_path(*arguments, optimize=("greedy", 2**62))[0][1:])


def _summed(factor: _Factor, needed: list[int]) -> _Factor:
    node, labels = factor
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    if not axes:
        return factor
    if node.dtype == dtypes.bool_:
        raise DTypeError(f"einsum takes numbers, not {node.type}; convert with astype")
    return _Factor(ops.Sum(axes)(node), [label for label in labels if label in needed])


def _product(first: _Factor, second: _Factor, needed: list[int]) -> _Factor:
    first, second = _summed(first, needed + second.labels), _summed(second, needed + first.labels)
    out = [label for label in dict.fromkeys(needed) if label in first.labels + second.labels]
    return _Factor(ops.contract(*first, *second, out), out)
