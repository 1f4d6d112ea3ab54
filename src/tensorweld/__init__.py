"""An optimising tensor-graph compiler."""

from tensorweld._core.errors import (
    DeviceError,
    DTypeError,
    GraphError,
    IndexRangeError,
    InputError,
    ShapeError,
    TensorweldError,
    TraceError,
)

__all__ = [
    "DTypeError",
    "DeviceError",
    "GraphError",
    "IndexRangeError",
    "InputError",
    "ShapeError",
    "TensorweldError",
    "TraceError",
]
