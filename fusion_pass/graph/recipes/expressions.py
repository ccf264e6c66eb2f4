"""Builds elementwise recipes over [batch, heads, queries, keys], simplifying as it goes.

Every rewrite here is exact in floating point, for infinities and NaN too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusion_pass.graph.elementwise import ELEMENTWISE, compute, result_type
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.view import BOOL, DType

BATCH, HEAD, QUERY, KEY = range(4)
TRUE, FALSE = recipe.constant(True, BOOL), recipe.constant(False, BOOL)


def varies(x: Recipe, axis: int) -> bool:
    return bool(x.shape) and x.shape[axis] != 1


def is_quadratic(x: Recipe) -> bool:
    return varies(x, QUERY) and varies(x, KEY)


def equals(x: Recipe, number: Any) -> bool:
    return x.op == "Constant" and bool(x.number == number)


class Algebra:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    def __call__(self, op: str, *inputs: Recipe, dtype: DType | None = None) -> Recipe:
        dtype = dtype or result_type(op, [x.dtype for x in inputs])
        assert dtype is not None
        constants = [x.scalar for x in inputs if x.scalar is not None]
        if len(constants) == len(inputs):
            return recipe.constant(compute(op, constants, dtype), dtype)
        return self._simpler(op, inputs, dtype) or self.plain(op, *inputs, dtype=dtype)

    def plain(self, op: str, *inputs: Recipe, dtype: DType) -> Recipe:
        shapes = [x.shape for x in inputs if x.shape]
        shape = tuple(map(self.facts.stretched, zip(*shapes, strict=True)))
        return recipe.make(op, inputs, dtype, shape)

    def cast(self, x: Recipe, dtype: DType) -> Recipe:
        return self("Cast", x, dtype=dtype)

    def substitute(self, x: Recipe, known: Mapping[Recipe, Recipe]) -> Recipe:
        done = dict(known)

        def visit(node: Recipe) -> Recipe:
            if node not in done:
                inputs = tuple(map(visit, node.inputs)) if node.op in ELEMENTWISE else node.inputs
                same = inputs == node.inputs
                done[node] = node if same else self(node.op, *inputs, dtype=node.dtype)
            return done[node]

        return visit(x)

    def _simpler(self, op: str, inputs: tuple[Recipe, ...], dtype: DType) -> Recipe | None:
        first = inputs[0]
        if op == "Cast" and first.dtype == dtype:
            return first
        if op == "Cast" and first.op == "Cast" and first.inputs[0].dtype == BOOL:
            return self.cast(first.inputs[0], dtype)
        if op == "Not" and first.op == "Not":
            return first.inputs[0]
        if op == "Where":
            return self._simpler_choice(*inputs)
        if len(inputs) == 2 and op != "Pow":
            a, b = inputs
            for x, other in ((a, b), (b, a)):
                neutral = {"And": True, "Or": False, "Add": 0, "Mul": 1}.get(op)
                if neutral is not None and equals(other, neutral):
                    return x
                if op in ("And", "Or") and equals(other, not neutral):
                    return other
                if op == "Mul" and equals(other, 0) and _is_finite(x):
                    return other
            if (op == "Sub" and equals(b, 0)) or (op == "Div" and equals(b, 1)):
                return a
        return self._through_choice(op, inputs, dtype)

    def _simpler_choice(self, condition: Recipe, a: Recipe, b: Recipe) -> Recipe | None:
        if condition.op == "Constant":
            return a if condition.number else b
        if a is b:
            return a
        if condition.op == "Not":
            return self("Where", condition.inputs[0], b, a)
        if a.dtype == BOOL:  # ONNX Runtime has no Where for booleans
            otherwise = self("And", self("Not", condition), b)
            return self("Or", self("And", condition, a), otherwise)
        return None

    def _through_choice(self, op: str, inputs: tuple[Recipe, ...], dtype: DType) -> Recipe | None:
        """f(where(c, 1, 0)) == where(c, f(1), f(0)), which finds the predicate in (1 - m) * min."""
        open_inputs = [x for x in inputs if x.op != "Constant"]
        choice = two_valued(open_inputs[0]) if len(set(open_inputs)) == 1 else None
        if choice is None or open_inputs[0].dtype == BOOL:
            return None
        condition, *cases = choice
        results = [
            self(op, *(x if x.op == "Constant" else case for x in inputs), dtype=dtype)
            for case in cases
        ]
        return self("Where", condition, *results)


def two_valued(x: Recipe) -> tuple[Recipe, Recipe, Recipe] | None:
    """(c, a, b), if x is where(c, a, b) for constants a and b."""
    if x.op == "Where" and all(case.op == "Constant" for case in x.inputs[1:]):
        return x.inputs[0], x.inputs[1], x.inputs[2]
    if x.op == "Cast" and x.inputs[0].dtype == BOOL:
        return x.inputs[0], recipe.constant(1, x.dtype), recipe.constant(0, x.dtype)
    return None


def _is_finite(x: Recipe) -> bool:
    if choice := two_valued(x):
        return all(np.isfinite(case.number) for case in choice[1:])
    return x.dtype.kind in "biu" or (x.op == "Cast" and x.inputs[0].dtype.kind in "biu")
