"""Writes a folder that runs a fused model from C++, with no Python. See docs/deployment.md."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fusion_pass import pipeline
from fusion_pass.bundle import cuda, ort
from fusion_pass.bundle.folder import BUNDLE, write_manifest
from fusion_pass.bundle.sample import write_sample
from fusion_pass.errors import OptionError
from fusion_pass.formats.choice import ONNX_TARGETS
from fusion_pass.formats.sources import is_openvino
from fusion_pass.formats.staging import staging
from fusion_pass.progress import Progress
from fusion_pass.report import Report


def make_bundle(
    model: Path,
    folder: Path,
    options: pipeline.Options,
    architectures: Sequence[str],
    progress: Progress,
) -> Report:
    """Fuses whatever is not fused yet. `architectures` are those to compile for CUDA."""
    target = options.target or _usual_target(model)
    capabilities = cuda.capabilities(architectures)
    if capabilities and target != "native":
        raise OptionError(f"only the target native runs our CUDA kernel, and this is {target}")
    with staging(folder, BUNDLE) as new:
        fused, report = pipeline.run(model, replace(options, target=target), progress)
        progress("Saving", 0, 0)
        if target in ONNX_TARGETS:
            facts = ort.write(fused, new, target)
            write_sample(new / ort.MODEL, new, options.inputs, report)
            if capabilities:
                facts["cuda"] = cuda.write(fused, new, capabilities, report, progress)
        else:
            from fusion_pass.bundle import openvino

            write_sample(fused, new, options.inputs, report)
            facts = openvino.write(fused, new, options.device)
        write_manifest(new, {"target": target, **facts})
    return report


def _usual_target(model: Path) -> str:
    if not is_openvino(model):
        return "native"
    from fusion_pass.bundle import openvino

    return openvino.usual_target(model)
