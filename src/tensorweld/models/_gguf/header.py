"""What a GGUF file says about itself: its settings, and where its tensors lie."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tensorweld.models._checkpoint import CheckpointError

_Value = TypeVar("_Value")

_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


class Stored(NamedTuple):
    """A tensor's place. `shape` is in NumPy's order, and `size` is in bytes."""

    path: str
    kind: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def rows(self, start: int, stop: int) -> Stored:
        each = self.size // self.shape[0]
        shape = (stop - start, *self.shape[1:])
        return Stored(self.path, self.kind, shape, self.offset + start * each, shape[0] * each)


class Metadata:
    """The settings whose keys start with `prefix`. Each is checked for its type as it is read."""

    def __init__(self, name: str, values: Mapping[str, Any], prefix: str = "") -> None:
        self.name, self.values, self.prefix = name, values, prefix
        self._read: set[str] = set()

    def under(self, prefix: str) -> Metadata:
        return Metadata(self.name, self.values, f"{self.prefix}{prefix}.")

    def raw(self, key: str) -> Any:
        self._read.add(self.prefix + key)
        return self.values.get(self.prefix + key)

    def find(self, key: str, kind: type[_Value]) -> _Value | None:
        value = self.raw(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and type(value) is not kind:
            raise self.fault(key, f"must be {_KINDS[kind]}, not {value!r:.60}")
        return value

    def get(self, key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        """A setting, which must be there if it has no default."""
        if (value := self.find(key, kind)) is not None:
            return value
        if default is None:
            raise self.fault(key, "is missing")
        return default

    def size(self, key: str, default: int | None = None) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise self.fault(key, f"must be positive, not {value}")
        return value

    def each(self, key: str, kind: type[_Value], length: int | None = None) -> list[_Value]:
        """A list, such as one that has an entry for every token."""
        if (values := self.raw(key)) is None:
            raise self.fault(key, "is missing")
        allowed = {kind, int} if kind is float else {kind}
        if not isinstance(values, list) or not set(map(type, values)) <= allowed:
            raise self.fault(key, f"must be a list, and each entry {_KINDS[kind]}")
        if length is not None and len(values) != length:
            raise self.fault(key, f"has {len(values):,} entries, not {length:,}")
        return values

    def insist(self, key: str, only: Any) -> None:
        """Refuse any value but the one that changes nothing."""
        if (value := self.raw(key)) is not None and value != only:
            raise self._refused(self.prefix + key)

    def insist_all_read(self) -> None:
        """A setting that nobody knows may change the result."""
        for key in self.values:
            if key.startswith(self.prefix) and key not in self._read:
                raise self._refused(key)

    def _refused(self, key: str) -> CheckpointError:
        value = f"{self.values[key]!r:.60}"
        return CheckpointError(f"{self.name}: the setting {key} = {value} is not supported")

    def fault(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.name}: {self.prefix}{key} {problem}")

    def unsupported(self, what: str, value: str, known: Iterable[str]) -> CheckpointError:
        return CheckpointError(
            f"{self.name}: {what} {value!r:.60} is not supported; supported: {', '.join(known)}"
        )


@dataclass
class Header:
    """`length` is the number of bytes, from the file's start, that all the rest depends on."""

    metadata: Metadata
    tensors: dict[str, Stored]
    length: int
