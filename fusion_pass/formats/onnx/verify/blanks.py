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


def write_blank(editor: Editor, site: Site, unspecified: Recipe) -> Blank:
    """`unspecified` is like the site's result, with NaN where that is."""
    writer, output = editor.writer(site.anchor), site.replacements[0][1]
    where = writer.build("IsNaN", writer.write(output.using(site.result, unspecified)))
    return Blank(where, writer.build.constant(0, output.dtype))


def blanked(proto: onnx.ModelProto, blanks: Mapping[str, Blank]) -> onnx.ModelProto:
    """With some elements of the named tensors set to zero."""
    if not blanks:
        return proto
    proto = copy(proto)
    for graph, _ in reversed(list(graphs(proto.graph))):
        for node in list(graph.node):
            if node.output and (blank := blanks.get(name := node.output[0])):
                node.output[0] = f"{PREFIX}whole/{name}"
                inputs = [blank.where.name or "", blank.zero.name or "", node.output[0]]
                graph.node.append(helper.make_node("Where", inputs, [name]))
    return to_proto(to_ir(proto, "the model"), proto)  # which sorts it
