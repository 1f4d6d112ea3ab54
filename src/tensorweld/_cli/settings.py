"""The settings of `tensorweld train`, from its flags and a TOML file."""

from __future__ import annotations

import difflib
import json
import os
import re
import reprlib
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from tensorweld import TensorweldError, chess, optim
from tensorweld.chess import ChessError

MOST_BYTES, DEEPEST = 4 << 20, 32
# tomllib's time and memory grow with the square of a dotted key's length.
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{DEEPEST}}}"""
)
_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    Path: "a path in quotes",
    tuple: "a list of numbers",
    list: "a list of paths",
    dict: "a table",
    Mapping: "a table",
}
_FILE_TYPES = {"lr": float | str, "wdl": float | str, "optimiser": str | dict, "filter": dict}


def gathered(flags: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given, with the optimiser made. Flags win over the file.

    Every flag but `config` may be a key of the file, and `types` has the type of each.
    """
    keys = {name: types[name] for name in types if name in flags and name != "config"}
    paths = [Path(path) for path in flags["data"] or ()]
    files = [path for path in paths if path.suffix.lower() == ".toml"]
    given = {**flags, "data": [path for path in paths if path not in files]}
    files += [Path(flags["config"])] if flags["config"] else []
    if len(files) > 1:
        raise ChessError(f"give one file of settings, not both {files[0]} and {files[1]}")
    given = {name: given[name] for name in keys if given[name] not in (None, [], ())}
    kind = given.pop("optimiser", None)
    if not files:
        return given | {"optimiser": _optimiser({"kind": kind} if kind else {}, Path())}
    try:
        return _read(files[0], keys | _FILE_TYPES, kind) | given
    except TensorweldError as error:
        raise ChessError(f"{files[0]}: {error}") from None


def _read(path: Path, keys: Mapping[str, Any], kind: str | None) -> dict[str, Any]:
    folder = path.parent
    settings = _table(_parsed(path), keys, folder)
    if "filter" in settings:
        hints = get_type_hints(chess.Filter)
        settings["filter"] = _table(settings["filter"], hints, folder, "filter.")
    table = settings.get("optimiser", {})
    table = {"kind": table} if isinstance(table, str) else table
    return settings | {"optimiser": _optimiser(table | ({"kind": kind} if kind else {}), folder)}


def _parsed(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ChessError(f"a file of settings may hold at most {MOST_BYTES >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))  # it knows UTF-16, UTF-32 and their marks
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ChessError(
            f"line {line} is not {error.encoding.upper()} text; save the file as UTF-8"
        ) from None
    lines = re.split("\r\n?|\n", text)
    try:
        if not _DEEP_KEY.search(text):
            return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        # The line as Python writes it shows what an editor hides, such as a no-break space.
        if place := re.search(r"at line (\d+), column \d+\)$", str(error)):
            raise ChessError(f"{error}: {lines[int(place[1]) - 1][:80]!r}") from None
        raise ChessError(str(error)) from None
    except ValueError:  # from int(), which tomllib does not guard
        raise ChessError("a number in it has thousands of digits") from None
    except RecursionError:
        pass
    raise ChessError(f"its lists or tables are nested more than {DEEPEST} deep")


def _optimiser(table: dict[str, Any], folder: Path) -> optim.Optimiser:
    kind = _value("optimiser.kind", table.pop("kind", "adamw"), str, folder)
    if (usual := chess.OPTIMISERS.get(kind.lower())) is None:
        raise ChessError(
            f"there is no optimiser {kind!r}; choose from {', '.join(chess.OPTIMISERS)}"
        )
    hints = {n: hint for n, hint in get_type_hints(type(usual)).items() if n not in ("_", "slots")}
    settings = _table(table, hints | {"per_tensor": dict}, folder, "optimiser.")
    for name, own in settings.get("per_tensor", {}).items():
        key = f"optimiser.per_tensor.{name}"
        settings["per_tensor"][name] = _table(
            _value(key, own, dict, folder), hints, folder, f"{key}."
        )
    return replace(usual, **settings)


def _table(
    table: Mapping[str, Any], hints: Mapping[str, Any], folder: Path, prefix: str = ""
) -> dict[str, Any]:
    settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")  # as the flags are spelt
        if name not in hints:
            close = difflib.get_close_matches(name[:80].lower(), list(hints), 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(hints)}"
            raise ChessError(f"unknown key {prefix + key[:80]!r}; {hint}")
        if name in settings:
            raise ChessError(f"{prefix + name} is given twice")
        settings[name] = _value(prefix + key, value, hints[name], folder)
    return settings


def _value(key: str, value: Any, hint: Any, folder: Path) -> Any:
    """`value` as the type that `hint` names. Paths are relative to `folder`."""

    def path(_: type, text: str) -> Path:
        if not msgspec.convert(text, str).isprintable():
            raise ChessError(f"{key} is {text!r}; put a path with backslashes in 'single quotes'")
        return folder / os.path.expanduser(text)

    # Two liberties: one path may stand for a list of them, and 1e6 for a whole number.
    given = [value] if type(value) is str and hint == list[Path] | None else value
    given = int(value) if type(value) is float and value.is_integer() else given
    try:
        return msgspec.convert(given, hint, dec_hook=path)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, ChessError):
            raise error.__cause__ from None
        raise ChessError(f"{key} must be {_noun(hint)}, not {reprlib.repr(value)}") from None


def _noun(hint: Any) -> str:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if isinstance(hint, UnionType):
        return " or ".join(filter(None, map(_noun, parts)))
    if kind is Literal:
        return " or ".join(map(repr, parts))
    if kind is tuple and ... not in parts:
        return f"{_NOUNS[tuple]} ({len(parts)} of them)"
    return _NOUNS.get(kind, "")
