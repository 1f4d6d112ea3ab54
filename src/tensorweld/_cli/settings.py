"""The settings of `tensorweld train`, from its flags and a TOML file."""

from __future__ import annotations

import difflib
import json
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from tensorweld import chess, optim

from .train import train

_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    Path: "a path in quotes",
    tuple: "a list of numbers",
    list: "a list of paths",
    dict: "a table",
}
_FLAGS = {
    name: hint
    for name, hint in get_type_hints(train).items()
    if name not in ("context", "config", "return")
}
_KEYS = _FLAGS | {"lr": float | str, "wdl": float | str, "optimiser": str | dict, "filter": dict}


def gathered(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given, with the optimiser made. Flags win over the file."""
    paths = [Path(path) for path in flags["data"] or ()]
    files = [path for path in paths if path.suffix.lower() == ".toml"]
    given = {**flags, "data": [path for path in paths if path not in files]}
    files += [Path(flags["config"])] if flags["config"] else []
    if len(files) > 1:
        raise ValueError(f"give one file of settings, not both {files[0]} and {files[1]}")
    given = {name: given[name] for name in _FLAGS if given[name] not in (None, [], ())}
    kind = given.pop("optimiser", None)
    if not files:
        return given | {"optimiser": _optimiser({"kind": kind} if kind else {}, Path())}
    try:
        return _read(files[0], kind) | given
    except ValueError as error:
        raise ValueError(f"{files[0]}: {error}") from None


def _read(path: Path, kind: str | None) -> dict[str, Any]:
    data, folder = path.read_bytes(), path.parent
    text = data.decode(json.detect_encoding(data))  # it knows UTF-16 and byte-order marks
    settings = _table(tomllib.loads(text), _KEYS, folder)
    if "filter" in settings:
        hints = get_type_hints(chess.Filter)
        settings["filter"] = _table(settings["filter"], hints, folder, "filter.")
    table = settings.get("optimiser", {})
    table = {"kind": table} if isinstance(table, str) else table
    return settings | {"optimiser": _optimiser(table | ({"kind": kind} if kind else {}), folder)}


def _optimiser(table: dict[str, Any], folder: Path) -> optim.Optimiser:
    kind = table.pop("kind", "adamw")
    if (usual := chess.OPTIMISERS.get(str(kind).lower())) is None:
        raise ValueError(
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
            close = difflib.get_close_matches(name.lower(), list(hints), 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(hints)}"
            raise ValueError(f"unknown key {prefix + key!r}; {hint}")
        if name in settings:
            raise ValueError(f"{prefix + name} is given twice")
        settings[name] = _value(prefix + key, value, hints[name], folder)
    return settings


def _value(key: str, value: Any, hint: Any, folder: Path) -> Any:
    """`value` as the type that `hint` names. Paths are relative to `folder`."""
    options = get_args(hint) if isinstance(hint, UnionType) else (hint,)
    kinds = [str if get_origin(x) is Literal else get_origin(x) or x for x in options]
    if type(value) is list and tuple in kinds:
        return tuple(_value(f"each of {key}", x, float, folder) for x in value)
    if type(value) in (list, str) and list in kinds:
        return [_value(key, x, Path, folder) for x in ([value] if type(value) is str else value)]
    if type(value) is str and Path in kinds:
        if not value.isprintable():
            raise ValueError(f"{key} is {value!r}; put a path with backslashes in 'single quotes'")
        return folder / Path(value).expanduser()
    if type(value) is int and float in kinds:
        return float(value)
    if type(value) is float and int in kinds and value.is_integer():
        return int(value)
    if type(value) in kinds:
        return value
    expected = " or ".join(_NOUNS[kind] for kind in kinds if kind in _NOUNS)
    raise ValueError(f"{key} must be {expected}, not {value!r}")
