"""Worker threads: Python threads that park in generated code, so no system's own API is needed.

Each thread, the caller too, is dealt a run of tasks, and the same run every time, so that their
data is still in its caches. Whoever finishes takes tasks from the ends of the other runs. A worker
that the system has set aside therefore holds up nothing but a task that it has already begun.
Whoever finds nothing to do spins briefly and then sleeps on one of Python's native locks.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import llvmlite
import numpy as np

from tensorweld._backends.cache import cached
from tensorweld._backends.cpu import interrupts, native
from tensorweld._backends.cpu.host import Processor, processor
from tensorweld._core.errors import DeviceError

# Places in the pool's int64 array. Those that different threads write lie 128 bytes apart.
_UNFINISHED, _FUNCTION, _FRAME, _SHARERS, _THREADS, _ACQUIRE, _RELEASE = 0, *range(16, 22)
# A thread's seat holds its "asleep" flag, its lock and its run. A run is one word: the number of
# its first task in the high half, and how many are left in the low half.
_SEATS, _SEAT, _LOCK, _RUN = 32, 16, 1, 2
_SPINS = 6000  # about 0.1 ms, which outlasts the Python between two steps

# Without `nounwind`, a function gets unwind tables on Windows. They hold 32-bit offsets between
# sections, and LLVM aborts the process when it has mapped those further apart.
_SOURCE = """
define internal ptr @seat(ptr %pool, i64 %thread) nounwind {{
  %offset = mul i64 %thread, {seat}
  %seats = getelementptr i64, ptr %pool, i64 {seats}
  %seat = getelementptr i64, ptr %seats, i64 %offset
  ret ptr %seat
}}

define internal ptr @run(ptr %pool, i64 %thread) nounwind {{
  %seat = call ptr @seat(ptr %pool, i64 %thread)
  %run = getelementptr i64, ptr %seat, i64 {run}
  ret ptr %run
}}

define internal ptr @pointer(ptr %base, i64 %place) nounwind {{
  %at = getelementptr i64, ptr %base, i64 %place
  %value = load ptr, ptr %at
  ret ptr %value
}}

define internal void @wake(ptr %pool, i64 %thread) nounwind {{
  %seat = call ptr @seat(ptr %pool, i64 %thread)
  %flag = load atomic i64, ptr %seat seq_cst, align 8
  %awake = icmp eq i64 %flag, 0
  br i1 %awake, label %done, label %take
take:
  %old = atomicrmw xchg ptr %seat, i64 0 seq_cst
  %late = icmp eq i64 %old, 0
  br i1 %late, label %done, label %release
release:
  %lock = call ptr @pointer(ptr %seat, i64 {lock})
  %function = call ptr @pointer(ptr %pool, i64 {release})
  call void %function(ptr %lock)
  br label %done
done:
  ret void
}}

; Returns once whether the counter's low half is zero equals %zero. The caller's thread, which has
; a %frame, wakes now and then to heed signals.
define internal void @await(ptr %pool, i64 %thread, ptr %counter, i1 %zero, ptr %frame) nounwind {{
entry:
  %seat = call ptr @seat(ptr %pool, i64 %thread)
  br label %spin
spin:
  %spins = phi i64 [0, %entry], [%more, %pause], [0, %sleep], [0, %retract]
  %value = load atomic i64, ptr %counter acquire, align 8
  %low = trunc i64 %value to i32
  %empty = icmp eq i32 %low, 0
  %ready = icmp eq i1 %empty, %zero
  br i1 %ready, label %done, label %pause
pause:
  {pause}
  %more = add i64 %spins, 1
  %patient = icmp slt i64 %more, {spins}
  br i1 %patient, label %spin, label %announce
announce:
  store atomic i64 1, ptr %seat seq_cst, align 8
  %value2 = load atomic i64, ptr %counter seq_cst, align 8
  %low2 = trunc i64 %value2 to i32
  %empty2 = icmp eq i32 %low2, 0
  %ready2 = icmp eq i1 %empty2, %zero
  br i1 %ready2, label %retract, label %sleep
retract:
  ; If a waker took the flag first, it will release the lock, and that must be consumed.
  %old = atomicrmw xchg ptr %seat, i64 0 seq_cst
  %taken = icmp eq i64 %old, 0
  br i1 %taken, label %sleep, label %spin
sleep:
  %lock = call ptr @pointer(ptr %seat, i64 {lock})
  %function = call ptr @pointer(ptr %pool, i64 {acquire})
  %worker = icmp eq ptr %frame, null
  %timeout = select i1 %worker, i64 -1, i64 {microseconds}
  %status = call i32 %function(ptr %lock, i64 %timeout, i32 0)
  %woken = icmp eq i32 %status, 1
  br i1 %woken, label %spin, label %listen
listen:
  call i64 @heed(ptr %frame, i64 0)
  br label %sleep
done:
  ret void
}}

