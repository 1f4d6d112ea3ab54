"""Which stage, superbatch and scheduled values each step of a run has."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tensorweld import TensorweldError

from .._data.reading import Dataset, Sources
from .._data.stream import Stream
from .._errors import ChessError, DataError
from .._networks.board import Board
from ..schedules import Moment, as_schedule
from .recipe import USUAL_WDL, Recipe, Stage, recipe_of_stage

FEWEST_BATCHES, MOST_BATCHES = 32, 6104
_MOST_SAMPLES = 10_000  # superbatches at which a run's schedules are tried before it starts
# Roughly how many bytes of a file there are for each position that is trained on.
_BYTES = {"viriformat": 6, "binpack": 4, "plain": 100, "text": 70, "book": 45}
_BYTES |= {"montyformat": 4, "pgn": 40}

Place = tuple[int, int]  # whole superbatches, and batches of the next one


class PlannedStage:
    """A stage with its place in the run, and the defaults that depend on the data filled in.

    Steps are counted from the start of the run.
    """

    board: Board  # of its model, once the run has made one

    def __init__(
        self, run: Recipe, stage: Stage, data: Dataset, previous: PlannedStage | None, last: int
    ) -> None:
        self.recipe = recipe = recipe_of_stage(run, stage)
        self.data, self._last = data, last
        positions = sum(reader.length / _BYTES.get(reader.format, 32) for reader in data._readers)
        one_pass = min(max(math.ceil(positions / recipe.batch_size), FEWEST_BATCHES), MOST_BATCHES)
        self.batches = recipe.batches or one_pass
        self.number: int = previous.number + 1 if previous else 1
        self.start: int = previous.end if previous else 0
        self.end: int = self.start + self.batches * recipe.superbatches
        self._superbatches_before: int = previous.place(previous.end)[0] if previous else 0
        self._positions_before: int = previous.positions(previous.end) if previous else 0
        usual = 1.0 if set(data.formats) == {"book"} else USUAL_WDL
        lr = recipe.optimiser.lr if recipe.lr is None else recipe.lr
        given = {"lr": lr, "wdl": usual if recipe.wdl is None else recipe.wdl}
        self.schedules = {
            n: as_schedule(x) for n, x in {**given, **(recipe.schedules or {})}.items()
        }
        own = [name for name in given if getattr(stage, name) is not None]
        self.own_schedules = {*own, *(stage.schedules or ())}
        # A schedule that goes wrong should do so now, not hours into the run.
        ends = (step + self.batches - 1 for step in self.sampled_starts())
        self.least_wdl = min(self.at(step)["wdl"] for step in ends)

    @property
    def needs_details(self) -> bool:
        """Whether a function of its model reads the ply, the clock or the move."""
        return bool(self.board._detailed)

    def stream(self, position: Mapping[str, Any] | None = None) -> Stream:
        size, buffer_size, details = (
            self.recipe.batch_size,
            self.recipe.buffer_size,
            self.needs_details,
        )
        return Stream(self.data, size, buffer_size=buffer_size, position=position, details=details)

    def sampled_starts(self) -> range:
        """The first steps of its superbatches, or of some if there are very many."""
        return range(self.start, self.end, self.batches * max(self._last // _MOST_SAMPLES, 1))

    def place(self, steps: int) -> Place:
        done, batch = divmod(steps - self.start, self.batches)
        return self._superbatches_before + done, batch

    def positions(self, steps: int) -> int:
        return self._positions_before + (steps - self.start) * self.recipe.batch_size

    def at(self, steps: int) -> dict[str, float]:
        """Each schedule's value for the batch that follows `steps` others."""
        done, batch = self.place(steps)
        whole = Moment(done + 1, batch, self._last, self.batches)
        own = Moment(
            done + 1 - self._superbatches_before, batch, self.recipe.superbatches, self.batches
        )
        try:
            values = {
                name: float(schedule(own if name in self.own_schedules else whole))
                for name, schedule in self.schedules.items()
            }
        except OverflowError:
            raise ChessError(f"a schedule overflows in superbatch {done + 1}") from None
        if not 0 <= (wdl := values["wdl"]) <= 1:
            raise ChessError(f"wdl must be from 0 to 1, but is {wdl:g} in superbatch {done + 1}")
        return values


class Timetable:
    """A run's stages. A recipe without any has one."""

    def __init__(self, recipe: Recipe, data: Dataset | Sources | None) -> None:
        stages = recipe.stages or [Stage(recipe.superbatches)]
        self.last = sum(stage.superbatches for stage in stages)
        self._several = len(stages) > 1
        common = None if data is None else dataset_of(data, recipe)
        self.stages: list[PlannedStage] = []
        previous = None
        for number, stage in enumerate(stages, 1):
            with self.naming_stage(number):
                own = common if stage.data is None else dataset_of(stage.data, recipe)
                if own is None:
                    raise ChessError("there is no data to train on")
                previous = PlannedStage(recipe, stage, own, previous, self.last)
                self.stages.append(previous)
        self.steps = self.stages[-1].end
        self.positions = self.stages[-1].positions(self.steps)

    def after(self, steps: int) -> PlannedStage:
        """The stage that the last of `steps` steps was in; the first, if there were none."""
        return self.stages[bisect_left(self.stages, steps, key=lambda stage: stage.end)]

    @contextmanager
    def naming_stage(self, number: int) -> Iterator[None]:
        try:
            yield
        except TensorweldError as error:
            if not self._several or isinstance(error, DataError):  # which names its file
                raise
            raise ChessError(f"stage {number}: {error}") from None


def dataset_of(data: Dataset | Sources, recipe: Recipe) -> Dataset:
    return data if isinstance(data, Dataset) else Dataset(data, seed=recipe.seed)
