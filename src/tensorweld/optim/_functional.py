"""Optimisers as pure functions of modules and other trees."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tensorweld._core import dtypes
from tensorweld._core.dtypes import working_dtype
from tensorweld._core.errors import DTypeError, InputError, ShapeError
from tensorweld._core.index import Shape
from tensorweld._flags import check_flags
from tensorweld._functional import trees
from tensorweld._functional.derivatives import value_and_grad
from tensorweld._graph.node import Node
from tensorweld._tensor.creation import asarray, zeros
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._module import leaf_names, trainable
from tensorweld.optim._base import Optimiser, Tensors, checked_rate
from tensorweld.optim._driver import Gradient, advanced, check_names, to_apply

_Tree = TypeVar("_Tree")


class State(NamedTuple):
    """What an optimiser carries between steps, as in `state.slots["momentum"]["0.weight"]`."""

    steps: Tensor
    slots: dict[str, dict[str, Tensor]]


class Weights:
    """A tree's leaves, and the positions of those that are trained, by name."""

    def __init__(self, tree: Any) -> None:
        found, self.layout = trees.flatten(tree)
        self.leaves = [asarray(leaf) for leaf in found]
        described = zip(leaf_names(self.layout), self.leaves, trainable(tree), strict=True)
        self.trained = {
            name: position
            for position, (name, leaf, wanted) in enumerate(described)
            if wanted and dtypes.is_float(leaf.dtype)
        }

    def holding(self, weights: dict[str, Tensor]) -> Any:
        leaves = list(self.leaves)
        for name, weight in weights.items():
            leaves[self.trained[name]] = weight
        return trees.unflatten(self.layout, leaves)

    def named(self) -> dict[str, Tensor]:
        return {name: self.leaves[position] for name, position in self.trained.items()}

    def differentiate(
        self, loss: Callable[..., Any], args: Sequence[Any], has_aux: bool
    ) -> tuple[Any, dict[str, Node]]:
        """The value of `loss` and its gradients. What it assigns to other leaves is kept."""

        def of_trained(trained: dict[str, Tensor]) -> tuple[Any, Any]:
            model = self.holding(trained)
            result = loss(model, *args)
            return result[0] if has_aux else result, (result, trees.flatten(model)[0])

        (_, (value, leaves)), gradients = value_and_grad(of_trained, has_aux=True)(self.named())
        if len(leaves) != len(self.leaves):
            raise InputError("optim.step: the loss added tensors to the model, or took some away")
        trained = set(self.trained.values())
        self.leaves = [self.leaves[n] if n in trained else asarray(x) for n, x in enumerate(leaves)]
        return value, {name: gradient._node for name, gradient in gradients.items()}

    def advance(
        self,
        optimiser: Optimiser,
        gradients: Mapping[str, Gradient],
        state: State,
        lr: float | Tensor | None,
    ) -> tuple[Any, State]:
        """The next tree and state."""
        named = self.named()
        _check_state(optimiser, named, state)
        lr = optimiser.lr if lr is None else lr
        if not (isinstance(lr, Tensor) and lr.ndim == 0):
            checked_rate(lr)
        steps, rate = state.steps + 1, asarray(lr, dtype=dtypes.float64)

        def scalars(own: Optimiser, _: dtypes.DType) -> Tensors:
            xp = rate.__array_namespace__()
            numbers = own.scalars(xp, steps.astype(dtypes.float64), rate * own.lr_scale)
            return {key: asarray(number) for key, number in numbers.items()}

        old = {
            name: [x._node, *(asarray(state.slots[slot][name])._node for slot in optimiser.slots)]
            for name, x in named.items()
        }
        new = advanced(optimiser, old, gradients, scalars)
        weights, *slots = (
            {name: Tensor(nodes[n]) for name, nodes in new.items()}
            for n in range(1 + len(optimiser.slots))
        )
        return self.holding(weights), State(steps, dict(zip(optimiser.slots, slots, strict=True)))


def init(optimiser: Optimiser, weights: Any) -> State:
    """The state before the first step. Buffers, frozen modules and integers are not trained."""
    named = Weights(weights).named()
    if not named:
        raise InputError(f"this {type(weights).__name__} has no floating tensors to train")
    check_names(optimiser, named)
    shapes = _slot_shapes(optimiser, named)
    slots = {
        slot: {
            name: zeros(shapes[name], dtype=working_dtype(x.dtype), device=x._node.device)
            for name, x in named.items()
        }
        for slot in optimiser.slots
    }
    return State(zeros((), dtype=dtypes.int32), slots)


def update(
    optimiser: Optimiser,
    weights: _Tree,
    gradients: Any,
    state: State,
    lr: float | Tensor | None = None,
) -> tuple[_Tree, State]:
    """The next weights and state, given `gradients` in a tree like `weights`."""
    own = Weights(weights)
    given = trees.matching(own.layout, gradients, "optim.update: the gradients")
    named = {name: asarray(given[position]) for name, position in own.trained.items()}
    _check_shapes("gradient", named, {name: x.shape for name, x in own.named().items()})
    if sparse := [name for name in named if optimiser.for_tensor(name).sparse]:
        raise InputError(
            f"the sparse update of {sparse[0]!r} needs optim.step, which sees the rows that the "
            "loss looks up; a gradient does not show them"
        )
    return own.advance(optimiser, {name: Gradient(x._node) for name, x in named.items()}, state, lr)


def step(
    optimiser: Optimiser,
    loss: Callable[..., Any],
    weights: _Tree,
    state: State,
    *args: Any,
    lr: float | Tensor | None = None,
    has_aux: bool = False,
) -> tuple[Any, _Tree, State]:
    """One step down `loss(weights, *args)`: its value, and the next weights and state.

    What a module assigns to its buffers during the call, such as batch statistics, is kept.
    With `has_aux`, `loss` returns a pair whose first item is the loss, and the value is that pair.
    """
    check_flags("optim.step", has_aux=has_aux)
    own = Weights(weights)
    value, whole = own.differentiate(loss, args, has_aux)
    gradients = {name: to_apply(optimiser, name, x) for name, x in whole.items()}
    return value, *own.advance(optimiser, gradients, state, lr)


def _check_state(optimiser: Optimiser, weights: Tensors, state: State) -> None:
    if not isinstance(state, State):
        raise DTypeError(f"the state must come from optim.init, not be a {type(state).__name__}")
    if set(state.slots) != set(optimiser.slots):
        raise InputError(
            f"the state holds {list(state.slots)}, but {type(optimiser).__name__} needs "
            f"{list(optimiser.slots)}"
        )
    shapes = _slot_shapes(optimiser, weights)
    for slot, tensors in state.slots.items():
        _check_shapes(slot, tensors, shapes)


def _slot_shapes(optimiser: Optimiser, weights: Tensors) -> dict[str, Shape]:
    return {name: optimiser.for_tensor(name)._slot_shape(x.shape) for name, x in weights.items()}


def _check_shapes(kind: str, tensors: Tensors, shapes: Mapping[str, Shape]) -> None:
    for name, shape in shapes.items():
        if name not in tensors:
            raise InputError(f"the state lacks the {kind} of {name!r}; call optim.init again")
        if tensors[name].shape != shape:
            raise ShapeError(f"the {kind} of {name!r} has shape {tensors[name].shape}, not {shape}")
