"""The `native` target: fusion_pass::SDPA, with a model-local function as its body."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

import onnx_ir as ir

from fusion_pass.formats.onnx import body
from fusion_pass.formats.onnx.editor import Editor, raise_ir_version
from fusion_pass.formats.onnx.op import in_view, is_newer
from fusion_pass.formats.onnx.targets.target import Lowered
from fusion_pass.formats.onnx.view import standard_opset
from fusion_pass.graph.names import DOMAIN, NATIVE_OP, OP_TYPE
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import Node
from fusion_pass.match.site import Masks, Site
from fusion_pass.op import stored
from fusion_pass.op.attention import Attention
from fusion_pass.op.features import PLAIN, STEP, TERMS, features

_BEFORE_OPSET_9 = PLAIN | {"scales", "terms", "add", "bias"}


class Native:
    runs_our_kernel = True
    accepts = TERMS | STEP

    def __init__(self, model: ir.Model) -> None:
        self._opset, self._is_newer = standard_opset(model), is_newer(model)
        # Opset 9 is the first with Where, and 11 the first with Range.
        named = Masks.INDEXED if self._opset >= 11 else Masks.NAMED
        self.masks = named if self._opset >= 9 else Masks.OPAQUE
        self._calls: dict[ir.Node, Attention[Recipe]] = {}

    def obstacle(self, site: Site) -> str | None:
        if self._is_newer:
            return stored.NEWER
        if self._opset < 7 or (self._opset < 9 and features(site.attention) - _BEFORE_OPSET_9):
            return (
                f"opset {self._opset} lacks ops that the fused op's body needs; "
                "export at opset 9 or later"
            )
        if self._opset < 11 and site.attention.has_step:
            return "the op's cache and rotation need opset 11 or later"
        return None

    def is_dense(self, site: Site) -> bool:
        return site.is_dense

    def is_settled(self, anchor: Node) -> bool:
        """The matcher does not read our op, so no site is."""
        return False

    def unspecified(self, site: Site) -> None:
        """The op is exact at no cost."""

    def lower(self, editor: Editor, site: Site) -> Lowered:
        writer, build = editor.writer(site.anchor), editor.builder(site.anchor.handle)
        inputs = map(writer.write, site.attention.inputs.values())
        attributes: dict[str, Any] = stored.encode(site.attention)
        results = [site.result, *site.presents]
        node = build(
            OP_TYPE, *inputs, domain=DOMAIN, output_count=len(results), **attributes
        ).producer()
        assert node is not None
        node.doc_string, self._calls[node] = site.anchor.name, site.attention
        for result, output in zip(results, node.outputs, strict=True):
            writer.bind(result, output)
        for present, output in zip(site.presents, node.outputs[1:], strict=True):
            output.dtype = ir.DataType.from_numpy(present.dtype)  # the runtime does not infer it
        return Lowered(node)

    def define_ops(self, editor: Editor) -> None:
        """Ops from an earlier fusion share the one body, so they move to today's version."""
        for node in editor.view.all_nodes():
            if node.op == NATIVE_OP:
                self._calls[node.handle] = in_view(node).map(partial(recipe.existing, node.graph))
        body.define(editor.model, self._calls, editor.names)

    def complete(self, model: ir.Model) -> None:
        raise_ir_version(model, 8)  # the first with local functions

    def model_notes(self, modes: Collection[str | None]) -> list[str]:
        notes = []
        if "fp16" in modes:
            notes.append("on CPUs, fp16 is the same as fast; the products stay in fp32")
            notes.append("on CUDA, fp16 needs Q, K and V to lie within ±65,504")
        if "int8" in modes:
            notes.append("on CUDA, int8 takes integers only for long rows on an H100 or H200")
        return notes
