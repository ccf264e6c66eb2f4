"""Output shapes for attention ops, and for what ONNX Runtime's optimiser and quantiser write."""

from __future__ import annotations

import numpy as np

from fusion_pass.graph.kinds import QUANTISED_ATTENTION
from fusion_pass.graph.shapes.rules import Inferred, broadcast, infers, same_shape, shape_of
from fusion_pass.graph.shapes.sizes import Shape, Size
from fusion_pass.graph.view import Node, Unknown, normal_axis, static

_SAME_SHAPE = (
    "BiasGelu",
    "FastGelu",
    "Gelu",
    "GroupNorm",
    "MoE",
    "QLinearLeakyRelu",
    "QLinearSigmoid",
    "QMoE",
    "QuickGelu",
    "RotaryEmbedding",
)
infers("RotaryEmbedding", "TensorScatter")(same_shape)
infers(*(f"com.microsoft.{op}" for op in _SAME_SHAPE))(same_shape)


@infers("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
def embedding(node: Node) -> list[Inferred]:
    batch, length = shape_of(node)
    table_or_scale = node[8 if ".QEmbed" in node.op else 2]
    embedded = Inferred(table_or_scale.dtype, [batch, length, shape_of(node, 2)[1]])
    return [embedded, Inferred(np.dtype(np.int32), [batch]), embedded]


@infers("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_normalization(node: Node) -> list[Inferred]:
    like_input, statistic = Inferred(node[0].dtype, node[0].shape), Inferred(None, None)
    return [like_input, statistic, statistic, like_input]


@infers(
    *(
        f"com.microsoft.{op}"
        for op in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits")
    )
)
def quantised_projection(node: Node) -> Inferred:
    if node.op.endswith("NBits"):
        return Inferred(node[0].dtype, [*shape_of(node)[:-1], node.attributes["N"]])
    _, columns = shape_of(node, 1)
    return Inferred(node[2].dtype, [*shape_of(node)[:-1], columns])


@infers("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def quantised_pair(node: Node) -> Inferred:
    return Inferred(node[0].dtype, broadcast(node.graph.facts, [shape_of(node), shape_of(node, 3)]))


@infers("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear")
def quantiser(node: Node) -> Inferred:
    return Inferred(node[2 if node.op.endswith(".QuantizeLinear") else 1].dtype, node[0].shape)


@infers("Attention", "com.microsoft.MultiHeadAttention")
def stock_attention(node: Node) -> list[Inferred]:
    query, key, value = (split_heads(node, index) for index in range(3))
    batch, heads, queries, _ = query
    output: Shape = (batch, heads, queries, value[3])
    if len(shape_of(node)) == 3:
        output = (batch, queries, heads * value[3])
    results = [Inferred(node[0].dtype, output)]
    if node.optional(8):  # past and present are one buffer, of any length
        return results
    for index, (*outer, length, features) in enumerate((key, value)):
        past = node.optional(index + (4 if node.op == "Attention" else 6))
        cached = node.graph.shape(past)[2] if past else 0
        results.append(Inferred(node[index + 1].dtype, (*outer, cached + length, features)))
    return results


def split_heads(node: Node, index: int) -> Shape:
    """A stock attention node's query, key or value as (batch, heads, sequence, features)."""
    shape = shape_of(node, index)
    if len(shape) == 4:
        return shape
    own = node.attributes.get("kv_num_heads" if index else "q_num_heads")
    heads = own or node.attributes.get("num_heads", 0)
    if len(shape) != 3 or heads < 1:
        raise Unknown("its query, key and value are packed together, or have no head count")
    return shape[0], heads, shape[1], node.graph.facts.quotient(shape[2], heads, exact=True)


@infers("com.microsoft.GroupQueryAttention")
def grouped_attention(node: Node) -> list[Inferred]:
    (batch, heads, queries, width), keys = grouped_sizes(node)
    facts, shared = node.graph.facts, node.attributes["kv_num_heads"]
    results = [Inferred(node[0].dtype, (batch, queries, heads * width))]
    for past in map(node.optional, (3, 4)):
        if past is None:
            results.append(Inferred(node[0].dtype, (batch, shared, keys, width)))
        elif (
            node.attributes.get("sliding_window_cache")
            or node.attributes.get("kv_cache_bit_width") == 4
        ):
            results.append(Inferred(past.dtype, [None] * 4))
        else:
            sizes = node.graph.shape(past)
            facts.require_equal(sizes[1], shared)
            facts.require_equal(sizes[3], width)
            results.append(
                Inferred(past.dtype, (batch, shared, facts.maximum(sizes[2], keys), width))
            )
    return results


def grouped_sizes(node: Node) -> tuple[Shape, Size]:
    """A GroupQueryAttention's query as (batch, heads, sequence, features), and its total length."""
    heads, shared = (node.attributes.get(name, 0) for name in ("num_heads", "kv_num_heads"))
    shape, total = shape_of(node), node.graph.elements(node[6])
    if len(shape) != 3 or len(total) != 1 or min(heads, shared) < 1 or heads % shared:
        raise Unknown("its query, its total length or its numbers of heads are malformed")
    stored = heads if node.optional(1) else heads + 2 * shared
    width = node.graph.facts.quotient(shape[2], stored, exact=True)
    return (shape[0], heads, shape[1], width), total[0]


@infers("com.microsoft.GatherBlockQuantized")
def quantised_embedding(node: Node) -> Inferred:
    """Bytes may hold several numbers of the last axis."""
    sizes = list(shape_of(node))
    if node[0].dtype == np.uint8:
        sizes[-1] *= 8 // node.attributes.get("bits", 4)
    axis = normal_axis(node.attributes.get("gather_axis", 0), len(sizes))
    return Inferred(node[2].dtype, [*sizes[:axis], *shape_of(node, 1), *sizes[axis + 1 :]])


@infers("com.microsoft.Attention", QUANTISED_ATTENTION)
def projecting_attention(node: Node) -> list[Inferred]:
    (batch, length, _), heads = shape_of(node), node.attributes["num_heads"]
    width = projected_widths(node)[2]
    is_quantised = node.op == QUANTISED_ATTENTION
    past = node.optional(8 if is_quantised else 4)
    cached = node.graph.shape(past)[3] if past else 0
    shapes = (batch, length, width), (2, batch, heads, cached + length, width // heads)
    results = [Inferred(node[2 * is_quantised].dtype, shape) for shape in shapes]
    return results[:1] if node.attributes.get("past_present_share_buffer") else results


def projected_widths(node: Node) -> list[int]:
    """How many columns of a com.microsoft.Attention's weights make Q, K and V."""
    columns, heads = static(shape_of(node, 1)[1]), node.attributes["num_heads"]
    widths = list(node.attributes.get("qkv_hidden_sizes") or [columns // 3] * 3)
    if len(widths) != 3 or sum(widths) != columns or heads < 1 or any(n % heads for n in widths):
        raise Unknown("its weights do not split into the heads of Q, K and V")
    return widths
