"""The mask algebra's second half: names the parts of an expression as terms of the op.

The edges in an expression cut each row of keys into regions. If all the regions but one reduce to
the same constant, the expression is a band with that fill, round whatever the last one holds.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cmp_to_key
from itertools import pairwise

import numpy as np

from fusion_pass.graph.elementwise import ELEMENTWISE
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import (
    FALSE,
    KEY,
    QUERY,
    TRUE,
    equals,
    is_quadratic,
    two_valued,
    varies,
)
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import FLOAT32, HALVES
from fusion_pass.match.masks.linear import Linear, bound_of, linear
from fusion_pass.match.masks.reader import MaskReader
from fusion_pass.op.attention import Action, Term

MAX_EDGES = 8
_LARGE = 16
_FAR = 2**40  # a bound beyond every sequence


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


def _is_large(term: Term[Recipe]) -> bool:
    """Added by itself, a large constant would round the scores away before it is cancelled."""
    constant = term.bias.detail if term.bias and term.bias.op == "Constant" else 0
    return bool(max(term.fill, constant) > _LARGE)


class TermNamer:
    def __init__(self, reader: MaskReader, queries: Size, *keys: Size) -> None:
        """`keys` are the lengths of the scores' rows and of K, which the op makes sure agree."""
        self._reader, self._algebra = reader, reader.algebra
        self._queries, self._keys, self._key_counts = queries, keys[0], keys

    def added(self, x: Recipe) -> list[Term[Recipe]]:
        """The terms for scores + x."""
        return self._named_sum(x, depth=3) or [Term(bias=self._tensor(x))] * (not equals(x, 0))

    def replaced(self, keep: Recipe, fill: float) -> list[Term[Recipe]]:
        """The terms for where(keep, scores, fill)."""
        base: Term[Recipe] = Term(action=Action.REPLACE, fill=fill)
        band = self._band(keep)
        if band and band.fill in (None, FALSE) and (term := self._bounded(base, band, None)):
            term = self._masked(term, band.inside)
        else:
            term = self._masked(base, keep)
        return [] if term == base else [term]

    def _named_sum(self, x: Recipe, depth: int) -> list[Term[Recipe]] | None:
        """None unless something is gained over passing `x` as it is."""
        if equals(x, 0):
            return None
        if not is_quadratic(x) and not two_valued(x):
            return [Term(bias=self._tensor(x))] if varies(x, KEY) else None
        band = self._band(x)
        term = self._added_band(band) if band else None
        if term and not (term.bias and is_quadratic(term.bias)):
            return [term]
        if depth and x.op in ("Add", "Sub") and is_quadratic(x):
            a, b = x.inputs[0], x.inputs[1] if x.op == "Add" else self._algebra("Neg", x.inputs[1])
            # A constant may be there to cancel the other part, and two dense parts gain nothing.
            if a.shape and b.shape:
                parts = [self._named_sum(part, depth - 1) for part in (a, b)]
                if any(parts) and not any(map(_is_large, (t for p in parts for t in p or ()))):
                    dense = [
                        Term(bias=self._tensor(p))
                        for p, named in zip((a, b), parts, strict=True)
                        if not named
                    ]
                    return dense + [term for named in parts for term in named or ()]
        return [term] if term and term != Term(bias=term.bias) else None

    def _added_band(self, band: Band) -> Term[Recipe] | None:
        inside, fill, masks = band.inside, band.fill, []
        while choice := two_valued(inside) or (inside.inputs if inside.op == "Where" else None):
            condition, kept, dropped = choice
            if self._is_fill(kept, dropped, fill):
                condition, kept, dropped = self._algebra("Not", condition), dropped, kept
            elif not self._is_fill(dropped, kept, fill):
                break
            masks.append(condition)
            inside, fill = kept, dropped
        if fill and np.isnan(fill.detail):
            return None
        slopes = self._slopes(inside)
        term = self._bounded(Term(fill=float(fill.detail) if fill else 0.0), band, slopes)
        if term is None and slopes:
            slopes, term = (
                None,
                self._bounded(Term(fill=float(fill.detail) if fill else 0.0), band, None),
            )
        if term is None:
            return None
        for mask in masks:
            term = self._masked(term, mask)
        return term if slopes or equals(inside, 0) else replace(term, bias=self._tensor(inside))

    @staticmethod
    def _is_fill(case: Recipe, other: Recipe, fill: Recipe | None) -> bool:
        if fill:
            return case is fill
        return case.op == "Constant" and (other.op != "Constant" or case.detail < other.detail)

    def _band(self, x: Recipe) -> Band | None:
        edges = [
            part for part in x.walk(ELEMENTWISE) if part.op == "Less" and part.detail == "edge"
        ]
        if len(edges) > MAX_EDGES:
            return None
        bounds = {edge: bound_of(edge) for edge in edges}

        def below(a: Recipe, b: Recipe) -> bool:
            return (bounds[b] - bounds[a]).is_natural(self._algebra)

        edges.sort(key=cmp_to_key(lambda a, b: below(b, a) - below(a, b)))
        ordered = all(below(a, b) for a, b in pairwise(edges))
        if not ordered and not self._order_at_run_time(x, edges, bounds):
            return None
        # Region n holds the keys past the first n edges.
        regions: list[tuple[Recipe, Linear | None]] = []
        for n in range(len(edges) + 1):
            truths = {edge: FALSE if index < n else TRUE for index, edge in enumerate(edges)}
            content = self._algebra.substitute(x, truths)
            first = bounds[edges[n - 1]].shifted(1) if n else None
            # Two edges that coincide have no key between them.
            empty = ordered and 0 < n < len(edges) and below(edges[n], edges[n - 1])
            if not empty and (not regions or regions[-1][0] is not content):
                regions.append((content, first))
        keys = tuple(dict.fromkeys(edge.inputs[0] for edge in edges))
        match regions:
            case [(inside, _)]:
                return Band(inside, keys=keys)
            case [(inside, _), (fill, Linear() as after)] if self._is_fill(fill, inside, None):
                return Band(inside, fill, None, after.shifted(-1), keys)
            case [(fill, _), (inside, first)] if fill.op == "Constant":
                return Band(inside, fill, first, None, keys)
            case [(fill, _), (inside, first), (same, Linear() as after)] if (
                fill is same and fill.op == "Constant"
            ):
                return Band(inside, fill, first, after.shifted(-1), keys)
        return None

    def _order_at_run_time(
        self, x: Recipe, edges: list[Recipe], bounds: dict[Recipe, Linear]
    ) -> bool:
        """Two edges that may swap places can give way to their minimum and their maximum, if the
        keys between them fare the same in either order."""
        if len(edges) != 2:
            return False
        algebra, (a, b) = self._algebra, edges
        if algebra.substitute(x, {a: TRUE, b: FALSE}) is not algebra.substitute(
            x, {a: FALSE, b: TRUE}
        ):
            return False
        one, other = (bounds[edge].to_recipe(algebra) for edge in edges)
        less = algebra("Less", one, other)
        bounds[a] = Linear(((algebra("Where", less, one, other), 1),))
        bounds[b] = Linear(((algebra("Where", less, other, one), 1),))
        return True

    def _slopes(self, x: Recipe) -> Slopes | None:
        if not is_quadratic(x):
            return None
        algebra = self._algebra
        if x.op == "Neg" and (found := self._slopes(x.inputs[0])):
            return replace(found, slopes=algebra("Neg", found.slopes))
        if x.op == "Mul":
            for distance, factor in (x.inputs, x.inputs[::-1]):
                if not varies(factor, KEY) and (found := self._slopes(distance)):
                    return replace(
                        found, slopes=algebra("Mul", found.slopes, algebra.cast(factor, FLOAT32))
                    )
        if x.op == "Cast" and x.inputs[0].dtype.kind == "i":
            return self._slopes(x.inputs[0])
        form = linear(x.inputs[0] if x.op == "Abs" else x)
        if form is None or (parts := form.key_and_rest()) is None:
            return None
        key, sign, rest = parts
        slope = recipe.constant(1 if x.op == "Abs" else sign, FLOAT32)
        return Slopes(slope, key, rest * -sign, absolute=x.op == "Abs")

    def _bounded(
        self, term: Term[Recipe], band: Band, slopes: Slopes | None
    ) -> Term[Recipe] | None:
        """Sets the term's diagonal, and its bounds about that."""
        keys = (*band.keys, slopes.key) if slopes else band.keys
        lengths = list(dict.fromkeys(key.shape[KEY] for key in keys))
        # The source may stretch a mask of one column over all the keys.
        doubtful = [n for n in lengths if n not in self._key_counts and not isinstance(n, int)]
        rows = self._queries
        is_plain = len(lengths) == 1 and not slopes and not (band.first and band.last)
        if doubtful and is_plain and not self._reader.checks_lengths:
            band = self._stretchable(band, lengths[0])
        else:
            for length in doubtful:
                term = self._masked(term, recipe.same_length(length, self._keys))
                rows = length if self._queries == self._keys else rows
        diagonal = slopes.diagonal if slopes else band.last or band.first
        if diagonal is None:
            return term
        # A square mask whose columns are checked against square scores has their rows too.
        if dict(diagonal.parts).get(recipe.positions(QUERY, rows)) != 1:
            rows = self._queries
        offset = diagonal - Linear(((recipe.positions(QUERY, rows), 1),) * (rows != 1))
        leads = [(False, 0), *((True, keys - self._queries) for keys in self._key_counts)]
        if not offset.parts:
            # A fixed part of the offset goes into the bounds, but distances must not move.
            for from_end, lead in leads:
                rest = offset.constant - lead
                if isinstance(rest, int) and (rest == 0 or not slopes):
                    term = replace(term, from_end=from_end)
                    diagonal, offset = diagonal.shifted(-rest), Linear()
                    break
        widths: list[int | None] = []
        for bound, sign in ((band.first, -1), (band.last, 1)):
            width = Linear() if bound is None else (bound - diagonal) * sign
            if width.parts or not isinstance(width.constant, int):
                return None
            widths.append(None if bound is None else max(-_FAR, min(width.constant, _FAR)))
        return replace(
            term,
            left=widths[0],
            right=widths[1],
            offset=None if offset == Linear() else offset.to_recipe(self._algebra),
            slopes=slopes.slopes if slopes else None,
            absolute=bool(slopes and slopes.absolute),
        )

    def _stretchable(self, band: Band, length: Size) -> Band:
        """If `length` is 1, moves a band's one bound so that every key fares as key 0 does."""
        algebra = self._algebra

        def moved(bound: Linear | None, threshold: int) -> Linear | None:
            if bound is None:
                return None
            own = bound.to_recipe(algebra)
            far = algebra(
                "Where",
                algebra("Less", own, recipe.size(threshold)),
                *map(recipe.size, (-_FAR, _FAR)),
            )
            lone = algebra("Less", recipe.size(length), recipe.size(2))
            return Linear(((algebra("Where", lone, far, own), 1),))

        return replace(band, first=moved(band.first, 1), last=moved(band.last, 0))

    def _masked(self, term: Term[Recipe], keep: Recipe) -> Term[Recipe]:
        mask = self._algebra("And", term.mask or TRUE, self._reader.reuse(keep))
        return replace(term, mask=None if mask is TRUE else mask)

    def _tensor(self, x: Recipe) -> Recipe:
        x = self._reader.reuse(x)
        return x.inputs[0] if x.op == "Cast" and x.inputs[0].dtype in HALVES else x
