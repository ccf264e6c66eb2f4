"""A softmax that is spelled by its parts, and a second normalisation after one."""

from __future__ import annotations

import math
from contextlib import suppress

from fusion_pass.graph.idioms.editing import become, behind, is_made_by, made_by
from fusion_pass.graph.view import Node, Unknown, Value, normal_axis

RENORMALISE = "fusion_pass.Renormalise"  # x / (sum(x) + epsilon), and 0 for 0 / 0 if `guarded`
_COPIES = ("Expand", "Identity")
_RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
_GUARDS = ("Add", "And", "Cast", "Equal", "IsInf", "IsNaN", "Max", "Mul", "Not", "Or", "Where")
_TINY = 1e-30  # a sum below this has all but underflowed

Axes = tuple[int, ...]


def join_quotient(node: Node) -> None:
    """exp(x) / sum(exp(x)) == softmax(x), also if a product with V comes before the division."""
    for top, bottom in _fractions(node):
        with suppress(Unknown):
            total, axes = _reduction(bottom, "ReduceSum")
            power = made_by(total[0], "Exp")
            scores = _unshifted(power[0], axes)
            if top is power.output:
                return become(node, "Softmax", [scores], axes=axes)
            product, shape = made_by(top, "MatMul"), node.graph.shape
            is_private = {*power.output.readers} == {product, total} and top.readers == [node]
            is_last = axes == (len(shape(scores)) - 1,) and shape(top) == shape(node.output)
            chain = (power.output, top)
            if (
                product[0] is power.output
                and is_private
                and is_last
                and _serves_only(bottom, total)
            ):
                if any(x.is_output for x in chain):
                    return None
                become(node, "MatMul", product.operands, normalises=True)
                return become(power, "Softmax", [scores], axes=axes)
    return None


def _serves_only(value: Value, source: Node) -> bool:
    """Whether nothing else reads any tensor on the way from `source` to it."""
    while len(value.readers) == 1 and not value.is_output and value.producer:
        if value.producer is source:
            return True
        value = value.producer[0]
    return False


def _fractions(node: Node) -> list[tuple[Value, Value]]:
    if node.op == "Div":
        return [(node[0], node[1])]
    found = []
    for top, factor in (node.operands, node.operands[::-1]):
        inverse = factor.producer
        if inverse and (
            inverse.op == "Reciprocal" or (inverse.op == "Div" and inverse[0].number == 1)
        ):
            found.append((top, inverse.operands[-1]))
    return found


def join_logarithmic(power: Node) -> None:
    """exp(x - log(sum(exp(x)))) == exp(log_softmax(x)) == softmax(x)"""
    node = made_by(power[0], "Sub", "LogSoftmax")
    if node.op == "LogSoftmax":
        return become(power, "Softmax", [node[0]], **node.attributes)
    scores, amount, shift = node[0], behind(node[1], *_COPIES), None
    if is_made_by(amount, "Add"):
        amount, shift = sorted(
            made_by(amount, "Add").operands, key=lambda x: not is_made_by(x, "Log")
        )
    if shift is None and not is_made_by(amount, "Log"):
        total, axes = _reduction(amount, "ReduceLogSumExp")
        summed = total[0]
    else:
        total, axes = _reduction(made_by(amount, "Log")[0], "ReduceSum")
        summed = made_by(total[0], "Exp")[0]
    if shift is not None:
        less = made_by(summed, "Sub")
        is_same = behind(less[1], *_COPIES) is behind(shift, *_COPIES)
        summed = _unshifted(summed, axes) if is_same else summed
        if summed is not less[0]:
            raise Unknown
    if summed is scores:
        # If the scores are not shifted first, a huge maximum absorbs the logarithm.
        unshifted = _unshifted(scores, axes)
        become(power, "Softmax", [unshifted], axes=axes, absorbs=unshifted is scores)
    return None


