"""The files of a bundle for ONNX Runtime."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusion_pass.bundle.folder import copy_library, copy_program
from fusion_pass.formats.onnx.op import precisions
from fusion_pass.formats.onnx.save import save
from fusion_pass.formats.onnx.sessions import OLDEST_RELEASE, installed_release
from fusion_pass.formats.onnx.targets.standard import oldest_runtime
from fusion_pass.graph.names import DOMAIN

if TYPE_CHECKING:
    import onnx

MODEL = "model.onnx"


def write(model: onnx.ModelProto, folder: Path, target: str) -> dict[str, Any]:
    """Returns its part of the manifest."""
    save(model, folder / MODEL)
    copy_program("ort", folder)
    needed = oldest_runtime(model) if target == "onnx" else OLDEST_RELEASE
    made_with, oldest = (
        release and ".".join(map(str, release)) for release in (installed_release(), needed)
    )
    runtime = {"name": "onnxruntime", "made_with": made_with, "oldest": oldest}
    facts: dict[str, Any] = {"model": MODEL, "runtime": runtime}
    defaults = {tensor.name for tensor in model.graph.initializer}
    facts["inputs"] = [value.name for value in model.graph.input if value.name not in defaults]
    facts["outputs"] = [value.name for value in model.graph.output]
    if precisions(model):
        version = next(x.version for x in model.opset_import if x.domain == DOMAIN)
        facts |= {"op_version": version, "library": copy_library(folder)}
    return facts
