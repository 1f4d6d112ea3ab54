"""The lazy tensor."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.errors import DeviceError, DTypeError, InputError, ShapeError, TraceError
from tensorweld._core.index import Index
from tensorweld._runtime import devices
from tensorweld._tensor import dlpack, operators, subscripts, tracing
from tensorweld._tensor.evaluation import materialise
from tensorweld._tensor.hints import AbsentMethods
from tensorweld._tensor.immediate import at_once
from tensorweld._tensor.operands import Lazy, Operand, as_axis, placed, scalar_kind, stored
from tensorweld._tensor.updates import At

API_VERSION = "2024.12"
_API_VERSIONS = (None, "2021.12", "2022.12", "2023.12", API_VERSION)
_OPERANDS = (Lazy, int, float, Index, np.ndarray, np.generic, list, tuple)
_WEAK = (dtypes.float64, dtypes.int64)
_LAZY_ASSIGNMENTS = 8  # more are taken for a loop, which would be slower to compile than to run

_get = at_once(subscripts.get)

Operator = Callable[["Tensor", Operand], "Tensor"]


def _operator(function: operators.Binary, reflected: bool = False) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Tensor:
        if not isinstance(other, _OPERANDS):
            return NotImplemented  # type: ignore[no-any-return]
        node = function(other, self) if reflected else function(self, other)
        weak = self._weak and scalar_kind(other) is not None and node.dtype in _WEAK
        return Tensor(node, weak)

    return method


def _in_place(plain: Callable[[Any, Any], Any]) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Tensor:
        result: Tensor = plain(self, other)
        if self._weak:  # it stands for a Python float, which never changes
            return result
        if result.shape != self.shape:
            raise ShapeError(f"a result {result._node.type} cannot replace {self._node.type}")
        if dtypes.kind(result.dtype) != dtypes.kind(self.dtype):
            raise DTypeError(f"a result {result._node.type} cannot replace {self._node.type}")
        self._node = ops.cast(result._node, self.dtype)
        return self

    return method


def _operators(
    function: operators.Binary, plain: Callable[[Any, Any], Any]
) -> tuple[Operator, Operator, Operator]:
    return _operator(function), _operator(function, reflected=True), _in_place(plain)


def _method(name: str) -> Callable[..., Tensor]:
    """A NumPy-style method. It calls the function of that name, which is built on this class."""

    def method(self: Tensor, axis: Any = None, **options: Any) -> Tensor:
        for unused in ("out", "dtype"):  # np.sum(tensor) and the like pass these as None
            if unused in options and options[unused] is None:
                del options[unused]
        if "ddof" in options:
            options["correction"] = options.pop("ddof")
        result: Tensor = getattr(self.__array_namespace__(), name)(self, axis=axis, **options)
        return result

    method.__name__, method.__doc__ = name, f"See `tensorweld.{name}`."
    return method


class Tensor(Lazy, AbsentMethods):
    """An array whose value is computed when it is first read. Make one with `asarray`.

    Item assignment and `+=` change only the tensor that they are applied to: a slice or any
    other result that was taken from it earlier keeps its value.
    """

    __array_priority__ = 1000  # so that `ndarray + tensor` is a tensor
    __hash__ = None  # type: ignore[assignment]
    _assignments = (0, 0)  # how many have followed each other, and the `id` of the last result

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._node.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes: ints, or symbols for those that are only known at run time."""
        return self._node.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._node.rank

    @property
    def size(self) -> Any:
        """The number of elements, which is symbolic if the shape is."""
        return self._node.type.size

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        """The bytes in all the elements."""
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        """The name of the device that computes and holds it."""
        return self._node.device or devices.DEFAULT

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped."""
        if self.ndim < 2:
            raise ShapeError(f"a matrix transpose needs two axes, but this is {self._node.type}")
        return Tensor(ops.move_axis(self._node, self.ndim - 1, self.ndim - 2))

    @property
    def at(self) -> At[Tensor]:
        """Changed copies, as in JAX: `x.at[key].set(values)` leaves `x` as it is.

        In place of `set` there are `add`, `subtract`, `multiply`, `divide`, `min` and `max`, in
        which every value for a repeated index counts, and `get`. An index out of range raises.
        """
        return At(self._node, Tensor)

    __add__, __radd__, __iadd__ = _operators(operators.add, operator.add)
    __sub__, __rsub__, __isub__ = _operators(operators.subtract, operator.sub)
    __mul__, __rmul__, __imul__ = _operators(operators.multiply, operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(operators.divide, operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(
        operators.floor_divide, operator.floordiv
    )
    __mod__, __rmod__, __imod__ = _operators(operators.remainder, operator.mod)
    __pow__, __rpow__, __ipow__ = _operators(operators.power, operator.pow)
    __matmul__, __rmatmul__, __imatmul__ = _operators(operators.matmul, operator.matmul)
    __and__, __rand__, __iand__ = _operators(operators.bitwise_and, operator.and_)
    __or__, __ror__, __ior__ = _operators(operators.bitwise_or, operator.or_)
    __xor__, __rxor__, __ixor__ = _operators(operators.bitwise_xor, operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(operators.shift_left, operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _operators(operators.shift_right, operator.rshift)
    __lt__, __le__ = _operator(operators.less), _operator(operators.less_equal)
    __gt__, __ge__ = _operator(operators.greater), _operator(operators.greater_equal)
    __eq__ = _operator(operators.equal)  # type: ignore[assignment]
    __ne__ = _operator(operators.not_equal)  # type: ignore[assignment]

    def __divmod__(self, other: Operand, /) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand, /) -> tuple[Tensor, Tensor]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __round__(self, ndigits: int | None = None, /) -> Any:
        return round(self.item(), ndigits)

    def __neg__(self, /) -> Tensor:
        return Tensor(operators.negative(self._node), self._weak)

    def __pos__(self, /) -> Tensor:
        return Tensor(self._node, self._weak)

    def __abs__(self, /) -> Tensor:
        return Tensor(operators.absolute(self._node), self._weak)

    def __invert__(self, /) -> Tensor:
        return Tensor(ops.Not()(self._node))

    def __getitem__(self, key: Any, /) -> Tensor:
        return Tensor(_get(self._node, key))

    def __setitem__(self, key: Any, value: Operand, /) -> None:
        node = subscripts.put(self._node, key, value)
        count, last = self._assignments
        count = count + 1 if last == id(self._node) else 1
        if count > _LAZY_ASSIGNMENTS and subscripts.can_put_now(self._node, value, node):
            node = subscripts.put_now(self._node, key, value)
        self._node, self._assignments = node, (count, id(node))

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("a tensor without axes has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        count = len(self)
        if not tracing.ACTIVE.get() and not tracing.parameters([self._node]):
            materialise([self])  # once, where each row would be a program of its own
        return (self[position] for position in range(count))

    def __contains__(self, value: Operand) -> bool:
        return bool((self == value).any())

    def item(self) -> Any:
        """The only element, as a Python scalar."""
        if self.size != 1 and not isinstance(self.size, Index):
            raise ShapeError(
                f"{self._node.type} is not one number; index it, or reduce it with any, all or sum"
            )
        return materialise([self])[0].item()

    def tolist(self) -> Any:
        """The elements as nested lists of Python scalars."""
        return materialise([self])[0].tolist()

    def __bool__(self, /) -> bool:
        return bool(self.item())

    def __int__(self, /) -> int:
        return int(self.item())

    def __float__(self, /) -> float:
        return float(self.item())

    def __complex__(self, /) -> complex:
        return complex(self.item())

    def __index__(self, /) -> int:
        if self.ndim or not dtypes.is_integer(self.dtype):
            raise DTypeError(f"only an integer without axes is an index, not {self._node.type}")
        return int(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A copy, or with `copy=False` a view that cannot be written to."""
        (array,) = materialise([self])
        if copy is not False:
            return np.array(array, dtype)
        view = np.lib.stride_tricks.as_strided(array.view(f"u{array.itemsize}"), writeable=False)
        return np.asarray(view.view(array.dtype), dtype, copy=False)

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        function, arguments, _ = context or (None, (self,), 0)
        _refuse_cut(getattr(function, "__name__", "function"), arguments, array)
        return array[()] if return_scalar else array

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = getattr(function, "__wrapped__", function)(*args, **kwargs)
        if not function.__name__.endswith("_like"):  # those read only the shape
            _refuse_cut(function.__name__, [*args, *kwargs.values()], result)
        return result

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export a copy: a consumer may ignore the mark that says that memory is read-only."""
        return dlpack.exported(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return dlpack.place(self.device)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in _API_VERSIONS:
            raise ValueError(f"tensorweld has array API {API_VERSION}, not {api_version!r}")
        return sys.modules["tensorweld"]

    def to_device(self, device: str, /, *, stream: Any = None) -> Tensor:
        """The same values on `device`, where everything computed from them will run."""
        if stream is not None:
            raise DeviceError("to_device takes no stream")
        return Tensor(placed(self._node, devices.checked(device)))

    def astype(self, dtype: Any) -> Tensor:
        """See `tensorweld.astype`."""
        return Tensor(ops.cast(self._node, dtypes.as_dtype(dtype)))

    def reshape(self, *shape: Any, order: str = "C") -> Tensor:
        """See `tensorweld.reshape`. The sizes may be given one by one."""
        if order != "C":
            raise ValueError(f"reshape has only row-major order, not {order!r}")
        sizes = shape[0] if len(shape) == 1 else shape
        return self.__array_namespace__().reshape(self, sizes)  # type: ignore[no-any-return]

    def transpose(self, *axes: Any) -> Tensor:
        """See `tensorweld.transpose`. The axes may be given one by one."""
        order = axes[0] if len(axes) == 1 else axes or None
        return self.__array_namespace__().transpose(self, order)  # type: ignore[no-any-return]

    def ravel(self) -> Tensor:
        """The elements along one axis."""
        return self.reshape(self.size)

    flatten = ravel

    def squeeze(self, axis: Any = None) -> Tensor:
        """See `tensorweld.squeeze`."""
        return self.__array_namespace__().squeeze(self, axis)  # type: ignore[no-any-return]

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """The tensor with two axes exchanged."""
        order = list(range(self.ndim))
        first, second = (as_axis("swapaxes", axis, self.ndim) for axis in (axis1, axis2))
        order[first], order[second] = second, first
        return self.transpose(order)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """See `tensorweld.clip`."""
        return self.__array_namespace__().clip(self, min, max)  # type: ignore[no-any-return]

    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_method, ("max", "min", "argmax", "argmin"))
    all, any = map(_method, ("all", "any"))

    def copy(self) -> Tensor:
        """A tensor that later assignments to this one leave alone."""
        return Tensor(self._node, self._weak)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (materialise([self])[0], self._node.device)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        device = "" if self.device == devices.DEFAULT else f", device={self.device!r}"
        try:
            (array,) = materialise([self])
        except TraceError:
            return f"Tensor({self._node.type}{device})"
        shown = array.astype(np.float32) if dtypes.is_bfloat16(self.dtype) else array
        text = np.array2string(shown, separator=", ", prefix="Tensor(")
        shape = f", shape={self.shape}" if not array.size else ""
        return f"Tensor({text}{shape}, dtype={self.dtype}{device})"


def _refuse_cut(name: str, arguments: Iterable[Any], result: Any) -> None:
    """Raise if NumPy has made floats from a traced tensor: their derivative would be lost."""
    if not tracing.ACTIVE.get() or not any(
        isinstance(x, np.ndarray | np.generic)
        and (x.dtype.kind in "fc" or dtypes.is_bfloat16(x.dtype))
        for x in _items([result])
    ):
        return
    nodes = [x._node for x in _items(arguments) if isinstance(x, Tensor)]
    if any(dtypes.is_float(node.dtype) and tracing.parameters([node]) for node in nodes):
        error = tracing.misuse(
            f"NumPy's {name} cannot carry a derivative. Use tensorweld's functions and operators, "
            "or give it np.asarray(tensor) if the result is meant to be a constant"
        )
        raise InputError(*error.args)  # NumPy would swallow a TypeError, and try another way


def _items(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _items(value) if isinstance(value, list | tuple) else [value]


def _restored(array: Array, device: str | None) -> Tensor:
    return Tensor(stored(array, device=device))
