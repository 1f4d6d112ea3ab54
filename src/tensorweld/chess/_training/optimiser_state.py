"""bullet's `optimiser_state` folder, to carry a run from one trainer to the other."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tensorweld._errors import OutputExistsError
from tensorweld._files import PathLike, atomic_path

from .._data.records import Array
from .._errors import ChessError, DataError

PARTS = ("weights", "momentum", "velocity", "slow")
Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class OptimiserState:
    """Float32 arrays by tensor name. Only Ranger has `slow`; only it and RAdam have `steps`."""

    weights: dict[str, Array]
    momentum: dict[str, Array] = field(default_factory=dict)
    velocity: dict[str, Array] = field(default_factory=dict)
    slow: dict[str, Array] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)


def load_optimiser_state(folder: PathLike, shapes: Shapes | None = None) -> OptimiserState:
    """Read an `optimiser_state` folder, or the bullet checkpoint that holds one.

    bullet stores no shapes, so the arrays are flat unless `shapes` gives every tensor's.
    """
    folder = Path(folder)
    if (folder / "optimiser_state").is_dir():
        folder /= "optimiser_state"
    weights = _read_tensors(folder / "weights.bin", shapes)
    shapes = {name: array.shape for name, array in weights.items()}
    state = OptimiserState(weights)
    for part in PARTS[1:]:
        if (path := folder / f"{part}.bin").exists():
            setattr(state, part, _read_tensors(path, shapes))
    if bool(state.momentum) != bool(state.velocity):
        raise DataError(folder, "one of momentum.bin and velocity.bin is missing")
    if (path := folder / "step.txt").exists():
        state.steps = _read_steps(path, weights)
    return state


def save_optimiser_state(folder: PathLike, state: OptimiserState) -> None:
    """Write `state` as a new folder, which appears whole. Absent moments are written as zero."""
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()):
        raise OutputExistsError(f"{folder} already exists and is not empty")
    parts = {}
    for part in PARTS:
        tensors = getattr(state, part)
        if not tensors and part == "slow":
            continue
        tensors = tensors or {
            name: np.broadcast_to(np.float32(0), np.shape(w)) for name, w in state.weights.items()
        }
        if _sizes(tensors) != _sizes(state.weights):
            raise ChessError(f"{part} has sizes {_sizes(tensors)}, not {_sizes(state.weights)}")
        parts[part] = tensors
    for name in (name for name in state.weights if not _is_name(name)):
        raise ChessError(f"bullet needs tensor names in printable ASCII, not {name!r}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(folder, folder=True) as draft:
        for part, tensors in parts.items():
            with (draft / f"{part}.bin").open("xb") as file:
                for name in sorted(tensors):
                    values = np.ascontiguousarray(tensors[name], "<f4")
                    file.write(name.encode() + b"\n" + values.size.to_bytes(8, "little"))
                    file.write(values.data)
        if state.steps:
            lines = (f"{name},{steps}\n" for name, steps in sorted(state.steps.items()))
            (draft / "step.txt").write_bytes("".join(lines).encode())


def _sizes(tensors: Mapping[str, Array]) -> dict[str, int]:
    return {name: np.size(array) for name, array in tensors.items()}


def _is_name(name: str) -> bool:
    return bool(name) and name.isascii() and name.isprintable()


def _read_tensors(path: Path, shapes: Shapes | None) -> dict[str, Array]:
    data, at = path.read_bytes(), 0
    tensors: dict[str, Array] = {}
    if not data:
        raise DataError(path, "the file is empty")
    while at < len(data):
        end = data.find(b"\n", at, at + 256)
        name = data[at : max(end, at)].decode("latin-1")
        if not _is_name(name):
            raise DataError(path, "expected a tensor's name; is this an optimiser state?", at)
        if name in tensors:
            raise DataError(path, f"{name} is stored twice", at)
        count, start = int.from_bytes(data[end + 1 : end + 9], "little"), end + 9
        if start + 4 * count > len(data):
            raise DataError(path, f"the file is cut inside {name}", at)
        tensors[name] = np.frombuffer(data, "<f4", count, start).astype(np.float32)
        at = start + 4 * count
    return tensors if shapes is None else _reshaped(path, tensors, shapes)


def _reshaped(path: Path, tensors: dict[str, Array], shapes: Shapes) -> dict[str, Array]:
    if tensors.keys() != shapes.keys():
        raise DataError(path, f"it holds {sorted(tensors)}, but {sorted(shapes)} were expected")
    for name, shape in shapes.items():
        if tensors[name].size != math.prod(shape):
            raise DataError(path, f"{name} has {tensors[name].size} values, not shape {shape}")
    return {name: tensors[name].reshape(shape) for name, shape in shapes.items()}


def _read_steps(path: Path, tensors: Mapping[str, Array]) -> dict[str, int]:
    data, steps = path.read_bytes(), {}
    text = data.decode(json.detect_encoding(data), "replace")
    for number, line in enumerate(text.splitlines(), 1):
        name, _, step = (part.strip() for part in line.rpartition(","))
        if not (name or step):
            continue
        if not (name and step.isdecimal() and len(step) < 20):
            raise DataError(path, f"expected name,step but found {line[:80]!r}", line=number)
        if name in steps:
            raise DataError(path, f"{name} is given twice", line=number)
        if name not in tensors:
            cause = f"{name[:80]!r} is not one of the tensors, {', '.join(tensors)}"
            raise DataError(path, cause, line=number)
        steps[name] = int(step)
    if not steps:
        raise DataError(path, "the file is empty")
    return steps
