"""The parts of neural networks. Each is a composition of primitives, which the compiler fuses."""

from typing import TYPE_CHECKING

from tensorweld._tensor import hints as _hints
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
from tensorweld.nn._attention import KeyValueCache, MultiHeadAttention, attention, rotary
from tensorweld.nn._blocks import BlockMatrix
from tensorweld.nn._classes import one_hot
from tensorweld.nn._convolution import (
    Conv1d,
    Conv2d,
    ConvTranspose1d,
    ConvTranspose2d,
    conv1d,
    conv2d,
    conv_transpose1d,
    conv_transpose2d,
)
from tensorweld.nn._dense import Embedding, Linear, Sequential, embedding, flatten, linear
from tensorweld.nn._dropout import Dropout, dropout
from tensorweld.nn._lookups import SparseTensor, select
from tensorweld.nn._losses import softmax_cross_entropy
from tensorweld.nn._module import Module
from tensorweld.nn._norms import BatchNorm, LayerNorm, RMSNorm, layer_norm, rms_norm
from tensorweld.nn._pointwise_losses import (
    absolute_error,
    huber_loss,
    sigmoid_cross_entropy,
    squared_error,
)
from tensorweld.nn._quantising import quantise
from tensorweld.nn._recurrent import GRU, LSTM
from tensorweld.nn._resampling import (
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
    Upsample1d,
    Upsample2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
    upsample1d,
    upsample2d,
)
from tensorweld.nn._smooth import elu, gelu, leaky_relu, log_sigmoid, silu, softplus
from tensorweld.nn._storage import load, load_tensors, named_tensors, save, with_tensors
from tensorweld.nn._windows import windows

__all__ = [
    "GRU",
    "LSTM",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm",
    "BlockMatrix",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "KeyValueCache",
    "LayerNorm",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "MultiHeadAttention",
    "RMSNorm",
    "Sequential",
    "SparseTensor",
    "Upsample1d",
    "Upsample2d",
    "absolute_error",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "crelu",
    "dropout",
    "elu",
    "embedding",
    "flatten",
    "gelu",
    "huber_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "load",
    "load_tensors",
    "log_sigmoid",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "named_tensors",
    "one_hot",
    "pairwise_mul",
    "quantise",
    "relu",
    "rms_norm",
    "rotary",
    "save",
    "screlu",
    "select",
    "sigmoid",
    "sigmoid_cross_entropy",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "sqrrelu",
    "squared_error",
    "upsample1d",
    "upsample2d",
    "windows",
    "with_tensors",
]

if not TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name):
        raise _hints.missing(__name__, name, __all__)
