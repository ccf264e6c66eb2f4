"""What this machine's kernels make of the precision modes."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from fusion_pass.errors import MissingRuntimeError
from fusion_pass.formats.onnx.sessions import CUDA, onnxruntime
from fusion_pass.kernels.library import notes_on_loops


def notes_on_this_machine(modes: Collection[str | None]) -> list[str]:
    notes = []
    with suppress(MissingRuntimeError):
        if "fast" in modes and CUDA in onnxruntime().get_available_providers():
            notes.append("on CUDA, fast is the same as fp32")
    return notes + notes_on_loops(modes)
