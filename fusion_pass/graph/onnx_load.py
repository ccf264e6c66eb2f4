"""Reads ONNX files, and says plainly what is wrong with one that cannot be read.

In a loaded proto, external weights stay on disk, and each names its file by a checked, absolute
path. So the proto needs no base folder, and costs no memory for them.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from fusion_pass.errors import ModelError, brief
from fusion_pass.graph.files import require_weights
from fusion_pass.graph.sources import ModelSource, name_of

PROTO_LIMIT = 2**31 - 1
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


@dataclass(frozen=True)
class Extent:
    """Where a tensor's bytes lie."""

    path: Path
    offset: int
    length: int

    def chunks(self, size: int = 16 << 20) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                for done in range(0, self.length, size):
                    wanted = min(size, self.length - done)
                    if len(chunk := file.read(wanted)) < wanted:
                        raise ModelError(f"{self.path}: the weights file is truncated")
                    yield chunk
        except OSError as error:
            raise ModelError(f"{self.path}: cannot read the weights: {brief(error)}") from error


def load(model: ModelSource) -> onnx.ModelProto:
    """A checked proto that the caller owns."""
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


def copy(proto: onnx.ModelProto) -> onnx.ModelProto:
    duplicate = onnx.ModelProto()
    duplicate.CopyFrom(proto)
    return duplicate


def graphs(graph: onnx.GraphProto, depth: int = 0) -> Iterator[tuple[onnx.GraphProto, int]]:
    """A graph and all those inside it, each with its depth."""
    yield graph, depth
    for node in graph.node:
        for body in _bodies(node):
            yield from graphs(body, depth + 1)


def all_nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in _all_graphs(proto):
        yield from graph.node
    for function in proto.functions:
        yield from function.node


def all_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in _all_graphs(proto):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for node in all_nodes(proto):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def external_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (t for t in all_tensors(proto) if t.data_location == onnx.TensorProto.EXTERNAL)


def tensor_bytes(tensor: onnx.TensorProto) -> int:
    bits = 8 if tensor.data_type == tensor.STRING else ir.DataType(tensor.data_type).bitwidth
    return (math.prod(tensor.dims) * bits + 7) // 8


def extent(tensor: onnx.TensorProto) -> Extent:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    length = int(fields["length"]) if "length" in fields else tensor_bytes(tensor)
    return Extent(Path(fields["location"]), int(fields.get("offset", 0)), length)


def weight_files(proto: onnx.ModelProto) -> set[Path]:
    return {extent(tensor).path for tensor in external_tensors(proto)}


def point_at(tensor: onnx.TensorProto, where: Extent) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (
        ("location", where.path),
        ("offset", where.offset),
        ("length", where.length),
    ):
        tensor.external_data.add(key=key, value=str(value))


def inline(tensor: onnx.TensorProto) -> None:
    tensor.raw_data = b"".join(extent(tensor).chunks())
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _all_graphs(proto: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    nodes = (node for function in proto.functions for node in function.node)
    for root in (proto.graph, *(body for node in nodes for body in _bodies(node))):
        yield from (graph for graph, _ in graphs(root))


def _from_ir(model: ir.Model) -> onnx.ModelProto:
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
    if not head:
        return "is empty"
    if head[8:10] == b'{"' and head[4:8] == bytes(4):
        return "is a safetensors checkpoint; export the model to ONNX first"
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
    try:
        stated = extent(tensor)
        if min(stated.offset, stated.length) < 0 or stated.length != tensor_bytes(tensor):
            raise ValueError
        path = (model.parent / stated.path).resolve()
    except (KeyError, ValueError, TypeError, RuntimeError, OSError) as error:
        raise ModelError(f'{model}: weight "{tensor.name}" has a malformed location') from error
    subject = f'{model}: its weights file "{stated.path}"'
    # The Hugging Face cache links a model and its weights into one folder of blobs.
    linked_alike = path.parent == model.resolve().parent
    inside = path.is_relative_to(model.parent.resolve()) or linked_alike
    if stated.path.is_absolute() or not inside:
        raise ModelError(f"{subject} lies outside the model's folder")
    require_weights(subject, path, stated.offset + stated.length)
    point_at(tensor, Extent(path, stated.offset, stated.length))
    if stated.length < _INLINE_BYTES:
        inline(tensor)
