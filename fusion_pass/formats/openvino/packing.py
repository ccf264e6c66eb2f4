"""The edit behind passes/packing, on an OpenVINO model whose attention is fused already."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fusion_pass.formats.openvino.editor import Editor
from fusion_pass.formats.openvino.op import FusionPassSDPA, in_view
from fusion_pass.formats.openvino.package import OvModel, Port, ov
from fusion_pass.formats.openvino.view import links as _links  # noqa: F401  It adds rules.
from fusion_pass.formats.openvino.view.ops import reading
from fusion_pass.formats.openvino.view.reader import Labels, read_view
from fusion_pass.formats.openvino.walk import redirect
from fusion_pass.graph.names import IR_OP
from fusion_pass.graph.view import INT64, Node
from fusion_pass.passes.packing.choice import choose, notes
from fusion_pass.passes.packing.plan import Plan
from fusion_pass.passes.packing.settings import new_bounds, new_shape
from fusion_pass.passes.packing.tokens import Placement


@dataclass(frozen=True)
class Packed:
    ops: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    has_checks: bool = False
    # The outputs that now have zeros at the padding, and a model that masks their other elements.
    zeroed: list[int] = field(default_factory=list)
    masks: OvModel | None = None


def pack(model: OvModel, labels: Labels, sites: Mapping[str, str], *, unspecified: bool) -> Packed:
    """`sites` gives the report's name for each op."""
    view = read_view(model, labels)
    ops = {node: in_view(node) for node in view.all_nodes() if node.op == IR_OP}
    for op in ops:
        op.kind, op.name = "the site", sites.get(op.name, op.name)
    choice = choose(view, ops, unspecified=unspecified)
    words = notes(view, ops, choice, unspecified=unspecified)
    if not choice.plans:
        return Packed(notes=words)
    view.facts = choice.facts
    editor = Editor(model, view)
    real = {index: mask for plan in choice.plans for index, mask in _apply(editor, plan).items()}
    model.validate_nodes_and_infer_types()
    results = [ov.op.Result(ov.opset13.convert(x, "boolean").output(0)) for x in real.values()]
    masks = ov.Model(results, model.get_parameters()).clone() if real else None
    names = {site.handle.get_friendly_name() for site in choice.sites}
    return Packed(names, words, choice.has_checks, [*real], masks)


def _apply(editor: Editor, plan: Plan) -> dict[int, Port]:
    writer = editor.writer(plan.sites[0])
    editor.detach(early := plan.before_keep)
    writer.measure(plan.keep)
    editor.detach(plan.detached - early)
    # A new node checks its inputs' shapes, so all are made while the model is still whole, and on
    # stand-ins for the tensors that will be packed.
    packed = (x.handle for placement in plan.region.nodes.values() for x in placement.outputs)
    stand_ins = {port: _stand_in(port) for port in packed}
    writer.moved |= stand_ins
    inputs = {place: writer.write(tensor) for place, tensor in plan.inputs.items()}
    outputs = {value.handle: writer.write(tensor) for value, tensor in plan.outputs.items()}
    masks = {value.handle: writer.write(mask) for value, mask in plan.real.items()}
    slots = writer.write(plan.slots)
    for port, stand_in in stand_ins.items():
        del writer.moved[port]
        redirect(stand_in, port)
    for (node, index), new in inputs.items():
        _input(node, index).replace_source_output(new)
    for site in plan.sites:
        op: FusionPassSDPA = site.handle
        op.become(replace(op.attention, slots=slots))
    real = {}
    for index, result in enumerate(editor.model.get_results()):
        if (old := result.input_value(0)) in outputs:
            real[index] = masks[old]
            result.input(0).replace_source_output(outputs[old])
    for old, new in outputs.items():
        names = old.get_names()
        old.set_names(set())
        new.add_names(names)
    for node, placement in plan.region.nodes.items():
        _free_of_sizes(editor, node, placement)
    return real


def _stand_in(port: Port) -> Port:
    shape = ov.PartialShape.dynamic(port.get_partial_shape().rank)
    return ov.op.Parameter(port.get_element_type(), shape).output(0)


def _input(node: Node, index: int) -> Port:
    """The view may have a node's inputs in another order."""
    order = reading(node.handle).inputs
    return node.handle.input(index if order is None else order[index])


def _free_of_sizes(editor: Editor, node: Node, placement: Placement) -> None:
    """Rewrites the settings that hold the batch or the length."""
    build, handle = editor.builder(node), node.handle
    if reshaped := new_shape(node, placement):
        op, shape = reshaped
        # It starts on a stand-in, as its real input has its new shape only once all is rewired.
        unknown = ov.op.Parameter(handle.get_input_element_type(0), ov.PartialShape.dynamic())
        new = build(op, unknown.output(0), build.constant(shape))
        new.get_node().input(0).replace_source_output(handle.input_value(0))
        redirect(handle.output(0), new)
    for index, sizes in new_bounds(node, placement):
        bounds = build.cast(editor.writer(node).sizes(sizes), node[index].dtype or INT64)
        _input(node, index).replace_source_output(bounds)
