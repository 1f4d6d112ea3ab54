"""Shuffled batches for training, loaded on a background thread and resumable at any batch.

The files are read side by side, each at a pace in proportion to its size, into a buffer. A full
buffer is handed out in a seeded order while the next one fills. A buffer's contents depend only
on the cursors at which it began, so those and the number of records taken from it are the whole
position of the stream, and resuming costs one buffer's reading.
"""

from __future__ import annotations

import heapq
import json
import math
import os
import queue
import threading
import time
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from tensorweld._flags import check_flags

from .._errors import ChessError, TrainingWarning
from .filters import Counts, name_of
from .readers.base import Cursor
from .reading import Dataset, Sources, as_dataset
from .records import OPAQUE, PIECE_RECORDS, RECORD, Array
from .shuffling import ShuffleBuffer
from .status import LONGEST_GAME

VERSION = 1  # of a position; it must change with anything that changes the order of records
QUEUED_RECORDS = 1 << 18
GLANCE = 0.1  # seconds between looks at whether a wait should end
_OTHER_CHOICE = (
    "the keep functions chose other positions than before, so the resumed stream gives other "
    "batches; to drop positions at random, use Filter's random_fen_skip_probability"
)


@dataclass(frozen=True)
class Mark:
    """Where a buffer begins."""

    epoch: int
    buffer: int  # counts within the epoch
    cursors: tuple[Cursor, ...]
    counts: Counts


class Buffer(ShuffleBuffer):
    """Records from `start` onwards, read a piece at a time until `end` is set."""

    def __init__(self, data: Dataset, start: Mark, target: int, storage: Array) -> None:
        super().__init__(storage, (data.seed, start.epoch, start.buffer) if target else None)
        self.data, self.start, self.target = data, start, target
        self.counts, self.cursors = start.counts.copy(), list(start.cursors)
        self.end: Mark | None = None
        self.choice = 0 if data._sieve.functions else None  # a checksum of what they kept
        self._unread: list[tuple[float, int, int]] = []
        for index in range(len(self.cursors)):
            self._offer(index)

    def _offer(self, index: int) -> None:
        """The file that is least far through goes next; ties go in an order new to each epoch."""
        if (fraction := self.cursors[index][0] / self.data._readers[index].size) < 1:
            tie = zlib.crc32(b"%d %d %d" % (self.data.seed, self.start.epoch, index))
            heapq.heappush(self._unread, (fraction, tie * 0x9E3779B1 % 2**32, index))

    def read_piece(self) -> None:
        index = heapq.heappop(self._unread)[-1]
        piece = self.data._sift(index, self.cursors[index], self.counts, self.start.epoch)
        self.add(piece.positions.records, piece.kept)
        if self.choice is not None and piece.kept is not None:
            self.choice = zlib.crc32(piece.kept.astype("<u4").tobytes() + b".", self.choice)
        self.cursors[index] = piece.cursor
        self._offer(index)
        if not self._unread:
            if self.size == 0 and self.start.buffer == 0:
                raise ChessError(f"no position is left to train on: {self.counts}")
            self.end = replace(
                first_mark(self.data), epoch=self.start.epoch + 1, counts=self.counts
            )
        elif self.size >= max(self.target, 1):
            self.end = Mark(self.start.epoch, self.start.buffer + 1, (*self.cursors,), self.counts)


def first_mark(data: Dataset) -> Mark:
    return Mark(0, 0, tuple(reader.start for reader in data._readers), Counts())


class Place(NamedTuple):
    mark: Mark
    taken: int  # records handed out from the buffer that begins at `mark`
    counts: Counts  # up to the end of that buffer
    choice: int | None = None  # that buffer's


Delivery = tuple[Array, Place] | BaseException


