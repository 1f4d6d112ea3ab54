"""The settings that decide what a run learns."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any

import tensorweld as tw
from tensorweld import optim
from tensorweld._flags import check_flag_fields

from .._data.reading import Dataset, Sources
from .._errors import ChessError
from .._networks.board import Board
from ..schedules import Schedule, as_schedule
from .loss_inputs import LossInputs

LIMITS = (-1.98, 1.98)
OPTIMISERS: dict[str, optim.Optimiser] = {
    "adamw": optim.AdamW(bias_correction=False, weight_limits=LIMITS),
    "radam": optim.RAdam(weight_limits=LIMITS),
    "ranger": optim.Ranger(weight_limits=LIMITS),
}
USUAL_WDL = 0.2
MOST_STAGES = 1000
_MOST_STEPS = 10**13
_LONGEST_SEARCH = 86_400  # seconds
_RANGES = {
    "superbatches": (1, 10**9),
    "batches": (1, math.inf),
    "batch_size": (1, 10**8),
    "seed": (0, math.inf),
    "buffer_size": (0, 10**11),
    "save_every": (1, math.inf),
    "validation_size": (1, 10**11),
    "average_from": (1, math.inf),
    "keep_last": (1, math.inf),
}
_FUNCTIONS = ("loss", "position_weight", "objective", "after_superbatch", "after_save")

ScheduleLike = Schedule | float | str


@dataclass(frozen=True)
class Stage:
    """`superbatches` superbatches of a run. Whatever it leaves as None is the `Recipe`'s.

    A stage's own schedules run over that stage, and the recipe's over the whole run. Without
    `data` it reads the data given to `train`; for other filters, give it a `Dataset`.
    """

    superbatches: int
    _: KW_ONLY
    data: Dataset | Sources | None = None
    batches: int | None = None
    batch_size: int | None = None
    lr: ScheduleLike | None = None
    wdl: ScheduleLike | None = None
    schedules: Mapping[str, ScheduleLike] | None = None
    optimiser: optim.Optimiser | None = None
    freeze: Sequence[str] | None = None
    loss: Callable[[tw.Tensor, tw.Tensor], tw.Tensor] | None = None
    position_weight: Callable[[Board], tw.Tensor] | None = None
    objective: Callable[[LossInputs], tw.Tensor] | None = None
    buffer_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train.

    When a run is resumed, the stage that it is in may grow, and the stages not yet begun, `tune`,
    `keep_last` and the callbacks may change. Nothing else may.
    """

    superbatches: int = 10
    """The last superbatch of a run without `stages`."""
    batches: int | None = None
    """Batches in a superbatch. By default about one pass over the data, from 32 to 6,104."""
    batch_size: int = 16_384
    lr: ScheduleLike | None = None
    """The learning rate or its schedule. By default the optimiser's."""
    wdl: ScheduleLike | None = None
    """The weight of the game's result in the target: 0.2, or 1 if the data has no scores."""
    optimiser: optim.Optimiser = OPTIMISERS["adamw"]
    seed: int = 0
    """For the first weights, and for the order of the data unless that is a `Dataset`."""
    eval_scale: float = 400.0
    """The score at which the network's output is 1."""
    win_rate: bool = False
    """Turn scores into targets with Stockfish's win-rate model, not a plain sigmoid."""
    loss: Callable[[tw.Tensor, tw.Tensor], tw.Tensor] | None = None
    """Each position's loss, from the network's output and the target."""
    position_weight: Callable[[Board], tw.Tensor] | None = None
    """A factor for each position's loss."""
    buffer_size: int = 1_000_000
    """Positions that are shuffled together; 0 reads them in order."""
    save_every: int = 10
    """Superbatches between checkpoints. The last of each stage is always saved."""
    validation_size: int = 1_000_000
    """The most positions to read from the validation data."""
    win_rate_offset: float = 270.0
    """The score at which the win-rate model gives a win an even chance."""
    win_rate_scale: float = 380.0
    """The width of that model's sigmoids."""
    objective: Callable[[LossInputs], tw.Tensor] | None = None
    """Each position's loss, or the whole batch's, from all that a `LossInputs` holds."""
    schedules: Mapping[str, ScheduleLike] | None = None
    """Further schedules, by name, whose values `objective` may read."""
    freeze: Sequence[str] = ()
    """Weights that are not trained, by name or by a pattern such as `"l0*"`."""
    average_from: int | None = None
    """Export the mean of the weights at the ends of this superbatch and of those after it."""
    average_decay: float = 1.0
    """Below 1, the mean forgets: the newest weights have a share of at least 1 minus this."""
    stages: Sequence[Stage] = ()
    """The parts of the run, in order. Superbatches are numbered through all of them."""
    keep_last: int | None = None
    """Delete all checkpoints but this many of the newest."""
    precision: str = "float32"
    """With "mixed", a step reads tables, activations and their gradients in 16 bits."""
    tune: bool | float = False
    """Search for a faster schedule of the step, for so many seconds; True is 30."""
    after_superbatch: Callable[[Any], object] | None = None
    """Called with a `Superbatch` before any checkpoint of it is saved. It may set weights."""
    after_save: Callable[[Path], object] | None = None
    """Called with the folder of each whole superbatch's checkpoint."""

    def __post_init__(self) -> None:
        check_flag_fields(self)
        self._check_numbers()
        if self.precision not in ("float32", "mixed"):
            raise ChessError(f"precision must be 'float32' or 'mixed', not {self.precision!r}")
        for name in _FUNCTIONS:
            if not ((function := getattr(self, name)) is None or callable(function)):
                raise ChessError(f"{name} must be a function, not {function!r}")
        for name in ("lr", "wdl"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _schedule(name, value))
        if self.schedules is not None:
            if not isinstance(self.schedules, Mapping) or {"lr", "wdl"} & self.schedules.keys():
                raise ChessError("schedules must be a dict whose names are not lr or wdl")
            own = {name: _schedule(f"schedules.{name}", x) for name, x in self.schedules.items()}
            object.__setattr__(self, "schedules", own)
        frozen = [self.freeze] if isinstance(self.freeze, str) else self.freeze
        object.__setattr__(self, "freeze", _listed("freeze", frozen, str))
        object.__setattr__(self, "stages", _listed("stages", self.stages, Stage))
        self._check_stages()

    def _check_numbers(self) -> None:
        for name, (low, most) in _RANGES.items():
            if (value := getattr(self, name)) is None and getattr(Recipe, name) is None:
                continue
            if type(value) is not int or value < low:
                raise ChessError(f"{name} must be a whole number from {low} up, not {value!r}")
            if value > most:
                raise ChessError(f"{name} may be at most {most:,}")
        if self.superbatches * (self.batches or 1) > _MOST_STEPS:
            raise ChessError(f"superbatches times batches may be at most {_MOST_STEPS:,}")
        for name in ("eval_scale", "win_rate_scale"):  # they divide float32 scores
            if not 1e-30 <= (value := getattr(self, name)) <= 1e30:
                raise ChessError(f"{name} must be positive, from 1e-30 to 1e30, not {value}")
        for name, most in {
            "win_rate_offset": 1e30,
            "average_decay": 1,
            "tune": _LONGEST_SEARCH,
        }.items():
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) <= most):
                raise ChessError(f"{name} must be a number from 0 to {most:g}, not {value!r}")
        if self.average_from is None and self.average_decay != 1:
            raise ChessError("average_decay needs average_from, the first superbatch to average")

    def _check_stages(self) -> None:
        if len(self.stages) > MOST_STAGES:
            raise ChessError(f"a run may have at most {MOST_STAGES:,} stages")
        total = 0
        for number, stage in enumerate(self.stages, 1):
            try:
                total += recipe_of_stage(self, stage).superbatches
            except ChessError as error:
                raise ChessError(f"stage {number}: {error}") from None
        if self.stages and self.superbatches not in (Recipe.superbatches, total):
            raise ChessError(
                f"superbatches is {self.superbatches}, but the stages add up to {total}; "
                "give each stage its length, and the run none"
            )


def recipe_of_stage(recipe: Recipe, stage: Stage) -> Recipe:
    """`recipe` with the stage's settings in place of its own."""
    own = {field.name: getattr(stage, field.name) for field in fields(stage)}
    own = {name: value for name, value in own.items() if name != "data" and value is not None}
    own["superbatches"] = stage.superbatches
    if isinstance(stage.schedules, Mapping):
        own["schedules"] = {**(recipe.schedules or {}), **stage.schedules}
    return replace(recipe, stages=(), **own)


def _schedule(name: str, value: object) -> Schedule:
    try:
        return as_schedule(value)
    except ChessError as error:
        raise ChessError(f"{name}: {error}") from None


def _listed(name: str, values: object, kind: type) -> tuple[Any, ...]:
    if not (isinstance(values, Sequence) and all(isinstance(x, kind) for x in values)):
        raise ChessError(f"{name} must be a list of {kind.__name__}, not {values!r}")
    return tuple(values)
