"""Activation functions."""

from __future__ import annotations

from tensorweld._core.errors import ShapeError
from tensorweld._graph.node import Node
from tensorweld._ops import Rectify, Sigmoid
from tensorweld._tensor import statistics
from tensorweld._tensor.creation import asarray
from tensorweld._tensor.elementwise import exp, log, stop_gradient
from tensorweld._tensor.immediate import at_once
from tensorweld._tensor.operands import floating, widened
from tensorweld._tensor.tensor import Tensor


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`. Its gradient at 0 is 0."""
    return Tensor(Rectify()(asarray(x)._node))


def crelu(x: Tensor) -> Tensor:
    """`x` clamped to between 0 and 1. Its gradient at both ends is 0."""
    return Tensor(Rectify(1.0)(asarray(x)._node))


def screlu(x: Tensor) -> Tensor:
    """The square of `crelu(x)`."""
    clamped = crelu(x)
    return clamped * clamped


def sqrrelu(x: Tensor) -> Tensor:
    """The square of `relu(x)`."""
    positive = relu(x)
    return positive * positive


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`. It and its gradient are finite however large `x` is."""
    return Tensor(Sigmoid()(asarray(x)._node))


def pairwise_mul(x: Tensor) -> Tensor:
    """The first half of the last axis times its second half."""
    x = asarray(x)
    width = x.shape[-1] if x.ndim else None
    if not isinstance(width, int) or width % 2:
        raise ShapeError(f"pairwise_mul: the last axis of {x._node.type} must have an even size")
    return x[..., : width // 2] * x[..., width // 2 :]


@at_once
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled so that it sums to 1 along `axis`."""
    node = floating(x)
    powers = exp(_lowered(node, axis))
    return (powers / statistics.sum(powers, axis=axis, keepdims=True)).astype(node.dtype)


@at_once
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax(x)`, accurate even where that rounds to 0."""
    node = floating(x)
    lowered = _lowered(node, axis)
    total = statistics.sum(exp(lowered), axis=axis, keepdims=True)
    return (lowered - log(total)).astype(node.dtype)


def _lowered(node: Node, axis: int) -> Tensor:
    """`x` less its maximum, so that `exp` cannot overflow. The shift cancels in every use."""
    x = Tensor(widened(node))
    return x - statistics.max(stop_gradient(x), axis=axis, keepdims=True)
