"""What `--net` names: a standard network, or `file.py:name` with that file's recipe."""

from __future__ import annotations

import inspect
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tensorweld import chess
from tensorweld.chess import ChessError


def file_and_name(net: str) -> tuple[Path, str] | None:
    """None if `net` names no Python file. The name may be empty."""
    file, _, name = (f"{net}:" if net.lower().endswith(".py") else net).rpartition(":")
    return (Path(file).expanduser(), name) if file else None


def chosen(net: str, design: Mapping[str, Any]) -> tuple[chess.Network, chess.Recipe]:
    """`design` has the flags that shape a network, and its name."""
    if (place := file_and_name(net)) is None:
        if net.lower() not in chess.NETWORKS:
            choices = ", ".join(chess.NETWORKS)
            raise ChessError(f"there is no network {net!r}; choose from {choices} or file.py:name")
        return chess.standard_network(net.lower(), **design), chess.Recipe()
    path, name = place
    path.open("rb").close()  # runpy would look for a package in a folder
    sys.path.append(str(path.resolve().parent))  # as a script can, it may import its neighbours
    names = runpy.run_path(str(path))
    if name not in names:
        own = [n for n, x in names.items() if isinstance(x, chess.Network) or _defined(x, names)]
        cause = f"has no {name!r}" if name else f"needs a name, as in {path}:name"
        raise ChessError(f"{path} {cause}; it has {', '.join(own) or 'no network or function'}")
    recipe = names.get("recipe", chess.Recipe())
    if not isinstance(recipe, chess.Recipe):
        raise ChessError(f"the recipe in {path} must be a chess.Recipe, not {recipe!r}")
    return _made(net, names[name], design), recipe


def overridden(recipe: chess.Recipe, settings: Mapping[str, Any]) -> chess.Recipe:
    """Settings win over the recipe's, and over its stages' but for their lengths and data."""
    given = {field.name: settings[field.name] for field in fields(recipe) if field.name in settings}
    lost = given.keys() & {field.name for field in fields(chess.Stage)} - {"superbatches", "data"}
    cleared: dict[str, Any] = dict.fromkeys(lost)
    if "stages" in given:  # they replace the recipe's length, however that was given
        given.setdefault("superbatches", chess.Recipe.superbatches)
    given.setdefault("stages", [replace(stage, **cleared) for stage in recipe.stages])
    made = replace(recipe, **given)
    # A recipe cannot tell this number from its default, and so lets it pass.
    total = sum(stage.superbatches for stage in made.stages)
    if total and settings.get("superbatches", total) != total:
        raise ChessError(f"superbatches is {made.superbatches}, but the stages add up to {total}")
    return made


def _defined(value: object, names: Mapping[str, Any]) -> bool:
    return inspect.isfunction(value) and value.__module__ == names["__name__"]


def _made(net: str, source: object, design: Mapping[str, Any]) -> chess.Network:
    options = {name: value for name, value in design.items() if name != "name"}
    if callable(source):
        source = _called(net, source, options, design.get("name"))
    elif options and isinstance(source, chess.Network):
        raise ChessError(
            f"{net} is already made, so it cannot be given {', '.join(options)}; "
            "name a function that takes that and returns the network"
        )
    if not isinstance(source, chess.Network):
        raise ChessError(
            f"{net} must be a chess.Network or a function that returns one, "
            f"not {type(source).__name__}"
        )
    return replace(source, name=design.get("name", source.name))


def _called(net: str, make: Callable[..., Any], options: dict[str, Any], name: str | None) -> Any:
    signature = inspect.signature(make)
    if name is not None and "name" in signature.parameters:
        options["name"] = name
    try:
        signature.bind(**options)
    except TypeError as error:
        given = ", ".join(options) or "no arguments"
        raise ChessError(f"{net} cannot make a chess.Network from {given}: {error}") from None
    return make(**options)
