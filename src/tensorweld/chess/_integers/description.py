"""The JSON file beside an export, which says all that it takes to evaluate it."""

from __future__ import annotations

import base64
import json
import zlib
from pathlib import Path
from typing import Annotated, Any, Final, Literal

import msgspec
import numpy as np

from .._data.records import Array
from .._errors import ChessError, DataError

FORMAT: Final = "tensorweld network"
VERSION = 1
MOST_BYTES = 64 << 20
NUMBERS: dict[str, Any] = {"i16": np.int16, "i32": np.int32, "i64": np.int64, "f64": np.float64}

Count = Annotated[int, msgspec.Meta(ge=0)]
Size = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Scale = Annotated[float, msgspec.Meta(gt=0)]
FileType = Literal["i8", "i16", "i32", "f32"]
StepType = Literal["i16", "i32", "i64", "f64"]
Op = Literal[
    "accumulate", "product", "load", "add", "subtract", "multiply", "maximum", "minimum", "abs",
    "clamp", "offset", "rescale", "real", "cut", "slice", "concat", "select", "sum",
]  # fmt: skip


class Part(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Stored(Part, frozen=True):
    """A weight in the file. Counted in C order over `dims`, its elements lie `strides` apart."""

    name: str
    offset: Count
    type: FileType
    shape: tuple[Size, ...]
    scale: Scale
    dims: tuple[Size, ...] = ()
    strides: tuple[int, ...] = ()  # in bytes
    places: str = ""  # or else each element's distance from `offset`, packed
    rounded: bool = True
    factoriser: str | None = None  # the weight that was added to it
    factoriser_shape: tuple[Size, ...] = ()
    factors: str = ""  # packed


class Run(Part, frozen=True):
    """Values that the file holds compressed. All offsets count as if it did not."""

    offset: Count
    count: Count
    type: FileType


class Input(Part, frozen=True):
    """A list of up to `slots` active inputs below `size`, or without slots a bucket."""

    name: str
    size: Size
    slots: Count = 0
    side: Literal["stm", "ntm"] | None = None
    features: dict[str, Any] | None = None  # one of the built-in sets
    value: Count | None = None  # or else the instruction that computes it


class Instruction(Part, frozen=True):
    """An operation on a batch of boards. -1 in a shape is the batch."""

    op: str
    type: str
    shape: tuple[int, ...]
    inputs: tuple[Count, ...] = ()
    settings: dict[str, Any] = {}
    data: str = ""  # packed


class Step(Part, frozen=True):
    """`width` numbers for each position, in which `scale` stands for 1. Integers wrap."""

    name: str
    op: Op
    type: StepType
    width: Size
    scale: Scale
    inputs: tuple[str, ...] = ()  # earlier steps; for `accumulate`, a list for each table
    tensors: tuple[str, ...] = ()  # for `accumulate`, the tables and then any biases
    bucket: str | None = None
    low: int | float | None = None
    high: int | float | None = None
    start: Count = 0
    by: int | float = 0
    times: int = 1
    over: Size = 1
    rounding: Literal["down", "zero", "nearest"] | None = None
    bits: Literal[32, 64] = 32


class Description(Part, frozen=True):
    """The last step is the evaluation. If there are none, `obstacle` says why."""

    format: Literal["tensorweld network"]
    version: int
    name: str
    size: Count = 0  # without compression and padding
    sha256: str = ""
    obstacle: str = ""
    fixed: tuple[tuple[Count, str], ...] = ()  # headers: their offsets, and their bytes in hex
    compressed: tuple[Run, ...] = ()
    tensors: tuple[Stored, ...] = ()
    inputs: tuple[Input, ...] = ()
    steps: tuple[Step, ...] = ()
    program: tuple[Instruction, ...] = ()

    def tensor(self, name: str) -> Stored:
        return {x.name: x for x in self.tensors}[name]

    def step(self, name: str) -> Step:
        return {x.name: x for x in self.steps}[name]


def beside(path: Path) -> Path:
    return path.with_suffix(".json")


def packed(array: Array) -> str:
    """Little-endian bytes, compressed by zlib, in base 64."""
    return base64.b64encode(
        zlib.compress(array.astype(array.dtype.newbyteorder("<")).tobytes())
    ).decode()


def unpacked(text: str, dtype: str) -> Array:
    data = zlib.decompressobj().decompress(base64.b64decode(text), 4 * MOST_BYTES)
    return np.frombuffer(data, np.dtype(dtype).newbyteorder("<")).astype(dtype)


def to_json(description: Description) -> bytes:
    """With a line for each tensor, input and step."""

    def text(value: Any) -> bytes:
        return bytes(msgspec.json.format(msgspec.json.encode(value), indent=0))

    def shown(value: Any) -> bytes:
        is_list = isinstance(value, list | tuple)
        return b"[\n  %s\n ]" % b",\n  ".join(map(text, value)) if is_list else text(value)

    pairs = msgspec.to_builtins(description).items()
    return b"{\n%s\n}\n" % b",\n".join(b" %s: %s" % (text(key), shown(x)) for key, x in pairs)


def is_description(path: Path) -> bool:
    """Even a damaged one. A JSON file of the same name may be somebody else's."""
    is_small = path.is_file() and path.stat().st_size <= MOST_BYTES
    return is_small and FORMAT.encode() in path.read_bytes().replace(b"\0", b"")


def read_description(path: Path) -> Description | None:
    if not is_description(path):
        return None
    try:
        found = dict(json.loads(path.read_bytes()))
        if isinstance(version := found.get("version"), int) and version > VERSION:
            raise ChessError(f"{path} has format {version}, not {VERSION}; upgrade tensorweld")
        return msgspec.convert(found, Description)
    except ChessError:
        raise
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError) as error:
        raise DataError(path, f"it is not a network's description: {error}") from None
