"""A checkpoint's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import tensorweld as tw
from tensorweld import nn
from tensorweld._errors import MissingPackageError
from tensorweld.models._quantised import KINDS, kept, rounded

_Network = TypeVar("_Network", bound=nn.Module)

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class CheckpointError(tw.TensorweldError, ValueError):
    """A checkpoint cannot be found, is damaged, or holds a network that is not supported."""


class _Unknown(Exception):
    """The cache knows nothing of a file, and the hub cannot be reached."""


def optional(package: str) -> ModuleType:
    """Import a package of the `models` extra."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingPackageError(
            f"this needs {package.partition('.')[0]}: pip install 'tensorweld[models]'"
        ) from error


class Checkpoint:
    """Weights are fetched last, so that an unsupported network is refused before they are."""

    def __init__(
        self, source: str | os.PathLike[str], families: Sequence[str], quantise: str | None = None
    ) -> None:
        if quantise not in (None, *KINDS):
            raise tw.InputError(f"quantise must be 'int8', 'int4' or None, not {quantise!r}")
        self.name, self._quantise = os.fspath(source), quantise
        self._remote = not Path(source).is_dir()
        if self._remote and (not isinstance(source, str) or _is_path(source)):
            raise CheckpointError(f"{source} is not a folder; give the one that holds config.json")
        self._revision: str | None = None
        self._unreachable: str | None = None  # why the hub could not be asked
        if self._remote:  # all files come from the commit that the first one does
            self._revision = self.file("config.json").parent.name
        self.config = self.settings("config.json", required=True)
        if (family := self.config.get("model_type")) not in families:
            raise self.unsupported("the architecture", family, families)

    def _locate(self, name: str) -> Path | None:
        """The hub is asked only about files of which its cache knows nothing."""
        if not self._remote:
            return path if (path := Path(self.name, name)).is_file() else None
        hub, errors = optional("huggingface_hub"), optional("huggingface_hub.errors")
        try:
            found = hub.try_to_load_from_cache(self.name, name, revision=self._revision)
            if found is None and not self._unreachable:
                found = hub.hf_hub_download(self.name, name, revision=self._revision)
        except errors.LocalEntryNotFoundError as error:
            response = getattr(error.__cause__, "response", None)
            if self._revision and getattr(response, "status_code", None) == 404:
                return None  # a mirror may not say that it is the file which is absent
            found, self._unreachable = None, _first_line(error.__cause__ or error)
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the hub's client has no common base for its errors
            raise self._not_fetched(name, _first_line(error)) from error
        if found is None:
            raise _Unknown(self._unreachable)
        return Path(found) if isinstance(found, str) else None  # or the mark of an absent file

    def _not_fetched(self, name: str, reason: object) -> CheckpointError:
        return CheckpointError(
            f"{self.name} is not a folder, and its {name} could not be fetched from Hugging Face: "
            f"{reason}"
        )

    def fetch(self, *names: str) -> None:
        """Cache those of these files that exist, for a later use without the network."""
        for name in names:
            with contextlib.suppress(_Unknown):
                self._locate(name)

    def find(self, name: str) -> Path | None:
        """The path of a file that the checkpoint may lack."""
        try:
            return self._locate(name)
        except _Unknown as reason:
            warnings.warn(
                f"{self.name} is taken to have no {name}: none is cached, and Hugging Face could "
                f"not be asked ({reason})",
                stacklevel=2,
            )
            return None

    def file(self, name: str) -> Path:
        """The path of a file that the checkpoint must have."""
        try:
            path = self._locate(name)
        except _Unknown as reason:
            raise self._not_fetched(name, reason) from None
        if path is None:
            raise CheckpointError(f"{self.name} has no {name}")
        return path

    def settings(self, name: str, required: bool = False) -> dict[str, Any]:
        """The contents of a JSON file. One that is absent and not required is empty."""
        if not (path := self.file(name) if required else self.find(name)):
            return {}
        try:
            contents = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not JSON: {error}") from None
        if not isinstance(contents, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return contents

    def size(self, key: str, default: int | None = None, most: float = 1 << 24) -> int:
        """A whole number from config.json."""
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) is not int or value < 1:
            raise CheckpointError(
                f"{self.name}: {key} in config.json must be a positive integer, not {value!r}"
            )
        if value > most:
            raise CheckpointError(f"{self.name}: {key} in config.json may be at most {most:,}")
        return value

    def epsilon(self, key: str, default: float) -> float:
        """What a norm adds to the variance, which may be nothing."""
        return 0.0 if self.config.get(key) == 0 else self.number(self.config, key, default)

    def number(self, settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
        """A positive number from config.json, or from a part of it."""
        value = settings.get(key, default)
        if (
            not isinstance(value, int | float)
            or isinstance(value, bool)
            or not 0 < value < math.inf
        ):
            raise CheckpointError(
                f"{self.name}: {key} in config.json must be a positive number, not {value!r}"
            )
        return value

    def unsupported(self, what: str, value: Any, known: Sequence[str] = ()) -> CheckpointError:
        choices = f"; supported: {', '.join(known)}" if known else ""
        return CheckpointError(f"{self.name}: {what} {value!r} is not supported{choices}")

    def tensors(self, transposed: Callable[[str], bool] = lambda _: False) -> dict[str, Any]:
        """Every weight, mapped from its file. Matrices may be `nn.BlockMatrix`.

        Args:
            transposed: whether the matrix of this name is stored as `[inputs, outputs]`.
        """
        if stored := self.config.get("quantization_config"):
            method = stored.get("quant_method") if isinstance(stored, dict) else stored
            raise self.unsupported("the quantisation", method)
        files, tensors = [self.file(shard) for shard in self._shards()], dict[str, Any]()
        for file in files:
            tensors |= nn.load_tensors(file, mapped=True)
        matrices = {n: x.T if transposed(n) else x for n, x in tensors.items() if x.ndim == 2}
        if not self._quantise:
            return tensors | matrices
        # Tables of tokens or positions lose most by 4 bits.
        tables = [self.config.get(x) for x in ("vocab_size", "n_positions")]
        kinds = {n: "int8" if len(x) in tables else self._quantise for n, x in matrices.items()}
        recipe = f"{self._quantise} {self.config['model_type']}"
        return tensors | kept(
            files, recipe, lambda: {name: rounded(x, kinds[name]) for name, x in matrices.items()}
        )

    def _shards(self) -> list[str]:
        """A whole file comes first: saving one over shards can leave their index behind."""
        try:
            if self._locate(_SINGLE) or not self._locate(_INDEX):
                return [_SINGLE]
        except _Unknown:  # without the hub, only a cached index can help
            if not self.find(_INDEX):
                return [_SINGLE]
        places = self.settings(_INDEX).get("weight_map")
        if not places or not isinstance(places, dict):
            raise CheckpointError(f"{self.name}: {_INDEX} has no weight_map")
        for shard in places.values():
            if not isinstance(shard, str) or Path(shard).name != shard:
                raise CheckpointError(f"{self.name}: {_INDEX} names {shard!r}, outside its folder")
        return sorted(set(places.values()))

    def filled(self, network: _Network, tensors: Mapping[str, Any], device: str | None) -> _Network:
        """`network` with these weights, which keep their dtypes."""
        blocks = {name: x for name, x in tensors.items() if isinstance(x, nn.BlockMatrix)}
        blanks = {shape: tw.zeros(shape) for shape in {x.shape for x in blocks.values()}}
        plain = {**tensors, **{name: blanks[x.shape] for name, x in blocks.items()}}
        try:
            network = nn.with_tensors(network, plain, keep_dtypes=True)
        except tw.InputError as error:
            raise CheckpointError(f"{self.name}: {error}") from None
        if blocks:
            leaves = [blocks.get(name, x) for name, x in nn.named_tensors(network).items()]
            network = tw.tree.unflatten(tw.tree.structure(network), leaves)
        if device is not None:
            network = tw.eval(tw.tree.map(lambda x: x.to_device(device), network))
        return network


def tied(tensors: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """With one tensor under all of `names`, of which a file may keep any."""
    stored = [tensors[name] for name in names if name in tensors]
    return dict.fromkeys(names, stored[0]) | tensors if stored else tensors


def check_logits(name: str, logits: Any) -> None:
    if not math.isfinite(logits.max()):
        raise CheckpointError(f"{name} gives logits that are not finite")


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).splitlines()), type(error).__name__)


def _is_path(source: str) -> bool:
    """Whether `source` cannot be a name on the hub, which is `model` or `owner/model`."""
    odd = source.startswith((".", "~", "/")) or "\\" in source or source.count("/") > 1
    return odd or os.path.exists(source)
