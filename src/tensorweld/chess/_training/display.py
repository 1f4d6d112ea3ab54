"""What a run shows: a bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import sys
import time
from datetime import timedelta
from typing import NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from .checkpoints import LogRow
from .recipe import Timetable

BAR_SECONDS, LINE_SECONDS = 0.2, 30.0
FILLING_SECONDS = 1.0  # before the first line about a buffer that is filling
WAITING_SHARE = 0.1  # a step that waits for data longer than this is held back by the loader


class Reading(NamedTuple):
    time: float
    steps: int
    waited: float  # seconds spent waiting for the loader, in all


class Display:
    def __init__(self, timetable: Timetable, batch_size: int, quiet: bool) -> None:
        self._timetable, self._batch_size, self._quiet = timetable, batch_size, quiet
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
        self._shown, (done, batch) = now, divmod(steps - 1, self._timetable.batches)
        place = f"{done + 1}/{self._timetable.last}"
        status = f"loss {loss:.6f}  {self.pace(steps, waited)}"
        if self._bar:
            self._bar.update(self._task, completed=steps, description=status, refresh=True)
        else:
            self.say(f"superbatch {place}, batch {batch + 1}/{self._timetable.batches}  {status}")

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
        left = timedelta(seconds=round((self._timetable.steps - steps) * seconds / done))
        limit = "loader" if waited - self._since.waited > WAITING_SHARE * seconds else "step"
        return f"{done * self._batch_size / seconds:,.0f} positions/s  {left} left  limit: {limit}"
