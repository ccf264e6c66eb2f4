"""Reads com.microsoft.GroupQueryAttention, which has a cache, lengths and a rotation of its own."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import QUERY, Algebra
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import product
from fusion_pass.graph.shapes.stock_rules import grouped_sizes
from fusion_pass.graph.view import FLOAT32, HALVES, Node, static
from fusion_pass.match.scope import Scope
from fusion_pass.match.site import Refusal, Site
from fusion_pass.match.softmax_site import element_type
from fusion_pass.match.steps.cache import per_sequence, presents_of
from fusion_pass.match.stock.checks import require_readable
from fusion_pass.op.attention import ABSORBING, Action, Attention, Layout, Operand, Term
from fusion_pass.op.decomposition import number, with_terms
from fusion_pass.op.layouts import stored, with_four_axes
from fusion_pass.op.step import extent_of, span_of

_PAST_KEY, _PAST_VALUE, _LAST, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINKS = range(3, 12)
_KEY_SCALES, _VALUE_SCALES, _QUERY_NORM, _KEY_NORM, _NEW_COUNTS = range(12, 17)
_UNDERSTOOD = {
    *("causal", "do_rotary", "k_norm_epsilon", "k_quant_type", "kv_cache_bit_width"),
    *("kv_num_heads", "local_window_size", "num_heads", "q_norm_epsilon", "qk_norm_epsilon"),
    *("qk_output", "rotary_interleaved", "scale", "sliding_window_cache", "smooth_softmax"),
    *("softcap", "v_quant_type"),
}
_PADDING = (
    "GroupQueryAttention leaves the rows of padding unspecified, so they may differ from the "
    "source's, and were not compared"
)


def match_grouped(node: Node, scope: Scope) -> Site:
    _require_understood(node)
    graph, get, algebra = scope.graph, node.attributes.get, Algebra(scope.graph.facts)
    (batch, heads, queries, width), keys = grouped_sizes(node)
    last = recipe.existing(graph, node[_LAST])
    last = recipe.reshape(last, [product(last.shape)])
    starts, lengths = span_of(algebra, last, queries)
    if counts := node.optional(_NEW_COUNTS):
        starts = algebra("Sub", lengths, per_sequence(graph, counts))

    query, key, value = _matrices(node)
    op = Attention(
        *(query, key, value, Layout("bshd", static(heads))),
        scale=get("scale") or 1 / math.sqrt(static(width)),
        softcap=max(get("softcap", 0.0), 0.0),
        terms=_terms(node, starts),
        sinks=_sinks(node),
        extent=extent_of(keys),
        starts=starts,
        lengths=lengths,
        clears=True,
    )
    op = _with_past(node, op)
    real = algebra("Sub", lengths, starts)
    is_padding = algebra("Not", algebra("Less", recipe.positions(QUERY, queries), real))
    if get("do_rotary"):
        op = _with_rotation(node, op, is_padding)

    result = recipe.result(node, query.tensor.dtype, (batch, queries, heads * width))
    presents = presents_of(node, op)
    used = [(v, x) for v, x in zip(node.outputs[1:], presents, strict=False) if v.name]
    if node.optional(_BIAS):  # a row that it hides whole is padding too, as on the left
        mask = with_terms(algebra, number(0), op.map(with_four_axes).terms, queries, keys)
        is_hidden = algebra("Less", recipe.row_maximum(mask), number(ABSORBING))
        is_padding = algebra("Or", is_padding, is_hidden)
    everywhere = recipe.expand(is_padding, (batch, heads, queries, width))
    unspecified = [(node.output, stored(everywhere, op.output))]
    if counts:  # ONNX Runtime then leaves the padding out of the cache
        is_real = algebra("Less", recipe.positions(QUERY, presents[0].shape[2]), lengths)
        unspecified += [(present, algebra("Not", is_real)) for present, _ in used]
    else:
        op = _with_last(node, op, last)
    return Site(
        *(node, op, result, ((node.output, result), *used), node),
        notes=(_PADDING,),
        presents=presents,
        unspecified=tuple(unspecified),
    )


def _with_last(node: Node, op: Attention[Recipe], last: Recipe) -> Attention[Recipe]:
    """The op then works out its own counts. On a GPU, nodes for that would outlast a step."""
    terms = tuple(replace(x, offset=None, from_end=True) if x.offset else x for x in op.terms)
    positions = op.positions if node.optional(_POSITIONS) else None
    return replace(op, last=last, starts=None, lengths=None, positions=positions, terms=terms)


def _require_understood(node: Node) -> None:
    require_readable(node, _UNDERSTOOD)
    if any(node.inputs[_NEW_COUNTS + 1 :]):
        raise Refusal("it has an input that this release does not know")
    if node.attributes.get("sliding_window_cache"):
        raise Refusal("its cache slides, dropping the oldest tokens, which the op's does not")
    if node.optional(_QUERY_NORM) or node.optional(_KEY_NORM):
        raise Refusal("it also normalises Q and K, which the op does not")


def _matrices(node: Node) -> list[Operand[Recipe]]:
    heads, shared = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    element_type(node[0].dtype, node[0].dtype)
    if node.optional(1):
        tensors = (recipe.existing(node.graph, node[index]) for index in range(3))
        layouts = (Layout("bshd", count) for count in (heads, shared, shared))
        return list(map(Operand, tensors, layouts))
    parts = (0, heads), (heads, shared), (heads + shared, shared)
    packed = recipe.existing(node.graph, node[0])
    return [Operand(packed, Layout("bshd", heads + 2 * shared, *part)) for part in parts]


def _terms(node: Node, starts: Recipe) -> tuple[Term[Recipe], ...]:
    terms = []
    if bias := node.optional(_BIAS):
        terms.append(Term(bias=recipe.existing(node.graph, bias)))
    window = node.attributes.get("local_window_size", -1)  # it counts the token itself
    if window == 0 or (window > 0 and not node.attributes.get("causal", 1)):
        raise Refusal("its window is empty, or is not causal")
    if node.attributes.get("causal", 1):
        left = window - 1 if window > 0 else None
        terms.append(Term(offset=starts, left=left, right=0, action=Action.REPLACE, fill=-np.inf))
    return tuple(terms)


def _sinks(node: Node) -> Recipe | None:
    if sinks := node.optional(_SINKS):
        wide = recipe.cast(recipe.existing(node.graph, sinks), FLOAT32)
        return recipe.reshape(wide, (1, node.attributes["num_heads"], 1, 1))
    return recipe.constant(0, FLOAT32) if node.attributes.get("smooth_softmax") == 1 else None


def _with_past(node: Node, op: Attention[Recipe]) -> Attention[Recipe]:
    (batch, _, _, width), _ = grouped_sizes(node)
    heads, dtype = node.attributes["kv_num_heads"], op.query.tensor.dtype
    if not node.optional(_PAST_KEY):
        if any(node.inputs[_KEY_SCALES : _VALUE_SCALES + 1]):
            raise Refusal("it quantises a cache that has no past")
        empty = recipe.expand(recipe.constant(0, dtype), (batch, heads, 0, width))
        return replace(op, past_key=empty, past_value=empty)
    key, value = (recipe.existing(node.graph, node[index]) for index in (_PAST_KEY, _PAST_VALUE))
    op = replace(op, past_key=key, past_value=value)
    if key.dtype == value.dtype and key.dtype in (FLOAT32, *HALVES):
        return op
    if {key.dtype, value.dtype} != {np.dtype(np.int8)} or node.attributes.get(
        "kv_cache_bit_width"
    ) == 4:
        raise Refusal(
            "its cache is of 4 or 8 bits, but not int8; the op takes int8 and wider floats"
        )

    def scales(index: int, attribute: str) -> Recipe:
        given, kind = recipe.existing(node.graph, node[index]), node.attributes.get(attribute)
        if kind not in ("PER_TENSOR", "PER_CHANNEL"):
            raise Refusal(f"its cache is int8, but its {attribute} is {kind}")
        return recipe.reshape(given, (1, heads, 1, width) if kind == "PER_CHANNEL" else (1,) * 4)

    key_scales = scales(_KEY_SCALES, "k_quant_type")
    return replace(op, key_scales=key_scales, value_scales=scales(_VALUE_SCALES, "v_quant_type"))


def _with_rotation(node: Node, op: Attention[Recipe], is_padding: Recipe) -> Attention[Recipe]:
    graph, algebra = node.graph, Algebra(node.graph.facts)
    (_, _, queries, _), keys = grouped_sizes(node)
    cos, sin = (recipe.existing(graph, node[index]) for index in (_COS, _SIN))
    if len(cos.shape) != 2 or len(sin.shape) != 2 or not isinstance(cos.shape[1], int):
        raise Refusal("its rotary tables are not matrices of a fixed width")
    assert op.starts is not None
    tokens = recipe.positions(QUERY, queries)
    positions = algebra("Add", op.starts, tokens)
    if given := node.optional(_POSITIONS):
        positions = recipe.existing(graph, given)
        if len(positions.shape) != 2:
            raise Refusal("its positions are not a matrix")
        positions = recipe.reshape(positions, (positions.shape[0], 1, positions.shape[1], 1))
        if not node.optional(_NEW_COUNTS):  # a first prompt counts on from the first number
            first = recipe.narrow(recipe.narrow(positions, 0, 0, 1), QUERY, 0, 1)
            is_later = algebra("Less", *map(recipe.size, (queries, keys)))
            positions = algebra("Where", is_later, positions, algebra("Add", first, tokens))
    if node.optional(_NEW_COUNTS):  # a chunk's padding may reach past the tables
        positions = algebra("Where", is_padding, recipe.size(0), positions)
    return replace(
        op,
        rotated=2 * cos.shape[1],
        interleaved=node.attributes.get("rotary_interleaved") == 1,
        cos=cos,
        sin=recipe.reshape(sin, (sin.shape[0], cos.shape[1])),
        positions=positions,
    )
