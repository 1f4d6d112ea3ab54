"""Reading a model, and the tensors in it and beside it."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper, numpy_helper

from tensorweld._frontends.onnx.errors import ModelError

_ELEMENTS = "BOOL FLOAT DOUBLE FLOAT16 BFLOAT16 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
_SUPPORTED = frozenset(map(TensorProto.DataType.Value, _ELEMENTS.split()))
_LARGEST_FILE = 2**31  # of any protocol buffer
_MOST_SPARSE = 2**30  # elements, all of which are stored


class MissingError(ModelError):
    """One thing that is not supported. Loading goes on, to list them all."""


def element_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if known else f"number {code}"


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in _SUPPORTED:
        raise MissingError(f"the element type {element_name(code)}")
    return helper.tensor_dtype_to_np_dtype(code)


def _copy_fields(source: Message, target: Message, *but: str) -> None:
    kept = {field.name: value for field, value in source.ListFields() if field.name not in but}
    try:
        target.MergeFrom(type(source)(**kept))
    except UnicodeDecodeError:
        raise ModelError("it is damaged: one of its names is not UTF-8") from None


def _tensors_in(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and not isinstance(message, onnx.ValueInfoProto):
            for inner in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(inner)


class Source:
    """A model from a path, bytes or a `ModelProto`, which is left as it is."""

    def __init__(self, given: Any) -> None:
        self.path = Path(given) if isinstance(given, str | os.PathLike) else None
        self._digests: dict[Path, str] = {}
        if isinstance(given, onnx.ModelProto):
            self.proto = given
        elif self.path or isinstance(given, bytes):
            self.proto = self._parsed(given)
        else:
            raise ModelError(
                f"a model is a path, bytes or a ModelProto, not {type(given).__name__}"
            )
        for part, present in [
            ("graph", self.proto.HasField("graph")),
            ("operator set", self.proto.opset_import),
        ]:
            if not present:
                raise ModelError(f"it has no {part}, so it is cut short or is no ONNX model")

    def _parsed(self, given: Any) -> onnx.ModelProto:
        if self.path and self.path.stat().st_size >= _LARGEST_FILE:
            raise ModelError("it is no ONNX model, which is under 2 GiB without its external data")
        content = self.path.read_bytes() if self.path else given
        if content.startswith(b"version https://git-lfs"):
            raise ModelError("it is a Git LFS pointer; fetch the model with `git lfs pull`")
        try:
            return onnx.ModelProto.FromString(content)
        except DecodeError as error:
            raise ModelError(f"it is damaged, cut short or no ONNX model ({error})") from None

    def skeleton(self) -> bytes:
        """The model without its graph's initialisers, and with all other tensors inside it."""
        result = onnx.ModelProto()
        _copy_fields(self.proto, result, "graph")
        _copy_fields(self.proto.graph, result.graph, "initializer", "sparse_initializer")
        for tensor in _tensors_in(result):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(self.array(tensor), tensor.name))
        return result.SerializeToString()

    def array(self, tensor: TensorProto) -> np.ndarray:
        dtype = dtype_of(tensor.data_type)
        if any(size < 0 for size in tensor.dims):
            raise ModelError(f"the tensor {tensor.name!r} has the shape {[*tensor.dims]}")
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            return numpy_helper.to_array(tensor)
        except ModelError:
            raise
        except ValueError as error:
            raise ModelError(f"the tensor {tensor.name!r} is damaged ({error})") from None

    def dense(self, sparse: onnx.SparseTensorProto) -> np.ndarray:
        values, places, name = (
            self.array(sparse.values),
            self.array(sparse.indices),
            sparse.values.name,
        )
        if not 0 <= math.prod(sparse.dims) <= _MOST_SPARSE:
            raise MissingError(f"a sparse tensor of shape {[*sparse.dims]}")
        try:
            result = np.zeros(sparse.dims, values.dtype)
            if places.ndim == 2:
                places = np.ravel_multi_index(tuple(places.T), result.shape)
            result.reshape(-1)[places] = values
        except (ValueError, IndexError) as error:
            raise ModelError(f"the sparse tensor {name!r} is damaged ({error})") from None
        return result

    def _external(self, tensor: TensorProto, dtype: np.dtype[Any]) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file, count = self._beside(tensor.name, entries.get("location", "")), math.prod(tensor.dims)
        offset, length = int(entries.get("offset", 0)), count * dtype.itemsize
        if offset < 0 or int(entries.get("length", length)) != length:
            raise ModelError(
                f"the tensor {tensor.name!r} has {length:,} bytes, but its external data is said "
                f"to be {entries.get('length')} from byte {offset}"
            )
        if (size := file.stat().st_size) < offset + length:
            raise ModelError(
                f"{entries['location']} is cut short: it has {size:,} bytes, and the tensor "
                f"{tensor.name!r} ends at {offset + length:,}"
            )
        if "checksum" in entries and entries["checksum"].lower() != self._digest(file):
            raise ModelError(f"{entries['location']} is damaged: it does not match its checksum")
        return np.fromfile(file, dtype, count, offset=offset).reshape(tensor.dims)

    def _digest(self, file: Path) -> str:
        if file not in self._digests:
            with file.open("rb") as opened:
                self._digests[file] = hashlib.file_digest(opened, "sha1").hexdigest()
        return self._digests[file]

    def _beside(self, name: str, location: str) -> Path:
        if not self.path:
            raise ModelError(
                f"the tensor {name!r} is in another file, so load the model by its path"
            )
        named = Path(os.path.abspath(self.path.parent / location))
        file = Path(os.path.realpath(named))
        # In a download cache, the model and its data are both links into one other folder.
        folders = Path(os.path.realpath(self.path.parent)), Path(os.path.realpath(self.path)).parent
        is_named_inside = named.is_relative_to(os.path.abspath(self.path.parent))
        if os.path.isabs(location) or not (
            is_named_inside and any(map(file.is_relative_to, folders))
        ):
            raise ModelError(f"the external data {location!r} is outside the model's folder")
        if not file.is_file():
            raise ModelError(f"the external data {location!r} is not beside the model")
        return file
