"""The settings of `tensorweld train`, from its flags and a TOML file."""

from __future__ import annotations

import difflib
import json
import os
import re
import reprlib
import tomllib
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from tensorweld import TensorweldError, chess, optim
from tensorweld.chess import ChessError

from .networks import file_and_name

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
    list[float]: "a list of numbers",
    list[str]: "a list of names in quotes",
    list[dict[str, Any]]: "tables that are each headed [[stage]]",
    dict[str, float | str]: "a table of numbers and schedules",
    dict: "a table",
    Mapping: "a table",
}
_FILE_TYPES: dict[str, Any] = {
    "lr": float | str,
    "wdl": float | str,
    "schedules": dict[str, float | str],
    "optimiser": str | dict,
    "filter": dict,
    "stage": list[dict[str, Any]],
    "tune": bool | float,
}
# A stage may have its own.
DATA_KEYS = ("data", "data_weights", "format", "filter", "filter_preset", "no_filter", "skip_bad")
_STAGE_KEYS = {*DATA_KEYS, *(field.name for field in fields(chess.Stage))}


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
    kind, given = given.pop("optimiser", None), _with_one_tune(given)
    if not files:
        return given | ({"optimiser": _optimiser({"kind": kind}, Path())} if kind else {})
    try:
        return _read(files[0], keys | _FILE_TYPES, kind, given)
    except TensorweldError as error:
        raise ChessError(f"{files[0]}: {error}") from None


def _read(
    path: Path, keys: Mapping[str, Any], kind: str | None, flags: Mapping[str, Any]
) -> dict[str, Any]:
    folder, forced = path.parent, {"kind": kind} if kind else {}
    written = _with_one_tune(_section(_parsed(path), keys, folder))
    displaced = _displaced(written, flags)
    settings = {name: written[name] for name in written if name not in displaced} | dict(flags)
    common = settings.get("optimiser", {})
    if common or forced:
        settings["optimiser"] = _optimiser(common | forced, folder)
    else:  # a network's own recipe may have one
        settings.pop("optimiser", None)
    if "net" not in flags and (place := file_and_name(settings.get("net", ""))):
        settings["net"] = f"{folder / place[0]}:{place[1]}"
    stages = settings.get("stage", [])
    for number, table in enumerate(stages, 1):
        try:
            own = _stage(table, keys, folder)
            if "filter" in own:
                own["filter"] = settings.get("filter", {}) | own["filter"]
            if "optimiser" in own:
                own["optimiser"] = _optimiser(_laid_over(common, own["optimiser"]) | forced, folder)
        except TensorweldError as error:
            raise ChessError(f"stage {number}: {error}") from None
        # Data on the command line is the run's, for the stages that name none.
        kept = ("data", "superbatches", *(["data_weights"] if "data" in own else []))
        stages[number - 1] = {n: own[n] for n in own if n in kept or n not in displaced}
    total = sum(stage["superbatches"] for stage in stages)
    if stages and settings.get("superbatches", total) != total:
        raise ChessError(
            f"superbatches is {settings['superbatches']}, but the stages add up to {total}; "
            "give each stage its length, and the run none"
        )
    return settings


def _displaced(written: Mapping[str, Any], flags: Mapping[str, Any]) -> set[str]:
    """The keys of the file that the flags override, or leave without a meaning."""
    keys, bases = set(flags), {"no_filter", "filter_preset"}
    files = [[os.path.realpath(path) for path in x.get("data", ())] for x in (written, flags)]
    if all(files) and files[0] != files[1]:  # weights belong to their files
        keys.add("data_weights")
    return keys | bases if keys & bases else keys


def _with_one_tune(settings: dict[str, Any]) -> dict[str, Any]:
    """A flag cannot be both a switch and a number, but the recipe's one setting is."""
    if "tune_seconds" in settings:
        if settings.get("tune", True) is not True:
            raise ChessError("tune and tune_seconds contradict each other; give one")
        settings["tune"] = settings.pop("tune_seconds")
    return settings


def _section(table: Mapping[str, Any], keys: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The run's settings or a stage's, with the optimiser still a table."""
    settings = _table(table, keys, folder)
    if "filter" in settings:
        hints = get_type_hints(chess.Filter)
        settings["filter"] = _table(settings["filter"], hints, folder, "filter.")
    if isinstance(settings.get("optimiser"), str):
        settings["optimiser"] = {"kind": settings["optimiser"]}
    return settings


def _stage(table: Mapping[str, Any], keys: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    for key in table:
        if (name := key.replace("-", "_")) in keys and name not in _STAGE_KEYS:
            raise ChessError(f"{key} is a setting of the whole run; put it above the first table")
    own = _section(table, {name: keys[name] for name in keys if name in _STAGE_KEYS}, folder)
    if "superbatches" not in own:
        raise ChessError("it needs superbatches, its length")
    return own


def _laid_over(common: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A stage's table of optimiser settings over the run's, unless it names another kind."""
    kinds = common.get("kind", "adamw"), own.get("kind", common.get("kind", "adamw"))
    return _merged(common if str(kinds[0]).lower() == str(kinds[1]).lower() else {}, own)


def _merged(below: Mapping[str, Any], above: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Keys are spelt with - or _, but at depth 1 they are tensors' names."""
    result = dict(below)
    for key, value in above.items():
        alike = (
            k
            for k in below
            if k == key or (depth != 1 and k.replace("-", "_") == key.replace("-", "_"))
        )
        old = result.pop(next(alike, key), None)
        both = isinstance(old, dict) and isinstance(value, dict)
        result[key] = _merged(old, value, depth + 1) if both else value
    return result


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
    tensors, settings["per_tensor"] = settings.get("per_tensor", {}), {}
    for name, own in tensors.items():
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

    # Two liberties: one path or name may stand for a list of them, and 1e6 for a whole number.
    listed = hint in (list[Path] | None, list[str] | None)
    given = [value] if type(value) is str and listed else value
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
    return _NOUNS.get(hint) or _NOUNS.get(kind, "")
