"""Tell when two stages differ only in which buffers they use, as a network's layers do.

Such stages are scheduled and compiled once. A form is the same in every process, so choices that
were stored under it can be found again.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

from tensorweld._core.index import Atom, Binary, Dim, Product, Symbol, Var, constant_of, terms_of
from tensorweld._stages.expression import (
    Apply,
    Buffer,
    Item,
    Load,
    Lookup,
    Number,
    Reduce,
    Value,
    walk,
)
from tensorweld._stages.stage import Stage

Signature = tuple[tuple[str, ...], tuple[int, ...]]
_forms: WeakKeyDictionary[Stage, str] = WeakKeyDictionary()


def signature(stages: Sequence[Stage]) -> Signature:
    """The forms of `stages`, and which of their buffers are the same."""
    numbers: dict[Buffer, int] = {}
    links = [numbers.setdefault(x, len(numbers)) for stage in stages for x in stage.buffers]
    return tuple(map(form, stages)), tuple(links)


def form(stage: Stage) -> str:
    """Equal for stages that become the same once their `buffers` are paired in order."""
    return _forms.get(stage) or _forms.setdefault(stage, form_with(stage, ()))


def form_with(stage: Stage, extra: Sequence[Load]) -> str:
    """The same, with `extra` loads whose buffers follow the stage's own."""
    buffers = dict.fromkeys([*stage.buffers, *(load.buffer for load in extra)])
    numbers: dict[Buffer | Item, int] = {buffer: n for n, buffer in enumerate(buffers)}
    lines = [_described(x.dtype.name, x.shape, x.role, x.per_thread) for x in buffers]
    varying: dict[Atom, int] = {}

    def name(atom: Atom) -> str:
        """Of a lookup, or of a loop that one bounds. That loop may be met before its bound."""
        if isinstance(atom, Lookup):
            return f"%{numbers[atom]}"
        return f"{atom}#{varying.setdefault(atom, len(varying))}"

    def dims(found: Iterable[Dim]) -> str:
        return ",".join([_closed(dim) or _spelled(dim, name) for dim in found])

    for item in dict.fromkeys([*stage.items, *walk(extra)]) if extra else stage.items:
        if isinstance(item, Lookup):
            line = f"lookup {numbers[item.value]} {item.listed} {item.ahead} {dims([item.size])}"
        else:
            detail = numbers[item.buffer] if isinstance(item, Load) else _detail(item)
            line = f"{detail} {[numbers[x] for x in item.operands]} {dims(item.dims)}"
            if isinstance(item, Reduce):
                line += " over " + dims(axis.index for axis in item.axes)
        numbers[item] = len(lines)
        lines.append(line)
    for store in stage.stores:
        parts = numbers[store.buffer], numbers[store.value], numbers[store.guard], store.combine
        lines.append(f"store {parts} {store.distinct} {dims([store.offset])}")
    lines.append(dims(dim for axis in stage.axes for dim in (axis.index, axis.extent)))
    lines.append(str(stage.in_order))
    return hashlib.blake2b("\n".join(lines).encode(), digest_size=16).hexdigest()


def spelled(dim: Dim) -> str:
    """A size as text that is the same in every process, and differs for different sizes."""
    text = _closed(dim)
    assert text, "a looked-up size has no meaning outside its stage"
    return text


def _detail(value: Value) -> str:
    if isinstance(value, Apply):
        return f"{value.name} {value.dtype.name}"
    if isinstance(value, Number):
        return f"number {value.dtype.name} {value.bits.hex()}"
    return f"reduce {value.combine}" if isinstance(value, Reduce) else type(value).__name__


@lru_cache(maxsize=1024)
def _described(dtype: str, shape: tuple[Dim, ...], role: str, per_thread: bool) -> str:
    return f"{dtype} {[spelled(size) for size in shape]} {role} {per_thread}"


@lru_cache(maxsize=4096)
def _closed(dim: Dim) -> str:
    """The text of `dim`, or none if that depends on how a stage's lookups are numbered."""
    unnamed: list[Atom] = []

    def name(atom: Atom) -> str:
        unnamed.append(atom)
        return ""

    text = _spelled(dim, name)
    return "" if unnamed else text


def _spelled(dim: Dim, name: Callable[[Atom], str]) -> str:
    def text(atom: Atom) -> str:
        if isinstance(atom, Binary):
            return atom.form.format(_spelled(atom.left, name), _spelled(atom.right, name))
        if isinstance(atom, Product):
            return "*".join(sorted(map(text, atom.factors)))
        if isinstance(atom, Symbol):
            usual = f" {atom.usual}" if atom.usual else ""
            return f"{type(atom).__name__}({atom.name!r} {atom.high}{usual})"
        if isinstance(atom, Var) and (extent := _closed(atom.extent)):
            return f"({atom}<{extent})"
        return name(atom)

    # The algebra orders some terms by their age, which differs from process to process.
    terms = sorted(f"{weight}*{text(atom)}" for atom, weight in terms_of(dim))
    return "+".join([*terms, str(constant_of(dim))])
