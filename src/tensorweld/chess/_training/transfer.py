"""Putting a checkpoint's tensors into a model, with only a part of them in memory at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._errors import ChessError
from .._integers.opening import opened
from .._networks.network import Network
from .checkpoints import INDEX, open_checkpoint, read_all
from .model import Model
from .optimiser_state import PARTS, load_optimiser_state

Tensors = Mapping[str, Any]  # arrays, or `StoredTensor`s
Reader = Callable[[Tensors], Tensors]


def fill(
    model: Model, weights: Tensors, state: Mapping[str, Tensors], steps: int, read: Reader
) -> None:
    """Set `weights`, and whatever of `state` the optimiser has a place for. The rest stays."""
    trainer = model.trainer
    # A new graph's weights take no memory until they are set, so a slot can be read in their room.
    for slot in trainer.optimiser.slots:
        own = trainer.get_state(copy=False)
        found = {**(weights if slot == "slow" else {}), **state.get(slot, {})}
        found = {name: found[name] for name in own[slot] if name in found}
        trainer.set_state(own | {slot: {**own[slot], **read(found)}}, steps)
    for name, tensor in weights.items():
        model.graph.set_weights(read({name: tensor}))
    trainer.steps = steps


class Taken(NamedTuple):
    message: str
    whole: bool


def start_from(path: Path, model: Model, network: Network) -> Taken:
    """Give `model` each tensor of a checkpoint or of an export that has its name and shape."""
    shapes = model.graph.weight_shapes
    weights: Tensors
    state: Mapping[str, Tensors]
    if (path / INDEX).exists():
        _, facts, weights, state, _ = open_checkpoint(path)
        steps = facts.optimiser_steps
    elif path.is_file():
        found = opened(path, None, None) or opened(path, network, None)
        assert found
        weights, state, steps = found.weights(), {}, 0
    else:
        source = load_optimiser_state(path)
        state = {part: _shaped(getattr(source, part), shapes) for part in PARTS}
        weights, steps = state["weights"], max(source.steps.values(), default=0)
    taken = [name for name in shapes if name in weights and weights[name].shape == shapes[name]]
    fresh = [
        f"{name} (it is {weights[name].shape} there, not {shape})" if name in weights else name
        for name, shape in shapes.items()
        if name not in taken
    ]
    unused = [name for name in weights if name not in shapes]
    if not taken:
        raise ChessError(
            f"no tensor of {path} fits this network: it holds {', '.join(weights)}, "
            f"and the network needs {', '.join(fresh)}"
        )
    state = {slot: {n: xs[n] for n in taken if n in xs} for slot, xs in state.items()}
    if "slow" in model.trainer.optimiser.slots:  # or lookahead would pull new weights to zero
        drawn = model.graph.get_weights(copy=False)
        state["slow"] = drawn | {name: weights[name] for name in taken} | {**state.get("slow", {})}
    fill(model, {name: weights[name] for name in taken}, state, steps, read_all)
    parts = {f"from {path}, took": taken, "starting afresh:": fresh, "not used:": unused}
    message = "; ".join(f"{words} {', '.join(names)}" for words, names in parts.items() if names)
    return Taken(message, not (fresh or unused))


def _shaped(flat: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    """bullet stores no shapes, so a tensor of the right size is taken to have the right one."""
    return {
        name: np.reshape(x, shapes[name]) if x.size == math.prod(shapes.get(name, [-1])) else x
        for name, x in flat.items()
    }
