"""One padded batch, and recipes that move tensors between it and the packed form."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import KEY
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import Shape, Size, product
from fusion_pass.graph.view import BOOL, INT64, Value
from fusion_pass.match.layouts.axes import inverse
from fusion_pass.op.packed import ABSENT, unpacked
from fusion_pass.passes.packing.tokens import Tokens


@dataclass(frozen=True)
class Batch:
    facts: Facts
    size: Size
    length: Size
    covered: Size  # a broadcast of sizes that are each 1 or the length, or an op would fail
    is_checked: bool = False  # each run fails if a reader's mask is larger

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

    def filled_by(self, mask: Recipe, tensors: Iterable[tuple[Recipe, Tokens]]) -> Recipe:
        """A mask as [batch, length]. Broadcasting it against the tensors that gave the batch its
        sizes takes fewer nodes than working those out."""
        mask = as_matrix(mask)
        for x, tokens in tensors:
            shape = tuple(
                map(
                    self.facts.stretched,
                    zip(mask.shape, (tokens.batch, tokens.length), strict=True),
                )
            )
            if (
                x.shape == (tokens.batch, tokens.length)
                and self.holds(tokens)
                and shape != mask.shape
            ):
                mask = recipe.make(
                    "Expand", [mask, recipe.make("Shape", [x], INT64, (2,))], BOOL, shape
                )
        if mask.op == "Expand" and self.is_whole(Tokens(1, mask.shape[1], 0, mask.shape[0])):
            return mask.remade(mask.inputs, (self.size, self.length))
        return recipe.expand(mask, (self.size, self.length))


class Packer:
    def __init__(self, batch: Batch, keep: Recipe) -> None:
        """`keep` is [batch, length]."""
        self._batch, self._keep = batch, keep
        self._count = batch.facts.axis(Value("", None), 0)  # which no node needs to compute
        ones = recipe.cast(recipe.reshape(keep, [product(keep.shape)]), INT64)
        self._places = recipe.make("NonZero", [ones], INT64, (1, self._count))
        self._rows = recipe.reshape(recipe.make("SumBefore", [ones], INT64, ones.shape), keep.shape)

    def operand(self) -> Recipe:
        """The op's slots."""
        return recipe.reshape(self._slots(self._keep), self._batch.shape)

    def _slots(self, where: Recipe) -> Recipe:
        return recipe.make("Where", [where, self._rows, ABSENT], INT64, self._rows.shape)

    def packed(self, x: Recipe, tokens: Tokens) -> Recipe:
        rows, places = by_token(x, tokens), self._places
        batch, length, *rest = rows.shape
        if not self._batch.is_whole(tokens) and product(rest) == 1:
            batch, length = self._keep.shape
            rows = recipe.expand(recipe.reshape(rows, rows.shape[:2]), (batch, length))
        elif not self._batch.is_whole(tokens):  # its own rows' numbers broadcast more cheaply
            numbers = recipe.reshape(_numbers(batch, length), (batch, length))
            places = self.packed(numbers, Tokens(1, length, 0, batch))
        rows = recipe.reshape(rows, [batch * length, *(n for n in rest if n != 1)])
        rows = recipe.reshape(recipe.gather(rows, places, 0), [1, self._count, *rest])
        return from_tokens(rows, tokens)

    def unpacked(self, x: Recipe, tokens: Tokens, where: Recipe) -> Recipe:
        """`x` has its padded shape, but will be packed. Tokens outside the mask become zeros."""
        x = x.remade((), tokens.resized(x.shape, self._count))
        rows = by_token(x, replace(tokens, length=self._count, batch=1))
        rows = unpacked(rows, self._slots(where))
        return from_tokens(rows, tokens)


def as_matrix(mask: Recipe) -> Recipe:
    """From [batch, 1, 1, length]."""
    return recipe.reshape(mask, mask.shape[::3])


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
