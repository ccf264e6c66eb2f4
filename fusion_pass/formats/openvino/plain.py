"""An attention, or its parts, spelled in OpenVINO's ordinary ops."""

from __future__ import annotations

import numpy as np

from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.package import Port
from fusion_pass.formats.openvino.types import dimensions, numpy_type
from fusion_pass.graph.view import FLOAT32
from fusion_pass.op.attention import Action, Attention, Layout, Operand, Term


def unfused(build: Builder, attention: Attention[Port]) -> Port:
    """What a device without our kernel runs in place of the op. It computes in float32."""
    query, key, value = plain_operands(build, attention)
    scaled = build("Mul", query, build.like(attention.scale, query))
    scores = build("MatMul", scaled, key, transpose_b=True)
    if attention.scales is not None:
        scores = build("Mul", scores, build.cast(attention.scales, FLOAT32))
    if attention.softcap:
        cap = build.like(attention.softcap, scores)
        scores = build("Mul", build("Tanh", build("Div", scores, cap)), cap)
    rows = build.size(query, 2)  # which may be one, for masks that have many
    for tensor in attention.extras:
        own = build.size(with_four_axes(build, tensor), 2)
        rows = build("Where", build("Equal", rows, build.constant(1)), own, rows)
    for term in attention.terms:
        scores = with_term(build, term, scores, rows, build.size(key, 2))
    output = build("MatMul", _softmax(build, scores, attention), value)
    dtype = numpy_type(attention.query.tensor.get_element_type())
    return stored(build, build.cast(output, dtype or FLOAT32), attention.output)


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
        for x in (attention.query, attention.key, attention.value)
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


def with_term(build: Builder, term: Term[Port], scores: Port, queries: Port, keys: Port) -> Port:
    """`queries` and `keys` are the lengths, each as a list of one."""
    fill = build.like(term.fill, scores)
    if term.action is Action.FLOOR:
        return build("Max", scores, fill)
    keep = term.mask
    gain = None if term.bias is None else build.cast(term.bias, FLOAT32)
    if (term.left, term.right) != (None, None) or term.slopes is not None:
        distance = _distance(build, term, queries, keys)
        for op, bound, sign in (("GreaterOrEqual", term.left, -1), ("LessOrEqual", term.right, 1)):
            if bound is not None:
                within = build(op, distance, build.constant(sign * bound))
                keep = within if keep is None else build("And", keep, within)
        if term.slopes is not None:
            distance = build.cast(distance, FLOAT32)
            ramp = build("Abs", distance) if term.absolute else distance
            ramp = build("Mul", build.cast(term.slopes, FLOAT32), ramp)
            gain = ramp if gain is None else build("Add", gain, ramp)
    zero = build.like(0, scores)
    if keep is not None and term.action is Action.ADD:
        keep, gain = None, build("Where", keep, zero if gain is None else gain, fill)
    if gain is not None:
        scores = gain if scores == zero else build("Add", scores, gain)
    return scores if keep is None else build("Where", keep, scores, fill)


def _distance(build: Builder, term: Term[Port], queries: Port, keys: Port) -> Port:
    diagonal = build.with_axes("Unsqueeze", build.arange(queries), [0, 1, 3])
    if term.from_end:
        diagonal = build("Add", diagonal, build("Sub", keys, queries))
    if term.offset is not None:
        diagonal = build("Add", diagonal, term.offset)
    return build("Sub", build.with_axes("Unsqueeze", build.arange(keys), [0, 1, 2]), diagonal)


def _softmax(build: Builder, scores: Port, attention: Attention[Port]) -> Port:
    zero, top = build.like(0, scores), build.with_axes("ReduceMax", scores, [3])
    sinks = None if attention.sinks is None else build.cast(attention.sinks, FLOAT32)
    top = top if sinks is None else build("Max", top, sinks)
    top = build("Max", top, build.like(float(np.finfo(FLOAT32).min), top))
    weights = build("Exp", build("Sub", scores, top))
    total = build.with_axes("ReduceSum", weights, [3])
    if sinks is not None:
        total = build("Add", total, build("Exp", build("Sub", sinks, top)))
    # A row's largest weight is 1, unless all its scores are -inf.
    blank = build("Less", total, build.like(0.5, total))
    if attention.nan_guard:
        blank = build("Or", blank, build("IsNaN", total))
    return build("Where", blank, zero, build("Div", weights, total))
