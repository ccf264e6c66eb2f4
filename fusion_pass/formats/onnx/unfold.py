"""Writes fused ops' cache, rotation and packing as ordinary nodes, for a runtime without them."""

from __future__ import annotations

from functools import partial
from typing import Any

import onnx_ir as ir

from fusion_pass.errors import ModelError
from fusion_pass.formats.onnx.editor import Editor
from fusion_pass.formats.onnx.op import described, in_view, is_ours
from fusion_pass.formats.onnx.view import read_view
from fusion_pass.graph.names import DOMAIN, NATIVE_OP, OP_TYPE
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.view import Unknown
from fusion_pass.op import stored
from fusion_pass.op.packed import repacked
from fusion_pass.op.step import output_shapes, unfolded


def unfold_steps(model: ir.Model) -> None:
    """Afterwards each op only attends. The function body no longer fits the ops."""
    if not any(described(node).has_step for node in filter(is_ours, model.graph.all_nodes())):
        return
    editor = Editor(model, view := read_view(model))
    for node in view.all_nodes():
        if node.op != NATIVE_OP or not (attention := in_view(node)).has_step:
            continue
        facts = node.graph.facts
        try:
            plain, presents = unfolded(
                facts, op := attention.map(partial(recipe.existing, node.graph))
            )
        except Unknown as error:
            raise ModelError(f"{node} cannot be taken apart, as {error}") from error
        writer = editor.writer(node)
        attributes: dict[str, Any] = stored.encode(plain)
        output = writer.build(
            OP_TYPE, *map(writer.write, plain.inputs.values()), domain=DOMAIN, **attributes
        )
        shape = output_shapes(facts, plain.map(lambda x: x.shape))[0]
        writer.bind(result := recipe.result(node, op.query.tensor.dtype, shape), output)
        editor.replace(node.output, repacked(facts, op, result))
        for value, present in zip(node.outputs[1:], presents, strict=False):
            editor.replace(value, present)
    editor.commit()
