"""Moves a recipe between its stored layout and [batch, heads, sequence, features]."""

from __future__ import annotations

from functools import partial

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import Shape
from fusion_pass.op.attention import Layout, Operand


def split(facts: Facts, x: Operand[Recipe]) -> Operand[Recipe]:
    """With its heads on an axis of their own, in the stored order."""
    shape = x.layout.split(x.tensor.shape, partial(facts.quotient, exact=True))
    tensor = recipe.reshape(x.tensor, facts.resolve_all(shape))
    if x.layout.heads:
        tensor = recipe.narrow(tensor, 2, x.layout.first_head, x.layout.heads)
    return Operand(tensor, Layout(x.layout.order))


def logical(facts: Facts, x: Operand[Recipe]) -> Recipe:
    """As [batch, heads, sequence, features]."""
    return recipe.transpose(split(facts, x).tensor, x.layout.to_logical)


def stored(x: Recipe, layout: Layout) -> Recipe:
    """The inverse of `logical`."""
    return recipe.reshape(recipe.transpose(x, layout.to_stored), layout.stored(x.shape))


def with_four_axes(x: Recipe) -> Recipe:
    """A single number stays one, as it broadcasts against anything."""
    return recipe.reshape(x, (1,) * (4 - len(x.shape)) + x.shape) if x.shape else x


def sizes_of(facts: Facts, x: Operand[Recipe]) -> Shape:
    """Its batch, heads, sequence and features."""
    return facts.resolve_all(x.layout.logical(x.tensor.shape, partial(facts.quotient, exact=True)))
