"""The pipeline from a graph to a function of arrays."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorweld._control.callbacks import callbacks_in
from tensorweld._control.pruning import pruned
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import DTypeError, GraphError, InputError
from tensorweld._core.garbage import collector_paused
from tensorweld._core.index import known
from tensorweld._core.progress import working
from tensorweld._graph.node import Node, Sizes
from tensorweld._graph.program import Bound, Program, Runner
from tensorweld._graph.promotions import ADVICE, promotions_in
from tensorweld._graph.walk import ordered
from tensorweld._ops import Data, Parameter
from tensorweld._rewrite import precision
from tensorweld._rewrite.expand import expanded
from tensorweld._rewrite.optimise import optimise
from tensorweld._rewrite.requirements import guarded, refusal, requirements_of
from tensorweld._runtime import devices, memory
from tensorweld._transforms.custom import without_markers

PRECISIONS = ("float32", "mixed")
_USUAL_SEARCH, _LONGEST_SEARCH = 30, 86_400  # seconds


@dataclass(frozen=True)
class Options:
    device: str = devices.DEFAULT
    threads: int | None = None  # None is every core that the process may use
    passes: tuple[Any, ...] = ()
    fast_math: bool = False
    tune: bool | float = False
    pinned: bool = False  # `cuda:0` was asked for, which `device` spells as `cuda`
    precision: str = "float32"
    keeps_packs: bool = False  # of the stored arrays, which then must never change
    deterministic: bool = False
    strict_promotion: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "pinned", self.pinned or self.device == "cuda:0")
        object.__setattr__(self, "device", devices.checked(self.device))
        devices.check_threads(self.threads)
        search_seconds(self.tune)
        if self.precision not in PRECISIONS:
            raise InputError(f"precision must be 'float32' or 'mixed', not {self.precision!r}")


def search_seconds(tune: object) -> float:
    """How long a search may take."""
    if tune is None or isinstance(tune, bool | np.bool_):
        return _USUAL_SEARCH if tune else 0
    if not (isinstance(tune, numbers.Real) and 0 <= float(tune) <= _LONGEST_SEARCH):
        raise InputError(
            f"tune must be True, False or up to {_LONGEST_SEARCH:,} seconds, not {tune!r}"
        )
    return float(tune)


class Executable:
    """`outputs` as a function of `parameters`. It is compiled when first called.

    `donations` maps an output's position to that of the parameter whose array it overwrites.
    If those arrays are `expendable`, a call that fails may have overwritten them too.
    """

    def __init__(
        self,
        parameters: Sequence[Node],
        outputs: Sequence[Node],
        options: Options,
        donations: Mapping[int, int] | None = None,
        expendable: bool = False,
    ) -> None:
        self.written, self.options = tuple(outputs), options
        self.rules: list[str] = []
        if options.strict_promotion and (found := promotions_in(outputs)):
            raise DTypeError(f"strict_promotion is on, and {found[0]}\n{ADVICE}")
        outputs = guarded(pruned(without_markers(outputs)))
        if options.device != "reference":
            outputs = expanded(outputs, sequential=not devices.is_gpu(options.device))
        # The oracle runs the graph as written, unless it is asked to show a rule's effect.
        if options.device != "reference" or options.passes or options.fast_math:
            with working("compiling", "rewriting the graph"), collector_paused():
                outputs, self.rules = optimise(outputs, options.passes, options.fast_math)
        if options.precision == "mixed":
            exact = outputs
            outputs = precision.narrowed(exact, devices.has_narrow_products(options.device))
            self.rules += [precision.NAME] * (outputs != [*exact])
        given = set(parameters)
        leaves = [node for node in ordered(outputs) if not node.inputs and node not in given]
        if unbound := [node.op.title for node in leaves if isinstance(node.op, Parameter)]:
            raise GraphError(f"the result depends on {unbound[0]!r}, which has no value here")
        stored = {node: node.op.held for node in leaves if isinstance(node.op, Data)}
        self.stored = [memory.placed(array, options.device) for array in stored.values()]
        self.program = Program(
            (*parameters, *stored),
            tuple(outputs),
            tuple((donations or {}).items()),
            expendable=expendable,
            steady=len(stored) * options.keeps_packs,
        )
        self.requirements = requirements_of(ordered([*self.written, *outputs]))

    @cached_property
    def runner(self) -> Runner:
        options, seconds = self.options, search_seconds(self.options.tune)

        def compiled(program: Program, seconds: float) -> Runner:
            settings = options.threads, options.fast_math, seconds, bool(options.deterministic)
            return devices.compiled(program, options.device, *settings)

        if options.device == "reference" or not callbacks_in(self.program.nodes):
            return compiled(self.program, seconds)
        from tensorweld._runtime.callbacks import CallbackRunner

        return CallbackRunner(self.program, options.device, compiled, seconds)

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        """Run on arrays that have exactly the parameters' types and are C-ordered and aligned.

        Nothing is checked again here: generated code trusts these shapes. A GPU also takes
        arrays in its own memory, and leaves there every result but single numbers.
        """
        self.require(sizes)
        return self.runner([*arrays, *self.stored], sizes)

    def bound(self, sizes: Sizes) -> Bound:
        """This function at `sizes`, which are checked now and not on each call."""
        self.require(sizes)
        return self.runner.bound(sizes, self.stored)

    def profile(self, arrays: Sequence[Array], sizes: Sizes) -> list[float]:
        self.require(sizes)
        return self.runner.profile([*arrays, *self.stored], sizes)

    def tune(self, arrays: Sequence[Array], sizes: Sizes, seconds: float) -> None:
        self.require(sizes)
        self.runner.tune([*arrays, *self.stored], sizes, seconds)

    def require(self, sizes: Sizes) -> None:
        for margin, message, error in self.requirements:
            if known(margin, sizes) < 0:
                raise refusal(message, error, sizes)