; Does tasks of %owner's run until none is left: the owner from its start, others from its end.
define internal void @drain(ptr %pool, i64 %thread, i64 %owner) nounwind {{
entry:
  %run = call ptr @run(ptr %pool, i64 %owner)
  %unfinished = getelementptr i64, ptr %pool, i64 {unfinished}
  %own = icmp eq i64 %thread, %owner
  %change = select i1 %own, i64 4294967295, i64 -1
  br label %look
look:
  %word = load atomic i64, ptr %run acquire, align 8
  %left = and i64 %word, 4294967295
  %none = icmp eq i64 %left, 0
  br i1 %none, label %done, label %claim
claim:
  %shorter = add i64 %word, %change
  %attempt = cmpxchg ptr %run, i64 %word, i64 %shorter acq_rel acquire
  %won = extractvalue {{ i64, i1 }} %attempt, 1
  br i1 %won, label %work, label %look
work:
  ; The job cannot change while one of its tasks is claimed, so it is read only now.
  %first = lshr i64 %word, 32
  %end = add i64 %first, %left
  %final = sub i64 %end, 1
  %task = select i1 %own, i64 %first, i64 %final
  %function = call ptr @pointer(ptr %pool, i64 {function})
  %frame = call ptr @pointer(ptr %pool, i64 {frame})
  call i64 %function(ptr %frame, i64 %task, i64 %thread)
  %before = atomicrmw sub ptr %unfinished, i64 1 seq_cst
  %last = icmp eq i64 %before, 1
  br i1 %last, label %tell, label %look
tell:
  call void @wake(ptr %pool, i64 0)
  br label %done
done:
  ret void
}}

define internal void @help(ptr %pool, i64 %thread) nounwind {{
entry:
  %sharers.at = getelementptr i64, ptr %pool, i64 {sharers}
  %sharers = load atomic i64, ptr %sharers.at monotonic, align 8
  br label %next
next:
  %tried = phi i64 [0, %entry], [%more, %next]
  %place = add i64 %thread, %tried
  %owner = urem i64 %place, %sharers
  call void @drain(ptr %pool, i64 %thread, i64 %owner)
  %more = add i64 %tried, 1
  %untried = icmp slt i64 %more, %sharers
  br i1 %untried, label %next, label %done
done:
  ret void
}}

define void @serve(ptr %pool, i64 %thread) nounwind {{
  %run = call ptr @run(ptr %pool, i64 %thread)
  br label %again
again:
  call void @await(ptr %pool, i64 %thread, ptr %run, i1 false, ptr null)
  call void @help(ptr %pool, i64 %thread)
  br label %again
}}

