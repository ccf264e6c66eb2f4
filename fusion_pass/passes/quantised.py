"""What the mode `int8` does with a source that is quantised already.

The op rounds its scores and probabilities in its own way, so the source's rounding of those is
taken out before matching. Its rounding of Q, K and V stays.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from fusion_pass.graph.idioms.editing import is_made_by, made_by
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.contraction import PRODUCTS
from fusion_pass.graph.view import FLOAT32, Graph, Node, Unknown, Value, is_float
from fusion_pass.match.scores.chain import PASSING, score_inputs
from fusion_pass.match.site import MAX_CHAIN, Site
from fusion_pass.op.attention import Operand

Swap = tuple[Value, Recipe]

_COARSEST = 1.0  # a larger step between scores changes the weights beyond recognition
_QUANTISE, _DEQUANTISE = (
    (name, f"com.microsoft.{name}") for name in ("QuantizeLinear", "DequantizeLinear")
)


def unrounded(graph: Graph, is_wanted: Callable[[str], bool]) -> dict[str, list[Swap]]:
    """For each wanted Softmax that has any: the rounded tensors, and what is to replace them."""
    found = {}
    for node in graph.all_nodes():
        with suppress(Unknown):
            if node.op == "Softmax" and is_wanted(node.name):
                before = _before(node[0], 1.0, set())
                if before is not None and (swaps := before + _after(node.output)):
                    found[node.name] = swaps
    return found


def _before(scores: Value, factor: float, seen: set[Node]) -> list[Swap] | None:
    """None if no product lies that way. The scores are still to be multiplied by `factor`."""
    node = scores.producer
    if node is None or node in seen or len(seen) > MAX_CHAIN:
        return None
    seen.add(node)
    if node.op in PRODUCTS:
        return []
    if node.op == "Cast" and is_made_by(node[0], "MatMulInteger"):
        return [(scores, _in_floats(node, _whole(made_by(node[0], "MatMulInteger"), 0)))]
    if rounding := _rounding(node):
        exact, step = rounding
        rest = _before(exact, factor, seen) if abs(step * factor) <= _COARSEST else None
        return None if rest is None else [*rest, (scores, recipe.existing(node.graph, exact))]
    for index in score_inputs(node):
        amount = (_number(node[1 - index]) or 1) if node.op in ("Mul", "Div") else 1
        own = factor / amount if node.op == "Div" else factor * amount
        if (rest := _before(node[index], own, seen)) is not None:
            return rest
    return None


def _after(weights: Value) -> list[Swap]:
    swaps: list[Swap] = []
    for _ in range(MAX_CHAIN):
        readers = [node for node in weights.readers if node.op != "IsNaN"]
        if len(readers) != 1 or (node := readers[0]).op in PRODUCTS:
            return swaps
        if node.op == "DynamicQuantizeLinear":
            return swaps + _without_dynamic_range(node)
        if node.op in _QUANTISE and len(node.output.readers) == 1:
            node = node.output.readers[0]
        if _rounding(node):
            swaps.append((node.output, recipe.existing(node.graph, weights)))
        elif node.op not in PASSING | {"Where", "Mul"}:
            break
        weights = node.output
    raise Unknown


def _rounding(node: Node) -> tuple[Value, float] | None:
    """If it ends a trip to integers and back: the tensor before that, and the step."""
    if node.op in _DEQUANTISE and is_made_by(node[0], *_QUANTISE):
        first = made_by(node[0], *_QUANTISE)
        there, back = ([x.number for x in own.operands[1:]] for own in (first, node))
        is_same = there == back and first[0].dtype == node.output.dtype
        return (first[0], there[0]) if is_same and there[0] and None not in there else None
    if node.op == "openvino.FakeQuantize":
        low, high, *back = (x.number for x in node.operands[1:])
        if low is not None and high is not None and back == [low, high]:
            return node[0], (high - low) / max(node.attributes.get("levels", 256) - 1, 1)
    return None


def _number(value: Value) -> float | None:
    """Of a single constant, which may be quantised."""
    node = value.producer
    if node and node.op in _DEQUANTISE:
        if rounding := _rounding(node):
            return rounding[0].number
        whole, step, zero, *_ = (*(x.number for x in node.operands), 0)
        return None if whole is None or step is None or zero is None else (whole - zero) * step
    return value.number


def _without_dynamic_range(quantiser: Node) -> list[Swap]:
    """The probabilities stand in for their integers, with a step of 1."""
    whole, step, zero = quantiser.outputs
    if len(whole.readers) != 1 or zero.readers != whole.readers or len(step.readers) != 1:
        raise Unknown
    product = made_by(whole.readers[0].output, "MatMulInteger")
    if product[0] is not whole or len(product.output.readers) != 1:
        raise Unknown
    cast = made_by(product.output.readers[0].output, "Cast")
    # Only the product's own rescaling may read the step.
    scaling = step.readers[0].output.readers
    if step.readers[0].op != "Mul" or [x.op for x in scaling] != ["Mul"]:
        raise Unknown
    if scaling != cast.output.readers or any(x.is_output for x in (step, cast.output)):
        raise Unknown
    weights = recipe.existing(quantiser.graph, quantiser[0])
    return [(cast.output, _in_floats(cast, weights)), (step, recipe.constant(1, FLOAT32))]


def _whole(product: Node, side: int) -> Recipe:
    """One operand of a MatMulInteger, less its zero point, in floats."""
    graph, zero = product.graph, product.optional(2 + side)
    x = recipe.cast(recipe.existing(graph, product[side]), FLOAT32)
    if zero is None:
        return x
    if any(size != 1 for size in graph.shape(zero)):
        raise Unknown
    return recipe.make(
        "Sub", [x, recipe.cast(recipe.existing(graph, zero), FLOAT32)], FLOAT32, x.shape
    )


def _in_floats(cast: Node, first: Recipe) -> Recipe:
    if cast.output.dtype != FLOAT32:
        raise Unknown
    second = _whole(made_by(cast[0], "MatMulInteger"), 1)
    return recipe.make("MatMul", [first, second], FLOAT32, cast.graph.shape(cast.output))


def with_whole_numbers(site: Site) -> Site:
    """Gives the op the source's integers for Q and K, with their steps in its scale. The kernel
    then has nothing to round."""
    op = site.attention
    if op.has_step:
        return site
    (query, first), (key, second) = map(_undivided, (op.query, op.key))
    scale = op.scale * first * second
    if not 1e-30 < abs(scale) < 1e30:
        return site
    attention = replace(op, query=query, key=key, scale=scale)
    return replace(site, attention=attention, early_scale=site.early_scale * first * second)


def _undivided(x: Operand[Recipe]) -> tuple[Operand[Recipe], float]:
    source = x.tensor
    while source.op in ("Expand", "Reshape", "Transpose"):
        source = source.inputs[0]
    node = source.value.producer if source.value else None
    if not node or node.op != "DequantizeLinear" or not (step := node[1].number):
        return x, 1
    if source.dtype != FLOAT32 or node[0].dtype is None or is_float(node[0].dtype):
        return x, 1
    whole, *zero = (recipe.existing(node.graph, v) for v in node.operands[::2])
    inputs = [whole, recipe.constant(1, FLOAT32), *(recipe.reshape(z, ()) for z in zero)]
    plain = recipe.make("DequantizeLinear", inputs, FLOAT32, source.shape)
    return replace(x, tensor=x.tensor.using(source, plain)), step
