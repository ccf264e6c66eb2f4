"""Names the masks of nodes that are attention already, from their inputs and attributes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fusion_pass.attention import Term
from fusion_pass.graph import recipe
from fusion_pass.graph.expressions import KEY, QUERY
from fusion_pass.graph.recipe import Recipe
from fusion_pass.graph.sizes import Shape, Size
from fusion_pass.graph.view import BOOL, FLOAT32, INT64, Node, Value
from fusion_pass.match.axes import Piece
from fusion_pass.match.masks import MaskReader
from fusion_pass.match.site import Refusal
from fusion_pass.match.terms import TermNamer

_ZERO, _HIDDEN = recipe.constant(0, FLOAT32), recipe.constant(-np.inf, FLOAT32)


@dataclass(frozen=True)
class StockMasks:
    """What the ops' masks are built from."""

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


def standard_terms(masks: StockMasks) -> list[Term[Recipe]]:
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


def _padded(masks: StockMasks, value: Value) -> Recipe:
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


def contributed_terms(masks: StockMasks, given: Value | None) -> list[Term[Recipe]]:
    """Of ONNX Runtime's own ops, as its CPU kernels build them. `given` is the padding mask."""
    node, reader, algebra = masks.node, masks.reader, masks.reader.algebra
    added = _ZERO
    if given:
        shape = reader.graph.shape(given)
        if len(shape) in (2, 3):
            keep = algebra(
                "Greater",
                masks.read(given, "bij" if len(shape) == 3 else "bj"),
                recipe.constant(0, reader.working_type(given.dtype)),
            )
            if len(shape) == 2 and shape[1] != masks.sizes[KEY]:  # a single column is ignored
                keep = algebra("Or", keep, algebra("Less", *map(recipe.size, (shape[1], 2))))
        elif len(shape) == 1:
            # Lengths, and then starts if there is just one for each. They are 0 if there is none.
            batch = masks.sizes[0]
            numbers = recipe.cast(recipe.existing(reader.graph, given), INT64)
            numbers = recipe.concat([numbers, recipe.expand(recipe.size(0), [batch])], axis=0)
            end, start = (
                recipe.reshape(recipe.narrow(numbers, 0, at, batch), [batch, 1, 1, 1])
                for at in (0, batch)
            )
            has_starts = algebra("Less", *map(recipe.size, (shape[0], 2 * batch + 1)))
            start = algebra("Where", has_starts, start, recipe.size(0))
            early = algebra("Less", masks.position(KEY), start)
            keep = algebra("And", algebra("Less", masks.position(KEY), end), algebra("Not", early))
        else:
            raise Refusal("its padding mask has a rank that ONNX Runtime's CPU kernel rejects")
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
