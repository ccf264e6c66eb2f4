"""Rewrites the shapes that a model states for its inner tensors, so that each one is proved.

ONNX Runtime trusts these notes. It folds a Shape node to the sizes that they state, and lets two
tensors share a buffer if their axes have the same names. A source may get away with a stale size,
or with one name for two lengths, only until its nodes change.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

import onnx_ir as ir

from fusion_pass.formats.onnx.builder import Builder
from fusion_pass.formats.onnx.editor import fresh_names
from fusion_pass.formats.onnx.view import read_shapes, standard_opset
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import Graph, Value


def restate_shapes(model: ir.Model) -> None:
    """Afterwards two axes have one name only if they are equal in every run.

    The model's inputs and outputs keep what they state. The runtime prefers our names to the ones
    that it would derive from those, and it needs them: it infers no shape through a custom op.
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
            value.handle.shape = ir.Shape(map(stated, graph.shape(value))) if known else None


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
