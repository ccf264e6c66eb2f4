"""Works out each feature of a tensor as a sum of another tensor's features, times table entries.

Only ops that keep the first three axes in place are followed. For example, the first feature of
`x * cos + concat(-x[..., 4:], x[..., :4]) * sin` is x[0] * cos[0] - x[4] * sin[0].
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusion_pass.graph.shapes.slicing import cuts
from fusion_pass.graph.view import Array, Graph, Node, Unknown, Value, normal_axis, static
from fusion_pass.match.layouts.axes import RESHAPES

_OUTER = 3  # batch, heads and sequence, in any order
_DEEPEST, _WIDEST = 10, 4096


class Part(NamedTuple):
    """sign * source[feature] * table[column], or with no table just the first two."""

    sign: int
    source: Value
    feature: int
    table: Value | None = None
    column: int = 0


def features_of(graph: Graph, value: Value, head_axis: int) -> list[tuple[Part, ...]]:
    """The parts of each feature of a tensor with four axes. Tables do not vary with the head."""
    return list(_Tracer(graph, head_axis).trace(value, _DEEPEST, may_multiply=True))


class _Tracer:
    """Each result is an array of tuples of parts, over a tensor's axes from the fourth on."""

    def __init__(self, graph: Graph, head_axis: int) -> None:
        self._graph, self._head_axis = graph, head_axis

    def trace(self, value: Value, depth: int, *, may_multiply: bool) -> Array:
        shape = self._graph.shape(value)
        inner = tuple(map(static, shape[_OUTER:]))
        if value.producer and depth:
            try:
                return self._through(value.producer, value, depth - 1, may_multiply).reshape(inner)
            except (Unknown, ValueError):  # so the trace ends here
                pass
        if len(inner) != 1 or inner[0] > _WIDEST:
            raise Unknown("it has no one axis of features")
        return _mapped(lambda i: (Part(1, value, int(i)),), np.arange(inner[0]))

    def _through(self, node: Node, value: Value, depth: int, may_multiply: bool) -> Array:
        def operand(index: int, *, linear: bool = may_multiply) -> Array:
            before, after = self._graph.shape(node[index]), self._graph.shape(value)
            stretches = node.op in ("Add", "Sub", "Mul", "Concat")  # as only a table can make it
            if len(before) != len(after) if stretches else before[:_OUTER] != after[:_OUTER]:
                raise Unknown("it moves its outer axes")
            return self.trace(node[index], depth, may_multiply=linear)

        if node.op in RESHAPES:
            return operand(0)
        if node.op == "Neg":
            return _negated(operand(0))
        if node.op == "Concat":
            parts = [operand(index) for index in range(len(node.inputs))]
            return np.concatenate(parts, self._inner_axis(node.attributes["axis"], value))
        if node.op in ("Slice", "Split"):
            return self._cut(node, value, operand(0, linear=False))
        if node.op in ("Add", "Sub") and may_multiply:
            return np.asarray(
                operand(0) + (operand(1) if node.op == "Add" else _negated(operand(1)))
            )
        if node.op == "Mul" and may_multiply:
            for index in (1, 0):
                if self._is_table(table := node[index], value):
                    return _times(operand(1 - index, linear=False), table)
        raise Unknown(f"{node} is no sum of features")

    def _cut(self, node: Node, value: Value, whole: Array) -> Array:
        if node.op == "Split":
            axis = self._inner_axis(node.attributes.get("axis", 0), value)
            sizes = [static(self._graph.shape(x)[_OUTER + axis]) for x in node.outputs]
            return np.split(whole, np.cumsum(sizes), axis)[node.outputs.index(value)]
        for axis, cut in cuts(node).items():
            if cut.start is None or cut.length is None or cut.step < 1:
                raise Unknown("its bounds are not known")
            if axis >= _OUTER:  # an outer axis keeps its size, and so all its elements
                taken = static(cut.start) + cut.step * np.arange(static(cut.length))
                whole = whole.take(taken, axis - _OUTER)
        return whole

    def _inner_axis(self, axis: int, value: Value) -> int:
        if (axis := normal_axis(axis, len(self._graph.shape(value)))) < _OUTER:
            raise Unknown("it acts on an outer axis")
        return axis - _OUTER

    def _is_table(self, table: Value, product: Value) -> bool:
        own, full = self._graph.shape(table), self._graph.shape(product)
        padded = (1, 1, 1, 1, *own)[-4:]
        return len(full) == 4 and padded[self._head_axis] == 1 and own[-1:] == full[-1:]


def _mapped(change: Callable[..., tuple[Part, ...]], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(change, len(arrays), 1)(*arrays))


def _negated(x: Array) -> Array:
    return _mapped(lambda parts: tuple(part._replace(sign=-part.sign) for part in parts), x)


def _times(x: Array, table: Value) -> Array:
    def scaled(parts: tuple[Part, ...], column: int) -> tuple[Part, ...]:
        return tuple(part._replace(table=table, column=int(column)) for part in parts)

    return _mapped(scaled, x, np.arange(x.shape[-1]))
