"""The mask algebra's last step: gives a term labels or a table in place of an Sq × Sk tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import (
    BATCH,
    KEY,
    QUERY,
    TRUE,
    Algebra,
    is_quadratic,
    varies,
)
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import BOOL
from fusion_pass.match.masks.bands import Band, regions_of
from fusion_pass.match.masks.labels import Ranges, add_range, conditions, only_rows
from fusion_pass.match.masks.linear import EDGE
from fusion_pass.match.masks.tables import by_class, by_distance, by_index
from fusion_pass.op.attention import Action, Term

Bounded = Callable[[Term[Recipe], Band], Term[Recipe] | None]


def is_dense(term: Term[Recipe]) -> bool:
    return any(x and is_quadratic(x) for x in (term.bias, term.mask))


class Indexer:
    def __init__(self, algebra: Algebra, keys: Size, bounded: Bounded) -> None:
        """`bounded` gives a term a band's bounds, if they are fixed."""
        self._algebra, self._keys, self._bounded = algebra, keys, bounded

    def indexed(self, term: Term[Recipe]) -> list[Term[Recipe]] | None:
        """Terms that do the same with no Sq × Sk tensor, if there are such."""
        found: Term[Recipe] | None = term
        if term.bias and is_quadratic(term.bias):
            found = self._with_table(replace(term, bias=None), term.bias)
        if found and found.mask and is_quadratic(found.mask):
            return self._with_labels(found, found.mask)
        return [found] if found else None

    def _with_labels(self, term: Term[Recipe], mask: Recipe) -> list[Term[Recipe]] | None:
        algebra, parts = self._algebra, conditions(self._algebra, mask)
        both = partial(reduce, partial(algebra, "And"))
        for_keys = [x for x in parts if not varies(x, QUERY)]
        for_rows = [x for x in parts if varies(x, QUERY) and not varies(x, KEY)]
        edges = [x for x in parts if EDGE in (x.tag, x.op == "Not" and x.inputs[0].tag)]
        ranges: dict[Recipe, Ranges] = {}
        others = (x for x in parts if is_quadratic(x) and x not in edges)
        if rest := [x for x in others if not add_range(algebra, x, ranges)]:
            rest += edges  # a table has them for nothing
        else:
            rest = [x for x in edges if not add_range(algebra, x, ranges)]
        if for_rows and not only_rows(algebra, both(for_rows), ranges):
            rest += for_rows
        found: Term[Recipe] | None = replace(term, mask=both(for_keys) if for_keys else None)
        if found and rest:
            found = self._with_table(found, both(rest, TRUE))
        # A key that two terms drop must fare as if one had.
        if found is None or (
            len(ranges) > 1 and term.action is Action.ADD and term.fill > -math.inf
        ):
            return None
        terms = [found, *[Term(action=term.action, fill=term.fill)] * (len(ranges) - 1)]
        for index, (labels, own) in enumerate(ranges.items()):
            least, most = own.tightest(algebra)
            terms[index] = replace(terms[index], labels=labels, least=least, most=most)
        return terms

    def _with_table(self, term: Term[Recipe], x: Recipe) -> Term[Recipe] | None:
        if term.table:
            return None
        algebra, keys = self._algebra, self._keys
        table, cut = None, regions_of(algebra, x)
        has_diagonal = term.slopes or term.left is not None or term.right is not None
        if cut and (len(cut[1]) == 1 or not has_diagonal):
            banded = (
                term if len(cut[1]) == 1 else self._bounded(replace(term, regions=True), cut[0])
            )
            if banded and (table := by_class(algebra, cut[1], keys)):
                term = banded
        table = table or by_distance(algebra, x, keys) or by_index(algebra, x, keys)
        if table is None:
            return None
        # A table does not stretch the op's batch, so its index must.
        shape = list(table.row_index.shape or (1, 1, 1, 1))
        shape[BATCH] = algebra.facts.stretched([shape[BATCH], table.elements.shape[BATCH]])
        term = replace(
            term, row_index=recipe.expand(table.row_index, shape), key_index=table.key_index
        )
        elements = table.elements
        return replace(term, keeps=elements) if x.dtype == BOOL else replace(term, gains=elements)
