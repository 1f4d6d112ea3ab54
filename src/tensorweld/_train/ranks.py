"""Agreement among the processes of an MPI job. With no communicator there is one, and no MPI."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tensorweld._core.dtypes import Array
from tensorweld._core.errors import InputError

_T = TypeVar("_T")
_U = TypeVar("_U")
_P = ParamSpec("_P")

_MOST_BYTES = 1 << 30  # in one call, since an MPI older than 4 counts in 32 bits


class Ranks:
    """The processes of the mpi4py communicator `comm`, or without one just this process.

    Every method but `share` is collective: all ranks must call it, in the same order.

    Attributes:
        rank: this process's number, from 0.
        size: how many there are.
    """

    def __init__(self, comm: Any = None) -> None:
        self.comm, self.rank, self.size = comm, 0, 1
        if comm is not None:
            mpi = sys.modules.get("mpi4py.MPI")
            if mpi is None or not isinstance(comm, mpi.Intracomm) or not comm:
                raise InputError(
                    f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, not {comm!r}"
                )
            self.rank, self.size = comm.rank, comm.size
        if self.size > 1:
            _abort_if_uncaught()

    def share(self, count: int) -> slice:
        """This rank's part of `count` things. The parts differ in size by one at most."""
        return slice(*(-(-count * n // self.size) for n in (self.rank, self.rank + 1)))

    def total(self, value: float) -> float:
        """The sum of every rank's `value`."""
        if self.size == 1:
            return value
        result = np.zeros(1)
        self.comm.Allreduce(np.array([value], float), result)
        return float(result[0])

    def on_first(self, action: Callable[_P, _T], *args: _P.args, **options: _P.kwargs) -> _T:
        """Run `action` on rank 0 alone. Every rank gets its result, or raises its error."""
        if self.size == 1:
            return action(*args, **options)
        from mpi4py.util import pkl5  # it sends arrays of any size, and does not copy them

        result, error = None, None
        try:
            result = None if self.rank else action(*args, **options)
        except Exception as caught:
            error = caught
        theirs, failure = pkl5.Intracomm(self.comm).bcast((result, _portable(error)))
        if failure:
            raise error or failure
        return theirs if self.rank else result  # type: ignore[return-value]

    def _add_up(self, sums: Array, own: Array | None = None) -> None:
        """Fill `sums` with the sum of every rank's `own`, which by default is `sums` itself."""
        from mpi4py import MPI

        for n, piece in enumerate(_pieces(sums)):
            self.comm.Allreduce(MPI.IN_PLACE if own is None else _pieces(own)[n], piece)

    def _broadcast(self, array: Array) -> None:
        """Overwrite `array` with that of rank 0."""
        for piece in _pieces(array.reshape(-1).view(np.uint8)):
            self.comm.Bcast(piece)

    def _told(self, action: Callable[[], tuple[_T, _U]]) -> tuple[_T, list[_U]]:
        """The first result of `action`, and every rank's second. One rank's error raises on all."""
        if self.size == 1:
            kept, news = action()
            return kept, [news]
        error, message = None, None
        try:
            kept, news = action()
            message = [news]
        except Exception as caught:
            error = caught
        messages = self.comm.allgather(message)
        if not all(messages):
            self._raise_together(error)
        return kept, [news for (news,) in messages]

    def _raise_together(self, error: Exception | None) -> None:
        """If any rank has an error, raise one on all of them."""
        for rank, failure in enumerate(self.comm.allgather(_portable(error))):
            if failure:
                failure.add_note(f"This happened on rank {rank}.")
                raise error or failure

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Raise `InputError`, naming the first difference, unless all ranks have equal `facts`."""
        if self.size == 1:
            return
        first, *others = self.comm.allgather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in {**first, **theirs}:
                if first.get(name) != theirs.get(name):
                    raise InputError(
                        f"the ranks must agree on {name}, but rank 0 has {first.get(name)} and "
                        f"rank {rank} has {theirs.get(name)}"
                    )


def _pieces(array: Array) -> list[Array]:
    flat, length = array.reshape(-1), _MOST_BYTES // array.itemsize
    return [flat[start : start + length] for start in range(0, len(flat), length)]


def _portable(error: Exception | None) -> Exception | None:
    """`error`, or its words if it would not survive the journey."""
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


@functools.cache
def _abort_if_uncaught() -> None:
    """A rank that just exits would wait in MPI's clean-up for the others, and they for it."""
    from mpi4py.run import set_abort_status

    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        set_abort_status(error)
        show(kind, error, traceback)

    sys.excepthook = hook
