"""Joins an attention's terms into the one additive mask that ONNX's stock ops take.

Their kernels disagree on a row that is masked whole, and hold the mask in the tensors' own type.
So such a row is shifted until its best key has 0. If its fill would have absorbed the scores, its
query is zeroed instead, which gives the source's plain mean on any kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import FALSE, Algebra
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import FLOAT32
from fusion_pass.op.attention import ABSORBING, Action, Attention, Term
from fusion_pass.op.decomposition import (
    LOWEST,
    dead_rows,
    lower_bound,
    number,
    with_sinks,
    with_terms,
)
from fusion_pass.op.features import term_features

CAUSAL = frozenset({"add", "replace", "fill", "right", "from_end"})  # of a term that a flag can be
PADDED = -9000.0  # a query whose every key has a lower mask than this is padding
_HALF_MINIMUM = -60000.0  # about the least float16
_HALF_FILLS = -(2.0**17)  # down to here, a fill leaves a float32 score its 16 bits' worth
_ABSORBED = -(2.0**99)  # just above ABSORBING
_FLOOR = -(2.0**126)  # kernels multiply by log2(e), which the least float32 does not survive


@dataclass(frozen=True)
class DenseMask:
    """The conditions are on rows, and FALSE if they cannot hold."""

    added: Recipe | None  # float32, with a last column for any sink
    causal: bool = False  # an op's own flag would hide nothing that `added` shows
    only_causal: bool = False  # and with that flag, `added` is not needed
    absorbed: Recipe = FALSE  # the query must be zeroed
    dead: Recipe = FALSE  # every score is -inf
    padded: Recipe = FALSE  # the output is unspecified


def with_hiding_fills(terms: Sequence[Term[Recipe]]) -> tuple[Term[Recipe], ...]:
    """With float16's minimum taken to hide a key, which changes only rows that see no other."""
    kept = (term for term in terms if term.action is not Action.FLOOR or term.fill > _HALF_MINIMUM)
    return tuple(replace(x, fill=LOWEST) if x.fill <= _HALF_MINIMUM else x for x in kept)


def suits_halves(terms: Sequence[Term[Recipe]]) -> bool:
    """A fill such as -1e9 rounds the scores of a hidden row, which only float32 does alike."""
    parts = [part for term in terms if term.bias for part in term.bias.walk()]
    fills = [term.fill for term in terms]
    fills += [part.number for part in parts if part.op == "Constant" and part.dtype == FLOAT32]
    unknown = any(part.op == "Value" and part.dtype == FLOAT32 for part in parts)
    return not unknown and not any(ABSORBING < fill < _HALF_FILLS for fill in fills)


class MaskJoiner:
    def __init__(self, algebra: Algebra, queries: Size, keys: Size) -> None:
        self._algebra, self._queries, self._keys = algebra, queries, keys

    def join(
        self, attention: Attention[Recipe], *, halves: bool, unspecified_padding: bool
    ) -> DenseMask:
        """With `halves` the mask is to be rounded to 16 bits. Padded rows always stay finite."""
        algebra, terms, sinks = self._algebra, attention.terms, attention.sinks
        hides_rows = not all(map(self._keeps_a_key, terms))
        causal = (
            sinks is None
            and (unspecified_padding or not hides_rows)
            and any(map(self._is_causal, terms))
        )
        if sinks is None and not terms:
            return DenseMask(None)
        total = with_terms(algebra, number(0), terms, self._queries, self._keys)
        total = total if total.shape else recipe.reshape(total, (1, 1, 1, 1))
        if causal and len(terms) == 1 and term_features(terms[0]) <= CAUSAL:
            return DenseMask(self._shifted(total, number(0)), causal, only_causal=True)
        total = with_sinks(algebra, total, sinks, self._keys)
        if unspecified_padding and hides_rows:
            total = algebra("Max", total, number(LOWEST))
            top = recipe.row_maximum(total)
            padded = algebra("Less", top, number(PADDED))
            return DenseMask(self._shifted(total, top), causal, padded=padded)
        least = lower_bound(terms) if hides_rows else 0.0
        top = algebra("Max", recipe.row_maximum(total), number(LOWEST))
        absorbed = algebra("Less", top, number(_ABSORBED)) if least < _ABSORBED else FALSE
        shift = top if halves else algebra("Where", absorbed, top, number(0))
        dead = dead_rows(algebra, total) if least < LOWEST else FALSE
        return DenseMask(self._shifted(total, shift), causal, absorbed=absorbed, dead=dead)

    def _shifted(self, total: Recipe, shift: Recipe) -> Recipe:
        return self._algebra("Max", self._algebra("Sub", total, shift), number(_FLOOR))

    def _is_causal(self, term: Term[Recipe]) -> bool:
        """The ops' flags agree with each other, and between releases, only for square scores."""
        is_square = self._queries == self._keys
        return is_square and term.hides and term.right == 0 and term.offset is None

    def _keeps_a_key(self, term: Term[Recipe]) -> bool:
        """Whether it is sure to leave a query's own key alone."""
        has_own_key = self._queries == self._keys or (
            term.from_end and self._algebra.facts.at_least(self._keys, self._queries)
        )
        is_band = term_features(term) <= CAUSAL | {"floor", "left", "slopes", "absolute"}
        return has_own_key and is_band and min(term.left or 0, term.right or 0) >= 0
