"""Optimisers as pure functions of modules and other trees."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tensorweld._core import dtypes
from tensorweld._core.dtypes import working_dtype
from tensorweld._core.errors import DTypeError, InputError, ShapeError
from tensorweld._flags import check_flags
from tensorweld._functional import trees
from tensorweld._functional.derivatives import value_and_grad
from tensorweld._tensor.creation import asarray, zeros, zeros_like
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._module import leaf_names, trainable
from tensorweld.optim._base import Optimiser, is_amount, updated
from tensorweld.optim._clipping import clip_by_global_norm

_Tree = TypeVar("_Tree")


class State(NamedTuple):
    """What an optimiser carries between steps, as in `state.slots["momentum"]["0.weight"]`."""

    steps: Tensor
    slots: dict[str, dict[str, Tensor]]


class _Weights:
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


def init(optimiser: Optimiser, weights: Any) -> State:
    """The state before the first step. Buffers, frozen modules and integers are not trained."""
    named = _Weights(weights).named()
    if not named:
        raise InputError(f"this {type(weights).__name__} has no floating tensors to train")
    if unknown := [name for name in optimiser.per_tensor if name not in named]:
        raise InputError(f"per_tensor names {unknown}, but the trainable weights are {list(named)}")
    if any(optimiser.for_tensor(name).sparse for name in named):
        raise InputError("sparse updates need a Trainer, which sees the rows that a batch names")
    slots = {
        slot: {name: zeros_like(x, dtype=working_dtype(x.dtype)) for name, x in named.items()}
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
    own = _Weights(weights)
    given = trees.matching(own.layout, gradients, "optim.update: the gradients")
    named = {name: asarray(given[position]) for name, position in own.trained.items()}
    return _advance(optimiser, own, named, state, lr)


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
    before = _Weights(weights)

    def of_trained(trained: dict[str, Tensor]) -> tuple[Any, Any]:
        model = before.holding(trained)
        result = loss(model, *args)
        return result[0] if has_aux else result, (result, trees.flatten(model)[0])

    (_, (value, leaves)), gradients = value_and_grad(of_trained, has_aux=True)(before.named())
    if len(leaves) != len(before.leaves):
        raise InputError("optim.step: the loss added tensors to the model, or took some away")
    trained = set(before.trained.values())
    before.leaves = [before.leaves[n] if n in trained else leaf for n, leaf in enumerate(leaves)]
    return value, *_advance(optimiser, before, gradients, state, lr)


def _advance(
    optimiser: Optimiser,
    weights: _Weights,
    gradients: dict[str, Tensor],
    state: State,
    lr: float | Tensor | None,
) -> tuple[Any, State]:
    named = weights.named()
    _check(optimiser, named, gradients, state)
    lr = optimiser.lr if lr is None else lr
    if not (lr.ndim == 0 if isinstance(lr, Tensor) else is_amount(lr)):
        raise InputError(f"the learning rate must be one finite number, 0 or more, not {lr!r}")
    if optimiser.clip_norm is not None:
        gradients = clip_by_global_norm(gradients, optimiser.clip_norm)
    steps, rate = state.steps + 1, asarray(lr, dtype=dtypes.float64)
    slots: dict[str, dict[str, Tensor]] = {slot: {} for slot in optimiser.slots}
    for name, weight in named.items():
        own, xp = optimiser.for_tensor(name), rate.__array_namespace__()
        numbers = own.scalars(xp, steps.astype(dtypes.float64), rate * own.lr_scale)
        scalars = {key: asarray(number) for key, number in numbers.items()}
        old = {slot: asarray(state.slots[slot][name]) for slot in slots}
        named[name], new = updated(own, weight, gradients[name], old, scalars)
        for slot, tensors in slots.items():
            tensors[name] = new[slot]
    return weights.holding(named), State(steps, slots)


def _check(
    optimiser: Optimiser, weights: dict[str, Tensor], gradients: dict[str, Tensor], state: State
) -> None:
    if not isinstance(state, State):
        raise DTypeError(f"the state must come from optim.init, not be a {type(state).__name__}")
    if set(state.slots) != set(optimiser.slots):
        raise InputError(
            f"the state holds {list(state.slots)}, but {type(optimiser).__name__} needs "
            f"{list(optimiser.slots)}"
        )
    for kind, tensors in {"gradient": gradients, **state.slots}.items():
        for name, weight in weights.items():
            if name not in tensors:
                raise InputError(f"the state lacks the {kind} of {name!r}; call optim.init again")
            if tensors[name].shape != weight.shape:
                raise ShapeError(
                    f"the {kind} of {name!r} has shape {tensors[name].shape}, not {weight.shape}"
                )
