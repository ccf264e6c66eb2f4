"""Recipes: tensors that the graph does not hold yet, described without editing it.

Recipes are interned, so two that are built alike are one object and become one node.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fusion_pass.graph.shapes.sizes import Shape, Size
from fusion_pass.graph.view import INT64, Array, DType, Graph, Unknown, Value


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """One of the ops that this module's functions make, or an ONNX op that needs no attribute."""

    op: str
    inputs: tuple[Recipe, ...]
    detail: Any
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.op}({self.detail if not self.inputs else self.inputs})"

    @property
    def scalar(self) -> Array | None:
        return np.array(self.detail, self.dtype) if self.op == "Constant" else None

    def walk(self, through: Container[str] | None = None) -> Iterator[Recipe]:
        """Itself and everything it is made from, once each; if given, only `through` these ops."""
        seen, stack = {self}, [self]
        while stack:
            yield (recipe := stack.pop())
            if through is None or recipe.op in through:
                stack += [part for part in dict.fromkeys(recipe.inputs) if part not in seen]
                seen.update(recipe.inputs)

    def using(self, old: Recipe, new: Recipe) -> Recipe:
        """With one part replaced by another of the same type and shape."""
        if self is old:
            return new
        inputs = [part.using(old, new) for part in self.inputs]
        return make(self.op, inputs, self.detail, self.dtype, self.shape)

    def values(self) -> list[Value]:
        """The graph's tensors that it reads."""
        return [part.detail for part in self.walk() if part.op == "Value"]


_interned: WeakValueDictionary[tuple[Any, ...], Recipe] = WeakValueDictionary()


def make(op: str, inputs: Sequence[Recipe], detail: Any, dtype: DType, shape: Shape) -> Recipe:
    key = (op, tuple(inputs), detail, dtype, shape)
    return _interned.get(key) or _interned.setdefault(key, Recipe(*key))


def existing(graph: Graph, value: Value) -> Recipe:
    if value.dtype is None:
        raise Unknown(f'the type of "{value.name}" is unknown')
    return make("Value", (), value, value.dtype, graph.shape(value))


def result(site: object, dtype: DType, shape: Shape) -> Recipe:
    """Stands for the output of a site's fused op."""
    return make("Result", (), site, dtype, shape)


def constant(number: Any, dtype: DType) -> Recipe:
    return make("Constant", (), np.asarray(number).astype(dtype).item(), dtype, ())


def size(amount: Size) -> Recipe:
    if isinstance(amount, int):
        return constant(amount, INT64)
    return make("Size", (), amount, INT64, ())


def positions(axis: int, count: Size) -> Recipe:
    """0, 1, ... along one of four axes."""
    return make("Positions", (), axis, INT64, tuple(count if i == axis else 1 for i in range(4)))


def cast(x: Recipe, dtype: DType) -> Recipe:
    return x if x.dtype == dtype else make("Cast", [x], None, dtype, x.shape)


def reshape(x: Recipe, shape: Sequence[Size]) -> Recipe:
    x = x.inputs[0] if x.op == "Reshape" else x
    return x if x.shape == tuple(shape) else make("Reshape", [x], None, x.dtype, tuple(shape))


def expand(x: Recipe, shape: Sequence[Size]) -> Recipe:
    return x if x.shape == tuple(shape) else make("Expand", [x], None, x.dtype, tuple(shape))


def transpose(x: Recipe, order: Sequence[int]) -> Recipe:
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return make("Transpose", [x], tuple(order), x.dtype, shape)


def narrow(x: Recipe, axis: int, start: Size, length: Size) -> Recipe:
    if start == 0 and length == x.shape[axis]:
        return x
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return make("Slice", [x], (axis, start), x.dtype, shape)


def concat(parts: Sequence[Recipe], axis: int) -> Recipe:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        shape[axis] = shape[axis] + part.shape[axis]
    return make("Concat", parts, axis, parts[0].dtype, tuple(shape))


def row_maximum(x: Recipe) -> Recipe:
    """Over the last of four axes. A single number is its own maximum."""
    return (
        x
        if x.shape[3:] in ((), (1,))
        else make("RowMaximum", [x], None, x.dtype, (*x.shape[:3], 1))
    )


def same_length(length: Size, must_equal: Size) -> Recipe:
    """A [1, 1, 1, length] mask of True that fails the run unless the two sizes are equal."""
    return make("SameLength", (), must_equal, np.dtype(np.bool_), (1, 1, 1, length))
