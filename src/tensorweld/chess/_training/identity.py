"""What tells one run from another, as text, and which changes a resumed run may have."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from .._errors import ChessError
from .._networks.network import Network
from ..schedules import Constant, describe
from .checkpoints import stage_prefix
from .recipe import Recipe, Stage
from .timetable import PlannedStage, Timetable

_FREE = {"keep_last", "tune", "after_superbatch", "after_save"}
_OF_A_STAGE = {field.name for field in fields(Stage)} - {"data", "schedules"}
_OF_THE_RUN = {field.name for field in fields(Recipe)} - _OF_A_STAGE - _FREE
_OF_THE_RUN -= {"stages", "schedules"}
_FLOATS = ("eval_scale", "win_rate_offset", "win_rate_scale", "average_decay")

Settings = Mapping[str, str]


def describe_run(network: Network, recipe: Recipe, timetable: Timetable) -> dict[str, str]:
    """Every setting as text, by the name under which a change is reported."""
    settings = {**network.settings} | {name: getattr(recipe, name) for name in sorted(_OF_THE_RUN)}
    settings |= {name: float(settings[name]) for name in _FLOATS}
    settings |= {f"limits of {name}": tuple(x) for name, x in network.weight_limits.items()}
    for stage in timetable.stages:
        settings |= {stage_prefix(stage.number) + n: x for n, x in _of_stage(stage).items()}
    return {name: describe(value) for name, value in settings.items()}


def _of_stage(stage: PlannedStage) -> dict[str, Any]:
    settings = {name: getattr(stage.recipe, name) for name in sorted(_OF_A_STAGE)}
    optimiser = stage.recipe.optimiser
    settings |= {"batches": stage.batches, "optimiser": type(optimiser).__name__}
    settings["freeze"] = tuple(sorted(set(stage.recipe.freeze)))
    for name, schedule in stage.schedules.items():
        own = stage.number == 1 or name in stage.own_schedules or isinstance(schedule, Constant)
        key = name if name in ("lr", "wdl") else f"schedules.{name}"
        settings[key] = describe(schedule) + ("" if own else " over the whole run")
    for field in fields(optimiser):
        if field.name not in ("lr", "per_tensor"):
            settings[f"optimiser.{field.name}"] = getattr(optimiser, field.name)
    for tensor, names in optimiser.per_tensor.items():
        for name in names:
            settings[f"optimiser.{tensor}.{name}"] = getattr(optimiser.for_tensor(tensor), name)
    return settings


def with_later_defaults(before: Settings, now: Settings, timetable: Timetable) -> dict[str, str]:
    """`before`, with what its run had for the settings that were added after it was written."""
    groups: dict[str, Any] = {"": Recipe}
    for stage in timetable.stages:
        prefix = stage_prefix(stage.number)
        groups |= {prefix: Recipe, f"{prefix}optimiser.": stage.recipe.optimiser}
    usual = {
        prefix + f.name: describe(f.default) for prefix in groups for f in fields(groups[prefix])
    }
    known = max(map(_stage_of, before))
    return {n: x for n, x in usual.items() if n in now and _stage_of(n) <= known} | dict(before)


def identity(settings: Settings, first_position: Mapping[str, Any]) -> dict[str, str]:
    return {**settings, "data": json.dumps(first_position["settings"], sort_keys=True)}


def changes(before: Settings, now: Settings, begun: int | None = None) -> list[str]:
    """The settings that differ up to stage `begun`, but for that stage having grown."""
    begun = begun or max(map(_stage_of, before))
    names = (name for name in {**now, **before} if _stage_of(name) <= begun)
    changed = [name for name in names if before.get(name) != now.get(name)]
    length = stage_prefix(begun) + "superbatches"
    if int(now.get(length, 0)) > int(before[length]):
        changed.remove(length)
    return changed


def refuse_changes(path: Path, before: Settings, now: Settings, begun: int) -> None:
    if begun > (count := max(map(_stage_of, now))):
        raise ChessError(f"cannot resume {path}: it is in stage {begun}, and there are now {count}")
    changed = changes(before, now, begun)
    if causes := [name for name in changed if not name.startswith("shape of ")] or changed:
        found = (
            f"{n} was {before.get(n, 'unset')} and is now {now.get(n, 'unset')}" for n in causes
        )
        raise ChessError(f"cannot resume {path}: {'; '.join(found)}")


def _stage_of(setting: str) -> int:
    match = re.match(r"stage ([0-9]+): ", setting)
    return int(match[1]) if match else 1
