"""The operators that are translated here. Others are expanded as the standard defines them."""

from tensorweld._frontends.onnx.operators import (  # noqa: F401  (they register themselves)
    control,
    elementwise,
    indexing,
    layers,
    quantisation,
    recurrent,
    reductions,
    resizing,
    selecting,
    shapes,
    sliding,
)
from tensorweld._frontends.onnx.operators.table import find, has

__all__ = ["find", "has"]
