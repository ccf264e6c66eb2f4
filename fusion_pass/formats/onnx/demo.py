"""The demo's model: a small causal transformer with random weights, spelled as exporters do."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from fusion_pass.formats.onnx.builder import Builder
from fusion_pass.graph.names import Names
from fusion_pass.graph.view import BOOL, FLOAT32

_OPSET, _VOCABULARY = 18, 1000


def demo_model(layers: int = 2, heads: int = 8, head_size: int = 32) -> onnx.ModelProto:
    width, rng = heads * head_size, np.random.default_rng(0)
    ids, padding = (
        ir.val(name, ir.DataType.INT64, ["batch", "sequence"])
        for name in ("input_ids", "attention_mask")
    )
    graph = ir.Graph([ids, padding], [], nodes=[], opset_imports={"": _OPSET}, name="demo")
    op = Builder(_OPSET, Names(), graph.append)

    def weights(rows: int, columns: int) -> ir.Value:
        data = rng.standard_normal((rows, columns), np.float32) * np.float32(width**-0.5)
        value = ir.val(f"weight{len(graph.initializers)}", const_value=ir.tensor(data))
        graph.register_initializer(value)
        return value

    def linear(x: ir.Value) -> ir.Value:
        return op("MatMul", x, weights(width, width))

    def split(x: ir.Value, order: list[int]) -> ir.Value:
        return op("Transpose", op("Reshape", x, op.constant([0, 0, heads, head_size])), perm=order)

    def normalised(x: ir.Value) -> ir.Value:
        return op("LayerNormalization", x, op.constant(np.ones(width), FLOAT32))

    positions = op.arange(op.pick(op("Shape", ids), [1]))
    causal = op("LessOrEqual", positions, op.with_axes("Unsqueeze", positions, [1]))
    visible = op("And", causal, op.with_axes("Unsqueeze", op.cast(padding, BOOL), [1, 2]))
    mask = op(
        "Where", visible, op.constant(0, FLOAT32), op.constant(np.finfo(FLOAT32).min, FLOAT32)
    )

    x = op("Gather", weights(_VOCABULARY, width), ids)
    for layer in range(layers):
        h = normalised(x)
        scores = op("MatMul", split(linear(h), [0, 2, 1, 3]), split(linear(h), [0, 2, 3, 1]))
        scores = op("Add", op("Mul", scores, op.constant(head_size**-0.5, FLOAT32)), mask)
        probabilities = op("Softmax", scores, label=f"/layer.{layer}/Softmax", axis=-1)
        attended = op("MatMul", probabilities, split(linear(h), [0, 2, 1, 3]))
        merged = op(
            "Reshape", op("Transpose", attended, perm=[0, 2, 1, 3]), op.constant([0, 0, width])
        )
        x = op("Add", x, linear(merged))
        x = op("Add", x, linear(op("Relu", linear(normalised(x)))))
    x.name, x.dtype, x.shape = "hidden", ir.DataType.FLOAT, ir.Shape(["batch", "sequence", width])
    graph.outputs.append(x)
    proto: onnx.ModelProto = ir.to_proto(ir.Model(graph, ir_version=8))
    return proto
