"""From protocol buffers to `Graph`s, with a list of all that is not supported."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, defs, helper

from tensorweld import Tensor
from tensorweld._frontends import values
from tensorweld._frontends.onnx import operators
from tensorweld._frontends.onnx.errors import ModelError
from tensorweld._frontends.onnx.files import MissingError, Source, dtype_of
from tensorweld._frontends.onnx.graphs import Graph, Step

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision", "stash_type")
_DEEPEST = 64  # functions and graphs within each other
_MOST_NODES = 1_000_000  # with each call of a function written out

Given = Mapping[str, AttributeProto]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _is_false(x: Tensor | None) -> bool:
    return x is not None and x.dtype == bool and x.size == 1 and not np.asarray(x).any()


def _versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(x.domain): x.version for x in imports}


class Parser:
    def __init__(self, source: Source) -> None:
        self.source, self.missing = source, dict[str, None]()
        self._versions, self._depth, self._nodes = _versions(source.proto.opset_import), 0, 0
        self._functions = {(x.domain, x.name, x.overload): x for x in source.proto.functions}

    def refuse_missing(self) -> None:
        if self.missing:
            raise ModelError(f"tensorweld does not support {', '.join(sorted(self.missing))}")

    def graph(self, graph: GraphProto, given: Given | None = None) -> Graph:
        constants = {x.name: self._tensor(x) for x in graph.initializer}
        constants |= {x.values.name: self._tensor(x) for x in graph.sparse_initializer}
        inputs = [x.name for x in graph.input if x.name not in constants]
        switches = [y for x in graph.node if x.op_type == "Dropout" for y in x.input[2:]]
        if any(x in inputs or (x in constants and not _is_false(constants[x])) for x in switches):
            self.missing["Dropout in training mode"] = None
        return self._graph(inputs, [x.name for x in graph.output], constants, graph.node, given)

    def _tensor(self, tensor: Any) -> Any:
        read: Any = self.source.array if isinstance(tensor, onnx.TensorProto) else self.source.dense
        try:
            return values.constant(read(tensor))
        except MissingError as error:
            self.missing[str(error)] = None
            return None

    def _graph(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        constants: dict[str, Tensor],
        nodes: Sequence[NodeProto],
        given: Given | None,
    ) -> Graph:
        self._depth, self._nodes = self._depth + 1, self._nodes + len(nodes)
        if self._depth > _DEEPEST or self._nodes > _MOST_NODES:
            raise ModelError(
                f"its functions and graphs nest over {_DEEPEST} deep "
                f"or have over {_MOST_NODES:,} nodes"
            )
        steps = [self._step(node, given or {}) for node in nodes]
        self._depth -= 1
        return Graph(inputs, outputs, constants, _in_order(steps, [*inputs, *constants]))

    def _function(self, function: FunctionProto, attributes: Given) -> Graph:
        outer, self._versions = self._versions, self._versions | _versions(function.opset_import)
        given = {**{x.name: x for x in function.attribute_proto}, **attributes}
        graph = self._graph(function.input, function.output, {}, function.node, given)
        self._versions = outer
        return graph

    def _step(self, node: NodeProto, given: Given) -> Step:
        title = f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"
        step = Step(title, _called, [*node.input], [*node.output], {})
        referred = (
            (x.name, given.get(x.ref_attr_name) if x.ref_attr_name else x) for x in node.attribute
        )
        attributes = {name: x for name, x in referred if x is not None}
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return step._replace(function=partial(_called, self._function(function, attributes)))
        try:
            return self._standard(step, node, attributes, given)
        except MissingError as error:
            self.missing[str(error)] = None
            for x in attributes.values():
                if x.HasField("g"):
                    self.graph(x.g, given)
            return step

    def _standard(self, step: Step, node: NodeProto, attributes: Given, given: Given) -> Step:
        name, version = node.op_type, self._versions.get("", 0)
        if _domain(node.domain) or not isinstance(name, str) or not defs.has(name, version):
            raise MissingError(f"{node.domain}.{name}".lstrip("."))
        if version > defs.onnx_opset_version():
            raise MissingError(f"operator set {version} with this version of the onnx package")
        schema: Any = defs.get_schema(name, version)
        _check(step, schema, attributes)
        defaults = {key: x.default_value for key, x in schema.attributes.items()}
        everything = {**{key: x for key, x in defaults.items() if x.type}, **attributes}
        if operator := operators.find(name, schema.since_version):
            settings = {key: self._setting(key, x, given) for key, x in everything.items()}
            settings = operator.accepted(settings, schema.since_version, len(node.output))
            captured = [y for x in settings.values() if isinstance(x, Graph) for y in x.captured]
            return step._replace(function=operator.function, attributes=settings, captured=captured)
        if written := [x for x in schema.context_dependent_function_opset_versions if x <= version]:
            node = _with_attributes(node, attributes)
            define = partial(_definition, schema, max(written), node)
            self._function(define([None] * len(node.input)), everything)  # finds what it needs
            return step._replace(function=partial(_expanded, define, everything, step.outputs))
        if written := [x for x in schema.function_opset_versions if x <= version]:
            body = FunctionProto.FromString(schema.get_function_with_opset_version(max(written)))
            return step._replace(function=partial(_called, self._function(body, everything)))
        raise MissingError(f"{name} of operator set {version}" if operators.has(name) else name)

    def _setting(self, name: str, attribute: AttributeProto, given: Given) -> Any:
        setting = helper.get_attribute_value(attribute)
        if isinstance(setting, GraphProto):
            return self.graph(setting, given)
        if isinstance(setting, onnx.TensorProto | onnx.SparseTensorProto):
            return self._tensor(setting)
        if name in _DTYPE_ATTRIBUTES and isinstance(setting, int):
            return dtype_of(setting) if setting or name == "to" else None
        if attribute.type == AttributeProto.STRINGS:
            return [x.decode(errors="replace") for x in setting]
        return setting.decode(errors="replace") if isinstance(setting, bytes) else setting


def _definition(schema: Any, version: int, node: NodeProto, inputs: Sequence[Any]) -> FunctionProto:
    """The standard's own, which depends on the inputs' types. It is empty where there is none."""
    pairs = zip(node.input, inputs, strict=True)
    types = [_type_of(x).SerializeToString() if name else b"" for name, x in pairs]
    define = schema.get_context_dependent_function_with_opset_version
    try:
        return FunctionProto.FromString(define(version, node.SerializeToString(), types))
    except onnx.shape_inference.InferenceError:
        return FunctionProto()


def _expanded(
    define: Callable[..., FunctionProto], attributes: Given, wanted: Sequence[str], *inputs: Any
) -> tuple[Any, ...]:
    if not (function := define(inputs)).node:
        raise ModelError("the standard does not define it for these inputs")
    parser = Parser(Source(onnx.ModelProto(graph={}, opset_import=function.opset_import)))
    graph = parser._function(function, attributes)
    parser.refuse_missing()
    return _called(graph, *inputs, wanted=wanted)


def _called(graph: Graph, *inputs: Any, wanted: Sequence[str] | None = None) -> tuple[Any, ...]:
    given = dict.fromkeys(graph.inputs) | dict(zip(graph.inputs, inputs, strict=False))
    pairs = [*zip(graph.outputs, graph.outputs if wanted is None else wanted, strict=False)]
    names = [inner for inner, outer in pairs if outer]
    results = dict(zip(names, graph.run(given, names), strict=True))
    return tuple(results.get(inner) for inner, _ in pairs)


def _type_of(x: Tensor | None) -> onnx.TypeProto:
    if x is None:
        return helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _with_attributes(node: NodeProto, attributes: Given) -> NodeProto:
    result = helper.make_node(node.op_type, node.input, node.output)
    for name, attribute in attributes.items():
        result.attribute.append(attribute)
        result.attribute[-1].name = name
    return result


def _check(step: Step, schema: Any, attributes: Given) -> None:
    if not schema.min_input <= len(step.inputs) <= schema.max_input:
        raise ModelError(f"{step.title} cannot have {len(step.inputs)} inputs")
    for formal, name in zip(schema.inputs, step.inputs, strict=False):
        if not name and formal.option == schema.FormalParameterOption.Single:
            raise ModelError(f"{step.title} lacks its input {formal.name}")
    for name, attribute in attributes.items():
        if name not in schema.attributes or int(schema.attributes[name].type) != attribute.type:
            raise ModelError(f"{step.title} cannot have such an attribute {name!r}")
    if lacking := [
        key for key, x in schema.attributes.items() if x.required and key not in attributes
    ]:
        raise ModelError(f"{step.title} lacks its attribute {lacking[0]!r}")


def _in_order(steps: Sequence[Step], given: Sequence[str]) -> list[Step]:
    makers = dict.fromkeys(given, -1)
    for number, step in enumerate(steps):
        for name in filter(None, step.outputs):
            if makers.setdefault(name, number) != number:
                raise ModelError(f"{step.title} makes {name!r}, which exists already")
    before = {n: [makers.get(name, -1) for name in step.read] for n, step in enumerate(steps)}
    if all(maker < n for n, some in before.items() for maker in some):
        return list(steps)
    try:
        return [steps[n] for n in graphlib.TopologicalSorter(before).static_order() if n >= 0]
    except graphlib.CycleError as error:
        raise ModelError(f"{steps[error.args[1][0]].title} depends on its own result") from None
