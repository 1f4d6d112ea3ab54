"""torch's symbolic sizes, read without adding to the guards of its compiled code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import sympy
import torch

from tensorweld._frontends.sizes import Dim, Symbol

_GUESS = 8  # for a size that depends on data, in a trial translation


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def hint(size: Any) -> int:
    """The size in the call that was traced."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.hint is not None:
        return int(size.node.hint)
    given, traced = size.node.expr, size.node.shape_env.backed_var_to_val
    return int(given.xreplace({x: traced.get(x, _GUESS) for x in given.free_symbols}))


def evaluated(sizes: Iterable[Any], values: Mapping[Any, Any]) -> tuple[int, ...] | None:
    """If `values` of expressions are enough to tell."""
    found = [sympy.sympify(expression(size).xreplace(values)) for size in sizes]
    return tuple(map(int, found)) if all(x.is_Integer for x in found) else None


def formula(size: Any, symbols: Sequence[Any]) -> Callable[..., int]:
    """`size` as a function of the values of its `symbols`."""
    given = expression(size)

    @lru_cache(maxsize=4096)
    def size_at(*values: int) -> int:
        return int(given.xreplace(dict(zip(symbols, map(sympy.Integer, values), strict=True))))

    return size_at


class Symbols:
    """Our sizes for theirs. An expression that we cannot follow is a symbol of its own."""

    def __init__(self, given: Iterable[Any]) -> None:
        self._own: dict[Any, Symbol] = {}
        for each in given:
            if each.is_Symbol:
                self._symbol(each)

    def _symbol(self, given: Any) -> Dim:
        return self._own.setdefault(given, Symbol(f"size{len(self._own)}")).index

    def of(self, given: Any) -> Dim:
        found = self._followed(given)
        return self._symbol(given) if found is None else found

    def _followed(self, given: Any) -> Dim | None:
        if given.is_Integer or given in self._own:
            return int(given) if given.is_Integer else self._own[given].index
        parts = [part for x in given.args if (part := self._followed(x)) is not None]
        if not parts or len(parts) < len(given.args):
            return None
        if given.is_Add or given.is_Mul:
            return sum(parts) if given.is_Add else math.prod(parts)
        if not isinstance(parts[-1], int) or parts[-1] < 1:
            return None
        match type(given).__name__:
            case "Pow" | "PowByNatural":
                return math.prod([parts[0]] * parts[1])
            case "FloorDiv" | "CleanDiv":
                return parts[0] // parts[1]
            case "Mod" | "PythonMod":
                return parts[0] % parts[1]
        return None

    def bound(self, pairs: Iterable[tuple[Any, int]]) -> dict[Symbol, int]:
        """From expressions and their values in a call."""
        return {self._own[given]: now for given, now in pairs if given in self._own}
