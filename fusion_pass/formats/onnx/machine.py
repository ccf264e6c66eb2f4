"""What this machine's kernels make of the precision modes."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from fusion_pass.errors import MissingRuntimeError
from fusion_pass.formats.onnx.sessions import CUDA, onnxruntime
from fusion_pass.kernels.library import LOOPS, loop_for


def faster_modes() -> list[str]:
    """Those that differ from fp32 and from each other on this CPU. fp16 is the same as fast."""
    firsts: dict[str, str] = {}
    for mode in ("fast", "bf16", "int8"):
        firsts.setdefault(loop_for(mode), mode)
    return [*firsts.values()]


def notes_on_this_machine(modes: Collection[str | None]) -> list[str]:
    notes = []
    with suppress(MissingRuntimeError):
        if "fast" in modes and CUDA in onnxruntime().get_available_providers():
            notes.append("on CUDA, fast is the same as fp32")
    with suppress(MissingRuntimeError):
        for mode, own in (("bf16", "pairs"), ("int8", "bytes")):
            if mode in modes and (loop := loop_for(mode)) != own:
                notes.append(
                    f"on this CPU, {mode} multiplies in {LOOPS[loop]}, as nothing else within its "
                    "bound is clearly faster"
                )
    return notes
