"""Names the masks of nodes that are attention already, from their inputs and attributes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from fusion_pass.graph.elementwise import ELEMENTWISE
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import KEY, QUERY, TRUE, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Shape, Size
from fusion_pass.graph.view import BOOL, FLOAT32, HALVES, INT64, Node, Value
from fusion_pass.match.layouts.axes import Piece
from fusion_pass.match.masks.reader import MaskReader
from fusion_pass.match.masks.terms import TermNamer
from fusion_pass.match.site import Refusal
from fusion_pass.op.attention import Term

_ZERO, _HIDDEN = recipe.constant(0, FLOAT32), recipe.constant(-np.inf, FLOAT32)


@dataclass(frozen=True)
class StockMasks:
    """What the ops' masks are built from."""

    node: Node
    reader: MaskReader
    sizes: Shape  # of the scores
    past: Size

    @cached_property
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
    offset, keep = recipe.size(masks.past), TRUE
    if given := node.optional(3):
        mask, keep = _given_mask(masks, given)
        if mask.dtype == BOOL:
            mask, keep = masks.hiding(algebra("And", mask, keep)), TRUE
        terms += namer.added(algebra.cast(mask, FLOAT32))
    if lengths := node.optional(6):
        length = masks.read(lengths, "b")
        offset = algebra("Sub", length, recipe.size(masks.sizes[QUERY]))
        keep = algebra("And", keep, algebra("Less", masks.position(KEY), length))
    get = node.attributes.get
    right = 0 if get("is_causal") else get("right_window_size", -1)
    keep = algebra("And", masks.band(offset, get("left_window_size", -1), right), keep)
    return terms + namer.added(masks.hiding(keep))


def _given_mask(masks: StockMasks, value: Value) -> tuple[Recipe, Recipe]:
    """The node's mask over all the keys, and whether it reaches each key.

    At opset 23 a mask broadcasts. From 24 on, one that is shorter than the keys hides the rest.
    """
    shape, keys = masks.reader.graph.shape(value), masks.sizes[KEY]
    if not shape or shape[-1] == keys:
        return masks.read(value), TRUE
    if masks.node.attributes["pads_mask"]:
        own = replace(masks, sizes=(*masks.sizes[:KEY], shape[-1])).read(value)
        reached = masks.reader.algebra("Less", masks.position(KEY), recipe.size(shape[-1]))
        return _over_keys(masks, own, shape[-1]), reached
    if shape[-1] == 1:
        raise Refusal(
            "its mask has one column, which opset 23 broadcasts over the keys, but runtimes "
            "disagree: some hide the other keys, and some reject it"
        )
    return masks.read(value), TRUE


def _over_keys(masks: StockMasks, x: Recipe, length: Size) -> Recipe:
    """An expression over `length` keys, cut or extended to all of them with any values."""
    facts, keys = masks.reader.graph.facts, masks.sizes[KEY]

    @cache
    def resized(part: Recipe) -> Recipe:
        if not varies(part, KEY):
            return part
        rows = part.shape[:KEY]
        # ONNX Runtime cannot pad bfloat16, so a tensor is widened first.
        if part.op in ELEMENTWISE and part.inputs[0].dtype not in HALVES:
            inputs = [resized(inner) for inner in part.inputs]
            return part.remade(inputs, (*rows, keys))
        if part.op == "Positions" and part.shape[KEY] == length:
            return recipe.positions(KEY, keys)
        shortfall = facts.maximum(keys - length, 0)
        zeros = recipe.expand(recipe.constant(0, part.dtype), (*rows, shortfall))
        whole = recipe.concat([recipe.expand(part, (*rows, length)), zeros], KEY)
        return recipe.narrow(whole, KEY, 0, keys)

    return resized(x)


def contributed_terms(
    masks: StockMasks, given: Value | None, bias: Value | None
) -> list[Term[Recipe]]:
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
        queries, keys = masks.sizes[2:]
        offset = recipe.size(masks.past)
        if keys - masks.past != queries:  # the last query sees every key, however many there are
            is_early = algebra("Less", masks.position(QUERY), recipe.size(queries - 1))
            offset = algebra("Where", is_early, offset, recipe.size(keys))
        causal = masks.band(offset, -1, 0)
        added = algebra("Where", causal, added, recipe.constant(np.finfo(FLOAT32).min, FLOAT32))
    return (masks.namer.added(masks.read(bias)) if bias else []) + masks.namer.added(added)
