"""Which network a `quantised.bin` holds, judged by its length and its padding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from tensorweld._files import PathLike

from .._errors import DataError
from .._networks.export import ALIGNMENT, padding
from .._networks.threat_network import MAGIC

INPUTS = 768
USUAL_BUCKETS = (1, 2, 4, 8, 16, 32)
_LATER_LAYERS = ((), (16, 32), (16, 16), (32, 32), (8, 32))


class Layout(NamedTuple):
    """An export of `perspective_network`."""

    hidden: int
    buckets: int
    kings: int = 1
    outputs: int = 1
    layers: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """In bytes, without the padding."""
        first, widths = 2 * (INPUTS * self.kings + 1) * self.hidden, (*self.layers, self.outputs)
        if not self.layers:
            return first + 2 * self.buckets * self.outputs * (2 * self.hidden + 1)
        floats = sum(widths) + sum(map(math.prod, pairwise(widths)))
        return first + self.buckets * (self.hidden * widths[0] + 4 * floats)

    @property
    def plain(self) -> bool:
        """Whether it can be evaluated."""
        return self == Layout(self.hidden, self.buckets)

    @property
    def usual(self) -> bool:
        """Whether it is a design that engines use. Their vectors hold 16 accumulators."""
        simple = self.outputs == 1 and not self.layers
        counts = USUAL_BUCKETS[:-1] if simple else (1, 8)
        return self.hidden % 16 == 0 and self.buckets in counts and self.layers in ((), (16, 32))

    def __str__(self) -> str:
        parts = [f"{self.buckets} output bucket{'s' * (self.buckets > 1)}"]
        parts += [f"{self.kings} king buckets"] * (self.kings > 1)
        parts += [f"{self.outputs} outputs"] * (self.outputs > 1)
        parts += [f"later layers of {' and '.join(map(str, self.layers))}"] * bool(self.layers)
        return f"hidden {self.hidden} with {', '.join(parts)}"


def find_layout(path: PathLike, data: bytes, hidden: int | None, buckets: int | None) -> Layout:
    """The one layout with the sizes that are given which accounts for every byte of the file."""
    if not data:
        raise DataError(path, "the file is empty")
    if data.startswith(MAGIC + b"\x01\x00"):
        raise DataError(path, "it is a Stormphrax network, with layers that cannot be evaluated")
    fits = list(_fitting(data, hidden, buckets))
    # Older exports pad with zeros or not at all, which is too weak a sign to guess buckets from.
    plain = [x for x in fits if x.plain and (buckets or x.buckets in _guessable(x, data))]
    if not plain:
        raise DataError(
            path,
            f"{len(data):,} bytes is not the size of an i16 (768→{hidden or 'N'})×2→{buckets or 1} "
            "network: the file is cut, or has king buckets, more layers or other sizes",
        )
    # A longer layout would end in weights that are all zero.
    rivals = [x for x in fits if x not in plain and x.size <= plain[0].size]
    if plain[0].hidden % 8 == 0:  # among so many designs, a strange one often fits by chance
        rivals = [x for x in rivals if x.usual]
    if len(plain) > 1 or (rivals and not (hidden and buckets)):
        rivals.sort(key=lambda x: not x.usual)
        raise DataError(
            path,
            f"the length fits {', or '.join(map(str, (plain + rivals)[:3]))}; say which with "
            "--hidden and --buckets. Only a network with one output, no king buckets and no "
            "later layers can be evaluated",
        )
    return plain[0]


def _guessable(layout: Layout, data: bytes) -> tuple[int, ...]:
    return USUAL_BUCKETS if data[layout.size :] == padding(layout.size) else (1,)


def _fitting(data: bytes, hidden: int | None, buckets: int | None) -> Iterator[Layout]:
    ends = range(max(len(data) - ALIGNMENT + 1, 0), len(data) + 1)
    # The padding's text marks the very end of the weights, and zeros only roughly.
    marked = [end for end in ends[:-3] if data[end:] == padding(end)]
    sizes = marked[:1] or [
        end for end in ends if data[end:] in (padding(end), bytes(len(padding(end))), b"")
    ]
    counts = [buckets] if buckets else range(1, 33)
    for count, kings, outputs, layers in product(counts, range(1, 65), (1, 3), _LATER_LAYERS):
        if (outputs > 1 or layers) and not buckets and count not in USUAL_BUCKETS:
            continue
        fixed, one = (Layout(width, count, kings, outputs, layers).size for width in (0, 1))
        width = hidden or (len(data) - fixed) // (one - fixed)
        if width > 0 and fixed + width * (one - fixed) in sizes and not (layers and width % 2):
            yield Layout(width, count, kings, outputs, layers)
