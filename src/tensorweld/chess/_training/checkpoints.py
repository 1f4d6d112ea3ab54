"""A checkpoint on disk: safetensors, JSON and the export, in a folder that appears whole."""

from __future__ import annotations

import errno
import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from tensorweld._files import PathLike, atomic_path

from .._data.records import Array
from .._errors import ChessError, DataError
from .optimiser_state import OptimiserState, save_optimiser_state

VERSION = 1
INDEX, TENSORS, EXPORT = "checkpoint.json", "tensors.safetensors", "quantised.bin"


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
    """The optimiser's tensors, as `Trainer.get_state` gives them."""
    optimiser_steps: int
    steps: int
    """Batches trained on in this run."""
    loss_sum: float
    """Over the batches of an unfinished superbatch."""
    log: list[LogRow]
    settings: dict[str, str]
    position: dict[str, Any]
    """The place in the data, as `Stream.position` gives it."""

    def optimiser_state(self) -> OptimiserState:
        """The weights and moments, ready for `save_optimiser_state` to write for bullet."""
        parts = [self.state.get(slot, {}) for slot in ("momentum", "velocity", "slow")]
        counted = self.settings["optimiser"] in ("RAdam", "Ranger")
        steps = dict.fromkeys(self.weights if counted else [], self.optimiser_steps)
        return OptimiserState(self.weights, parts[0], parts[1], parts[2], steps)


_FACTS = [field.name for field in fields(Checkpoint) if field.name not in ("weights", "state")]


def save_checkpoint(
    folder: Path, checkpoint: Checkpoint, export: bytes | None, bullet_state: bool = False
) -> None:
    """Write a new folder. If anything fails, nothing is left behind."""
    groups = {"weights": checkpoint.weights} | checkpoint.state
    tensors = {f"{group}/{name}": x for group, xs in groups.items() for name, x in xs.items()}
    index = {name: getattr(checkpoint, name) for name in _FACTS}
    index["version"] = VERSION
    with atomic_path(folder, folder=True) as draft:
        index["files"] = {TENSORS: _save_tensors(draft / TENSORS, tensors)}
        if export is not None:
            index["files"][EXPORT] = digest(export)
            (draft / EXPORT).write_bytes(export)
        (draft / INDEX).write_bytes(_encoded(index | {"sha256": digest(_encoded(index))}))
        shutil.copymode(draft / INDEX, draft / TENSORS)  # safetensors ignores the umask
        if bullet_state:
            save_optimiser_state(draft / "optimiser_state", checkpoint.optimiser_state())


def _save_tensors(path: Path, tensors: dict[str, Array]) -> str:
    """Straight to the file, so that saving takes no memory. Returns its digest."""
    try:
        safetensors.numpy.save_file(tensors, path)
    except safetensors.SafetensorError as error:
        raise OSError(errno.EIO, str(error)) from error
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_checkpoint(folder: PathLike) -> Checkpoint:
    """Read a checkpoint's folder. One that is cut or corrupt raises `DataError`."""
    folder = Path(folder)
    folder.stat()  # a folder that is absent is not a damaged one
    index = read_index(folder / INDEX)
    if (folder / EXPORT).exists() and EXPORT in index["files"]:  # it may have gone to an engine
        _verified(folder / EXPORT, index["files"])
    groups: dict[str, dict[str, Array]] = {}
    tensors = safetensors.numpy.load(_verified(folder / TENSORS, index["files"]))
    for key in sorted(tensors):
        group, name = key.split("/", 1)
        groups.setdefault(group, {})[name] = np.require(tensors[key], requirements="W")
    index["log"] = [LogRow(*row) for row in index["log"]]
    return Checkpoint(groups.pop("weights"), groups, **{name: index[name] for name in _FACTS})


def read_index(path: Path) -> dict[str, Any]:
    try:
        index: dict[str, Any] = json.loads(_contents(path))
        version, recorded = index["version"], index.pop("sha256", None)
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(path, "it is cut, or is not a checkpoint's index") from error
    if type(version) is int and version != VERSION:
        # Not a DataError, which would have a resumed run pass over it as damaged.
        raise ChessError(f"{path} has format version {version}, not {VERSION}; upgrade tensorweld")
    if recorded != digest(_encoded(index)):
        raise DataError(path, "its checksum is wrong: it was edited or damaged")
    return index


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise DataError(path, "the file is missing") from None


def _verified(path: Path, digests: Mapping[str, str]) -> bytes:
    data = _contents(path)
    if digest(data) != digests[path.name]:
        raise DataError(path, "its checksum is wrong: it is cut or damaged")
    return data


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _encoded(index: Mapping[str, Any]) -> bytes:
    return json.dumps(index, indent=1, sort_keys=True).encode() + b"\n"
