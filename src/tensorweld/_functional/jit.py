"""`jit`: trace a function once, and run its compiled code on every later call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from tensorweld._core.dtypes import Array
from tensorweld._core.errors import InputError
from tensorweld._flags import check_flags
from tensorweld._functional import trees
from tensorweld._functional.arguments import (
    STATIC_ADVICE,
    Convention,
    Form,
    Parts,
    ShapeDtypeStruct,
    host_array,
)
from tensorweld._functional.boundary import as_tensor, is_array
from tensorweld._functional.donation import run_donating
from tensorweld._functional.signature import Key, Signature, listed, name_of
from tensorweld._functional.staging import Argument, Staged, common_device, stage
from tensorweld._graph.node import Sizes, Type
from tensorweld._graph.program import Bound
from tensorweld._ops import Constant, Data
from tensorweld._ops.leaves import Resident, stored_as
from tensorweld._runtime import devices, memory
from tensorweld._runtime.executable import Options
from tensorweld._runtime.plan import Plan
from tensorweld._tensor.evaluation import settle
from tensorweld._tensor.tensor import Tensor
from tensorweld._tensor.tracing import ACTIVE, Trace, parameters, refuse_leaked


class _Tail(NamedTuple):
    """A call's last arguments, which were looked at beforehand."""

    tensors: tuple[Tensor, ...]
    arrays: list[Array]
    forms: tuple[Any, ...]
    number: int  # stands for the forms


_HOST = frozenset([np.ndarray, float, int])
_PLAIN = _HOST | {Tensor, _Tail}
_USABLE = 0x101  # NumPy's flags for C order and for alignment
_MOST_PROGRAMS, _MOST_SITES = 256, 4096


class _Site(NamedTuple):
    """A program, made ready for arguments of exactly one form."""

    run: Bound
    results: list[tuple[Type, str | None, bool]]
    layout: trees.Layout
    donated: list[int]
    overwritten: tuple[int, ...]
    updated: frozenset[int]

    def call(self, arrays: list[Array]) -> Any:
        values = self.run(arrays)
        if self.layout is None:
            type_, device, weak = self.results[0]
            return Tensor(stored_as(type_, device, values[0]), weak)
        tensors = [
            Tensor(stored_as(type_, device, value), weak)
            for (type_, device, weak), value in zip(self.results, values, strict=True)
        ]
        return trees.unflatten(self.layout, tensors)


