"""ONNX models, on their way to one of the targets that write ONNX."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

import onnx
import onnx_ir as ir

from fusion_pass.errors import MissingRuntimeError
from fusion_pass.formats.draft import Evidence
from fusion_pass.graph.onnx_convert import to_ir, to_proto
from fusion_pass.graph.onnx_editor import Editor
from fusion_pass.graph.onnx_load import load
from fusion_pass.graph.onnx_view import read_view
from fusion_pass.graph.sources import ModelSource, name_of
from fusion_pass.graph.view import Node
from fusion_pass.lower.native import Native
from fusion_pass.lower.native_op import precisions, with_precisions
from fusion_pass.lower.onnx import Standard
from fusion_pass.lower.ort import Contributed
from fusion_pass.lower.target import OnnxTarget
from fusion_pass.match.site import Site
from fusion_pass.runtime.library import has_bf16_products, library_path
from fusion_pass.runtime.ort import CUDA, installed_release, onnxruntime
from fusion_pass.verify.auto import faster_modes
from fusion_pass.verify.onnx_excerpt import OnnxExcerpts
from fusion_pass.verify.onnx_subject import OnnxSubject
from fusion_pass.verify.variants import Blank, blanked

# Each is given the model, and whether the outputs at padded positions are unspecified.
ONNX_TARGETS: dict[str, Callable[[ir.Model, bool], OnnxTarget]] = {
    "native": lambda model, _: Native(model),
    "onnx": lambda model, loose: Standard(model, installed_release(), loose=loose),
    "ort": lambda model, loose: Contributed(model, loose=loose),
}


class OnnxDraft:
    def __init__(self, source: ModelSource, target: str = "native", loose: bool = False) -> None:
        self._proto = load(source)
        self._model = to_ir(self._proto, name_of(source))
        self.view = read_view(self._model)
        self.target, self._target = target, ONNX_TARGETS[target](self._model, loose)
        self.names_masks = self._target.names_masks
        settled = sum(map(self.is_settled, self.view.all_nodes()))
        self.fused_already = len(precisions(self._proto)) + settled
        self._notes: dict[Node, list[str]] = {}

    def obstacle(self, site: Site) -> str | None:
        return self._target.obstacle(site)

    def is_settled(self, anchor: Node) -> bool:
        return self._target.is_settled(anchor)

    def require_runtime(self) -> None:
        onnxruntime()

    def rewrite(self, sites: Sequence[Site], *, evidence: bool) -> Evidence | None:
        model, target = self._model, self._target
        editor = Editor(model, self.view)
        marks = self._mark_unspecified(editor, sites) if evidence else {}
        before = self._subject_proto(marks) if evidence else None
        lowered = []
        for site in sites:
            result = target.lower(editor, site)
            self._notes[site.anchor] = result.notes
            lowered.append((site, result.op, [editor.replace(*pair) for pair in site.replacements]))
        target.define_ops(editor)
        if before is None:
            self._commit(editor)
            return None
        library, notes = self._library()
        cutter = OnnxExcerpts(editor, self.view, marks, target.complete, library=library)
        excerpts = [cutter.cut(*item) for item in lowered]
        self._commit(editor)
        after = self._proto
        if marks:
            after = self._subject_proto(marks)
            editor.kept.clear()
            editor.remove_dead()
            self._proto = to_proto(model, self._proto)
        source, fused = (OnnxSubject(proto, library) for proto in (before, after))
        return Evidence(source, fused, excerpts, faster_modes() if library else [], notes)

    def _commit(self, editor: Editor) -> None:
        editor.commit()
        self._target.complete(self._model)
        self._proto = to_proto(self._model, self._proto)

    def _mark_unspecified(self, editor: Editor, sites: Sequence[Site]) -> dict[str, Blank]:
        """By the names of the sites' outputs. Verification puts zeros there in both models."""
        marks = {}
        for site in sites:
            if mark := self._target.unspecified(site):
                old, new = site.replacements[0]
                writer = editor.writer(site.anchor)
                where = writer.build("IsNaN", writer.write(new.using(site.result, mark)))
                marks[old.name] = Blank(where, writer.build.constant(0, new.dtype))
                editor.kept += marks[old.name]
        return marks

    def _subject_proto(self, marks: Mapping[str, Blank]) -> onnx.ModelProto:
        proto = to_proto(self._model, self._proto)
        return blanked(proto, marks) if marks else proto

    def _library(self) -> tuple[bool, list[str]]:
        """Whether verification is to register it, and what the report should say if it cannot."""
        try:
            return self.target == "native" and bool(library_path()), []
        except MissingRuntimeError as error:
            return False, [f"the op's function body was checked, not the kernel: {error}"]

    def site_notes(self, anchor: Node) -> list[str]:
        return self._notes[anchor]

    def still_holds(self, node: Node) -> bool:
        return node.handle.graph is not None

    def finish(self, modes: Mapping[str, str]) -> onnx.ModelProto:
        return with_precisions(self._proto, modes) if modes else self._proto

    def precision_notes(self, modes: Collection[str | None]) -> list[str]:
        notes = self._target.precision_notes(modes)
        if self.target != "native":
            return notes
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
