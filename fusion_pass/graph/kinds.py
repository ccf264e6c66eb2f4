"""Kinds of op that each format names in its own way."""

from __future__ import annotations

from fusion_pass.graph.view import Node, Value

GROUPED = "com.microsoft.GroupQueryAttention"
QUANTISED_ATTENTION = "com.microsoft.QAttention"
ROUNDING = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})
ROUNDING |= {f"com.microsoft.{op}" for op in ROUNDING}
ROUNDING |= {"openvino.FakeQuantize", "openvino.FakeConvert"}


def reads_state(node: Node) -> bool:
    return node.op == "openvino.ReadValue"


def comes_from_state(value: Value) -> bool:
    """Whether a variable's data reaches it, other than through a projection."""
    stack, seen = [value.producer], set()
    while stack:
        node = stack.pop()
        if node is None or node in seen or node.op in ("MatMul", "Shape"):
            continue
        if reads_state(node):
            return True
        seen.add(node)
        stack += [operand.producer for operand in node.operands]
    return False


def draws_random_numbers(node: Node) -> bool:
    if node.op == "Dropout":
        return node.optional(2) is not None and node[2].number != 0
    op = node.op.removeprefix("openvino.")
    return op.startswith("Random") or op in ("Bernoulli", "Multinomial")
