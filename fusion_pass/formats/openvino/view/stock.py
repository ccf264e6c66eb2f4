"""Shows a stock ScaledDotProductAttention as the ops that define it, for the matcher to read.

Only the view changes. The tensors in between have no handle, as the model does not hold them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fusion_pass.graph.kinds import comes_from_state
from fusion_pass.graph.view import BOOL, FLOAT32, INT64, Array, Node, Value

STOCK_SDPA = "openvino.ScaledDotProductAttention"


def spelled_out(stock: Node) -> list[Node]:
    """The last node computes the op's own output, and the Softmax has the op's name."""
    nodes: list[Node] = []
    query, key, value = stock.operands[:3]
    mask, scale, sinks = (stock.optional(index) for index in (3, 4, 5))
    dtype = query.dtype or FLOAT32

    def add(op: str, *inputs: Value, **attributes: Any) -> Value:
        output = Value(f"{stock.name}/{len(nodes)}", None)
        node = Node(op, stock.name, stock.handle, stock.graph, [*inputs], [output], attributes)
        node.kind = stock.kind
        nodes.append(node)
        return output

    def constant(array: Array) -> Value:
        return Value("", None, array.dtype, array.shape, content=array, load=lambda: array)

    def size(x: Value, axis: int) -> Value:
        return add("Gather", add("Shape", x), constant(np.array([axis], INT64)))

    scores = add("MatMul", query, key, transB=True)
    if scale is None:
        scores = add("Div", scores, add("Sqrt", add("Cast", size(query, -1), to=FLOAT32)))
    else:
        scores = add("Mul", scores, scale)
    if stock.attributes["causal"]:  # which makes the op ignore its mask
        both = add("Concat", size(query, -2), size(key, -2), axis=0)
        mask = add("Trilu", add("ConstantOfShape", both, value=np.ones(1, BOOL)), upper=0)
        mask.dtype = BOOL
    if mask is not None and mask.dtype == BOOL:
        scores = add("Where", mask, scores, constant(np.array(-np.inf, dtype)))
    elif mask is not None:
        scores = add("Add", scores, mask)
    if sinks is None:
        weights = add("Softmax", scores, axis=-1)
    else:
        column = add("Concat", add("Shape", scores, end=-1), constant(np.ones(1, INT64)), axis=0)
        joined = add("Concat", scores, add("Expand", sinks, column), axis=-1)
        weights = add("Slice", add("Softmax", joined, axis=-1), starts=[0], ends=[-1], axes=[-1])
    add("MatMul", weights, value)
    if stock.attributes["causal"] and comes_from_state(key):
        softmax = next(node for node in nodes if node.op == "Softmax")
        softmax.attributes["ambiguous"] = (
            "its causal flag counts from the first key or from the last, depending on whether "
            "the plugin recognises its KV cache"
        )
    nodes[-1].outputs = stock.outputs
    return nodes
