"""The `openvino-gpu` target: our own op in IR, which `compile_openvino` gives our OpenCL kernel."""

from __future__ import annotations

from fusion_pass.formats.openvino.editor import Editor
from fusion_pass.formats.openvino.gpu.source import ACCEPTS
from fusion_pass.formats.openvino.op import FusionPassSDPA
from fusion_pass.match.site import Site
from fusion_pass.op.features import refusal


def obstacle(site: Site) -> str | None:
    return refusal(site.attention, ACCEPTS, "the target openvino-gpu")


def is_dense(site: Site) -> bool:
    return site.is_dense


def lower(editor: Editor, site: Site) -> None:
    """Adds the op beside the nodes that it is to replace."""
    writer = editor.writer(site.anchor)
    op = FusionPassSDPA.of(site.attention.map(writer.write))
    editor.builder(site.anchor).named(op, "SDPA")
    for result, output in zip((site.result, *site.presents), op.outputs(), strict=True):
        writer.bind(result, output)
