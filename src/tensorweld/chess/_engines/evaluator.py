"""A description's steps as array code, which is compiled like any other."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial, reduce

import numpy as np

import tensorweld as tw
from tensorweld import nn

from .._data.records import Array
from .._integers.description import NUMBERS, Description, Step
from .._integers.programs import Inputs

Arrays = Mapping[str, Array]
Tensors = Mapping[str, tw.Tensor]
_CHUNK_NUMBERS = 1 << 25  # that the steps which are asked for may hold at once
_CHUNK = 16_384


class Evaluator:
    """With `exact`, the same steps in float64, where nothing is rounded and nothing wraps."""

    def __init__(
        self,
        description: Description,
        inputs: Inputs,
        threads: int | None,
        exact: bool = False,
        device: str = "cpu",
    ) -> None:
        self.description, self._board, self._exact = description, inputs.board, exact
        self._device = device
        # Features may be made of bitboards, and come out the same anywhere.
        place = device if "uint64" in _dtypes_of(device) else "cpu"
        self._inputs = inputs.builder.build(outputs=inputs.tensors, device=place, threads=threads)
        self._run = tw.jit(
            partial(_computed, description.steps, exact),
            static_argnums=0,
            dynamic_axes={1: {0: "batch"}},
            device=device,
            threads=threads,
            deterministic=True,
        )

    def prepared(self, tensors: Arrays) -> dict[str, tw.Tensor]:
        """Tables take the type that they are added in, so that no call converts them."""
        sums = (step for step in self.description.steps if step.op == "accumulate")
        types = {name: NUMBERS[x.type] for x in sums if x.type != "f64" for name in x.tensors}
        types = {} if self._exact else types
        arrays = {n: np.asarray(x, types.get(n), order="C") for n, x in tensors.items()}
        return {name: tw.asarray(x, device=self._device) for name, x in arrays.items()}

    def inputs(self, records: Array, first: int = 0) -> dict[str, Array]:
        batch = self._board.inputs(records)
        with self._board.naming_positions(batch, first):
            return self._inputs.forward(batch)

    def steps(self, inputs: Arrays, tensors: Tensors, names: Sequence[str]) -> dict[str, Array]:
        found = self._run(tuple(names), dict(inputs), dict(tensors))
        return dict(zip(names, map(np.asarray, found), strict=True))

    def chunks(
        self, records: Array, tensors: Tensors, names: Sequence[str]
    ) -> Iterator[dict[str, Array]]:
        """The inputs, and the steps that are named, for some of the `records` at a time."""
        width = sum(self.description.step(name).width for name in names)
        size = min(max(_CHUNK_NUMBERS // width, 1), _CHUNK)
        for start in range(0, len(records), size):
            inputs = self.inputs(records[start : start + size], start)
            yield inputs | self.steps(inputs, tensors, names)


def check_device(description: Description, device: str) -> None:
    """Refuse a device on which the steps would not give an engine's numbers."""
    present = _dtypes_of(device)
    for step in description.steps:
        for name in (np.dtype(NUMBERS[step.type]).name, *["int64"] * (step.bits == 64)):
            if name not in present:
                raise tw.DeviceError(
                    f"step {step.name} of {description.name} computes in {name}, which {device} "
                    "lacks; evaluate it on the CPU"
                )


def _dtypes_of(device: str) -> Collection[str]:
    return tw.__array_namespace_info__().dtypes(device=device).keys()


def _computed(
    steps: Sequence[Step], exact: bool, names: Sequence[str], inputs: Tensors, tensors: Tensors
) -> list[tw.Tensor]:
    values = dict(inputs)
    for step in steps:
        dtype = tw.float64 if exact else np.dtype(NUMBERS[step.type])
        value = _Step(step, dtype, values, tensors).result().astype(dtype)
        if value.shape[1:] != (step.width,):
            raise ValueError(f"{step.name} is {value.shape[1]} wide, not {step.width}")
        values[step.name] = value
    return [values[name] for name in names]


class _Step:
    def __init__(self, step: Step, dtype: np.dtype, values: Tensors, tensors: Tensors) -> None:
        self.step, self.dtype, self.values = step, dtype, values
        self.given = [values[name] for name in step.inputs]
        self.tensors = [tensors[name] for name in step.tensors]

    def result(self) -> tw.Tensor:
        step, dtype = self.step, self.dtype
        if step.op in ("accumulate", "load", "rescale", "cut"):
            found: tw.Tensor = getattr(self, step.op)()
            return found
        x, *others = (operand.astype(dtype) for operand in self.given)
        match step.op:
            case "product":
                matrix = self.tensors[0].reshape(x.shape[1], -1)
                return self.chosen(x @ matrix.astype(dtype))
            case "clamp":
                return tw.clip(x, step.low, step.high)
            case "offset":
                return x + step.by
            case "real":
                return x / step.by
            case "slice":
                return x[:, step.start : step.start + step.width]
            case "concat":
                return tw.concat([x, *others], axis=1)
            case "select":
                return self.chosen(x)
            case "sum":
                return tw.sum(x, axis=1, keepdims=True, dtype=dtype)
        return tw.asarray(getattr(tw, step.op)(x, *others))

    def chosen(self, every: tw.Tensor) -> tw.Tensor:
        if self.step.bucket is None:
            return every
        return nn.select(every, self.values[self.step.bucket], every.shape[1] // self.step.width)

    def accumulate(self) -> tw.Tensor:
        tables, biases = self.tensors[: len(self.given)], self.tensors[len(self.given) :]
        sums = (
            nn.SparseTensor(ids, table.shape[0]) @ table.reshape(table.shape[0], -1)
            for ids, table in zip(self.given, map(self._summed, tables), strict=True)
        )
        return reduce(
            tw.add, (x.astype(self.dtype) for x in (*sums, *(y.reshape(-1) for y in biases)))
        )

    def _summed(self, table: tw.Tensor) -> tw.Tensor:
        """The exact sum of a large table is near enough in float32, which takes half the room."""
        return table.astype(self.dtype) if self.step.type == "f64" else table

    def load(self) -> tw.Tensor:
        values, batch = (
            self.tensors[0].reshape(-1, self.step.width),
            next(iter(self.values.values())),
        )
        if self.step.bucket is None:
            return tw.broadcast_to(values, (batch.shape[0], self.step.width))
        return tw.gather(values, self.values[self.step.bucket].reshape(-1))

    def rescale(self) -> tw.Tensor:
        step, (x,) = self.step, self.given
        if self.dtype == tw.float64:
            return x * step.times / step.over
        x = x.astype(tw.int64 if step.bits == 64 else tw.int32) * step.times
        if step.rounding == "zero":
            return x // step.over + ((x < 0) & (x % step.over != 0)).astype(x.dtype)
        return (x + step.over // 2 if step.rounding == "nearest" else x) // step.over

    def cut(self) -> tw.Tensor:
        return self.given[0] * self.step.by
