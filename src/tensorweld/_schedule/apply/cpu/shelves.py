"""Make a tile's lists and packs once, where the owners of many pieces would each make them."""

from __future__ import annotations

from dataclasses import replace

from tensorweld._core.index import bounds, ceiling_divide, variables
from tensorweld._schedule.steps import Kernel, Listing, Owning, Place, Region
from tensorweld._schedule.target import CACHE_LINE
from tensorweld._stages.expression import Buffer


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
            for buffer in results:
                line = CACHE_LINE // buffer.dtype.itemsize
                shape = tiles * owning.classes, ceiling_divide(buffer.size, line) * line
                shelves[buffer] = Buffer(buffer.name, buffer.dtype, shape, "workspace")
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
