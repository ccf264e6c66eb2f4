"""Reads an onnx-ir model into the neutral view."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, partial
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir

from fusion_pass.formats.onnx import op as _  # noqa: F401, as it adds the shape rule for our op
from fusion_pass.formats.onnx.proto import inline
from fusion_pass.graph.idioms import join_idioms
from fusion_pass.graph.shapes.inference import assume_attention_runs, infer
from fusion_pass.graph.shapes.rules import Inferred, small
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import DATA_INPUTS, Array, DType, Graph, Node, Value

_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32}


def read_view(model: ir.Model) -> Graph:
    graph = read_shapes(model)
    join_idioms(graph)
    assume_attention_runs(graph)
    return graph


def read_shapes(model: ir.Model) -> Graph:
    """A view with the model's own nodes, and only the sizes that hold in every run."""
    reader = _Reader(model)
    graph = reader.graph(model.graph)
    infer(graph, reader.infer_with_schema)
    return graph


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """An If's then-branch comes first."""
    found: list[ir.Graph] = []
    for attribute in sorted(node.attributes.values(), key=lambda a: a.name != "then_branch"):
        if attribute.type == ir.AttributeType.GRAPH:
            found.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS:
            found += attribute.value
    return found


def live_nodes(
    graph: ir.Graph, also: Iterable[ir.Value] = (), *, data_only: bool = False
) -> set[ir.Node]:
    """The nodes, at any depth, that the outputs need; with `data_only`, for more than a shape."""
    live: set[ir.Node] = set()
    stack = [value.producer() for value in (*graph.outputs, *also)]
    while stack:
        node = stack.pop()
        if node is None or node in live:
            continue
        live.add(node)
        inputs = node.inputs[: DATA_INPUTS.get(node.op_type) if data_only else None]
        stack += [value.producer() for value in inputs if value is not None]
        stack += [value.producer() for body in subgraphs(node) for value in body.outputs]
    return live


def standard_opset(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def tensor_type(value: Value | None, graph: Graph, names: dict[Size, str]) -> onnx.TypeProto:
    """`names` gains the name that each symbolic size is given."""
    if value is None or value.dtype is None:
        return onnx.TypeProto()
    shape = None
    if value.shape is not None:
        sizes = graph.shape(value)
        shape = [
            n if isinstance(n, int) else names.setdefault(n, f"size{len(names)}") for n in sizes
        ]
    return onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(value.dtype), shape)


@cache
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


def _numpy_type(element_type: int | None) -> DType | None:
    try:
        return ir.DataType(element_type).numpy() if element_type else None
    except (TypeError, ValueError):
        return None


