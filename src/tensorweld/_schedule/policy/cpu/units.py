"""The amounts of work and memory that several of the CPU's policies reckon in."""

from __future__ import annotations

from tensorweld._schedule.target import CpuTarget

TASK_WORK = 150_000  # scalar operations that are worth waking a thread for
# Of a table's row that are gathered or scattered at once: half of AVX2's registers, unless they
# hold so many bytes that few rows of a slab would stay in the first cache.
SLAB_VECTORS, _SLAB_BYTES = 8, 256
FEW_THREADS = 2  # so many each have copies of anything that fits, since that needs no barrier
LAST_CACHE = 4 << 20  # bytes that stay in the last cache, whatever else shares it
# Of each row, where a table is worked through by columns. Processors fetch lines in pairs, and
# anything wider leaves too few of the rows in a cache.
TABLE_SLAB_BYTES = 128
FLOAT_BYTES = 4
_NOTICED_SHARE = 4  # data that fills a quarter of the second-level cache pushes other data out


def slab_bytes(target: CpuTarget) -> int:
    return min(SLAB_VECTORS * target.vector_bytes, _SLAB_BYTES)


def slab_vectors(lanes: int, itemsize: int) -> int:
    return min(SLAB_VECTORS, max(_SLAB_BYTES // (lanes * itemsize), 1))


def slab_floats(target: CpuTarget) -> int:
    return SLAB_VECTORS * target.vector_bytes // FLOAT_BYTES


def noticed_bytes(target: CpuTarget) -> int:
    """From this size on, it matters where in the caches a buffer lies."""
    return target.second_cache // _NOTICED_SHARE
