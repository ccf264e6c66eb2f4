"""Packed tokens in ordinary ops: to the padded batch and back.

`slots` is [batch, 1, 1, length], as in the op.
"""

from __future__ import annotations

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import BOOL, INT64
from fusion_pass.op.attention import Attention, Operand
from fusion_pass.op.layouts import logical, sizes_of, stored

ABSENT = recipe.size(-1)


def is_present(slots: Recipe) -> Recipe:
    return recipe.make("Less", [ABSENT, slots], BOOL, slots.shape)


def places(present: Recipe, count: Size) -> Recipe:
    """Where a mask of [batch, 1, 1, length] holds, in row-major order, as [1, count]."""
    flat = recipe.reshape(present, [present.shape[0] * present.shape[3]])
    return recipe.make("NonZero", [flat], INT64, (1, count))


def unpacked(x: Recipe, axis: int, slots: Recipe) -> Recipe:
    """With an axis of tokens replaced by the batch and the length. An absent token is zeros."""
    row = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    rows = recipe.concat([x, recipe.expand(recipe.constant(0, x.dtype), row)], axis)
    return recipe.gather(rows, recipe.reshape(slots, slots.shape[::3]), axis)


def padded_matrix(x: Recipe, slots: Recipe) -> Recipe:
    """From [1, heads, tokens, features] to [batch, heads, length, features]."""
    rows = recipe.transpose(x, [0, 2, 1, 3])
    rows = recipe.reshape(rows, rows.shape[1:])
    return recipe.transpose(unpacked(rows, 0, slots), [0, 2, 1, 3])


def repacked(facts: Facts, op: Attention[Recipe], output: Recipe) -> Recipe:
    """The op's own output, from that of the attention which `unfolded` makes of it."""
    if op.slots is None:
        return output
    padded = recipe.transpose(logical(facts, Operand(output, op.output)), [0, 2, 1, 3])
    batch, length, *rest = padded.shape
    indices = places(is_present(op.slots), sizes_of(facts, op.query)[2])
    rows = recipe.gather(recipe.reshape(padded, [batch * length, *rest]), indices, 0)
    return stored(recipe.transpose(rows, [0, 2, 1, 3]), op.output)
