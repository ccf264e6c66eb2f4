"""tf2onnx's spelling of Where."""

from __future__ import annotations

from collections.abc import Iterator

from fusion_pass.graph.idioms.editing import become, is_made_by, made_by
from fusion_pass.graph.view import BOOL, Node, Value


def join_choice(total: Node) -> None:
    """c * a + (not c) * b == where(c, a, b), wherever that sum is finite."""
    for condition, chosen in _masked(total[0]):
        for opposite, other in _masked(total[1]):
            if _negates(condition, opposite) or _negates(opposite, condition):
                return become(total, "Where", [condition, chosen, other])


def _masked(value: Value) -> Iterator[tuple[Value, Value]]:
    """Each way to read it as a boolean times something."""
    product = made_by(value, "Mul")
    for mask, other in (product.operands, product.operands[::-1]):
        if is_made_by(mask, "Cast") and (source := made_by(mask, "Cast")[0]).dtype == BOOL:
            yield source, other


def _negates(one: Value, other: Value) -> bool:
    return is_made_by(one, "Not") and made_by(one, "Not")[0] is other