; Without a pool, the caller runs the same tasks itself, and gets the same bits.
define i64 @launch(ptr %pool, ptr %function, ptr %frame, i64 %tasks) nounwind {{
entry:
  %poolless = icmp eq ptr %pool, null
  %few = icmp slt i64 %tasks, 2
  %alone = or i1 %poolless, %few
  br i1 %alone, label %serial, label %share
serial:
  %task = phi i64 [0, %entry], [%next, %one]
  %more = icmp slt i64 %task, %tasks
  br i1 %more, label %one, label %done
one:
  call i64 %function(ptr %frame, i64 %task, i64 0)
  %next = add i64 %task, 1
  br label %serial
share:
  %function.at = getelementptr i64, ptr %pool, i64 {function}
  %frame.at = getelementptr i64, ptr %pool, i64 {frame}
  %sharers.at = getelementptr i64, ptr %pool, i64 {sharers}
  %threads.at = getelementptr i64, ptr %pool, i64 {threads}
  %unfinished = getelementptr i64, ptr %pool, i64 {unfinished}
  %threads = load i64, ptr %threads.at
  %sharers = call i64 @llvm.smin.i64(i64 %threads, i64 %tasks)
  store ptr %function, ptr %function.at
  store ptr %frame, ptr %frame.at
  store atomic i64 %sharers, ptr %sharers.at monotonic, align 8
  store atomic i64 %tasks, ptr %unfinished monotonic, align 8
  br label %deal
deal:
  %thread = phi i64 [0, %share], [%another, %deal]
  %first = phi i64 [0, %share], [%end, %deal]
  %another = add i64 %thread, 1
  %portion = mul i64 %another, %tasks
  %end = udiv i64 %portion, %sharers
  %count = sub i64 %end, %first
  %high = shl i64 %first, 32
  %word = or i64 %high, %count
  %run = call ptr @run(ptr %pool, i64 %thread)
  store atomic i64 %word, ptr %run release, align 8
  %short = icmp slt i64 %another, %sharers
  br i1 %short, label %deal, label %dealt
dealt:
  ; A worker that goes to sleep after this sees its run first.
  fence seq_cst
  br label %rouse
rouse:
  %sleeper = phi i64 [1, %dealt], [%neighbour, %rouse]
  call void @wake(ptr %pool, i64 %sleeper)
  %neighbour = add i64 %sleeper, 1
  %others = icmp slt i64 %neighbour, %sharers
  br i1 %others, label %rouse, label %join
join:
  call void @help(ptr %pool, i64 0)
  call void @await(ptr %pool, i64 0, ptr %unfinished, i1 true, ptr %frame)
  br label %done
done:
  ret i64 0
}}
"""


def source(processor: Processor) -> str:
    pause = "call void @llvm.aarch64.isb(i32 15)" if processor.is_arm else ""
    return (
        f'target triple = "{processor.triple}"'
        + interrupts.SOURCE
        + _SOURCE.format(
            microseconds=round(interrupts.SECONDS / 2 * 1e6),
            pause="call void @llvm.x86.sse2.pause()" if processor.is_x86 else pause,
            seat=_SEAT,
            seats=_SEATS,
            lock=_LOCK,
            run=_RUN,
            spins=_SPINS,
            unfinished=_UNFINISHED,
            sharers=_SHARERS,
            function=_FUNCTION,
            frame=_FRAME,
            threads=_THREADS,
            acquire=_ACQUIRE,
            release=_RELEASE,
        )
    )


@cache
def library() -> Any:
    host = processor()
    code = cached(
        ("pool", host, llvmlite.__version__), lambda: native.machine_code(source(host), host)
    )
    loaded = native.load(code, ["serve", "launch", "heed", "commit", "ticks"])
    _forever(loaded)
    return loaded


@cache
def entries() -> tuple[int, int, int, int]:
    """The addresses that a frame has at `LAUNCH`, `HEED`, `COMMIT` and `SIGNALS`."""
    loaded = library()
    _forever(state := interrupts.new_state(loaded))
    return loaded["launch"], loaded["heed"], loaded["commit"], state.buffer_info()[0]


def _forever(thing: object) -> None:
    """Parked threads outlive the interpreter's clean-up, and so must their code and memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Pool:
    """`threads` counts the caller. Hold `turn` while using it."""

    def __init__(self, threads: int) -> None:
        self.turn = threading.Lock()
        state = np.zeros(_SEATS + _SEAT * threads, np.uint64)
        self.address: int = state.ctypes.data
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library()["serve"])
        with _workers(threads, partial(serve, self.address)):
            _forever(state)
            api = ctypes.pythonapi
            state[_THREADS] = threads
            state[_ACQUIRE] = interrupts.address_of("PyThread_acquire_lock_timed")
            state[_RELEASE] = interrupts.address_of("PyThread_release_lock")
            new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))
            for thread in range(threads):
                lock = state[_SEATS + _SEAT * thread + _LOCK] = new_lock()
                api.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)


@contextmanager
def _workers(threads: int, serve: Callable[[int], None]) -> Iterator[None]:
    """Start all workers or none. They serve once the block has ended, and never return.

    Those of a pool that cannot be completed leave, or the process could start no other thread.
    """
    gate, left = threading.Lock(), threading.Semaphore(0)
    started, complete = 0, False

    def work(thread: int) -> None:
        with gate:
            pass
        if complete:
            serve(thread)
        left.release()

    try:
        with gate:
            for thread in range(1, threads):
                # Not `threading`, which would list workers among the user's threads.
                _thread.start_new_thread(work, (thread,))
                started += 1
            yield
            complete = True
    except (RuntimeError, MemoryError):
        for _ in range(started):
            if not left.acquire(timeout=1):  # one may have lacked the memory to begin
                break
        raise DeviceError(
            f"threads is {threads}, but the system would start only {started + 1}; ask for fewer"
        ) from None


pool_of = cache(Pool)
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=pool_of.cache_clear)
