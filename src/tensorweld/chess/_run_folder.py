"""The files of one run, in a folder that it may share with runs of other names."""

from __future__ import annotations

import csv
import io
import itertools
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from ._checkpoints import INDEX, Checkpoint, LogRow, load_checkpoint, unfinished
from ._errors import ChessError, DataError, TrainingWarning
from ._files import atomic_output
from ._plot import loss_plot

Place = tuple[int, int]  # whole superbatches, and batches of the next one


class RunFolder:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name

    def checkpoint(self, place: Place) -> Path:
        superbatches, batches = place
        return self.path / f"{self.name}-{superbatches}{f'+{batches}' if batches else ''}"

    def places(self) -> list[Place]:
        """Of everything named as this run's checkpoints are, the newest first."""
        pattern = re.compile(rf"{re.escape(self.name)}-(0|[1-9][0-9]*)(?:\+([1-9][0-9]*))?")
        entries = self.path.iterdir() if self.path.is_dir() else []
        found = filter(None, (pattern.fullmatch(entry.name) for entry in entries))
        return sorted(((int(match[1]), int(match[2] or 0)) for match in found), reverse=True)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes out. The system lets go of the lock if this one is killed."""
        if self.path.exists() and not self.path.is_dir():
            raise ChessError(f"{self.path} is a file; name a folder for the checkpoints")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / f".{self.name}.lock").acquire(timeout=0)
        except filelock.Timeout:
            raise ChessError(f"another process is training {self.name} in {self.path}") from None
        with lock:
            self._sweep()
            yield

    def newest(self) -> tuple[Path, Checkpoint] | None:
        """The newest checkpoint that is whole."""
        for folder in map(self.checkpoint, self.places()):
            try:
                return folder, load_checkpoint(folder)
            except DataError as error:
                warnings.warn(f"passing over {folder}: {error}", TrainingWarning, stacklevel=2)
        return None

    def make_way(self, folder: Path) -> None:
        """Move aside what has a checkpoint's name but could not be loaded."""
        if folder.exists():
            names = (folder.with_name(f"damaged-{n}.{folder.name}") for n in itertools.count(1))
            aside = next(name for name in names if not name.exists())
            folder.rename(aside)
            warnings.warn(
                f"{folder} was in the way; it is now {aside}", TrainingWarning, stacklevel=2
            )

    def remove(self, places: Sequence[Place]) -> None:
        """Delete those that are checkpoints, and not merely named like one."""
        for folder in map(self.checkpoint, places):
            if (folder / INDEX).exists():
                folder.rename(unfinished(folder))  # so that nobody finds half of one
        self._sweep()

    def remove_interruptions(self, before: Place) -> None:
        self.remove([place for place in self.places() if place[1] and place < before])

    def write_log(self, log: Sequence[LogRow]) -> None:
        table = io.StringIO()
        csv.writer(table, lineterminator="\n").writerows([LogRow._fields, *log])
        for suffix, text in [
            ("log.csv", table.getvalue()),
            ("loss.svg", loss_plot(self.name, log)),
        ]:
            try:
                with atomic_output(self.path / f"{self.name}.{suffix}") as file:
                    file.write(text.encode())
            except PermissionError as error:  # on Windows, while a spreadsheet has it open
                warnings.warn(f"cannot update the log: {error}", TrainingWarning, stacklevel=2)

    def _sweep(self) -> None:
        """Delete what a killed process left half written."""
        ours = rf"{re.escape(self.name)}(-[0-9]+(\+[0-9]+)?|\.log\.csv|\.loss\.svg)"
        for entry in self.path.iterdir():
            if re.fullmatch(rf"\.{ours}(\.[0-9a-f]{{8}})?\.partial", entry.name):
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
