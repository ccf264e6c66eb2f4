"""The edit behind passes/in_place.py: a cache's Shape nodes give its tokens, not its capacity."""

from __future__ import annotations

import onnx_ir as ir

from fusion_pass.formats.onnx.editor import Editor
from fusion_pass.formats.onnx.op import is_ours
from fusion_pass.graph.recipes.writer import Writer
from fusion_pass.passes.in_place import InPlace, cannot


def count_from_the_mask(editor: Editor, plan: InPlace) -> None:
    """Runs once the sites' old nodes are gone."""
    writers: dict[ir.Graph | None, Writer[ir.Value]] = {}
    for value, (axis, length) in plan.lengths.items():
        cache = editor.current(value)
        if (
            not (cache.is_graph_input() or cache.is_graph_output())
            or cache.graph is not editor.model.graph
        ):
            raise cannot(f'"{value.name}" lies inside a subgraph')
        readers = [node for node in cache.consumers() if node.op_type != "Shape"]
        if len(readers) > cache.is_graph_input() or not all(map(is_ours, readers)):
            other = min(readers, key=is_ours)
            raise cannot(f'"{value.name}" is also read by the node "{other.name}"')
        for node in [node for node in cache.consumers() if node not in readers]:
            writer = writers.setdefault(node.graph, Writer(editor.builder(node)))
            build, rank = writer.build, len(value.shape or ())
            sizes = build.join(build("Shape", cache), writer.sizes([length]))
            order = [rank if index == axis else index for index in range(rank)]
            part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            editor.swap(node.outputs[0], build.pick(sizes, order[part]))
