"""What runs on a GPU: the launches below, in order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from tensorweld._core.index import Dim, Var, ceiling_divide, product
from tensorweld._schedule.target import THREADS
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
    terms: Dim = 0  # of a sum that is cut into chunks, through which an index then counts

    @property
    def parallel(self) -> list[Var]:
        return [axis for axis in self.stage.axes if axis not in self.serial]

    @property
    def groups(self) -> Dim:
        return ceiling_divide(count(self.parallel), THREADS // self.lanes)

    def __str__(self) -> str:
        text = f"{self.lanes} threads share a sum" if self.lanes > 1 else "a thread an element"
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
        return text + ", tensor cores" * self.tensor_cores + ", atomics" * self.atomic


Launch: TypeAlias = Grid | Tiles


def count(axes: Iterable[Var]) -> Dim:
    return product(axis.extent for axis in axes)


def buffers_of(stage: Stage) -> list[Buffer]:
    return [*stage.buffers, *stage.after]
