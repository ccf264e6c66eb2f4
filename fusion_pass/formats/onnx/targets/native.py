"""The `native` target: fusion_pass::SDPA, with a model-local function as its body."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from fusion_pass.formats.onnx.body import function_for
from fusion_pass.formats.onnx.builder import Builder
from fusion_pass.formats.onnx.editor import Editor, raise_ir_version
from fusion_pass.formats.onnx.op import UNBOUNDED, VERSION, attributes, input_names
from fusion_pass.formats.onnx.targets.target import Lowered
from fusion_pass.formats.onnx.view import standard_opset
from fusion_pass.graph.names import DOMAIN, OP_TYPE
from fusion_pass.graph.view import BOOL, FLOAT32, INT64, Node
from fusion_pass.match.site import Masks, Site
from fusion_pass.op.attention import Action

_NEUTRAL_TERM = [Action.ADD, UNBOUNDED, UNBOUNDED, 0, 0]
_NEUTRAL_INPUTS = {
    "scales": (1, FLOAT32),
    "sinks": (-np.inf, FLOAT32),
    "bias": (0, FLOAT32),
    "mask": (True, BOOL),
    "slopes": (0, FLOAT32),
    "offset": (0, INT64),
}


class Native:
    runs_our_kernel = True

    def __init__(self, model: ir.Model) -> None:
        self._opset = standard_opset(model)
        # The import alone means nothing: ONNX Runtime saves one for every domain that it has seen.
        has_op = any(node.domain == DOMAIN for node in model.graph.all_nodes())
        self._is_newer = has_op and model.opset_imports.get(DOMAIN, VERSION) != VERSION
        self.masks = Masks.NAMED if self._opset >= 9 else Masks.OPAQUE  # 9 is the first with Where

    def obstacle(self, site: Site) -> str | None:
        attention, opset = site.attention, self._opset
        if self._is_newer:
            return "the model was fused by a newer release of fusion-pass"
        plain = not attention.softcap and not attention.sinks
        plain &= all(term == type(term)(bias=term.bias) for term in attention.terms)
        if opset < 7 or (opset < 9 and not plain):
            return (
                f"opset {opset} lacks ops that the fused op's body needs; "
                "export at opset 9 or later"
            )
        return None

    def is_settled(self, anchor: Node) -> bool:
        """The matcher does not read our op, so no site is."""
        return False

    def unspecified(self, site: Site) -> None:
        """The op is exact at no cost."""

    def lower(self, editor: Editor, site: Site) -> Lowered:
        writer = editor.writer(site.anchor)
        inputs = [None if x is None else writer.write(x) for x in site.attention.tensors]
        attention, build = site.attention, editor.builder(site.anchor.handle)
        stored = attributes(attention, site.result.dtype)
        # Before opset 9 the body cannot read merged_heads, so the heads are split outside the op.
        if splits := self._opset < 9:
            stored["merged_heads"] = ir.tensor(np.zeros(4, np.int64))
            for index, layout in enumerate(attention.layouts[:3]):
                if heads := layout.merged_heads:
                    shape = build.constant([0, 0, heads, -1])
                    inputs[index] = build("Reshape", inputs[index], shape)
        output = build(OP_TYPE, *inputs, domain=DOMAIN, **stored)
        node = output.producer()
        assert node is not None
        node.doc_string = site.anchor.name
        if splits and attention.output.merged_heads:
            output = build("Reshape", output, build.constant([0, 0, -1]))
        writer.bind(site.result, output)
        return Lowered(node)

    def define_ops(self, editor: Editor) -> None:
        """Gives the model the op's one body, and gives every node the inputs that this reads."""
        model = editor.model
        nodes = [x for x in model.graph.all_nodes() if (x.domain, x.op_type) == (DOMAIN, OP_TYPE)]
        terms = max(node.attributes["fills"].value.size for node in nodes)
        used = {i for node in nodes for i, value in enumerate(node.inputs) if value is not None}
        for node in nodes:
            _pad(node, terms, used, editor.builder(node))
        function = function_for(nodes, self._opset)
        model.functions[function.identifier()] = function
        model.opset_imports[DOMAIN] = VERSION

    def complete(self, model: ir.Model) -> None:
        raise_ir_version(model, 8)  # the first with local functions

    def model_notes(self, modes: Collection[str | None]) -> list[str]:
        if "fp16" not in modes:
            return []
        return [
            "on CPUs, fp16 rounds only the probabilities; the products stay in fp32",
            "on CUDA, fp16 needs Q, K and V to lie within ±65,504",
        ]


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
