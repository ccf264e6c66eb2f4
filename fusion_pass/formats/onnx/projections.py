"""Joins the three products that make a packed site's Q, K and V into one.

A GPU is left partly idle by each narrow product, and pays for each launch. So this is for the
models that mostly run there: those with float16 weights.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusion_pass.formats.onnx.editor import Editor
from fusion_pass.formats.onnx.op import described, redescribe
from fusion_pass.op.attention import Layout, Operand


class _Projection(NamedTuple):
    source: ir.Value
    head_size: int
    weights: tuple[ir.Value, ...]  # the matrix, and the bias if there is one


def join_projections(editor: Editor, ops: Iterable[ir.Node]) -> None:
    """Wherever they have one input and one head size, and nothing else reads them."""
    sharing = defaultdict(list)  # layers may have the same weights
    for op in ops:
        if (attention := described(op)).rotated:  # mostly decoders, whose weights are large to copy
            continue
        parts = [part for x in attention.matrices if (part := _projection(x))]
        kinds = {(part.source, part.head_size, len(part.weights)) for part in parts}
        if len(parts) == 3 and len(kinds) == 1:
            triples = tuple(zip(*(part.weights for part in parts), strict=True))
            sharing[triples].append((op, parts[0].source))
    for triples, sites in sharing.items():
        # A weight that has another reader would be stored twice.
        if all(len(x.uses()) == len(sites) for triple in triples for x in triple):
            weights = [_joined(editor, triple) for triple in triples]
            for op, source in sites:
                _join(editor, op, source, weights)


def _join(editor: Editor, op: ir.Node, joined: ir.Value, weights: Sequence[ir.Value]) -> None:
    for kind, weight in zip(("MatMul", "Add"), weights, strict=False):
        joined = editor.builder(op)(kind, joined, weight)
    redescribe(op, described(op).with_joined_matrices(joined))


def _joined(editor: Editor, weights: Sequence[ir.Value]) -> ir.Value:
    data = np.concatenate([x.const_value.numpy() for x in weights if x.const_value], axis=-1)
    tensor = ir.tensor(data, name=editor.names.fresh("qkv"))
    joined = ir.val(tensor.name, tensor.dtype, data.shape, const_value=tensor)
    editor.model.graph.register_initializer(joined)
    return joined


def _projection(x: Operand[ir.Value]) -> _Projection | None:
    heads, product, biases = x.layout.merged_heads, x.tensor, []
    if not heads or x.layout != Layout("bshd", heads):
        return None
    if terms := _inputs_of("Add", product):
        product, *biases = sorted(terms, key=ir.Value.is_initializer)
    if not (factors := _inputs_of("MatMul", product)):
        return None
    source, matrix = factors
    shape = _stored_shape(matrix)
    if len(shape) != 2 or any(_stored_shape(bias) != shape[1:] for bias in biases):
        return None
    return _Projection(source, shape[1] // heads, (matrix, *biases))


def _inputs_of(kind: str, value: ir.Value) -> list[ir.Value]:
    """Those of the node that makes a tensor, if it is of this kind and the tensor has one use."""
    node = value.producer()
    if node is None or node.op_identifier() != ("", kind, ""):
        return []
    is_private = len(value.uses()) == 1 and not value.is_graph_output()
    return [x for x in node.inputs if x and is_private]


def _stored_shape(weight: ir.Value) -> tuple[int, ...]:
    """Empty unless it is float16, inside the model's file, and safe from a caller's override."""
    tensor = weight.const_value
    if tensor is None or isinstance(tensor, ir.ExternalTensor):
        return ()
    is_private = not (weight.is_graph_input() or weight.is_graph_output())
    is_wanted = is_private and tensor.dtype == ir.DataType.FLOAT16
    return tuple(tensor.shape.numpy()) if is_wanted else ()