def join_renormalising(division: Node) -> None:
    """x / sum(x), with any of the usual guards against 0 / 0."""
    x, bottom, epsilon, test = division[0], behind(division[1], *_COPIES), 0.0, None
    node = made_by(bottom, "Add", "Clip", "Max", "Where", "ReduceSum", *_RESHAPES)
    if node.op == "Where":
        test, (bottom, stand_in) = node[0], _where_positive(node)
        if not stand_in.number:
            raise Unknown
    elif node.op in ("Add", "Clip", "Max"):
        if len(node.operands) != 2 or (node.op == "Clip" and node.optional(2)):
            raise Unknown
        bottom, small = sorted(node.operands, key=lambda value: value.number is not None)
        epsilon = small.number or 0.0
        if not 0 < epsilon <= (1 if node.op == "Add" else _TINY):
            raise Unknown
    total, axes = _reduction(bottom, "ReduceSum")
    if total[0] is not x or not is_made_by(x, "Mul", "Where"):
        raise Unknown
    for last in division.output.readers:  # which may set the rows of zeros to zero again
        with suppress(Unknown):
            if (
                test
                and last.op == "Where"
                and last[0] is test
                and len(division.output.readers) == 1
            ):
                kept, otherwise = _where_positive(last)
                if kept is division.output and otherwise.number == 0:
                    become(last, "Identity", [kept])
    is_guarded = bool(test or epsilon)
    epsilon *= epsilon > _TINY
    become(division, RENORMALISE, [x], axes=axes, epsilon=epsilon, guarded=is_guarded)


def _where_positive(choice: Node) -> tuple[Value, Value]:
    """A Where's cases for a sum that is above 0, and for one that is 0."""
    test = made_by(choice[0], "Greater", "Equal")
    cases = (choice[1], choice[2]) if test.op == "Greater" else (choice[2], choice[1])
    is_the_sum = cases[0] is test[0] or is_made_by(cases[0], "Div")
    if test[1].number != 0 or not is_the_sum:
        raise Unknown
    return cases


def _axes(reduction: Node) -> Axes:
    rank = len(reduction.graph.shape(reduction[0]))
    axes = tuple(sorted({normal_axis(x, rank) for x in reduction.integers("axes", 1) or ()}))
    if not axes:
        raise Unknown
    return axes


def _lines_up(value: Value, reduced: Value, axes: Axes, node: Node) -> bool:
    """Whether it has the shape that a reduction of `reduced` has if it keeps its axes."""
    own, full = node.graph.shape(behind(value, *_COPIES)), node.graph.shape(reduced)
    return (1,) * (len(full) - len(own)) + own == tuple(
        1 if i in axes else n for i, n in enumerate(full)
    )


def _reduction(value: Value, op: str) -> tuple[Node, Axes]:
    """The node that it is a copy of, if it broadcasts against that node's input row by row."""
    node = made_by(behind(behind(value, *_COPIES), *_RESHAPES), op)
    stretches = not _fits(node, value, node[0])
    if stretches or not _lines_up(value, node[0], _axes(node), node):
        raise Unknown
    return node, _axes(node)


def _fits(node: Node, value: Value, full: Value) -> bool:
    """Whether an Expand has made it no larger than `full`, other than along the last axis."""
    own, shape = node.graph.shape(value), node.graph.shape(full)
    pairs = zip(own[-2::-1], shape[-2::-1], strict=False)
    return len(own) <= len(shape) and all(a in (1, b) for a, b in pairs)


def _unshifted(value: Value, axes: Axes) -> Value:
    """x, if this is x - max(x) with perhaps a guard against infinities. Otherwise itself."""
    if not is_made_by(value, "Sub"):
        return value
    less = made_by(value, "Sub")
    stack, seen, found = [behind(less[1], *_COPIES)], set(), False
    while stack:
        if (part := stack.pop()) in seen:
            continue
        seen.add(part)
        node, number = part.producer, part.number
        if number is not None and (number == 0 or number < -1 / _TINY or math.isinf(number)):
            continue
        if node and node.op == "ReduceMax" and node[0] is less[0] and _axes(node) == axes:
            found = True
        elif node and node.op in _GUARDS + _RESHAPES:
            stack += node.operands if node.op in _GUARDS else [node[0]]
        else:
            return value
    is_alike = less.graph.shape(value) == less.graph.shape(less[0])
    return less[0] if found and is_alike and _lines_up(less[1], less[0], axes, less) else value
