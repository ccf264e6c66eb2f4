"""Cuts excerpts out of an ONNX model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir as ir
from onnx import helper

from fusion_pass.formats.onnx.editor import Editor
from fusion_pass.formats.onnx.proto import external_tensors, inline
from fusion_pass.formats.onnx.verify.blanks import Blank
from fusion_pass.formats.onnx.verify.subject import OnnxSubject
from fusion_pass.graph.names import DOMAIN
from fusion_pass.graph.view import Graph, Value
from fusion_pass.match.site import Site
from fusion_pass.op.step import unfolded
from fusion_pass.verify.excerpt import Border, Borders, Excerpt, output_name


class OnnxExcerpts:
    def __init__(
        self,
        editor: Editor,
        view: Graph,
        blanks: Mapping[str, Blank],
        complete: Callable[[ir.Model], None],
        *,
        library: bool,
    ) -> None:
        """`complete` is the target's, and `blanks` goes by the names of the sites' outputs."""
        self._editor, self._model, self._borders = editor, editor.model, Borders(view)
        self._blanks, self._complete, self._library = blanks, complete, library

    def cut(self, site: Site, op: ir.Node, replacements: Sequence[ir.Value]) -> Excerpt:
        border, writer = self._borders.of(site), self._editor.writer(site.anchor)
        old, new = [value.handle for value, _ in site.replacements], list(replacements)
        for index, (replaced, _) in enumerate(site.replacements):
            if blank := self._blanks.get(replaced.name):
                old[index], new[index] = (
                    writer.build("Where", *blank, x[index]) for x in (old, new)
                )
        plain, _ = unfolded(site.anchor.graph.facts, site.attention)
        new += [writer.write(x.tensor) for x in (plain.query, plain.key)]
        inputs: dict[Value, None] = {}
        source = self._extract(old, border, inputs)
        shared = len(inputs)
        fused = self._extract(new, border, inputs)
        for proto in (source, fused):
            for value in inputs:
                element = helper.np_dtype_to_tensor_dtype(value.dtype) if value.dtype else 0
                proto.graph.input.append(helper.make_tensor_value_info(value.name, element, None))
        fused.graph.value_info.extend(map(ir.serde.serialize_value, op.outputs[1:]))
        if function := self._model.functions.get(op.op_identifier()):
            fused.functions.append(ir.serde.serialize_function(function))
        self._complete(model := ir.from_proto(fused))
        fused = ir.to_proto(model)
        subjects = OnnxSubject(source, library=False), OnnxSubject(fused, self._library)
        needs_more = len(inputs) > shared
        return Excerpt(site, list(inputs), border.operands, *subjects, op.name or "", needs_more)

    def _extract(
        self, results: Sequence[ir.Value], border: Border, inputs: dict[Value, None]
    ) -> onnx.ModelProto:
        graph = onnx.GraphProto(name="site")
        seen: set[ir.Value | ir.Node] = set()
        stack: list[ir.Value | ir.Node] = list(results)
        while stack:
            item = stack.pop()
            if isinstance(item, ir.Node):  # its inputs have been dealt with
                graph.node.append(ir.serde.serialize_node(item))
                continue
            node, value = item.producer(), self._borders.values.get(item)
            if item in seen or node in seen:
                continue
            seen.add(item)
            if node is None and item.const_value is not None and (value is None or value.load):
                graph.initializer.append(ir.serde.serialize_tensor(item.const_value))
                graph.initializer[-1].name = item.name or ""
            elif value and (node is None or value in border):
                inputs[value] = None
            elif node is not None:
                seen.add(node)
                stack += [node, *(v for v in node.inputs if v is not None)]
        # A node's other outputs may be inputs here, and an output may be one too.
        taken = {value.name for value in border.operands}
        for proto in graph.node:
            proto.output[:] = [f"{DOMAIN}/unused/{n}" if n in taken else n for n in proto.output]
        for index, result in enumerate(results):
            graph.node.append(
                helper.make_node("Identity", [result.name or ""], [output_name(index)])
            )
            graph.output.add(name=output_name(index))
        opsets = [helper.make_opsetid(*item) for item in self._model.opset_imports.items()]
        version = max(self._model.ir_version, 4)  # before which weights had to be inputs
        model = helper.make_model(graph, opset_imports=opsets, ir_version=version)
        for tensor in list(external_tensors(model)):
            inline(tensor)
        return model
