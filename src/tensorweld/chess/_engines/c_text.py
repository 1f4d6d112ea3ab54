"""Names, comments and tables in generated C. Whatever a user named stays text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from importlib import resources

TYPES = {
    "i8": "int8_t", "i16": "int16_t", "i32": "int32_t", "i64": "int64_t",
    "f32": "float", "f64": "double",
}  # fmt: skip

_KEYWORDS = ("static_assert", "thread_local", "typeof_unqual")  # the only ones with an underscore


class Names:
    """Distinct identifiers. They are members of structs, where only keywords and macros clash."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if name not in self._given:
            word = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
            is_free = re.search(r"[\d_]|^(stm|ntm|bucket|evaluation)$", word)
            word += "" if is_free and word not in _KEYWORDS else "_"
            word = word if word[0].isalpha() else f"n{word}"
            while word in self._given.values():
                word += "_"
            self._given[name] = word
        return self._given[name]


def comment(text: str) -> str:
    return f"/* {re.sub(r'[^ -)+->@-Z^-~]', '_', text)} */"


def table(declaration: str, values: Iterable[object]) -> str:
    rows = textwrap.fill(", ".join(map(str, values)), 96)
    return f"static const {declaration}[] = {{\n{textwrap.indent(rows, '    ')}\n}};"


def indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def piece(name: str) -> str:
    """One of the files in the folder `c`."""
    return (resources.files(__package__) / "c" / f"{name}.c").read_text("utf-8").rstrip()
