"""A checkpoint's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import tensorweld as tw
from tensorweld import nn

_Network = TypeVar("_Network", bound=nn.Module)

_SETTINGS = ["*config.json", "tokenizer.json", "chat_template.jinja", "*.safetensors.index.json"]
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class CheckpointError(tw.TensorweldError, ValueError):
    """A checkpoint cannot be found, is damaged, or holds a network that is not supported."""


def optional(package: str) -> ModuleType:
    """Import a package of the `models` extra."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"this needs {package.partition('.')[0]}: pip install 'tensorweld[models]'"
        ) from error


class Checkpoint:
    """Weights are fetched last, so that an unsupported network is refused before they are."""

    def __init__(self, source: str | os.PathLike[str], families: Sequence[str]) -> None:
        self.name = os.fspath(source)
        self._remote = not Path(source).is_dir()
        if self._remote and (not isinstance(source, str) or _is_path(source)):
            raise CheckpointError(f"{source} is not a folder; give the one that holds config.json")
        self.folder = self._fetch(_SETTINGS, ["config.json"]) if self._remote else Path(source)
        self.config = self.settings("config.json", required=True)
        if (family := self.config.get("model_type")) not in families:
            raise self.unsupported("the architecture", family, families)

    def _fetch(self, patterns: Sequence[str], needed: Sequence[str]) -> Path:
        """The hub is asked only for what its cache lacks, so a second run needs no network."""
        hub = optional("huggingface_hub")
        try:
            found = [hub.try_to_load_from_cache(self.name, file) for file in needed]
            if all(isinstance(path, str) for path in found):
                return Path(found[0]).parent
            revision = self.folder.name if hasattr(self, "folder") else None
            return Path(
                hub.snapshot_download(self.name, revision=revision, allow_patterns=list(patterns))
            )
        except Exception as error:  # the hub's client has no common base for its errors
            reason = next(iter(str(error).splitlines()), type(error).__name__)
            raise CheckpointError(
                f"{self.name} is not a folder, and could not be fetched from Hugging Face: {reason}"
            ) from error

    def file(self, name: str) -> Path:
        """The path of a file that the checkpoint must have."""
        if self._remote and not (self.folder / name).is_file():
            self._fetch([*_SETTINGS, name], [name])
        if not (self.folder / name).is_file():
            raise CheckpointError(f"{self.name} has no {name}")
        return self.folder / name

    def settings(self, name: str, required: bool = False) -> dict[str, Any]:
        """The contents of a JSON file. One that is absent and not required is empty."""
        if not (required or (self.folder / name).is_file()):
            return {}
        path = self.file(name)
        try:
            contents = json.loads(path.read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{path} is not JSON: {error}") from None
        if not isinstance(contents, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return contents

    def size(self, key: str, default: int | None = None) -> int:
        """A whole number from config.json."""
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) is not int or value < 1:
            raise CheckpointError(
                f"{self.name}: {key} in config.json must be a positive integer, not {value!r}"
            )
        return value

    def unsupported(self, what: str, value: Any, known: Sequence[str] = ()) -> CheckpointError:
        choices = f"; supported: {', '.join(known)}" if known else ""
        return CheckpointError(f"{self.name}: {what} {value!r} is not supported{choices}")

    def tensors(self) -> dict[str, tw.Tensor]:
        """Every weight, mapped from its file."""
        if quantised := self.config.get("quantization_config"):
            raise self.unsupported("the quantisation", quantised.get("quant_method"))
        shards = sorted(set(self.settings(_INDEX).get("weight_map", {}).values())) or [_SINGLE]
        tensors: dict[str, tw.Tensor] = {}
        for shard in shards:
            if Path(shard).name != shard:
                raise CheckpointError(f"{self.name}: {_INDEX} names {shard!r}, outside its folder")
            tensors |= nn.load_tensors(self.file(shard), mapped=True)
        return tensors

    def filled(
        self, network: _Network, tensors: Mapping[str, tw.Tensor], device: str | None
    ) -> _Network:
        """`network` with these weights, which keep their dtypes."""
        try:
            network = nn.with_tensors(network, tensors, keep_dtypes=True)
        except tw.InputError as error:
            raise CheckpointError(f"{self.name}: {error}") from None
        if device is not None:
            network = tw.eval(tw.tree.map(lambda x: x.to_device(device), network))
        return network


def _is_path(source: str) -> bool:
    """Whether `source` cannot be a name on the hub, which is `model` or `owner/model`."""
    odd = source.startswith((".", "~", "/")) or "\\" in source or source.count("/") > 1
    return odd or os.path.exists(source)
