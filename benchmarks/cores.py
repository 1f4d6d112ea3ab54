"""How the chess networks' schedules scale to more cores than this machine may have.

    python benchmarks/cores.py [small wide deep] [--threads 16 64] [--regions]

One core runs all the tasks of a schedule for many threads, and each is timed. From that follow:

- the work: all tasks' time, against that of the schedule for two threads, in turns with it;
- the longest serial phase, as a part of the work;
- the speed-up that the task graph allows: the work over the time that it would take if each
  launch's tasks were dealt and taken over as the thread pool does it. That leaves out what waking
  threads costs, and how cores share caches and memory; `operation.py threads` times the real thing.
"""

from __future__ import annotations

import argparse
import ctypes
import heapq
import time
from collections import deque

import nnue_networks as networks
import numpy as np
from timing import machine, ratio

from tensorweld._backends.cpu import frame
from tensorweld._backends.cpu.runner import CpuRunner
from tensorweld._builder.inputs import BATCH, read_batch

TASK = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
LAUNCH = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3, ctypes.c_int64)
ROUNDS = 9


class Tasks:
    """A training step whose launches come back to Python, which times each task."""

    def __init__(self, net: str, threads: int) -> None:
        self.trainer, batch = networks.trainer(net, threads=threads), networks.batch(net)
        self.plan, entry = self.trainer.plan(batch), self.trainer._step
        arrays, size = read_batch(batch, entry._inputs, entry._needed)
        model = entry.runner._model
        runner = CpuRunner(model.program, model.target, timed=True)
        self._arrays, self._launch = arrays + entry._held, LAUNCH(self._timed_launch)
        self._call = runner.call(runner._loaded, {BATCH: size}, workers=1)
        self._call._template[frame.LAUNCH] = ctypes.cast(self._launch, ctypes.c_void_p).value
        self._runs = 0
        self.run()

    def _timed_launch(self, pool: int, function: int, address: int, count: int) -> int:
        # Whichever task is first brings what they share into the core's caches, so they take turns.
        first = self._runs * count // ROUNDS % max(count, 1)
        task, times = TASK(function), [time.perf_counter()]
        for number in (*range(first, count), *range(first)):
            task(address, number, 0)
            times.append(time.perf_counter())
        self._launches.append(np.roll(np.diff(times), first))
        return 0

    def run(self) -> list[np.ndarray]:
        """The seconds of each task of each launch. A region with one task is a launch too."""
        self._launches: list[np.ndarray] = []
        self._runs += 1
        self._call.reset_clocks()
        start = time.perf_counter()
        self._call(self._arrays)
        seconds = time.perf_counter() - start
        serial: dict[str, float] = {}
        for kernel, share in zip(self.plan._report.kernels, self._call.shares(), strict=False):
            region, _, dealing = kernel.schedule.partition(": ")
            if dealing.startswith("1 task"):
                serial[region] = serial.get(region, 0) + share * seconds
        return self._launches + [np.array([x]) for x in serial.values()]


def span(tasks: np.ndarray, threads: int) -> float:
    """Each thread does its own run of tasks from the start, and then others' from their ends."""
    sharers = min(threads, len(tasks))
    edges = [n * len(tasks) // sharers for n in range(sharers + 1)]
    runs = [deque(tasks[edges[n] : edges[n + 1]]) for n in range(sharers)]
    ready, end = [(0.0, n) for n in range(sharers)], 0.0
    while ready:
        end, n = heapq.heappop(ready)
        if run := next(filter(None, runs[n:] + runs[:n]), None):
            heapq.heappush(ready, (end + (run.popleft() if run is runs[n] else run.pop()), n))
    return end


def show(net: str, counts: list[int], regions: bool) -> None:
    steps = {threads: Tasks(net, threads) for threads in (2, *counts)}
    runs = {threads: [] for threads in steps}
    for _ in range(ROUNDS):
        for threads, step in steps.items():
            step.run()  # brings its data into the caches
            runs[threads].append(step.run())
    work = {n: [sum(map(np.sum, launches)) for launches in found] for n, found in runs.items()}
    held = {n: step.plan.scratch_bytes + step.plan.workspace_bytes for n, step in steps.items()}
    for threads in counts:
        # The median of each task, since the machine's hiccups are no part of the schedule.
        launches = [np.median(times, axis=0) for times in zip(*runs[threads], strict=True)]
        whole = sum(map(np.sum, launches))
        serial = max((tasks[0] for tasks in launches if len(tasks) == 1), default=0)
        print(
            f"{net:6}{threads:3} threads: {ratio(work[threads], work[2]):.2f}× the work of 2; "
            f"{(held[threads] - held[2]) / (threads - 2) / 1e6:+.2f} MB for each further one; "
            f"longest serial phase {serial / whole:.2%}; the task graph allows "
            f"{whole / sum(span(tasks, threads) for tasks in launches):.1f}×",
            flush=True,
        )
        for tasks in launches if regions else ():
            times = tasks.sum() * 1e3, span(tasks, threads) * 1e3
            print(f"{len(tasks):8} tasks {times[0]:9.3f} ms, span {times[1]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(networks.LAYERS))
    parser.add_argument("--threads", nargs="*", type=int, default=[16, 64])
    parser.add_argument("--regions", action="store_true", help="also list the launches")
    options = parser.parse_args()
    print(machine())
    for net in options.nets:
        show(net, options.threads, options.regions)
