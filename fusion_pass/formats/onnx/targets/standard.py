"""The `onnx` target: the standard Attention op."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import onnx
import onnx_ir as ir

from fusion_pass.formats.onnx.proto import all_nodes
from fusion_pass.formats.onnx.targets.opset import OPSET, raise_opset, why_not_raise
from fusion_pass.formats.onnx.targets.stock import INSTEAD, StockNode, StockTarget
from fusion_pass.graph.recipes.expressions import HEAD, varies
from fusion_pass.graph.view import Node
from fusion_pass.lower.stock_call import StockCall
from fusion_pass.match.site import Site

# The first releases of ONNX Runtime whose CPU kernel follows the specification in these things.
_GROUPS_SINCE, _CAPS_SINCE = (1, 23, 1), (1, 27)
_KERNELS_SINCE = {"LpNormalization": (1, 25), "QuantizeLinear": (1, 24)}  # at opset 23


def oldest_runtime(model: onnx.ModelProto) -> tuple[int, ...]:
    """The first release of ONNX Runtime that is sure to run this target's model rightly."""
    needs: list[tuple[int, ...]] = [_GROUPS_SINCE]
    for node in (node for node in all_nodes(model) if not node.domain):
        caps = any(a.name == "softcap" and a.f for a in node.attribute)
        needs.append(_CAPS_SINCE if caps else _KERNELS_SINCE.get(node.op_type, ()))
    return max(needs)


class Standard(StockTarget):
    domain = ""

    def __init__(
        self, model: ir.Model, runtime: tuple[int, ...] | None, *, unspecified_padding: bool
    ) -> None:
        """`runtime` is the release of ONNX Runtime that is installed, if one is."""
        super().__init__(model, unspecified_padding=unspecified_padding)
        self._runtime = runtime or _CAPS_SINCE
        self._blocker = why_not_raise(model) or self._missing_kernel(model)

    def _missing_kernel(self, model: ir.Model) -> str | None:
        """One that the installed runtime has at the model's opset, but not at the raised one."""
        if self._opset >= OPSET:
            return None
        for node in model.graph.all_nodes():
            if not node.domain and self._runtime < _KERNELS_SINCE.get(node.op_type, ()):
                return f"this ONNX Runtime has no kernel there for {node.op_type}"
        return None

    def is_settled(self, anchor: Node) -> bool:
        return anchor.op == "Attention"

    def keeps_halves(self, site: Site) -> bool:
        """The op holds QKᵀ in its tensors' type, whatever its softmax_precision."""
        return site.attention.precision in ("bf16", "fp16", "int8")

    def cannot_take(self, call: StockCall) -> str | None:
        if self._blocker:
            return (
                f"Attention needs opset {OPSET}, and {self._blocker}; "
                "the targets native and ort keep the model's opset"
            )
        if _caps_and_masks(call) and self._runtime < _CAPS_SINCE:
            return f"ONNX Runtime before 1.27 would apply its soft cap after its mask; {INSTEAD}"
        return None

    def node(self, call: StockCall) -> StockNode:
        size, attention = call.size, call.attention
        attributes: dict[str, Any] = {"scale": call.scale}
        attributes["softmax_precision"] = int(ir.DataType.FLOAT)
        notes = []
        if attention.softcap:
            attributes["softcap"] = attention.softcap
        if _caps_and_masks(call):
            notes.append("it needs ONNX Runtime 1.27 or later; older ones mask before they cap")
        # Without the op's grouping, a group's heads become more rows of one head. Before 1.25,
        # ONNX Runtime's grouping rejects a mask that differs between heads.
        by_head = call.mask.added is not None and varies(call.mask.added, HEAD)
        folds = size["g"] != 1 and (by_head or self._runtime < _GROUPS_SINCE)
        if size["g"] != 1 and not folds:
            notes.append("ONNX Runtime 1.23.0, unlike later releases, pairs grouped heads wrongly")
        if call.mask.causal and not folds:
            attributes["is_causal"] = 1
        heads, rows = ("h", "gi") if folds else ("hg", "i")
        counts = size["h"] * (1 if folds else size["g"]), size["h"]
        fixed = all(isinstance(count, int) for count in counts) and _has_stated_width(call)
        if fixed and call.orders.count("bshd") > 2:
            attributes["q_num_heads"], attributes["kv_num_heads"] = counts
            q, k, v, output = f"b {rows} {heads}d", "b j hd", "b j he", f"b {rows} {heads}e"
        else:
            q, k, v, output = f"b {heads} {rows} d", "b h j d", "b h j e", f"b {heads} {rows} e"
        inputs = call.query(q), call.key(k), call.value(v), call.added(folded=folds)
        return StockNode("Attention", inputs, attributes, output, notes=notes)

    def complete(self, model: ir.Model) -> None:
        raise_opset(model)

    def model_notes(self, modes: Collection[str | None]) -> list[str]:
        notes = []
        if self._has_halves and {"fp32", "fast"} & set(modes):
            notes.append(
                "ONNX Runtime's CPU kernel ignores softmax_precision, so for fp32 the 16-bit "
                "tensors are widened; fp16 or bf16 leaves them, which is faster on a GPU"
            )
        if set(modes) - {"fp32"}:
            notes.append(
                "every runtime will ignore fast, fp16, bf16 and int8, as Attention has no such "
                "modes: it computes in its tensors' type, and float16 scores may overflow"
            )
        if self._opset > 24:
            notes.append(f"at opset {self._opset}, ONNX Runtime takes Attention apart again")
        elif self._opset < OPSET:
            notes.append(f"the opset was raised from {self._opset} to {OPSET}")
        return notes


def _has_stated_width(call: StockCall) -> bool:
    """With merged heads, ONNX's shape inference takes a width of V that it does not know for 0."""
    tensor = call.value("b j he")
    if (value := tensor.value) and (value.producer is None or value.is_output):
        return isinstance((value.declared or [None])[-1], int)
    return isinstance(tensor.shape[-1], int)


def _caps_and_masks(call: StockCall) -> bool:
    return bool(call.attention.softcap) and call.mask.added is not None
