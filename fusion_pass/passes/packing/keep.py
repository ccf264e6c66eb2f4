"""Which tokens stay in, as masks that broadcast to [batch, 1, 1, length]."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import HEAD, KEY, QUERY, Algebra, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import BOOL, FLOAT32
from fusion_pass.op.decomposition import LOWEST, number
from fusion_pass.passes.packing.padding import Padding


def kept_tokens(
    algebra: Algebra, paddings: Sequence[Padding], read: Iterable[Recipe], level: float
) -> tuple[Recipe, Recipe]:
    """The real tokens, and all those that stay in: these, those that are `read`, and every key that
    may have weight for one of them."""
    either = partial(algebra, "Or")
    gains = dict.fromkeys(x.gain for x in paddings)
    real = reduce(
        either, (anywhere(algebra, algebra("Less", number(level), x), HEAD) for x in gains)
    )
    needed = reduce(either, dict.fromkeys(read), real)
    # A query is sure to see its own key. With no band it also sees the real ones, if there are any.
    seen, parts = needed, [needed] * (needed is not real)
    if parts and not any(x.is_banded for x in paddings):
        seen = either(real, algebra("And", needed, algebra("Not", anywhere(algebra, real))))
    for gain in gains:
        own = algebra.plain("Where", seen, gain, number(-LOWEST), dtype=FLOAT32)
        least = recipe.make("RowMinimum", [own], FLOAT32, (*own.shape[:KEY], 1))
        is_negligible = algebra("Less", gain, algebra("Add", least, number(level / 2)))
        parts.append(anywhere(algebra, algebra("Not", is_negligible), HEAD))
    # Not every op takes an empty tensor, so if no token is needed they all stay.
    parts.append(
        algebra("Less", number(-level), recipe.make("ReduceMin", [least], FLOAT32, (1,) * 4))
    )
    for offset in dict.fromkeys(offset for x in paddings for offset in x.offsets):
        parts.append(anywhere(algebra, anywhere(algebra, algebra.cast(offset, BOOL), QUERY), HEAD))
    return real, reduce(either, parts)


def anywhere(algebra: Algebra, mask: Recipe, axis: int = KEY) -> Recipe:
    """Whether a mask of four axes holds somewhere along one of them."""
    if not varies(mask, axis):
        return mask
    order = [KEY if i == axis else axis if i == KEY else i for i in range(4)]
    most = recipe.row_maximum(recipe.transpose(recipe.cast(mask, FLOAT32), order))
    return algebra("Less", number(0), recipe.transpose(most, order))
