"""Kinds of op that each format names in its own way."""

from __future__ import annotations

from fusion_pass.graph.view import Node

ROUNDING = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})
ROUNDING |= {f"com.microsoft.{op}" for op in ROUNDING}
ROUNDING |= {"openvino.FakeQuantize", "openvino.FakeConvert"}


def reads_state(node: Node) -> bool:
    return node.op == "openvino.ReadValue"


def draws_random_numbers(node: Node) -> bool:
    if node.op == "Dropout":
        return node.optional(2) is not None and node[2].number != 0
    op = node.op.removeprefix("openvino.")
    return op.startswith("Random") or op in ("Bernoulli", "Multinomial")
