"""A checkpoint on disk: safetensors, JSON and the export, in a folder that appears whole."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorweld._files import PathLike, atomic_path
from tensorweld._flags import check_flag_fields

from .._data.records import Array
from .._errors import ChessError, DataError
from .._integers.description import Description, beside, to_json
from .._integers.files import signed
from .optimiser_state import OptimiserState, save_optimiser_state
from .tensor_file import Progress, StoredTensor, stored_tensors, write_tensors

VERSION = 2  # 1 had no stages, no average and no choices
INDEX, TENSORS, EXPORT = "checkpoint.json", "tensors.safetensors", "quantised.bin"
CHOICES = "choices.json"
_FACTS = (
    "optimiser_steps",
    "steps",
    "loss_sum",
    "log",
    "settings",
    "position",
    "stage_positions",
    "deterministic",
)
_AVERAGE = "averaged weights"  # not a likely name for an optimiser's slot


class LogRow(NamedTuple):
    """One superbatch. `lr` and `wdl` are those of its last batch, and `loss` is its mean."""

    superbatch: int
    positions: int
    lr: float
    wdl: float
    loss: float
    validation_loss: float | None


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs in order to go on."""

    weights: dict[str, Array]
    state: dict[str, dict[str, Array]]
    """The optimiser's tensors, as `Trainer.get_state` gives them. Frozen weights have none."""
    optimiser_steps: int
    steps: int
    """Batches trained on in this run."""
    loss_sum: float
    """Over the batches of an unfinished superbatch."""
    log: list[LogRow]
    settings: dict[str, str]
    position: dict[str, Any]
    """The place in the data, as `Stream.position` gives it."""
    stage_positions: Sequence[dict[str, Any]] = ()
    """The place at which each earlier stage ended."""
    average: dict[str, Array] | None = None
    """The averaged weights, once averaging has begun. The export is then made of these."""
    choices: str | None = None
    """The schedule of the step, as `Trainer.get_choices` gives it."""
    deterministic: bool = False
    """Whether the run asked for that. It goes on so when it is resumed, unless told otherwise."""

    def __post_init__(self) -> None:
        check_flag_fields(self)

    def optimiser_state(self) -> OptimiserState:
        """The weights and moments, ready for `save_optimiser_state` to write for bullet."""
        zeros = {name: np.broadcast_to(np.float32(0), x.shape) for name, x in self.weights.items()}
        starts = {"momentum": zeros, "velocity": zeros, "slow": self.weights}
        parts = [x | self.state[slot] if slot in self.state else {} for slot, x in starts.items()]
        kind = self.settings[stage_prefix(len(self.stage_positions) + 1) + "optimiser"]
        counted = self.weights if kind in ("RAdam", "Ranger") else {}
        steps = dict.fromkeys(counted, self.optimiser_steps)
        return OptimiserState(self.weights, parts[0], parts[1], parts[2], steps)


class StoredCheckpoint(NamedTuple):
    """A checkpoint that has been found whole, with its tensors still on disk."""

    path: Path
    facts: Checkpoint  # without tensors
    weights: dict[str, StoredTensor]
    state: dict[str, dict[str, StoredTensor]]
    average: dict[str, StoredTensor]


def stage_prefix(number: int) -> str:
    """Of a stage's settings. The first has none, so that stages can be added to a plain run."""
    return f"stage {number}: " if number > 1 else ""


def save_checkpoint(
    folder: Path,
    checkpoint: Checkpoint,
    export: bytes | None,
    bullet_state: bool = False,
    progress: Progress | None = None,
    description: Description | None = None,
) -> None:
    """Write a new folder. If anything fails, nothing is left behind."""
    groups = {"weights": checkpoint.weights, _AVERAGE: checkpoint.average or {}} | checkpoint.state
    tensors = {f"{group}/{name}": x for group, xs in groups.items() for name, x in xs.items()}
    index = {name: getattr(checkpoint, name) for name in _FACTS}
    index["version"] = VERSION
    choices = None if checkpoint.choices is None else checkpoint.choices.encode()
    with atomic_path(folder, folder=True) as draft:
        index["files"] = {TENSORS: write_tensors(draft / TENSORS, tensors, progress)}
        for name, data in {EXPORT: export, CHOICES: choices}.items():
            if data is not None:
                index["files"][name] = digest(data)
                (draft / name).write_bytes(data)
        if export is not None and description:  # it has the export's checksum, and may go with it
            beside(draft / EXPORT).write_bytes(to_json(signed(description, export)))
        (draft / INDEX).write_bytes(_encoded(index | {"sha256": digest(_encoded(index))}))
        if bullet_state:
            save_optimiser_state(draft / "optimiser_state", checkpoint.optimiser_state())


def load_checkpoint(folder: PathLike) -> Checkpoint:
    """Read a checkpoint's folder. One that is cut or corrupt raises `DataError`."""
    _, facts, weights, state, average = open_checkpoint(Path(folder))
    slots = {slot: read_all(tensors) for slot, tensors in state.items()}
    return replace(facts, weights=read_all(weights), state=slots, average=read_all(average) or None)


def open_checkpoint(folder: Path) -> StoredCheckpoint:
    folder.stat()  # a folder that is absent is not a damaged one
    index = read_index(folder / INDEX)
    for name, recorded in index["files"].items():
        if name != EXPORT or (folder / name).exists():  # it may have gone to an engine
            _verify(folder / name, recorded)
    groups: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in stored_tensors(folder / TENSORS).items():
        group, name = key.split("/", 1)
        groups.setdefault(group, {})[name] = tensor
    facts = {name: index[name] for name in _FACTS if name in index}
    facts["log"] = [LogRow(*row) for row in index["log"]]
    if CHOICES in index["files"]:
        facts["choices"] = (folder / CHOICES).read_bytes().decode()
    weights, average = groups.pop("weights"), groups.pop(_AVERAGE, {})
    return StoredCheckpoint(folder, Checkpoint({}, {}, **facts), weights, groups, average)


def read_all(tensors: Mapping[str, Any]) -> dict[str, Array]:
    return {name: np.asarray(tensor) for name, tensor in tensors.items()}


def read_index(path: Path) -> dict[str, Any]:
    _require(path)
    try:
        index: dict[str, Any] = json.loads(path.read_bytes())
        version, recorded = index["version"], index.pop("sha256", None)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(path, "it is cut, or is not a checkpoint's index") from error
    if type(version) is int and version > VERSION:
        # Not a DataError, which would have a resumed run pass over it as damaged.
        raise ChessError(f"{path} has format version {version}, not {VERSION}; upgrade tensorweld")
    if recorded != digest(_encoded(index)):
        raise DataError(path, "its checksum is wrong: it was edited or damaged")
    return index


def _require(path: Path) -> None:
    if not path.exists():
        raise DataError(path, "the file is missing")


def _verify(path: Path, recorded: str) -> None:
    _require(path)
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != recorded:
            raise DataError(path, "its checksum is wrong: it is cut or damaged")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _encoded(index: Mapping[str, Any]) -> bytes:
    return json.dumps(index, indent=1, sort_keys=True).encode() + b"\n"
