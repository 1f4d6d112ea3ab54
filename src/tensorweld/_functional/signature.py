"""Which arguments an option means, whether the caller passes them by position or by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tensorweld._core.errors import InputError

Argnums: TypeAlias = int | Sequence[int]
Key: TypeAlias = int | str


def name_of(fun: Any, transform: str) -> str:
    """The name of a function for messages, or an error if it is none."""
    if not callable(fun):
        raise TypeError(f"{transform} takes a function, not {type(fun).__name__}")
    return str(getattr(fun, "__name__", type(fun).__name__))


def listed(keys: Key | Iterable[Key] | None) -> list[Key]:
    return [] if keys is None else [keys] if isinstance(keys, int | str) else list(keys)


def positions(argnums: Argnums, count: int, option: str) -> list[int]:
    """`argnums` as distinct positions among `count` arguments."""
    found = []
    for number in listed(argnums):
        if not isinstance(number, int) or not -count <= number < count:
            raise InputError(
                f"{option} names argument {number!r}, but the call has {count} positional arguments"
            )
        found.append(number % count)
    if len(set(found)) < len(found):
        raise InputError(f"{option}={argnums} names one argument twice")
    return found


class Signature:
    """The parameter names of a function, as far as Python knows them."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        try:
            found = list(inspect.signature(fun).parameters.values())
        except (TypeError, ValueError):
            found = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        kinds = {x.kind for x in found}
        self.positional = [x.name for x in found if x.kind <= x.POSITIONAL_OR_KEYWORD]
        self.named = [x.name for x in found if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
        self.any_position = inspect.Parameter.VAR_POSITIONAL in kinds
        self.any_name = inspect.Parameter.VAR_KEYWORD in kinds

    def title(self, key: Key) -> str:
        if isinstance(key, str):
            return key
        return self.positional[key] if key < len(self.positional) else f"argument {key}"

    def aliases(self, key: Key, option: str) -> set[Key]:
        """The position and the name of an argument. Among `*args`, a position may be negative."""
        if isinstance(key, str):
            if key in self.positional:
                return {key, self.positional.index(key)}
            if key in self.named or self.any_name:
                return {key}
        elif isinstance(key, int):
            count = len(self.positional)
            if self.any_position and not 0 <= key < count:
                return {key}
            if -count <= key < count:
                return {key % count, self.positional[key]}
        known = ", ".join(dict.fromkeys(self.positional + self.named))
        raise InputError(f"{option} names argument {key!r}, but the function takes ({known})")

    def select(self, keys: Iterable[Key], option: str) -> frozenset[Key]:
        return frozenset(alias for key in keys for alias in self.aliases(key, option))
