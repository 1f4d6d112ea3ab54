"""Count what the kernels of some work would do on an NVIDIA GPU."""

from typing import NamedTuple

from gpu.resources import resources
from gpu.shim import KERNEL, Counts, Kernel

from tensorweld._runtime import devices


class Launch(NamedTuple):
    name: str
    kernel: Kernel
    counts: Counts


def counted(device, work, plan=None):
    """The launches that `work()` makes on a shim, in order. They take their names from `plan`."""
    gpu = devices.gpu(device)
    driver, found = gpu._cuda.bindings, []
    with gpu.turn():
        gpu.wait()
    driver.counted = found
    try:
        work()
        with gpu.turn():
            gpu.wait()
    finally:
        driver.counted = None
    names = {}
    for planned in (*plan.preparations, *plan.kernels) if plan else ():
        names.setdefault(KERNEL.search(planned.source)[3], []).append(planned.name)
    return [Launch((names.get(x.body) or [x.name]).pop(0), x, counts) for x, counts in found]


def total(launches):
    return sum((launch.counts for launch in launches), Counts())


def resources_of(launches, architecture):
    """What ptxas says of each launch's kernel, or None where the architecture cannot run it."""
    modules = {x: resources(x, architecture) for x in {x.kernel.module for x in launches}}
    return [modules[x.kernel.module].get(x.kernel.name) for x in launches]
