"""An exported network as an engine has it, for any design that has an integer form."""

from __future__ import annotations

import binascii
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import tensorweld as tw
from tensorweld._errors import OutputExistsError
from tensorweld._files import PathLike, atomic_output
from tensorweld._flags import check_flags

from .._data.records import Array
from .._errors import ChessError, DataError
from .._integers.description import Step, beside, is_description, to_json
from .._integers.files import joined_file, run_of, signed
from .._integers.opening import Opened, opened
from .._integers.programs import Inputs, inputs_of
from .._networks import export
from .._networks.active import sound_records
from .._networks.network import Network
from .._training.checkpoints import EXPORT
from . import c_source, neurons
from .evaluator import Evaluator, check_device
from .presets import from_checkpoint

Positions = str | Sequence[str] | Array
_START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w"
# What the steps of a description that was edited by hand may run into.
_MALFORMED = KeyError, IndexError, TypeError, ValueError, binascii.Error, zlib.error


class IntegerNetwork:
    """A quantised network and the steps that an engine takes with it. `load_network` makes one.

    Attributes:
        network: its definition, if that was given or is known from the file.
    """

    def __init__(self, found: Opened, threads: int | None = None, *, device: str = "cpu") -> None:
        check_device(found.description, device)
        self._opened, self._threads, self._device = found, threads, device
        self._description, self.network = found.description, found.network

    @property
    def description(self) -> dict[str, Any]:
        """What the JSON file beside it says."""
        found: dict[str, Any] = msgspec.json.decode(to_json(self._description))
        return found

    @property
    def weights(self) -> dict[str, Array]:
        """The float32 weights whose export is this file. A factoriser is zero."""
        return self._opened.weights()

    def evaluate(self, positions: Positions) -> Array:
        """An int32 for each FEN or record, for the side to move; or a row, for several outputs."""
        last, records = self._steps[-1], sound_records(positions)
        chunks = self._evaluator.chunks(records, self._tensors, [last.name])
        scores = np.concatenate(
            [np.empty((0, last.width), np.int32), *(x[last.name] for x in chunks)]
        )
        return scores[:, 0] if last.width == 1 else scores

    def trace(self, positions: Positions) -> dict[str, Array]:
        """The inputs and then each step by name, with a row for each position.

        A list of active inputs has -1 in its unused slots.
        """
        names, records = [x.name for x in self._steps], sound_records(positions)
        chunks = list(self._evaluator.chunks(records, self._tensors, names))
        return {name: np.concatenate([x[name] for x in chunks]) for name in next(iter(chunks), ())}

    def with_sorted_neurons(self, positions: Positions) -> IntegerNetwork:
        """The same evaluations, with first-layer neurons that are zero together side by side."""
        found = neurons.sorted_plain(
            self._opened, self._evaluator, self._tensors, sound_records(positions)
        )
        return IntegerNetwork(
            replace(self._opened, plain=found), self._threads, device=self._device
        )

    def stored_as(
        self, *, padding: bool | None = None, compress: Sequence[str] | None = None
    ) -> IntegerNetwork:
        """The same network in another file. Whatever is None stays as it is.

        Args:
            padding: whether `bulletbullet…` follows, up to a multiple of 64 bytes.
            compress: the names of the tensors to store in Stockfish's LEB128.
        """
        padded = bool(self._opened.padding) if padding is None else padding
        check_flags("stored_as", padding=padded)
        if padding is None and compress is None:
            return self
        description = self._description
        if compress is not None:
            names = [x.name for x in description.tensors]
            chosen = {compress} if isinstance(compress, str) else set(compress)
            for name in chosen.difference(names):
                raise ChessError(f"cannot compress {name!r}; the tensors are {', '.join(names)}")
            runs = sorted((run_of(description.tensor(x)) for x in chosen), key=lambda x: x.offset)
            description = msgspec.structs.replace(description, compressed=tuple(runs))
        size = len(joined_file(self._opened.plain, description.compressed)) if padded else 0
        changed = replace(self._opened, description=description, padding=export.padding(size))
        return IntegerNetwork(changed, self._threads, device=self._device)

    def save(self, path: PathLike) -> None:
        """Write the file, and its description beside it."""
        if (path := Path(path)) == beside(path):
            raise ChessError(f"{path} is the name of a description; give the network another")
        if beside(path).exists() and not is_description(beside(path)):
            raise OutputExistsError(f"{beside(path)} is in the way of the network's description")
        data = joined_file(self._opened.plain, self._description.compressed) + self._opened.padding
        with atomic_output(beside(path)) as notes, atomic_output(path) as file:
            file.write(data)
            notes.write(to_json(signed(self._description, data)))

    def c_source(self) -> str:
        """A C program that evaluates FENs with the file that `save` writes."""
        self._check_steps()
        if self._description.obstacle:
            raise ChessError(f"{self._description.name} has no C: {self._description.obstacle}")
        return c_source.program(self._description)

    @property
    def _steps(self) -> Sequence[Step]:
        if not (description := self._description).steps:
            raise ChessError(f"{description.name} has no integer form: {description.obstacle}")
        return description.steps

    def _inputs(self) -> Inputs:
        if not self._opened.inputs and (obstacle := self._steps and self._description.obstacle):
            raise ChessError(f"{self._description.name} needs its definition, as --net: {obstacle}")
        return self._opened.inputs or inputs_of(self._description)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._description, self._inputs(), self._threads, device=self._device)

    @cached_property
    def _tensors(self) -> dict[str, tw.Tensor]:
        return self._evaluator.prepared(self._opened.integers)

    def _check_steps(self) -> None:
        self.evaluate(_START)


def load_network(
    path: PathLike,
    network: Network | None = None,
    *,
    scale: float | None = None,
    threads: int | None = None,
    device: str = "cpu",
) -> IntegerNetwork:
    """Open an export, or the checkpoint folder that holds one. Nothing about it is guessed.

    Without a `network`, it must have its description beside it, be a standard network in its
    checkpoint, or be Stormphrax's or Stockfish 15.1's.

    Args:
        scale: with a `network`, the evaluation for an output of 1. By default it is that of the
            checkpoint or of the description, or else 400.
        device: where it evaluates. A GPU gives the CPU's integers.
    """
    if (found := try_loading(Path(path), network, scale, threads, device=device)) is None:
        raise DataError(
            path,
            f"expected a description beside it, {beside(Path(path)).name}, or the header of "
            "Stormphrax or Stockfish 15.1, but found neither; give its definition, as --net",
        )
    return found


def try_loading(
    path: Path,
    network: Network | None,
    scale: float | None,
    threads: int | None = None,
    anew: bool = False,
    device: str = "cpu",
) -> IntegerNetwork | None:
    if not isinstance(network, Network | None):
        raise ChessError(f"expected a chess.Network, such as standard_network's, not {network!r}")
    if scale is not None and not (network and 1 <= scale <= 1 << 24):
        raise ChessError(f"a scale goes with a network, and is from 1 to {1 << 24:,}, not {scale}")
    file = path / EXPORT if path.is_dir() else path
    found = from_checkpoint(file, network, scale, anew) or opened(file, network, scale)
    if found is None:
        return None
    loaded = IntegerNetwork(found, threads, device=device)
    if not (found.network or found.description.obstacle):
        try:
            loaded._check_steps()
        except tw.DeviceError:
            raise
        except _MALFORMED as error:
            cause = f"its steps do not fit together: {type(error).__name__}: {error}"
            raise DataError(beside(file), cause) from None
    return loaded
