"""A shuffle buffer that makes its random accesses in cache.

Drawing records at random from tens of megabytes waits on main memory for each one. Instead each
piece is shuffled as it is stored, making a run, and each block handed out is the next slice of
every run, shuffled again. Any record can still end up anywhere.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .records import Array

BLOCK = 16_384  # records; half a megabyte
SHORTEST_SLICE = 256  # on average, so that slicing in Python costs little
PERMUTATIONS_KEPT = 64


class ShuffleBuffer:
    """Rows of any width that come out in an order fixed by `seed`, or unshuffled if it is None.

    Only PCG64's raw output is used, which NumPy promises never to change, so that a run can resume
    under another version.
    """

    def __init__(self, storage: Array, seed: Sequence[int] | None) -> None:
        self.storage, self.size = storage, 0
        self._random = None if seed is None else np.random.PCG64(list(seed))
        self._runs: list[int] = []
        self._permutations: dict[int, Array] = {}

    def add(self, records: Array, kept: Array | None) -> None:
        """Store the `records` at the indices `kept`, or all of them."""
        count = len(records if kept is None else kept)
        if count == 0:
            return
        source, out = records.view(self.storage.dtype), self.storage[self.size : self.size + count]
        if self._random is None:
            out[:] = source if kept is None else source.take(kept)
        else:
            order, cut = self._permutation(count), int(self._random.random_raw()) % count
            order = order if kept is None else kept.take(order)
            # Cutting the pack varies a permutation that is used again. "raise" would copy twice.
            source.take(order[cut:], out=out[: count - cut], mode="clip")
            source.take(order[:cut], out=out[count - cut :], mode="clip")
        self.size += count
        self._runs.append(count)

    def blocks(self) -> Iterator[tuple[Array, Array]]:
        """Every record once: blocks, each valid until the next, and the order to take them in."""
        if self._random is None or len(self._runs) < 2:
            yield self.storage, np.arange(self.size)
            return
        runs = np.array(self._runs)
        count = -(-self.size // max(BLOCK - len(runs), SHORTEST_SLICE * len(runs)))
        # Without a phase, every run's remainder would land in the same blocks.
        phases = (self._random.random_raw(len(runs)) % count).astype(np.int64)
        origins = starts = np.cumsum(runs) - runs
        scratch = np.empty(self.size // count + len(runs), self.storage.dtype)
        for number in range(1, count + 1):
            ends = origins + (number * runs + phases) // count
            bounds = zip(starts.tolist(), ends.tolist(), strict=True)
            block = scratch[: (ends - starts).sum()]
            np.concatenate([self.storage[start:end] for start, end in bounds], out=block)
            yield block, self._permutation(len(block))
            starts = ends

    def _permutation(self, count: int) -> Array:
        """Made once for each power of two; leaving out the large indices gives the other sizes."""
        assert self._random is not None
        whole = 1 << (count - 1).bit_length()
        if whole not in self._permutations:
            low = np.uint64(whole - 1)
            keys = self._random.random_raw(whole) & ~low | np.arange(whole, dtype=np.uint64)
            self._permutations[whole] = (np.sort(keys) & low).view(np.int64)
        order = self._permutations[whole]
        if count not in self._permutations:
            if len(self._permutations) >= PERMUTATIONS_KEPT:
                self._permutations = {whole: order}
            self._permutations[count] = order.compress(order < count)
        return self._permutations[count]
