"""Gives an ov.Model for anything that a user may pass, with our ops registered."""

from __future__ import annotations

import importlib
import json
import os
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusion_pass.errors import ModelError
from fusion_pass.formats.onnx import load as onnx_load
from fusion_pass.formats.onnx import save as onnx_save
from fusion_pass.formats.onnx.convert import to_ir, to_proto
from fusion_pass.formats.onnx.op import for_openvino, is_newer
from fusion_pass.formats.onnx.unfold import to_version_1
from fusion_pass.formats.openvino.load import read_ir
from fusion_pass.formats.openvino.op import FusionPassSDPA, adopt_foreign_ops
from fusion_pass.formats.openvino.package import OvModel, Port, cause, ov
from fusion_pass.formats.openvino.view.reader import Labels
from fusion_pass.formats.openvino.walk import make_names_unique
from fusion_pass.formats.sources import ModelSource, is_openvino, name_of
from fusion_pass.graph.names import DOMAIN, OP_TYPE

if TYPE_CHECKING:
    import onnx

_PACKED = "attributes"


@cache
def core() -> Any:
    """Ours alone, so that no setting of the caller's, such as a cache folder, reaches it."""
    own = ov.Core()
    own.add_extension(FusionPassSDPA)
    return own


def read(source: ModelSource) -> tuple[OvModel, Labels]:
    """A model that the caller owns, and the names that an ONNX source gives its inputs' axes."""
    labels: Labels = {}
    if not is_openvino(source):
        proto = onnx_load.load(source)
        model, labels = _from_onnx(proto, source), _labels(proto)
    elif isinstance(source, str | os.PathLike):
        model = read_ir(core(), Path(source))
    else:
        model = source.clone()  # type: ignore[union-attr]
        adopt_foreign_ops(model)
    make_names_unique(model)
    return model, labels


def _labels(proto: onnx.ModelProto) -> Labels:
    return {
        value.name: [size.dim_param or None for size in value.type.tensor_type.shape.dim]
        for value in proto.graph.input
    }


def _from_onnx(proto: onnx.ModelProto, source: ModelSource) -> OvModel:
    checked = to_ir(proto, name_of(source))
    if proto.functions:  # which OpenVINO's reader does not inline
        if not is_newer(checked):
            to_version_1(checked)
        for_openvino(checked, _PACKED)
        proto = to_proto(checked, proto)
    try:
        if onnx_save.fits_one_file(proto):
            return _onnx_core().read_model(proto.SerializeToString(), b"")
        with tempfile.TemporaryDirectory(prefix="fusion-pass-") as folder:
            onnx_save.save(proto, path := Path(folder, "model.onnx"))
            return _onnx_core().read_model(path)
    except Exception as error:  # its front ends' exception types share no base
        raise ModelError(f"{name_of(source)}: OpenVINO cannot read it: {cause(error)}") from error


@cache
def _onnx_core() -> Any:
    reader = importlib.import_module("openvino.frontend.onnx")

    def convert(node: Any) -> Sequence[Port]:
        inputs = [node.get_input(index) for index in range(node.get_input_size())]
        return [FusionPassSDPA(inputs, **json.loads(node.get_attribute(_PACKED))).output(0)]

    own = ov.Core()
    own.add_extension(reader.ConversionExtension(OP_TYPE, DOMAIN, convert))
    return own
