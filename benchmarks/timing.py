"""Speed as a ratio to a peer. Contenders take turns, so a busy machine slows them all alike."""

from __future__ import annotations

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

Samples = dict[str, list[float]]


def interleaved(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 9,
    seconds: float = 0.05,
    pause: float = 0.0,
) -> Samples:
    """For each contender, its seconds a call in each round. A turn lasts about `seconds`.

    A call must return only when its work is done. `pause` lets the threads of the previous
    contender stop spinning.
    """
    counts = {}
    for name, call in contenders.items():
        call()  # compiles
        counts[name] = 1
        while (elapsed := _time(call, counts[name])) * counts[name] < seconds / 4:
            counts[name] *= 4
        counts[name] = max(1, round(seconds / elapsed))
    samples: Samples = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(pause)
            samples[name].append(_time(contenders[name], counts[name]))
    return samples


def _time(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def ratio(ours: Sequence[float], peer: Sequence[float]) -> float:
    """Our time over the peer's: the median of the rounds. Below 1, we are faster."""
    return statistics.median(a / b for a, b in zip(ours, peer, strict=True))


def report(title: str, samples: Samples, ours: str = "tensorweld") -> float:
    """Print one line of medians, and return our `ratio` to the fastest peer."""
    medians = {name: statistics.median(times) for name, times in samples.items()}
    peer = min((name for name in samples if name != ours), key=medians.__getitem__)
    found = ratio(samples[ours], samples[peer])
    cells = "  ".join(f"{name} {_shown(seconds)}" for name, seconds in medians.items())
    print(f"{title:<28}{cells}  {found:.2f} of {peer}'s time", flush=True)
    return found


def _shown(seconds: float) -> str:
    return f"{seconds * 1e6:7.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:7.1f} ms"


def machine() -> str:
    """The processor and the cores that this process may use."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    name = models[0] if models else platform.processor() or platform.machine()
    return f"{name}, {cores} cores, Python {platform.python_version()}"
