"""Where a site's output is unspecified, both models get zeros before they are compared."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx import helper

from fusion_pass.formats.onnx.convert import to_ir, to_proto
from fusion_pass.formats.onnx.editor import Editor
from fusion_pass.formats.onnx.proto import copy, graphs
from fusion_pass.graph.names import PREFIX
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.match.site import Site


class Blank(NamedTuple):
    """The first two inputs of a Where, both in the model."""

    where: ir.Value
    zero: ir.Value

    @property
    def code(self) -> int:
        """ONNX's number for the type."""
        constant = ir.convenience.get_const_tensor(self.zero)
        assert constant is not None
        return int(constant.dtype)


def write_blanks(editor: Editor, site: Site, unspecified: Recipe | None) -> dict[str, Blank]:
    """By the tensors' names. The target's `unspecified` is like the result, with NaN there."""
    writer, replacements = editor.writer(site.anchor), dict(site.replacements)
    places = {value: writer.write(where) for value, where in site.unspecified}
    if unspecified:
        marked = replacements[site.output].using(site.result, unspecified)
        places[site.output] = writer.build("IsNaN", writer.write(marked))
    return {
        value.name: Blank(where, writer.build.constant(0, replacements[value].dtype))
        for value, where in places.items()
    }


def blanked(proto: onnx.ModelProto, blanks: Mapping[str, Blank]) -> onnx.ModelProto:
    """With some elements of the named tensors set to zero."""
    if not blanks:
        return proto
    proto = copy(proto)
    for graph, _ in reversed(list(graphs(proto.graph))):
        for node in list(graph.node):
            for index, name in enumerate(node.output):
                if blank := blanks.get(name):
                    whole = node.output[index] = f"{PREFIX}whole/{name}"
                    inputs = [blank.where.name or "", blank.zero.name or "", whole]
                    graph.node.append(helper.make_node("Where", inputs, [name]))
                    graph.value_info.add(name=whole).type.tensor_type.elem_type = blank.code
    return to_proto(to_ir(proto, "the model"), proto)  # which sorts it
