"""OpenVINO models, and ONNX ones through OpenVINO's reader, on their way to IR."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusion_pass.errors import MissingRuntimeError, OptionError
from fusion_pass.formats.draft import Evidence, has_key_masks, packing, rewriting
from fusion_pass.formats.openvino.cpu.extension import extension_path
from fusion_pass.formats.openvino.cpu.projections import join_projections
from fusion_pass.formats.openvino.devices import is_gpu, require_device
from fusion_pass.formats.openvino.editor import Editor
from fusion_pass.formats.openvino.gpu.source import ACCEPTS
from fusion_pass.formats.openvino.op import (
    CPU_TARGET,
    MARK,
    FusionPassSDPA,
    fused_ops,
    set_precisions,
    target_of,
)
from fusion_pass.formats.openvino.package import OvModel, OvNode
from fusion_pass.formats.openvino.packing import Packed, pack
from fusion_pass.formats.openvino.read import read
from fusion_pass.formats.openvino.targets import cpu, gpu, stock
from fusion_pass.formats.openvino.verify.blame import BLAME, without_the_plugins_fusion
from fusion_pass.formats.openvino.verify.excerpt import OpenVinoExcerpts
from fusion_pass.formats.openvino.verify.padding import Padding
from fusion_pass.formats.openvino.verify.subject import OpenVinoSubject
from fusion_pass.formats.openvino.view.reader import read_view
from fusion_pass.formats.openvino.walk import all_nodes
from fusion_pass.formats.sources import ModelSource, name_of
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import Node, Value
from fusion_pass.kernels.library import faster_modes
from fusion_pass.match.site import Masks, Site
from fusion_pass.op.features import require
from fusion_pass.passes.distribute import distributed
from fusion_pass.passes.quantised import unrounded

_STOCK = "ScaledDotProductAttention"
_LOWERINGS: dict[str, Any] = {"openvino": stock, "openvino-gpu": gpu, CPU_TARGET: cpu}


class OpenVinoDraft:
    def __init__(
        self,
        source: ModelSource,
        target: str | None,
        device: str,
        unspecified_padding: bool,
        packs: bool,
    ) -> None:
        require_device(device)
        self._model, self._labels = read(source)
        ops, marked = list(fused_ops(self._model)), target_of(self._model)
        self.fused_already = len(ops)
        usual = marked if marked == CPU_TARGET else "openvino-gpu" if ops else "openvino"
        self.target = target or usual
        self._device, self._is_stock = device, self.target == "openvino"
        self._lowering, self._is_for_cpu = _LOWERINGS[self.target], self.target == CPU_TARGET
        if unspecified_padding and not self._is_for_cpu:
            raise OptionError(
                f"of OpenVINO's targets only {CPU_TARGET} gains from unspecified padding"
            )
        if self._is_for_cpu and device != "CPU":
            raise OptionError(f"the target {CPU_TARGET} runs on the device CPU")
        if self.target == "openvino-gpu":
            for op in ops:
                require(op.attention, ACCEPTS, "the target openvino-gpu")
        # On the CPU a site over a stored cache gets the stock op, which has no labels or tables.
        has_stock = self._is_stock or (self._is_for_cpu and self._model.get_variables())
        self.masks = Masks.NAMED if has_stock else Masks.INDEXED
        self._packs, self._unspecified = packs and self._is_for_cpu, unspecified_padding
        self._packed, self._ops = Packed(), dict[Node, OvNode]()
        if self._is_stock and self.fused_already:
            raise OptionError(
                f"{name_of(source)}: holds our own op, which stock OpenVINO cannot load; "
                "fuse the original, or choose one of the other OpenVINO targets"
            )
        self.view = read_view(self._model, self._labels)
        self._source = self._swap(distributed(self.view))  # if the model has been changed already
        self._rounded: OvModel | None = None
        self._is_marked = marked is not None
        softmaxes = (node for node in self.view.all_nodes() if node.op == "Softmax")
        self.fused_already += sum(map(self.is_settled, softmaxes))
        self._kept: set[str] = set()

    def _swap(self, found: Sequence[tuple[Value, Recipe]]) -> OvModel | None:
        """Returns the model as it was, if there is anything to swap."""
        if not found:
            return None
        before, editor = self._model.clone(), Editor(self._model, self.view)
        for pair in found:
            editor.replace(*pair)
        editor.commit()
        self.view = read_view(self._model, self._labels)
        return before

    def unround(self, is_wanted: Callable[[str], bool]) -> Collection[str]:
        found = unrounded(self.view, is_wanted)
        self._rounded = self._swap([pair for pairs in found.values() for pair in pairs])
        self._source = None if self._rounded else self._source
        return found.keys()

    def obstacle(self, site: Site) -> str | None:
        reason: str | None = self._lowering.obstacle(site)
        return reason

    def is_dense(self, site: Site) -> bool:
        return bool(self._lowering.is_dense(site))

    def is_settled(self, anchor: Node) -> bool:
        return self._is_stock and self._is_marked and anchor.kind == _STOCK

    def require_runtime(self) -> None:
        """Reading the model has needed it already."""

    def rewrite(
        self, sites: Sequence[Site], *, evidence: bool, in_place: object = None
    ) -> Evidence | None:
        model = self._model
        before, self._source = (self._source or model.clone()) if evidence else None, None
        editor, lowered = Editor(model, self.view), []
        for site in sites:
            with rewriting(site):
                self._lowering.lower(editor, site)
                lowered.append((site, [editor.replace(*pair) for pair in site.replacements]))
            self._ops[site.anchor] = editor.writer(site.anchor).write(site.result).get_node()
        mark, notes = self._checked_as() if evidence else (self.target, [])
        cutter = OpenVinoExcerpts(editor, self.view, self._device, mark) if evidence else None
        excerpts = [cutter.cut(*item) for item in lowered] if cutter else []
        editor.commit()
        if self._is_for_cpu:
            join_projections(model)
        if self.may_pack(sites):
            self._pack()
        self._kept = {node.get_friendly_name() for node in all_nodes(model)}
        model.set_rt_info(mark, MARK)
        if before is None:
            return None
        source, packed = OpenVinoSubject.of(before), self._packed
        if packed.masks:
            zeroed = [source.outputs[index] for index in packed.zeroed]
            source = replace(source, padding=Padding(packed.masks, source.inputs, zeroed))
        fused = OpenVinoSubject.of(model, self._device, like=before)
        rounded = self._rounded and replace(source, model=self._rounded)
        on_gpu = not self._is_stock and is_gpu(self._device)
        modes = faster_modes() if mark == CPU_TARGET else ["fast"] * on_gpu
        suspect = (without_the_plugins_fusion, BLAME) if self._is_stock else None
        return Evidence(
            source, fused, excerpts, modes, notes, False, packed.has_checks, rounded, suspect
        )

    def _checked_as(self) -> tuple[str, list[str]]:
        """The target that verification compiles the model for, and what the report should say."""
        if self._is_for_cpu:
            try:
                extension_path()
            except MissingRuntimeError as error:
                return "openvino-gpu", [f"the op's definition was checked, not the kernel: {error}"]
        elif not self._is_stock and not is_gpu(self._device):
            what = f"the op's definition was checked on {self._device}, not the kernel"
            return self.target, [f"{what}; --device GPU checks that"]
        return self.target, []

    def _pack(self) -> None:
        sites = {op.get_friendly_name(): anchor.name for anchor, op in self._ops.items()}
        with packing():
            self._packed = pack(self._model, self._labels, sites, unspecified=self._unspecified)

    def site_notes(self, anchor: Node) -> list[str]:
        is_ours = isinstance(self._ops[anchor], FusionPassSDPA)
        return [cpu.STAYS_STOCK] if self._is_for_cpu and not is_ours else []

    def may_pack(self, sites: Sequence[Site]) -> bool:
        has_state = bool(self._model.get_variables())
        return self._packs and not has_state and (self._unspecified or has_key_masks(sites))

    def is_packed(self, anchor: Node) -> bool:
        return self._ops[anchor].get_friendly_name() in self._packed.ops

    def still_holds(self, node: Node) -> bool:
        return node.name in self._kept

    def finish(self, modes: Mapping[str, str]) -> OvModel:
        set_precisions(model := self._source or self._model, modes)
        if self._ops or self.fused_already:
            model.set_rt_info(self.target, MARK)
        return model

    def model_notes(self, modes: Collection[str | None]) -> list[str]:
        if self._is_for_cpu:
            return self._packed.notes + cpu.notes(modes)
        notes = []
        if not self._is_stock:
            if {"bf16", "fp16", "int8"} & set(modes):
                notes.append("the OpenCL kernel computes fp16, bf16 and int8 as it does fast")
            return notes
        if set(modes) - {"fp32"}:
            notes.append(
                "the stock op has no precision setting, so sites that are not fp32 run in the "
                "device's inference precision, which may be coarser than the mode"
            )
        return notes
