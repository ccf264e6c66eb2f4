"""Takes a loaded proto into onnx-ir, in the form that the view needs, and back."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from fusion_pass.errors import ModelError, brief
from fusion_pass.formats.onnx.proto import all_tensors, all_types, graphs
from fusion_pass.formats.onnx.view import subgraphs
from fusion_pass.graph.names import DOMAIN, PREFIX, Names

MAX_INLINED_NODES = 5_000_000
MAX_CALL_DEPTH = 64
_MAP = f"{PREFIX}map/"


def to_ir(proto: onnx.ModelProto, name: str) -> ir.Model:
    """A sorted model with every local function but ours inlined. It shares the proto's weights.

    Renaming a shared weight would rename it in the proto too, but not where the proto reads it.
    So the proto gets its names back, and a weight that has a new name gets a copy.
    """
    names = [(tensor, tensor.name) for tensor in all_tensors(proto) if tensor.name]
    model = _inlined(proto, name)
    for tensor, own in names:
        tensor.name = own
    for weight in (x for graph in model.graphs() for x in graph.initializers.values()):
        shared = weight.const_value
        if isinstance(shared, ir.serde.TensorProtoTensor) and shared.name != weight.name:
            weight.const_value = ir.serde.TensorProtoTensor(deepcopy(shared.raw))
            weight.const_value.name = weight.name
    return model


def _inlined(proto: onnx.ModelProto, name: str) -> ir.Model:
    if any(graph.sparse_initializer for graph, depth in graphs(proto.graph) if depth):
        raise ModelError(f"{name}: sparse weights inside a subgraph are not supported")
    try:
        with _quiet(), _maps_disguised(proto):
            model = ir.from_proto(proto)
        if _inlined_size(model, model.graph, {}, 0) > MAX_INLINED_NODES:
            raise ValueError(f"its functions expand to over {MAX_INLINED_NODES:,} nodes")
        InlinePass(lambda function: function.domain != DOMAIN and _adopt_opsets(function, model))(
            model
        )
    except Exception as error:  # onnx-ir wraps whatever went wrong, in several layers
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        unsupported = isinstance(cause, NotImplementedError)
        what = "has a part that is not supported" if unsupported else "is not a valid ONNX model"
        raise ModelError(f"{name}: {what}: {brief(cause)}") from error
    try:
        model.graph.sort()
    except ValueError as error:
        raise ModelError(f"{name}: its graph has a cycle") from error
    sparse = {tensor.values.name for tensor in proto.graph.sparse_initializer}
    for graph in model.graphs():
        for value in (*(v for node in graph for v in node.inputs), *graph.outputs):
            if value is None or value.producer() is not None or value.name in sparse:
                continue
            if not (value.is_graph_input() or value.is_initializer()):
                raise ModelError(f'{name}: uses the tensor "{value.name}", which nothing defines')
    _unshadow(model.graph, set(), Names(v.name for x in model.graphs() for v in defined_in(x)))
    return model


def to_proto(model: ir.Model, source: onnx.ModelProto) -> onnx.ModelProto:
    """With the parts of `source` that onnx-ir does not carry."""
    with _quiet():
        proto: onnx.ModelProto = ir.to_proto(model)
    _restore_maps(proto)
    proto.graph.sparse_initializer.extend(source.graph.sparse_initializer)
    proto.training_info.extend(source.training_info)
    return proto


def defined_in(graph: ir.Graph) -> list[ir.Value]:
    """The graph's own tensors, without those of its subgraphs."""
    outputs = (value for node in graph for value in node.outputs)
    return list(dict.fromkeys((*graph.inputs, *graph.initializers.values(), *outputs)))


def _unshadow(graph: ir.Graph, outer: set[str | None], names: Names) -> None:
    """Renames a subgraph's tensors that hide outer ones, which new nodes may have to read."""
    own = defined_in(graph)
    for value in own:
        if value.name and value.name in outer:
            value.name = names.fresh(value.name)
    if bodies := [body for node in graph for body in subgraphs(node)]:
        visible = outer | {value.name for value in own}
        for body in bodies:
            _unshadow(body, visible, names)


@contextmanager
def _maps_disguised(proto: onnx.ModelProto) -> Iterator[None]:
    """onnx-ir has no map type. So each poses as a sequence, with its true self as a denotation."""
    for kind in all_types(proto):
        if kind.HasField("map_type"):
            kind.denotation = _MAP + kind.SerializeToString().hex()
            kind.sequence_type.elem_type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    try:
        yield
    finally:
        _restore_maps(proto)


def _restore_maps(proto: onnx.ModelProto) -> None:
    for kind in all_types(proto):
        if kind.denotation.startswith(_MAP):
            kind.ParseFromString(bytes.fromhex(kind.denotation.removeprefix(_MAP)))


def _adopt_opsets(function: ir.Function, model: ir.Model) -> bool:
    """Moves a function to the model's opsets, if none of its ops changes its meaning thereby."""
    for node in function.all_nodes():
        versions = {owner.opset_imports.get(node.domain) for owner in (function, model)}
        if (
            len(versions) > 1
            and None not in versions
            and node.op_identifier() not in model.functions
        ):
            try:
                schemas = [
                    onnx.defs.get_schema(node.op_type, v or 0, node.domain) for v in versions
                ]
            except onnx.defs.SchemaError:
                return False
            if schemas[0].since_version != schemas[1].since_version:
                return False
    for domain in function.opset_imports.keys() & model.opset_imports.keys():
        function.opset_imports[domain] = model.opset_imports[domain]
    return True


def _inlined_size(
    model: ir.Model, graph: ir.Graph, known: dict[ir.OperatorIdentifier, int], depth: int
) -> int:
    if depth > MAX_CALL_DEPTH:
        raise ValueError(f"its functions are recursive, or nested over {MAX_CALL_DEPTH} deep")
    total = 0
    for node in graph.all_nodes():
        key = node.op_identifier()
        if key in model.functions and key not in known:
            known[key] = _inlined_size(model, model.functions[key].graph, known, depth + 1)
        total += known.get(key, 1)
    return total


@contextmanager
def _quiet() -> Iterator[None]:
    """onnx-ir logs warnings about flaws that we either report ourselves or pass through."""
    logger = logging.getLogger("onnx_ir")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
