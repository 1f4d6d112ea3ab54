"""Arrays between pages that cannot be touched, so that a stray load or store kills the process."""

import collections
import contextlib
import ctypes
import functools
import mmap
import sys
from unittest import mock

import numpy as np

from tensorweld._backends.cpu import memory

AVAILABLE = sys.platform != "win32"
POISON = 0xFF  # NaN or -1: what a kernel finds if it reads memory that nothing has written


def guarded_bytes(count, at_end, alignment):
    """`count` bytes that touch the guard page after them, or else the one before them."""
    page = mmap.PAGESIZE
    span = -(-max(count, 1) // page) * page
    whole = np.frombuffer(mmap.mmap(-1, span + 2 * page), np.uint8)
    whole[page:-page] = POISON
    if AVAILABLE:
        protect = ctypes.CDLL(None, use_errno=True).mprotect
        for offset in 0, page + span:
            if protect(ctypes.c_void_p(whole.ctypes.data + offset), ctypes.c_size_t(page), 0):
                raise OSError(ctypes.get_errno(), "mprotect failed")
    start = page + ((span - count) // alignment * alignment if at_end else 0)
    return whole[start : start + count]


def guarded_empty(shape, dtype, at_end):
    dtype = np.dtype(dtype)
    count = int(np.prod(shape)) * dtype.itemsize
    return guarded_bytes(count, at_end, dtype.itemsize).view(dtype).reshape(shape)


def guarded(array, at_end=True):
    copy = guarded_empty(array.shape, array.dtype, at_end)
    copy[...] = array
    return copy


@contextlib.contextmanager
def guarded_buffers(device, at_end, separate):
    """Guard the outputs and the scratch memory of a back end that keeps them on the host."""
    if device != "cpu":
        yield
        return

    def allocator(shape, dtype):
        return functools.partial(guarded_empty, shape, dtype, at_end)

    fresh = collections.deque(maxlen=0)  # so that no call takes over a longer arena
    with mock.patch.multiple(memory, allocator=allocator, _last_arena=fresh, SEPARATE=separate):
        yield
