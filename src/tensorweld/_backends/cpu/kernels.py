"""A kernel's assembly. Kernels that differ only in their buffers are generated once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from tensorweld._backends.cpu.render import Assembly, render
from tensorweld._loops.cpu.dots import Instructions
from tensorweld._loops.cpu.lists import generate_listing
from tensorweld._loops.cpu.nests import generate_nest
from tensorweld._loops.cpu.running import generate_running
from tensorweld._loops.cpu.sorting import generate_sort
from tensorweld._ops import SortKeys
from tensorweld._schedule.steps import Kernel, Nest, Routine
from tensorweld._stages.canonical import form, form_with


class Code(NamedTuple):
    assembly: Assembly
    pointers: tuple[int, ...]  # the positions among a kernel's `buffers` of those that it is given
    arguments: tuple[Hashable, ...]  # the symbols that follow them


@dataclass(frozen=True)
class Likeness:
    """Equal for kernels that have the same code."""

    key: Hashable
    example: Kernel = field(compare=False)

    @staticmethod
    def of(kernel: Kernel) -> Likeness:
        stage = kernel.stage
        if isinstance(kernel, Routine):
            links = tuple(map(kernel.buffers.index, kernel.operands))
            settings = kernel.rows, kernel.columns, kernel.level, kernel.levels
            return Likeness(
                (kernel.op, kernel.shape, kernel.operands[0].dtype, links, settings), kernel
            )
        if not isinstance(kernel, Nest):
            return Likeness((form(stage), kernel.sorting and kernel.sorting.possible), kernel)
        loops = tuple((stage.axes.index(x.axis), x.lanes, x.copies) for x in kernel.loops)
        whole = form_with(stage, kernel.prefetches) if kernel.prefetches else form(stage)
        return Likeness((whole, loops, kernel.summing), kernel)


@lru_cache(maxsize=256)  # a search, and a model's several functions, share most of their kernels
def code_of(likeness: Likeness, native: Instructions) -> Code:
    kernel = likeness.example
    if isinstance(kernel, Routine):
        sorts = isinstance(kernel.op, SortKeys)
        function = generate_sort(kernel, native) if sorts else generate_running(kernel)
    elif isinstance(kernel, Nest):
        function = generate_nest(kernel, native)
    else:
        function = generate_listing(kernel)
    pointers = tuple(map(kernel.buffers.index, function.buffers))
    return Code(render(function), pointers, tuple(function.arguments))
