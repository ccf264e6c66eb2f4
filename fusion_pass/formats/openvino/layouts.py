"""Splits, merges and repeats heads, in the spellings that OpenVINO's plugins recognise."""

from __future__ import annotations

from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.package import Port
from fusion_pass.formats.openvino.types import dimensions
from fusion_pass.graph.view import FLOAT32
from fusion_pass.op.attention import Attention, Layout, Operand


def with_four_axes(build: Builder, x: Port) -> Port:
    return build.with_axes("Unsqueeze", x, list(range(4 - len(dimensions(x) or ()))))


def split_heads(build: Builder, operand: Operand[Port]) -> Port:
    """With four axes, in the stored order."""
    x, heads = operand.tensor, operand.layout.merged_heads
    if not heads:
        return x
    features = (dimensions(x) or [None])[-1]
    return build("Reshape", x, build.constant([0, 0, heads, features // heads if features else -1]))


def merge_heads(build: Builder, x: Port, layout: Layout) -> Port:
    if not layout.merged_heads:
        return x
    features = (dimensions(x) or [None])[-1]
    merged = features * layout.merged_heads if features else -1
    return build("Reshape", x, build.constant([0, 0, merged]))


def plain_operands(build: Builder, attention: Attention[Port]) -> tuple[Port, Port, Port]:
    """Q, K and V as float32 [batch, heads, sequence, features], each with all of Q's heads."""
    query, key, value = (
        build.cast(_transposed(build, split_heads(build, x), x.layout.to_logical), FLOAT32)
        for x in attention.matrices
    )
    return query, _with_heads_of(build, key, query), _with_heads_of(build, value, query)


def stored(build: Builder, x: Port, layout: Layout) -> Port:
    return merge_heads(build, _transposed(build, x, layout.to_stored), layout)


def _transposed(build: Builder, x: Port, order: list[int]) -> Port:
    return x if order == sorted(order) else build("Transpose", x, perm=order)


def _with_heads_of(build: Builder, x: Port, query: Port) -> Port:
    """Repeats grouped heads, in the form that the plugins recognise and leave out again."""
    (_, own, _, features), (_, heads, _, _) = (dimensions(y) or [None] * 4 for y in (x, query))
    if own and own == heads:
        return x
    # If the query's one head was broadcast, the CPU plugin reports the size from before that.
    one, count = build.constant([1]), build("Max", build.size(query, 1), build.size(x, 1))
    count = build.constant([heads]) if heads else count
    group = (
        build.constant([heads // own]) if own and heads else build("Div", count, build.size(x, 1))
    )
    x = build("Expand", build.with_axes("Unsqueeze", x, [2]), build.join(one, one, group, one, one))
    last = build.constant([-1, features]) if features else build.pick(build("Shape", x), [3, 4])
    return build("Reshape", x, build.join(build.constant([0]), count, last))
