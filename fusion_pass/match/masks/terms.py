"""The mask algebra's second half: names the parts of an expression as terms of the op.

For example, where((j <= i) & padding, 0, -inf) becomes one term with right=0, the mask `padding`
and a fill of -inf. Whatever has no name and makes no table stays a term's bias or mask.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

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
from fusion_pass.graph.view import HALVES
from fusion_pass.match.masks.bands import (
    FAR,
    Band,
    Slopes,
    band_of,
    is_fill,
    slopes_of,
    stretchable,
)
from fusion_pass.match.masks.indexing import Indexer, is_dense
from fusion_pass.match.masks.linear import Linear
from fusion_pass.match.masks.reader import MaskReader
from fusion_pass.op.attention import MAX_INDEXED, Action, Term

_LARGE = 16
_SUM_DEPTH = 3  # how many nested sums are taken apart


def _is_large(term: Term[Recipe]) -> bool:
    """Added by itself, a large constant would round the scores away before it is cancelled."""
    constant = term.bias.number if term.bias and term.bias.op == "Constant" else 0
    return bool(max(term.fill, constant) > _LARGE)


class TermNamer:
    def __init__(self, reader: MaskReader, queries: Size, *keys: Size) -> None:
        """`keys` are the lengths of the scores' rows and of K, which the op makes sure agree."""
        self._reader, self._algebra = reader, reader.algebra
        self._queries, self._keys, self._key_counts = queries, keys[0], keys
        self._indexer = Indexer(self._algebra, keys[0], partial(self._bounded, slopes=None))
        self._indexed = 0  # how many terms have labels or a table

    def added(self, x: Recipe) -> list[Term[Recipe]]:
        """The terms for scores + x."""
        return self._finished(self._named(x, _SUM_DEPTH) or [Term(bias=x)] * (not equals(x, 0)))

    def replaced(
        self, keep: Recipe, fill: float, action: Action = Action.REPLACE
    ) -> list[Term[Recipe]]:
        """The terms for where(keep, scores, fill)."""
        base: Term[Recipe] = Term(action=action, fill=fill)
        band = band_of(self._algebra, keep)
        if band and band.fill in (None, FALSE) and (term := self._bounded(base, band, None)):
            term = self._masked(term, band.inside)
        else:
            term = self._masked(base, keep)
        return [] if term == base else self._finished([term])

    def _finished(self, terms: list[Term[Recipe]]) -> list[Term[Recipe]]:
        """With labels and tables where they fit, and the graph's own tensors for what is dense."""
        found = []
        for term in terms:
            indexed = self._as_indexed(term) if is_dense(term) else None
            if indexed and self._indexed + len(indexed) <= MAX_INDEXED:
                self._indexed += len(indexed)
                found += indexed
            else:
                mask, bias = term.mask, term.bias
                found.append(
                    replace(
                        term,
                        mask=mask and self._reader.reuse(mask),
                        bias=bias and self._tensor(bias),
                    )
                )
        return found

    def _as_indexed(self, term: Term[Recipe]) -> list[Term[Recipe]] | None:
        if not self._reader.indexes:
            return None
        if term.bias and term == Term(bias=term.bias):  # its masks have not been peeled off yet
            peeled = self._added_band(Band(term.bias))
            if peeled and (found := self._indexer.indexed(peeled)):
                return found
        return self._indexer.indexed(term)

    def _named(self, x: Recipe, depth: int) -> list[Term[Recipe]] | None:
        """The terms for scores + x, or None if they gain nothing over passing `x` as it is."""
        if equals(x, 0):
            return None
        if not is_quadratic(x) and not two_valued(x):
            return [Term(bias=x)] if varies(x, KEY) else None
        band = band_of(self._algebra, x)
        term = self._added_band(band) if band else None
        if term and not (term.bias and is_quadratic(term.bias)):
            return [term]
        if depth and (parts := self._named_parts(x, depth - 1)):
            return parts
        if term and term != Term(bias=term.bias):
            return [term]
        return [Term(bias=x)] if self._as_indexed(Term(bias=x)) else None

    def _named_parts(self, x: Recipe, depth: int) -> list[Term[Recipe]] | None:
        """The terms for each side of a + b or a - b, if at least one side has a name."""
        if x.op not in ("Add", "Sub") or not is_quadratic(x):
            return None
        sides = x.inputs[0], x.inputs[1] if x.op == "Add" else self._algebra("Neg", x.inputs[1])
        if not all(side.shape for side in sides):
            return None  # a constant may be there to cancel the other side
        named = {index: self._named(side, depth) for index, side in enumerate(sides)}
        terms = [term for found in named.values() for term in found or ()]
        if not terms or any(map(_is_large, terms)):
            return None
        return [Term(bias=sides[i]) for i in named if not named[i]] + terms

    def _added_band(self, band: Band) -> Term[Recipe] | None:
        """The one term that adds the band: its bounds, its masks, and its slopes or its bias."""
        inside, fill, masks = self._peeled(band)
        if np.isnan(fill):
            return None
        slopes = slopes_of(self._algebra, inside)
        term = self._bounded(Term(fill=fill), band, slopes)
        if term is None and slopes:  # they count from another diagonal, so they stay a bias
            slopes, term = None, self._bounded(Term(fill=fill), band, None)
        if term is None:
            return None
        for mask in masks:
            term = self._masked(term, mask)
        return term if slopes or equals(inside, 0) else replace(term, bias=inside)

    def _peeled(self, band: Band) -> tuple[Recipe, float, list[Recipe]]:
        """(x, fill, [a, b]) for a band round where(a, where(b, x, fill), fill)."""
        inside, fill, masks = band.inside, band.fill, []
        while choice := two_valued(inside) or (inside.inputs if inside.op == "Where" else None):
            condition, kept, dropped = choice
            if kept is fill if fill else is_fill(kept, beside=dropped):
                condition, kept, dropped = self._algebra("Not", condition), dropped, kept
            elif not (dropped is fill if fill else is_fill(dropped, beside=kept)):
                break
            masks.append(condition)
            inside, fill = kept, dropped
        return inside, float(fill.number) if fill else 0.0, masks

    def _bounded(
        self, term: Term[Recipe], band: Band, slopes: Slopes | None
    ) -> Term[Recipe] | None:
        """The term with a diagonal and the band's bounds about it. None if those are not fixed."""
        term, band, rows = self._with_lengths_settled(term, band, slopes)
        diagonal = slopes.diagonal if slopes else band.last or band.first
        if diagonal is None:
            return term
        if dict(diagonal.parts).get(recipe.positions(QUERY, rows)) != 1:
            rows = self._queries
        offset = diagonal - Linear(((recipe.positions(QUERY, rows), 1),) * (rows != 1))
        # A fixed offset from either corner goes into the bounds. Slopes need their own diagonal.
        corners = [(False, 0), *((True, keys - self._queries) for keys in self._key_counts)]
        for from_end, lead in corners if not offset.parts else ():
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
            widths.append(None if bound is None else max(-FAR, min(width.constant, FAR)))
        return replace(
            term,
            left=widths[0],
            right=widths[1],
            offset=None if offset == Linear() else offset.to_recipe(self._algebra),
            slopes=slopes.slopes if slopes else None,
            absolute=bool(slopes and slopes.absolute),
        )

    def _with_lengths_settled(
        self, term: Term[Recipe], band: Band, slopes: Slopes | None
    ) -> tuple[Term[Recipe], Band, Size]:
        """Deals with a mask that may have one column, which the source stretches over the keys.

        A plain band is made to suit that case. Otherwise the term checks the length in each run.
        The third result is a size that then equals the number of queries.
        """
        keys = (*band.keys, slopes.key) if slopes else band.keys
        lengths = list(dict.fromkeys(key.shape[KEY] for key in keys))
        doubtful = [n for n in lengths if n not in self._key_counts and not isinstance(n, int)]
        is_plain = len(lengths) == 1 and not slopes and not (band.first and band.last)
        if doubtful and is_plain and not self._reader.checks_lengths:
            return term, stretchable(self._algebra, band, lengths[0]), self._queries
        for length in doubtful:
            term = self._masked(term, recipe.same_length(length, self._keys))
        return (
            term,
            band,
            doubtful[-1] if doubtful and self._queries == self._keys else self._queries,
        )

    def _masked(self, term: Term[Recipe], keep: Recipe) -> Term[Recipe]:
        """The term, keeping only the keys for which `keep` holds too."""
        mask = self._algebra("And", term.mask or TRUE, keep)
        return replace(term, mask=None if mask is TRUE else mask)

    def _tensor(self, x: Recipe) -> Recipe:
        """`x` as a bias. The op widens a 16-bit one by itself."""
        x = self._reader.reuse(x)
        return x.inputs[0] if x.op == "Cast" and x.inputs[0].dtype in HALVES else x
