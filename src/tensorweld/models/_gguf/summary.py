"""What a run needs of a header. Parsing one takes seconds, so this is kept in the user's cache."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tensorweld._files import atomic_path, cache_folder, make_cache_folder
from tensorweld.models._checkpoint import optional
from tensorweld.models._gguf.families import family_of
from tensorweld.models._gguf.header import Header, Metadata, Stored
from tensorweld.models._gguf.vocabulary import text_files

_FORMAT = b"tensorweld gguf header 1\n"
_MOST_FILES = 128
_KIND, _PATTERN = "tokenizer.ggml.model", "tokenizer.ggml.pre"


@dataclass
class Summary:
    """A header, with Hugging Face's files in place of its tokeniser's settings."""

    header: Header
    settings: dict[str, dict[str, Any]]
    tokeniser: bytes


def summary_of(path: str) -> Summary:
    place = _folder() / f"{_digest(os.fsencode(os.path.realpath(path)))}.gguf-header"
    if not (summary := _recalled(path, place)):
        summary = _derived(path)
        with contextlib.suppress(OSError):
            _keep(path, summary, place)
    values = summary.header.metadata.values
    if values.get(_KIND) == "gpt2" and _PATTERN not in values:
        warnings.warn(
            f"{path} does not name its pre-tokeniser, so text may be cut into other tokens "
            "than the model was trained on; convert it again",
            stacklevel=2,
        )
    return summary


def kept_tokeniser(contents: bytes) -> Path:
    """A file in the cache with these contents, which every quantisation of a model shares."""
    place = _tokeniser_place(_digest(contents))
    with contextlib.suppress(OSError):
        if place.read_bytes() == contents:
            return place
    _write(place, contents)
    return place


def _derived(path: str) -> Summary:
    optional("gguf")
    from tensorweld.models._gguf.reading import read_header

    header = read_header(path)
    metadata = header.metadata
    if not metadata.get("split.no", int, 0):
        family_of(metadata)  # of a foreign network, this says more than its tokeniser does
    settings, tokeniser = text_files(metadata)
    kept = [x for x in metadata.values if x in (_KIND, _PATTERN) or not x.startswith("tokenizer.")]
    header.metadata = Metadata(path, {key: metadata.values[key] for key in kept})
    return Summary(header, settings, tokeniser)


def _keep(path: str, summary: Summary, place: Path) -> None:
    header = summary.header
    entry = {
        "length": header.length,
        "digest": _header_digest(path, header.length),
        "metadata": header.metadata.values,
        "tensors": {name: stored[1:] for name, stored in header.tensors.items()},
        "settings": summary.settings,
        "tokeniser": kept_tokeniser(summary.tokeniser).stem,
    }
    body = json.dumps(entry).encode()
    _write(place, _seal(body) + body)
    _trim(place.parent)


def _recalled(path: str, place: Path) -> Summary | None:
    """The header's own bytes are compared, since a changed file can keep its size and its date."""
    try:
        contents = place.read_bytes()
        body = contents[len(_seal(b"")) :]
        if not contents.startswith(_seal(body)):
            return None
        entry = json.loads(body)
        tokeniser = _tokeniser_place(entry["tokeniser"]).read_bytes()
    except OSError:
        return None
    if _digest(tokeniser) != entry["tokeniser"]:
        return None
    if _header_digest(path, entry["length"]) != entry["digest"]:
        return None
    with contextlib.suppress(OSError):
        for used in (place, _tokeniser_place(entry["tokeniser"])):
            os.utime(used)
    tensors = {
        name: Stored(path, kind, tuple(shape), offset, size)
        for name, (kind, shape, offset, size) in entry["tensors"].items()
    }
    header = Header(Metadata(path, entry["metadata"]), tensors, entry["length"])
    return Summary(header, entry["settings"], tokeniser)


def _folder() -> Path:
    return cache_folder() / "models"


def _tokeniser_place(digest: str) -> Path:
    return _folder() / f"{digest}.gguf-tokeniser"


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _header_digest(path: str, length: int) -> str:
    with open(path, "rb") as file:
        return _digest(file.read(length))


def _seal(body: bytes) -> bytes:
    return _FORMAT + _digest(_source_digest().encode() + body).encode()


@cache
def _source_digest() -> str:
    """Any change to the code that derives a summary retires those that it made."""
    return _digest(b"".join(x.read_bytes() for x in sorted(Path(__file__).parent.glob("*.py"))))


def _write(place: Path, contents: bytes) -> None:
    make_cache_folder(place.parent)
    with atomic_path(place, durable=False) as draft:  # the digests catch a power cut
        draft.write_bytes(contents)


def _trim(folder: Path) -> None:
    """Remove the least recently used files, and nothing that somebody else put there."""
    files = sorted(folder.glob("[0-9a-f]" * 64 + ".gguf-*"), key=lambda x: -x.stat().st_mtime)
    for file in files[_MOST_FILES:]:
        file.unlink(missing_ok=True)
