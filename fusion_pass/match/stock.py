"""Reads nodes that are attention already: Attention, and ONNX Runtime's MultiHeadAttention."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from fusion_pass.attention import Attention, Layout, Operand, Term
from fusion_pass.graph import recipe
from fusion_pass.graph.expressions import KEY, QUERY
from fusion_pass.graph.recipe import Recipe
from fusion_pass.graph.shape_rules import split_heads
from fusion_pass.graph.sizes import Shape, Size
from fusion_pass.graph.view import BOOL, FLOAT32, INT64, Node, Value
from fusion_pass.match.axes import Axes, Piece, arrange
from fusion_pass.match.layouts import Access, Stop, agreeing, way_to_write, ways_to_read
from fusion_pass.match.masks import MaskReader
from fusion_pass.match.scope import Scope
from fusion_pass.match.site import Refusal, Site
from fusion_pass.match.softmax_site import element_type
from fusion_pass.match.terms import TermNamer

_MULTI_HEAD = "com.microsoft.MultiHeadAttention"
STOCK_OPS = frozenset(
    {"Attention", _MULTI_HEAD, "com.microsoft.Attention", "com.microsoft.GroupQueryAttention"}
)
_ROLES = ("bhid", "bhjd", "bhje")
_ZERO, _HIDDEN = recipe.constant(0, FLOAT32), recipe.constant(-np.inf, FLOAT32)


@dataclass(frozen=True)
class _Masks:
    """What the two ops' masks are built from."""

    node: Node
    reader: MaskReader
    sizes: Shape  # of the scores
    past: Size

    @property
    def namer(self) -> TermNamer:
        return TermNamer(self.reader, *self.sizes[2:])

    def read(self, value: Value, roles: str = "bhij") -> Recipe:
        axes = tuple((Piece(role, self.sizes["bhij".index(role)]),) for role in roles)
        return self.reader.over_scores(value, axes)

    def position(self, axis: int) -> Recipe:
        count = self.sizes[axis]
        return recipe.size(0) if count == 1 else recipe.positions(axis, count)

    def band(self, offset: Recipe, left: int, right: int) -> Recipe:
        """A negative bound is none."""
        reader, keep = self.reader, recipe.constant(True, BOOL)
        diagonal = reader.algebra("Add", self.position(QUERY), offset)
        distance = reader.algebra("Sub", self.position(KEY), diagonal)
        for op, bound, sign in (("GreaterOrEqual", left, -1), ("LessOrEqual", right, 1)):
            if bound >= 0:
                within = reader.apply(op, distance, recipe.size(sign * bound))
                keep = reader.algebra("And", keep, within)
        return keep

    def hiding(self, keep: Recipe) -> Recipe:
        return self.reader.algebra("Where", keep, _ZERO, _HIDDEN)


def match_stock(node: Node, scope: Scope) -> Site:
    if node.op not in ("Attention", _MULTI_HEAD):
        raise Refusal(f"it is a {node.op}, which also does work that the op does not")
    if any(value.consumers or value.is_output for value in node.outputs[3:]):
        raise Refusal(f'its score matrix is also the output "{node.outputs[3].name}"')
    standard = node.op == "Attention"
    if not standard and (node.optional(8) or node.optional(9) or not node.optional(2)):
        raise Refusal("it has packed inputs, or shares one buffer between its past and present")
    graph, dtype = scope.graph, element_type(node[1].dtype, node[2].dtype)
    if dtype != node[0].dtype:
        raise Refusal("its values are of another type than its queries")

    ways = [_ways_to_read(node, scope, index) for index in range(3)]
    presents: list[tuple[Value, Recipe]] = []
    new_keys = ways[1][-1].sizes[2]
    for index in (1, 2):
        tensor = ways[index][-1].operand.tensor
        if past := node.optional(index + (3 if standard else 5)):
            tensor = recipe.concat([recipe.existing(graph, past), tensor], axis=2)
            ways[index] = [replace(ways[index][-1], operand=Operand(tensor), sizes=tensor.shape)]
        presents += [
            (v, tensor) for v in node.outputs[index : index + 1] if v.consumers or v.is_output
        ]
    q, (k, v) = ways[0][0], agreeing(ways[1], ways[2])

    batch, heads, queries, depth = ways[0][-1].sizes
    q = q if q.sizes[0] == batch else ways[0][-1]
    sizes = (batch, heads, queries, v.sizes[3])
    masks = _Masks(node, scope.reader(dtype), (*sizes[:3], k.sizes[2]), k.sizes[2] - new_keys)
    axes = _axes(node.graph.shape(node[0]), sizes, "bhie")
    out, replacement = way_to_write(graph, node, node.output, axes, sizes, dtype)
    scale, scales = node.attributes.get("scale"), None
    if scale is None or (scale == 0 and not standard):
        algebra = masks.reader.algebra
        root = algebra("Sqrt", algebra.cast(recipe.size(depth), FLOAT32))
        scales = algebra("Reciprocal", root)
        scale, scales = (1.0, scales) if scales.scalar is None else (scales.detail, None)
    softcap = max(node.attributes.get("softcap", 0.0), 0.0)
    if not math.isfinite(scale + softcap):
        raise Refusal("its scale or its cap is not finite")
    terms = _standard_terms(masks) if standard else _multi_head_terms(masks)
    attention = Attention(
        q.operand, k.operand, v.operand, out.operand.layout, scale, scales, softcap, tuple(terms)
    )
    notes = []
    if standard and node.optional(3) and node[3].dtype != BOOL:
        notes.append(
            "a row that a finite fill masks whole follows the ONNX specification; "
            "ONNX Runtime's own CPU kernel gives zeros there"
        )
    replacements = ((out.stop.value, replacement), *presents)
    return Site(node, attention, out.operand.tensor, replacements, node, notes=tuple(notes))


