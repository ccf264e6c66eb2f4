"""Reads an ov.Model into the neutral view."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from fusion_pass.formats.openvino.package import OvModel, OvNode, Port, ov
from fusion_pass.formats.openvino.types import dimensions, numpy_type, to_array
from fusion_pass.formats.openvino.view.ops import reading
from fusion_pass.formats.openvino.view.shape_rules import infer_openvino
from fusion_pass.formats.openvino.view.stock import STOCK_SDPA, spelled_out
from fusion_pass.formats.openvino.walk import bodies, inner_name, interface_names
from fusion_pass.graph.idioms import join_idioms
from fusion_pass.graph.shapes.inference import infer
from fusion_pass.graph.shapes.rules import small
from fusion_pass.graph.view import HALVES, Array, DType, Graph, Node, Value, is_float

Labels = Mapping[str, Sequence[str | None]]  # for each input, the names of its axes


def read_view(model: OvModel, labels: Labels | None = None) -> Graph:
    """The nodes' names must be unique. IR does not name axes, but an ONNX source does."""
    graph = _Reader().graph(model)
    for value, port in zip(graph.outputs, model.outputs, strict=True):
        value.name = interface_names(port)[0]
    for value, port in zip(graph.inputs, model.inputs, strict=True):
        value.name, *value.aliases = interface_names(port)
        names = (labels or {}).get(value.name, ())
        if value.declared is not None and len(names) == len(value.declared):
            pairs = zip(value.declared, names, strict=True)
            value.declared = tuple(name if size is None else size for size, name in pairs)
    infer(graph, infer_openvino)
    join_idioms(graph)
    return graph


class _Reader:
    def __init__(self) -> None:
        self._values: dict[Port, Value] = {}

    def graph(self, model: OvModel) -> Graph:
        graph = Graph(inputs=[self._value(node.output(0)) for node in model.get_parameters()])
        for source in model.get_ordered_ops():
            if isinstance(source, ov.op.Parameter | ov.op.Result):
                continue
            if stored := stored_constant(source):
                _set_constant(self._value(source.output(0)), stored)
                continue
            node = self._node(source, graph)
            for part in spelled_out(node) if node.op == STOCK_SDPA else [node]:
                graph.nodes.append(part)
                for value in part.operands:
                    value.consumers.append(part)
                for value in part.outputs:
                    value.producer = part
        graph.outputs = [self._value(node.input_value(0)) for node in model.get_results()]
        for value in graph.outputs:
            value.is_output = True
        return graph

    def _value(self, port: Port) -> Value:
        if port not in self._values:
            value = Value(inner_name(port), port, numpy_type(port.get_element_type()))
            value.declared, value.is_declared_right = dimensions(port), True
            self._values[port] = value
        return self._values[port]

    def _node(self, source: OvNode, graph: Graph) -> Node:
        found, given = reading(source), source.input_values()
        order = range(len(given)) if found.inputs is None else found.inputs
        inputs = [None if index is None else self._value(given[index]) for index in order]
        outputs = [self._value(port) for port in source.outputs()]
        name, subgraphs = source.get_friendly_name(), [self.graph(x) for x in bodies(source)]
        node = Node(found.op, name, source, graph, inputs, outputs, found.attributes, subgraphs)
        node.kind = source.get_type_name()
        return node


def stored_constant(node: OvNode) -> OvNode | None:
    """The Constant that a node is, or that it widens from 16 bits, as compressed weights are."""
    if node.get_type_name() == "Convert" and is_float(numpy_type(node.get_element_type())):
        is_compressed = numpy_type(node.get_input_element_type(0)) in HALVES
        node = node.input_value(0).get_node() if is_compressed else node
    return node if isinstance(node, ov.op.Constant) else None


def _set_constant(value: Value, constant: OvNode) -> None:
    value.shape = tuple(constant.get_output_shape(0))
    if value.dtype is not None:
        value.load = partial(_load, constant, value.dtype)
        value.content = np.array(value.load()) if small(value.shape) else None


def _load(constant: OvNode, dtype: DType) -> Array:
    return to_array(constant).astype(dtype, copy=False)
