"""The `openvino-cpu` target: our own op in IR, which our extension runs in the CPU plugin."""

from __future__ import annotations

from collections.abc import Collection

from fusion_pass.formats.openvino.editor import Editor
from fusion_pass.formats.openvino.package import ov
from fusion_pass.formats.openvino.read import core
from fusion_pass.formats.openvino.targets import gpu, stock
from fusion_pass.kernels.library import notes_on_loops
from fusion_pass.match.site import Site
from fusion_pass.op.features import STEP, TERMS, refusal

STAYS_STOCK = "it reads a stored cache, so it gets the stock op, for which the plugin keeps that"


def obstacle(site: Site) -> str | None:
    if stock.reads_stored_cache(site):
        return stock.obstacle(site)
    return refusal(site.attention, TERMS | STEP, "the target openvino-cpu")


def is_dense(site: Site) -> bool:
    return stock.is_dense(site) if stock.reads_stored_cache(site) else site.is_dense


def lower(editor: Editor, site: Site) -> None:
    (stock if stock.reads_stored_cache(site) else gpu).lower(editor, site)


def notes(modes: Collection[str | None]) -> list[str]:
    found = notes_on_loops(modes)
    if modes and core().get_property("CPU", "INFERENCE_PRECISION_HINT") == ov.Type.bf16:
        found.append(
            "on this CPU OpenVINO computes in bfloat16 by default, and converts to float32 for our "
            "op. The stock op is then faster for short inputs, and may be for long ones if the CPU "
            "has AMX; `fusion-pass bench` compares them"
        )
    return found
