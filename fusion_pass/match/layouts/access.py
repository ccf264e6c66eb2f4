"""The layout algebra: follows Q, K and V back, and the output forward, through ops that only move
data, so that the op reads and writes the tensors at the far ends in place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import permutations

import numpy as np

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.rules import permutation
from fusion_pass.graph.shapes.sizes import Shape, Size, divide, product, sources
from fusion_pass.graph.view import FLOAT32, HALVES, DType, Graph, Node, Value, normal_axis
from fusion_pass.match.layouts.axes import (
    RESHAPES,
    Axes,
    Piece,
    arrange,
    fit,
    flatten,
    inverse,
    permute,
    regroup,
    scatter,
    span,
)
from fusion_pass.match.scope import Scope
from fusion_pass.match.site import MAX_CHAIN
from fusion_pass.op.attention import Layout, Operand

_ORDERS = ["".join(order) + "d" for order in permutations("bhs")]


@dataclass(frozen=True)
class Stop:
    """A tensor on the way, and what lies between it and the product."""

    value: Value
    axes: Axes
    copies: int = 0  # the nodes passed that would write a new tensor
    scale: float = 1.0
    factors: tuple[tuple[Value, bool], ...] = ()  # run-time scalars, each with whether it divides


@dataclass(frozen=True)
class Access:
    """One way for the op to reach a tensor."""

    stop: Stop
    operand: Operand[Recipe]
    sizes: Shape  # batch, heads, sequence, features
    merit: tuple[int, bool] = field(default=(-1, False))  # copies saved, and needs no Reshape


def ways_to_read(
    scope: Scope, value: Value, axes: Axes, roles: str, dtype: DType, *, scales: bool
) -> list[Access]:
    """The best comes first. `roles` names batch, heads, sequence and features for this operand."""
    graph, start = scope.graph, Stop(value, axes)
    wanted = arrange(recipe.existing(graph, value), axes, roles).shape
    ways, nearest = [], start
    for stop in _walk_back(graph, start, scales=scales):
        if nearest.value.dtype != dtype == stop.value.dtype:
            nearest = stop
        found = _stored_form(stop.axes, graph.shape(stop.value), roles)
        if found and stop.value.dtype == dtype:
            layout, sizes, shape = found
            # Of the sizes, only the batch and K's and V's heads may be left to the op to repeat.
            fixed = slice(1 if roles == "bhid" else 2, 4)
            if sizes[fixed] == wanted[fixed] or (roles == "bhjd" and _is_checked(sizes, wanted)):
                source = recipe.existing(graph, stop.value)
                merit = (stop.copies, shape == source.shape)
                ways.append(
                    Access(stop, Operand(recipe.reshape(source, shape), layout), sizes, merit)
                )
        if stop.value in scope.claimed:
            break
    ways.reverse()
    ways.sort(key=lambda way: way.merit, reverse=True)
    arranged = arrange(recipe.existing(graph, nearest.value), nearest.axes, roles)
    arranged = recipe.cast(arranged, dtype)  # it only ever widens
    return [*ways, Access(nearest, Operand(arranged), arranged.shape)]


def _is_checked(sizes: Shape, wanted: Shape) -> bool:
    """Whether K differs only in a length that is known at run time, when the op compares it with
    V's. Dynamo repeats each layer's heads by an Expand to the length of another layer's cache."""
    return sizes[3] == wanted[3] and not any(isinstance(x[2], int) for x in (sizes, wanted))


def agreeing(keys: list[Access], values: list[Access]) -> tuple[Access, Access]:
    """The best pair whose heads are grouped alike, or are as the source has them."""
    ungrouped = keys[-1].sizes[1], values[-1].sizes[1]
    fitting = [
        (k, v)
        for k in keys
        for v in values
        if len({k.sizes[1], v.sizes[1]} - {1}) < 2 or (k.sizes[1], v.sizes[1]) == ungrouped
    ]
    return max(fitting, key=lambda pair: pair[0].merit[0] + pair[1].merit[0])


def way_to_write(
    graph: Graph,
    anchor: Node,
    value: Value,
    axes: Axes,
    sizes: Shape,
    dtype: DType,
    *,
    follow: bool = True,
) -> tuple[Access, Recipe]:
    """How the op stores its output, and the recipe for the value that this replaces."""
    fallback = recipe.result(anchor, dtype, sizes)
    best = Access(Stop(value, axes), Operand(fallback), sizes)
    for stop in _walk_forward(graph, best.stop) if follow else ():
        found = _stored_form(stop.axes, graph.shape(stop.value), "bhie")
        if found and found[1][1] == sizes[1]:
            layout, _, shape = found
            merit = (stop.copies, shape == graph.shape(stop.value))
            if merit >= best.merit:
                result = Operand(recipe.result(anchor, dtype, shape), layout)
                best = Access(stop, result, sizes, merit)
    shape, tensor = graph.shape(best.stop.value), best.operand.tensor
    if best.merit[0] < 0:
        return best, scatter(tensor, "bhie", axes, shape)
    return best, recipe.reshape(tensor, shape)


def origins(graph: Graph, value: Value) -> Iterator[Stop]:
    """The tensors that `value` is a moved or scaled copy of, whatever its axes mean."""
    axes = tuple((Piece(str(axis), size),) for axis, size in enumerate(graph.shape(value)))
    return _walk_back(graph, Stop(value, axes), scales=True)


