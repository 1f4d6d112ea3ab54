"""Which of a host's cores or GPUs a rank takes."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from tensorweld._core.errors import DeviceError
from tensorweld._runtime import devices
from tensorweld._runtime.executable import Options


def options_of_rank(options: Options, comm: Any) -> Options:
    """`options`, with what they leave open divided among the ranks on this host. Collective."""
    from mpi4py import MPI

    from tensorweld._backends.cpu.host import usable_cores

    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    any_gpu = options.device == "cuda" and not options.pinned
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    place, neighbours = host.rank, host.allgather((cores, any_gpu))
    host.Free()
    # A launcher that binds each rank to cores of its own has done the dividing.
    rivals = sum(not cores.isdisjoint(theirs) for theirs, _ in neighbours)
    share = min(max(1, usable_cores() // rivals), devices.MOST_THREADS)
    options = replace(options, threads=options.threads or share)
    if all(theirs for _, theirs in neighbours):
        return replace(options, device=cuda_device(place))
    return options


def cuda_device(place: int) -> str:
    """The GPU of a host's rank number `place`. They go round if the GPUs are fewer."""
    last = next((number for number in range(place, 0, -1) if _exists(f"cuda:{number}")), 0)
    return f"cuda:{place % (last + 1)}"


def _exists(device: str) -> bool:
    try:
        devices.checked(device)
    except DeviceError:
        return False
    return True
