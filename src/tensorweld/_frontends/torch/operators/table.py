"""How an operation is written: a function of the arguments in torch's schema, defaults included.

Its results are cast to torch's dtypes afterwards. Some keywords ask for more: `dtype` for that of
the first result, `common` for the one that the first two arguments promote to, `order` for the
first argument's axes as they lie in memory, and `key` for a random key.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])
# Keywords whose whole effect shows in the traced result.
IMMATERIAL = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
IMMATERIAL |= {"implicit", "requires_grad", "sparse_grad"}


class LackingError(Exception):
    """These arguments are left to torch. The message follows the operation's name."""


class Operator(NamedTuple):
    function: Callable[..., Any]
    keywords: frozenset[str]


_OPERATORS: dict[str, Operator] = {}


def operator(names: str, library: str = "aten") -> Callable[[_F], _F]:
    """`names` are overloads, such as "add.Tensor". Without a dot, it is the default one."""

    def register(function: _F) -> _F:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(x.name for x in parameters if x.kind is x.KEYWORD_ONLY)
        for name in names.split():
            _OPERATORS[f"{library}.{name}{'.default' * ('.' not in name)}"] = Operator(
                function, keywords
            )
        return function

    return register


def find(name: str) -> Operator | None:
    return _OPERATORS.get(name)
