"""An optimising tensor-graph compiler."""

from tensorweld._core.errors import (
    DeviceError,
    DTypeError,
    GraphError,
    IndexRangeError,
    InputError,
    RewriteError,
    ShapeError,
    TensorweldError,
    TraceError,
)
from tensorweld._runtime.plan import Plan

__all__ = [
    "DTypeError",
    "DeviceError",
    "GraphError",
    "IndexRangeError",
    "InputError",
    "Plan",
    "RewriteError",
    "ShapeError",
    "TensorweldError",
    "TraceError",
]
