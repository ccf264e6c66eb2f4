"""ONNX models, on their way to one of the targets that write ONNX."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import onnx
import onnx_ir as ir

from fusion_pass.errors import MissingRuntimeError, OptionError
from fusion_pass.formats.draft import Evidence, has_key_masks, packing, rewriting
from fusion_pass.formats.onnx.branches import take_chosen_branches
from fusion_pass.formats.onnx.convert import to_ir, to_proto
from fusion_pass.formats.onnx.editor import Editor, remove_dead
from fusion_pass.formats.onnx.in_place import count_from_the_mask
from fusion_pass.formats.onnx.load import load
from fusion_pass.formats.onnx.machine import notes_on_this_machine
from fusion_pass.formats.onnx.op import precisions, with_precisions
from fusion_pass.formats.onnx.packing import Packed, pack
from fusion_pass.formats.onnx.sessions import installed_release, onnxruntime, register
from fusion_pass.formats.onnx.shapes import restate_shapes, unnamed_tensors
from fusion_pass.formats.onnx.targets.contributed import Contributed
from fusion_pass.formats.onnx.targets.native import Native
from fusion_pass.formats.onnx.targets.standard import Standard
from fusion_pass.formats.onnx.targets.target import OnnxTarget
from fusion_pass.formats.onnx.verify.blanks import Blank, blanked, write_blanks
from fusion_pass.formats.onnx.verify.excerpt import OnnxExcerpts
from fusion_pass.formats.onnx.verify.padding import Padding
from fusion_pass.formats.onnx.verify.subject import OnnxSubject
from fusion_pass.formats.onnx.view import read_view
from fusion_pass.formats.sources import ModelSource, name_of
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import Node, Value
from fusion_pass.kernels.library import faster_modes
from fusion_pass.match.site import Site
from fusion_pass.op.features import refusal
from fusion_pass.passes.distribute import distributed
from fusion_pass.passes.in_place import InPlace
from fusion_pass.passes.quantised import unrounded
from fusion_pass.passes.unhide import unhidden

# Each is given the model, and whether the outputs at padded positions are unspecified.
ONNX_TARGETS: dict[str, Callable[[ir.Model, bool], OnnxTarget]] = {
    "native": lambda model, _: Native(model),
    "onnx": lambda model, unspecified_padding: Standard(
        model, installed_release(), unspecified_padding=unspecified_padding
    ),
    "ort": lambda model, unspecified_padding: Contributed(
        model, unspecified_padding=unspecified_padding
    ),
}


class OnnxDraft:
    def __init__(
        self, source: ModelSource, target: str, unspecified_padding: bool, packs: bool
    ) -> None:
        # The model has three forms. The matcher reads the view, and the editor changes the onnx-ir
        # model. The proto is what was loaded, until `rewrite` makes it what is to be saved.
        self._proto = load(source)
        self._model = to_ir(self._proto, name_of(source))
        self.view = read_view(self._model)
        if take_chosen_branches(self._model, self.view):
            # The check captures and nudges tensors of the source, which must be in its reach.
            self._proto, self.view = to_proto(self._model, self._proto), read_view(self._model)
        swaps = [self._swap(find(self.view)) for find in (unhidden, distributed)]
        self._is_prepared, self._is_unrounded = any(swaps), False
        self.target = target
        self._target = ONNX_TARGETS[target](self._model, unspecified_padding)
        self.masks = self._target.masks
        ours = len(precisions(self._proto))
        if ours and not self._target.runs_our_kernel:
            raise OptionError(
                f"{name_of(source)}: holds our own op, which cannot become a stock one; "
                "fuse the original, or choose the target native"
            )
        self.fused_already = ours + sum(map(self.is_settled, self.view.all_nodes()))
        self._notes: dict[Node, list[str]] = {}
        self._ops: dict[Node, ir.Node] = {}
        self._in_place: InPlace | None = None
        self._packs, self._unspecified = packs and self._target.runs_our_kernel, unspecified_padding
        self._packed = Packed()
        self._padding: Padding | None = None

    def unround(self, is_wanted: Callable[[str], bool]) -> Collection[str]:
        found = unrounded(self.view, is_wanted)
        self._is_unrounded = self._swap([pair for pairs in found.values() for pair in pairs])
        return found.keys()

    def _swap(self, found: Sequence[tuple[Value, Recipe]]) -> bool:
        if not found:
            return False
        editor = Editor(self._model, self.view)
        for pair in found:
            editor.replace(*pair)
        editor.commit()
        self.view = read_view(self._model)
        return True

    def obstacle(self, site: Site) -> str | None:
        unknown = refusal(site.attention, self._target.accepts, f"the target {self.target}")
        return unknown or self._target.obstacle(site)

    def is_dense(self, site: Site) -> bool:
        return self._target.is_dense(site)

    def is_settled(self, anchor: Node) -> bool:
        return self._target.is_settled(anchor)

    def require_runtime(self) -> None:
        onnxruntime()

    def rewrite(
        self, sites: Sequence[Site], *, evidence: bool, in_place: InPlace | None = None
    ) -> Evidence | None:
        editor, self._in_place = Editor(self._model, self.view), in_place
        if evidence:
            return self._rewrite_with_evidence(editor, sites)
        self._lower(editor, sites)
        self._commit(editor, sites)
        return None

    def _rewrite_with_evidence(self, editor: Editor, sites: Sequence[Site]) -> Evidence:
        """Also gives the model before and after, and each site's excerpt of both.

        Where a site's output is unspecified, both models get zeros there. The nodes that find those
        places are written first, and stay until both models have been copied.
        """
        library, notes = self._library()
        blanks: dict[str, Blank] = {}
        for site in sites:
            blanks |= write_blanks(editor, site, self._target.unspecified(site))
        loaded = self._proto
        is_as_loaded = self._is_prepared and not (blanks or self._is_unrounded)
        before = (
            self._proto if is_as_loaded else blanked(to_proto(self._model, self._proto), blanks)
        )

        # Until the commit, the old nodes and the new stand side by side, and both can be cut out.
        lowered = self._lower(editor, sites)
        cutter = OnnxExcerpts(editor, self.view, blanks, self._target.complete, library=library)
        excerpts = [cutter.cut(*item) for item in lowered]
        self._commit(editor, sites, keep=[value for blank in blanks.values() for value in blank])
        after = blanked(self._proto, blanks)

        if blanks:
            editor.remove_dead()
            self._proto = to_proto(self._model, self._proto)
        subjects = OnnxSubject(before, library, padding=self._padding), OnnxSubject(after, library)
        modes = faster_modes() if library else []
        packed = self._packed
        rounded = replace(subjects[0], proto=loaded) if self._is_unrounded and not blanks else None
        return Evidence(
            *subjects, excerpts, modes, notes, packed.requantises, packed.has_checks, rounded
        )

    def _lower(
        self, editor: Editor, sites: Sequence[Site]
    ) -> list[tuple[Site, ir.Node, list[ir.Value]]]:
        """Each site, its op, and the values that are to replace its own."""
        lowered = []
        for site in sites:
            with rewriting(site):
                result = self._target.lower(editor, site)
                values = [editor.replace(*pair) for pair in site.replacements]
            self._notes[site.anchor], self._ops[site.anchor] = result.notes, result.op
            lowered.append((site, result.op, values))
        self._target.define_ops(editor)
        return lowered

    def _commit(
        self, editor: Editor, sites: Sequence[Site], keep: Collection[ir.Value] = ()
    ) -> None:
        editor.commit(keep)
        if self._in_place:
            count_from_the_mask(editor, self._in_place)
            editor.finish(keep)
        self._target.complete(self._model)
        if self.may_pack(sites):
            self._pack()
        restate_shapes(self._model, unnamed_tensors(self._proto))
        self._proto = to_proto(self._model, self._proto)

    def may_pack(self, sites: Sequence[Site]) -> bool:
        if not self._packs or any(site.unspecified for site in sites):
            return False
        return self._unspecified or has_key_masks(sites)

    def _pack(self) -> None:
        with packing():
            self._packed = pack(self._model, unspecified=self._unspecified)
        if masks := {name: mask.name or "" for name, mask in self._packed.real.items()}:
            self._padding = Padding(to_proto(self._model, self._proto), masks)
            remove_dead(self._model)

    def is_packed(self, anchor: Node) -> bool:
        return self._ops[anchor] in self._packed.ops

    def _library(self) -> tuple[bool, list[str]]:
        """Whether verification is to register it, and what the report should say if it cannot."""
        try:
            if self._target.runs_our_kernel:
                register(onnxruntime().SessionOptions())
        except MissingRuntimeError as error:
            return False, [f"the op's function body was checked, not the kernel: {error}"]
        return self._target.runs_our_kernel, []

    def site_notes(self, anchor: Node) -> list[str]:
        return self._notes[anchor]

    def still_holds(self, node: Node) -> bool:
        return node.handle.graph is not None

    def finish(self, modes: Mapping[str, str]) -> onnx.ModelProto:
        return with_precisions(self._proto, modes) if modes else self._proto

    def model_notes(self, modes: Collection[str | None]) -> list[str]:
        notes = self._packed.notes + self._target.model_notes(modes)
        return notes + (notes_on_this_machine(modes) if self._target.runs_our_kernel else [])
