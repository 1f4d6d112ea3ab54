"""Let Python's signal handlers run during a native call, and end the call if one raises.

Every thread calls `heed` before each tile, and within long kernels. About ten times a second the
caller's thread takes the interpreter lock there, since handlers run on no other. `commit` ends
this, just before the first donated array is overwritten.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from array import array
from collections.abc import Sequence
from typing import Any, NoReturn

from tensorweld._backends.cpu import frame
from tensorweld._core.overwrites import BEGUN

SECONDS = 0.1  # between two looks; each may wait 5 ms for a busy Python thread
_CALIBRATION = 1e-4  # seconds; the slowest counter, of 24 MHz, takes 2,400 steps in them
_FUNCTIONS = (
    "PyThread_get_thread_ident",
    "PyGILState_Ensure",
    "PyErr_CheckSignals",
    "PyErr_Fetch",
    "PyGILState_Release",
)
# Places in the process's state, which the addresses of those functions follow.
_INTERVAL, _MAIN, _BEGUN, _IDENT, _ENSURE, _CHECK, _FETCH, _RELEASE = range(8)

# `@pointer` is the thread pool's. A thread's identity has only 32 bits on Windows.
SOURCE = f"""
define i64 @ticks() nounwind {{
  %now = call i64 @llvm.readcyclecounter()
  ret i64 %now
}}

define internal i1 @is_main(ptr %state) nounwind {{
  %function = call ptr @pointer(ptr %state, i64 {_IDENT})
  %ident = call i32 %function()
  %main.at = getelementptr i64, ptr %state, i64 {_MAIN}
  %main = load i32, ptr %main.at
  %same = icmp eq i32 %ident, %main
  ret i1 %same
}}

; Gives 1 if the call is to stop.
define i64 @heed(ptr %frame, i64 %thread) nounwind {{
entry:
  %stop.at = getelementptr i64, ptr %frame, i64 {frame.STOP}
  %stop = load atomic i64, ptr %stop.at monotonic, align 8
  %either = or i64 %stop, %thread
  %looks = icmp eq i64 %either, 0
  br i1 %looks, label %clock, label %done
clock:
  %due.at = getelementptr i64, ptr %frame, i64 {frame.DUE}
  %due = load i64, ptr %due.at
  %now = call i64 @ticks()
  %early = icmp ult i64 %now, %due
  br i1 %early, label %done, label %wind
wind:
  %state = call ptr @pointer(ptr %frame, i64 {frame.SIGNALS})
  %interval.at = getelementptr i64, ptr %state, i64 {_INTERVAL}
  %interval = load i64, ptr %interval.at
  %next = add i64 %now, %interval
  store i64 %next, ptr %due.at
  %first = icmp eq i64 %due, 0
  br i1 %first, label %done, label %whose
whose:
  %main = call i1 @is_main(ptr %state)
  br i1 %main, label %ask, label %done
ask:
  %ensure = call ptr @pointer(ptr %state, i64 {_ENSURE})
  %check = call ptr @pointer(ptr %state, i64 {_CHECK})
  %release = call ptr @pointer(ptr %state, i64 {_RELEASE})
  %held = call i32 %ensure()
  %answer = call i32 %check()
  %raised = icmp ne i32 %answer, 0
  br i1 %raised, label %fetch, label %leave
fetch:
  %function = call ptr @pointer(ptr %state, i64 {_FETCH})
  %type = getelementptr i64, ptr %frame, i64 {frame.RAISED}
  %value = getelementptr i64, ptr %type, i64 1
  %traceback = getelementptr i64, ptr %type, i64 2
  call void %function(ptr %type, ptr %value, ptr %traceback)
  store atomic i64 1, ptr %stop.at monotonic, align 8
  br label %leave
leave:
  call void %release(i32 %held)
  %result = zext i1 %raised to i64
  ret i64 %result
done:
  ret i64 %stop
}}

; The same, and if the call goes on, nothing stops it any more.
define i64 @commit(ptr %frame) nounwind {{
entry:
  %stop.at = getelementptr i64, ptr %frame, i64 {frame.STOP}
  %stop = load i64, ptr %stop.at
  %going = icmp eq i64 %stop, 0
  br i1 %going, label %deaf, label %done
deaf:
  %due.at = getelementptr i64, ptr %frame, i64 {frame.DUE}
  store i64 -1, ptr %due.at
  %state = call ptr @pointer(ptr %frame, i64 {frame.SIGNALS})
  %main = call i1 @is_main(ptr %state)
  br i1 %main, label %count, label %done
count:
  %begun.at = call ptr @pointer(ptr %state, i64 {_BEGUN})
  %begun = load i64, ptr %begun.at
  %more = add i64 %begun, 1
  store i64 %more, ptr %begun.at
  br label %done
done:
  ret i64 %stop
}}
"""


def address_of(name: str) -> int:
    """Of a function of Python's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def new_state(library: Any) -> array[int]:
    """What `heed` and `commit` share. It must outlive every call."""
    ticks = ctypes.PYFUNCTYPE(ctypes.c_uint64)(library["ticks"])
    start, first = time.perf_counter(), ticks()
    while time.perf_counter() - start < _CALIBRATION:
        pass
    rate = (ticks() - first) / (time.perf_counter() - start)
    fixed = [round(rate * SECONDS), threading.main_thread().ident or 0, BEGUN.buffer_info()[0]]
    state = array("Q", [*fixed, *map(address_of, _FUNCTIONS)])

    def follow_fork() -> None:
        state[_MAIN] = threading.get_ident()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=follow_fork)
    return state


def raise_fetched(entries: Sequence[int]) -> NoReturn:
    """Raise what `heed` put into a frame."""
    restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
    restore(*entries[frame.RAISED : frame.RAISED + 3])
    raise AssertionError("a call was stopped without an exception")
