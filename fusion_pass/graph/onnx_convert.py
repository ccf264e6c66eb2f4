"""Takes a loaded proto into onnx-ir, in the form that the view needs, and back."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from fusion_pass.errors import ModelError, brief
from fusion_pass.graph.names import DOMAIN
from fusion_pass.graph.onnx_proto import graphs

MAX_INLINED_NODES = 5_000_000
MAX_CALL_DEPTH = 64


def to_ir(proto: onnx.ModelProto, name: str) -> ir.Model:
    """A sorted model with every local function but ours inlined. It shares the proto's weights."""
    if any(graph.sparse_initializer for graph, depth in graphs(proto.graph) if depth):
        raise ModelError(f"{name}: sparse weights inside a subgraph are not supported")
    try:
        with _quiet():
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
        raise ModelError(f"{name}: is not a valid ONNX model: {brief(cause)}") from error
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
    return model


def to_proto(model: ir.Model, source: onnx.ModelProto) -> onnx.ModelProto:
    """With the parts of `source` that onnx-ir does not carry."""
    with _quiet():
        proto: onnx.ModelProto = ir.to_proto(model)
    proto.graph.sparse_initializer.extend(source.graph.sparse_initializer)
    proto.training_info.extend(source.training_info)
    return proto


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
