"""Takes the rotation of Q and of the new keys into the op, if both are proved to turn alike."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import QUERY, Algebra
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Shape, Size
from fusion_pass.graph.view import FLOAT32, HALVES, Graph, Node, Unknown, Value, static
from fusion_pass.match.layouts.axes import RESHAPES
from fusion_pass.match.scope import Scope
from fusion_pass.match.site import Site
from fusion_pass.match.steps.features import Part, features_of
from fusion_pass.match.steps.operands import depends_on, farthest
from fusion_pass.op.attention import Layout, Operand
from fusion_pass.op.layouts import sizes_of

_MOVES = RESHAPES | {"Cast", "Cos", "Expand", "Gather", "Sin", "Slice"}  # that exports repeat
_STOCK = {
    "RotaryEmbedding": {"interleaved", "num_heads", "rotary_embedding_dim"},
    "com.microsoft.RotaryEmbedding": {
        *("interleaved", "is_packed_batching", "num_heads", "rotary_embedding_dim", "scale")
    },
}


@dataclass(frozen=True)
class _Turn:
    """The fields of the op that describe a rotation."""

    rotated: int
    interleaved: bool
    cos: Recipe
    sin: Recipe
    positions: Recipe | None = None


def with_rotation(site: Site, scope: Scope) -> Site:
    """The site as it is, unless its Q and its new keys are rotated by the same tables."""
    graph, op = scope.graph, site.attention
    if op.rotated or any(layout.heads for layout in op.layouts):
        return site
    try:
        (query, turn), (key, other) = (_unturned(graph, x) for x in (op.query, op.key))
    except Unknown:
        return site
    pairs = zip(vars(turn).values(), vars(other).values(), strict=True)
    if not all(_alike(*pair) for pair in pairs):
        return site
    query, key = farthest(scope, query, "bhid"), farthest(scope, key, "bhjd")
    op = replace(op, query=query, key=key, **vars(turn))
    if depends_on(op, [value for value, _ in site.replacements]):
        return site
    return replace(site, attention=op)


def _alike(a: Any, b: Any, depth: int = 8) -> bool:
    """Whether two things are equal, or are tensors that are computed in the same way."""
    if isinstance(a, Recipe) and isinstance(b, Recipe):
        return _alike([*vars(a).values()], [*vars(b).values()], depth)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(_alike(x, y, depth) for x, y in zip(a, b, strict=True))
    if not isinstance(a, Value) or not isinstance(b, Value) or a is b or not depth:
        return bool(a == b)
    if a.content is not None and b.content is not None:
        return bool(a.dtype == b.dtype and np.array_equal(a.content, b.content))
    x, y = a.producer, b.producer
    if not x or not y or x.op not in _MOVES or (x.op, x.attributes) != (y.op, y.attributes):
        return False
    return _alike(x.inputs, y.inputs, depth - 1)


def _unturned(graph: Graph, x: Operand[Recipe]) -> tuple[Operand[Recipe], _Turn]:
    """What was rotated to give `x`, and how. Raises Unknown if it is no rotation."""
    value = x.tensor.value
    if value is None or value.producer is None or value.is_output:
        raise Unknown("it is not computed for the attention alone")
    if value.producer.op in _STOCK:
        return _of_stock_op(graph, value.producer, x)
    if x.layout.merged_heads:
        raise Unknown("its heads are not apart")
    return _of_arithmetic(graph, value, x.layout)


def _of_arithmetic(graph: Graph, value: Value, layout: Layout) -> tuple[Operand[Recipe], _Turn]:
    found = features_of(graph, value, layout.order.index("h"))
    if not found or len(found[0]) != 2:
        raise Unknown("it is no rotation")
    own, partner = sorted(found[0], key=lambda part: -part.sign)
    count = sum(len(parts) == 2 for parts in found)
    for interleaved, shares in product((False, True), repeat=2):
        wanted = (_parts(own, partner, c, count, interleaved, shares) for c in range(len(found)))
        if count % 2 == 0 and own.table and partner.table and [*map(set, found)] == [*wanted]:
            cos, sin = (_table(graph, x, layout) for x in (own.table, partner.table))
            if cos.shape[3] == sin.shape[3] == count >> shares and own.source.dtype == value.dtype:
                source = recipe.narrow(
                    recipe.existing(graph, own.source), 3, own.feature, len(found)
                )
                return Operand(source, layout), _Turn(count, interleaved, cos, sin)
    raise Unknown("it is no rotation")


def _parts(
    own: Part, partner: Part, c: int, count: int, interleaved: bool, shares: bool
) -> set[Part]:
    """Those of feature `c` under a rotation, given the two parts of feature 0."""
    if c >= count:
        return {Part(1, own.source, own.feature + c)}
    half = max(count // 2, 1)
    pair, is_second = divmod(c, 2) if interleaved else (c % half, c // half)
    sign, column = 1 if is_second else -1, pair if shares else c
    other = c - sign * (1 if interleaved else half)
    return {
        Part(1, own.source, own.feature + c, own.table, column),
        Part(sign, own.source, own.feature + other, partner.table, column),
    }


def _table(graph: Graph, value: Value, layout: Layout) -> Recipe:
    """As [batch, 1, rows, columns], from before any Reshape, so that Q and K share the recipe."""
    shape = (1, 1, 1, *graph.shape(value))[-4:]
    while (node := value.producer) and node.op in RESHAPES and node[0].shape is not None:
        if _without_ones(graph.shape(node[0])) != _without_ones(shape):
            break
        value = node[0]
    return recipe.transpose(recipe.reshape(recipe.existing(graph, value), shape), layout.to_logical)


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _of_stock_op(graph: Graph, node: Node, x: Operand[Recipe]) -> tuple[Operand[Recipe], _Turn]:
    get, is_standard = node.attributes.get, node.op == "RotaryEmbedding"
    if (
        node.attributes.keys() - _STOCK[node.op]
        or get("is_packed_batching")
        or get("scale", 1) != 1
    ):
        raise Unknown("it does more than rotate")
    tables, given = ((1, 2), node.optional(3)) if is_standard else ((2, 3), node[1])
    cos, sin = (recipe.existing(graph, node[index]) for index in tables)
    _, heads, rows, width = sizes_of(graph.facts, x)
    count = 2 * static(cos.shape[-1])
    if x.layout not in (Layout(), Layout("bshd", static(heads))) or cos.dtype not in (
        FLOAT32,
        *HALVES,
    ):
        raise Unknown("it sees other heads than the attention does")
    if sin.shape[-1] != cos.shape[-1] or count != (get("rotary_embedding_dim") or width):
        raise Unknown("its tables are not as wide as the rotation")
    if x.layout.merged_heads and (get("num_heads") or heads) != heads:
        raise Unknown("it sees other heads than the attention does")
    if not get("num_heads") and x.layout.merged_heads and count != width:
        raise Unknown("it takes its head size from its tables")
    if {len(cos.shape), len(sin.shape)} != {2 if given else 3}:
        raise Unknown("its tables have the wrong rank")
    positions = _positions(graph, given, None if is_standard else rows) if given else None
    if positions is None:
        cos, sin = (recipe.reshape(t, (t.shape[0], 1, *t.shape[1:])) for t in (cos, sin))
    source = Operand(recipe.existing(graph, node[0]), x.layout)
    return source, _Turn(count, bool(get("interleaved")), cos, sin, positions)


def _positions(graph: Graph, given: Value, rows: Size | None) -> Recipe:
    """As [batch, 1, rows, 1]. With `rows`, a single number is the first of that many positions."""
    x, algebra = recipe.existing(graph, given), Algebra(graph.facts)
    if len(x.shape) != 2 and (rows is None or x.shape not in ((), (1,))):
        raise Unknown("its positions have the wrong rank")
    batch, count = (1, 1, *x.shape)[-2:]
    x = recipe.reshape(x, (batch, 1, count, 1))
    if rows is None or count == rows:
        return x
    is_single = algebra("Less", recipe.size(batch * count), recipe.size(2))
    steps = algebra("Where", is_single, recipe.positions(QUERY, rows), recipe.size(0))
    return algebra("Add", x, steps)
