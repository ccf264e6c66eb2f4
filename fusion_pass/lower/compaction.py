"""Moves each sequence's real tokens to its front, where a causal flag alone hides the padding.

The stock ops are fast, and linear in memory, only with no mask at all. The real tokens keep their
order, so their outputs are exact wherever the padding was: on either side, or in holes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import BATCH, HEAD, KEY, QUERY, Algebra, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import INT64
from fusion_pass.lower.stock_mask import CAUSAL
from fusion_pass.op.attention import Term
from fusion_pass.op.features import term_features

OLDEST_OPSET = 11  # the first with CumSum and ScatterElements


@dataclass(frozen=True)
class Compaction:
    """The indices are into the rows of all the sequences together."""

    padded: Recipe  # [batch, 1, length, 1]
    forth: Recipe
    back: Recipe


def compaction(
    algebra: Algebra, terms: Sequence[Term[Recipe]], batch: Size, length: Size
) -> Compaction | None:
    """For square scores, if the terms hide the future, some keys, and nothing else."""
    masks = [term.mask for term in terms if term.mask]
    if not (masks and all(map(_only_hides, terms)) and any(term.right == 0 for term in terms)):
        return None
    shape, flat = (batch, 1, 1, length), (batch * length,)
    real = recipe.expand(reduce(partial(algebra, "And"), masks), shape)
    count = recipe.make("CumSum", [algebra.cast(real, INT64), recipe.size(KEY)], INT64, shape)
    position = recipe.positions(KEY, length)
    start = algebra("Mul", recipe.positions(BATCH, batch), recipe.size(length))
    # The padding fills its sequence from the end.
    place = algebra(
        "Where", real, count, algebra("Sub", algebra("Add", count, recipe.size(length)), position)
    )
    back = recipe.reshape(algebra("Add", algebra("Sub", place, recipe.size(1)), start), flat)
    rows = recipe.reshape(algebra("Add", position, start), flat)
    forth = recipe.make("ScatterElements", [rows, back, rows], INT64, flat)
    return Compaction(algebra("Not", recipe.reshape(real, (batch, 1, length, 1))), forth, back)


def reordered(rows: Recipe, indices: Recipe) -> Recipe:
    return recipe.make("Gather", [rows, indices], rows.dtype, rows.shape)


def _only_hides(term: Term[Recipe]) -> bool:
    if term.mask and (varies(term.mask, HEAD) or varies(term.mask, QUERY)):
        return False
    return term.hides and term.right in (None, 0) and term_features(term) <= CAUSAL | {"mask"}
