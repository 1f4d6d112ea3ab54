"""The network of a checkpoint whose description is missing, or for which a definition is given."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .._data.records import Array
from .._errors import ChessError, DataError
from .._integers.description import beside
from .._integers.opening import Opened, by_definition, engines_scale
from .._networks.export import quantise
from .._networks.network import Network
from .._networks.standard import NETWORKS, standard_network
from .._training.checkpoints import (
    EXPORT,
    INDEX,
    TENSORS,
    digest,
    open_checkpoint,
    read_all,
    read_index,
)
from ..schedules import describe

_DESIGN = ("hidden", "features", "buckets", "activation")


def from_checkpoint(
    file: Path, network: Network | None, scale: float | None, anew: bool
) -> Opened | None:
    """None if `file` is no checkpoint's export, or has a description that is to be used.

    If it is wanted `anew`, the `network` may make another export of the weights than `file`.
    """
    index = file.with_name(INDEX)
    if file.name != EXPORT or not index.exists():
        return None
    remedy = "To use the export as it is, copy it out of the checkpoint"
    data = file.read_bytes() if file.exists() else None
    try:
        settings, files = map(read_index(index).__getitem__, ("settings", "files"))
        if data is not None and files.get(EXPORT, digest(data)) != digest(data):
            raise DataError(
                file, "its checksum is wrong: it is damaged, or is not this checkpoint's"
            )
        stored = open_checkpoint(file.parent) if file.with_name(TENSORS).exists() else None
    except DataError as error:
        raise DataError(error.path, f"{error.cause}. {remedy}") from None
    if not stored or (EXPORT not in files and data is not None):
        return None
    if not network and data is not None and beside(file).exists():
        return None
    if not (definition := network or _standard(settings, file.parent.name.rpartition("-")[0])):
        return None
    # A checkpoint does not record its save list, so only the weights can vouch for this one.
    try:
        made = quantise(read_all(stored.average or stored.weights), definition.save_list)
    except ChessError:
        if network or data is None:
            raise
        return None
    if data is None and not network and files.get(EXPORT, digest(made)) != digest(made):
        raise DataError(file, "it is gone, and was not in a standard layout; give --net")
    if data not in (None, made) and not (network and anew):
        if not network:
            return None
        raise DataError(
            file,
            f"{network.name}'s save list makes other bytes of the checkpoint's weights; "
            "`tensorweld export --net` writes those",
        )
    return by_definition(file, made, definition, scale or engines_scale(settings["eval_scale"]))


def floats_beside(path: Path) -> dict[str, Array] | None:
    """The weights of the checkpoint that `path` is, or is the export of."""
    folder = path if path.is_dir() else path.parent
    is_own = (path.is_dir() or path.name == EXPORT) and (folder / TENSORS).exists()
    if not (is_own and (folder / INDEX).exists()):
        return None
    stored = open_checkpoint(folder)
    return read_all(stored.average or stored.weights)


def _standard(settings: Mapping[str, str], name: str) -> Network | None:
    options = {
        "activation": settings.get("activation"),
        "three_way": settings.get("three_way") == "True",
    }
    for net in NETWORKS if settings.get("hidden", "").isdigit() else ():
        with suppress(ChessError):
            found = standard_network(net, int(settings["hidden"]), name=name or net, **options)
            deep = ("shape of l2w" in settings) == (net in ("deep", "threats", "stockfish"))
            if deep and all(describe(found.settings[key]) == settings.get(key) for key in _DESIGN):
                return found
    return None
