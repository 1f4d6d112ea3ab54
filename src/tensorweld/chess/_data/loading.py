"""A stream's background thread, which fills one shuffle buffer while it hands out another."""

from __future__ import annotations

import math
import queue
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np

from .._errors import ChessError
from .mixing import Mark, Mixer, WeightedMixer
from .places import Order, Place
from .positions import cached_property
from .prefetching import Fetcher, Prefetcher
from .reading import Dataset
from .records import DETAILED, OPAQUE, PIECE_RECORDS, Array
from .shuffling import ShuffleBuffer
from .status import LONGEST_GAME

QUEUED_RECORDS = 1 << 18
GLANCE = 0.1  # seconds between looks at whether a wait should end

Delivery = tuple[Array, Place] | BaseException


@dataclass(frozen=True)
class Job:
    data: Dataset
    order: Order
    batch_size: int
    buffer_size: int
    loop: bool
    threads: int
    details: bool

    @property
    def row(self) -> np.dtype[np.void]:
        """What is shuffled for each position."""
        return np.dtype(f"V{DETAILED.itemsize}") if self.details else OPAQUE


class Buffer(ShuffleBuffer):
    """Rows from `start` onwards, read a piece at a time until `end` is set."""

    def __init__(self, job: Job, start: Mark, storage: Array) -> None:
        seed = job.data.seed, start.epoch, start.buffer
        super().__init__(storage, seed if job.buffer_size else None)
        self.job, self.start = job, start
        self.end: Mark | None = None
        self.choice = 0 if job.data._sieve.functions else None  # a checksum of what they kept

    @cached_property
    def mixer(self) -> Mixer:
        kind = WeightedMixer if self.job.data.weights else Mixer
        return kind(self.job.data, self.start, self.job.order.lengths)

    def read_piece(self, fetcher: Fetcher) -> None:
        piece = fetcher.fetch(self.mixer)
        positions = piece.positions
        self.add(positions._rows() if self.job.details else positions.records, piece.kept)
        if self.choice is not None and piece.choice is not None:
            self.choice = zlib.crc32(piece.choice.astype("<u4").tobytes() + b".", self.choice)
        self.mixer.advance(piece)
        if self.mixer.epoch_is_over and self.size == 0 and self.start.buffer == 0:
            raise ChessError(f"no position is left to train on: {self.mixer.counts}")
        if self.mixer.epoch_is_over or self.size >= max(self.job.buffer_size, 1):
            self.end = self.mixer.mark()


class Loader:
    """It holds no reference to its stream, so a dropped stream closes."""

    def __init__(self, job: Job, place: Place) -> None:
        self.job = job
        depth = min(max(QUEUED_RECORDS // job.batch_size, 2), 64)
        self.deliveries: queue.Queue[Delivery] = queue.Queue(depth)
        self._low, self._running_low = max(depth // 4, 1), threading.Event()
        self.stopping = False
        self.filled = 0  # records in the buffer being filled
        self.chose_otherwise = False  # than the stream that this one resumes
        self.thread = threading.Thread(
            target=self._run, args=(place,), name="tensorweld-loader", daemon=True
        )
        self.thread.start()

    def stop(self, patience: float = math.inf) -> None:
        """End the threads, waiting up to `patience` seconds for the pieces being read."""
        self.stopping, deadline = True, time.monotonic() + patience
        while self.thread.is_alive() and time.monotonic() < deadline:
            with suppress(queue.Empty):
                while True:
                    self.deliveries.get_nowait()
            self._running_low.set()
            if threading.current_thread().name in ("tensorweld-loader", "tensorweld-reader"):
                return  # the garbage collector can run there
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
            with closing(self._fetcher()) as fetcher:
                for delivery in self._batches(fetcher, place):
                    if self.stopping:
                        return
                    self.deliveries.put(delivery)
                    self._rest()
        except BaseException as error:  # raised again on the consumer's thread
            self.deliveries.put(error)
        else:
            self.deliveries.put(StopIteration())

    def _fetcher(self) -> Fetcher:
        job = self.job
        if job.threads == 1:
            return Fetcher(job.data, job.order.seams)
        laps = math.inf if job.loop or job.data.weights else 1
        return Prefetcher(job.data, job.order.seams, job.threads, laps)

    def _batches(self, fetcher: Fetcher, place: Place) -> Iterator[tuple[Array, Place]]:
        size, row = self.job.batch_size, self.job.row
        batch, filled = np.empty(size, row), 0
        for buffer, block, order, taken in self._draws(fetcher, place):
            while len(order):
                part, order = order[: size - filled], order[size - filled :]
                block.take(part, out=batch[filled : filled + len(part)], mode="clip")
                filled, taken = filled + len(part), taken + len(part)
                place = Place(buffer.start, taken, buffer.mixer.counts, buffer.choice)
                if filled == size:
                    yield batch, place
                    batch, filled = np.empty(size, row), 0
        if filled:
            yield batch[:filled], place

    def _draws(self, fetcher: Fetcher, place: Place) -> Iterator[tuple[Buffer, Array, Array, int]]:
        """A full buffer, a block of it, that block's order, and the number drawn before."""
        job = self.job
        capacity = job.buffer_size + PIECE_RECORDS + LONGEST_GAME  # pages cost nothing until used
        spare, skip = np.empty(capacity, job.row), place.taken
        buffer = Buffer(job, place.mark, np.empty(capacity, job.row))
        while job.loop or buffer.start.epoch == 0:
            self._fill(fetcher, buffer, capacity)
            if buffer.end is None:
                return
            if buffer.start is place.mark and place.choice not in (None, buffer.choice):
                self.chose_otherwise = True
            following, taken = Buffer(job, buffer.end, spare), 0
            for block, order in buffer.blocks():
                skipped = min(max(skip - taken, 0), len(order))
                yield buffer, block, order[skipped:], taken + skipped
                taken += len(order)
                if taken > skip and (job.loop or following.start.epoch == 0):
                    self._fill(fetcher, following, taken)  # in step, so the queue never runs dry
            buffer, spare, skip = following, buffer.storage, 0

    def _fill(self, fetcher: Fetcher, buffer: Buffer, size: int) -> None:
        while buffer.end is None and buffer.size < size and not self.stopping:
            buffer.read_piece(fetcher)
            self.filled = buffer.size
