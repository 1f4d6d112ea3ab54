"""A GGUF file, or the parts of a split one, behind the interface of a Hugging Face checkpoint."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld.models._checkpoint import Checkpoint, CheckpointError
from tensorweld.models._gguf.blocks import QUANTISED
from tensorweld.models._gguf.families import ROTARY_TENSORS, family_of
from tensorweld.models._gguf.header import Header, Stored
from tensorweld.models._gguf.summary import Summary, kept_tokeniser, summary_of
from tensorweld.models._gguf.weights import Array, check_tensors, numbers, weight
from tensorweld.models._quantised import kept

_HEADS = {"q": "num_attention_heads", "k": "num_key_value_heads", "v": "num_key_value_heads"}


def checkpoint_type(source: str | os.PathLike[str]) -> type[Checkpoint]:
    """Any file is taken for GGUF, since Ollama's and the hub's caches drop the suffix."""
    named = os.fspath(source).lower().endswith(".gguf") and not os.path.isdir(source)
    return GgufCheckpoint if named or os.path.isfile(source) else Checkpoint


class GgufCheckpoint(Checkpoint):
    def __init__(
        self, source: str | os.PathLike[str], families: Sequence[str], quantise: str | None = None
    ) -> None:
        self.name = os.fspath(source)
        if quantise is not None:
            raise tw.InputError(
                f"{self.name}: a GGUF file runs in the types that it has, and cannot be quantised; "
                "leave that option out, or give the Hugging Face checkpoint"
            )
        self._summary = _checked(self.name)
        self._spare_folder: tempfile.TemporaryDirectory[str] | None = None
        metadata = self._summary.header.metadata
        self._stored = _all_parts(self._summary.header)
        self._family = family_of(metadata)
        architecture = metadata.get("general.architecture", str)
        if self._family.model_type not in families:
            raise self.unsupported("the architecture", architecture, families)
        self.config = self._family.config(metadata.under(architecture), self._stored)
        for name in ROTARY_TENSORS:
            self._stored.pop(name, None)
        if "attn_qkv" not in self._family.inner:
            self._separate_projections()
        self._names = {name: self._renamed(name) for name in self._stored}

    def _renamed(self, name: str) -> str:
        if not (new := self._family.renamed(name)):
            raise self.unsupported("the tensor", name)
        return new

    def _rows_of(self, projection: str) -> int:
        return int(self.config[_HEADS[projection]] * self.config["head_dim"])

    def _check_rows(self, name: str, stored: Stored, rows: int) -> None:
        if stored.shape[0] != rows:
            raise CheckpointError(f"{self.name}: {name} has {stored.shape[0]} rows, not {rows}")

    def _separate_projections(self) -> None:
        """Some converters stack the queries', keys' and values' matrices."""
        for name in [name for name in self._stored if ".attn_qkv." in name]:
            stacked, start = self._stored.pop(name), 0
            self._check_rows(name, stacked, sum(map(self._rows_of, "qkv")))
            for projection in "qkv":
                stop = start + self._rows_of(projection)
                self._stored[name.replace("qkv", projection)] = stacked.rows(start, stop)
                start = stop

    def _locate(self, name: str) -> Path | None:
        if name != "tokenizer.json" or not self._summary.tokeniser:
            return None
        try:
            return kept_tokeniser(self._summary.tokeniser)
        except OSError:  # the cache cannot be written
            self._spare_folder = self._spare_folder or tempfile.TemporaryDirectory()
            path = Path(self._spare_folder.name, name)
            path.write_bytes(self._summary.tokeniser)
            return path

    def fetch(self, *names: str) -> None:
        """Everything is in the file."""

    def file(self, name: str) -> Path:
        if path := self._locate(name):
            return path
        raise CheckpointError(
            f"{self.name} has no {'tokeniser' if name == 'tokenizer.json' else name}"
        )

    def settings(self, name: str, required: bool = False) -> dict[str, Any]:
        files = self._summary.settings | {"config.json": self.config}
        return dict(files[name]) if name in files else super().settings(name, required)

    def tensors(self, transposed: Callable[[str], bool] = lambda _: False) -> dict[str, Any]:
        """Every weight, with matrices as `[outputs, inputs]`, which is how GGUF has them all."""
        blocks = [n for n, x in self._stored.items() if x.kind in QUANTISED and len(x.shape) == 2]
        files = sorted({Path(stored.path) for stored in self._stored.values()})
        found = kept(files, "gguf", lambda: {name: self._weight(name) for name in blocks})
        return {new: found.get(name) or self._weight(name) for name, new in self._names.items()}

    def _weight(self, name: str) -> Any:
        stored = self._stored[name]
        if self._family.shifted and name.endswith("norm.weight"):
            return tw.asarray(numbers(stored) - 1)
        return weight(stored, self._order(name, stored))

    def _order(self, name: str, stored: Stored) -> Array | None:
        """Where the converter has put each row, if it has moved them."""
        if not (self._family.interleaved and (rotated := re.search(r"\.attn_([qk])\.", name))):
            return None
        self._check_rows(name, stored, self._rows_of(rotated[1]))
        if (width := self.config["head_dim"]) % 2:
            raise self.unsupported("the odd head width", width)
        return np.arange(stored.shape[0]).reshape(-1, width // 2, 2).swapaxes(1, 2).ravel()


def _checked(path: str) -> Summary:
    if not os.path.isfile(path):
        raise CheckpointError(f"{path} is not a file; a GGUF file has to be downloaded first")
    try:
        summary = summary_of(path)
        check_tensors(summary.header)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}") from None
    return summary


def _all_parts(first: Header) -> dict[str, Stored]:
    """The tensors of a file, and of the others that were split off it."""
    path, split = first.metadata.name, first.metadata.under("split")
    tensors, count = dict(first.tensors), split.get("count", int, 1)
    if count < 2:
        return tensors
    if number := split.get("no", int, 0):
        raise CheckpointError(f"{path} is part {number + 1} of {count}; give the first")
    stem, mark, suffix = path.rpartition(f"-00001-of-{count:05}")
    if not mark:
        raise CheckpointError(
            f"{path} is the first of {count} parts, so its name must end in "
            f"-00001-of-{count:05}.gguf"
        )
    for number in range(1, count):
        other = f"{stem}-{number + 1:05}-of-{count:05}{suffix}"
        if not os.path.isfile(other):
            raise CheckpointError(f"{path} is the first of {count} parts, and {other} is missing")
        part = _checked(other).header
        if part.metadata.raw("split.no") != number or tensors.keys() & part.tensors.keys():
            raise CheckpointError(f"{other} is not part {number + 1} of {path}")
        tensors |= part.tensors
    return tensors
