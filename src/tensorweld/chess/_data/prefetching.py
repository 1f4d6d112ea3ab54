"""Reading pieces on several threads, before they are asked for.

A piece depends only on its spot, so it does not matter who reads it or when, and the threads can
change nothing but the speed. Where a piece ends is known only once it is read. So a thread that
finds a file's next piece in other hands goes on to the following seam: a later place at which the
reader expects a piece to begin. A wrong guess wastes a piece, faults and all.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from .._errors import ChessError
from .mixing import Mixer, Spot
from .reading import Dataset, Sifted

PIECES_AHEAD = 12  # for each thread; a binpack chunk makes about ten


class Head(NamedTuple):
    """The piece of a file that will be asked for next, and how soon."""

    spot: Spot
    turn: float
    turn_per_byte: float


class Fetcher:
    """Reads each piece when it is asked for, on the thread that asks."""

    def __init__(self, data: Dataset, seams: bool) -> None:
        self.data, self.seams = data, seams

    def fetch(self, mixer: Mixer) -> Sifted:
        return self.read(mixer.next_spot)

    def read(self, spot: Spot) -> Sifted:
        return self.data._sift(spot.file, spot.cursor, spot.lap, self.seams)

    def close(self) -> None:
        """End any threads, once they have finished the pieces in hand."""


class Prefetcher(Fetcher):
    def __init__(self, data: Dataset, seams: bool, threads: int, laps: float) -> None:
        super().__init__(data, seams)
        self._laps, self._room = laps, PIECES_AHEAD * threads
        self._changed, self._closed = threading.Condition(), False
        self._heads: list[Head] = []
        self._wanted: Spot | None = None
        self._busy: dict[Spot, Spot | None] = {}  # with the seam after each, once that is known
        self._ready: dict[Spot, tuple[Sifted | BaseException, Spot | None]] = {}  # and what follows
        self._threads = [
            threading.Thread(target=self._work, name="tensorweld-reader", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def fetch(self, mixer: Mixer) -> Sifted:
        soonest = mixer.waiting[: 2 * len(self._threads)]  # roughly, as it is a heap
        heads = [Head(mixer.spot(f), turn, mixer.turn_per_byte(f)) for turn, _, f in soonest]
        wanted = heads[0].spot
        with self._changed:
            self._heads, self._wanted = heads, wanted
            for spot in [spot for spot in self._ready if _is_passed(spot, wanted)]:
                del self._ready[spot]
            self._changed.notify_all()
            self._changed.wait_for(lambda: wanted in self._ready)
            piece, following = self._ready.pop(wanted)
            self._heads = (
                [heads[0]._replace(spot=following), *heads[1:]] if following else heads[1:]
            )
        if isinstance(piece, BaseException):
            raise piece
        return piece

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while spot := self._claim():
            piece: Sifted | BaseException
            following = None
            try:
                self._announce_seam(spot)
                piece = self.read(spot).compacted()
                following = self._wrapped(spot._replace(cursor=tuple(piece.cursor)))
            except BaseException as error:  # raised if and when its piece is asked for
                piece = error
            with self._changed:
                del self._busy[spot]
                self._ready[spot] = piece, following
                self._changed.notify_all()

    def _announce_seam(self, spot: Spot) -> None:
        reader = self.data._readers[spot.file]
        with suppress(OSError, ChessError):  # reading will meet the same trouble, in its turn
            if not reader.packed and (seam := reader.seam_after(spot.cursor, self.seams)):
                ahead = self._wrapped(spot._replace(cursor=seam))
                with self._changed:
                    self._busy[spot] = ahead
                    self._changed.notify_all()

    def _wrapped(self, spot: Spot) -> Spot | None:
        """`spot`, or the start of the next lap if it is the end of its file."""
        reader = self.data._readers[spot.file]
        if reader.has_more(spot.cursor):
            return spot
        return Spot(spot.file, spot.lap + 1, reader.start) if spot.lap + 1 < self._laps else None

    def _claim(self) -> Spot | None:
        with self._changed:
            while not self._closed:
                _, spot = min(self._unread(), default=(math.inf, None))
                has_room = len(self._ready) + len(self._busy) < self._room
                if spot and (has_room or spot == self._wanted):
                    self._busy[spot] = None
                    return spot
                self._changed.wait()
        return None

    def _unread(self) -> Iterator[tuple[float, Spot]]:
        """For each file, the first piece that nobody has begun, and about when it is due."""
        for head in self._heads:
            spot: Spot | None = head.spot
            while spot in self._ready or spot in self._busy:
                spot = self._ready[spot][1] if spot in self._ready else self._busy[spot]
            if spot and spot == self._wanted:
                yield -math.inf, spot
            elif spot:
                laps = (spot.lap - head.spot.lap) * self.data._readers[spot.file].length
                ahead = laps + spot.cursor[0] - head.spot.cursor[0]
                yield head.turn + ahead * head.turn_per_byte, spot


def _is_passed(spot: Spot, wanted: Spot) -> bool:
    earlier = (spot.lap, spot.cursor[0]) < (wanted.lap, wanted.cursor[0])
    return earlier and spot.file == wanted.file
