"""The lowest and highest value that each step could take, on any position."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

import numpy as np

from .._data.records import Array
from .._integers.description import NUMBERS, Description, Step

Range = Array  # [2, width] float64
_COLUMNS = 64  # of a large table at a time


def limits_of(step: Step) -> tuple[float, float]:
    if step.type == "f64":
        return -np.inf, np.inf
    info = np.iinfo(NUMBERS[step.type])
    return float(info.min), float(info.max)


def product_limits(step: Step) -> tuple[float, float]:
    """Of the number that `worst_cases` gives: for a rescaling, its product."""
    return (-(2.0**63), 2.0**63 - 1) if step.bits == 64 else limits_of(step)


def worst_cases(description: Description, tensors: Mapping[str, Array]) -> dict[str, Range]:
    """Each list may hold any rows, as many as it has slots, so real positions stay well inside."""
    found: dict[str, Range] = {}
    held: dict[str, Range] = {}
    slots = {x.name: x.slots for x in description.inputs}
    tops: dict[tuple[str, int], Range] = {}
    for step in description.steps:
        own = [tensors[name] for name in step.tensors]
        if step.op == "accumulate":
            keys = [(table, slots[x]) for table, x in zip(step.tensors, step.inputs, strict=False)]
            tops |= {key: _sums(tensors[key[0]], key[1]) for key in keys if key not in tops}
            biases = (x.ravel().astype(np.float64) for x in own[len(keys) :])
            span = reduce(np.add, [*(tops[key] for key in keys), *biases])
        else:
            span = _range(step, [held[name] for name in step.inputs], own)
        found[step.name], (low, high) = span, product_limits(step)
        wraps = (span[0] < low) | (span[1] > high)
        span = np.where(wraps, [[low], [high]], span) / (step.over if step.op == "rescale" else 1)
        whole = np.array([np.floor(span[0]), np.ceil(span[1])])
        held[step.name] = span if step.type == "f64" else whole.clip(*limits_of(step))
    return found


def _sums(table: Array, count: int) -> Range:
    table, parts = table.reshape(len(table), -1), []
    for start in range(0, table.shape[1], _COLUMNS):
        ordered = np.sort(np.array(table[:, start : start + _COLUMNS].T, np.float32, order="C"))
        ends = np.minimum(ordered[:, :count], 0), np.maximum(ordered[:, -count:], 0)
        parts.append([end.sum(axis=1, dtype=np.float64) for end in ends])
    return np.concatenate(parts, axis=1)


def _any_bucket(span: Range, width: int) -> Range:
    return np.array([span[0].reshape(-1, width).min(0), span[1].reshape(-1, width).max(0)])


def _range(step: Step, inputs: list[Range], tensors: list[Array]) -> Range:
    if step.op == "load":
        return _any_bucket(np.array([tensors[0].ravel()] * 2, np.float64), step.width)
    x, y = inputs[0], inputs[-1]
    match step.op:
        case "product":
            matrix = tensors[0].reshape(x.shape[1], -1).astype(np.float64)
            span = x @ np.maximum(matrix, 0) + x[::-1] @ np.minimum(matrix, 0)
            return _any_bucket(span, step.width)
        case "multiply" if step.inputs[0] == step.inputs[1]:
            return _magnitude(x) ** 2
        case "multiply":
            return np.sort((x[:, None] * y).reshape(4, -1), axis=0)[[0, -1]]
        case "add" | "maximum" | "minimum":
            return np.asarray(getattr(np, step.op)(x, y))
        case "subtract":
            return np.asarray(x - y[::-1])
        case "abs":
            return _magnitude(x)
        case "clamp":
            return np.clip(x, step.low, step.high)
        case "offset":
            return x + step.by
        case "rescale":
            return np.sort(x * step.times, axis=0)
        case "real":
            return x / step.by
        case "cut":
            return x * step.by
        case "slice":
            return x[:, step.start : step.start + step.width]
        case "concat":
            return np.concatenate(inputs, axis=1)
        case "sum":
            return np.asarray(x.sum(axis=1, keepdims=True))
    return _any_bucket(x, step.width)


def _magnitude(x: Range) -> Range:
    return np.array([np.maximum(np.maximum(x[0], -x[1]), 0), np.abs(x).max(axis=0)])
