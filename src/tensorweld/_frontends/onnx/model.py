"""A loaded ONNX model."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._files import atomic_output
from tensorweld._flags import check_flags
from tensorweld._frontends.arrays import is_float
from tensorweld._frontends.compiling import Options
from tensorweld._frontends.onnx.errors import ModelError
from tensorweld._frontends.onnx.files import MissingError, Source, dtype_of, element_name
from tensorweld._frontends.onnx.parsing import Parser
from tensorweld._frontends.onnx.running import Runner

# Floats that are settings or statistics, by operator: from this input on.
_NOT_LEARNT = {"BatchNormalization": 3, "Clip": 1, "Pad": 1, "Resize": 1, "Range": 0, "OneHot": 1}
_NOT_LEARNT |= {"QuantizeLinear": 1, "DequantizeLinear": 1, "NonMaxSuppression": 2, "Pow": 1}


class Port(NamedTuple):
    """An input or an output, as onnxruntime describes it. A free size is its name, or None."""

    name: str
    type: str
    shape: list[int | str | None] | None


class Model:
    """Get one from `load`. Call `run` on arrays, or the model itself on tensors."""

    def __init__(self, source: Source, options: Options) -> None:
        parser, graph = Parser(source), source.proto.graph
        self._graph, self._options = parser.graph(graph), options
        self._ports: dict[str, Port] = {}
        self._dtypes: dict[str, np.dtype[Any]] = {}
        for info in [*graph.output, *graph.input]:
            try:
                self._describe(info)
            except MissingError as error:
                parser.missing[str(error)] = None
        parser.refuse_missing()
        if undefined := self._graph.captured:
            raise ModelError(f"nothing in it makes the value {undefined[0]!r}")
        self._feedable = [x.name for x in graph.input]  # an initialiser among them is a default
        settings = {
            y for x in graph.node for y in x.input[_NOT_LEARNT.get(x.op_type, len(x.input)) :]
        }
        self._weights = {
            name: x
            for name, x in self._graph.constants.items()
            if x.ndim and is_float(x.dtype) and name not in settings
        }
        self._runners: dict[Hashable, Runner] = {}
        self._skeleton = source.skeleton()

    def _describe(self, info: onnx.ValueInfoProto) -> None:
        kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
        if kind not in (None, "tensor_type"):
            raise MissingError(f"an input or output of {kind.replace('_', ' ')}")
        if tensor.elem_type:
            self._dtypes[info.name] = dtype_of(tensor.elem_type)
        shape = [
            x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
            for x in tensor.shape.dim
        ]
        name = f"tensor({element_name(tensor.elem_type)})"
        self._ports[info.name] = Port(info.name, name, shape if tensor.HasField("shape") else None)

    def get_inputs(self) -> list[Port]:
        """The inputs that must be given, each with a `name`, a `type` and a `shape`."""
        return [self._ports[name] for name in self._graph.inputs]

    def get_outputs(self) -> list[Port]:
        """The outputs, each with a `name`, a `type` and a `shape`."""
        return [self._ports[name] for name in self._graph.outputs]

    @property
    def weights(self) -> dict[str, Tensor]:
        """The float initialisers to be learnt, by name: no scalars, settings or statistics."""
        return {name: x.copy() for name, x in self._weights.items()}

    def with_weights(self, weights: Mapping[str, Any]) -> Model:
        """The model with other values for some of its `weights`. They may be traced."""
        result = copy.copy(self)
        result._weights, result._runners = dict(self._weights), {}
        for name, given in weights.items():
            if name not in self._weights:
                raise tw.InputError(f"the model has no weight {name!r}")
            old, new = self._weights[name], tw.asarray(given)
            if (new.dtype, new.shape) != (old.dtype, old.shape):
                raise tw.InputError(
                    f"the weight {name!r} is {old.dtype} {old.shape}, not {new.dtype} {new.shape}"
                )
            result._weights[name] = new
        return result

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, with its present weights, as one ONNX file."""
        tensors = {**self._graph.constants, **self._weights}
        if (size := sum(x.nbytes for x in tensors.values()) + len(self._skeleton)) >= 2**31 - 2**20:
            raise ModelError(f"an ONNX file holds under 2 GiB, and this model has {size:,} bytes")
        proto = onnx.ModelProto.FromString(self._skeleton)
        for name, x in tensors.items():
            proto.graph.initializer.append(numpy_helper.from_array(np.asarray(x), name))
        with atomic_output(path) as file:
            file.write(proto.SerializeToString())

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """The output as a tensor, or a tuple of several. Inputs go by position or by name."""
        names = self._graph.inputs
        if len(inputs) > len(names) or not named.keys().isdisjoint(names[: len(inputs)]):
            raise tw.InputError(f"the model takes each of {', '.join(map(repr, names))} once")
        given = self._complete(dict(zip(names, inputs, strict=False)) | named)
        tensors = {name: tw.asarray(self._typed(name, x)) for name, x in given.items()}
        results = self._translated(self._graph.outputs, tensors)
        return results[0] if len(results) == 1 else tuple(results)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[np.ndarray]:
        """The named outputs, or with None all of them, for a dict of arrays."""
        feeds = self._arrays(input_feed)
        return self._runner(output_names, feeds)(feeds)

    def plan(self, input_feed: Mapping[str, Any]) -> tw.Plan:
        """The kernels that `run` uses for these inputs."""
        feeds = self._arrays(input_feed)
        return self._runner(None, feeds).plan(feeds)

    def _translated(self, outputs: Sequence[str], inputs: dict[str, Tensor]) -> list[Tensor]:
        results = self._graph.run(self._weights | inputs, outputs)
        for name, y in zip(outputs, results, strict=True):
            if not isinstance(y, Tensor) or y.dtype != self._dtypes.get(name, y.dtype):
                found = getattr(y, "dtype", "no tensor")
                raise ModelError(
                    f"the output {name!r} should be {self._ports[name].type}, but is {found}"
                )
        return [y.copy() for y in results]

    def _runner(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, np.ndarray]
    ) -> Runner:
        outputs = tuple(output_names or self._graph.outputs)
        key = outputs, *((name, x.dtype) for name, x in feeds.items())
        if key not in self._runners:
            if stray := [name for name in outputs if name not in self._graph.outputs]:
                raise tw.InputError(
                    f"the model has no output {stray[0]!r}, but {[*self._graph.outputs]}"
                )
            self._runners[key] = Runner(partial(self._translated, outputs), self._options)
        return self._runners[key]

    def _arrays(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        typed = {name: self._typed(name, x) for name, x in self._complete(feeds).items()}
        arrays = {name: np.require(x, requirements=["C", "A", "E"]) for name, x in typed.items()}
        return {
            name: np.asarray(x.view("u1") != 0) if x.dtype == bool else x
            for name, x in arrays.items()
        }

    def _complete(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        names = self._graph.inputs
        if not isinstance(feeds, Mapping):
            raise tw.InputError(f"the inputs must be a dict with the keys {names}")
        if stray := [name for name in feeds if name not in self._feedable]:
            raise tw.InputError(f"the model has no input {stray[0]!r}, but {names}")
        if lacking := [name for name in names if name not in feeds]:
            raise tw.InputError(f"the model also needs the inputs {lacking}")
        return {name: feeds[name] for name in self._feedable if name in feeds}

    def _typed(self, name: str, x: Any) -> Any:
        dtype, shape = self._dtypes.get(name), self._ports[name].shape
        if not isinstance(x, np.ndarray | Tensor):
            plain = not hasattr(x, "dtype")
            x = tw.asarray(x)
            if plain and dtype is not None and (is_float(dtype) or not is_float(x.dtype)):
                x = tw.asarray(x.tolist(), dtype=dtype)
        if dtype is not None and x.dtype != dtype:
            raise tw.DTypeError(f"the input {name!r} must be {dtype}, not {x.dtype}")
        pairs = zip(shape or (), x.shape, strict=False)
        differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
        if shape is not None and (differs or len(shape) != x.ndim):
            raise tw.ShapeError(f"the input {name!r} must have shape {shape}, not {x.shape}")
        return x


def load(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    /,
    *,
    device: str = "cpu",
    threads: int | None = None,
    fast_math: bool = False,
    tune: bool | float = False,
    precision: str = "float32",
    deterministic: bool = False,
) -> Model:
    """Read a model, or raise `ModelError` with all that is not supported.

    The options are `jit`'s, and hold for `run`.
    """
    check_flags("load", fast_math=fast_math, deterministic=deterministic)
    options = Options(
        device, threads, (), fast_math, tune, precision=precision, deterministic=deterministic
    )
    try:
        return Model(Source(model), options)
    except ModelError as error:
        subject = model if isinstance(model, str | os.PathLike) else "the model"
        raise ModelError(f"cannot load {subject}: {error}") from None
