"""Which tokens stay in, as masks that broadcast to [batch, 1, 1, length]."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.expressions import HEAD, KEY, Algebra, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import FLOAT32, is_float
from fusion_pass.op.decomposition import LOWEST, number
from fusion_pass.passes.packing.padding import Padding


def kept_tokens(
    algebra: Algebra, paddings: Sequence[Padding], read: Iterable[Recipe], level: float
) -> tuple[Recipe, Recipe]:
    """The real tokens, and all those that stay in: these, those that are `read`, and every key that
    may have weight for one of them."""
    either = partial(algebra, "Or")
    paddings = list(dict.fromkeys(paddings))
    shown = (algebra("Less", number(level), x) for x in dict.fromkeys(x.mask for x in paddings))
    real = reduce(either, (anywhere(algebra, x, HEAD) for x in shown))
    needed = reduce(either, dict.fromkeys(read), real)
    # A query is sure to see its own key. With no band it also sees the real ones, if there are any.
    seen, parts = needed, [needed] * (needed is not real)
    if parts and not any(x.is_banded for x in paddings):
        seen = either(real, algebra("And", needed, algebra("Not", anywhere(algebra, real))))
    for own in paddings:
        gains = algebra.plain("Where", seen, own.gain, number(-LOWEST), dtype=FLOAT32)
        # One bound for all rows spares a reduction below, but a single weak key would then keep
        # every row's padding. There is none if just one mask of integers picks the keys.
        is_plain = seen is algebra("Less", number(level), own.gain)
        if is_plain and not any(is_float(x.dtype) for x in own.inputs):
            least = _minimum(gains)
        else:
            least = recipe.make("RowMinimum", [gains], FLOAT32, (*gains.shape[:KEY], 1))
        most = (
            algebra("Max", own.gain, number(own.ceiling)) if own.ceiling > -math.inf else own.gain
        )
        is_negligible = algebra("Less", most, algebra("Add", least, number(level / 2)))
        parts.append(anywhere(algebra, algebra("Not", is_negligible), HEAD))
        parts.append(anywhere(algebra, anywhere(algebra, algebra("And", needed, own.blind), HEAD)))
    # Not every op takes an empty tensor, so if no token is needed they all stay.
    is_empty = algebra("Less", number(-level), _minimum(least))
    return real, reduce(either, dict.fromkeys(parts), is_empty)


def _minimum(x: Recipe) -> Recipe:
    return x if x.shape == (1,) * 4 else recipe.make("ReduceMin", [x], FLOAT32, (1,) * 4)


def anywhere(algebra: Algebra, mask: Recipe, axis: int = KEY) -> Recipe:
    """Whether a mask of four axes holds somewhere along one of them."""
    if not varies(mask, axis):
        return mask
    order = [KEY if i == axis else axis if i == KEY else i for i in range(4)]
    most = recipe.row_maximum(recipe.transpose(recipe.cast(mask, FLOAT32), order))
    return algebra("Less", number(0), recipe.transpose(most, order))
