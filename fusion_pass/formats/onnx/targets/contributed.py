"""The `ort` target: ONNX Runtime's own MultiHeadAttention and GroupQueryAttention."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion_pass.formats.onnx.targets.stock import INSTEAD, StockNode, StockTarget
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.view import Node
from fusion_pass.lower.stock_call import StockCall
from fusion_pass.match.site import Site
from fusion_pass.op.attention import ABSORBING

_INT32 = np.dtype(np.int32)


class Contributed(StockTarget):
    domain = "com.microsoft"

    def is_settled(self, anchor: Node) -> bool:
        return anchor.op.startswith(f"{self.domain}.") and anchor.op.endswith("Attention")

    def keeps_halves(self, site: Site) -> bool:
        return True

    def cannot_take(self, call: StockCall) -> str | None:
        if not all(isinstance(call.size[axis], int) for axis in "hg"):
            return f"its number of heads is known only at run time; {INSTEAD}"
        if call.attention.softcap and not self._suits_grouped_op(call):
            return f"MultiHeadAttention has no soft cap; {INSTEAD}"
        return None

    def node(self, call: StockCall) -> StockNode:
        return _grouped(call) if self._suits_grouped_op(call) else _multi_head(call)

    def _suits_grouped_op(self, call: StockCall) -> bool:
        """It is always causal. With a cache it takes no batch of prompts."""
        depth, width = call.size["d"], call.size["e"]
        fits = isinstance(depth, int) and depth % 8 == 0 and depth == width
        return self._unspecified_padding and call.mask.causal and fits

    def complete(self, model: ir.Model) -> None:
        """The ops suit every opset."""

    def model_notes(self, modes: Collection[str | None]) -> list[str]:
        notes = []
        if set(modes) - {"fp32"}:
            notes.append(
                "ONNX Runtime will ignore fast, fp16, bf16 and int8, as its ops have no such "
                "setting"
            )
        if self._has_halves:
            notes.append(
                "ONNX Runtime will ignore fp32 where a GPU falls back to its plain kernel, which "
                "holds the scores in 16 bits as the source did"
            )
        return notes


def _multi_head(call: StockCall) -> StockNode:
    """It has no grouped heads, so a group's become more rows, which spares copies of K and V."""
    folds = call.size["g"] != 1
    attributes: dict[str, Any] = {"num_heads": call.size["h"], "scale": call.scale}
    if call.mask.causal and not folds:
        attributes |= {"unidirectional": 1, "mask_filter_value": ABSORBING}
    is_split = call.orders[1] != "bshd" and call.size["d"] == call.size["e"]
    k, v = ("b h j d", "b h j e") if is_split else ("b j hd", "b j he")
    operands = call.query("b gi hd"), call.key(k), call.value(v)
    inputs = *operands, None, None, call.added(folded=folds)
    return StockNode("MultiHeadAttention", inputs, attributes, "b gi he")


def _grouped(call: StockCall) -> StockNode:
    size = call.size
    last, total = (recipe.cast(recipe.size(n), _INT32) for n in (size["j"] - 1, size["j"]))
    operands = call.query("b i hgd"), call.key("b j hd"), call.value("b j he")
    lengths = recipe.expand(last, [size["b"]]), total
    inputs = *operands, None, None, *lengths, None, None, None, call.added(folded=False)
    attributes = {"num_heads": size["h"] * size["g"], "kv_num_heads": size["h"]}
    numbers = {"scale": call.scale, "softcap": call.attention.softcap}
    return StockNode("GroupQueryAttention", inputs, attributes | numbers, "b i hge", 3)
