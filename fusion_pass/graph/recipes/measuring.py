"""A writer for tensors whose sizes are all known only at run time."""

from __future__ import annotations

from functools import partial, reduce

from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.recipes.writer import Builds, T, Writer
from fusion_pass.graph.shapes.sizes import Size, Symbol, symbol_of


class MeasuringWriter(Writer[T]):
    """Reads a size off the first tensor that has it: that takes fewer nodes than working it out."""

    def __init__(self, build: Builds[T]) -> None:
        super().__init__(build, may_be_empty=True)
        self._places: dict[Size, tuple[Recipe, int]] = {}

    def write(self, recipe: Recipe) -> T:
        value = super().write(recipe)
        for axis, size in enumerate(recipe.shape):
            self._places.setdefault(size, (recipe, axis))
        return value

    def _size(self, size: Size) -> T:
        if size not in self._places:
            return super()._size(size)
        x, axis = self._places[size]
        return self.build.pick(self.build("Shape", self.write(x)), [axis])

    def _symbol(self, symbol: Symbol) -> T:
        """Some of the sizes in a broadcast may have met in a tensor already."""
        for size in reversed(self._places) if symbol.kind == "broadcast" else ():
            part = symbol_of(size)
            if part and part.kind == "broadcast" and {*part.arguments} < {*symbol.arguments}:
                rest = [x for x in symbol.arguments if x not in part.arguments]
                sizes = (self.sizes([x]) for x in (size, *rest))
                return reduce(partial(self._choose, "broadcast"), sizes)
        return super()._symbol(symbol)
