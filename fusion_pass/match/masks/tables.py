"""Turns an expression of the query and the key into a table that is linear in the sequence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

from fusion_pass.graph.elementwise import COMPARISONS, ELEMENTWISE
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import (
    BATCH,
    FALSE,
    HEAD,
    KEY,
    QUERY,
    TRUE,
    Algebra,
    is_quadratic,
    two_valued,
    varies,
)
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import BOOL
from fusion_pass.match.masks.linear import Linear, linear

_DIVISIONS = ("Div", "FloorDiv", "Mod")
_MAX_CONDITIONS = 3  # on the query alone; each doubles a table


@dataclass(frozen=True)
class Table:
    elements: Recipe  # [batch, heads, regions, elements]
    row_index: Recipe
    key_index: Recipe | None = None


def by_distance(algebra: Algebra, x: Recipe, keys: Size) -> Table | None:
    """If it depends on the two positions only through j - i, as a relative position bias does."""
    found: set[Recipe] = set()

    @cache
    def is_relative(part: Recipe) -> bool:
        if not varies(part, QUERY) and not varies(part, KEY):
            return True
        form = _difference(part) if part.op in COMPARISONS else linear(part)
        moving = {p: c for p, c in form.parts if varies(p, QUERY) or varies(p, KEY)} if form else {}
        if moving and all(p.op == "Positions" for p in moving):
            found.update(moving)
            return sum(moving.values()) == 0
        inputs = part.inputs[part.op == "Gather" :]
        return (part.op in ELEMENTWISE or part.op == "Gather") and all(map(is_relative, inputs))

    if not is_relative(x) or sorted(part.axis for part in found) != [QUERY, KEY]:
        return None
    query, key = sorted(found, key=lambda part: part.axis)
    last, length = query.shape[QUERY] - 1, query.shape[QUERY] + key.shape[KEY] - 1
    known = {query: recipe.size(last), key: recipe.positions(KEY, length)}

    @cache
    def moved(part: Recipe) -> Recipe:
        if part in known or not (varies(part, QUERY) or varies(part, KEY)):
            return known.get(part, part)
        if part.op == "Gather":
            return recipe.gather(part.inputs[0], moved(part.inputs[1]), 0)
        return algebra(part.op, *map(moved, part.inputs), dtype=part.dtype)

    elements = recipe.expand(moved(x), (*x.shape[:QUERY], 1, length))
    rows = algebra("Sub", recipe.size(last), query)
    return Table(elements, rows, None if key.shape[KEY] == keys else key)


def _difference(comparison: Recipe) -> Linear | None:
    a, b = map(linear, comparison.inputs)
    return a and b and a - b


def by_index(algebra: Algebra, x: Recipe, keys: Size) -> Table | None:
    """If it is one tensor's element at a row's part plus a column's part."""
    lookups = [part for part in x.walk(ELEMENTWISE) if part.op == "Gather"]
    form = linear(lookups[0].inputs[1], depth=64) if len(lookups) == 1 else None
    # A table is computed whole, and an element that is never read must not divide by zero.
    divisors = (
        p.inputs[1] for p in x.walk(ELEMENTWISE) if p.op in _DIVISIONS and p.dtype.kind != "f"
    )
    if form is None or any(part.op != "Constant" for part in divisors):
        return None
    flat = lookups[0].inputs[0]
    row = recipe.reshape(flat, (1, 1, 1, *flat.shape))
    others = (part for part in x.walk(ELEMENTWISE) if part.op not in ELEMENTWISE)
    columns = Linear(tuple(part for part in form.parts if varies(part[0], KEY)))
    if any(part.shape for part in others if part is not lookups[0]) or any(
        map(columns.varies, (BATCH, HEAD, QUERY))
    ):
        return None
    key_index = columns.to_recipe(algebra)
    is_plain = key_index is recipe.positions(KEY, keys)
    elements = algebra.substitute(x, {lookups[0]: row})
    return Table(elements, (form - columns).to_recipe(algebra), None if is_plain else key_index)


def by_class(algebra: Algebra, regions: Sequence[Recipe], keys: Size) -> Table | None:
    """If each region depends on the query only through a few conditions, such as its being padding.

    The table has a run of all the keys for each way in which those may turn out.
    """
    conditions: dict[Recipe, None] = {}
    stack = [*regions]
    while stack and len(conditions) <= _MAX_CONDITIONS:
        if is_quadratic(part := stack.pop()) and part.op in ELEMENTWISE:
            stack += dict.fromkeys(part.inputs)
        elif varies(part, QUERY):
            condition, *_ = two_valued(part) or [part]
            if condition.dtype != BOOL or varies(condition, KEY):
                return None
            conditions[condition] = None
    if len(conditions) > _MAX_CONDITIONS:
        return None
    outcomes = product((FALSE, TRUE), repeat=len(conditions))
    cases = [dict(zip(conditions, outcome, strict=True)) for outcome in outcomes]
    rows = [[algebra.substitute(region, case) for case in cases] for region in regions]
    shapes = [run.shape for row in rows for run in row if run.shape]
    outer = [algebra.facts.stretched(shape[axis] for shape in shapes) for axis in (BATCH, HEAD)]
    joined = [
        recipe.concat([recipe.expand(run, (*outer, 1, keys)) for run in row], KEY) for row in rows
    ]
    index = recipe.size(0)
    for place, condition in enumerate(reversed(conditions)):
        start = algebra("Where", condition, recipe.size(keys * 2**place), recipe.size(0))
        index = algebra("Add", index, start)
    return Table(recipe.concat(joined, QUERY), index)
