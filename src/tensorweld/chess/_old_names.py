"""Pickles name a class by its module, so the modules of version 0.1.0 can still be imported."""

from __future__ import annotations

import importlib
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# `_networks` and `_training` are packages, which export what the files of those names held.
_PARTS = {
    "_data": "fen positions reading sample stream tools "
    "readers readers.detect readers.fixed readers.games native native.binpack native.viriformat",
    "_networks": "board export features",
    "_training": "checkpoints optimiser_state recipe",
    "_engines": "inference",
}
_MOVED = {f"_{name}": [f"{part}.{name}"] for part in _PARTS for name in _PARTS[part].split()}
_MOVED["_recipe"].append("_training.model")
_MOVED["_filters"] = ["_data.filters", "_data.rules", "_data.sieve"]
_MOVED["_records"] = ["_data.bitboards"]
_MOVED["_readers.text"] = ["_data.readers.text", "_data.readers.plain"]
# A dataset of games holds its decoder, which names the functions that it calls.
for _name in ("bits", "board", "fixed", "sift"):
    _MOVED[f"_native.{_name}"] = ["_data.native.binpack", "_data.native.viriformat"]
_PREFIX = f"{__package__}."


class OldNames(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in _MOVED
        return ModuleSpec(name, self, is_package=True) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        for place in _MOVED[module.__name__.removeprefix(_PREFIX)]:
            names = vars(importlib.import_module(_PREFIX + place))
            vars(module).update({n: x for n, x in names.items() if not n.startswith("__")})