class _Reader:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._opset = standard_opset(model)
        self._live = live_nodes(model.graph)
        self._values: dict[ir.Value, Value] = {}

    def graph(self, source: ir.Graph) -> Graph:
        graph = Graph()
        # Before IR version 4 every weight had to be listed as an input. Since then, such a weight
        # is only a default that the caller may override.
        inputs = [v for v in source.inputs if self._model.ir_version > 3 or v.const_value is None]
        graph.inputs = [self._value(value) for value in inputs]
        for weight in source.initializers.values():
            if weight in self._values:
                self._values[weight].has_default = True
            elif weight.const_value is not None:
                _set_constant(self._value(weight), weight.const_value)
        graph.nodes = [self._node(node, graph) for node in source if node in self._live]
        graph.outputs = [self._value(value) for value in source.outputs]
        for value in graph.outputs:
            value.is_output = True
        return graph

    def _value(self, source: ir.Value) -> Value:
        if source not in self._values:
            value = self._values[source] = Value(source.name or "", source)
            if isinstance(source.type, ir.TensorType):
                value.dtype = _numpy_type(source.dtype)
                if source.shape is not None:
                    sizes = (n if isinstance(n, int) else n.value for n in source.shape)
                    value.declared = tuple(
                        None if isinstance(n, int) and n < 0 else n for n in sizes
                    )
        return self._values[source]

    def _node(self, source: ir.Node, graph: Graph) -> Node:
        op = f"{source.domain}.{source.op_type}" if source.domain else source.op_type
        if op == "Scan" and self._opset < 9:
            op = "batched.Scan"  # its inputs have one more axis than in later opsets
        elif not self._is_well_formed(source):
            op = f"malformed.{op}"  # no rule knows this name, so nothing relies on the node
        inputs = [None if value is None else self._value(value) for value in source.inputs]
        outputs = [self._value(value) for value in source.outputs]
        name = source.name or outputs[0].name
        node = Node(op, name, source, graph, inputs, outputs, self._attributes(op, source))
        for value in node.operands:
            value.consumers.append(node)
        for value in outputs:
            value.producer = node
        node.subgraphs = [self.graph(body) for body in subgraphs(source)]
        if op == "Constant":
            for key, attribute in source.attributes.items():
                if key == "value":
                    _set_constant(outputs[0], attribute.value)
                elif key.startswith(("value_int", "value_float")):
                    array = np.array(attribute.value, _CONSTANT_TYPES.get(key, np.int64))
                    _set_constant(outputs[0], ir.tensor(array))
        return node

    def _is_well_formed(self, node: ir.Node) -> bool:
        schema = _schema(node.op_type, self._opset) if not node.domain else None
        if schema is None:
            return True
        required = node.inputs[: schema.min_input]
        if len(required) < schema.min_input or len(node.inputs) > schema.max_input:
            return False
        if node.op_type != "Loop" and None in required:
            return False
        return all(
            int(node.attributes[name].type) == int(cast(int, rule.type))
            if name in node.attributes
            else not rule.required
            for name, rule in schema.attributes.items()
        )

    def _attributes(self, op: str, source: ir.Node) -> dict[str, Any]:
        attributes = {name: attribute.value for name, attribute in source.attributes.items()}
        if op == "Cast":
            attributes["to"] = _numpy_type(attributes.get("to"))
        elif op == "ConstantOfShape" and "value" in attributes:
            attributes["value"] = attributes["value"].numpy()
        elif op == "Concat":
            attributes["skips_empty"] = True
        elif op == "Attention":
            attributes["pads_mask"] = self._opset >= 24
        elif op in ("Softmax", "LogSoftmax") and self._opset < 13:
            attributes = {"axis": 1, "flattens": True} | attributes  # spans all the later axes too
        return attributes

    def infer_with_schema(self, node: Node) -> list[Inferred]:
        """ONNX's own inference for one node, with our symbolic sizes passed through as names."""
        names: dict[Size, str] = {}
        source: ir.Node = node.handle
        try:
            version = self._model.opset_imports[source.domain]
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(source.op_type, version, source.domain),
                ir.serde.serialize_node(source),
                {value.name: tensor_type(value, node.graph, names) for value in node.operands},
                {
                    value.name: onnx.numpy_helper.from_array(value.constant)
                    for value in node.operands
                    if value.constant is not None
                },
            )
        except Exception:  # an unknown op, or one that ONNX rejects in any of its many ways
            return []
        sizes = {name: size for size, name in names.items()}
        results = []
        for value in node.outputs:
            tensor = types.get(value.name, onnx.TypeProto()).tensor_type
            shape = [
                dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param)
                for dim in tensor.shape.dim
            ]
            known = tensor.HasField("shape")
            results.append(Inferred(_numpy_type(tensor.elem_type), shape if known else None))
        return results


def _set_constant(value: Value, tensor: ir.TensorProtocol) -> None:
    value.dtype = _numpy_type(tensor.dtype)
    value.shape = tuple(tensor.shape.numpy())
    value.load = partial(_read, tensor)
    if small(value.shape) and value.dtype is not None and value.dtype != object:
        value.content = np.array(value.load())


def _read(tensor: ir.TensorProtocol) -> Array:
    if isinstance(tensor, ir.ExternalTensor):  # whose location only `inline` can decode
        inline(proto := ir.serde.serialize_tensor(tensor))
        return onnx.numpy_helper.to_array(proto)
    return tensor.numpy()