class Jitted:
    """A function that `jit` has wrapped."""

    def __init__(
        self, fun: Callable[..., Any], convention: Convention, options: Options, device: str | None
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._name = fun, name_of(fun, "jit")
        self._title = f"jit({self._name})"
        self._convention, self._options, self._device = convention, options, device
        self._all_traced = not convention.static
        # Neither cache has a lock: threads may at worst compile twice, and a fork cannot hang.
        self._programs: dict[Hashable, Staged] = {}
        self._sites: dict[Hashable, _Site] = {}
        self._tails: dict[Hashable, int] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Every microsecond counts here, so the common cases are written out in line.
        if ACTIVE.get():
            return self._inline(args, kwargs)
        leaves: Sequence[Any]
        if self._all_traced and not kwargs and _PLAIN.issuperset(map(type, args)):
            leaves, structure = args, None
        else:
            leaves, structure = self._convention.signed(args, kwargs)
        arrays: list[Array] = []
        key: list[Any] = [structure]
        for leaf in leaves:
            if type(leaf) is Tensor and type(op := leaf._node.op) is Data:
                arrays.append(op.array)  # checked when it was stored, and out of reach since
                key.append((op.type, op.device, leaf._weak))
            elif type(leaf) is _Tail:
                arrays += leaf.arrays
                key.append(leaf.number)
            elif (
                isinstance(leaf, Tensor)
                and self._evaluated(leaf, leaves, args, kwargs)
                and type(op := leaf._node.op) is Resident
            ):
                arrays.append(op.held)
                key.append((op.type, op.device, leaf._weak))
            elif type(leaf) in _HOST or self._evaluated(leaf, leaves, args, kwargs):
                array, device, weak = host_array(leaf)
                if array.flags.num & _USABLE != _USABLE:
                    array = np.array(array, order="C")
                arrays.append(array)
                key.append(((array.dtype, array.shape), device, weak))
            else:
                return self._inline(args, kwargs)
        try:
            site = self._sites.get(tuple(key))
        except TypeError:  # something static cannot be hashed, which the slow path will explain
            site = None
        if site is None and (site := self._prepare(args, kwargs, key)) is None:
            return self._inline(args, kwargs)
        if not site.donated:
            return site.call(arrays)
        op = array = None  # type: ignore[assignment]  # these references would count as owners
        return run_donating(
            site.call, leaves, arrays, site.donated, site.overwritten, self._title, site.updated
        )

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The kernels that a call with these arguments runs. Nothing is run or donated.

        A `ShapeDtypeStruct` may stand for any tensor.
        """
        arrays: list[Array] = []
        staged, arguments, sizes = self._described(args, kwargs, arrays)
        given = arrays.copy if len(arrays) == len(arguments) else None
        return Plan(staged.executable, sizes, given, staged.titles, staged.rules)

    def _described(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], arrays: list[Array]
    ) -> tuple[Staged, Sequence[Argument], Sizes]:
        """The program for these arguments. Those that have values are added to `arrays`."""
        leaves, parts = self._convention.split(args, kwargs)
        forms: list[Form] = []
        for leaf, title in zip(leaves, self._convention.titles(parts), strict=True):
            if isinstance(leaf, ShapeDtypeStruct):
                forms.append(((leaf.dtype, leaf.shape), None, False))
                continue
            if not is_array(leaf):
                as_tensor(leaf, f"{self._title}: {title}", STATIC_ADVICE)
            array, device, weak = host_array(leaf)
            arrays.append(np.require(array, requirements=["C", "A"]))
            forms.append(((array.dtype, array.shape), device, weak))
        staged, arguments, sizes = self._staged(parts, forms)
        if staged is None:
            raise InputError(
                f"{self._title} closes over a tensor that has no value yet, so it has no plan of "
                "its own; pass that tensor as an argument"
            )
        return staged, arguments, sizes

    def _ending_in(self, *tensors: Tensor) -> Callable[..., Any]:
        """This function of plain arguments, with the last ones given, such as a model's weights.

        Looking at hundreds of those on every call would take longer than a small model does.
        """
        own = tuple(Tensor(x._node, x._weak) for x in tensors)
        settle(own)
        found = [op for x in own if type(op := x._node.op) is Data]
        if len(found) < len(own):
            return lambda *args: self(*args, *own)
        forms = tuple((op.type, op.device, x._weak) for op, x in zip(found, own, strict=True))
        tail = _Tail(
            own, [op.array for op in found], forms, self._tails.setdefault(forms, id(forms))
        )
        return lambda *args: self(*args, tail)

    def clear_cache(self) -> None:
        """Forget every trace, so that the next call sees globals and closures afresh."""
        self._programs.clear()
        self._sites.clear()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        method = functools.partial(self, instance)
        method.plan = functools.partial(self.plan, instance)  # type: ignore[attr-defined]
        return method

    def __repr__(self) -> str:
        return f"<{self._title}>"

    def _tensors(self, leaves: Sequence[Any], parts: Parts) -> list[Tensor]:
        pairs = zip(leaves, self._convention.titles(parts), strict=True)
        return [as_tensor(x, f"{self._title}: {title}", STATIC_ADVICE) for x, title in pairs]

    def _evaluated(
        self, leaf: Any, leaves: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> bool:
        """Whether `leaf` has a value. The first lazy leaf computes them all, in one program."""
        if not isinstance(leaf, Tensor):
            if not is_array(leaf):
                self._tensors(*self._convention.split(args, kwargs))
            return True
        if isinstance(leaf._node.op, Data | Constant):
            return True
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if free := parameters([x._node for x in tensors]):
            refuse_leaked(free)
            return False
        settle(tensors)
        return True

    def _inline(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Become part of the graph that the caller is building."""
        if args and type(args[-1]) is _Tail:
            args = (*args[:-1], *args[-1].tensors)
        leaves, parts = self._convention.split(args, kwargs)
        own = [Tensor(x._node, x._weak) for x in self._tensors(leaves, parts)]
        args, kwargs = self._convention.join(own, parts)
        results, layout = trees.flatten(self._fun(*args, **kwargs))
        tensors = [as_tensor(y, f"{self._title}: a result") for y in results]
        return trees.unflatten(layout, [Tensor(y._node, y._weak) for y in tensors])

    def _prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], key: list[Any]
    ) -> _Site | None:
        forms = key[1:]
        if args and type(tail := args[-1]) is _Tail:
            args, forms = (*args[:-1], *tail.tensors), [*forms[:-1], *tail.forms]
        staged, arguments, sizes = self._staged(self._convention.split(args, kwargs)[1], forms)
        if staged is None:
            return None
        types = [Type(y.dtype, y.type.sized(sizes)) for y in staged.executable.written]
        run, device = staged.executable.bound(sizes), staged.executable.options.device
        sources = [form[1] for form in forms]
        site = _Site(
            memory.crossing(run, device, sources, staged.overwritten, staged.devices),
            list(zip(types, staged.devices, staged.weak, strict=True)),
            staged.layout,
            [position for position, x in enumerate(arguments) if x.donated],
            staged.overwritten,
            staged.updated,
        )
        if len(self._sites) >= _MOST_SITES:
            self._sites.clear()
        self._sites[tuple(key)] = site
        return site

    def _staged(
        self, parts: Parts, forms: Sequence[Form]
    ) -> tuple[Staged | None, Sequence[Argument], Sizes]:
        for name, part in parts:
            try:
                hash(part)
            except TypeError as error:
                raise InputError(
                    f"{self._title}: what is static in {self._convention.signature.title(name)} "
                    f"must be hashable ({error}); use a tuple or a frozen dataclass, or let it "
                    "be traced"
                ) from None
        arguments, sizes = self._convention.describe(parts, forms, self._title)
        device = self._device or common_device([form[1] for form in forms], self._title)
        key = (parts, arguments, device)
        if (staged := self._programs.get(key)) is None:

            def of_leaves(leaves: list[Any]) -> Any:
                args, kwargs = self._convention.join(leaves, parts)
                return self._fun(*args, **kwargs)

            trace, forced = Trace("jit", self._name), self._device is not None
            if staged := stage(trace, of_leaves, arguments, self._options, device, forced):
                for oldest in list(self._programs)[: 1 - _MOST_PROGRAMS]:
                    self._programs.pop(oldest, None)
                    self._sites.clear()
                self._programs[key] = staged
        return staged, arguments, sizes