def _axes(stored: Shape, sizes: Shape, roles: str) -> Axes:
    batch, heads, rows, features = map(Piece, roles, sizes)
    if len(stored) == 3:
        return (batch,), (rows,), (heads, features)
    return (batch,), (heads,), (rows,), (features,)


def _ways_to_read(node: Node, scope: Scope, index: int) -> list[Access]:
    """The last is [batch, heads, sequence, features]."""
    graph, value, roles = scope.graph, node[index], _ROLES[index]
    source = recipe.existing(graph, value)
    axes = _axes(source.shape, split_heads(node, index), roles)
    bias = node.optional(3) if node.op == _MULTI_HEAD and len(source.shape) == 3 else None
    if bias is None:
        return ways_to_read(scope, value, axes, roles, source.dtype, scales=False)
    start = graph.shape(node[0])[2] * index
    own = recipe.narrow(recipe.existing(graph, bias), 0, start, source.shape[2])
    biased = recipe.make("Add", [source, own], None, source.dtype, source.shape)
    arranged = arrange(biased, axes, roles)
    plain = Access(Stop(value, axes), Operand(arranged), arranged.shape)
    layout = Layout("bshd", node.attributes["num_heads"])
    return [replace(plain, operand=Operand(biased, layout), merit=(0, True)), plain]


def _standard_terms(masks: _Masks) -> list[Term[Recipe]]:
    node, algebra, namer = masks.node, masks.reader.algebra, masks.namer
    terms: list[Term[Recipe]] = []
    if given := node.optional(3):
        mask = _padded(masks, given)
        terms += namer.added(masks.hiding(mask) if mask.dtype == BOOL else mask)
    offset, keep = recipe.size(masks.past), recipe.constant(True, BOOL)
    if lengths := node.optional(6):
        length = masks.read(lengths, "b")
        offset = algebra("Sub", length, recipe.size(masks.sizes[QUERY]))
        keep = algebra("Less", masks.position(KEY), length)
    get = node.attributes.get
    right = 0 if get("is_causal") else get("right_window_size", -1)
    keep = algebra("And", masks.band(offset, get("left_window_size", -1), right), keep)
    return terms + namer.added(masks.hiding(keep))


def _padded(masks: _Masks, value: Value) -> Recipe:
    """A mask that is shorter than the keys hides the rest, and does not broadcast over them."""
    graph = masks.reader.graph
    shape = graph.shape(value)
    if not shape or graph.facts.named_alike(shape[-1], masks.sizes[KEY]):
        return masks.read(value)
    x = recipe.reshape(recipe.existing(graph, value), (1,) * (4 - len(shape)) + shape)
    x = masks.reader.algebra.cast(x, BOOL if x.dtype == BOOL else FLOAT32)
    hidden = recipe.constant(False, BOOL) if x.dtype == BOOL else _HIDDEN
    rest = recipe.expand(hidden, (*x.shape[:3], masks.sizes[KEY] - shape[-1]))
    return recipe.concat([x, rest], axis=KEY)


def _multi_head_terms(masks: _Masks) -> list[Term[Recipe]]:
    """As ONNX Runtime's CPU kernel builds them."""
    node, reader, algebra = masks.node, masks.reader, masks.reader.algebra
    added = _ZERO
    if given := node.optional(4):
        shape = reader.graph.shape(given)
        if len(shape) in (2, 3):
            keep = algebra(
                "Greater",
                masks.read(given, "bij" if len(shape) == 3 else "bj"),
                recipe.constant(0, reader.working_type(given.dtype)),
            )
        elif len(shape) == 1:
            # Lengths, which starts may follow. The starts are 0 if they are not there.
            batch = masks.sizes[0]
            numbers = recipe.make(
                "Cast", [recipe.existing(reader.graph, given)], None, INT64, shape
            )
            numbers = recipe.concat([numbers, recipe.expand(recipe.size(0), [batch])], axis=0)
            end, start = (
                recipe.reshape(recipe.narrow(numbers, 0, at, batch), [batch, 1, 1, 1])
                for at in (0, batch)
            )
            early = algebra("Less", masks.position(KEY), start)
            keep = algebra("And", algebra("Less", masks.position(KEY), end), algebra("Not", early))
        else:
            raise Refusal("its key_padding_mask has a rank that ONNX Runtime does not accept")
        fill = recipe.constant(node.attributes.get("mask_filter_value", -10000.0), FLOAT32)
        added = algebra("Where", keep, _ZERO, fill)
    if node.attributes.get("unidirectional"):
        # A single query sees every key, even with no past to account for them.
        queries, keys = masks.sizes[2:]
        lone = 0 if keys - masks.past == queries else reader.graph.facts.maximum(2 - queries, 0)
        causal = masks.band(recipe.size(masks.past + lone * keys), -1, 0)
        added = algebra("Where", causal, added, recipe.constant(np.finfo(FLOAT32).min, FLOAT32))
    bias = node.optional(5)
    return (masks.namer.added(masks.read(bias)) if bias else []) + masks.namer.added(added)
