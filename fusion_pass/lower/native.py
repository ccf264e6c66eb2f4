"""The `native` target: fusion_pass::SDPA, with a model-local function as its body."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from fusion_pass.attention import Action, Attention
from fusion_pass.graph.onnx_builder import Builder
from fusion_pass.graph.onnx_convert import DOMAIN
from fusion_pass.graph.onnx_editor import Editor
from fusion_pass.graph.onnx_view import standard_opset
from fusion_pass.graph.recipe import Recipe
from fusion_pass.graph.view import BOOL, FLOAT32, INT64
from fusion_pass.lower.native_body import function_for
from fusion_pass.lower.native_op import OP_TYPE, UNBOUNDED, VERSION, attributes, input_names
from fusion_pass.match.site import Site

_NEUTRAL_TERM = [Action.ADD, UNBOUNDED, UNBOUNDED, 0, 0]
_NEUTRAL_INPUTS = {
    "scales": (1, FLOAT32),
    "sinks": (-np.inf, FLOAT32),
    "bias": (0, FLOAT32),
    "mask": (True, BOOL),
    "slopes": (0, FLOAT32),
    "offset": (0, INT64),
}


def takes_named_masks(model: ir.Model) -> bool:
    return standard_opset(model) >= 9  # the first with Where


def obstacle(attention: Attention[Recipe], model: ir.Model) -> str | None:
    """Why this target cannot take a site, if it cannot."""
    opset = standard_opset(model)
    if model.opset_imports.get(DOMAIN, VERSION) != VERSION:
        return "the model was fused by a newer release of fusion-pass"
    plain = not attention.softcap and not attention.sinks
    plain &= all(term == type(term)(bias=term.bias) for term in attention.terms)
    if opset < 7 or (opset < 9 and not plain):
        return f"opset {opset} lacks ops that the fused op's body needs; export at opset 9 or later"
    return None


def lower(editor: Editor, site: Site) -> ir.Node:
    """Adds the op beside the nodes that it is to replace."""
    writer = editor.writer(site.anchor)
    inputs = [None if x is None else writer.write(x) for x in site.attention.tensors]
    attention, build = site.attention, editor.builder(site.anchor.handle)
    if build.opset < 9:  # the body cannot read merged_heads, so the heads are split outside the op
        for index, operand in enumerate((attention.query, attention.key, attention.value)):
            if heads := operand.layout.merged_heads:
                inputs[index] = build("Reshape", inputs[index], build.constant([0, 0, heads, -1]))
    stored = attributes(attention, site.result.dtype)
    if build.opset < 9:
        stored["merged_heads"] = ir.tensor(np.zeros(4, np.int64))
    output = build(OP_TYPE, *inputs, domain=DOMAIN, **stored)
    node = output.producer()
    assert node is not None
    node.doc_string = site.anchor.name
    if build.opset < 9 and attention.output.merged_heads:
        output = build("Reshape", output, build.constant([0, 0, -1]))
    writer.bind(site.result, output)
    return node


def is_native(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, OP_TYPE)


def define_op(editor: Editor) -> None:
    """Gives the model the op's one body, and gives every node the inputs that this reads."""
    model = editor.model
    nodes = [node for node in model.graph.all_nodes() if is_native(node)]
    terms = max(node.attributes["fills"].value.size for node in nodes)
    used = {i for node in nodes for i, value in enumerate(node.inputs) if value is not None}
    for node in nodes:
        _pad(node, terms, used, editor.builder(node))
    function = function_for(nodes, standard_opset(model))
    model.functions[function.identifier()] = function
    model.opset_imports[DOMAIN] = VERSION
    if model.ir_version < 4:  # its weights would turn into inputs that a caller may override
        for value in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, 8)  # the first with local functions


def _pad(node: ir.Node, terms: int, used: set[int], build: Builder) -> None:
    table, fills = (node.attributes[name].value.numpy() for name in ("terms", "fills"))
    missing = terms - len(fills)
    table = np.array([*table, *[_NEUTRAL_TERM] * missing], np.int64).reshape(terms, table.shape[1])
    node.attributes.add(ir.AttrTensor("terms", ir.tensor(table)))
    node.attributes.add(ir.AttrTensor("fills", ir.tensor(np.pad(fills, (0, missing)))))
    node.resize_inputs(max(used) + 1)
    names = input_names(terms)
    for index in sorted(used):
        if node.inputs[index] is None:
            neutral = _NEUTRAL_INPUTS[names[index].rstrip("0123456789")]
            node.replace_input_with(index, build.constant(*neutral))
