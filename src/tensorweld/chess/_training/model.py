"""A network compiled with a recipe's loss and optimiser."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

import tensorweld as tw
from tensorweld._flags import check_flags

from .._data.positions import Positions
from .._data.records import Array
from .._errors import ChessError
from .._networks.board import Board
from .._networks.network import Network
from .checkpoints import LogRow
from .losses import input_name, loss_of, schedule_inputs, target_of
from .recipe import USUAL_WDL, Recipe


class _FreezingBuilder(tw.GraphBuilder):
    """A frozen weight gets no gradient and no moments, so it costs neither time nor memory."""

    def __init__(self, seed: int, patterns: Sequence[str]) -> None:
        super().__init__(seed)
        self.patterns, self.frozen = patterns, set[str]()

    def weights(self, name: str, *args: Any, trainable: bool = True, **options: Any) -> tw.Tensor:
        if any(_matches(name, pattern) for pattern in self.patterns):
            self.frozen.add(name)
            trainable = False
        return super().weights(name, *args, trainable=trainable, **options)


class Model:
    """A network compiled with a recipe's loss and optimiser, for a training loop of your own.

    `device`, `threads` and `deterministic` are as for `GraphBuilder.build`.

    Attributes:
        graph: has the output `"output"`.
        trainer: steps it, on the batches that `batch` makes.
        board: the `Board` that the network was given.
    """

    def __init__(
        self,
        network: Network,
        recipe: Recipe | None = None,
        *,
        device: str = "cpu",
        threads: int | None = None,
        comm: Any = None,
        deterministic: bool = False,
    ) -> None:
        check_flags("Model", deterministic=deterministic)
        recipe = recipe or Recipe()
        b = _FreezingBuilder(recipe.seed, recipe.freeze)
        self.board = board = Board(b)
        output, schedules = network.forward(b, board), schedule_inputs(b, recipe)
        target = target_of(recipe, board, output, schedules["wdl"])
        self._three_way, self._frozen = output.shape[1] == 3, b.frozen
        self._has_objective = recipe.objective is not None
        loss = loss_of(recipe, board, output, target, schedules)
        self.graph = b.build(
            loss,
            {"output": output},
            device=device,
            threads=threads,
            precision=recipe.precision,
            deterministic=deterministic,
        )
        _check_freezing(recipe.freeze, list(self.graph.weight_shapes), b.frozen)
        settings = dict(recipe.optimiser.per_tensor)
        for name, limits in network.weight_limits.items():
            settings[name] = {"weight_limits": limits, **settings.get(name, {})}
        settings = {name: own for name, own in settings.items() if name not in b.frozen}
        optimiser = replace(recipe.optimiser, per_tensor=settings)
        self.trainer = tw.Trainer(self.graph, optimiser, comm=comm)

    def batch(
        self,
        records: Array | Positions,
        wdl: float = USUAL_WDL,
        schedules: Mapping[str, float] | None = None,
    ) -> dict[str, Array]:
        """The graph's inputs for an array of `RECORD`, with `wdl` as the result's weight.

        `schedules` has the value of each other schedule that the recipe's objective reads.
        `from_numpy` functions that read the ply, the clock or the move need `Positions`.
        """
        values = {**(schedules if schedules and self._has_objective else {}), "wdl": wdl}
        filled = {input_name(n): np.full(len(records), x, np.float32) for n, x in values.items()}
        return self.board.inputs(records) | filled


class Superbatch(NamedTuple):
    """What `after_superbatch` gets: the log's new row, the stage from 1, and the stage's model."""

    row: LogRow
    stage: int
    model: Model


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _check_freezing(patterns: Sequence[str], names: Sequence[str], frozen: set[str]) -> None:
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            raise ChessError(f"cannot freeze {pattern!r}: the weights are {', '.join(names)}")
    if patterns and frozen == set(names):
        raise ChessError("every weight is frozen, so there is nothing to train")
