"""Running as one rank of an MPI job."""

from __future__ import annotations

import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from tensorweld._errors import MissingPackageError

from .messages import describe, is_users_error

# What launchers set: MPICH, Intel MPI, MS-MPI and Slurm; Open MPI; anything that speaks PMIx.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_RANKS = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
PATIENCE = 2.0  # seconds that a rank with an error waits to learn whether all the others have one


@contextmanager
def launched_ranks() -> Iterator[Any]:
    """The job's communicator, or None for a lone process. An error inside ends every rank."""
    comm = _world()
    if comm is None:
        yield None
        return
    endings = comm.Dup()  # the others may be in the middle of a collective on `comm`
    if comm.rank:
        warnings.simplefilter("ignore")
    try:
        yield comm
    except (Exception, KeyboardInterrupt) as error:
        _end(endings, error)


def _world() -> Any:
    size, rank = _variable(_SIZES), _variable(_RANKS)
    if size == 1 or (size is None and rank is None):
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second is for want of an MPI library
        if rank:
            sys.exit(0)  # on a failure here, the launcher might kill rank 0 before it has spoken
        raise MissingPackageError(
            "training under mpiexec needs mpi4py and an MPI library: pip install "
            f"'tensorweld[mpi]', and mpich too if the machine has no MPI ({error})"
        ) from None
    if MPI.COMM_WORLD.size == 1 and (size or rank):
        raise MissingPackageError(
            f"the launcher started several ranks, but mpi4py's library ({MPI.get_vendor()[0]}) "
            "sees only one; use the mpiexec that belongs to that library"
        )
    return MPI.COMM_WORLD


def _variable(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[n]) for n in names if os.environ.get(n, "").isdecimal()), None)


def _end(comm: Any, error: BaseException) -> NoReturn:
    """Leave together, with each cause said once; or, if the others go on, abort the job."""
    if isinstance(error, KeyboardInterrupt):
        status, cause = 130, ""
    elif is_users_error(error):
        status, cause = 1, describe(error)
    else:
        status, cause = 1, "".join(traceback.format_exception(error)).rstrip()
    everyone, deadline = comm.Ibarrier(), time.monotonic() + PATIENCE
    while not everyone.Test():
        if time.monotonic() > deadline:
            _say(f"error on rank {comm.rank}: {cause or 'interrupted'}")
            time.sleep(0.1)  # for the launcher to pass that on
            comm.Abort(status)
        time.sleep(0.005)
    causes = comm.allgather(cause)
    for text in filter(None, dict.fromkeys(causes) if comm.rank == 0 else ()):
        where = "" if causes[0] == text else f" on rank {causes.index(text)}"
        _say(f"error{where}: {text}")
    comm.Barrier()
    sys.exit(status)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
