"""Parsing a header with the gguf package, which is slow to import and trusts what it reads."""

from __future__ import annotations

from typing import Any

import gguf
import numpy as np

from tensorweld.models._checkpoint import CheckpointError
from tensorweld.models._gguf.header import Header, Metadata, Stored

_LONGEST_LIST = 1 << 22  # the reader makes an object of every entry
_TYPES = {int(kind) for kind in gguf.GGMLQuantizationType}


def read_header(path: str) -> Header:
    with open(path, "rb") as file:
        _check_start(path, file.read(8))
    try:
        with np.errstate(over="raise"):
            reader = _Reader(path)
        fields = {key: _value(x) for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from None
    except EOFError:
        raise CheckpointError(f"{path} is cut short or damaged: it ends in its header") from None
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error!s:.200}") from None
    tensors = {name: Stored(path, *place) for name, place in reader.places.items()}
    return Header(Metadata(path, fields), tensors, int(reader.data_offset))


def _check_start(path: str, start: bytes) -> None:
    if not start.startswith(b"GGUF"):
        raise CheckpointError(
            f"{path} is not a GGUF file; give one, or the folder that holds config.json"
        )
    version = int.from_bytes(start[4:], "little")
    if len(start) == 8 and version not in (2, 3):
        what = "big-endian GGUF" if version and not version & 0xFFFF else f"GGUF version {version}"
        raise CheckpointError(f"{path}: {what} is not supported; supported: little-endian 2 and 3")


class _Reader(gguf.GGUFReader):
    """The package's reader goes on past the end of a file, for as long as a damaged count says."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        dtype = np.dtype(dtype).newbyteorder("<")
        if offset + dtype.itemsize * int(count) > len(self.data):
            raise EOFError
        return np.ndarray(int(count), dtype, self.data, offset)  # far faster than a memmap's slice

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        kind = int(raw_type)  # NumPy's integers are slow to compare with an enum
        if kind == gguf.GGUFValueType.ARRAY:
            length = int(self._get(orig_offs + 4, np.uint64)[0])
            if length > _LONGEST_LIST:
                raise ValueError(f"a list in its header claims {length:,} entries")
        return super()._get_field_parts(orig_offs, kind)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Only the header is looked at, so that a fault can be told with its tensor's name."""
        self.places: dict[str, tuple[str, tuple[int, ...], int, int]] = {}
        for field in fields:
            sizes, (number,), (offset,) = (part.tolist() for part in field.parts[3:])
            if number not in _TYPES:
                raise CheckpointError(f"the type number {number} of {field.name} is not supported")
            kind = gguf.GGMLQuantizationType(number)
            block, size = gguf.GGML_QUANT_SIZES[kind]
            if not 0 < len(sizes) <= 4 or 0 in sizes or sizes[0] % block:
                raise ValueError(f"{field.name} is {kind.name} of shape {sizes[::-1]}")
            if field.name in self.places or offset % int(self.alignment):
                raise ValueError(f"{field.name} is out of place")
            size *= int(np.prod(sizes, dtype=object)) // block
            self.places[field.name] = (kind.name, (*sizes[::-1],), int(start_offs) + offset, size)


def _value(field: gguf.ReaderField) -> Any:
    """Some vocabularies hold bytes that are not UTF-8, which `contents` would not get past."""
    parts = [field.parts[index] for index in field.data]
    values: list[Any]
    if field.types[-1] == gguf.GGUFValueType.STRING:
        values = [part.tobytes().decode(errors="replace") for part in parts]
    elif field.types == [gguf.GGUFValueType.FLOAT32]:
        values = [float(str(parts[0][0]))]  # the decimal that was meant
    else:
        values = [part.item() for part in parts]
    return values if field.types[0] == gguf.GGUFValueType.ARRAY else values[0]
