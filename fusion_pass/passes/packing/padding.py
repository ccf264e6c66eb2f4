"""What the fused ops' masks say about padding, and when a padded key is sure to have no weight."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from fusion_pass.graph.idioms.editing import behind
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import FALSE, KEY, QUERY, Algebra, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import BOOL, DATA_INPUTS, Node, Unknown, Value, is_float
from fusion_pass.match.layouts.axes import RESHAPES
from fusion_pass.op.attention import ABSORBING, MAX_TERMS, Action, Attention, Term
from fusion_pass.op.decomposition import number, with_terms
from fusion_pass.op.layouts import with_four_axes

_MODEST = 1000  # a bias no larger than this neither hides a key nor brings one back
_MOVES = RESHAPES | {"Cast", "Expand", "Gather", "Slice", "Tile", "Transpose"}


# A key is padding if the masks add no more than this to its scores, and it has no weight beside a
# key that gains half as much more. A fill such as -10000 proves that only for modest scores, so the
# second level needs the user's word.
PROVED, DECLARED = ABSORBING, -9000.0


@dataclass(frozen=True)
class Padding:
    """One op's masks. Each tensor broadcasts to [batch, heads, 1, tokens]."""

    mask: Recipe  # what the terms that come from the model's inputs add to a key's scores
    gain: Recipe  # and what all those add that are the same for every query
    ceiling: float  # a later term may raise a key's scores to this
    inputs: frozenset[Value]  # the model's, whose data the mask comes from
    is_banded: bool  # a query may not see every key
    blind: Recipe  # the queries that may not even see their own


def padding_of(node: Node, attention: Attention[Value], level: float) -> Padding | None:
    """None if it has no mask for the keys alone. Raises Unknown if that mask proves nothing."""
    algebra, given = Algebra(node.graph.facts), node.graph.inputs
    terms = attention.map(partial(recipe.existing, node.graph)).map(with_four_axes).terms
    terms = tuple(term for term in terms if term.action is not Action.ZERO)
    parts = [_for_keys(term) for term in terms]
    used = [x for x in parts if x.mask or x.bias]
    origins = {
        x: upstream(v for own in (x.mask, x.bias) if own for v in own.values()) for x in used
    }
    masks = [x for x in used if not origins[x].isdisjoint(given)]
    if not masks:
        return None
    if attention.has_cache:
        raise Unknown(f"{node} has a cache")
    if attention.slots or len(attention.terms) == MAX_TERMS:
        raise Unknown(f"{node} has no room for packed tokens")
    for term, part in zip(terms, parts, strict=True):
        _require_harmless(node, term, part)
    later = zip(terms[parts.index(used[0]) :], parts[parts.index(used[0]) :], strict=True)
    ceiling = max((term.fill for term, part in later if _overwrites(term, part)), default=-math.inf)
    if ceiling > level or any(term.fill > 0 for term in terms):
        raise Unknown(f"in {node}, another mask may outweigh the padding's")
    origin = set().union(*(origins[x] for x in masks))
    if not _may_reach(level, origin, [x.fill for x in masks], given):
        raise Unknown(f"the mask of {node} is too weak to prove that padding has no weight")
    return Padding(
        with_terms(algebra, number(0), masks, 1, 1),
        with_terms(algebra, number(0), used, 1, 1),
        ceiling,
        frozenset(origin.intersection(given)),
        any(map(_hides_by_query, terms)),
        reduce(partial(algebra, "Or"), (_blind(algebra, term) for term in terms)),
    )


def _may_reach(level: float, origin: set[Value], fills: list[float], inputs: list[Value]) -> bool:
    """A guess from the numbers that a mask is made of. A wrong one only makes packing useless."""
    sizes = [abs(x.number) for x in origin if x.number is not None] + [-fill for fill in fills]
    is_given = any(is_float(x.dtype) for x in origin.intersection(inputs))
    return max(sizes) >= -level or (is_given and max(sizes) <= 1)


def _blind(algebra: Algebra, term: Term[Recipe]) -> Recipe:
    found = algebra.cast(term.offset, BOOL) if term.offset and _is_banded(term) else FALSE
    labels = term.labels and _turned(term.labels)
    for low, high in ((term.least, labels), (labels, term.most)):
        if low and high:
            found = algebra("Or", found, algebra("Less", high, low))
    return _turned(found)


def _turned(x: Recipe) -> Recipe:
    """From the queries' axis to the keys', or back."""
    return recipe.transpose(x, [0, 1, KEY, QUERY]) if x.shape else x


def upstream(values: Iterable[Value], *, through_shapes: bool = False) -> set[Value]:
    """These, and the tensors whose data reaches them."""
    found, stack = set(), list(values)
    while stack:
        if (value := stack.pop()) not in found and (node := value.producer):
            stack += data_read_by(node) + node.operands * through_shapes
        found.add(value)
    return found


def data_read_by(node: Node) -> list[Value]:
    own = [x for x in node.inputs[: DATA_INPUTS.get(node.op)] if x]
    return own + [x for body in node.subgraphs for x in body.outputs]


def _for_keys(term: Term[Recipe]) -> Term[Recipe]:
    """The part of a term that is the same for every query."""
    mask, bias = (
        x if x and varies(x, KEY) and not varies(x, QUERY) else None for x in (term.mask, term.bias)
    )
    mask = None if mask is None or _is_true(mask) else mask
    return Term(bias, mask, action=term.action, fill=term.fill)


def _is_banded(term: Term[Recipe]) -> bool:
    return term.left is not None or term.right is not None


def _hides_by_query(term: Term[Recipe]) -> bool:
    return _is_banded(term) or term.labels is not None


def _overwrites(term: Term[Recipe], part: Term[Recipe]) -> bool:
    """Whether it may give a key its fill, in place of what a mask has given it."""
    replaces = term.action is Action.REPLACE or part.bias is not None
    return term.action is Action.FLOOR or (replaces and _hides_by_query(term))


def _require_harmless(node: Node, term: Term[Recipe], part: Term[Recipe]) -> None:
    """The rest of a term must neither hide a query's own key, nor bring a padded one back."""
    if term.keeps or (term.mask and term.mask is not part.mask and not _is_true(term.mask)):
        raise Unknown(f"{node} has a mask that differs between queries")
    for rest in (term.bias if term.bias is not part.bias else None, term.slopes, term.gains):
        if rest and not all(_largest(x) <= _MODEST for x in rest.values()):
            raise Unknown(f"{node} has a bias that may hide keys too")
    is_shifted = term.offset and _largest(*term.offset.values()) < math.inf
    if _is_banded(term) and (is_shifted or min(term.left or 0, term.right or 0) < 0):
        raise Unknown(f"in {node}, a query may not see its own key")


def _is_true(mask: Recipe) -> bool:
    """As one is that only checks a length."""
    filled = (origin := behind(mask.values()[0], *_MOVES)).producer
    if filled and filled.op == "ConstantOfShape":
        return bool(filled.attributes.get("value", np.zeros(1)).all())
    return origin.number == 1


def _largest(value: Value) -> float:
    """A bound on the magnitude of its elements, if it is cut from constants."""
    value = behind(value, *_MOVES)
    if value.load:
        return float(np.abs(value.load().astype(np.float64)).max(initial=0))
    if value.constant is not None:
        return float(np.abs(value.constant.astype(np.float64)).max(initial=0))
    combine = {"Add": sum, "Concat": max, "Mul": math.prod, "Neg": sum, "Sub": sum}
    if (node := value.producer) and node.op in combine:
        return float(combine[node.op](map(_largest, node.operands)))  # type: ignore[operator]
    return math.inf
