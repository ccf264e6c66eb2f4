"""What the fused ops' masks say about padding, and when a padded key is sure to have no weight."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import KEY, QUERY, Algebra, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import DATA_INPUTS, Node, Unknown, Value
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
    gain: Recipe  # [batch, heads, 1, keys]
    inputs: frozenset[Value]  # the model's, whose data it comes from
    is_banded: bool  # a query may not see every key, but it does see its own
    offsets: tuple[Recipe, ...]  # that holds only in a sequence where these are 0


def padding_of(node: Node, attention: Attention[Value], level: float) -> Padding | None:
    """None if it has no mask for the keys alone. Raises Unknown if that mask proves nothing."""
    algebra = Algebra(node.graph.facts)
    terms = attention.map(partial(recipe.existing, node.graph)).map(with_four_axes).terms
    parts = [_for_keys(term) for term in terms]
    used = [x for x in parts if x.mask or x.bias]
    gain = with_terms(algebra, number(0), used, 1, 1)
    origin = upstream(gain.values())
    inputs = frozenset(origin.intersection(node.graph.inputs))
    if not inputs:
        return None
    if attention.has_cache:
        raise Unknown(f"{node} has a cache")
    if attention.slots or len(terms) == MAX_TERMS:
        raise Unknown(f"{node} has no room for packed tokens")
    first = parts.index(used[0])
    for index, (term, part) in enumerate(zip(terms, parts, strict=True)):
        _require_harmless(node, term, part, level, is_later=index >= first)
    sizes = [abs(x.number) for x in origin if x.number is not None] + [-x.fill for x in used]
    is_given = any(x.dtype is not None and x.dtype.kind == "f" for x in inputs) and not any(
        1 < size < -level for size in sizes
    )
    if not is_given and max(sizes) < -level:
        raise Unknown(f"the mask of {node} is too weak to prove that padding has no weight")
    offsets = tuple(x.offset for x in terms if x.offset and _is_banded(x))
    return Padding(gain, inputs, any(map(_is_banded, terms)), offsets)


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


def _require_harmless(
    node: Node, term: Term[Recipe], part: Term[Recipe], level: float, *, is_later: bool
) -> None:
    """The rest of a term must neither hide a query's own key, nor bring a padded one back."""
    if term.mask and term.mask is not part.mask and not _is_true(term.mask):
        raise Unknown(f"{node} has a mask that differs between queries")
    for rest in (term.bias if term.bias is not part.bias else None, term.slopes):
        if rest and not all(_largest(x) <= _MODEST for x in rest.values()):
            raise Unknown(f"{node} has a bias that may hide keys too")
    is_shifted = term.offset and _largest(*term.offset.values()) < math.inf
    if _is_banded(term) and (is_shifted or min(term.left or 0, term.right or 0) < 0):
        raise Unknown(f"in {node}, a query may not see its own key")
    overwrites = term.action is Action.FLOOR or (term.action is Action.REPLACE and _is_banded(term))
    adds_instead = term.action is Action.ADD and _is_banded(term) and part.bias
    if (is_later and (overwrites or adds_instead) and term.fill > level) or term.fill > 0:
        raise Unknown(f"in {node}, another mask may outweigh the padding's")


def _origin(value: Value) -> Value:
    while value.producer and value.producer.op in _MOVES:
        value = value.producer[0]
    return value


def _is_true(mask: Recipe) -> bool:
    """As one is that only checks a length."""
    filled = (origin := _origin(*mask.values())).producer
    if filled and filled.op == "ConstantOfShape":
        return bool(filled.attributes.get("value", np.zeros(1)).all())
    return origin.number == 1


def _largest(value: Value) -> float:
    """A bound on the magnitude of its elements, if it is cut from constants."""
    value = _origin(value)
    if value.load:
        return float(np.abs(value.load().astype(np.float64)).max(initial=0))
    if value.constant is not None:
        return float(np.abs(value.constant.astype(np.float64)).max(initial=0))
    combine = {"Add": sum, "Concat": max, "Mul": math.prod, "Neg": sum, "Sub": sum}
    if (node := value.producer) and node.op in combine:
        return float(combine[node.op](map(_largest, node.operands)))  # type: ignore[operator]
    return math.inf
