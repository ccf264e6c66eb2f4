"""Positions as linear forms, and comparisons of them as the edges of a band."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import permutations

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import FALSE, KEY, QUERY, TRUE, Algebra, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import BOOL, INT64

EDGE = "edge"  # the tag of a comparison that is one side of a band
_EXACT = 2**24  # a float32 holds every position up to here


@dataclass(frozen=True)
class Linear:
    """constant + the sum of coefficient × integer tensor"""

    parts: tuple[tuple[Recipe, int], ...] = ()
    constant: Size = 0

    def __add__(self, other: Linear) -> Linear:
        parts = dict(self.parts)
        for part, coefficient in other.parts:
            parts[part] = parts.get(part, 0) + coefficient
        return Linear(tuple(p for p in parts.items() if p[1]), self.constant + other.constant)

    def __mul__(self, factor: int) -> Linear:
        return Linear(
            tuple((x, c * factor) for x, c in self.parts if factor), self.constant * factor
        )

    def __sub__(self, other: Linear) -> Linear:
        return self + other * -1

    def shifted(self, amount: Size) -> Linear:
        return Linear(self.parts, self.constant + amount)

    def varies(self, axis: int) -> bool:
        return any(varies(part, axis) for part, _ in self.parts)

    def is_natural(self, algebra: Algebra) -> bool:
        """Whether it is proved to be at least 0 everywhere."""
        least = self.constant
        for part, coefficient in self.parts:
            if part.op != "Positions":
                return False
            least = least + min(coefficient, 0) * (part.shape[part.axis] - 1)
        return algebra.facts.at_least(least, 0)

    def to_recipe(self, algebra: Algebra) -> Recipe:
        total = recipe.size(self.constant)
        for part, coefficient in self.parts:
            scaled = algebra("Mul", algebra.cast(part, INT64), recipe.size(coefficient))
            total = algebra("Add", scaled, total)
        return total

    def key_and_rest(self) -> tuple[Recipe, int, Linear] | None:
        """(j, sign, rest), if this is sign * j + rest and the rest is the same for every key."""
        keyed = [(part, c) for part, c in self.parts if varies(part, KEY)]
        if len(keyed) != 1 or keyed[0][0].op != "Positions" or abs(keyed[0][1]) != 1:
            return None
        return *keyed[0], self - Linear((keyed[0],))


def linear(x: Recipe, depth: int = 16) -> Linear | None:
    """None unless `x` is sure to hold whole numbers."""
    if x.dtype.kind not in "if" or x.dtype.itemsize < 4:
        return None
    if x.op == "Size":
        return Linear((), x.amount)
    if x.op == "Constant":
        whole = x.dtype.kind == "i" or (abs(x.number) <= _EXACT and x.number == int(x.number))
        return Linear((), int(x.number)) if whole else None
    if depth and x.op in ("Add", "Sub", "Mul", "Neg", "Cast"):
        forms = [linear(part, depth - 2) for part in x.inputs]
        a, b = forms[0], forms[-1]
        if a and b and x.op != "Mul":
            return {"Add": a + b, "Sub": a - b, "Neg": a * -1, "Cast": a}[x.op]
        for one, other in ((a, b), (b, a)):
            factor = other.constant if other and not other.parts else None
            # A large float product is rounded, so only a sign can be taken out of it.
            if one and isinstance(factor, int) and (x.dtype.kind == "i" or abs(factor) == 1):
                return one * factor
    return Linear(((x, 1),)) if x.dtype.kind == "i" else None


def edge(algebra: Algebra, key: Recipe, bound: Linear) -> Recipe:
    """key <= bound. It is a Less, marked so that case analysis finds it."""
    less = algebra.plain("Less", key, bound.shifted(1).to_recipe(algebra), dtype=BOOL)
    return recipe.make("Less", less.inputs, BOOL, less.shape, tag=EDGE)


def bound_of(edge: Recipe) -> Linear:
    form = linear(edge.inputs[1], depth=64)
    assert form is not None
    return form.shifted(-1)


def compare(algebra: Algebra, op: str, a: Recipe, b: Recipe) -> Recipe | None:
    """A comparison as a constant or in terms of edges, if it is one of those."""
    if op in ("Greater", "GreaterOrEqual"):
        return compare(algebra, op.replace("Greater", "Less"), b, a)
    if op == "Equal":
        both = compare(algebra, "LessOrEqual", a, b), compare(algebra, "LessOrEqual", b, a)
        return algebra("And", both[0], both[1]) if both[0] and both[1] else None
    if a.op == "Abs":
        below = compare(algebra, op, a.inputs[0], b)
        above = compare(algebra, op, algebra("Neg", a.inputs[0]), b)
        return algebra("And", below, above) if below and above else None
    if b.op == "Abs":
        opposite = compare(algebra, "Less" if op == "LessOrEqual" else "LessOrEqual", b, a)
        return opposite and algebra("Not", opposite)
    left, right = linear(a), linear(b)
    if left is None or right is None:
        return None
    slack = (right - left).shifted(-1 if op == "Less" else 0)  # true where this is at least 0
    if slack.is_natural(algebra):
        return TRUE
    if (slack * -1).shifted(-1).is_natural(algebra):
        return FALSE
    found = slack.key_and_rest()
    if found is None or not found[2].varies(QUERY):
        return None
    key, sign, rest = found
    if sign < 0:
        return edge(algebra, key, rest)
    return algebra("Not", edge(algebra, key, (rest * -1).shifted(-1)))


def divided(algebra: Algebra, x: Recipe, divisor: Recipe) -> tuple[Recipe, Recipe] | None:
    """(i * n + j) divided by n is i, with the remainder j, if j counts up to n."""
    form, by = linear(x), linear(divisor)
    if x.dtype.kind != "i" or not form or not by or by.parts or form.constant != 0:
        return None
    for (high, stride), (low, step) in permutations(form.parts, 2) if len(form.parts) == 2 else ():
        size: Size = stride
        if high.op == "Mul" and high.inputs[1].op == "Size":
            high, size = high.inputs[0], high.inputs[1].amount * stride
        are_positions = high.op == low.op == "Positions" and step == 1 and size == by.constant
        if are_positions and algebra.facts.at_least(size, low.shape[low.axis]):
            return high, low
    return None
