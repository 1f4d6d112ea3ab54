"""Translating one node of torch's graph, and finding out whether that can be done."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import getitem
from typing import Any

import torch
from torch import fx

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends.compiling import placeholder
from tensorweld._frontends.torch import operators
from tensorweld._frontends.torch.memory import DTYPES, is_dense, obstacle, order_of
from tensorweld._frontends.torch.symbols import hint

SCALARS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def example(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_view(node: fx.Node) -> bool:
    if node.target is getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))


def _operator(node: fx.Node) -> operators.Operator | None:
    return operators.find(str(node.target))


def _order(node: fx.Node) -> list[int]:
    """Of an argument whose memory is addressed, which must then be all that there is."""
    base = source = node.args[0]
    while is_view(base):
        base = base.args[0]
    # Where an argument starts in its memory may change from call to call.
    offset = dict(zip((x.name for x in node.target._schema.arguments), node.args, strict=False))
    is_absolute = (offset | node.kwargs).get("storage_offset") is not None
    if not is_dense(example(source)) or (is_absolute and base.op == "placeholder"):
        raise operators.LackingError("of a part of some memory")
    return order_of(example(source))


def is_random(node: fx.Node) -> bool:
    return bool((found := _operator(node)) and "key" in found.keywords)


def translated(node: fx.Node, values: Mapping[fx.Node, Any], key: Callable[[], Tensor]) -> Any:
    """A tensor, or a list of them in which some may be None."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is getitem:
        return args[0][args[1]]
    found, wanted = _operator(node), example(node)
    assert found, "a trial has been made"
    several = isinstance(wanted, tuple | list)
    dtypes = [None if y is None else DTYPES[y.dtype] for y in (wanted if several else [wanted])]
    positional, named = _bound(node.target._schema, args, kwargs, found)
    if "dtype" in found.keywords:
        named["dtype"] = dtypes[0]
    if "key" in found.keywords:
        named["key"] = key()
    if "common" in found.keywords:
        named["common"] = DTYPES[torch.result_type(*map(_promoting, node.args[:2]))]
    if "order" in found.keywords:
        named["order"] = _order(node)
    result = found.function(*positional, **named)
    results = [
        None if y is None or dtype is None else y.astype(dtype)
        for y, dtype in zip(result if several else [result], dtypes, strict=True)
    ]
    for y, theirs in zip(results, wanted if several else [wanted], strict=True):
        if y is not None and y.ndim != theirs.dim():  # a `squeeze` of a size that data decides
            raise tw.ShapeError(f"{node.target} gives {y.ndim} axes, and not {theirs.dim()}")
    return results if several else results[0]


def _promoting(operand: Any) -> Any:
    x = example(operand) if isinstance(operand, fx.Node) else operand
    return {torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(x), x)


def _bound(
    schema: Any, args: Any, kwargs: Mapping[str, Any], found: operators.Operator
) -> tuple[list[Any], dict[str, Any]]:
    """With torch's defaults, and without the keywords that do not bear on values."""
    positional, named = [*args], {}
    for each in schema.arguments[len(args) :]:
        value = kwargs.get(each.name, each.default_value)
        if not each.kwarg_only:
            positional.append(value)
        elif each.name in found.keywords:
            named[each.name] = value
        elif each.name not in operators.IMMATERIAL and value != each.default_value:
            raise operators.LackingError(f"with {each.name}")
    return positional, named


def lacking(node: fx.Node) -> str:
    """What to call the node if it cannot be translated. A trial at the traced sizes decides."""
    name = str(getattr(node.target, "overloadpacket", getattr(node.target, "__name__", node.name)))
    if not _operator(node):
        return name
    wanted = example(node)
    wanted = [*wanted] if isinstance(wanted, tuple | list) else [wanted]
    for x in [*map(example, node.all_input_nodes), *wanted]:
        if isinstance(x, torch.Tensor) and (reason := obstacle(x)):
            return f"{name} {reason}"
    try:
        values = {x: _stand_in(example(x)) for x in node.all_input_nodes}
        result = translated(node, values, lambda: tw.random.key(0))
    except operators.LackingError as error:
        return f"{name} {error}"
    except tw.TensorweldError as error:
        return f"{name} with these arguments ({error})"
    for y, theirs in zip(result if isinstance(result, list) else [result], wanted, strict=True):
        if y is not None and y.shape != tuple(map(hint, theirs.shape)):
            return f"{name} with a result of shape {[*theirs.shape]}"
    return ""


def _stand_in(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return placeholder(DTYPES[x.dtype], tuple(map(hint, x.shape)))
    if isinstance(x, torch.SymFloat | float):
        return placeholder(tw.float64, (), weak=True)
    if isinstance(x, torch.SymInt) or type(x) is int:
        return hint(x)
    raise operators.LackingError(f"of a {type(x).__name__}")
