"""Reading and changing a view's nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusion_pass.graph.view import Node, Unknown, Value

UNUSED = "unused"  # the op of a node that an idiom has taken in


def made_by(value: Value, *ops: str) -> Node:
    """Raises Unknown if it comes from any other op."""
    if value.producer is None or value.producer.op not in ops:
        raise Unknown
    return value.producer


def is_made_by(value: Value, *ops: str) -> bool:
    return value.producer is not None and value.producer.op in ops


def behind(value: Value, *ops: str) -> Value:
    """The first tensor back that does not come from one of these ops."""
    while value.producer and value.producer.op in ops:
        value = value.producer[0]
    return value


def become(node: Node, op: str, inputs: Sequence[Value], **attributes: Any) -> None:
    """Shows a node as another op with the same result. What only it read drops out of the view."""
    before = node.operands
    node.op, node.inputs, node.attributes = op, [*inputs], attributes
    for value in inputs:
        value.consumers.append(node)
    _release(node, before)


def _release(node: Node, values: Sequence[Value]) -> None:
    stack = [(node, value) for value in values]
    while stack:
        reader, value = stack.pop()
        value.consumers.remove(reader)
        maker = value.producer
        if not maker or maker.subgraphs or not maker.operands or maker.op == "Shape":
            continue
        if not any(x.readers or x.is_output for x in maker.outputs):
            stack += [(maker, x) for x in maker.operands if maker in x.consumers]
            maker.op, maker.kind = UNUSED, maker.kind or maker.op
