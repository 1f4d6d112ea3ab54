"""What the compiler made of a graph, for people to read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TextIO

from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import InputError
from tensorweld._flags import check_flags
from tensorweld._graph.dot import side_by_side, to_dot
from tensorweld._graph.node import Node, Sizes
from tensorweld._graph.program import Kernel, Report
from tensorweld._graph.promotions import ADVICE, promotions_in
from tensorweld._graph.text import to_text
from tensorweld._runtime.executable import Executable

_WIDEST_CELL = 72


class Timing(NamedTuple):
    """One kernel's least time over the runs of `Plan.profile`, summed over threads."""

    kernel: Kernel
    seconds: float
    gigabytes_per_second: float
    gigaflops: float


class Plan:
    """A compiled function at given sizes. Get one from `jit(f).plan(*args)` or `graph.plan()`."""

    def __init__(
        self,
        executable: Executable,
        sizes: Sizes,
        arrays: Callable[[], Sequence[Array]] | None = None,
        output_names: Sequence[str] | None = None,
        earlier_rules: Sequence[str] = (),
    ) -> None:
        self._executable, self._sizes, self._arrays = executable, sizes, arrays
        self._names, self._earlier_rules = tuple(output_names or ()), tuple(earlier_rules)

    @cached_property
    def _report(self) -> Report:
        return self._executable.runner.report(self._sizes)

    @cached_property
    def _pieces(self) -> list[list[int]]:
        """For each kernel, the positions in the report of its loop nests."""
        groups: dict[object, list[int]] = {}
        for position, nest in enumerate(self._report.kernels):
            groups.setdefault(nest._whole or position, []).append(position)
        return list(groups.values())

    @cached_property
    def _all_kernels(self) -> list[Kernel]:
        return [_joined([self._report.kernels[n] for n in group]) for group in self._pieces]

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The passes over memory, each with a `name`, `formula`, `schedule` and `source`.

        One that reads a concat or a pad has a loop nest for each piece.
        """
        return tuple(kernel for kernel in self._all_kernels if not kernel.preparation)

    @property
    def preparations(self) -> tuple[Kernel, ...]:
        """The loop nests that only serve a kernel: they check or list indices, or repack."""
        return tuple(kernel for kernel in self._all_kernels if kernel.preparation)

    @property
    def scratch_bytes(self) -> int:
        """Memory for intermediate tensors. Inputs and outputs do not count."""
        return self._report.scratch_bytes

    @property
    def workspace_bytes(self) -> int:
        """Memory for repacked operands, index lists and each thread's partial sums."""
        return self._report.workspace_bytes

    @property
    def rules(self) -> tuple[str, ...]:
        """The names of the rewrite rules that fired, in the order of their first firing."""
        return tuple(dict.fromkeys([*self._earlier_rules, *self._executable.rules]))

    def text(self, *, optimised: bool = True) -> str:
        """The IR, one operation a line, after optimisation or before it."""
        check_flags("text", optimised=optimised)
        return to_text(self._outputs(optimised))

    def dot(self, *, optimised: bool | None = None) -> str:
        """Graphviz source, which notebooks show as a picture.

        By default the graph stands there twice, before and after optimisation, side by side.
        """
        check_flags("dot", optimised=optimised)
        if optimised is None:
            return side_by_side({"before": self._outputs(False), "after": self._outputs(True)})
        return to_dot(self._outputs(optimised))

    def explain(self, *, file: TextIO | None = None) -> None:
        """Print the kernels, memory, rules and choices, and the lines where float64 crept in.

        `str(plan)` is the same text.
        """
        print(self, file=file)

    def profile(self, *, runs: int = 5, file: TextIO | None = None) -> list[Timing]:
        """Run the plan, and print and return the speed of each kernel. No weight is changed."""
        if self._arrays is None:
            raise InputError("profile needs values to run on: give plan() arrays, not only sizes")
        if runs < 1:
            raise InputError(f"profile needs at least one run, not {runs}")
        arrays = self._arrays()
        samples = [self._executable.profile(arrays, self._sizes) for _ in range(runs)]
        timings = []
        for kernel, group in zip(self._all_kernels, self._pieces, strict=True):
            least = min(sum(sample[n] for n in group) for sample in samples)
            rates = _rate(kernel.traffic, least), _rate(kernel.operations, least)
            timings.append(Timing(kernel, least, *rates))
        columns = {
            "ms": [f"{timing.seconds * 1e3:.4f}" for timing in timings],
            "GB/s": [f"{timing.gigabytes_per_second:.1f}" for timing in timings],
            "GFLOP/s": [f"{timing.gigaflops:.1f}" for timing in timings],
        }
        print(self._described(columns), file=file)
        return timings

    def __str__(self) -> str:
        notes = [f"note: {x}" for x in promotions_in(self._executable.written)]
        notes += [f"float64 takes about twice as long. {ADVICE}"] if notes else []
        return "\n".join([self._described({}), *self._report.choices, *notes])

    def __repr__(self) -> str:
        return f"<Plan: {self._summary()}>"

    def _outputs(self, optimised: bool) -> dict[str, Node]:
        nodes = self._executable.program.outputs if optimised else self._executable.written
        outputs: dict[str, Node] = {}
        for position, node in enumerate(nodes):
            name = self._names[position] if position < len(self._names) else str(position)
            outputs[f"{name} ({position})" if name in outputs else name] = node
        return outputs

    def _summary(self) -> str:
        count = len(self.kernels)
        return (
            f"{count} kernel{'s' * (count != 1)} on {self._executable.options.device}, "
            f"{self.scratch_bytes:,} bytes of scratch, {self.workspace_bytes:,} of workspace"
        )

    def _described(self, measured: dict[str, list[str]]) -> str:
        kernels = self._all_kernels
        columns = {
            "kernel": [f"({k.name})" if k.preparation else k.name for k in kernels],
            "operations": [f"{k.operations:,}" for k in kernels],
            "bytes": [f"{k.traffic:,}" for k in kernels],
            **measured,
            "schedule": [k.schedule for k in kernels],
            "computes": [k.formula for k in kernels],
        }
        table = _table(columns, numeric={"operations", "bytes", *measured})
        return "\n".join([self._summary(), *table, f"rules: {', '.join(self.rules) or 'none'}"])


def _joined(nests: Sequence[Kernel]) -> Kernel:
    return Kernel(
        name="+".join(dict.fromkeys(nest.name for nest in nests)),
        formula="\n".join(nest.formula for nest in nests),
        schedule="\n".join(dict.fromkeys(nest.schedule for nest in nests)),
        source="\n".join(dict.fromkeys(nest.source for nest in nests)),
        operations=sum(nest.operations for nest in nests),
        traffic=sum(nest.traffic for nest in nests),
        preparation=nests[0].preparation,
    )


def _rate(amount: int, seconds: float) -> float:
    return amount / seconds / 1e9 if seconds > 0 else math.nan


def _table(columns: dict[str, list[str]], numeric: set[str]) -> list[str]:
    padded = []
    for title, cells in columns.items():
        cells = [title, *map(_cell, cells)]
        align, width = str.rjust if title in numeric else str.ljust, max(map(len, cells))
        padded.append([align(cell, width) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _cell(text: str) -> str:
    text = "; ".join(line.strip() for line in text.splitlines()).replace(":;", ":")
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 3] + "..."
