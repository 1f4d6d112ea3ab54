"""Generate `Tiles`: contractions through workgroup memory, with their epilogues."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tensorweld._core import dtypes
from tensorweld._core.index import Var
from tensorweld._loops.gpu.builder import word_of
from tensorweld._loops.gpu.values import ThreadEmitter
from tensorweld._loops.ir import Cell, Register
from tensorweld._schedule.apply.gpu.mapping import SIDE, factors, padding, scattered_loads
from tensorweld._schedule.launches import Tiles, count
from tensorweld._schedule.target import THREADS, VECTOR_BYTES, WARP
from tensorweld._stages.expression import Buffer, Reduce, Value


def generate_tiles(emitter: ThreadEmitter, tiles: Tiles, group: Register) -> None:
    _Tile(emitter, tiles, group).generate()


class _Tile:
    def __init__(self, emitter: ThreadEmitter, tiles: Tiles, group: Register) -> None:
        self.emitter, self.builder, self.tiles = emitter, emitter.builder, tiles
        builder, (down, across) = self.builder, map(emitter.dim, tiles.counts)
        rest, column = builder.split(group, across)
        outer, row = builder.split(rest, down)
        self.top, self.left = row * tiles.height, column * tiles.width
        self.active = emitter.allowed(tiles.stage, builder.constant(1, dtypes.bool_))
        self.terms = 2 if tiles.halves else 1  # in a word of workgroup memory
        emitter.place(tiles.outer, outer)
        self.rows, self.columns = self._fragments() if tiles.tensor_cores else self._squares()

    def _squares(self) -> tuple[list[Register], list[Register]]:
        """This thread's rows and columns of the tile. Neighbours get neighbouring columns."""
        y, x = self.builder.split(self.builder.thread, SIDE)
        each = self.tiles.height // SIDE
        rows = [y * each + n for n in range(each)]
        return rows, [x + n for n in range(0, self.tiles.width, SIDE)]

    def _fragments(self) -> tuple[list[Register], list[Register]]:
        """The same as `mma` deals them out, with the warps four down and two across."""
        builder, height, width = self.builder, self.tiles.height // 4, self.tiles.width // 2
        warp, lane = builder.split(builder.thread, WARP)
        (y, x), (quad, self.member) = builder.split(warp, 2), builder.split(lane, 4)
        self.fed = [x * width + quad + n for n in range(0, width, 8)]  # columns that it loads
        columns = [x * width + self.member * 2 + n + m for n in range(0, width, 8) for m in (0, 1)]
        return [y * height + quad + n for n in range(0, height, 8)], columns

    def generate(self) -> None:
        emitter, builder, tiles = self.emitter, self.builder, self.tiles
        sums = {total: self._contract(total) for total in tiles.stage.reductions}
        if [total.dtype for total in sums] == [dtypes.float32]:
            builder.function.resident = 2  # one multiplies while the other waits for its loads
        height, width = emitter.dim(count(tiles.rows)), emitter.dim(count(tiles.columns))
        for i, row in enumerate(self.rows):
            with builder.when(self.active & (self.top + row < height)):
                emitter.place(tiles.rows, self.top + row)
                for j, column in enumerate(self.columns):
                    with builder.when(self.left + column < width):
                        emitter.place(tiles.columns, self.left + column)
                        builder.known.update({x: cells[i][j].get() for x, cells in sums.items()})
                        emitter.stores(tiles.stage.stores, tiles.atomic)

    def _contract(self, total: Reduce) -> list[list[Cell]]:
        builder, tiles = self.builder, self.tiles
        zero = builder.constant(0, total.dtype)
        cells = [[builder.cell(zero) for _ in self.columns] for _ in self.rows]
        first, second = factors(total, tiles.columns)
        terms = self.emitter.dim(count(total.axes))
        depth = tiles.depth * self.terms
        with builder.loop(0, builder.split(terms + (depth - 1), depth)[0]) as step:
            start = step * depth
            left = self._staged("left", first, tiles.rows, total.axes, start)
            right = self._staged("right", second, tiles.columns, total.axes, start)
            builder.barrier()
            (self._on_tensor_cores if tiles.tensor_cores else self._multiply)(left, right, cells)
            builder.barrier()
        return cells

    def _staged(
        self, name: str, value: Value, axes: Sequence[Var], summed: Sequence[Var], start: Register
    ) -> Buffer:
        """Workgroup memory with `depth` words of terms of `value`, and zeros beyond the edges."""
        emitter, builder, tiles = self.emitter, self.builder, self.tiles
        size, corner = (tiles.height, self.top) if name == "left" else (tiles.width, self.left)
        value, pitch = (
            value.operands[0] if tiles.halves else value,
            size + padding(tiles.tensor_cores),
        )
        dtype = dtypes.uint32 if tiles.halves else value.dtype
        memory = builder.shared(name, dtype, tiles.depth * pitch)
        along_terms = scattered_loads([value], summed[-1]) < scattered_loads([value], axes[-1])
        length, terms = emitter.dim(count(axes)), emitter.dim(count(summed))
        for first in range(0, size * tiles.depth, THREADS):
            slow, fast = builder.split(builder.thread + first, tiles.depth if along_terms else size)
            place, word = (slow, fast) if along_terms else (fast, slow)
            elements = []
            for term in (start + word * self.terms + n for n in range(self.terms)):
                element = builder.cell(builder.constant(0, value.dtype))
                with builder.when((corner + place < length) & (term < terms)):
                    emitter.place(axes, corner + place)
                    emitter.place(summed, term)
                    element.set(emitter.value(value))
                elements.append(element.get())
            stored = word_of(elements) if tiles.halves else elements[0]
            builder.store(memory, word * pitch + place, stored)
        return memory

    def _read(
        self, memory: Buffer, term: Register, places: list[Register], run: int = 1
    ) -> list[Register]:
        start = term * (int(memory.size) // self.tiles.depth)
        return [x for at in places[::run] for x in self.builder.load_run(memory, start + at, run)]

    def _multiply(self, left: Buffer, right: Buffer, cells: list[list[Cell]]) -> None:
        size = left.dtype.itemsize
        run = math.gcd(len(self.rows), VECTOR_BYTES // size) if size >= 4 else 1
        with self.builder.loop(0, self.tiles.depth, self.tiles.depth) as term:
            xs, ys = self._read(left, term, self.rows, run), self._read(right, term, self.columns)
            for (i, x), (j, y) in itertools.product(enumerate(xs), enumerate(ys)):
                cell = cells[i][j]
                fused = dtypes.is_float(x.dtype)
                cell.set(
                    self.builder.apply("fma", x, y, cell.get()) if fused else x * y + cell.get()
                )

    def _on_tensor_cores(self, left: Buffer, right: Buffer, cells: list[list[Cell]]) -> None:
        for first in range(0, self.tiles.depth, 8):
            terms = [self.member + first, self.member + (first + 4)]
            xs = [self._read(left, term, self.rows) for term in terms]
            ys = [self._read(right, term, self.fed) for term in terms]
            for i, j in itertools.product(range(0, len(self.rows), 2), range(len(self.fed))):
                operands = (*xs[0][i : i + 2], *xs[1][i : i + 2], ys[0][j], ys[1][j])
                totals = (*cells[i][2 * j : 2 * j + 2], *cells[i + 1][2 * j : 2 * j + 2])
                self.builder.effect("mma", *operands, detail=totals)
