"""Make lists and packs once, where many owners or many slabs would each make them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorweld._core.index import Dim, bounds, ceiling_divide, variables
from tensorweld._schedule.steps import Kernel, Listing, Owning, Place, Region, Tiling
from tensorweld._schedule.target import CACHE_LINE
from tensorweld._stages.expression import Buffer


class Early(NamedTuple):
    """A listing that runs once for each strip of rows, and leaves its results on shelves."""

    listing: Listing
    strips: Dim
    shelves: dict[Buffer, Buffer]


def shelf_for(buffer: Buffer, count: Dim) -> Buffer:
    """Room for so many of `buffer`, which share no cache line."""
    line = CACHE_LINE // buffer.dtype.itemsize
    shape = count, ceiling_divide(buffer.size, line) * line
    return Buffer(buffer.name, buffer.dtype, shape, "workspace")


def listed_beforehand(lists: Iterable[Early]) -> Iterator[Region]:
    alike: dict[Dim, list[Early]] = defaultdict(list)
    for early in lists:
        alike[early.strips].append(early)
    for strips, some in alike.items():
        shelves = {buffer: shelf for x in some for buffer, shelf in x.shelves.items()}
        body = tuple(x.listing for x in some)
        yield Region(Tiling(strips, strips, 1, 1, 1, 1), (), body, shelves=shelves)


def shelved(region: Region) -> list[Region]:
    """A region that makes them for all tiles of a round, and then the rest of `region`."""
    tiling, owning = region.tiling, region.tiling.owning
    tiles = ceiling_divide(bounds(tiling.rows)[1], tiling.tile)
    shelves: dict[Buffer, Buffer] = {}
    early: list[Kernel] = []
    for kernel in region.body:
        results = kernel.results if isinstance(kernel, Listing) else kernel.stage.written
        own = [x.buffer for x in kernel.stage.loads if x.buffer.per_thread]
        ready = all(x in shelves for x in own) and all(x.per_thread for x in results)
        if ready and not _depends_on(kernel, owning.piece):
            early.append(kernel)
            shelves |= {buffer: shelf_for(buffer, tiles * owning.classes) for buffer in results}
    if not early:
        return [region]
    tasks = ceiling_divide(tiling.rows, tiling.tile)
    each_tile = tiling._replace(tasks=tasks, chunk=tiling.tile, owning=Owning(1, owning.classes))
    late = tuple(kernel for kernel in region.body if kernel not in early)
    return [
        Region(each_tile, (), tuple(early), region.sites, shelves),
        replace(region, body=late, shelves=shelves),
    ]


def _depends_on(kernel: Kernel, place: Place) -> bool:
    stage = kernel.stage
    dims = [*(axis.extent for axis in stage.axes), *(store.offset for store in stage.stores)]
    return any(place in x for x in (*map(variables, dims), *(y.variables for y in stage.items)))
