"""Which schedule a stage's step runs with. Schedules add in different orders, so bits follow it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping

import tensorweld as tw

from .._data.records import Array


def settle_choices(
    trainer: tw.Trainer,
    recorded: str | None,
    *,
    mid_stage: bool,
    tune: bool | float,
    batch: Callable[[], Mapping[str, Array]],
    say: Callable[[str], None],
) -> None:
    """Take the `recorded` choices of the last checkpoint where they apply, and search if need be.

    A stage that is just beginning has no bits to repeat, and takes them only to spare a search.
    """
    searched = recorded is not None and json.loads(recorded)["searched"]
    applied = recorded is not None and (mid_stage or searched) and _taken(trainer, recorded)
    if mid_stage and recorded is not None and not applied:
        say(
            "the checkpoint's schedule choices no longer apply (other threads, device, version "
            "or --deterministic), so the run goes on with fresh ones, and may round differently"
        )
    if tune and trainer.graph.device != "reference" and not (searched and applied):
        why = "the run's schedule choices were not searched; " if mid_stage and not searched else ""
        say(f"{why}searching for a faster schedule of the step")
        trainer.tune(batch(), tune)


def _taken(trainer: tw.Trainer, choices: str) -> bool:
    try:
        return trainer.set_choices(choices)
    except tw.InputError:  # their checksum was right, so they are another version's
        return False
