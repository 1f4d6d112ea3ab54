"""The operation that runs a Python function on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorweld._core.dtypes import Array, bool_
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._core.index import Dim
from tensorweld._core.overwrites import on_copies
from tensorweld._graph.body import Apply, Call, with_inner
from tensorweld._graph.node import Node, Requirement, Sizes, Type

VMAP_METHODS = ("sequential", "expand_dims", "broadcast_all")


@dataclass(frozen=True)
class Callback(Call):
    """What `function` gives for copies of the inputs. It has no bodies.

    No compiled code contains one, so its label need not tell two functions apart. Each entry of
    `mapped` stands for a leading axis of all the results, and says which inputs have it too.
    """

    name = "callback"
    function: Callable[[list[Array]], Sequence[Array]]
    title: str
    takes: tuple[Type, ...]
    gives: tuple[Type, ...]
    result_titles: tuple[str, ...]
    vmap_method: str
    mapped: tuple[tuple[bool, ...], ...] = ()

    def label(self) -> str:
        return f"callback {self.title!r}"

    @property
    def operands(self) -> tuple[Type, ...]:
        return self.takes

    @property
    def results(self) -> tuple[Type, ...]:
        return self.gives

    @property
    def reads(self) -> list[int]:
        return [(1 << len(self.takes)) - 1] * len(self.gives)

    def requirements(self, *inputs: Type) -> Iterator[Requirement]:
        for result in self.gives:
            message = f"pure_callback({self.title}): {result} has a negative size"
            yield from (Requirement(size, message) for size in result.shape)

    def stacked(self, inputs: Sequence[Node], mapped: Sequence[bool], size: Dim) -> Callback:
        """The same over a new leading axis, which the `mapped` inputs already have."""
        return replace(
            self,
            takes=tuple(x.type for x in inputs),
            gives=tuple(Type(x.dtype, (size, *x.shape)) for x in self.gives),
            mapped=(tuple(mapped), *self.mapped),
        )

    def run(self, inputs: Sequence[Array], sizes: Sizes, apply: Apply) -> list[Array]:
        results = [np.empty(x.sized(sizes), x.dtype) for x in self.gives]
        lengths, arrays = results[0].shape[: len(self.mapped)], [np.asarray(x) for x in inputs]
        for n, x in enumerate(arrays if lengths else ()):
            x = np.expand_dims(x, [axis for axis, flags in enumerate(self.mapped) if not flags[n]])
            whole = (*lengths, *x.shape[len(lengths) :])
            arrays[n] = x if self.vmap_method == "expand_dims" else np.broadcast_to(x, whole)
        with on_copies():  # the function may make donating calls of its own
            for index in np.ndindex(lengths if self.vmap_method == "sequential" else ()):
                place = (*index, ...)
                found = self.function([np.array(x[place], order="C") for x in arrays])
                for result, value, title in zip(results, found, self.result_titles, strict=True):
                    self._store(result[place], value, title)
        return results

    def _store(self, target: Array, value: Array, title: str) -> None:
        subject = f"pure_callback({self.title}): {title}"
        if value.dtype != target.dtype:
            what = "no array of numbers" if value.dtype == object else value.dtype
            raise DTypeError(f"{subject} was declared as {target.dtype}, but is {what}")
        if value.shape != target.shape:
            is_stacked = self.mapped and self.vmap_method != "sequential"
            advice = f" under vmap_method={self.vmap_method!r}" if is_stacked else ""
            raise ShapeError(
                f"{subject} must have the shape {target.shape}{advice}, but has {value.shape}"
            )
        # A view of other bytes may hold more than 0 and 1.
        target[...] = value.view(np.uint8) != 0 if value.dtype == bool_ else value


def callbacks_in(nodes: Iterable[Node]) -> list[Callback]:
    """Those among the `nodes` and in their bodies."""
    return [node.op for node in with_inner(nodes) if isinstance(node.op, Callback)]
