"""The settings that decide what a run learns, and the graph that they make of a network."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld import nn, optim
from tensorweld._flags import check_flag_fields

from .._data.reading import Dataset
from .._data.records import Array
from .._errors import ChessError
from .._networks.board import Board
from .._networks.network import Network
from ..schedules import Moment, Schedule, as_schedule, describe

LIMITS = (-1.98, 1.98)
OPTIMISERS: dict[str, optim.Optimiser] = {
    "adamw": optim.AdamW(bias_correction=False, weight_limits=LIMITS),
    "radam": optim.RAdam(weight_limits=LIMITS),
    "ranger": optim.Ranger(weight_limits=LIMITS),
}
USUAL_WDL = 0.2
FEWEST_BATCHES, MOST_BATCHES = 32, 6104
_MOST_STEPS = 10**13
_MOST = {
    "superbatches": 10**9,
    "batch_size": 10**8,
    "buffer_size": 10**11,
    "validation_size": 10**11,
}
# Roughly how many bytes of a file there are for each position that is trained on.
_BYTES = {"viriformat": 6, "binpack": 4, "plain": 100, "text": 70, "book": 45}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. Of these, only `superbatches` may change when a run is resumed: it may grow."""

    superbatches: int = 10
    """The last superbatch."""
    batches: int | None = None
    """Batches in a superbatch. By default about one pass over the data, from 32 to 6,104."""
    batch_size: int = 16_384
    lr: Schedule | float | str | None = None
    """The learning rate or its schedule. By default the optimiser's."""
    wdl: Schedule | float | str | None = None
    """The weight of the game's result in the target: 0.2, or 1 if the data has no scores."""
    optimiser: optim.Optimiser = OPTIMISERS["adamw"]
    seed: int = 0
    """For the first weights, and for the order of the data unless that is a `Dataset`."""
    eval_scale: float = 400.0
    """The score at which the network's output is 1."""
    win_rate: bool = False
    """Turn scores into targets with Stockfish's win-rate model, not a plain sigmoid."""
    loss: Callable[[tw.Tensor, tw.Tensor], tw.Tensor] | None = None
    """Each position's loss, from the network's output and the target."""
    position_weight: Callable[[Board], tw.Tensor] | None = None
    """A factor for each position's loss."""
    buffer_size: int = 1_000_000
    """Positions that are shuffled together; 0 reads them in order."""
    save_every: int = 10
    """Superbatches between checkpoints. The last is always saved."""
    validation_size: int = 1_000_000
    """The most positions to read from the validation data."""

    def __post_init__(self) -> None:
        check_flag_fields(self)
        least = {"seed": 0, "buffer_size": 0, "batches": 1, "superbatches": 1, "batch_size": 1}
        for name, low in (least | {"save_every": 1, "validation_size": 1}).items():
            value = getattr(self, name)
            if (name, value) != ("batches", None) and (type(value) is not int or value < low):
                raise ChessError(f"{name} must be a whole number from {low} up, not {value!r}")
        for name, most in _MOST.items():
            if (getattr(self, name) or 0) > most:
                raise ChessError(f"{name} may be at most {most:,}")
        if self.superbatches * (self.batches or 1) > _MOST_STEPS:
            raise ChessError(f"superbatches times batches may be at most {_MOST_STEPS:,}")
        if not 1e-30 <= self.eval_scale <= 1e30:  # it divides float32 scores
            raise ChessError(
                f"eval_scale must be positive, from 1e-30 to 1e30, not {self.eval_scale}"
            )
        for name in ("lr", "wdl"):
            try:
                if (value := getattr(self, name)) is not None:
                    object.__setattr__(self, name, as_schedule(value))
            except ChessError as error:
                raise ChessError(f"{name}: {error}") from None