class Loader:
    """The background thread. It holds no reference to its stream, so a dropped stream closes."""

    def __init__(self, data: Dataset, batch_size: int, buffer_size: int, loop: bool) -> None:
        self.data, self.batch_size, self.buffer_size, self.loop = (
            data,
            batch_size,
            buffer_size,
            loop,
        )
        depth = min(max(QUEUED_RECORDS // batch_size, 2), 64)
        self.deliveries: queue.Queue[Delivery] = queue.Queue(depth)
        self._low, self._running_low = max(depth // 4, 1), threading.Event()
        self.stopping = False
        self.filled = 0  # records in the buffer being filled
        self.chose_otherwise = False  # than the stream that this one resumes
        self.thread: threading.Thread | None = None

    def start(self, place: Place) -> None:
        self.thread = threading.Thread(
            target=self._run, args=(place,), name="tensorweld-loader", daemon=True
        )
        self.thread.start()

    def stop(self, patience: float = math.inf) -> None:
        """End the thread, waiting up to `patience` seconds for the piece that it is reading."""
        self.stopping, deadline = True, time.monotonic() + patience
        while self.thread and self.thread.is_alive() and time.monotonic() < deadline:
            if self.thread is threading.current_thread():  # the garbage collector can run there
                return
            with suppress(queue.Empty):
                while True:
                    self.deliveries.get_nowait()
            self._running_low.set()
            self.thread.join(0.005)

    def take(self) -> Delivery | None:
        """The next delivery, or None if it does not come within a glance."""
        try:
            delivery = self.deliveries.get(timeout=GLANCE)
        except queue.Empty:
            return None
        if self.deliveries.qsize() <= self._low:
            self._running_low.set()
        return delivery

    def _rest(self) -> None:
        """Working in bursts disturbs a few steps, where topping up would hold up every one."""
        self._running_low.clear()
        if self.deliveries.full() and not self.stopping:
            self._running_low.wait()

    def _run(self, place: Place) -> None:
        try:
            for delivery in self._batches(place):
                if self.stopping:
                    return
                self.deliveries.put(delivery)
                self._rest()
        except BaseException as error:  # raised again on the consumer's thread
            self.deliveries.put(error)
        else:
            self.deliveries.put(StopIteration())

    def _batches(self, place: Place) -> Iterator[tuple[Array, Place]]:
        batch, filled = np.empty(self.batch_size, OPAQUE), 0
        for buffer, block, order, taken in self._draws(place):
            while len(order):
                part, order = order[: self.batch_size - filled], order[self.batch_size - filled :]
                block.take(part, out=batch[filled : filled + len(part)], mode="clip")
                filled, taken = filled + len(part), taken + len(part)
                place = Place(buffer.start, taken, buffer.counts, buffer.choice)
                if filled == self.batch_size:
                    yield batch.view(RECORD), place
                    batch, filled = np.empty(self.batch_size, OPAQUE), 0
        if filled:
            yield batch[:filled].view(RECORD), place

    def _draws(self, place: Place) -> Iterator[tuple[Buffer, Array, Array, int]]:
        """A full buffer, a block of it, that block's order, and the number drawn before."""
        capacity = self.buffer_size + PIECE_RECORDS + LONGEST_GAME  # pages cost nothing until used
        spare, skip = np.empty(capacity, OPAQUE), place.taken
        buffer = Buffer(self.data, place.mark, self.buffer_size, np.empty(capacity, OPAQUE))
        while self.loop or buffer.start.epoch == 0:
            self._fill(buffer, capacity)
            if buffer.end is None:
                return
            if buffer.start is place.mark and place.choice not in (None, buffer.choice):
                self.chose_otherwise = True
            following, taken = Buffer(self.data, buffer.end, buffer.target, spare), 0
            for block, order in buffer.blocks():
                skipped = min(max(skip - taken, 0), len(order))
                yield buffer, block, order[skipped:], taken + skipped
                taken += len(order)
                if taken > skip and (self.loop or following.start.epoch == 0):
                    self._fill(following, taken)  # in step, so that the queue never runs dry
            buffer, spare, skip = following, buffer.storage, 0

    def _fill(self, buffer: Buffer, size: int) -> None:
        while buffer.end is None and buffer.size < size and not self.stopping:
            buffer.read_piece()
            self.filled = buffer.size


class Stream:
    """An iterator over batches of `RECORD`, which the caller may keep.

    Each epoch yields every kept position once. Close the stream, or use it in a `with` block.
    Threads may share a stream, and each batch goes to one of them. A forked process may not.

    Args:
        data: a `Dataset`, which also holds the filters and the seed, or sources to make one from.
        batch_size: records in a batch. It does not affect their order.
        buffer_size: records shuffled together, at 64 bytes of memory each; 0 does not shuffle.
        loop: go round the data for ever, or stop after one epoch with a batch that may be short.
        position: the `position` of an earlier stream on the same data, to go on from.
    """

    def __init__(
        self,
        data: Dataset | Sources,
        batch_size: int = 16_384,
        *,
        buffer_size: int = 1_000_000,
        loop: bool = True,
        position: Mapping[str, Any] | None = None,
    ) -> None:
        check_flags("Stream", loop=loop)
        if batch_size < 1:
            raise ChessError(f"batch_size must be at least 1, not {batch_size}")
        if buffer_size < 0:
            raise ChessError(f"buffer_size must not be negative, but is {buffer_size}")
        data = as_dataset(data)
        data._warn_of_missing_results()
        self.waited = 0.0
        """Seconds that the consumer has spent waiting for batches, the first one included."""
        self._settings = _settings(data, buffer_size)
        self._place = Place(first_mark(data), 0, Counts())
        if position is not None:
            self._place = _restore(position, self._settings, data)
        self._ending: BaseException | None = None
        self._arrived: Delivery | None = None
        self._process, self._turn = os.getpid(), threading.RLock()
        self._loader = Loader(data, batch_size, buffer_size, loop)
        self._loader.start(self._place)
        self._stop = weakref.finalize(self, self._loader.stop)

    @property
    def position(self) -> dict[str, Any]:
        """The place after the last batch yielded, as JSON-able values."""
        mark, taken, _, choice = self._place
        state = {"version": VERSION, "settings": self._settings, "taken": taken}
        state |= vars(mark) | {"counts": vars(mark.counts)}
        state |= {} if choice is None else {"choice": choice}
        position: dict[str, Any] = json.loads(json.dumps(state))
        return position

    @property
    def epoch(self) -> int:
        """How many times the data had been gone through before the last record yielded."""
        return self._place.mark.epoch

    @property
    def counts(self) -> Counts:
        """What has been read, dropped and skipped, up to the end of the buffer in use."""
        return self._place.counts.copy()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Array:
        if os.getpid() != self._process:
            raise ChessError(
                "a stream cannot be read in a forked process, which lacks its loading thread; "
                "make a Stream in each process"
            )
        with self._turn:
            while not self._wait():
                pass
            if self._loader.chose_otherwise:
                self._loader.chose_otherwise = False
                warnings.warn(_OTHER_CHOICE, TrainingWarning, stacklevel=2)
            delivery, self._arrived = self._ending or self._arrived, None
            if isinstance(delivery, tuple):
                batch, self._place = delivery
                return batch
            assert delivery is not None
            self._ending = delivery
            raise delivery

    def _wait(self) -> bool:
        """Wait for a glance at most, and say whether `next` would now answer at once."""
        if self._ending is None and self._arrived is None:
            began = time.perf_counter()
            self._arrived = self._loader.take()
            self.waited += time.perf_counter() - began
        return self._ending is not None or self._arrived is not None

    def close(self) -> None:
        """Stop the background thread. `position` stays readable."""
        self._close(math.inf)

    def _close(self, patience: float) -> None:
        self._ending = self._ending or ChessError("the stream is closed")
        if self._stop.detach():
            self._loader.stop(patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        # Ctrl-C should not wait for a decoder to compile, or for a slow filter.
        self._close(3 * GLANCE if kind is KeyboardInterrupt else math.inf)


def _settings(data: Dataset, buffer_size: int) -> dict[str, Any]:
    """All that decides the order of records. Files are known by content, so they may move."""
    files = [
        [reader.format, reader.size, zlib.crc32(reader.bytes_at(0, 4096))]
        for reader in data._readers
    ]
    filters = {
        format: {
            name: value
            for name, value in asdict(data._sieve.filters[format]).items()
            if value != getattr(type(data._sieve.filters[format]), name)
        }
        for format in data.formats
    }
    keep = [name_of(function) for function in data._sieve.functions]
    settings = {"files": files, "seed": data.seed, "buffer_size": buffer_size}
    settings |= {"filter": filters, "keep": keep}
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=lambda value: value.item()))
    return plain


def _restore(position: Mapping[str, Any], settings: dict[str, Any], data: Dataset) -> Place:
    try:
        if position["version"] != VERSION:
            raise ChessError(f"cannot resume a stream position of version {position['version']}")
        _refuse_changes(position["settings"], settings, data)
        saved = position["counts"]
        counts = Counts(saved["read"], Counter(saved["dropped"]), Counter(saved["bad"]))
        cursors = tuple(tuple(cursor) for cursor in position["cursors"])
        mark = Mark(position["epoch"], position["buffer"], cursors, counts)
        numbers = mark.epoch, mark.buffer, position["taken"], *(cursor[0] for cursor in cursors)
        sound = all(isinstance(number, int) and number >= 0 for number in numbers)
        sound &= [len(cursor) for cursor in cursors] == [len(r.start) for r in data._readers]
        sound &= any(c[0] < r.size for c, r in zip(cursors, data._readers, strict=False))
    except (KeyError, TypeError, IndexError) as error:
        raise ChessError(f"the stream position is damaged: {error!r}") from error
    if not sound:
        raise ChessError("the stream position is damaged: it points outside the data")
    return Place(mark, position["taken"], counts, position.get("choice"))


def _refuse_changes(before: Mapping[str, Any], now: dict[str, Any], data: Dataset) -> None:
    if (count := len(before["files"])) != len(now["files"]):
        raise ChessError(f"cannot resume: there were {count} data files, not {len(now['files'])}")
    for reader, old, new in zip(data._readers, before["files"], now["files"], strict=True):
        if old != new:
            raise ChessError(
                f"cannot resume: {reader.path} is not the data file that was in its place "
                f"({old[0]}, {old[1]:,} bytes)"
            )
    for name, value in now.items():
        if before[name] != value:
            raise ChessError(f"cannot resume: {name} was {before[name]} and is now {value}")
