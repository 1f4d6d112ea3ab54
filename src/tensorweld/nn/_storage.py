"""Trees of tensors as safetensors files."""

from __future__ import annotations

import json
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import DTypeError, InputError
from tensorweld._files import atomic_path, open_replaceable
from tensorweld._flags import check_flags
from tensorweld._functional import trees
from tensorweld._tensor.creation import asarray
from tensorweld._tensor.evaluation import materialise
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._module import leaf_names

_Tree = TypeVar("_Tree")

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_MOST_NAMED = 8
_METADATA = "__metadata__"


def named_tensors(tree: Any) -> dict[str, Tensor]:
    """The leaves of a module or any other tree, by their paths, as in `"layers.0.weight"`."""
    leaves, layout = trees.flatten(tree)
    return dict(zip(leaf_names(layout), map(asarray, leaves), strict=True))


def with_tensors(like: _Tree, tensors: Mapping[str, Any], *, keep_dtypes: bool = False) -> _Tree:
    """A tree like `like` that holds `tensors`, which are named as by `named_tensors`.

    Each takes the dtype and the device of the leaf that it replaces; with `keep_dtypes`, only the
    device. A tensor that is missing, extra or misshapen raises `InputError`. The count of
    batches that torch keeps beside running statistics is passed over.
    """
    check_flags("nn.with_tensors", keep_dtypes=keep_dtypes)
    wanted = named_tensors(like)
    statistics = (name for name in wanted if name.rpartition(".")[2] == "running_mean")
    counts = {name.removesuffix("running_mean") + "num_batches_tracked" for name in statistics}
    given = {n: asarray(x) for n, x in tensors.items() if n in wanted or n not in counts}
    pairs = [(name, given[name], old) for name, old in wanted.items() if name in given]
    faults = {
        "missing": [repr(name) for name in wanted if name not in given],
        "unexpected": [repr(name) for name in given if name not in wanted],
        "wrong shape": [
            f"{name!r} is {new.shape}, not {old.shape}"
            for name, new, old in pairs
            if new.shape != old.shape
        ],
        "wrong dtype": [
            f"{name!r} is {new.dtype}, not {old.dtype}"
            for name, new, old in pairs
            if dtypes.kind(new.dtype) != dtypes.kind(old.dtype)
        ],
    }
    if any(faults.values()):
        found = "; ".join(f"{kind}: {_listed(names)}" for kind, names in faults.items() if names)
        raise InputError(f"the tensors do not fit this {type(like).__name__}; {found}")
    leaves = [
        asarray(new, dtype=None if keep_dtypes else old.dtype, device=old._node.device)
        for _, new, old in pairs
    ]
    return trees.unflatten(trees.flatten(like)[1], leaves)  # type: ignore[no-any-return]


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def save(
    tree: Any, path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None
) -> None:
    """Write the `named_tensors` of `tree` as safetensors.

    An older file is replaced at once, and only by one that loads.
    """
    from safetensors import SafetensorError, safe_open
    from safetensors.numpy import save_file

    tensors, notes = named_tensors(tree), dict(metadata or {})
    if _METADATA in tensors:
        raise InputError(f"cannot write {path}: safetensors reserves the name {_METADATA!r}")
    for text in (*tensors, *notes, *notes.values()):
        if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
            raise InputError(
                f"cannot write {path}: names and metadata must be text that UTF-8 can hold, "
                f"not {reprlib.repr(text)}"
            )
    values = (np.asarray(array, order="C") for array in materialise(list(tensors.values())))
    arrays = dict(zip(tensors, values, strict=True))
    try:
        with atomic_path(path) as draft:
            save_file(arrays, draft, notes or None)
            # Some versions write what they refuse to read, such as a header that is too long.
            with safe_open(os.fspath(draft), "numpy"):
                pass
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    except OSError as error:
        if error.strerror:
            error.strerror = f"cannot write it: {error.strerror}"
        raise


def load(like: _Tree, path: str | os.PathLike[str], *, keep_dtypes: bool = False) -> _Tree:
    """A tree like `like` with the tensors of a safetensors file. See `with_tensors`."""
    check_flags("nn.load", keep_dtypes=keep_dtypes)
    tensors = load_tensors(path)
    try:
        return with_tensors(like, tensors, keep_dtypes=keep_dtypes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def load_tensors(path: str | os.PathLike[str], *, mapped: bool = False) -> dict[str, Tensor]:
    """The tensors of a safetensors file, by name.

    With `mapped` they are read from the file as they are used, and share the system's cache of
    it. Nothing may then write into the file while they live; `save` does not.
    """
    check_flags("nn.load_tensors", mapped=mapped)
    from safetensors import SafetensorError, safe_open

    with open_replaceable(path) as file:
        try:
            # The library checks the file, but it can only copy tensors out of it.
            with safe_open(os.fspath(path), "numpy"):
                length = int.from_bytes(file.read(8), "little")
        except SafetensorError as error:
            raise InputError(f"{path} is not a whole safetensors file: {error}") from None
        header = json.loads(file.read(length))
        contents = np.asarray(np.memmap(file, np.uint8, "r"))[8 + length :]
    header.pop(_METADATA, None)
    tensors = {}
    for name, entry in header.items():
        array = _viewed(contents, entry, f"{path}: tensor {name!r}")
        tensors[name] = holding(array) if mapped else asarray(array)
    return tensors


def holding(array: Array) -> Tensor:
    """A tensor in the memory of `array` if it can be. Nothing may write there again."""
    return asarray(array) if array.dtype == dtypes.bool_ else Tensor(ops.data(array))


def _viewed(contents: Array, entry: Mapping[str, Any], subject: str) -> Array:
    if entry["dtype"] not in _DTYPES:
        raise DTypeError(f"{subject} has the dtype {entry['dtype']}, which tensorweld lacks")
    start, stop = entry["data_offsets"]
    dtype = dtypes.as_dtype(_DTYPES[entry["dtype"]])
    return contents[start:stop].view(dtype).reshape(entry["shape"])
