"""A loss rewritten for one share of a batch, so that the shares' losses add up to the batch's.

That is possible when samples meet only in sums over the batch, and the loss is affine in those
sums. A share then scales each sum by `total / count`, as if the whole batch were like it, and
weights the result by `count / total`. This covers means, sums and penalties on weights alike.
"""

from __future__ import annotations

from tensorweld import _ops as ops
from tensorweld._builder.inputs import BATCH
from tensorweld._control.callbacks import Callback
from tensorweld._control.calls import Loop
from tensorweld._core import dtypes
from tensorweld._core.dtypes import working_dtype
from tensorweld._core.errors import GraphError
from tensorweld._core.index import Dim, product, substitute, variables
from tensorweld._graph.body import Call, Result, type_text
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered

_AFFINE = (ops.View, ops.Sum, ops.Add, ops.Subtract, ops.Negative, ops.Concat, ops.Pad)


def loss_of_share(loss: Node, total: Node) -> Node:
    """`total` is a float scalar: the number of samples in all the shares."""
    count = ops.cast(ops.Size(BATCH.index)(), total.dtype)
    new: dict[Node, Node] = {}
    summed: set[Node] = set()  # the sums over the batch, and what is computed from them
    for node in ordered([loss]):
        result = node.with_inputs([new[x] for x in node.inputs])
        if isinstance(node.op, Call):
            _check_call(node, node.op, summed)
        elif isinstance(node.op, Result):
            pass
        elif not summed.isdisjoint(node.inputs):
            if _batch_axes(node) or not _is_affine(node, summed):
                raise _refusal(node, "uses a total of the whole batch")
            summed.add(node)
        elif _batch_axes(node):
            if not _keeps_samples_apart(node):
                raise _refusal(node, "depends on the order of the samples, or pairs them up")
        elif any(map(_batch_axes, node.inputs)):
            if not (isinstance(node.op, ops.Sum | ops.Contract) and dtypes.is_float(node.dtype)):
                raise _refusal(node, "combines samples other than by adding up floats")
            result = ops.cast(_scaled(result, ops.divide(total, count)), node.dtype)
            summed.add(node)
        elif isinstance(node.op, ops.Size) and _varies(node.op.size):
            if not isinstance(each := _per_sample(node.op.size), int):
                raise _refusal(node, "is not a multiple of the batch size")
            result = _scaled_size(total, each)
        new[node] = result
    return _scaled(new[loss], ops.divide(count, total))


def _check_call(call: Node, op: Call, summed: set[Node]) -> None:
    """Inside a loop or a branch, samples may not meet at all."""
    if not summed.isdisjoint(call.inputs):
        raise _refusal(call, "uses a total of the whole batch")
    if isinstance(op, Loop) and op.length is not None and _varies(op.length):
        raise _refusal(call, "goes through the samples in order")
    if isinstance(op, Callback) and _sees_several_samples(op):
        raise _refusal(call, "is given many samples at once, where vmap would keep them apart")
    for node in (x for body in op.bodies for x in body.nodes):
        if isinstance(node.op, Call):
            _check_call(node, node.op, summed)
        elif _batch_axes(node):
            if not _keeps_samples_apart(node):
                raise _refusal(node, "depends on the order of the samples, or pairs them up")
        elif any(map(_batch_axes, node.inputs)) or (
            isinstance(node.op, ops.Size) and _varies(node.op.size)
        ):
            raise _refusal(node, "combines or counts samples inside a loop or a branch")


def _sees_several_samples(op: Callback) -> bool:
    own = [x.shape[sum(flags[n] for flags in op.mapped) :] for n, x in enumerate(op.takes)]
    own += [x.shape[len(op.mapped) :] for x in op.gives]
    return any(_varies(size) for shape in own for size in shape)


def _scaled(x: Node, factor: Node) -> Node:
    x = ops.cast(x, working_dtype(x.dtype))
    return ops.multiply(x, ops.broadcast_to(ops.cast(factor, x.dtype), x.shape))


def _scaled_size(total: Node, each: int) -> Node:
    size = ops.cast(total, dtypes.int64)
    return size if each == 1 else ops.multiply(size, ops.full_like(size, each))


def _varies(size: Dim) -> bool:
    return BATCH in variables(size)


def _per_sample(size: Dim) -> Dim | None:
    each = substitute(size, {BATCH: 1})
    return each if size == each * BATCH.index else None


def _batch_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if _varies(size)]


def _is_affine(node: Node, summed: set[Node]) -> bool:
    varying = [x in summed for x in node.inputs]
    if isinstance(node.op, ops.Multiply | ops.Contract):
        return not all(varying)
    if isinstance(node.op, ops.Divide):
        return not varying[1]
    return isinstance(node.op, (*_AFFINE, ops.Cast)) and dtypes.is_float(node.dtype)


def _keeps_samples_apart(node: Node) -> bool:
    op, (axis, *others) = node.op, _batch_axes(node)
    if others or _per_sample(node.shape[axis]) is None or isinstance(op, ops.Iota):
        return False
    if isinstance(op, ops.Slice | ops.Pad | ops.Concat | ops.Running):
        return op.axis != axis
    if isinstance(op, ops.Ordering | ops.Search):
        return not _varies(node.inputs[0].shape[-1])
    if isinstance(op, ops.Windows | ops.Fold):
        return axis not in (op.windows if isinstance(op, ops.Fold) else op).axes
    if isinstance(op, ops.Indexed):
        return not _varies(node.inputs[0].shape[op.shared])
    if isinstance(op, ops.Reshape):
        (source,) = node.inputs
        return product(source.shape[: _batch_axes(source)[0]]) == product(node.shape[:axis])
    return True


def _refusal(node: Node, reason: str) -> GraphError:
    return GraphError(
        f"this loss cannot be shared among ranks: its {node.op.name} ({type_text(node)}) {reason}. "
        "Each sample's loss must depend on that sample and the weights alone"
    )
