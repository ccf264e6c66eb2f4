"""Splits a product of V with a sum of probabilities, as differential attention has."""

from __future__ import annotations

from contextlib import suppress

from fusion_pass.graph.idioms.editing import made_by
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Shape
from fusion_pass.graph.shapes.slicing import cuts
from fusion_pass.graph.view import Graph, Node, Unknown, Value, normal_axis, static

_DEEPEST = 12
_PASSING = ("Cast", "Dropout", "Gather", "Identity", "Neg", "Reshape", "Slice", "Split")
_COMBINING = ("Add", "Div", "Mul", "Sub", "Where")


def distributed(graph: Graph) -> list[tuple[Value, Recipe]]:
    """Each such product's output, and what is to take its place: (p - λ q) V == p V - λ (q V)"""
    found = []
    for node in graph.all_nodes():
        with suppress(Unknown):
            if node.op == "MatMul" and _has_sum(node[0], _DEEPEST):
                values = recipe.existing(node.graph, node[1])
                if min(len(values.shape), len(node.graph.shape(node[0]))) > 1:
                    found.append((node.output, _product(node[0], values)))
    return found


def _are_weights(value: Value, depth: int) -> bool:
    node = value.producer
    if not node or not depth:
        return False
    inputs = node.operands if node.op in _COMBINING else node.operands[: node.op in _PASSING]
    return node.op == "Softmax" or any(_are_weights(x, depth - 1) for x in inputs)


def _is_sum(node: Node, depth: int) -> bool:
    return node.op in ("Add", "Sub") and all(_are_weights(x, depth) for x in node.operands)


def _has_sum(value: Value, depth: int) -> bool:
    """Whether only factors lie between it and a sum of weights, and nothing else reads them."""
    node = value.producer
    if not node or not depth or len(value.readers) != 1 or value.is_output:
        return False
    inner = _inner(node)
    return _is_sum(node, depth) or (inner is not None and _has_sum(inner, depth - 1))


def _inner(node: Node) -> Value | None:
    """The weights, if the node does to them only what it could do to their product with V."""
    is_dropout = node.op == "Dropout" and (not node.optional(2) or node[2].number == 0)
    is_same_type = node.op == "Cast" and node[0].dtype == node.output.dtype
    if node.op in ("Identity", "Neg") or is_dropout or is_same_type:
        return node[0]
    sides = {"Mul": (0, 1), "Div": (0,)}.get(node.op, ())
    for side in sides:
        if node.graph.shape(node[1 - side])[-1:] in ((), (1,)) and _are_weights(
            node[side], _DEEPEST
        ):
            return node[side]
    return None


def _product(weights: Value, values: Recipe) -> Recipe:
    node = weights.producer
    assert node is not None
    own = recipe.existing(node.graph, weights)
    if len(own.shape) < 2:
        raise Unknown
    shape = _result(node.graph, own.shape, values.shape)
    inner = _inner(node)
    if _is_sum(node, _DEEPEST) or (inner and node.op in ("Div", "Mul", "Neg")):
        inputs = [
            _product(x, values) if inner in (x, None) else recipe.existing(node.graph, x)
            for x in node.operands
        ]
        if any(node.graph.shape(x)[-1] == 1 for x in node.operands if inner in (x, None)):
            raise Unknown
        return recipe.make(node.op, inputs, own.dtype, shape)
    if inner:
        return _product(inner, values)
    if node.op == "Gather" and node[1].shape == () and len(values.shape) == len(own.shape):
        # One of several maps that share V. They are all multiplied at once.
        maps = recipe.existing(node.graph, node[0])
        axis = normal_axis(node.attributes.get("axis", 0), len(maps.shape))
        if axis < len(maps.shape) - 2:
            shared = recipe.reshape(values, (*values.shape[:axis], 1, *values.shape[axis:]))
            both = recipe.make(
                "MatMul", [maps, shared], own.dtype, _result(node.graph, maps.shape, shared.shape)
            )
            return recipe.gather(both, recipe.existing(node.graph, node[1]), axis)
    if node.op in ("Slice", "Split") and len(values.shape) == len(own.shape):
        return _product_of_half(weights, values)
    return recipe.make("MatMul", [own, values], own.dtype, shape)


def _product_of_half(weights: Value, values: Recipe) -> Recipe:
    """Of half the heads, taken as a run or as every other one. All are multiplied at once."""
    node = made_by(weights, "Slice", "Split")
    maps, own = recipe.existing(node.graph, node[0]), node.graph.shape(weights)
    axis, *others = [i for i, size in enumerate(own) if size != maps.shape[i]] or [len(own)]
    if others or axis >= len(own) - 2 or maps.shape[axis] != 2 * (half := static(own[axis])):
        raise Unknown
    if node.op == "Split":
        start, step = (
            sum(
                static(node.graph.shape(x)[axis])
                for x in node.outputs[: node.outputs.index(weights)]
            ),
            1,
        )
    elif (cut := cuts(node)).keys() == {axis} and (first := cut[axis].start) is not None:
        start, step = static(first), cut[axis].step
    else:
        raise Unknown
    if (start, step) not in ((0, 1), (half, 1), (0, 2), (1, 2)) or values.shape[axis] != half:
        raise Unknown
    pair, at = ((2, half), axis) if step == 1 else ((half, 2), axis + 1)
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    shared = recipe.reshape(values, (*values.shape[:at], 1, *values.shape[at:]))
    shared = recipe.reshape(
        recipe.expand(shared, before + pair + after), (*before, 2 * half, *after)
    )
    shape = _result(node.graph, maps.shape, shared.shape)
    both = recipe.make("MatMul", [maps, shared], maps.dtype, shape)
    both = recipe.reshape(both, shape[:axis] + pair + shape[axis + 1 :])
    return recipe.gather(both, recipe.size(int(start > 0)), at)


def _result(graph: Graph, weights: Shape, values: Shape) -> Shape:
    rank = max(len(weights), len(values))
    padded = ((1,) * (rank - len(shape)) + shape[:-2] for shape in (weights, values))
    return (*map(graph.facts.stretched, zip(*padded, strict=True)), weights[-2], values[-1])
