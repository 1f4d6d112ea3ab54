"""The parts of neural networks. Each is a composition of primitives, which the compiler fuses."""

from tensorweld.nn._activations import (
    crelu,
    log_softmax,
    pairwise_mul,
    relu,
    screlu,
    sigmoid,
    softmax,
    sqrrelu,
)
from tensorweld.nn._lookups import SparseTensor, select
from tensorweld.nn._losses import softmax_cross_entropy

__all__ = [
    "SparseTensor",
    "crelu",
    "log_softmax",
    "pairwise_mul",
    "relu",
    "screlu",
    "select",
    "sigmoid",
    "softmax",
    "softmax_cross_entropy",
    "sqrrelu",
]
