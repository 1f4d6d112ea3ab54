"""What runs on a GPU: launches in order, each made of the parts below."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from tensorweld._core.index import Dim, Var, ceiling_divide, product, total
from tensorweld._schedule.target import THREADS, GpuTarget
from tensorweld._stages.expression import Buffer
from tensorweld._stages.stage import Stage


@dataclass(frozen=True, eq=False)
class Grid:
    """`lanes` neighbouring threads share each iteration's reductions; the last axis is fastest.

    A thread walks the `serial` axes itself. If `atomic`, threads may combine into one element.
    Here and in `Tiles`, nothing is stored unless every buffer in `stage.after` holds 1.
    """

    stage: Stage
    atomic: bool = False
    lanes: int = 1
    serial: tuple[Var, ...] = ()
    unrolled: int = 1  # neighbouring terms of a sum that a thread takes at a time
    columns: int = 1  # that the stage has been written out for
    terms: Dim = 0  # of a sum that is cut into chunks, through which an index then counts

    @property
    def parallel(self) -> list[Var]:
        return [axis for axis in self.stage.axes if axis not in self.serial]

    @property
    def groups(self) -> Dim:
        return ceiling_divide(count(self.parallel), THREADS // self.lanes)

    def __str__(self) -> str:
        text = f"{self.columns} elements a thread" if self.columns > 1 else "a thread an element"
        text = f"{self.lanes} threads share a sum" if self.lanes > 1 else text
        text += f", {self.unrolled} terms at a time" * (self.unrolled > 1)
        text += "".join(f", walks {axis}" for axis in self.serial)
        return text + ", atomics" * self.atomic


@dataclass(frozen=True, eq=False)
class Tiles:
    """A workgroup computes `height` by `width` results of sums of products.

    One factor does not vary along `columns`, nor the other along `rows`, so `depth` terms of each
    at a time pass through workgroup memory.
    """

    stage: Stage
    atomic: bool
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    height: int
    width: int
    depth: int
    tensor_cores: bool
    halves: bool  # the factors are bfloat16, and a word holds two terms
    terms: Dim = 0

    @property
    def outer(self) -> list[Var]:
        return [axis for axis in self.stage.axes if axis not in self.rows + self.columns]

    @property
    def counts(self) -> tuple[Dim, Dim]:
        """How many tiles cover the rows, and the columns."""
        down = ceiling_divide(count(self.rows), self.height)
        return down, ceiling_divide(count(self.columns), self.width)

    @property
    def groups(self) -> Dim:
        return count(self.outer) * product(self.counts)

    def __str__(self) -> str:
        text = f"tiles of {self.height}×{self.width}×{self.depth} in workgroup memory"
        text += ", tensor cores" * self.tensor_cores + " in bfloat16" * self.halves
        return text + ", atomics" * self.atomic


@dataclass(frozen=True, eq=False)
class Chain:
    """Workgroup number `group` takes its `rows` through all the `links`, with barriers between.

    It goes over each link in as many passes as that has workgroups. Buffers that are `per_thread`
    are the workgroup's own memory.
    """

    links: tuple[Grid, ...]
    group: Var
    rows: int

    @property
    def groups(self) -> Dim:
        return self.group.extent

    def __str__(self) -> str:
        title = f"a chain of {len(self.links)} over {self.rows} row{'s' * (self.rows > 1)}"
        return "\n  ".join([title, *map(str, self.links)])


Part: TypeAlias = Grid | Tiles | Chain


@dataclass(frozen=True, eq=False)
class Launch:
    """Its parts need nothing of each other, and each has a range of the workgroups."""

    parts: tuple[Part, ...]

    @property
    def groups(self) -> Dim:
        return total(part.groups for part in self.parts)

    @property
    def nests(self) -> list[Grid | Tiles]:
        return [nest for part in self.parts for nest in nests_of(part)]

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(x for nest in self.nests for x in buffers_of(nest.stage)))


def nests_of(part: Part) -> tuple[Grid | Tiles, ...]:
    return part.links if isinstance(part, Chain) else (part,)


def count(axes: Iterable[Var]) -> Dim:
    return product(axis.extent for axis in axes)


def buffers_of(stage: Stage) -> list[Buffer]:
    """Those in the device's memory."""
    return [x for x in (*stage.buffers, *stage.after) if not x.per_thread]


def bindings(buffers: Iterable[Buffer], target: GpuTarget) -> int:
    return sum(target.bindings(buffer.bytes) for buffer in set(buffers))
