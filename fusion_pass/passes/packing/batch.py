"""One padded batch, and recipes that move tensors between it and the packed form."""

from __future__ import annotations

from dataclasses import dataclass

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import BATCH, KEY, Algebra, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import Shape, Size, product
from fusion_pass.graph.view import BOOL, FLOAT32, INT64
from fusion_pass.match.layouts.axes import inverse
from fusion_pass.op.decomposition import number
from fusion_pass.op.packed import unpacked
from fusion_pass.passes.packing.tokens import Tokens


@dataclass(frozen=True)
class Batch:
    facts: Facts
    size: Size
    length: Size
    covered: Size  # a broadcast of sizes that are each 1 or the length, or an op would fail

    @property
    def shape(self) -> Shape:
        """That of a mask with an element for each token."""
        return self.size, 1, 1, self.length

    def has_length(self, length: Size) -> bool:
        wider = self.facts.stretched
        return (
            wider([length, self.length]) == length and wider([length, self.covered]) == self.covered
        )

    def is_whole(self, tokens: Tokens) -> bool:
        return tokens.batch == self.size and self.has_length(tokens.length)

    def holds(self, tokens: Tokens) -> bool:
        """Whether a tensor broadcasts to the batch, given that it does against a whole one."""
        wider = self.facts.stretched
        pairs = (tokens.batch, self.size), (tokens.length, self.covered)
        return all(wider(pair) == pair[1] for pair in pairs)

    def numbers(self) -> Recipe:
        """Each token's place in row-major order."""
        return _numbers(self.size, self.length)

    def packed(self, x: Recipe, tokens: Tokens, places: Recipe) -> Recipe:
        """The tokens at `places`, which is [1, count]."""
        rows = by_token(x, tokens)
        batch, length, *rest = rows.shape
        if not self.is_whole(tokens) and product(rest) == 1:
            rows = recipe.expand(rows, [batch := self.size, length := self.length, *rest])
        elif not self.is_whole(tokens):  # its own rows' numbers broadcast more cheaply
            own = Tokens(KEY, length, None if batch == 1 else BATCH, batch)
            places = recipe.reshape(self.packed(_numbers(batch, length), own, places), places.shape)
        rows = recipe.gather(recipe.reshape(rows, [batch * length, *rest]), places, 0)
        return from_tokens(rows, tokens)


def padded(x: Recipe, tokens: Tokens, slots: Recipe) -> Recipe:
    """The inverse of `Batch.packed`, with zeros for the tokens that have no slot."""
    count = x.shape[tokens.axis]
    rows = by_token(x, Tokens(tokens.axis, count, tokens.batch_axis, 1, tokens.batch_first))
    return from_tokens(unpacked(recipe.reshape(rows, rows.shape[1:]), 0, slots), tokens)


def by_token(x: Recipe, tokens: Tokens) -> Recipe:
    """As [batch, length, its other axes]."""
    sizes = [tokens.batch, tokens.length, *tokens.others(x.shape)]
    order = _order(tokens, len(sizes))
    return recipe.transpose(recipe.reshape(x, [sizes[i] for i in inverse(order)]), order)


def from_tokens(x: Recipe, tokens: Tokens) -> Recipe:
    """The inverse of `by_token`, for any batch and length."""
    shape = [*(x := recipe.transpose(x, inverse(_order(tokens, len(x.shape))))).shape]
    if tokens.is_merged:
        shape[tokens.axis : tokens.axis + 2] = [shape[tokens.axis] * shape[tokens.axis + 1]]
    return recipe.reshape(x, shape[tokens.batch_axis is None :])


def _order(tokens: Tokens, rank: int) -> list[int]:
    """The Transpose that puts the batch and the length first, once each has an axis."""
    first = [0, tokens.axis + 1] if tokens.batch_axis is None else [tokens.batch_axis, tokens.axis]
    if tokens.is_merged:
        first[tokens.batch_first] += 1
    return first + [axis for axis in range(rank) if axis not in first]


def _numbers(batch: Size, length: Size) -> Recipe:
    return recipe.reshape(recipe.positions(KEY, batch * length), (batch, 1, 1, length))


def anywhere(algebra: Algebra, mask: Recipe, axis: int = KEY) -> Recipe:
    """Whether a mask of four axes holds somewhere along one of them."""
    if not varies(mask, axis):
        return mask
    order = [KEY if i == axis else axis if i == KEY else i for i in range(4)]
    most = recipe.row_maximum(recipe.transpose(recipe.cast(mask, FLOAT32), order))
    return algebra("Less", number(0), recipe.transpose(most, order))


def slots_of(algebra: Algebra, keep: Recipe) -> Recipe:
    """The op's operand, from a mask of the batch's shape."""
    assert keep.dtype == BOOL
    ones = recipe.cast(recipe.reshape(keep, [product(keep.shape)]), INT64)
    counts = recipe.make("CumSum", [ones, recipe.size(0)], INT64, ones.shape)
    slots = algebra("Sub", algebra.plain("Mul", counts, ones, dtype=INT64), recipe.size(1))
    return recipe.reshape(slots, keep.shape)
