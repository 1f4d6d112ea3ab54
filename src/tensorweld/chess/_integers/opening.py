"""Find what a network file holds: by a definition, by its description, or by its header."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from .._data.records import Array
from .._errors import ChessError, DataError
from .._networks.network import Network
from .description import Description, beside, read_description
from .files import as_floats, read_tensor, split_file
from .formats import known_format, with_header
from .programs import Inputs
from .tracing import traced

USUAL_SCALE = 400


@dataclass(frozen=True)
class Opened:
    description: Description
    plain: bytes  # without compression and padding
    padding: bytes
    network: Network | None = None
    inputs: Inputs | None = None  # as the network itself computes them

    @cached_property
    def integers(self) -> dict[str, Array]:
        return {x.name: read_tensor(self.plain, x) for x in self.description.tensors}

    def weights(self) -> dict[str, Array]:
        """A factoriser is zero, since the file has it added to its table."""
        found = {}
        for tensor in self.description.tensors:
            found[tensor.name] = as_floats(self.integers[tensor.name], tensor)
            if tensor.factoriser and tensor.factoriser not in self.integers:
                found[tensor.factoriser] = np.zeros(tensor.factoriser_shape, np.float32)
        return found


def engines_scale(eval_scale: float | str) -> int:
    return max(round(float(eval_scale)), 1)


def by_definition(path: object, data: bytes, network: Network, scale: float) -> Opened:
    description, inputs = traced(network, scale)
    if not description.tensors:
        raise ChessError(f"{network.name} has no integer form: {description.obstacle}")
    return Opened(description, *split_file(path, data, description), network, inputs)


def opened(path: Path, network: Network | None, scale: float | None) -> Opened | None:
    """None if nothing tells what it is."""
    data = path.read_bytes()
    if not data:
        raise DataError(path, "the file is empty")
    if network:
        network, data = _with_files_header(path, data, network)
        return by_definition(path, data, network, scale or _described_scale(path))
    if (notes := beside(path)) != path and (description := read_description(notes)):
        if not description.tensors:
            raise ChessError(f"{description.name} has no integer form: {description.obstacle}")
        try:
            parts = split_file(path, data, description)
            for tensor in description.tensors:
                read_tensor(parts[0], tensor)
        except (TypeError, IndexError, OverflowError, ValueError) as error:
            if isinstance(error, DataError):
                raise
            raise DataError(notes, f"its tensors do not lie within the file: {error}") from None
        return Opened(description, *parts)
    if known := known_format(path, data):
        return by_definition(path, known[1], known[0], USUAL_SCALE)
    return None


def _described_scale(path: Path) -> float:
    with suppress(ChessError):  # a definition is the way round a damaged description
        if (description := read_description(beside(path))) and description.steps:
            return description.steps[-1].scale
    return USUAL_SCALE


def _with_files_header(path: Path, data: bytes, network: Network) -> tuple[Network, bytes]:
    """A known header holds a name, in which the file and its definition may differ."""
    first = network.save_list[0] if network.save_list else None
    if not (isinstance(first, bytes) and len(first) > 4 and data.startswith(first[:4])):
        return network, data
    try:
        own, known = known_format(path, first), known_format(path, data)
    except DataError:
        return network, data
    if not (own and known and own[0].settings == known[0].settings):
        return network, data
    header = known[0].save_list[0]
    assert isinstance(header, bytes)
    return with_header(network, header), known[1]