@overload
def jit(fun: Callable[..., Any], /, **options: Any) -> Jitted: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(  # type: ignore[misc]
    fun: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    dynamic_axes: Mapping[Key, Any] | None = None,
    usual_sizes: Mapping[str, int] | None = None,
    device: str | None = None,
    threads: int | None = None,
    passes: Iterable[Any] = (),
    fast_math: bool = False,
    tune: bool | float = False,
    precision: str = "float32",
    deterministic: bool = False,
    strict_promotion: bool = False,
) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """Compile `fun`, a pure function from trees of tensors, arrays and numbers to such a tree.

    It is traced again when a tree structure, shape, dtype or static argument changes, and not
    when a value does. Inside another transform it is inlined, and its options have no effect.

    Args:
        static_argnums, static_argnames: hashable arguments that `fun` sees as they are.
        donate_argnums, donate_argnames: arguments whose memory the results may take over. Their
            tensors cannot be used afterwards.
        dynamic_axes: axes whose size may change without recompiling, by argument position or
            name, as in `{"x": {0: "batch"}}`. Axes of one name must have one size.
        usual_sizes: what those named sizes mostly are, as in `{"batch": 32}`. The schedule suits
            that size, and serves any other.
        device: where to run. By default, where the arguments are.
        threads: how many cores to use. By default, all that the process may.
        passes: further rules, made with `tensorweld.rewrite`.
        fast_math: allow rewrites that change rounding or special values.
        tune: search for a faster schedule on the first call, and keep it on disk.
            A number gives the seconds that this may take; True is 30.
        precision: "mixed" lets float32 that is read many times be rounded to bfloat16. Sums and
            results stay float32.
        deterministic: on a GPU, add floats in a fixed order, so that every run gives the same bits.
            The CPU always does.
        strict_promotion: raise `DTypeError`, which names the line, where a narrower float becomes
            float64 without an `astype`.
    """
    check_flags(
        "jit", fast_math=fast_math, deterministic=deterministic, strict_promotion=strict_promotion
    )
    place = devices.DEFAULT if device is None else device
    options = Options(
        place,
        threads,
        (*passes,),
        fast_math,
        tune,
        precision=precision,
        deterministic=deterministic,
        strict_promotion=strict_promotion,
    )
    static = listed(static_argnums) + listed(static_argnames)
    donated = listed(donate_argnums) + listed(donate_argnames)

    def decorate(fun: Callable[..., Any]) -> Jitted:
        name_of(fun, "jit")
        sizes = dynamic_axes or {}, usual_sizes or {}
        convention = Convention(Signature(fun), static, donated, *sizes)
        return Jitted(fun, convention, options, device and options.device)

    return decorate if fun is None else decorate(fun)
