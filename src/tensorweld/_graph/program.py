"""A graph together with its calling convention: what a back end is asked to compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array
from tensorweld._graph.node import Node, Sizes
from tensorweld._graph.walk import ordered


@dataclass(frozen=True)
class Program:
    """`outputs` as a function of `inputs`, which lists every source that they read.

    Each pair in `donations` is the position of an output and that of an input of the same type.
    The output is written over that input, and only once every index has been found in range.
    If those inputs are `expendable`, it may be written sooner, which lets more kernels join.
    The last inputs, as many as are `steady`, never change, so copies of them may outlast a call.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    donations: tuple[tuple[int, int], ...] = ()
    expendable: bool = field(default=False, kw_only=True)
    steady: int = field(default=0, kw_only=True)

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered(self.outputs)


@dataclass(frozen=True)
class Kernel:
    """One loop nest of a compiled plan."""

    name: str
    formula: str
    """What it computes, in index notation."""
    schedule: str
    """How it is tiled, vectorised and shared among threads."""
    source: str = field(repr=False)
    """The code that was generated for it."""
    operations: int
    """Arithmetic operations in one call. Unused slots of a sparse input count too."""
    traffic: int
    """Bytes that one call must read and write at least once."""
    preparation: bool = False
    """Whether it only serves another kernel: it checks or lists indices, or repacks an operand."""
    _whole: object = None  # equal in the pieces of one kernel that was split at a concat or a pad


@dataclass(frozen=True)
class Report:
    """What a back end made of a program, at some sizes."""

    kernels: tuple[Kernel, ...]
    scratch_bytes: int  # intermediate tensors
    workspace_bytes: int  # repacked operands, index lists and each thread's partial sums
    choices: tuple[str, ...] = field(default=(), kw_only=True)  # as lines of text


Bound: TypeAlias = Callable[[list[Array]], list[Array]]


class Runner(Protocol):
    """A compiled program. Its caller vouches for the arrays' types, order and alignment."""

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]: ...

    def bound(self, sizes: Sizes, last: Sequence[Array]) -> Bound:
        """The program at `sizes`, as a function of the arrays that come before the `last`."""
        return lambda arrays: self([*arrays, *last], sizes)

    def report(self, sizes: Sizes) -> Report: ...

    def profile(self, arrays: Sequence[Array], sizes: Sizes) -> list[float]:
        """Seconds in each kernel of the report, summed over threads. Nothing is donated.

        Further entries may follow those of the kernels.
        """

    def choices(self) -> str:
        """All that was chosen about its schedule, as JSON."""
        return '{"searched":false}'

    def adopt(self, choices: str) -> bool:
        """Take the schedule of earlier `choices`, if all of them still apply."""
        return choices == self.choices()

    def tune(self, arrays: Sequence[Array], sizes: Sizes, seconds: float) -> None:
        """Search for a faster schedule, where the back end can. Nothing is donated."""
        return
