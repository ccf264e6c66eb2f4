"""Takes a mask apart into conditions that must all hold, and reads comparisons as labels."""

from __future__ import annotations

from dataclasses import dataclass, field

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import HEAD, KEY, QUERY, Algebra, equals, is_quadratic
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import BOOL
from fusion_pass.match.masks.linear import Linear, linear

# For a - b: the least and the most at which each comparison holds.
_HOLDS = {
    "Equal": (0, 0),
    "Greater": (1, None),
    "GreaterOrEqual": (0, None),
    "Less": (None, -1),
    "LessOrEqual": (None, 0),
}


@dataclass
class Ranges:
    """For some labels of the keys: each query's lower bounds, and its upper ones."""

    lower: list[Recipe] = field(default_factory=list)
    upper: list[Recipe] = field(default_factory=list)

    def tightest(self, algebra: Algebra) -> tuple[Recipe | None, Recipe | None]:
        def best(bounds: list[Recipe], op: str) -> Recipe | None:
            found = None
            for x in bounds:
                found = x if found is None else algebra("Where", algebra(op, x, found), x, found)
            return found

        return best(self.lower, "Greater"), best(self.upper, "Less")


def conditions(algebra: Algebra, x: Recipe) -> list[Recipe]:
    found, stack = [], [x]
    while stack:
        part = stack.pop()
        if part.op == "And":
            stack += part.inputs
        elif part.op == "Not" and part.inputs[0].op == "Or":
            stack += [algebra("Not", side) for side in part.inputs[0].inputs]
        elif factors := _nonzero_factors(algebra, part):
            stack += factors
        elif part not in found:
            found.append(part)
    return found


def _nonzero_factors(algebra: Algebra, x: Recipe) -> list[Recipe] | None:
    """a * b != 0 if neither is 0. We take two masks' product not to overflow or underflow."""
    tested = x.inputs[0] if x.op == "Cast" else None
    if x.op == "Not" and (test := x.inputs[0]).op == "Equal" and test.inputs[1].scalar == 0:
        tested = test.inputs[0]
    while (
        tested
        and tested.op == "Cast"
        and (tested.dtype.kind == "f" or tested.inputs[0].dtype.kind != "f")
    ):
        tested = tested.inputs[0]
    if tested is None or tested.op != "Mul":
        return None
    return [algebra.cast(factor, BOOL) for factor in tested.inputs]


def by_parts(algebra: Algebra, op: str, a: Recipe, b: Recipe) -> Recipe | None:
    """A comparison of |x|, or of a product or minimum of the query's and the key's integers with a
    constant, as comparisons of the parts."""
    while a.op == "Cast" and a.dtype.kind == "f" and a.inputs[0].op in ("Mul", "Min"):
        a = a.inputs[0]
    if not is_quadratic(a) or is_quadratic(b):
        return None

    def each(comparison: str, *pairs: tuple[Recipe, Recipe]) -> Recipe:
        return algebra("And", *(algebra(comparison, *pair) for pair in pairs))

    def with_both(comparison: str, number: int) -> Recipe:
        return each(comparison, *((x, recipe.constant(number, x.dtype)) for x in a.inputs))

    if a.op == "Abs" and op in ("Less", "LessOrEqual") and a.dtype.kind == "i":
        limit = algebra("Add", b, recipe.constant(op != "Less", b.dtype))
        return each("Less", (a.inputs[0], limit), (algebra("Neg", a.inputs[0]), limit))
    if len(a.inputs) != 2 or any(map(is_quadratic, a.inputs)) or a.dtype.kind not in "if":
        return None
    is_positive = op == "Greater" and equals(b, 0)
    if a.op == "Min" and is_positive:
        return with_both("Greater", 0)
    if a.op == "Mul" and is_positive:
        return algebra("Or", with_both("Greater", 0), with_both("Less", 0))
    if a.op == "Mul" and op == "Equal" and equals(b, 1) and all(map(linear, a.inputs)):
        return algebra("Or", with_both("Equal", 1), with_both("Equal", -1))
    return None


def add_range(algebra: Algebra, x: Recipe, known: dict[Recipe, Ranges]) -> bool:
    """Whether the condition compares something of the key with something of the query."""
    is_negated = x.op == "Not"
    x = x.inputs[0] if is_negated else x
    a, b = map(linear, x.inputs) if x.op in _HOLDS else (None, None)
    if a is None or b is None or (is_negated and x.op == "Equal"):
        return False
    least, most = _HOLDS[x.op]
    if is_negated:
        least, most = None if most is None else most + 1, None if least is None else least - 1
    form = a - b
    keyed = Linear(tuple(part for part in form.parts if Linear((part,)).varies(KEY)))
    if not keyed.parts or keyed.varies(QUERY) or keyed.varies(HEAD):
        return False
    if keyed.parts[0][1] < 0:
        form, keyed = form * -1, keyed * -1
        least, most = None if most is None else -most, None if least is None else -least
    ranges = known.setdefault(keyed.to_recipe(algebra), Ranges())
    for bounds, limit in ((ranges.lower, least), (ranges.upper, most)):
        if limit is not None:
            bounds.append((keyed - form).shifted(limit).to_recipe(algebra))
    return True


def only_rows(algebra: Algebra, rows: Recipe, known: dict[Recipe, Ranges]) -> bool:
    """Gives the other queries an empty range, if that can be done."""
    if not known:
        known[recipe.size(0)] = Ranges([algebra("Where", rows, recipe.size(0), recipe.size(1))])
        return True
    for ranges in (x for x in known.values() if x.lower and x.upper):
        ranges.lower = [algebra("Where", rows, x, recipe.size(1)) for x in ranges.lower]
        ranges.upper = [algebra("Where", rows, x, recipe.size(0)) for x in ranges.upper]
        return True
    return False
