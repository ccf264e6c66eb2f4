"""Reads nodes that are attention already: the standard op, and ONNX Runtime's own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fusion_pass.graph.kinds import GROUPED, QUANTISED_ATTENTION
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Shape, Size
from fusion_pass.graph.shapes.stock_rules import projected_widths, split_heads
from fusion_pass.graph.view import BOOL, FLOAT32, Node, Value
from fusion_pass.match.layouts.access import Access, Stop, agreeing, way_to_write, ways_to_read
from fusion_pass.match.layouts.axes import Axes, Piece, arrange
from fusion_pass.match.scope import Scope
from fusion_pass.match.site import Refusal, Site
from fusion_pass.match.softmax_site import element_type
from fusion_pass.match.stock.checks import is_used, require_readable
from fusion_pass.match.stock.grouped import match_grouped
from fusion_pass.match.stock.masks import StockMasks, contributed_terms, standard_terms
from fusion_pass.op.attention import Attention, Layout, Operand

_MULTI_HEAD, _PROJECTING = "com.microsoft.MultiHeadAttention", "com.microsoft.Attention"
# For the ops that project their own Q, K and V: which inputs are the padding mask and the past.
_PROJECTORS = {_PROJECTING: (3, 4), QUANTISED_ATTENTION: (5, 8)}
STOCK_OPS = frozenset({"Attention", _MULTI_HEAD, GROUPED, *_PROJECTORS})
_ROLES = ("bhid", "bhjd", "bhje")
_CONTRIBUTED = {"mask_filter_value", "num_heads", "scale", "unidirectional"}
_UNDERSTOOD = {
    "Attention": {
        *("is_causal", "kv_num_heads", "left_window_size", "pads_mask", "q_num_heads"),
        *("qk_matmul_output_mode", "right_window_size", "scale", "softcap", "softmax_precision"),
    },
    _MULTI_HEAD: _CONTRIBUTED,
    QUANTISED_ATTENTION: {*_CONTRIBUTED, "do_rotary", "past_present_share_buffer"},
    _PROJECTING: {
        *_CONTRIBUTED,
        *("do_rotary", "past_present_share_buffer", "qkv_hidden_sizes", "rotary_embedding_dim"),
    },
}


@dataclass(frozen=True)
class _Operands:
    ways: list[list[Access]]  # for Q, K and V; the last of each is [batch, heads, rows, features]
    past: Size  # how many of the keys come from a cache
    presents: list[tuple[Value, Recipe]]  # the node's outputs for that cache


def match_stock(node: Node, scope: Scope) -> Site:
    if node.op == GROUPED:
        return match_grouped(node, scope)
    require_readable(node, _UNDERSTOOD[node.op])
    graph, standard = scope.graph, node.op == "Attention"
    operands = _projected(node) if node.op in _PROJECTORS else _given(node, scope)
    ways = operands.ways
    q, (k, v) = ways[0][0], agreeing(ways[1], ways[2])

    dtype = q.operand.tensor.dtype
    batch, heads, queries, depth = ways[0][-1].sizes
    q = q if q.sizes[0] == batch else ways[0][-1]
    sizes = (batch, heads, queries, v.sizes[3])
    masks = StockMasks(node, scope.reader(dtype), (*sizes[:3], k.sizes[2]), operands.past)
    axes = _axes(graph.shape(node[0]), sizes, "bhie")
    out, replacement = way_to_write(graph, node, node.output, axes, sizes, dtype)
    scale, scales = node.attributes.get("scale"), None
    if scale is None or (scale == 0 and not standard):
        algebra = masks.reader.algebra
        root = algebra("Sqrt", algebra.cast(recipe.size(depth), FLOAT32))
        scales = algebra("Reciprocal", root)
        scale, scales = (1.0, scales) if scales.scalar is None else (scales.number, None)
    softcap = node.attributes.get("softcap", 0.0)
    if softcap < 0:
        raise Refusal("its soft cap is negative, which ONNX applies and ONNX Runtime ignores")
    if standard:
        terms = standard_terms(masks)
    else:
        mask = node.optional(_PROJECTORS[node.op][0] if node.op in _PROJECTORS else 4)
        bias = None if node.op == QUANTISED_ATTENTION else node.optional(5)
        terms = contributed_terms(masks, mask, bias)
    attention = Attention(
        q.operand, k.operand, v.operand, out.operand.layout, scale, scales, softcap, tuple(terms)
    )
    notes = []
    if standard and node.optional(3) and node[3].dtype != BOOL:
        notes.append(
            "a row that a finite fill masks whole follows the ONNX specification; "
            "ONNX Runtime's own CPU kernel gives zeros there"
        )
    replacements = ((out.stop.value, replacement), *operands.presents)
    return Site(node, attention, out.operand.tensor, replacements, node, notes=tuple(notes))


def _given(node: Node, scope: Scope) -> _Operands:
    """Q, K and V are the node's first inputs."""
    if node.op == _MULTI_HEAD and (node.optional(8) or node.optional(9) or not node.optional(2)):
        raise Refusal("it has packed inputs, or shares one buffer between its past and present")
    if element_type(node[1].dtype, node[2].dtype) != node[0].dtype:
        raise Refusal("its values are of another type than its queries")
    ways = [_ways_to_read(node, scope, index) for index in range(3)]
    new_keys, presents = ways[1][-1].sizes[2], []
    for index in (1, 2):
        if past := node.optional(index + (5 if node.op == _MULTI_HEAD else 3)):
            ways[index] = _after(recipe.existing(scope.graph, past), ways[index])
        tensor = ways[index][-1].operand.tensor
        presents += [(v, tensor) for v in node.outputs[index : index + 1] if is_used(v)]
    return _Operands(ways, ways[1][-1].sizes[2] - new_keys, presents)


