"""Takes fused ops apart as far as a runtime needs that has only version 1 of the op."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir

from fusion_pass.errors import ModelError
from fusion_pass.formats.onnx.editor import Editor
from fusion_pass.formats.onnx.op import described, in_view, is_ours
from fusion_pass.formats.onnx.view import read_view
from fusion_pass.graph.names import DOMAIN, NATIVE_OP, OP_TYPE
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import Algebra
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import Node, Unknown
from fusion_pass.op import stored
from fusion_pass.op.attention import Action, Attention
from fusion_pass.op.decomposition import decomposed, without_indexing
from fusion_pass.op.layouts import sizes_of, with_four_axes
from fusion_pass.op.packed import repacked
from fusion_pass.op.step import output_shapes, unfolded


def to_version_1(model: ir.Model) -> None:
    """Afterwards each op only attends, with plain terms. The function body no longer fits."""
    if not any(_is_newer(described(node)) for node in filter(is_ours, model.graph.all_nodes())):
        return
    editor = Editor(model, view := read_view(model))
    for node in view.all_nodes():
        if node.op != NATIVE_OP or not _is_newer(attention := in_view(node)):
            continue
        try:
            op = attention.map(partial(recipe.existing, node.graph))
            plain, presents = unfolded(node.graph.facts, op)
            output = repacked(node.graph.facts, op, _output(editor, node, plain))
        except Unknown as error:
            raise ModelError(f"{node} cannot be taken apart, as {error}") from error
        for value, new in zip(node.outputs, (output, *presents), strict=False):
            editor.replace(value, new)
    editor.commit()


def _is_newer(op: Attention[Any]) -> bool:
    return op.has_step or any(x.is_indexed or x.action is Action.ZERO for x in op.terms)


def _output(editor: Editor, node: Node, op: Attention[Recipe]) -> Recipe:
    """Of an op with no step."""
    facts, writer, dtype = node.graph.facts, editor.writer(node), op.query.tensor.dtype
    if any(term.action is Action.ZERO for term in op.terms):
        return recipe.cast(decomposed(facts, op), dtype)
    shape = output_shapes(facts, op.map(lambda x: x.shape))[0]
    sizes = shape[op.output.order.index("s")], sizes_of(facts, op.value)[2]
    terms = (without_indexing(Algebra(facts), x, *sizes) for x in op.map(with_four_axes).terms)
    op = replace(op, terms=tuple(terms))
    attributes: dict[str, Any] = stored.encode(op)
    inputs = map(writer.write, op.inputs.values())
    result = recipe.result(node, dtype, shape)
    writer.bind(result, writer.build(OP_TYPE, *inputs, domain=DOMAIN, **attributes))
    return result
