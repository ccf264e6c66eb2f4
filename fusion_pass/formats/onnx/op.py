"""fusion_pass::SDPA as an ONNX node. docs/op.md is the specification."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from fusion_pass.errors import ModelError
from fusion_pass.formats.onnx.proto import all_nodes, copy
from fusion_pass.graph.names import DOMAIN, NATIVE_OP, OP_TYPE
from fusion_pass.graph.shapes.rules import Inferred, infers
from fusion_pass.graph.view import Node, Unknown, Value
from fusion_pass.op import stored
from fusion_pass.op.attention import Action, Attention
from fusion_pass.op.step import output_shapes

_OPEN_SIDE = 2**60  # of a band, in version 1


def is_ours(node: ir.Node | onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, OP_TYPE)


def is_newer(model: ir.Model) -> bool:
    """The import alone means nothing: ONNX Runtime saves one for every domain that it has seen."""
    has_op = any(map(is_ours, model.graph.all_nodes()))
    return has_op and model.opset_imports.get(DOMAIN, 0) > stored.VERSION


def described(node: ir.Node) -> Attention[ir.Value]:
    """What a node of either version computes."""
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    try:
        if "inputs" not in attributes:
            attributes |= _from_version_1(attributes, [x is not None for x in node.inputs])
        attention: Attention[Any] = stored.decode(attributes, node.inputs)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f'the fused op "{node.name}" is malformed: {error}') from error
    return attention


def redescribe(node: ir.Node, attention: Attention[ir.Value]) -> None:
    """Gives a node of today's version other inputs and attributes."""
    attributes: dict[str, Any] = stored.encode(attention)
    set_inputs(node, list(attention.inputs.values()))
    node.attributes.update({x.name: x for x in ir.convenience.convert_attributes(attributes)})


def in_view(node: Node) -> Attention[Value]:
    values = {value.handle: value for value in node.operands}
    return described(node.handle).map(values.__getitem__)


@infers(NATIVE_OP)
def _outputs(node: Node) -> list[Inferred]:
    try:
        attention = in_view(node)
    except ModelError as error:
        raise Unknown(str(error)) from error
    output, *presents = output_shapes(node.graph.facts, attention.map(node.graph.shape))
    cache = (attention.past_key or node[0]).dtype
    return [Inferred(node[0].dtype, output), *(Inferred(cache, shape) for shape in presents)]


def _from_version_1(attributes: Mapping[str, Any], present: list[bool]) -> dict[str, str]:
    """Its inputs go by position, and its layouts and terms are numbers."""
    heads, table, fills, guard = (
        attributes[name].numpy().tolist()
        for name in ("merged_heads", "terms", "fills", "nan_guard")
    )
    names = ["query", "key", "value", "scales", "sinks"]
    orders = [
        "".join("bhsd"[attributes[f"{x}_axes"].index(i)] for i in range(4)) for x in names[:3]
    ]
    orders.append("".join("bhsd"[axis] for axis in attributes["output_axes"]))
    names += [f"{x}{n}" for n in range(len(table)) for x in ("bias", "mask", "slopes", "offset")]
    terms = [
        [Action(action).name.lower(), *("" if x == _OPEN_SIDE else x for x in rest), fill]
        for (action, *rest), fill in zip(table, fills, strict=True)
    ]
    return stored.from_version_1(
        " ".join(names[i] if is_there else stored.UNUSED for i, is_there in enumerate(present)),
        list(zip(orders, heads, strict=True)),
        terms,
        **{"scale": attributes["scale"], "softcap": attributes["softcap"], "nan_guard": guard},
    )


def for_openvino(model: ir.Model, attribute: str) -> None:
    """Leaves each op the inputs that it reads, and its attributes as one JSON string."""
    if is_newer(model):
        raise ModelError(stored.NEWER)
    for node in filter(is_ours, model.graph.all_nodes()):
        attention = described(node)
        set_inputs(node, list(attention.inputs.values()))
        node.resize_outputs(len(attention.outputs))
        node.attributes.clear()
        node.attributes.add(ir.AttrString(attribute, json.dumps(stored.encode(attention))))
    model.functions.clear()


def set_inputs(node: ir.Node, inputs: list[ir.Value]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def has_packed_op(proto: onnx.ModelProto) -> bool:
    attributes = (a for node in filter(is_ours, all_nodes(proto)) for a in node.attribute)
    return any(a.name == "inputs" and b"slots" in a.s.split() for a in attributes)


def precisions(proto: onnx.ModelProto) -> list[str]:
    """The mode of each fused op in a model."""
    return [attribute.s.decode(errors="replace") for _, attribute in _precision_attributes(proto)]


def with_precisions(proto: onnx.ModelProto, modes: Mapping[str, str]) -> onnx.ModelProto:
    """A copy in which the named ops have these modes."""
    proto = copy(proto)
    for name, attribute in _precision_attributes(proto):
        if name in modes:
            attribute.s = modes[name].encode()
    return proto


def _precision_attributes(proto: onnx.ModelProto) -> Iterator[tuple[str, onnx.AttributeProto]]:
    for node in all_nodes(proto):
        if is_ours(node):
            yield from ((node.name, a) for a in node.attribute if a.name == "softmax_precision")
