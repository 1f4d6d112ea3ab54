"""Stages in index notation, for people."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np

from tensorweld._core.index import Atom, Binary, Dim, Product, Var, constant_of, terms_of
from tensorweld._stages.expression import TRUE, Apply, Holds, Item, Load, Lookup, Number, Reduce
from tensorweld._stages.stage import Stage

_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<"}
_SIGNS |= {"less_equal": "<=", "equal": "==", "not_equal": "!=", "and": "&", "or": "|"}


def formula(stage: Stage) -> str:
    uses = Counter(child for item in stage.items for child in item.children)
    uses.update(stage.roots)
    texts: dict[Item, str] = {}
    lines: list[str] = []

    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Binary):
            return atom.form.format(dim(atom.left), dim(atom.right))
        if isinstance(atom, Product):
            return "*".join(map(atom_text, atom.factors))
        return texts[atom] if isinstance(atom, Lookup) else repr(atom)

    def dim(index: Dim) -> str:
        parts = [f"{n}*{atom_text(atom)}" for atom, n in terms_of(index)]
        parts += [str(constant_of(index))] if constant_of(index) or not parts else []
        return re.sub(r"\b1\*", "", " + ".join(parts)).replace("+ -", "- ")

    def ranges(axes: tuple[Var, ...]) -> str:
        return ", ".join(f"{axis} < {dim(axis.extent)}" for axis in axes)

    for item in stage.items:
        if isinstance(item, Lookup):
            text = texts[item.value]
        elif isinstance(item, Number):
            text = str(np.frombuffer(item.bits, item.dtype)[0])
        elif isinstance(item, Load):
            text = f"{item.buffer.name}[{dim(item.offset)}]"
        elif isinstance(item, Reduce):
            text = f"{item.combine}({texts[item.body]} for {ranges(item.axes)})"
        elif isinstance(item, Apply) and item.name in _SIGNS:
            text = "(" + f" {_SIGNS[item.name]} ".join(texts[x] for x in item.operands) + ")"
        elif isinstance(item, Apply):
            name = item.dtype.name if item.name == "cast" else item.name
            text = f"{name}({', '.join(texts[x] for x in item.operands)})"
        else:
            text = f"({dim(item.dims[0])}{' >= 0' if isinstance(item, Holds) else ''})"
        if uses[item] > 1 and isinstance(item, Apply | Reduce):
            lines.append(f"v{len(lines)} = {text}")
            text = f"v{len(lines) - 1}"
        texts[item] = text
    for store in stage.stores:
        sign = _SIGNS.get(store.combine or "", store.combine or "")
        line = f"{store.buffer.name}[{dim(store.offset)}] {sign}= {texts[store.value]}"
        lines.append(line if store.guard is TRUE else f"{line} if {texts[store.guard]}")
    return "\n  ".join([f"for {ranges(stage.axes) or 'one element'}:", *lines])
