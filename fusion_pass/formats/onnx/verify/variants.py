"""Altered copies of an ONNX model, which verification compares against."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from fusion_pass.formats.onnx.convert import to_ir, to_proto
from fusion_pass.formats.onnx.proto import all_nodes, all_tensors, copy, graphs, inline
from fusion_pass.formats.onnx.view import read_view, standard_opset, tensor_type
from fusion_pass.graph.names import PREFIX
from fusion_pass.graph.view import Value
from fusion_pass.verify.subject import NUDGE

_SPECIFIED = "fusion_pass.specified"
_NAMING_TYPES = ("to", "dtype", "element_type", "cache_type", "softmax_precision")
_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def widened(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The same graph, computed in float32."""
    proto = copy(proto)
    for tensor in all_tensors(proto):
        if tensor.data_type in _HALF_TYPES:
            if tensor.data_location == TensorProto.EXTERNAL:
                inline(tensor)
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for node in all_nodes(proto):
        for attribute in node.attribute:
            if attribute.name in _NAMING_TYPES and attribute.i in _HALF_TYPES:
                attribute.i = TensorProto.FLOAT
    for graph, _ in graphs(proto.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in _HALF_TYPES:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    return proto


def has_halves(proto: onnx.ModelProto) -> bool:
    types = [
        value.type.tensor_type.elem_type for value in (*proto.graph.input, *proto.graph.output)
    ]
    types += [tensor.data_type for tensor in all_tensors(proto)]
    return any(element in _HALF_TYPES for element in types)


def has_converted_inputs(proto: onnx.ModelProto) -> bool:
    """Whether ONNX Runtime turns an input into a tensor of its own, by widening or quantising it.

    It shares that tensor's buffer by the input's axis names, which no note of ours can correct.
    """
    quantised = {x.input[0] for x in proto.graph.node if x.op_type == "QuantizeLinear" and x.input}
    return any(
        value.name in quantised or value.type.tensor_type.elem_type in _HALF_TYPES
        for value in proto.graph.input
    )


def exposing(proto: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """With more of the main graph's tensors as outputs."""
    proto = copy(proto)
    present = {value.name for value in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in sorted(set(names) - present))
    return proto


def nudged(proto: onnx.ModelProto, values: Iterable[Value]) -> onnx.ModelProto:
    """With each element of these tensors moved at random, by up to the input NUDGE of itself."""
    proto = copy(proto)
    types = {
        value.name: helper.np_dtype_to_tensor_dtype(value.dtype) for value in values if value.dtype
    }
    opset = max(x.version for x in proto.opset_import if x.domain in ("", "ai.onnx"))
    proto.graph.input.append(helper.make_tensor_value_info(NUDGE, TensorProto.FLOAT, []))
    for graph, _ in reversed(list(graphs(proto.graph))):
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            nodes.append(node)
            if node.output and (name := node.output[0]) in types:
                exact, wide, noise, scaled, step, moved = (f"{NUDGE}{i}/{name}" for i in range(6))
                node.output[0] = exact
                nodes += [
                    helper.make_node("Cast", [exact], [wide], to=TensorProto.FLOAT),
                    *_noise(wide, noise, len(nodes), opset),
                    helper.make_node("Mul", [noise, NUDGE], [scaled]),
                    helper.make_node("Mul", [scaled, wide], [step]),
                    helper.make_node("Add", [wide, step], [moved]),
                    helper.make_node("Cast", [moved], [name], to=types[name]),
                ]
        rebuilt = onnx.GraphProto(node=nodes)
        graph.ClearField("node")
        graph.node.extend(rebuilt.node)
    return proto


def _noise(like: str, result: str, seed: int, opset: int) -> list[onnx.NodeProto]:
    """Nodes that give numbers within ±1, which change with the seed and from run to run."""
    if opset < 22:
        return [helper.make_node("RandomUniformLike", [like], [result], low=-1.0, seed=float(seed))]
    # ONNX Runtime has no random op from opset 22 on, so each element's number is scrambled.
    steps = f"""
        zero = Constant<value_float = 0.0>()  one = Constant<value_float = 1.0>()
        seed = Constant<value_float = {seed}.3>()  large = Constant<value_float = 43758.5>()
        size = Size(like)  count = Cast<to = 1>(size)  numbers = Range(zero, count, one)
        phase = Log(nudge)  rate = Add(seed, phase)  angles = Mul(numbers, rate)
        sines = Sin(angles)  spread = Mul(sines, large)  flat = Mod<fmod = 1>(spread, one)
        shape = Shape(like)  result = Reshape(flat, shape)"""
    nodes = list(onnx.parser.parse_graph(f"noise () => () {{{steps}}}").node)
    outer = {"like": like, "nudge": NUDGE, "result": result}
    for names in (names for node in nodes for names in (node.input, node.output)):
        names[:] = [outer.get(name, f"{result}/{name}") for name in names]
    return nodes


def as_specified(proto: onnx.ModelProto) -> onnx.ModelProto:
    """With each Attention node spelled out as the ONNX specification defines it.

    ONNX Runtime's own kernel rejects some valid nodes, and differs on fully masked rows. Our
    own nodes must work on that kernel, so they stay.
    """
    theirs = (node for node in all_nodes(proto) if not node.name.startswith(PREFIX))
    if not any(node.op_type == "Attention" and not node.domain for node in theirs):
        return proto
    model = to_ir(proto, "the model")
    opset = standard_opset(model)
    for index, node in enumerate(read_view(model).all_nodes()):
        if node.op != "Attention" or opset < 23 or any(v.dtype is None for v in node.operands):
            continue
        if node.name.startswith(PREFIX):
            continue
        types = [tensor_type(value, node.graph, {}).SerializeToString() for value in node.inputs]
        schema: Any = onnx.defs.get_schema("Attention", opset)
        call = ir.serde.serialize_node(node.handle).SerializeToString()
        body = onnx.FunctionProto.FromString(schema.get_context_dependent_function(call, types))
        body.domain, body.name = _SPECIFIED, f"Attention{index}"
        # The body defines only the outputs that the node asks for.
        wanted = [i for i, value in enumerate(node.outputs) if value.name]
        body.output[:] = [body.output[i if i in wanted else 0] for i in range(len(node.outputs))]
        body.ClearField("opset_import")
        body.opset_import.add(domain="", version=opset)
        function = ir.serde.deserialize_function(body)
        model.functions[function.identifier()] = function
        model.opset_imports[_SPECIFIED] = 1
        node.handle.domain, node.handle.op_type = body.domain, body.name
    return to_proto(model, proto)
