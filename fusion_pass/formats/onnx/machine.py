"""What this machine's kernels make of the precision modes."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from fusion_pass.errors import MissingRuntimeError
from fusion_pass.formats.onnx.sessions import CUDA, onnxruntime
from fusion_pass.kernels.library import has_bf16_products


def faster_modes() -> list[str]:
    """The modes that beat fp32 on this CPU, slowest first. fp16 is never faster than fast."""
    return ["fast", "bf16"] if has_bf16_products() else ["fast"]


def notes_on_this_machine(modes: Collection[str | None]) -> list[str]:
    notes = []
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
