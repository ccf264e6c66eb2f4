"""Turns recipes and symbolic sizes into nodes, in any format that has a builder."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, Generic, Protocol, TypeVar

from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Shape, Size, Symbol, size_of, symbol_of, terms_of
from fusion_pass.graph.view import BOOL, INT64, DType, Value

T = TypeVar("T")


class Builds(Protocol[T]):
    """Makes nodes that are named and spelled as in ONNX's `opset`."""

    opset: int

    def __call__(self, op: str, *inputs: T, **attributes: Any) -> T: ...
    def constant(self, data: Any, dtype: DType = ...) -> T: ...
    def cast(self, x: T, dtype: DType) -> T: ...
    def with_axes(self, op: str, x: T, axes: Sequence[int]) -> T: ...
    def pick(self, x: T, indices: int | Sequence[int]) -> T: ...
    def join(self, *parts: T) -> T: ...
    def arange(self, count: T) -> T: ...

    def all_true(self, shape: T, length: T, label: str) -> T:
        """A mask for `shape`. The run fails, naming the label, unless that ends in `length`."""


class Writer(Generic[T]):
    """Writes each recipe and each size once in its graph."""

    def __init__(self, build: Builds[T], *, may_be_empty: bool = False) -> None:
        """With `may_be_empty` no Reshape gets a size of -1, which fails on an empty tensor."""
        self.build, self._may_be_empty = build, may_be_empty
        self.moved: dict[T, T] = {}
        self._written: dict[Recipe, T] = {}
        self._sizes: dict[Shape, T] = {}

    def bind(self, recipe: Recipe, value: T) -> None:
        self._written[recipe] = value

    def measure(self, recipe: Recipe) -> None:
        """From now on its sizes are read off it, which takes fewer nodes than working them out."""
        shape = self._sizes[recipe.shape] = self.build("Shape", self.write(recipe))
        for axis, size in enumerate(recipe.shape):
            self._sizes[(size,)] = self.build.pick(shape, [axis])

    def write(self, recipe: Recipe) -> T:
        if recipe not in self._written:
            self._written[recipe] = self._write(recipe, [self.write(x) for x in recipe.inputs])
        return self._written[recipe]

    def _write(self, recipe: Recipe, inputs: list[T]) -> T:
        build, axis = self.build, recipe.axis
        if recipe.value:
            return self.current(recipe.value)
        match recipe.op:
            case "Constant":
                return build.constant(recipe.number, recipe.dtype)
            case "Size":
                return build.pick(self.sizes([recipe.amount]), 0)
            case "Positions":
                count = build.arange(self.sizes([recipe.shape[axis]]))
                return build.with_axes("Unsqueeze", count, [i for i in range(4) if i != axis])
            case "SameLength":
                label = str(recipe.tag)
                return build.all_true(self.sizes(recipe.shape), self.sizes([recipe.amount]), label)
            case "Reshape":
                return self._reshape(inputs[0], recipe.inputs[0].shape, recipe.shape)
            case "Expand" if len(inputs) == 1:
                return build("Expand", inputs[0], self.sizes(recipe.shape))
            case "Transpose":
                return build("Transpose", inputs[0], perm=recipe.order)
            case "Concat" | "Gather" | "GatherElements" | "Softmax":
                return build(recipe.op, *inputs, axis=axis)
            case "GatherND" if axis:
                return build(recipe.op, *inputs, batch_dims=axis)
            case "Slice":
                return self._slice(inputs[0], axis, recipe.amount, recipe.shape[axis])
            case "RowMaximum" | "RowMinimum" | "RowSum":
                return build.with_axes(f"Reduce{recipe.op[3:6]}", inputs[0], [3])
            case "SumBefore":
                return build("CumSum", inputs[0], build.constant(0), exclusive=1)
            case "Cast":
                return build.cast(inputs[0], recipe.dtype)
        return build(recipe.op, *inputs)

    def current(self, value: Value) -> T:
        """The format's own tensor, or what has taken its place."""
        handle: T = value.handle
        return self.moved.get(handle, handle)

    def _reshape(self, x: T, before: Shape, after: Shape) -> T:
        if (added := _added_axes(before, after)) is not None:
            return self.build.with_axes("Unsqueeze", x, added)
        # This needs no sizes, and before opset 14 a Reshape takes a 0 for "as in the input".
        if dropped := _added_axes(after, before):
            return self.build.with_axes("Squeeze", x, dropped)
        kept = [0 if n in before[axis : axis + 1] else n for axis, n in enumerate(after)]
        if self._may_be_empty and 0 not in after and all(isinstance(n, int) for n in kept):
            return self.build("Reshape", x, self.build.constant(kept))
        if self._may_be_empty:  # without the Abs, ONNX Runtime would put a -1 back
            keep_zeros = {"allowzero": 1} if self.build.opset >= 14 else {}
            return self.build("Reshape", x, self.build("Abs", self.sizes(after)), **keep_zeros)
        if sum(not isinstance(size, int) for size in after) == 1 and 0 not in after:
            after = tuple(size if isinstance(size, int) else -1 for size in after)
        keep_zeros = {"allowzero": 1} if self.build.opset >= 14 and -1 not in after else {}
        return self.build("Reshape", x, self.sizes(after), **keep_zeros)

    def _slice(self, x: T, axis: int, start: Size, length: Size) -> T:
        build = self.build
        if build.opset >= 10:
            return build("Slice", x, *(self.sizes([n]) for n in (start, start + length, axis)))
        indices = build("Add", build.arange(self.sizes([length])), self.sizes([start]))
        return build("Gather", x, indices, axis=axis)

    def sizes(self, sizes: Sequence[Size]) -> T:
        """A list of sizes, as an int64 tensor."""
        sizes = tuple(sizes)
        if all(isinstance(size, int) for size in sizes):
            return self.build.constant(sizes)
        if sizes not in self._sizes:
            if len(sizes) > 1:
                self._sizes[sizes] = self.build.join(*(self.sizes([size]) for size in sizes))
            else:
                self._sizes[sizes] = self._size(sizes[0])
        return self._sizes[sizes]

    def _size(self, size: Size) -> T:
        if symbol := symbol_of(size):
            return self._symbol(symbol)
        return self._fold("Add", [self._monomial(*term) for term in terms_of(size)])

    def _fold(self, op: str, values: list[T]) -> T:
        return reduce(lambda a, b: self.build(op, a, b), values)

    def _monomial(self, symbols: Sequence[Symbol], coefficient: int) -> T:
        factors: list[Size] = [size_of(symbol) for symbol in symbols]
        factors += [coefficient] * (coefficient != 1 or not symbols)
        return self._fold("Mul", [self.sizes([factor]) for factor in factors])

    def _symbol(self, symbol: Symbol) -> T:
        build = self.build
        if not symbol.depth:
            value, index = symbol.arguments
            if symbol.kind == "axis":
                return build.pick(build("Shape", self.current(value)), [index])
            flat = build("Reshape", self.current(value), build.constant([-1]))
            return build.cast(build.pick(flat, [index]), INT64)
        arguments = [self.sizes([argument]) for argument in symbol.arguments]
        if symbol.kind in ("quotient", "floor"):
            # An empty batch can make the divisor 0.
            zero = build("Not", build.cast(arguments[1], BOOL))
            return build("Div", arguments[0], build("Add", arguments[1], build.cast(zero, INT64)))
        return reduce(lambda a, b: self._choose(symbol.kind, a, b), arguments)

    def _choose(self, kind: str, a: T, b: T) -> T:
        """Min and Max take integers only from opset 12 on."""
        build = self.build
        if kind == "broadcast":
            is_long = build.cast(build("Sub", a, build.constant([1])), BOOL)
            if build.opset < 9:  # which has no Where
                return build("Add", b, build("Mul", build("Sub", a, b), build.cast(is_long, INT64)))
            return build("Where", is_long, a, b)
        return build("Where", build("Less" if kind == "min" else "Greater", a, b), a, b)


def _added_axes(before: Shape, after: Shape) -> list[int] | None:
    """If `after` is `before` with more axes of one element."""
    rest, added = list(before), []
    for axis, size in enumerate(after):
        if rest and rest[0] == size:
            rest.pop(0)
        else:
            added.append(axis)
    return None if rest or any(after[axis] != 1 for axis in added) else added
