"""What the checkpoint that holds a `quantised.bin` knows about it."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Any

from .._errors import ChessError, DataError, QuantisationError
from .._networks.export import quantise, standard_save_list
from .._networks.features import chess768, material_count
from .._training.checkpoints import EXPORT, INDEX, TENSORS, digest, load_checkpoint, read_index
from .inference import QuantisedNetwork
from .layouts import INPUTS

_REMEDY = "To evaluate the export as it is, copy it out of the checkpoint"


def recorded_options(export: Path) -> dict[str, Any]:
    """Options for `QuantisedNetwork`; there are none unless `export` is a checkpoint's."""
    found, named = digest(export.read_bytes()), export.name == EXPORT
    if not export.with_name(INDEX).exists():
        return {}
    try:
        index = read_index(export.with_name(INDEX))
    except DataError as error:
        if not named:
            return {}
        raise DataError(error.path, f"{error.cause}. {_REMEDY}") from None
    if index["files"].get(EXPORT) != found:
        if named and EXPORT in index["files"]:
            cause = "its checksum is wrong: it is damaged, or is not this checkpoint's"
            raise DataError(export, f"{cause}. {_REMEDY}")
        return {}
    settings = index["settings"]
    options = {"scale": round(float(settings["eval_scale"]))}
    if {"features", "buckets", "activation"} <= settings.keys():  # from perspective_network
        options |= {"activation": settings["activation"], **_shape(export, settings)}
    return options


def has_standard_layout(export: Path, network: QuantisedNetwork) -> bool:
    """False if the checkpoint's weights, at the network's `qa` and `qb`, give another file.

    A checkpoint does not record its save list, so this is the one way to check those scales.
    """
    if not export.with_name(TENSORS).exists():
        return True
    checkpoint = load_checkpoint(export.parent)
    weights = checkpoint.average or checkpoint.weights
    if not {"l0w", "l0b", "l1w", "l1b"} <= weights.keys():
        return True
    save_list = standard_save_list(
        qa=network.qa,
        qb=network.qb,
        output_buckets=network.buckets > 1,
        factoriser="l0f" if "l0f" in weights else None,
    )
    try:
        return quantise(weights, save_list) == export.read_bytes()
    except QuantisationError:
        return False


def _shape(export: Path, settings: dict[str, str]) -> dict[str, int]:
    inputs, hidden = ast.literal_eval(settings.get("shape of l0w", "(0, 0)"))
    count, _, rule = settings["buckets"].partition(" by ")
    obstacles = {
        "king buckets or other inputs": (inputs, settings["features"]) != (INPUTS, str(chess768())),
        "output buckets that are not by material": rule not in ("", str(material_count(1))),
        "more layers": "shape of l2w" in settings,
        "three outputs": settings.get("three_way") == "True",
    }
    if found := [name for name, present in obstacles.items() if present]:
        raise ChessError(f"cannot evaluate {export}: its network has {' and '.join(found)}")
    return {"hidden": hidden, "buckets": int(count) if rule else 1}
