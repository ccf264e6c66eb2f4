"""Cuts excerpts out of an OpenVINO model."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_pass.formats.openvino.editor import Editor
from fusion_pass.formats.openvino.op import MARK
from fusion_pass.formats.openvino.package import OvModel, OvNode, Port, ov
from fusion_pass.formats.openvino.verify.subject import OpenVinoSubject
from fusion_pass.graph.view import Graph, Value
from fusion_pass.match.site import Site
from fusion_pass.op.step import unfolded
from fusion_pass.verify.excerpt import Border, Borders, Excerpt, output_name


class OpenVinoExcerpts:
    def __init__(self, editor: Editor, view: Graph, device: str, mark: str) -> None:
        """`mark` is the target by which the excerpts are compiled."""
        self._mark = mark
        self._editor, self._borders, self._device = editor, Borders(view), device

    def cut(self, site: Site, replacements: Sequence[Port]) -> Excerpt:
        border, write = self._borders.of(site), self._editor.writer(site.anchor).write
        plain, _ = unfolded(site.anchor.graph.facts, site.attention)
        operands = (write(x.tensor) for x in (plain.query, plain.key))
        before = self._extract([old.handle for old, _ in site.replacements], border)
        after = self._extract([*replacements, *operands], border)
        after[0].set_rt_info(self._mark, MARK)
        inputs = list(dict.fromkeys([*before[1], *after[1]]))
        source, fused = (
            OpenVinoSubject(
                model,
                [value.name for value in values],
                [output_name(index) for index in range(len(model.outputs))],
                device,
            )
            for (model, values), device in ((before, None), (after, self._device))
        )
        name = write(site.result).get_node().get_friendly_name()
        needs_more = len(inputs) > len(before[1])
        return Excerpt(site, inputs, border.operands, source, fused, name, needs_more)

    def _extract(self, outputs: Sequence[Port], border: Border) -> tuple[OvModel, list[Value]]:
        """Python cannot copy a single node. So the nodes are wired to new inputs for as long as
        it takes to clone them as a model."""
        parameters: dict[Value, OvNode] = {}
        # A Result would give its name to the tensor that it reads.
        results = [
            ov.op.Result(ov.opset13.convert(x, x.get_element_type()).output(0)) for x in outputs
        ]
        stack, seen, rewired = [*results], set(), []
        while stack:
            for target in stack.pop().inputs():
                port = target.get_source_output()
                value = self._borders.values.get(port)
                if value and not value.load and (value.producer is None or value in border):
                    if value not in parameters:
                        shape = port.get_partial_shape()
                        parameters[value] = ov.op.Parameter(port.get_element_type(), shape)
                    rewired.append((target, port, parameters[value].output(0)))
                elif port not in seen:
                    seen.update(port.get_node().outputs())
                    stack.append(port.get_node())
        try:
            for target, _, parameter in rewired:
                target.replace_source_output(parameter)
            return ov.Model(results, list(parameters.values())).clone(), list(parameters)
        finally:
            for target, port, _ in rewired:
                target.replace_source_output(port)
