"""The edit behind passes/packing, on a model whose attention is fused already."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from fusion_pass.formats.onnx.editor import Editor
from fusion_pass.formats.onnx.op import described, in_view, redescribe, set_inputs
from fusion_pass.formats.onnx.projections import join_projections
from fusion_pass.formats.onnx.targets.native import Native
from fusion_pass.formats.onnx.view import read_shapes, standard_opset
from fusion_pass.graph.names import NATIVE_OP
from fusion_pass.graph.recipes.detach import detached
from fusion_pass.graph.view import Node
from fusion_pass.passes.packing.choice import choose, notes
from fusion_pass.passes.packing.plan import Plan
from fusion_pass.passes.packing.settings import new_bounds, new_shape
from fusion_pass.passes.packing.tokens import Placement

_FIRST_OPSET = 11  # with CumSum


@dataclass(frozen=True)
class Packed:
    ops: set[ir.Node] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    requantises: bool = False
    has_checks: bool = False
    # For each output that now has zeros at the padding: a mask of its other elements.
    real: dict[str, ir.Value] = field(default_factory=dict)


def pack(model: ir.Model, *, unspecified: bool) -> Packed:
    """The masks in `real` stay in the model, though no output needs them."""
    view = read_shapes(model)
    ops = {node: in_view(node) for node in view.all_nodes() if node.op == NATIVE_OP}
    for op in ops:  # as the report knows them
        op.kind, op.name = "the site", op.handle.doc_string or op.name
    choice = choose(view, ops, unspecified=unspecified)
    if choice.plans and standard_opset(model) < _FIRST_OPSET:
        return Packed(notes=[f"skipping the padded tokens needs opset {_FIRST_OPSET} or later"])
    words = notes(view, ops, choice, unspecified=unspecified)
    if not choice.plans:
        return Packed(notes=words)
    view.facts = choice.facts
    editor = Editor(model, view)
    real = {name: mask for plan in choice.plans for name, mask in _apply(editor, plan).items()}
    editor.finish(real.values())
    join_projections(editor, (site.handle for site in choice.sites))
    editor.remove_dead(real.values())
    Native(model).define_ops(editor := Editor(model, read_shapes(model)))
    editor.remove_dead(real.values())
    return Packed(
        {site.handle for site in choice.sites}, words, choice.requantises, choice.has_checks, real
    )


def _apply(editor: Editor, plan: Plan) -> dict[str, ir.Value]:
    writer = editor.writer(plan.sites[0])
    _detach(editor, early := plan.before_keep)
    writer.measure(plan.keep)
    _detach(editor, plan.detached - early)
    for (node, index), tensor in plan.inputs.items():
        node.handle.replace_input_with(index, writer.write(tensor))
    for node, placement in plan.region.nodes.items():
        _free_of_sizes(editor, node, placement)
    for site in plan.sites:
        redescribe(site.handle, replace(described(site.handle), slots=writer.write(plan.slots)))
    real = {value.name: writer.write(mask) for value, mask in plan.real.items()}
    for value, tensor in plan.outputs.items():
        _put_in_its_place(editor, value.handle, writer.write(tensor))
    return real


def _detach(editor: Editor, nodes: set[Node]) -> None:
    for node, new in detached(editor.view, nodes.__contains__, editor.writer):
        editor.swap(node.output.handle, new)


def _free_of_sizes(editor: Editor, node: Node, placement: Placement) -> None:
    """Rewrites the settings that hold the batch or the length."""
    build, handle = editor.builder(node.handle), node.handle
    if reshaped := new_shape(node, placement):
        handle.op_type, shape = reshaped
        handle.attributes.clear()
        set_inputs(handle, [handle.inputs[0], build.constant(shape)])
    for index, sizes in new_bounds(node, placement):
        bounds, dtype = editor.writer(node).sizes(sizes), node[index].dtype
        handle.replace_input_with(index, bounds if dtype is None else build.cast(bounds, dtype))


def _put_in_its_place(editor: Editor, old: ir.Value, new: ir.Value) -> None:
    """Among the model's outputs only. Other nodes go on reading the packed tensor."""
    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    name, old.name = old.name, editor.names.fresh("packed")
    new.name = name
    outputs = editor.model.graph.outputs
    for index in [index for index, value in enumerate(outputs) if value is old]:
        outputs[index] = new
