"""Matrices of small integers, with a scale for each block of a row."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Any, TypeAlias

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.dtypes import float32, int32, uint8, uint32
from tensorweld._core.errors import DTypeError, InputError, ShapeError
from tensorweld._core.index import Dim, ceiling_divide, product
from tensorweld._functional.custom import custom_jvp
from tensorweld._tensor import manipulation, statistics
from tensorweld._tensor.creation import arange, asarray
from tensorweld._tensor.operands import Operand, node_of
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._module import Module

Factors: TypeAlias = "Operand | tuple[Operand, Operand]"

# Rows that lie side by side, a word of each. They fill two of the widest vectors, whose lanes then
# never need adding up.
_GROUP = 32
_WORD = 4  # neighbouring integers of a row, one in each byte
_EACH_BYTE = 0x01010101
_ROUNDING = 1.5 * 2**23  # added to a float32, it leaves the nearest integer in the low bits
_PLANES = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # bits in each array, from the lowest on
_BLOCKS = (32, 16)


class BlockMatrix(Module):
    """The matrix `scales * (integers - zero) - offsets`, as a weight of `Linear` or `Embedding`.

    Args:
        integers: uint8 `[outputs, inputs]`, of which the lowest `bits` count: 4, 5, 6 or 8.
        scales: floats `[outputs, blocks]`, for blocks of 32 or 16 inputs. Or a pair to multiply:
            floats that each serve several blocks, and integers for each block.
        offsets: like `scales`.
    """

    buffers = ("planes", "scales", "offsets")

    def __init__(
        self,
        integers: Operand,
        scales: Factors,
        bits: int = 8,
        zero: int = 0,
        offsets: Factors | None = None,
    ) -> None:
        whole = asarray(integers)
        if whole.dtype != uint8 or whole.ndim != 2:
            raise DTypeError(
                f"BlockMatrix: the integers must be a uint8 matrix, not {_type(whole)}"
            )
        integral = all(isinstance(x, numbers.Integral) for x in (bits, zero))
        if not integral or bits not in _PLANES or not 0 <= int(zero) < 1 << int(bits):
            raise InputError(
                f"BlockMatrix: bits must be 4, 5, 6 or 8, and zero must fit them, not {bits!r} "
                f"and {zero!r}"
            )
        bits, zero = int(bits), int(zero)  # NumPy's narrow integers would wrap
        self.shape, self.bits, self.zero = whole.shape, bits, zero
        factors = [_checked(x, self.shape[0]) for x in (scales, () if offsets is None else offsets)]
        if not factors[0]:
            raise ShapeError("BlockMatrix: it needs scales")
        counts = {x[-1].shape[1] for x in factors if x}
        fitting = [n for n in _BLOCKS if {ceiling_divide(self.shape[1], n)} == counts]
        if not fitting or (bits, fitting[0]) == (5, 16):
            raise ShapeError(
                f"BlockMatrix: {self.shape[1]} inputs are not {' or '.join(map(str, counts))} "
                "blocks of 32 or, unless the bits are 5, of 16"
            )
        self.block = fitting[0]
        self.planes = _planes(_words(_in_blocks(whole, self.block)), bits)
        self.scales, self.offsets = ([_grouped(x) for x in each] for each in factors)

    def __call__(self, x: Operand) -> Tensor:
        """`x @ dense().T`, with `x` rounded to 8 bits in blocks. Derivatives ignore that.

        The result has the dtype of `x`. The matrix is a constant: its scales get no gradient.
        """
        inputs = asarray(x)
        if inputs.shape[-1:] != self.shape[1:] or not dtypes.is_float(inputs.dtype):
            raise ShapeError(
                f"linear: the input {_type(inputs)} must be floats that end in the second axis of "
                f"the weight, {list(self.shape)}, which is [outputs, inputs]"
            )
        y: Tensor = _product(self, inputs.astype(float32))
        return y.astype(inputs.dtype)

    def __getitem__(self, rows: slice) -> BlockMatrix:
        if not isinstance(rows, slice):
            raise InputError(
                f"BlockMatrix: only a slice of rows can be taken, not {rows!r:.60}; index dense()"
            )

        def cut(factors: list[Tensor]) -> Any:
            return tuple(_ungrouped(x)[: self.shape[0]][rows] for x in factors)

        (integers,) = cut([_bytes(self._words())])
        flat = _flat(integers, 1)[:, : self.shape[1]]
        return BlockMatrix(flat, cut(self.scales), self.bits, self.zero, cut(self.offsets))

    def dense(self) -> Tensor:
        """The matrix in float32."""
        return _flat(_ungrouped(self._values()), 1)[: self.shape[0], : self.shape[1]]

    def _settings(self) -> dict[str, Any]:
        """All but its tensors, which are only counted."""
        return {key: len(x) if key in self.buffers else x for key, x in vars(self).items()}

    @classmethod
    def _restored(
        cls, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], name: str
    ) -> BlockMatrix:
        """From `_settings` and the `named_tensors` of a tree in which it has this name."""
        matrix = object.__new__(cls)
        vars(matrix).update(settings, shape=tuple(settings["shape"]))
        for key in cls.buffers:
            vars(matrix)[key] = [tensors[f"{name}.{key}.{n}"] for n in range(settings[key])]
        return matrix

    def _rows(self, ids: Tensor) -> Tensor:
        """Those rows of `dense()`. The ids must be in range."""
        flat = manipulation.reshape(ids, (ids.size,))
        group, row = flat // _GROUP, flat % _GROUP

        def picked(x: Tensor) -> Tensor:  # each row becomes a group of one
            groups = manipulation.moveaxis(Tensor(ops.Gather()(*map(node_of, (x, group)))), -1, 1)
            return Tensor(ops.Gather(shared=1)(*map(node_of, (groups, row))))[..., None]

        few = object.__new__(BlockMatrix)
        vars(few).update(vars(self), **{x: [*map(picked, vars(self)[x])] for x in self.buffers})
        rows = _flat(few._values(), 1)[:, : self.shape[1]]
        return manipulation.reshape(rows, (*ids.shape, self.shape[1]))

    def _values(self) -> Tensor:
        """`[groups, blocks, block, rows]`"""
        values = _bytes(self._words()).astype(float32) - self.zero
        values = values * _multiplied(self.scales)[:, :, None]
        return values - _multiplied(self.offsets)[:, :, None] if self.offsets else values

    def _words(self) -> Tensor:
        """`[groups, blocks, words, rows]`, with an integer in each byte."""
        parts, done = [], 0
        for plane, width in zip(self.planes, _PLANES[self.bits], strict=True):
            if width < 8:
                fields = plane[:, :, None] >> _steps(8 // width, width)[:, None, None]
                plane = _flat(fields & _EACH_BYTE * ((1 << width) - 1), 2, 4)
            parts.append(plane << done if done else plane)
            done += width
        return reduce(or_, parts)


def _rounded_product(matrix: BlockMatrix, x: Tensor) -> Tensor:
    blocks = _in_blocks(x, matrix.block)
    largest = statistics.max(abs(blocks), axis=-1)
    step = largest / 127
    shifted = blocks * (1 / step)[..., None] + _ROUNDING
    words = _words(Tensor(ops.Bitcast(uint32)(node_of(shifted))) & 0xFF)
    totals = _dots(asarray(_EACH_BYTE, dtype=uint32), words, -1)

    def each_row(y: Tensor) -> Tensor:
        return y[..., None, :, None]

    sums = _dots(matrix._words(), words[..., None, :, :, None], -2)
    if matrix.zero:
        sums = sums + each_row(totals * -matrix.zero)
    y = statistics.sum(
        sums.astype(float32) * (each_row(step) * _multiplied(matrix.scales)), axis=-2
    )
    if matrix.offsets:
        shifts = each_row(step * totals.astype(float32)) * _multiplied(matrix.offsets)
        y = y - statistics.sum(shifts, axis=-2)
    return _flat(y, y.ndim - 2)[..., : matrix.shape[0]]


def _dots(unsigned: Tensor, signed: Tensor, axis: int) -> Tensor:
    pair = map(node_of, manipulation.broadcast_arrays(unsigned, signed))
    return statistics.sum(Tensor(ops.DotBytes()(*pair)), axis=axis, dtype=int32)


_product = custom_jvp(_rounded_product, nondiff_argnums=(0,))


@_product.defjvp
def _(matrix: BlockMatrix, x: tuple[Tensor], tangent: tuple[Tensor]) -> tuple[Tensor, Tensor]:
    return _product(matrix, *x), tangent[0] @ matrix.dense().mT


def _type(x: Tensor) -> object:
    return node_of(x).type


def _checked(factors: Any, rows: Dim) -> list[Tensor]:
    found = [asarray(x) for x in (factors if isinstance(factors, tuple) else [factors])]
    kinds = "".join(dtypes.kind(x.dtype) for x in found)
    fits = all(x.ndim == 2 and x.shape[0] == rows for x in found)
    if found and not (fits and kinds in ("f", "fi", "fu") and _divides(found[0], found[-1])):
        raise ShapeError(
            f"BlockMatrix: scales and offsets must be floats for each of {rows} rows, or a pair of "
            f"such floats and a multiple of as many integers, not {[*map(_type, found)]}"
        )
    return found


def _divides(coarse: Tensor, fine: Tensor) -> bool:
    return bool(coarse.shape[1] != 0 and fine.shape[1] % coarse.shape[1] == 0)


def _multiplied(factors: list[Tensor]) -> Tensor:
    """`[groups, blocks, rows]`"""
    coarse, *fine = (x.astype(float32) for x in factors)
    if not fine:
        return coarse
    return _flat(coarse[:, :, None] * _split(fine[0], 1, fine[0].shape[1] // coarse.shape[1]), 1, 3)


def _planes(words: Tensor, bits: int) -> list[Tensor]:
    """From `[rows, blocks, words]`. A block's later words go into the higher bits of each byte."""
    planes, done = [], 0
    for width in _PLANES[bits]:
        fields = _split(words, 2, words.shape[2] * width // 8) >> done
        kept = fields & _EACH_BYTE * ((1 << width) - 1)
        planes.append(
            _grouped(reduce(or_, (kept[:, :, n] << n * width for n in range(8 // width))))
        )
        done += width
    return planes


def _words(integers: Tensor) -> Tensor:
    """Of the bytes along the last axis, the first of each word in its low bits."""
    wide = _split(integers, integers.ndim - 1, _WORD).astype(uint32)
    return reduce(or_, (wide[..., n] << 8 * n for n in range(_WORD)))


def _bytes(words: Tensor) -> Tensor:
    return _flat((words[:, :, :, None] >> _steps(_WORD, 8)[:, None]).astype(uint8), 2, 4)


def _steps(count: int, step: int) -> Tensor:
    return arange(count, dtype=uint32) * step


def _in_blocks(x: Tensor, block: int) -> Tensor:
    return _split(x, x.ndim - 1, block)


def _grouped(x: Tensor) -> Tensor:
    return manipulation.moveaxis(_split(x, 0, _GROUP), 1, -1)


def _ungrouped(x: Tensor) -> Tensor:
    return _flat(manipulation.moveaxis(x, -1, 1), 0, 2)


def _split(x: Tensor, axis: int, size: int) -> Tensor:
    """An axis as two, of which the second has this size. Zeros fill its end."""
    count = ceiling_divide(x.shape[axis], size)
    if (lacking := count * size - x.shape[axis]) != 0:
        x = manipulation.pad(x, [(0, lacking if n == axis else 0) for n in range(x.ndim)])
    return manipulation.reshape(x, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))


def _flat(x: Tensor, start: int, stop: int | None = None) -> Tensor:
    """The axes from `start` to before `stop` as one."""
    rest = () if stop is None else x.shape[stop:]
    return manipulation.reshape(x, (*x.shape[:start], product(x.shape[start:stop]), *rest))
