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
from tensorweld._schedule.steps import Kernel, Nest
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
        if not isinstance(kernel, Nest):
            return Likeness((form(stage), kernel.sorting and kernel.sorting.possible), kernel)
        loops = tuple((stage.axes.index(x.axis), x.lanes, x.copies) for x in kernel.loops)
        whole = form_with(stage, kernel.prefetches) if kernel.prefetches else form(stage)
        return Likeness((whole, loops, kernel.summing), kernel)


@lru_cache(maxsize=256)  # a search, and a model's several functions, share most of their kernels
def code_of(likeness: Likeness, dots: Instructions) -> Code:
    kernel = likeness.example
    function = generate_nest(kernel, dots) if isinstance(kernel, Nest) else generate_listing(kernel)
    pointers = tuple(map(kernel.buffers.index, function.buffers))
    return Code(render(function), pointers, tuple(function.arguments))
