"""Finds the band in a mask's expression, and its ALiBi slopes.

An edge is a comparison of the key's position with a bound that depends on the query. The edges cut
each row of keys into regions. If all the regions but one hold the same constant, the expression is
a band with that fill: where(j <= i, bias, -inf) is `bias` up to key i, and -inf after it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cmp_to_key
from itertools import pairwise
from typing import NamedTuple

from fusion_pass.graph.elementwise import ELEMENTWISE
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import FALSE, KEY, TRUE, Algebra, is_quadratic, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import FLOAT32
from fusion_pass.match.masks.linear import EDGE, Linear, bound_of, linear

MAX_EDGES = 8
FAR = 2**40  # a bound beyond every sequence


@dataclass(frozen=True)
class Band:
    """`inside` for the keys from `first` to `last`, and `fill` for the others."""

    inside: Recipe
    fill: Recipe | None = None
    first: Linear | None = None
    last: Linear | None = None
    keys: tuple[Recipe, ...] = ()  # the positions that the bounds are compared with


@dataclass(frozen=True)
class Slopes:
    """slopes * (key - diagonal), or times its absolute value"""

    slopes: Recipe
    key: Recipe
    diagonal: Linear
    absolute: bool


class _Region(NamedTuple):
    """The keys from `first` on, up to the next region, and what the expression is for them."""

    content: Recipe
    first: Linear | None


def band_of(algebra: Algebra, x: Recipe) -> Band | None:
    """The expression as a band, if it is one. With no edge, that band is the whole row."""
    regions, keys = _cut(algebra, x)
    match regions:
        case [(inside, _)]:
            return Band(inside, keys=keys)
        case [(inside, _), (fill, Linear() as after)] if is_fill(fill, beside=inside):
            return Band(inside, fill, None, after.shifted(-1), keys)
        case [(fill, _), (inside, first)] if fill.op == "Constant":
            return Band(inside, fill, first, None, keys)
        case [(fill, _), (inside, first), (same, Linear() as after)] if (
            fill is same and fill.op == "Constant"
        ):
            return Band(inside, fill, first, after.shifted(-1), keys)
    return None


def regions_of(algebra: Algebra, x: Recipe) -> tuple[Band, list[Recipe]] | None:
    """A band with no fill, and the expression before, inside and after it; or just inside."""
    regions, keys = _cut(algebra, x)
    match regions:
        case [(inside, _)]:
            return Band(inside, keys=keys), [inside]
        case [(inside, _), (after, Linear() as end)]:
            return Band(inside, None, None, end.shifted(-1), keys), [inside, inside, after]
        case [(before, _), (inside, first), (after, Linear() as end)]:
            return Band(inside, None, first, end.shifted(-1), keys), [before, inside, after]
    return None


def _cut(algebra: Algebra, x: Recipe) -> tuple[list[_Region] | None, tuple[Recipe, ...]]:
    """Its regions, and the positions that its edges compare."""
    edges = [part for part in x.walk(ELEMENTWISE) if part.tag == EDGE]
    regions = _regions(algebra, x, edges) if len(edges) <= MAX_EDGES else None
    return regions, tuple(dict.fromkeys(edge.inputs[0] for edge in edges))


def is_fill(case: Recipe, beside: Recipe) -> bool:
    """Whether it is the one of two cases that hides keys: a constant, and the lower of two."""
    return case.op == "Constant" and (beside.op != "Constant" or case.number < beside.number)


def _regions(algebra: Algebra, x: Recipe, edges: list[Recipe]) -> list[_Region] | None:
    """From the first key on, with neighbours that are alike joined. None if the edges may cross."""
    bounds = {edge: bound_of(edge) for edge in edges}

    def below(a: Recipe, b: Recipe) -> bool:
        return (bounds[b] - bounds[a]).is_natural(algebra)

    edges.sort(key=cmp_to_key(lambda a, b: below(b, a) - below(a, b)))
    is_ordered = all(below(a, b) for a, b in pairwise(edges))
    if not is_ordered:
        if len(edges) != 2 or not _may_swap(algebra, x, *edges):
            return None
        bounds = dict(zip(edges, _in_order(algebra, *map(bounds.__getitem__, edges)), strict=True))
    regions: list[_Region] = []
    for passed in range(len(edges) + 1):
        truths = {edge: FALSE if index < passed else TRUE for index, edge in enumerate(edges)}
        content = algebra.substitute(x, truths)
        first = bounds[edges[passed - 1]].shifted(1) if passed else None
        # Two edges that coincide have no key between them.
        is_empty = (
            is_ordered and 0 < passed < len(edges) and below(edges[passed], edges[passed - 1])
        )
        if not is_empty and (not regions or regions[-1].content is not content):
            regions.append(_Region(content, first))
    return regions


def _may_swap(algebra: Algebra, x: Recipe, a: Recipe, b: Recipe) -> bool:
    """Whether the keys between two edges fare the same, whichever edge comes first."""
    return algebra.substitute(x, {a: TRUE, b: FALSE}) is algebra.substitute(x, {a: FALSE, b: TRUE})


def _in_order(algebra: Algebra, a: Linear, b: Linear) -> list[Linear]:
    """The lesser and the greater of two bounds, as each run decides."""
    one, other = a.to_recipe(algebra), b.to_recipe(algebra)
    less = algebra("Less", one, other)
    return [Linear(((algebra("Where", less, *pair), 1),)) for pair in ((one, other), (other, one))]


def stretchable(algebra: Algebra, band: Band, length: Size) -> Band:
    """A one-sided band that is also right if its mask has one column, stretched over all the keys.

    Its bound then moves far out or far in, so that every key fares as key 0 does.
    """

    def moved(bound: Linear | None, threshold: int) -> Linear | None:
        if bound is None:
            return None
        own = bound.to_recipe(algebra)
        is_before = algebra("Less", own, recipe.size(threshold))
        far = algebra("Where", is_before, recipe.size(-FAR), recipe.size(FAR))
        is_lone = algebra("Less", recipe.size(length), recipe.size(2))
        return Linear(((algebra("Where", is_lone, far, own), 1),))

    return replace(band, first=moved(band.first, 1), last=moved(band.last, 0))


def slopes_of(algebra: Algebra, x: Recipe) -> Slopes | None:
    """The expression as a factor for each row times the key's distance, if it is that."""
    if not is_quadratic(x):
        return None
    if x.op == "Neg" and (found := slopes_of(algebra, x.inputs[0])):
        return replace(found, slopes=algebra("Neg", found.slopes))
    if x.op == "Mul":
        for distance, factor in (x.inputs, x.inputs[::-1]):
            if not varies(factor, KEY) and (found := slopes_of(algebra, distance)):
                factor = algebra.cast(factor, FLOAT32)
                return replace(found, slopes=algebra("Mul", found.slopes, factor))
    if x.op == "Cast" and x.inputs[0].dtype.kind == "i":
        return slopes_of(algebra, x.inputs[0])
    form = linear(x.inputs[0] if x.op == "Abs" else x)
    if form is None or (parts := form.key_and_rest()) is None:
        return None
    key, sign, rest = parts
    slope = recipe.constant(1 if x.op == "Abs" else sign, FLOAT32)
    return Slopes(slope, key, rest * -sign, absolute=x.op == "Abs")
