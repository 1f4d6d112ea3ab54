"""Warnings about settings that will not do what they seem to."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np

from .._errors import TrainingWarning
from .._networks.export import warn_of_overflow
from .._networks.network import Network
from .model import Model
from .recipe import Recipe
from .timetable import PlannedStage


def caution(network: Network, stage: PlannedStage, model: Model) -> Callable[[], None]:
    """A function that gives a stage's warnings. It does not keep the model alive."""
    recipe, messages = stage.recipe, []
    if model._three_way:
        given = {"wdl": recipe.wdl is not None and stage.least_wdl < 1, "win_rate": recipe.win_rate}
        for name in (name for name in given if given[name] and recipe.objective is None):
            messages.append(f"a three-way network learns from results alone; {name} has no effect")
    elif "book" in stage.data.formats and stage.least_wdl < 1:
        messages.append(
            "a book has no scores, so with wdl below 1 its positions are pulled to a draw"
        )
    for name in ("win_rate_offset", "win_rate_scale"):
        if not recipe.win_rate and getattr(recipe, name) != getattr(Recipe, name):
            messages.append(f"{name} has no effect without win_rate")
    if recipe.schedules and recipe.objective is None:
        messages.append(
            "only an objective reads schedules other than lr and wdl, and there is none"
        )
    optimiser, shapes = model.trainer.optimiser, model.graph.weight_shapes
    limits = {name: optimiser.for_tensor(name).weight_limits for name in shapes}
    limits |= {
        name: network.weight_limits[name] for name in model._frozen & {*network.weight_limits}
    }

    def give() -> None:
        for message in messages:
            warnings.warn(message, TrainingWarning, stacklevel=2)
        blanks = {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}
        warn_of_overflow(blanks, network.save_list, limits)

    return give
