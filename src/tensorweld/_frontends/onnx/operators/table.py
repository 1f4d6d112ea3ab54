"""How an operator is written: a function of its inputs, with its attributes as keywords.

A `Literal` lists the values of an attribute that are supported. The keywords `version` and
`outputs` ask for the operator's version and for how many outputs the node has.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

from onnx import defs

from tensorweld._frontends.onnx.files import MissingError

_F = TypeVar("_F", bound=Callable[..., Any])
Refusal = Callable[[Mapping[str, Any]], str]  # names attributes that cannot go together
# The operator sets whose definitions these translations follow.
_OLDEST, _NEWEST = 7, 29


class Operator(NamedTuple):
    name: str
    function: Callable[..., Any]
    oldest: int
    refusal: Refusal | None

    def accepted(self, settings: Mapping[str, Any], version: int, outputs: int) -> dict[str, Any]:
        allowed = _keywords(self.function)
        for key, setting in settings.items():
            if key not in allowed:
                raise MissingError(f"{self.name} with {key}")
            for each in setting if isinstance(setting, list) else [setting]:
                if allowed[key] and each not in allowed[key]:
                    raise MissingError(f"{self.name} with {key}={each!r}")
        if self.refusal and (combination := self.refusal(settings)):
            raise MissingError(f"{self.name} with {combination}")
        asked = {"version": version, "outputs": outputs}
        return {**settings, **{key: x for key, x in asked.items() if key in allowed}}


@cache
def _keywords(function: Callable[..., Any]) -> dict[str, tuple[Any, ...]]:
    hints = typing.get_type_hints(function) if inspect.isfunction(function) else {}
    return {name: _literals(hints.get(name)) for name in inspect.signature(function).parameters}


def _literals(hint: Any) -> tuple[Any, ...]:
    inner = typing.get_args(hint)
    return inner if typing.get_origin(hint) is Literal else sum(map(_literals, inner), ())


_OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, oldest: int = _OLDEST, refusal: Refusal | None = None
) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        _OPERATORS.update({name: Operator(name, function, oldest, refusal) for name in names})
        return function

    return register


def has(name: str) -> bool:
    return name in _OPERATORS


def find(name: str, version: int) -> Operator | None:
    """`version` is the operator set in which the definition at hand came in."""
    if not (found := _OPERATORS.get(name)) or version > _NEWEST:
        return None
    first = defs.get_schema(name, found.oldest).since_version if defs.has(name, found.oldest) else 0
    return found if version >= first else None
