"""Shuffled batches for training, loaded in the background and resumable at any batch.

The files are read side by side, a piece at a time, into a buffer. A full buffer is handed out in a
seeded order while the next one fills. A buffer's contents depend only on the cursors at which it
began, so those and the number of records taken from it are the whole position of the stream, and
resuming costs one buffer's reading.
"""

from __future__ import annotations

import math
import os
import threading
import time
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, Self

from tensorweld._flags import check_flags

from .._errors import ChessError, TrainingWarning
from . import places
from .filters import Counts
from .loading import GLANCE, Delivery, Job, Loader
from .positions import Positions, from_rows, poorest
from .reading import Dataset, Sources, as_dataset
from .records import RECORD, Array

_OTHER_CHOICE = (
    "the keep functions chose other positions than before, so the resumed stream gives other "
    "batches; to drop positions at random, use Filter's random_fen_skip_probability"
)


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
        details: carry each position's ply, halfmove clock and move, for `next_positions`.
    """

    def __init__(
        self,
        data: Dataset | Sources,
        batch_size: int = 16_384,
        *,
        buffer_size: int = 1_000_000,
        loop: bool = True,
        position: Mapping[str, Any] | None = None,
        details: bool = False,
    ) -> None:
        check_flags("Stream", loop=loop, details=details)
        if batch_size < 1:
            raise ChessError(f"batch_size must be at least 1, not {batch_size}")
        if buffer_size < 0:
            raise ChessError(f"buffer_size must not be negative, but is {buffer_size}")
        data = as_dataset(data)
        data._warn_of_missing_results()
        self.waited = 0.0
        """Seconds that the consumer has spent waiting for batches, the first one included."""
        self._settings = places.describe(data, buffer_size)
        self._order, self._place = (
            places.beginning(data)
            if position is None
            else places.restore(position, self._settings, data)
        )
        self._format = poorest(data.formats) if details else "bulletformat"
        self._has_results = not data._without_results
        self._ending: BaseException | None = None
        self._arrived: Delivery | None = None
        self._process, self._turn = os.getpid(), threading.RLock()
        threads = data.threads or _usual_threads(data)
        details = self._format != "bulletformat"
        job = Job(data, self._order, batch_size, buffer_size, loop, threads, details)
        self._loader = Loader(job, self._place)
        self._stop = weakref.finalize(self, self._loader.stop)

    @property
    def position(self) -> dict[str, Any]:
        """The place after the last batch yielded, as JSON-able values."""
        return places.store(self._order, self._place, self._settings)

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
        if self._loader.job.details:
            return self.next_positions().records
        return self._next_rows().view(RECORD)

    def next_positions(self) -> Positions:
        """The next batch as `Positions`. Under `details`, they know what every file stores."""
        return from_rows(self._next_rows(), self._format, self._has_results)

    def _next_rows(self) -> Array:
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
                warnings.warn(_OTHER_CHOICE, TrainingWarning, stacklevel=3)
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
        """Stop the background threads. `position` stays readable."""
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


def _usual_threads(data: Dataset) -> int:
    if data._sieve.functions:  # which need not be safe to call from several threads
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) // 4, 1), 8)
