"""Joins the three products that make a site's Q, K and V into one.

The plugin takes some tens of microseconds to call an extension's op, which two nodes fewer repay.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.op import FusionPassSDPA
from fusion_pass.formats.openvino.package import OvModel, Port, ov
from fusion_pass.formats.openvino.view.reader import stored_constant
from fusion_pass.formats.openvino.walk import all_nodes
from fusion_pass.op.attention import Layout, Operand


class _Projection(NamedTuple):
    source: Port
    is_transposed: bool
    head_size: int
    weights: Port
    bias: Port | None


def join_projections(model: OvModel) -> None:
    """Wherever they have one input and one head size, and nothing else reads them."""
    nodes = model.get_ordered_ops()
    # A node that has been replaced stays a reader for as long as anything refers to it.
    readers = Counter(port for node in nodes for port in node.input_values())
    build = Builder(node.get_friendly_name() for node in all_nodes(model))
    for node in nodes:
        if isinstance(node, FusionPassSDPA):
            _join(node, build, readers)
    model.validate_nodes_and_infer_types()


def _join(op: FusionPassSDPA, build: Builder, readers: Counter[Port]) -> None:
    attention = op.attention
    parts = [part for x in attention.matrices if (part := _projection(x, readers))]
    kinds = {
        (*part[:3], _stored_type(part.weights), part.bias and len(part.bias.get_shape()))
        for part in parts
    }
    if len(parts) < 3 or len(kinds) > 1:
        return
    source, is_transposed, *_, bias = parts[0]
    weights = _joined(build, [part.weights for part in parts], axis=0 if is_transposed else 1)
    joined = build("MatMul", source, weights, transpose_a=False, transpose_b=is_transposed)
    if bias:
        joined = build("Add", joined, build("Concat", *(part.bias for part in parts), axis=-1))
    op.become(attention.with_joined_matrices(joined))


def _joined(build: Builder, weights: list[Port], axis: int) -> Port:
    """The plugin keeps weights in 16 bits only if their Convert comes straight after a Constant,
    and has a mark that Python cannot set. So the first one's is used again."""
    if (first := weights[0].get_node()).get_type_name() != "Convert":
        return build("Concat", *weights, axis=axis)
    parts = [x.get_node().input_value(0).get_node() for x in weights]
    data = np.concatenate([part.data for part in parts], axis)
    stored = ov.op.Constant(
        ov.Tensor(data, data.shape, parts[0].get_element_type()), shared_memory=False
    )
    first.input(0).replace_source_output(build.named(stored, "Constant"))
    first.validate_and_infer_types()
    return weights[0]


def _stored_type(weights: Port) -> str:
    constant = stored_constant(weights.get_node())
    return str(constant and constant.get_element_type())


def _projection(x: Operand[Port], readers: Counter[Port]) -> _Projection | None:
    heads, port, bias = x.layout.merged_heads, x.tensor, None
    if not heads or x.layout != Layout("bshd", heads):
        return None
    if readers[port] == 1 and port.get_node().get_type_name() == "Add":
        port, bias = sorted(port.get_node().input_values(), key=_is_stored)
    if readers[port] > 1 or (product := port.get_node()).get_type_name() != "MatMul":
        return None
    (source, weights), flags = product.input_values(), product.get_attributes()
    if flags["transpose_a"] or not _is_stored(weights) or len(weights.get_shape()) != 2:
        return None
    if readers[weights] > 1:  # they would be stored twice
        return None
    width = weights.get_shape()[0 if flags["transpose_b"] else 1]
    if bias and not (_is_stored(bias) and [*bias.get_shape()] in ([width], [1, 1, width])):
        return None
    return _Projection(source, flags["transpose_b"], width // heads, weights, bias)


def _is_stored(port: Port) -> bool:
    return stored_constant(port.get_node()) is not None and port.get_element_type() == ov.Type.f32
