"""Rewrites the shapes that a model states for its inner tensors, so that each one is proved.

ONNX Runtime trusts these notes. It folds a Shape node to the sizes that they state, and lets two
tensors share a buffer if their axes have the same names. A source may get away with a stale size,
or with one name for two lengths, only until its nodes change.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import count
from math import prod

import onnx
import onnx_ir as ir

from fusion_pass.formats.onnx.builder import Builder
from fusion_pass.formats.onnx.editor import fresh_names
from fusion_pass.formats.onnx.view import read_shapes, standard_opset
from fusion_pass.graph.names import PREFIX
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import SMALL, Graph, Value


def unnamed_tensors(proto: onnx.ModelProto) -> set[str]:
    """Those with an axis whose size the runtime can neither fix nor name in this model."""
    source = proto.graph
    light = onnx.ModelProto(ir_version=proto.ir_version, opset_import=proto.opset_import)
    light.graph.MergeFrom(
        onnx.GraphProto(
            node=source.node, input=source.input, output=source.output, value_info=source.value_info
        )
    )
    for weight in source.initializer:
        if prod(weight.dims) <= SMALL and weight.data_location == weight.DEFAULT:
            light.graph.initializer.append(weight)
        else:
            stated = onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
            light.graph.value_info.append(stated)
    try:
        inferred = onnx.shape_inference.infer_shapes(light).graph.value_info
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return set()
    shapes = {x.name: x.type.tensor_type.shape.dim for x in inferred}
    named = {
        name
        for name, sizes in shapes.items()
        if sizes and all(n.dim_value or n.dim_param.partition("unk__")[0] for n in sizes)
    }
    return {name for node in source.node for name in node.output} - named


def restate_shapes(model: ir.Model, unnamed: Collection[str] = ()) -> None:
    """Afterwards two axes have one name only if they are equal in every run.

    The model's inputs and outputs keep what they state. The runtime prefers our names to the ones
    that it would derive from those, and it needs them: it infers no shape through a custom op.

    `unnamed` is from the source. Where the runtime could not tell there that the two sides of a
    residual sum have one shape, it is not told now. It would make the sum and the next norm one
    SkipLayerNormalization, which on the CPU takes half as long again as the two.
    """
    view = read_shapes(model)
    interface = (*view.inputs, *view.outputs)
    taken = {size for value in interface for size in value.declared or ()}
    unused = (name for n in count() if (name := f"size_{n}") not in taken)
    names: dict[Size, str] = {}

    def stated(size: Size) -> int | str:
        if isinstance(size, int):
            return size
        return names[size] if size in names else names.setdefault(size, next(unused))

    for graph, carried in _graphs(view, []):
        inner = [value for node in graph.nodes for value in node.outputs]
        for value in (*carried, *inner):
            if value.is_output and graph is view:
                if not _states_more(graph, value):
                    continue
                _shield(model, value)
            if value.dtype is not None and value.name:
                value.handle.type = ir.TensorType(ir.DataType.from_numpy(value.dtype))
            known = value.dtype is not None and value.shape is not None
            sizes = list(map(stated, graph.shape(value))) if known else None
            is_unnamed = value.name in unnamed or value.name.startswith(PREFIX)
            if sizes and is_unnamed and _joins_the_residual(graph, value):
                sizes = [size if isinstance(size, int) else next(unused) for size in sizes]
            value.handle.shape = None if sizes is None else ir.Shape(sizes)


def _joins_the_residual(graph: Graph, value: Value) -> bool:
    """Whether it is the later of two tensors of three axes that are added."""
    for node in (node for node in value.readers if node.op == "Add"):
        makers = [x.producer for x in node.operands if x.producer and len(x.shape or ()) == 3]
        if len(makers) == 2 and all(x.graph is graph for x in makers):
            return max(makers, key=graph.place) is value.producer
    return False


def _graphs(graph: Graph, carried: list[Value]) -> Iterator[tuple[Graph, list[Value]]]:
    """Each graph, with those of its inputs whose shapes the runtime does not check."""
    yield graph, carried
    for node in graph.nodes:
        for body in node.subgraphs:
            yield from _graphs(body, body.inputs[2:] if node.op == "Loop" else body.inputs)


def _states_more(graph: Graph, output: Value) -> bool:
    """Whether other nodes read an output that states a fixed size which is not proved."""
    if not output.consumers or output.producer is None or output.shape is None:
        return False
    pairs = zip(output.declared or (), graph.shape(output), strict=False)
    return any(isinstance(stated, int) and stated != size for stated, size in pairs)


def _shield(model: ir.Model, output: Value) -> None:
    """Makes a copy the output, so that what that states does not reach the tensor's readers."""
    inner: ir.Value = output.handle
    producer, graph = inner.producer(), inner.graph
    assert producer is not None and graph is not None
    names = fresh_names(model)
    outer = Builder(standard_opset(model), names, producer.append)("Identity", inner)
    outer.type, outer.shape, outer.doc_string = inner.type, inner.shape, inner.doc_string
    outer.metadata_props.update(inner.metadata_props)
    inner.name, outer.name = names.fresh("inner"), inner.name
    for index, value in enumerate(graph.outputs):
        if value is inner:
            graph.outputs[index] = outer
