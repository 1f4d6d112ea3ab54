"""What a run shows: a bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ..schedules import describe
from .checkpoints import LogRow
from .model import Model
from .timetable import PlannedStage, Timetable

BAR_SECONDS, LINE_SECONDS = 0.2, 30.0
FILLING_SECONDS = 1.0  # before the first line about a buffer that is filling
SAVING_SECONDS = 2.0  # between lines about a checkpoint that is being written
LARGE_BYTES = 100_000_000  # a checkpoint of this size is announced before it is written
WAITING_SHARE = 0.1  # a step that waits for data longer than this is held back by the loader


class Reading(NamedTuple):
    time: float
    steps: int
    waited: float  # seconds spent waiting for the loader, in all


class Display:
    def __init__(self, timetable: Timetable, quiet: bool) -> None:
        self._timetable, self._quiet = timetable, quiet
        self._bar: Progress | None = None
        if not quiet and sys.stdout.isatty():
            columns = BarColumn(12), TextColumn("{task.description}", markup=False)
            self._bar = Progress(
                *columns, console=Console(soft_wrap=True), transient=True, auto_refresh=False
            )
            self._task = self._bar.add_task("compiling", total=timetable.steps)
        self._filling_due = FILLING_SECONDS
        self.start_clock(0, 0.0)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def say(self, message: str) -> None:
        if not self._quiet:
            try:
                print(message, flush=True)
            except OSError:  # a closed pipe or terminal is no reason to lose the run
                self._quiet = True

    def run(self, name: str, model: Model) -> None:
        graph, ranks, stages = model.graph, model.trainer.ranks.size, self._timetable.stages
        count = sum(map(math.prod, graph.weight_shapes.values()))
        where = f"{graph.device}, {ranks} ranks" if ranks > 1 else graph.device
        whole = f"{self._timetable.last:,} superbatches in {len(stages)} stages"
        plan = whole if len(stages) > 1 else _plan(stages[0], model)
        self.say(f"training {name} ({count:,} weights) on {where}: {plan}")

    def stage(self, stage: PlannedStage, model: Model) -> None:
        if (count := len(self._timetable.stages)) > 1:
            self.say(f"stage {stage.number}/{count}: {_plan(stage, model)}")

    @contextmanager
    def saving(self, path: Path) -> Iterator[Callable[[int, int], None]]:
        """Gives a function to call with the bytes written and their total."""
        due = time.perf_counter()

        def progress(done: int, total: int) -> None:
            nonlocal due
            if total < LARGE_BYTES or (now := time.perf_counter()) < due:
                return
            due = now + (BAR_SECONDS if self._bar else SAVING_SECONDS)
            status = f"saving {path.name}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB"
            if self._bar:
                self._bar.update(self._task, description=status, refresh=True)
            else:
                self.say(status)

        yield progress
        self.say(f"saved {path}")

    def start_clock(self, steps: int, waited: float) -> None:
        self._since = Reading(time.perf_counter(), steps, waited)
        self._shown = self._since.time

    def filling(self, positions: int, buffer_size: int, seconds: float) -> None:
        """Show the shuffle buffer, for which the run has now been waiting `seconds`."""
        status = f"filling the shuffle buffer: {positions:,} of at most {buffer_size:,} positions"
        if self._bar:
            self._bar.update(self._task, description=status, refresh=True)
        elif seconds >= self._filling_due:
            self._filling_due = seconds + min(seconds, LINE_SECONDS)
            self.say(status)

    def filled(self) -> None:
        if self._bar:
            self._bar.update(self._task, description="compiling", refresh=True)

    def batch(self, steps: int, waited: float, loss: float) -> None:
        now = time.perf_counter()
        if now - self._shown < (BAR_SECONDS if self._bar else LINE_SECONDS):
            return
        stage = self._timetable.after(steps)
        self._shown, (done, batch) = now, stage.place(steps - 1)
        place = f"{done + 1}/{self._timetable.last}"
        status = f"loss {loss:.6f}  {self.pace(steps, waited)}"
        if self._bar:
            self._bar.update(self._task, completed=steps, description=status, refresh=True)
        else:
            self.say(f"superbatch {place}, batch {batch + 1}/{stage.batches}  {status}")

    def superbatch(self, row: LogRow, pace: str) -> None:
        line = f"superbatch {row.superbatch}/{self._timetable.last}  loss {row.loss:.6f}"
        if row.validation_loss is not None:
            line += f"  held-out loss {row.validation_loss:.6f}"
        if self._bar and len(line) + len(pace) + 2 > self._bar.console.width:
            pace = pace.split("  ")[0]  # the bar shows the rest
        self.say(f"{line}  {pace}")

    def pace(self, steps: int, waited: float) -> str:
        """The speed since the clock was started, the time left, and what limits the speed."""
        seconds, done = time.perf_counter() - self._since.time, steps - self._since.steps
        if not done or not seconds:
            return ""
        stage = self._timetable.after(steps)
        speed = done * stage.recipe.batch_size / seconds
        left = timedelta(
            seconds=round((self._timetable.positions - stage.positions(steps)) / speed)
        )
        limit = "loader" if waited - self._since.waited > WAITING_SHARE * seconds else "step"
        return f"{speed:,.0f} positions/s  {left} left  limit: {limit}"


def _plan(stage: PlannedStage, model: Model) -> str:
    recipe = stage.recipe
    chosen = " (from the data's size)" if recipe.batches is None else ""
    parts = {name: f"{name} {describe(schedule)}" for name, schedule in stage.schedules.items()}
    if model._three_way and recipe.objective is None:
        parts["wdl"] = "results alone"
    frozen = f"; frozen: {', '.join(sorted(model._frozen))}" if model._frozen else ""
    return (
        f"{recipe.superbatches:,} superbatches of {stage.batches:,} batches{chosen} of "
        f"{recipe.batch_size:,} positions, {', '.join(parts.values())}{frozen}"
    )
