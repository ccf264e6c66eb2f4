"""Reads OpenVINO IR files, and says plainly what is wrong with one that cannot be read."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fusion_pass.errors import ModelError, brief
from fusion_pass.formats.files import require_weights
from fusion_pass.formats.openvino.package import OvModel, cause, ov
from fusion_pass.formats.sources import weights_file


def read_ir(core: Any, path: Path) -> OvModel:
    """The weights are mapped, not read."""
    weights = weights_file(path)
    if needed := _weight_bytes(path):
        require_weights(f'{path}: its weights file "{weights.name}"', weights, needed)
    try:
        if path.suffix == ".xml":
            return core.read_model(path, weights) if needed else core.read_model(path)
        data = ov.tensor_from_file(str(weights)) if needed else ov.Tensor(ov.Type.u8, [0])
        return core.read_model(path.read_text("utf-8-sig"), data)
    except OSError as error:
        raise ModelError(f"{error.filename or path}: cannot read it: {brief(error)}") from error
    except (RuntimeError, ValueError, ModelError) as error:
        raise ModelError(f"{path}: OpenVINO cannot read it: {cause(error)}") from error


def _weight_bytes(path: Path) -> int:
    """How far into the weights file the model reaches."""
    try:
        root = ElementTree.parse(path).getroot()
    except OSError as error:
        raise ModelError(f"{path}: cannot read it: {brief(error)}") from error
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ModelError(f"{path}: is truncated, or is not valid XML: {brief(error)}") from error
    if root.tag != "net" or root.find("layers") is None:
        raise ModelError(f"{path}: is XML, but not an OpenVINO model")
    if any(x.get("type", "").startswith("FusionPassSDPA_") for x in root.iter("layer")):
        raise ModelError(f"{path}: is a bundle's model, which only its C++ extension can read")
    places = root.iterfind(".//layer[@type='Const']/data")
    try:
        return max((int(x.get("offset", 0)) + int(x.get("size", 0)) for x in places), default=0)
    except ValueError as error:
        raise ModelError(f"{path}: OpenVINO cannot read it: {brief(error)}") from error
