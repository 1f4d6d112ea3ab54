"""Arrays for results and scratch: aligned, on huge pages where possible, and recycled.

Touching fresh pages costs more than most kernels do, so large blocks are kept for the next call.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from tensorweld._core.dtypes import Array, DType

SEPARATE = False  # tests set this to give each scratch buffer an allocation of its own
DATA_FIELD = object.__basicsize__  # a NumPy array's data pointer follows the object header

_BYTE = np.dtype(np.uint8)
_WORD = ctypes.c_size_t.from_address  # reads that pointer ten times as fast as `array.ctypes`
_SMALL, _HUGE_PAGE, _KEPT_BYTES = 16 << 10, 2 << 20, 512 << 20
_spare: deque[mmap.mmap] = deque()  # its operations are atomic, and a finaliser cannot take locks
_last_arena: deque[Array] = deque(maxlen=1)
_staggers = itertools.cycle(range(0, 4096, 320))  # so that big arrays use different cache sets


def allocate(shape: tuple[int, ...], dtype: DType) -> Array:
    """An uninitialised array."""
    return allocator(shape, dtype)()


def allocator(shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
    """`allocate`, with its choices made once for many calls."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL:
        return partial(np.empty, shape, dtype)
    return partial(_aligned if size < _HUGE_PAGE // 16 else _recycled, shape, dtype, size)


def borrow_arena(size: int) -> Array:
    """Scratch bytes for one call. The last call's are ready at once, and may be in cache."""
    try:
        arena = _last_arena.pop()
    except IndexError:
        return allocate((size,), _BYTE)
    return arena if arena.size >= size else allocate((size,), _BYTE)


def return_arena(arena: Array) -> None:
    if arena.size <= _KEPT_BYTES // 16:
        _last_arena.append(arena)


def aligned_copy(array: Array, dtype: DType) -> Array:
    """A C-ordered copy. NumPy's own would start inside a cache line, and so split many vectors."""
    size = array.size * dtype.itemsize
    if size < _SMALL:
        return np.array(array, dtype, order="C")
    # Huge pages would waste too much of a smaller one, and a model has many.
    copy = (_aligned if size < 4 * _HUGE_PAGE else _recycled)(array.shape, dtype, size)
    copy[...] = array
    return copy


def _aligned(shape: tuple[int, ...], dtype: DType, size: int) -> Array:
    owner = np.empty(size + 64, _BYTE)
    return np.ndarray(shape, dtype, owner, -_WORD(id(owner) + DATA_FIELD).value % 64)


def _recycled(shape: tuple[int, ...], dtype: DType, size: int) -> Array:
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else 4096
    block = _block(-(-(size + 4096) // alignment) * alignment + alignment)
    owner = np.frombuffer(block, _BYTE)
    weakref.finalize(owner, _release, block).atexit = False
    start = -_WORD(id(owner) + DATA_FIELD).value % alignment
    return np.ndarray(shape, dtype, owner, start + next(_staggers))


def _block(size: int) -> mmap.mmap:
    for block in reversed(_spare.copy()):
        if size <= len(block) <= size + size // 4:
            with contextlib.suppress(ValueError, IndexError, RuntimeError):  # another thread won
                _spare.remove(block)
                return block
    try:
        if sys.platform == "win32":
            return mmap.mmap(-1, size)
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        _spare.clear()
        raise MemoryError(f"cannot allocate {size / 2**30:,.1f} GiB for a tensor") from None
    if sys.platform == "linux" and size >= _HUGE_PAGE:
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _release(block: mmap.mmap) -> None:
    _spare.append(block)
    with contextlib.suppress(IndexError):
        while len(_spare) > 64 or sum(map(len, _spare.copy())) > _KEPT_BYTES:
            _spare.popleft()
