"""Chooses the format that serves a model and a target. OpenVINO is imported only if needed."""

from __future__ import annotations

from typing import Any

from fusion_pass.errors import OptionError
from fusion_pass.formats.draft import Draft, Output
from fusion_pass.formats.onnx.draft import ONNX_TARGETS, OnnxDraft
from fusion_pass.formats.onnx.output import OnnxOutput
from fusion_pass.formats.onnx.sessions import names_cuda
from fusion_pass.formats.sources import ModelSource, is_openvino, name_of

__all__ = ["ONNX_TARGETS", "TARGETS", "open_draft", "output_for"]

TARGETS = (*ONNX_TARGETS, "openvino", "openvino-cpu", "openvino-gpu")


def open_draft(
    source: ModelSource,
    target: str | None,
    device: str | None,
    unspecified_padding: bool,
    pack: bool,
) -> Draft:
    """`device` is the OpenVINO device that is to check the fused model."""
    if names_cuda(device):
        raise OptionError(
            "a fused ONNX file runs on CUDA as it is; `verify --device CUDA` checks it there"
        )
    if target not in ONNX_TARGETS and (target or is_openvino(source)):
        from fusion_pass.formats.openvino.draft import OpenVinoDraft

        return OpenVinoDraft(
            source, target, "CPU" if device is None else device, unspecified_padding, pack
        )
    if is_openvino(source):
        raise OptionError(
            f"{name_of(source)}: is OpenVINO IR, so its target must be openvino, "
            "openvino-cpu or openvino-gpu"
        )
    if device is not None:
        raise OptionError("a device can be chosen only for OpenVINO's targets")
    return OnnxDraft(source, target or "native", unspecified_padding, pack)


def output_for(model: Any, source: ModelSource) -> Output:
    if not is_openvino(model):
        return OnnxOutput(model, source)
    from fusion_pass.formats.openvino.output import OpenVinoOutput

    return OpenVinoOutput(model, source)
