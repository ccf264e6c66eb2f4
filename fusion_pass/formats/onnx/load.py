"""Reads ONNX files, and says plainly what is wrong with one that cannot be read.

In a loaded proto, external weights stay on disk, and each names its file by a checked, absolute
path. So the proto needs no base folder, and costs no memory for them.
"""

from __future__ import annotations

import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from fusion_pass.errors import ModelError, brief
from fusion_pass.formats.files import require_weights
from fusion_pass.formats.onnx.proto import (
    PROTO_LIMIT,
    Extent,
    copy,
    extent,
    external_tensors,
    graphs,
    inline,
    point_at,
    tensor_bytes,
    weight_files,
)
from fusion_pass.formats.sources import ModelSource, is_openvino, name_of, weights_file

MAX_NESTING = 24  # of If and Loop bodies; protobuf itself stops near 32
_INLINE_BYTES = 1024  # runtimes need shapes and axes inside the model file

_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"<!doctype html": "is an HTML page; download the raw file instead",
    b"<html": "is an HTML page; download the raw file instead",
    b"<?xml": "is XML, not ONNX; fusion_pass.compile_openvino runs OpenVINO IR",
    b"pk\x03\x04": "is a zip archive, such as a PyTorch checkpoint; export the model to ONNX first",
    b"\x80\x02": "is a Python pickle, such as a PyTorch checkpoint; export the model to ONNX first",
    b"\x80\x04": "is a Python pickle, such as a PyTorch checkpoint; export the model to ONNX first",
    b"gguf": "is a GGUF file; export the model to ONNX first",
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
}


def load(model: ModelSource) -> onnx.ModelProto:
    """The model as a proto that the caller may change. Raises ModelError if it is no model."""
    if isinstance(model, onnx.ModelProto):
        if next(external_tensors(model), None) is not None:
            raise ModelError("the model's external weights are not loaded; pass its path instead")
        proto = copy(model)
    elif isinstance(model, ir.Model):
        proto = _from_ir(model)
    elif isinstance(model, str | os.PathLike):
        proto = _parse(Path(model))
        for tensor in list(external_tensors(proto)):
            _locate(tensor, Path(model))
    else:
        raise ModelError(
            f"expected a path or an onnx.ModelProto, not {type(model).__name__}; "
            "an openvino.Model suits only fuse and compile_openvino"
        )
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{name_of(model)}: is truncated, or is not an ONNX model")
    if max(depth for _, depth in graphs(proto.graph)) > MAX_NESTING:
        raise ModelError(f"{name_of(model)}: nests subgraphs more than {MAX_NESTING} deep")
    return proto


def source_weights(model: Path) -> set[Path]:
    """The files that a model of either format keeps its weights in."""
    return {weights_file(model)} if is_openvino(model) else weight_files(load(model))


def _from_ir(model: ir.Model) -> onnx.ModelProto:
    """An onnx-ir model as a proto. Each external weight is looked for in its own base folder."""
    try:
        proto: onnx.ModelProto = ir.to_proto(model)
    except Exception as error:  # onnx-ir wraps whatever went wrong
        raise ModelError(f"the model: is not valid: {brief(error.__cause__ or error)}") from error
    tensors = [value.const_value for x in model.graphs() for value in x.initializers.values()]
    tensors += [a.value for node in model.graph.all_nodes() for a in node.attributes.values()]
    folders = {
        os.fspath(x.location): x.base_dir for x in tensors if isinstance(x, ir.ExternalTensor)
    }
    for tensor in list(external_tensors(proto)):
        (location,) = (entry.value for entry in tensor.external_data if entry.key == "location")
        _locate(tensor, Path(folders.get(location, ""), "the model"))
    return proto


def _impostor(head: bytes) -> str | None:
    """What a file with these first bytes is instead of ONNX, such as "is an HTML page; ..."."""
    if not head:
        return "is empty"
    if head[8:10] == b'{"' and head[4:8] == bytes(4):
        return "is a safetensors checkpoint; export the model to ONNX first"
    if head[4:8] == b"ORTM":
        return "is in ONNX Runtime's .ort format; fuse the .onnx file that it was made from"
    head = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((cause for magic, cause in _IMPOSTORS.items() if head.startswith(magic)), None)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            if cause := _impostor(file.read(256)):
                raise ModelError(f"{path}: {cause}")
        if path.suffix == ".bin" and (model := path.with_suffix(".xml")).is_file():
            raise ModelError(f'{path}: holds the weights of an OpenVINO model; pass "{model.name}"')
        if path.stat().st_size > PROTO_LIMIT:
            raise ModelError(
                f"{path}: is over 2 GB, so it is not an ONNX model; is it the weights?"
            )
        return onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path}: cannot read it: {brief(error)}") from error
    except DecodeError as error:
        raise ModelError(f"{path}: is truncated, or is not an ONNX model") from error


def _locate(tensor: onnx.TensorProto, model: Path) -> None:
    """Checks an external tensor's file, and gives the tensor its absolute path, or a small one its
    bytes. `model` is the file that names it."""
    try:
        stated = extent(tensor)
        if min(stated.offset, stated.length) < 0 or stated.length != tensor_bytes(tensor):
            raise ValueError
        path = (model.parent / stated.path).resolve()
    except (KeyError, ValueError, TypeError, RuntimeError, OSError) as error:
        raise ModelError(f'{model}: weight "{tensor.name}" has a malformed location') from error
    subject = f'{model}: its weights file "{stated.path}"'
    if stated.path.is_absolute() or not _lies_beside(path, model):
        raise ModelError(f"{subject} lies outside the model's folder")
    require_weights(subject, path, stated.offset + stated.length)
    point_at(tensor, Extent(path, stated.offset, stated.length))
    if stated.length < _INLINE_BYTES:
        inline(tensor)


def _lies_beside(weights: Path, model: Path) -> bool:
    """Whether a resolved path is in the model's folder, or where a hub's cache has linked it.

    Hugging Face's cache links the files of REPOSITORY/snapshots/ into REPOSITORY/blobs/, and the
    large ones on from there into a store that all its repositories share.
    """
    folder = model.parent.resolve()
    if weights.is_relative_to(folder) or weights.parent == model.resolve().parent:
        return True
    for repository in (x.parent for x in folder.parents if x.name == "snapshots"):
        own, shared = (repository / "blobs").resolve(), (repository.parent / "blobs").resolve()
        is_store = (shared / ".huggingface-shared-blobs").is_file()
        if weights.parent == own or (is_store and weights.parent.parent == shared):
            return True
    return False
