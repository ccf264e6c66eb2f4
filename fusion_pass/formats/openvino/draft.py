"""OpenVINO models, and ONNX ones through OpenVINO's reader, on their way to IR."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from fusion_pass.errors import OptionError
from fusion_pass.formats.draft import Evidence, rewriting
from fusion_pass.formats.openvino.devices import is_gpu, require_device
from fusion_pass.formats.openvino.editor import Editor
from fusion_pass.formats.openvino.op import fused_ops, set_precisions
from fusion_pass.formats.openvino.package import OvModel
from fusion_pass.formats.openvino.read import read
from fusion_pass.formats.openvino.targets import gpu, stock
from fusion_pass.formats.openvino.verify.excerpt import OpenVinoExcerpts
from fusion_pass.formats.openvino.verify.subject import OpenVinoSubject
from fusion_pass.formats.openvino.view.reader import read_view
from fusion_pass.formats.openvino.walk import all_nodes
from fusion_pass.formats.sources import ModelSource, name_of
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import Node, Value
from fusion_pass.match.site import Masks, Site
from fusion_pass.passes.distribute import distributed
from fusion_pass.passes.quantised import unrounded

_MARK = ["fusion_pass", "target"]  # in the model's rt_info
_STOCK = "ScaledDotProductAttention"


class OpenVinoDraft:
    masks = Masks.NAMED

    def __init__(self, source: ModelSource, target: str | None, device: str) -> None:
        require_device(device)
        self._model, self._labels = read(source)
        self.fused_already = len(list(fused_ops(self._model)))
        self.target = target or ("openvino-gpu" if self.fused_already else "openvino")
        self._device, self._is_stock = device, self.target == "openvino"
        self._lowering = stock if self._is_stock else gpu
        if self._is_stock and self.fused_already:
            raise OptionError(
                f"{name_of(source)}: holds our own op, which stock OpenVINO cannot load; "
                "fuse the original, or choose the target openvino-gpu"
            )
        self.view = read_view(self._model, self._labels)
        self._source = self._swap(distributed(self.view))  # if the model has been changed already
        self._rounded: OvModel | None = None
        self._is_marked = self._model.has_rt_info(_MARK)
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
        return stock.is_dense(site) if self._is_stock else site.is_dense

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
        cutter = OpenVinoExcerpts(editor, self.view, self._device) if evidence else None
        excerpts = [cutter.cut(*item) for item in lowered] if cutter else []
        editor.commit()
        model.set_rt_info(self.target, _MARK)
        self._kept = {node.get_friendly_name() for node in all_nodes(model)}
        if before is None:
            return None
        on_kernel = not self._is_stock and is_gpu(self._device)
        notes = []
        if not self._is_stock and not on_kernel:
            notes.append(
                f"the op's definition was checked on {self._device}, not the kernel; "
                "--device GPU checks that"
            )
        source = OpenVinoSubject.of(before)
        fused = OpenVinoSubject.of(model, self._device, like=before)
        rounded = self._rounded and OpenVinoSubject.of(self._rounded, like=before)
        return Evidence(source, fused, excerpts, ["fast"] * on_kernel, notes, rounded=rounded)

    def site_notes(self, anchor: Node) -> list[str]:
        return []

    def may_pack(self, sites: Sequence[Site]) -> bool:
        return False

    def is_packed(self, anchor: Node) -> bool:
        return False

    def still_holds(self, node: Node) -> bool:
        return node.name in self._kept

    def finish(self, modes: Mapping[str, str]) -> OvModel:
        set_precisions(self._model, modes)
        return self._source or self._model

    def model_notes(self, modes: Collection[str | None]) -> list[str]:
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
