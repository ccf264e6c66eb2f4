"""Recipes: tensors that the graph does not hold yet, described without editing it.

Recipes are interned, so two that are built alike are one object and become one node.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import Shape, Size
from fusion_pass.graph.view import BOOL, INT64, Array, DType, Graph, Unknown, Value


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """One of the ops that this module's functions make, or an ONNX op that needs no attribute."""

    op: str
    inputs: tuple[Recipe, ...]
    dtype: DType
    shape: Shape
    value: Value | None = None  # of a Value: the graph's tensor
    number: float = 0  # of a Constant
    amount: Size = 0  # of a Size; where a Slice starts; what a SameLength must equal
    axis: int = 0  # of Positions, a Slice, a Concat or a Gather
    order: tuple[int, ...] = ()  # of a Transpose
    tag: Hashable = None  # keeps it apart from others that are built alike

    def __repr__(self) -> str:
        return f"{self.op}({self.inputs or self.value or self.amount or self.number})"

    @property
    def scalar(self) -> Array | None:
        return np.array(self.number, self.dtype) if self.op == "Constant" else None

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
        return self.remade([part.using(old, new) for part in self.inputs], self.shape)

    def remade(self, inputs: Sequence[Recipe], shape: Shape) -> Recipe:
        """The same op on other inputs."""
        return _intern(replace(self, inputs=tuple(inputs), shape=shape))

    def values(self) -> list[Value]:
        """The graph's tensors that it reads."""
        return [part.value for part in self.walk() if part.value]


_interned: WeakValueDictionary[tuple[object, ...], Recipe] = WeakValueDictionary()


def _intern(x: Recipe) -> Recipe:
    return _interned.setdefault(tuple(vars(x).values()), x)


def make(op: str, inputs: Sequence[Recipe], dtype: DType, shape: Shape, **details: Any) -> Recipe:
    return _intern(Recipe(op, tuple(inputs), dtype, shape, **details))


def existing(graph: Graph, value: Value) -> Recipe:
    if value.dtype is None:
        raise Unknown(f'the type of "{value.name}" is unknown')
    return make("Value", (), value.dtype, graph.shape(value), value=value)


def outside(facts: Facts, handle: object, dtype: DType, sizes: Sequence[int | None]) -> Recipe:
    """A format's own tensor that no view holds. A size of None is known only at run time."""
    value = Value("", handle, dtype)
    shape = tuple(facts.axis(value, axis) if n is None else n for axis, n in enumerate(sizes))
    return make("Value", (), dtype, shape, value=value)


def result(site: Hashable, dtype: DType, shape: Shape) -> Recipe:
    """Stands for the output of a site's fused op."""
    return make("Result", (), dtype, shape, tag=site)


def constant(number: Any, dtype: DType) -> Recipe:
    return make("Constant", (), dtype, (), number=np.asarray(number).astype(dtype).item())


def size(amount: Size) -> Recipe:
    if isinstance(amount, int):
        return constant(amount, INT64)
    return make("Size", (), INT64, (), amount=amount)


def positions(axis: int, count: Size) -> Recipe:
    """0, 1, ... along one of four axes."""
    return make(
        "Positions", (), INT64, tuple(count if i == axis else 1 for i in range(4)), axis=axis
    )


def cast(x: Recipe, dtype: DType) -> Recipe:
    return x if x.dtype == dtype else make("Cast", [x], dtype, x.shape)


def reshape(x: Recipe, shape: Sequence[Size]) -> Recipe:
    x = x.inputs[0] if x.op == "Reshape" else x
    return x if x.shape == tuple(shape) else make("Reshape", [x], x.dtype, tuple(shape))


def expand(x: Recipe, shape: Sequence[Size]) -> Recipe:
    return x if x.shape == tuple(shape) else make("Expand", [x], x.dtype, tuple(shape))


def transpose(x: Recipe, order: Sequence[int]) -> Recipe:
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return make("Transpose", [x], x.dtype, shape, order=tuple(order))


def narrow(x: Recipe, axis: int, start: Size, length: Size) -> Recipe:
    if start == 0 and length == x.shape[axis]:
        return x
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return make("Slice", [x], x.dtype, shape, axis=axis, amount=start)


def concat(parts: Sequence[Recipe], axis: int) -> Recipe:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    for part in parts[1:]:
        shape[axis] = shape[axis] + part.shape[axis]
    return make("Concat", parts, parts[0].dtype, tuple(shape), axis=axis)


def gather(x: Recipe, indices: Recipe, axis: int) -> Recipe:
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return make("Gather", [x, indices], x.dtype, shape, axis=axis)


def row_maximum(x: Recipe) -> Recipe:
    """Over the last of four axes. A single number is its own maximum."""
    return x if x.shape[3:] in ((), (1,)) else make("RowMaximum", [x], x.dtype, (*x.shape[:3], 1))


def row_sum(x: Recipe) -> Recipe:
    return make("RowSum", [x], x.dtype, (*x.shape[:3], 1))


def same_length(
    length: Size, must_equal: Size, message: str = "the_mask_must_be_as_long_as_the_keys"
) -> Recipe:
    """A [1, 1, 1, length] mask of True that fails the run unless the two sizes are equal."""
    return make("SameLength", (), BOOL, (1, 1, 1, length), amount=must_equal, tag=message)
