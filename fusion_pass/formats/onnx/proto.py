"""Finds the graphs, nodes and tensors of an ONNX proto, and the bytes of its external weights."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

import onnx
import onnx_ir as ir

from fusion_pass.errors import ModelError, brief

PROTO_LIMIT = 2**31 - 1
_CHUNK = 16 << 20


@dataclass(frozen=True)
class Extent:
    """Where a tensor's bytes lie."""

    path: Path
    offset: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                for done in range(0, self.length, _CHUNK):
                    wanted = min(_CHUNK, self.length - done)
                    if len(chunk := file.read(wanted)) < wanted:
                        raise ModelError(f"{self.path}: the weights file is truncated")
                    yield chunk
        except OSError as error:
            raise ModelError(f"{self.path}: cannot read the weights: {brief(error)}") from error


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


def all_types(proto: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    """The types that values and attributes state, and those of their elements."""
    values = [v for x in _all_graphs(proto) for v in (*x.input, *x.output, *x.value_info)]
    values += [value for function in proto.functions for value in function.value_info]
    kinds = [value.type for value in values]
    kinds += [a.tp for node in all_nodes(proto) for a in node.attribute if a.HasField("tp")]
    for kind in kinds:
        yield kind
        if (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kinds.append(getattr(kind, field).elem_type)


def external_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (t for t in all_tensors(proto) if t.data_location == onnx.TensorProto.EXTERNAL)


def tensor_bytes(tensor: onnx.TensorProto) -> int:
    bits = 8 if tensor.data_type == tensor.STRING else ir.DataType(tensor.data_type).bitwidth
    return (math.prod(tensor.dims) * bits + 7) // 8


def extent(tensor: onnx.TensorProto) -> Extent:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    length = int(fields["length"]) if "length" in fields else tensor_bytes(tensor)
    location = os.fsdecode(fields["location"])
    path = Path(os.fsdecode(unquote_to_bytes(location)) if location.startswith("/") else location)
    return Extent(path, int(fields.get("offset", 0)), length)


def weight_files(proto: onnx.ModelProto) -> set[Path]:
    return {extent(tensor).path for tensor in external_tensors(proto)}


def point_at(tensor: onnx.TensorProto, where: Extent) -> None:
    """A proto holds only UTF-8. So an absolute path, which is never saved, is percent-encoded."""
    location = quote(os.fsencode(where.path)) if where.path.is_absolute() else where.path
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (
        ("location", location),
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
