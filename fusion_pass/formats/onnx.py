"""ONNX models, on their way to the `native` target."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import onnx

from fusion_pass.attention import Attention
from fusion_pass.errors import MissingRuntimeError
from fusion_pass.formats.draft import Evidence
from fusion_pass.graph.onnx_convert import to_ir, to_proto
from fusion_pass.graph.onnx_editor import Editor
from fusion_pass.graph.onnx_load import load
from fusion_pass.graph.onnx_view import read_view
from fusion_pass.graph.recipe import Recipe
from fusion_pass.graph.sources import ModelSource, name_of
from fusion_pass.graph.view import Node
from fusion_pass.lower import native
from fusion_pass.lower.native_op import precisions, with_precisions
from fusion_pass.match.site import Site
from fusion_pass.runtime.library import has_bf16_products, library_path
from fusion_pass.runtime.ort import CUDA, onnxruntime
from fusion_pass.verify.auto import faster_modes
from fusion_pass.verify.onnx_excerpt import OnnxExcerpts
from fusion_pass.verify.onnx_subject import OnnxSubject


class OnnxDraft:
    target = "native"

    def __init__(self, source: ModelSource) -> None:
        self._proto = load(source)
        self._model = to_ir(self._proto, name_of(source))
        self.view = read_view(self._model)
        self.names_masks = native.takes_named_masks(self._model)
        self.fused_already = len(precisions(self._proto))

    def obstacle(self, attention: Attention[Recipe]) -> str | None:
        return native.obstacle(attention, self._model)

    def is_settled(self, anchor: Node) -> bool:
        return False

    def require_runtime(self) -> None:
        onnxruntime()

    def rewrite(self, sites: Sequence[Site], *, evidence: bool) -> Evidence | None:
        model, library, notes = self._model, True, []
        try:
            library_path()
        except MissingRuntimeError as error:
            library, notes = False, [f"the op's function body was checked, not the kernel: {error}"]
        before = to_proto(model, self._proto) if evidence else None
        editor, lowered = Editor(model, self.view), []
        for site in sites:
            op = native.lower(editor, site)
            lowered.append((site, op, [editor.replace(*pair) for pair in site.replacements]))
        native.define_op(editor)
        cutter = OnnxExcerpts(model, self.view, library=library) if evidence else None
        excerpts = [cutter.cut(*item) for item in lowered] if cutter else []
        editor.commit()
        self._proto = to_proto(model, self._proto)
        if before is None:
            return None
        faster = faster_modes() if library else []
        source, fused = (OnnxSubject(proto, library) for proto in (before, self._proto))
        return Evidence(source, fused, excerpts, faster, notes)

    def still_holds(self, node: Node) -> bool:
        return node.handle.graph is not None

    def finish(self, modes: Mapping[str, str]) -> onnx.ModelProto:
        return with_precisions(self._proto, modes) if modes else self._proto

    def precision_notes(self, modes: Collection[str | None]) -> list[str]:
        notes = []
        if "fp16" in modes:
            notes.append("on CPUs, fp16 rounds only the probabilities; the products stay in fp32")
            notes.append("on CUDA, fp16 needs Q, K and V to lie within ±65,504")
        with suppress(MissingRuntimeError):
            if "fast" in modes and CUDA in onnxruntime().get_available_providers():
                notes.append("on CUDA, fast is the same as fp32")
        with suppress(MissingRuntimeError):
            if "bf16" in modes and not has_bf16_products():
                notes.append(
                    "this CPU has no AVX-512 bf16 instructions, so here bf16 rounds only the "
                    "probabilities; the products stay in fp32"
                )
        return notes