class Timetable:
    """A recipe's lengths and schedules, with the defaults that depend on the data filled in."""

    def __init__(self, recipe: Recipe, data: Dataset) -> None:
        positions = sum(reader.size / _BYTES.get(reader.format, 32) for reader in data._readers)
        one_pass = min(max(math.ceil(positions / recipe.batch_size), FEWEST_BATCHES), MOST_BATCHES)
        self.batches, self.last = recipe.batches or one_pass, recipe.superbatches
        usual = 1.0 if set(data.formats) == {"book"} else USUAL_WDL
        self.lr = as_schedule(recipe.optimiser.lr if recipe.lr is None else recipe.lr)
        self.wdl = as_schedule(usual if recipe.wdl is None else recipe.wdl)
        # A schedule that goes wrong should do so now, not hours into the run.
        firsts = range(0, self.steps, self.batches * max(self.last // 10_000, 1))
        self.least_wdl = min(self.at(s + self.batches - 1)[1] for s in firsts)

    @property
    def steps(self) -> int:
        return self.batches * self.last

    def at(self, step: int) -> tuple[float, float]:
        """The learning rate and the result's weight, after `step` batches."""
        done, batch = divmod(step, self.batches)
        moment = Moment(done + 1, batch, self.last, self.batches)
        try:
            lr, wdl = float(self.lr(moment)), float(self.wdl(moment))
        except OverflowError:
            raise ChessError(f"a schedule overflows in superbatch {done + 1}") from None
        if not 0 <= wdl <= 1:
            raise ChessError(f"wdl must be from 0 to 1, but is {wdl:g} in superbatch {done + 1}")
        return lr, wdl


class Model:
    """A network compiled with a recipe's loss and optimiser, for a training loop of your own.

    Attributes:
        graph: has the output `"output"`.
        trainer: steps it, on the batches that `batch` makes.
    """

    def __init__(
        self,
        network: Network,
        recipe: Recipe | None = None,
        *,
        device: str = "cpu",
        threads: int | None = None,
        comm: Any = None,
    ) -> None:
        recipe = recipe or Recipe()
        b = tw.GraphBuilder(seed=recipe.seed)
        self._board = board = Board(b)
        output = network.forward(b, board)
        loss = _loss(recipe, board, output, b.dense_input("wdl"))
        self.graph = b.build(loss, {"output": output}, device=device, threads=threads)
        settings = dict(recipe.optimiser.per_tensor)
        for name, limits in network.weight_limits.items():
            settings[name] = {"weight_limits": limits, **settings.get(name, {})}
        optimiser = replace(recipe.optimiser, per_tensor=settings)
        self.trainer = tw.Trainer(self.graph, optimiser, comm=comm)

    def batch(self, records: Array, wdl: float = USUAL_WDL) -> dict[str, Array]:
        """The graph's inputs for an array of `RECORD`, with `wdl` as the result's weight."""
        return self._board.inputs(records) | {"wdl": np.full(len(records), wdl, np.float32)}


def _loss(recipe: Recipe, board: Board, output: tw.Tensor, wdl: tw.Tensor) -> tw.Tensor:
    shape = output.shape if isinstance(output, tw.Tensor) else None
    if shape == (*wdl.shape, 3):
        target = (board.result[:, None] == tw.arange(3, dtype=tw.int32)).astype(output.dtype)
        loss = (recipe.loss or nn.softmax_cross_entropy)(output, target)
    elif shape == (*wdl.shape, 1):
        result, score = board.result.astype(tw.float32) / 2, board.score.astype(tw.float32)
        if recipe.win_rate:
            expected = (1 + nn.sigmoid((score - 270) / 380) - nn.sigmoid((-score - 270) / 380)) / 2
        else:
            expected = nn.sigmoid(score / recipe.eval_scale)
        target = (wdl * result + (1 - wdl) * expected)[:, None]
        loss = (recipe.loss or _squared_error)(output, target)
    else:
        raise ChessError(f"a network's output must be [batch, 1] or [batch, 3], not {output!r}")
    if recipe.position_weight is None:
        return loss
    weight = recipe.position_weight(board)
    if getattr(weight, "shape", None) not in (wdl.shape, (*wdl.shape, 1)):
        raise ChessError(f"position_weight must give a [batch] tensor, not {weight!r}")
    return loss * weight.astype(loss.dtype).reshape(*wdl.shape, *[1] * (loss.ndim - 1))


def _squared_error(output: tw.Tensor, target: tw.Tensor) -> tw.Tensor:
    return (nn.sigmoid(output) - target) ** 2


def describe_defaults(recipe: Recipe) -> dict[str, str]:
    """What a checkpoint's run had for the settings that were added after it was written."""
    groups = {"": fields(recipe), "optimiser.": fields(recipe.optimiser)}
    return {prefix + f.name: describe(f.default) for prefix in groups for f in groups[prefix]}


def describe_run(network: Network, recipe: Recipe, timetable: Timetable) -> dict[str, str]:
    """Every setting as text, by the name under which a change is reported."""
    settings: dict[str, Any] = {field.name: getattr(recipe, field.name) for field in fields(recipe)}
    optimiser = recipe.optimiser
    settings |= {"batches": timetable.batches, "lr": timetable.lr, "wdl": timetable.wdl}
    settings |= {"optimiser": type(optimiser).__name__, "eval_scale": float(recipe.eval_scale)}
    for field in fields(optimiser):
        if field.name not in ("lr", "per_tensor"):
            settings[f"optimiser.{field.name}"] = getattr(optimiser, field.name)
    for tensor, own in optimiser.per_tensor.items():
        for name in own:
            settings[f"optimiser.{tensor}.{name}"] = getattr(optimiser.for_tensor(tensor), name)
    settings |= {f"limits of {name}": tuple(x) for name, x in network.weight_limits.items()}
    return {name: describe(value) for name, value in ({**network.settings} | settings).items()}