def _walk_back(graph: Graph, stop: Stop, *, scales: bool) -> Iterator[Stop]:
    current: Stop | None = stop
    for _ in range(MAX_CHAIN):
        if current is None:
            return
        yield current
        node = current.value.producer
        known = node and node.operands and all(v.shape is not None for v in node.operands)
        current = _step_back(graph, node, current, scales) if node and known else None


def _step_back(graph: Graph, node: Node, stop: Stop, scales: bool) -> Stop | None:
    source, axes = node[0], stop.axes
    before, after = graph.shape(source), graph.shape(stop.value)
    copied = replace(stop, value=source, copies=stop.copies + 1)
    if tuple(map(span, axes)) != after:
        return None  # it may be broadcast along part of a role
    if node.op in RESHAPES:
        regrouped = regroup(axes, before)
        return None if regrouped is None else replace(stop, value=source, axes=regrouped)
    if node.op == "Transpose":
        return replace(copied, axes=permute(axes, inverse(permutation(node))))
    if node.op == "Cast":
        exact = source.dtype == stop.value.dtype or (
            source.dtype in HALVES and stop.value.dtype == FLOAT32
        )
        return copied if exact else None
    if node.op in ("Expand", "Tile"):
        extra = len(after) - len(before)
        if node.op == "Tile" and any(a not in (1, b) for a, b in zip(before, after, strict=True)):
            return None
        return replace(copied, axes=tuple(map(fit, axes[extra:], before)))
    if node.op == "Gather":
        return _undo_repeat(node, copied, before, after)
    if node.op in ("Mul", "Div") and scales:
        return _undo_scale(graph, node, copied, after)
    return None


def _undo_repeat(node: Node, stop: Stop, before: Shape, after: Shape) -> Stop | None:
    """Gather with indices 0, 0, 1, 1, ... is how some exporters repeat grouped heads."""
    indices = node[1].constant
    if indices is None or indices.ndim != 1 or len(before) != len(after):
        return None
    axis = normal_axis(node.attributes.get("axis", 0), len(before))
    count, pieces = before[axis], stop.axes[axis]
    if not isinstance(count, int) or count < 1 or len(pieces) != 1:
        return None
    repeats = len(indices) // count
    if not np.array_equal(indices, np.repeat(np.arange(count), repeats)):
        return None
    kept, _ = pieces[0].split(count, repeats)
    return replace(stop, axes=(*stop.axes[:axis], (kept,), *stop.axes[axis + 1 :]))


def _undo_scale(graph: Graph, node: Node, stop: Stop, after: Shape) -> Stop | None:
    divides = node.op == "Div"
    for source, factor in [(node[0], node[1])] + [(node[1], node[0])] * (not divides):
        if graph.shape(source) != after or product(graph.shape(factor)) != 1:
            continue
        if factor.number is None:
            return replace(stop, value=source, factors=(*stop.factors, (factor, divides)))
        if np.isfinite(factor.number) and factor.number != 0:
            scale = stop.scale / factor.number if divides else stop.scale * factor.number
            return replace(stop, value=source, scale=scale)
    return None


def _walk_forward(graph: Graph, stop: Stop) -> Iterator[Stop]:
    for _ in range(MAX_CHAIN):
        yield stop
        if stop.value.is_output or len(stop.value.readers) != 1:
            return
        node = stop.value.readers[0]
        if node.graph is not graph or node.inputs[0] is not stop.value or node.output.shape is None:
            return
        if any(node.output in sources(size) for size in graph.shape(node.output)):
            return  # its shape could not be rebuilt without it
        if node.op == "Transpose":
            stop = Stop(node.output, permute(stop.axes, permutation(node)), stop.copies + 1)
        elif node.op in RESHAPES and (axes := regroup(stop.axes, graph.shape(node.output))):
            stop = Stop(node.output, axes, stop.copies)
        else:
            return


def _stored_form(axes: Axes, shape: Shape, roles: str) -> tuple[Layout, Shape, Shape] | None:
    """A layout with this tensor's memory order, its logical sizes, and the shape that it needs."""
    if any(divide(size, span(axis)) != 1 for axis, size in zip(axes, shape, strict=True)):
        return None
    pieces = flatten(axes)
    names = "".join("bhsd"[roles.index(piece.role)] for piece in pieces)
    # Heads that are each repeated lack the inner part of their role, and the op puts it back.
    if len(set(names)) < len(names) or any(
        piece.outer != 1 or (piece.inner != 1 and piece.role != "h") for piece in pieces
    ):
        return None
    size: dict[str, Size] = dict.fromkeys("bhsd", 1)
    size |= {name: piece.size for name, piece in zip(names, pieces, strict=True)}
    sizes = tuple(size.values())
    orders = [order for order in _ORDERS if "".join(c for c in order if c in names) == names]
    for order in orders:
        full = tuple(size[name] for name in order)
        if shape == full:
            return Layout(order), sizes, shape
        heads = size["h"]
        if order[2] == "h" and isinstance(heads, int) and shape == (*full[:2], full[2] * full[3]):
            return Layout(order, heads), sizes, shape
    return (Layout(orders[0]), sizes, tuple(size[name] for name in orders[0])) if orders else None
