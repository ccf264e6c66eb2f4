"""tf2onnx's spelling of Where, and choices that are never made."""

from __future__ import annotations

from collections.abc import Iterator

from fusion_pass.graph.idioms.editing import become, behind, is_made_by, made_by
from fusion_pass.graph.view import BOOL, Node, Value


def join_choice(total: Node) -> None:
    """c * a + (not c) * b == where(c, a, b), wherever that sum is finite."""
    for condition, chosen in _masked(total[0]):
        for opposite, other in _masked(total[1]):
            if _negates(condition, opposite) or _negates(opposite, condition):
                become(total, "Where", [condition, chosen, other])
                return


def join_never_infinite(choice: Node) -> None:
    """nan_to_num also replaces infinities, of which a softmax has none."""
    test = made_by(behind(choice[0], "Cast"), "And", "IsInf")
    tests = [behind(x, "Cast") for x in test.operands] if test.op == "And" else [test.output]
    for tested in (made_by(x, "IsInf")[0] for x in tests if is_made_by(x, "IsInf")):
        weights = behind(tested, "Cast", "Identity")
        if is_made_by(weights, "Where") and made_by(weights, "Where")[1].number == 0:
            weights = made_by(weights, "Where")[2]
        is_alike = choice.graph.shape(choice[2]) == choice.graph.shape(choice.output)
        if is_made_by(behind(weights, "Cast"), "Softmax") and is_alike:
            become(choice, "Identity", [choice[2]])
            return


def _masked(value: Value) -> Iterator[tuple[Value, Value]]:
    """Each way to read it as a boolean times something."""
    product = made_by(value, "Mul")
    for mask, other in (product.operands, product.operands[::-1]):
        if is_made_by(mask, "Cast") and (source := made_by(mask, "Cast")[0]).dtype == BOOL:
            yield source, other


def _negates(one: Value, other: Value) -> bool:
    return is_made_by(one, "Not") and made_by(one, "Not")[0] is other