def _projected(node: Node) -> _Operands:
    """Q, K and V are the columns of one product, and K's cache is stacked on V's."""
    if node.attributes.get("do_rotary") or node.attributes.get("past_present_share_buffer"):
        raise Refusal("it rotates Q and K, or shares one buffer between its past and present")
    graph, packed = node.graph, _product(node)
    dtype, shape = packed.dtype, packed.shape
    if bias := node.optional(2):
        packed = recipe.make("Add", [packed, recipe.existing(graph, bias)], dtype, shape)
    widths, heads = projected_widths(node), node.attributes["num_heads"]
    ways = []
    for index, width in enumerate(widths):
        own = recipe.narrow(packed, 2, sum(widths[:index]), width)
        axes = _axes(own.shape, (shape[0], heads, shape[1], width // heads), _ROLES[index])
        ways.append(_merged_and_plain(own, Stop(node[0], axes), _ROLES[index], heads))
    if past := node.optional(_PROJECTORS[node.op][1]):
        both = recipe.existing(graph, past)
        for index in (1, 2):
            own = recipe.reshape(recipe.narrow(both, 0, index - 1, 1), both.shape[1:])
            ways[index] = _after(own, ways[index])
    halves = [way[-1].operand.tensor for way in ways[1:]]
    present = recipe.concat([recipe.reshape(x, (1, *x.shape)) for x in halves], axis=0)
    presents = [(value, present) for value in node.outputs[1:] if is_used(value)]
    return _Operands(ways, ways[1][-1].sizes[2] - shape[1], presents)


def _product(node: Node) -> Recipe:
    """Of the input and the weights. In 8 bits it is spelled as ONNX Runtime's quantiser would."""
    read = partial(recipe.existing, node.graph)
    source, weights = read(node[0]), read(node[1])
    shape = (*source.shape[:2], weights.shape[1])
    if node.op == _PROJECTING:
        return recipe.make(
            "MatMul", [source, weights], element_type(source.dtype, weights.dtype), shape
        )
    if node[2].dtype != FLOAT32:
        raise Refusal("it is quantised, and not computed in float32")
    zeros = [
        read(given) if (given := node.optional(index)) else recipe.constant(0, x.dtype)
        for index, x in ((6, source), (7, weights))
    ]
    sums = recipe.make("MatMulInteger", [source, weights, *zeros], np.dtype(np.int32), shape)
    scale = recipe.make("Mul", [read(node[3]), read(node[4])], FLOAT32, read(node[4]).shape)
    return recipe.make("Mul", [recipe.cast(sums, FLOAT32), scale], FLOAT32, shape)


def _after(past: Recipe, ways: list[Access]) -> list[Access]:
    tensor = recipe.concat([past, ways[-1].operand.tensor], axis=2)
    return [replace(ways[-1], operand=Operand(tensor), sizes=tensor.shape)]


def _axes(stored: Shape, sizes: Shape, roles: str) -> Axes:
    batch, heads, rows, features = map(Piece, roles, sizes)
    if len(stored) == 3:
        return (batch,), (rows,), (heads, features)
    return (batch,), (heads,), (rows,), (features,)


def _ways_to_read(node: Node, scope: Scope, index: int) -> list[Access]:
    graph, value, roles = scope.graph, node[index], _ROLES[index]
    source = recipe.existing(graph, value)
    axes = _axes(source.shape, split_heads(node, index), roles)
    bias = node.optional(3) if node.op == _MULTI_HEAD and len(source.shape) == 3 else None
    if bias is None:
        return ways_to_read(scope, value, axes, roles, source.dtype, scales=False)
    start = graph.shape(node[0])[2] * index
    own = recipe.narrow(recipe.existing(graph, bias), 0, start, source.shape[2])
    biased = recipe.make("Add", [source, own], source.dtype, source.shape)
    return _merged_and_plain(biased, Stop(value, axes), roles, node.attributes["num_heads"])


def _merged_and_plain(x: Recipe, stop: Stop, roles: str, heads: int) -> list[Access]:
    """The two ways to read a tensor that is computed with its heads merged."""
    arranged = arrange(x, stop.axes, roles)
    plain = Access(stop, Operand(arranged), arranged.shape)
    return [replace(plain, operand=Operand(x, Layout("bshd", heads)), merit=(0, True)), plain]
