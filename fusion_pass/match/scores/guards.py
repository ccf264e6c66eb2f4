"""Recognises PyTorch's safe softmax: where(all(scores == -inf), 0, softmax(scores))."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusion_pass.graph.view import Node, Value


@dataclass(frozen=True)
class DeadRowTest:
    comparison: Node  # the only node of the test that reads the scores
    axis: int
    negated: bool  # true for the rows that have some other score


def dead_row_test(condition: Value, scores: Value) -> DeadRowTest | None:
    """`all` is exported as a minimum, or as a maximum of negations, between Casts."""
    reduction, outer_flips = _through_casts(condition)
    if not reduction or reduction.op not in ("ReduceMin", "ReduceMax"):
        return None
    comparison, inner_flips = _through_casts(reduction[0])
    axes = reduction.integers("axes", 1) or ()
    if not comparison or len(axes) != 1 or not reduction.attributes.get("keepdims", 1):
        return None
    tests_scores = comparison.op == "Equal" and any(
        a is scores and b.number == -math.inf
        for a, b in (comparison.operands, comparison.operands[::-1])
    )
    if not tests_scores or inner_flips != (reduction.op != "ReduceMin"):
        return None
    return DeadRowTest(comparison, axes[0], inner_flips != outer_flips)


def _through_casts(value: Value) -> tuple[Node | None, bool]:
    """The first node back that is no Cast or Not, and whether the truth was flipped on the way."""
    flipped = False
    while len(value.readers) == 1 and not value.is_output and value.producer:
        if value.producer.op not in ("Cast", "Not"):
            return value.producer, flipped
        flipped ^= value.producer.op == "Not"
        value = value.producer[0]
    return None, flipped
