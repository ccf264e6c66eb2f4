"""Packed tokens in ordinary ops: to the padded batch and back."""

from __future__ import annotations

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.view import BOOL, INT64
from fusion_pass.op.attention import Attention, Operand
from fusion_pass.op.layouts import logical, sizes_of, stored

ABSENT = recipe.size(-1)


def is_present(slots: Recipe) -> Recipe:
    return recipe.make("Less", [ABSENT, slots], BOOL, slots.shape)


def unpacked(x: Recipe, slots: Recipe) -> Recipe:
    """From [1, tokens, ...] to [batch, length, ...]. An absent token is zeros."""
    rows = recipe.reshape(x, x.shape[1:])  # not last, where it would copy a model's output
    zeros = recipe.expand(recipe.constant(0, x.dtype), (1, *rows.shape[1:]))
    return recipe.gather(recipe.concat([rows, zeros], 0), slots, 0)


def padded_matrix(x: Recipe, slots: Recipe) -> Recipe:
    """From [1, heads, tokens, features] to [batch, heads, length, features]."""
    rows = recipe.transpose(x, [0, 2, 1, 3])
    return recipe.transpose(unpacked(rows, recipe.reshape(slots, slots.shape[::3])), [0, 2, 1, 3])


def repacked(facts: Facts, op: Attention[Recipe], output: Recipe) -> Recipe:
    """The op's own output, from that of the attention which `unfolded` makes of it."""
    if op.slots is None:
        return output
    padded = recipe.transpose(logical(facts, Operand(output, op.output)), [0, 2, 1, 3])
    batch, length, *rest = padded.shape
    present = recipe.reshape(is_present(op.slots), [batch * length])
    indices = recipe.make("NonZero", [present], INT64, (1, sizes_of(facts, op.query)[2]))
    rows = recipe.gather(recipe.reshape(padded, [batch * length, *rest]), indices, 0)
    return stored(recipe.transpose(rows, [0, 2, 1, 3]), op.output)
