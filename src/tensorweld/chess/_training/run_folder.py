"""The files of one run, in a folder that it may share with runs of other names.

A run replaces an earlier one in steps, so that a kill after any of them leaves one of the two:

1. A note says that the checkpoints are the earlier run's, and what the new run's settings are.
2. The first new checkpoint appears, whole, under a name that ends in `.replacement`.
3. The earlier checkpoints go, and then the note.
4. The new checkpoint takes its own name.

Whoever claims the folder and finds step 2 done does the rest.
"""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from tensorweld._files import atomic_output, discard, flush_names, sweep

from .._errors import ChessError, DataError, TrainingWarning
from .._integers.description import Description
from .checkpoints import (
    INDEX,
    Checkpoint,
    LogRow,
    StoredCheckpoint,
    open_checkpoint,
    save_checkpoint,
)
from .plot import loss_plot
from .tensor_file import Progress
from .timetable import Place

_REPLACEMENT = ".replacement"
_NOTE_VERSION = 1


class RunFolder:
    def __init__(self, path: Path, name: str, keep_last: int | None, bullet_state: bool) -> None:
        self.path, self.name, self.keep_last, self.bullet_state = (
            path,
            name,
            keep_last,
            bullet_state,
        )
        self.description: Description | None = None  # of each checkpoint's export
        self.note = path / f"{name}.replacing.json"

    def checkpoint(self, place: Place) -> Path:
        superbatches, batches = place
        return self.path / f"{self.name}-{superbatches}{f'+{batches}' if batches else ''}"

    def places(self, suffix: str = "") -> list[Place]:
        """Of everything named as this run's checkpoints are, the newest first."""
        place = r"-(0|[1-9][0-9]*)(?:\+([1-9][0-9]*))?"
        pattern = re.compile(re.escape(self.name) + place + re.escape(suffix))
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
            for place in self.places(_REPLACEMENT):
                try:
                    log = open_checkpoint(self._replacement(place)).facts.log
                except DataError:
                    self.make_way(self._replacement(place))
                else:
                    self._take_over(place, log)
            yield

    def begin_replacing(self, settings: Mapping[str, str]) -> None:
        """Have the next checkpoint, of a run with these settings, replace all that are here."""
        if not self.places():
            self.note.unlink(missing_ok=True)
            return
        with atomic_output(self.note) as file:
            file.write(json.dumps({"version": _NOTE_VERSION, "settings": settings}).encode())

    def successor(self) -> dict[str, str] | None:
        """The settings of a run that was to replace the checkpoints here, but never saved."""
        if not self.note.exists():
            return None
        try:
            note = json.loads(self.note.read_bytes())
            if note["version"] == _NOTE_VERSION and int(note["settings"]["superbatches"]):
                return dict(note["settings"])
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise DataError(
            self.note,
            "it is damaged or of a later version; delete it to resume the earlier run, or replace "
            "that run with --overwrite",
        )

    def stop_replacing(self, log: Sequence[LogRow]) -> None:
        """Leave the folder to the run that has this log."""
        if self.note.exists():
            self.write_log(log)
            self.note.unlink()

    def save(
        self, place: Place, checkpoint: Checkpoint, export: bytes | None, progress: Progress
    ) -> None:
        replacing = self.note.exists()
        folder = self._replacement(place) if replacing else self.checkpoint(place)
        self.make_way(folder)
        save_checkpoint(folder, checkpoint, export, self.bullet_state, progress, self.description)
        if replacing:
            self._take_over(place, checkpoint.log)
        self.tidy(place)

    def newest(self) -> StoredCheckpoint | None:
        """The newest checkpoint that is whole."""
        for folder in map(self.checkpoint, self.places()):
            try:
                return open_checkpoint(folder)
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
                discard(folder)

    def tidy(self, newest: Place) -> None:
        """Delete what the whole checkpoint at `newest` has made needless."""
        places = [place for place in self.places() if place <= newest]
        self.remove([place for place in places if place[1] and place != newest])
        if self.keep_last:
            whole = (place for place in places if not place[1])
            self.remove(
                [x for x in whole if (self.checkpoint(x) / INDEX).exists()][self.keep_last :]
            )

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

    def _replacement(self, place: Place) -> Path:
        return self.path / f"{self.checkpoint(place).name}{_REPLACEMENT}"

    def _take_over(self, place: Place, log: Sequence[LogRow]) -> None:
        self.remove(self.places())
        self.stop_replacing(log)
        self.make_way(self.checkpoint(place))
        flush_names(self.path)  # a power cut must not keep the last step without those before it
        self._replacement(place).rename(self.checkpoint(place))
        flush_names(self.path)

    def _sweep(self) -> None:
        """Delete what a killed process left half written."""
        checkpoint = rf"{re.escape(self.name)}-[0-9]+(\+[0-9]+)?"
        others = rf"{re.escape(self.name)}\.(log\.csv|loss\.svg|replacing\.json)"
        sweep(self.path, rf"{checkpoint}({re.escape(_REPLACEMENT)})?|{others}")
        for entry in self.path.iterdir():
            if re.fullmatch(rf"\.{checkpoint}\.partial", entry.name):  # from version 0.1.0
                discard(entry)
