"""Decides which axes of the first product are the batch, the heads, the queries and the keys."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fusion_pass.graph.shapes.contraction import Contraction
from fusion_pass.graph.shapes.rules import permutation
from fusion_pass.graph.shapes.sizes import Shape, Size, divide, product
from fusion_pass.graph.view import Graph, Node, Value
from fusion_pass.match.layouts.access import origins
from fusion_pass.match.layouts.axes import (
    RESHAPES,
    Axes,
    Axis,
    Piece,
    fit,
    flatten,
    permute,
    regroup,
)
from fusion_pass.match.scores.chain import Step
from fusion_pass.match.scores.folding import softmax_axes
from fusion_pass.match.site import Refusal

_MAX_HEAD_GUESSES = 4


@dataclass(frozen=True)
class Roles:
    """One reading of the first product."""

    query: int  # which of its operands is Q
    labels: Mapping[str, Axis]


def axes_of(graph: Graph, value: Value, labels: str, known: Mapping[str, Axis]) -> Axes:
    """An operand's axes, given those of the product's labels."""
    return tuple(map(fit, (known[label] for label in labels), graph.shape(value)))


def readings(graph: Graph, node: Node, first: Contraction, steps: list[Step]) -> Iterator[Roles]:
    """Any split of the leading axes into batch and heads is right; some are cheaper."""
    if len(first.summed) != 1 or not all(first.summed in labels for labels in first.labels):
        raise Refusal(f"{node} does not sum over exactly one shared axis")
    sizes = dict(zip(first.result, graph.shape(node.output), strict=True))
    at_softmax = _follow(graph, tuple((Piece(*item),) for item in sizes.items()), steps)
    keys = _key_labels(first, sizes, at_softmax, steps[-1].node)
    query_side = 1 if keys[0] in first.labels[0] else 0
    own = [c for c in first.result if c not in first.labels[1 - query_side]]
    if any(key in first.labels[query_side] for key in keys) or not own:
        raise Refusal("it does not normalise over the keys alone, so it is not attention")
    query = first.operands[query_side]
    depth = graph.shape(query)[first.labels[query_side].index(first.summed)]
    known = _spread("j", keys, sizes) | {first.summed: (Piece("d", depth),)}
    rows = own[-len(keys) :]  # if the keys have several axes, the queries usually have as many
    leading = [label for label in first.result if label not in (*keys, *rows)]
    if len(leading) > 2:  # two share a role, which broadcasts only whole, so Q and K are expanded
        sizes |= {x.role: x.size for x in flatten(at_softmax) if x.whole and x.role in leading}
    shape = tuple(sizes[label] for label in leading)

    for group, group_first in _folded_groups(at_softmax, rows):
        for heads in _head_counts(graph, query, shape, steps):
            batch, queries = divide(product(shape), heads), divide(sizes[rows[0]], group)
            if batch is None or queries is None:
                continue
            outer, inner = Piece("h", heads * group).split(heads, group)
            axes = regroup(((Piece("b", batch),), (outer,)), shape)
            if len(shape) == 1 and heads == 1:
                axes = ((Piece("b", batch),),)
            if axes is not None:
                labels = known | dict(zip(leading, axes, strict=True)) | _spread("i", rows, sizes)
                if group != 1:
                    labels[rows[0]] = (Piece("i", queries), inner)[:: -1 if group_first else 1]
                yield Roles(query_side, labels)


def _spread(role: str, labels: Sequence[str], sizes: Mapping[str, Size]) -> dict[str, Axis]:
    """One role over the axes with these labels."""
    own = [sizes[label] for label in labels]
    return {
        label: (Piece(role, own[i], product(own[:i]), product(own[i + 1 :])),)
        for i, label in enumerate(labels)
    }


def _follow(graph: Graph, axes: Axes, steps: list[Step]) -> Axes:
    """The axes at the Softmax, with the product's labels for roles."""
    for step in steps[:-1]:
        shape = graph.shape(step.node.output)
        if step.node.op == "Transpose":
            axes = permute(axes, permutation(step.node))
        elif step.node.op in RESHAPES - {"Identity"}:
            regrouped = regroup(axes, shape)
            if regrouped is None:
                raise Refusal(f"{step.node} regroups the scores in a way that cannot be followed")
            axes = regrouped
        else:
            axes = ((),) * (len(shape) - len(axes)) + axes
            axes = tuple(
                (replace(axis[0], size=size),) if len(axis) == 1 and axis[0].whole else axis
                for axis, size in zip(axes, shape, strict=True)
            )
    return axes


def _key_labels(
    first: Contraction, sizes: Mapping[str, Size], axes: Axes, softmax: Node
) -> list[str]:
    inside = softmax_axes(softmax)
    pieces = [piece for index in inside for piece in axes[index]]
    outside = {piece.role for piece in flatten(x for i, x in enumerate(axes) if i not in inside)}
    roles = {piece.role for piece in flatten([tuple(pieces)]) or pieces[-1:]}
    if roles and not roles & outside:
        return [label for label in first.result if label in roles]
    if not roles and sizes[first.result[-1]] == 1:
        return [first.result[-1]]
    raise Refusal("it does not normalise over the keys alone, so it is not attention")


def _folded_groups(axes: Axes, rows: Sequence[str]) -> Iterator[tuple[Size, bool]]:
    """Multi-query exports fold a group's heads into the rows, and split them out for the mask.
    Gives the size of that group, and whether it comes before the queries."""
    pieces = [piece for axis in axes for piece in axis if [piece.role] == rows]
    if len(pieces) == 2:
        fixed = [piece for piece in pieces if isinstance(piece.size, int)]
        if len(fixed) == 1 and divide(product(p.size for p in pieces), fixed[0].size) is not None:
            yield fixed[0].size, fixed[0].outer == 1
    yield 1, False


def _head_counts(graph: Graph, query: Value, leading: Shape, steps: list[Step]) -> list[Size]:
    if len(leading) != 1:
        return [product(leading[split:]) for split in range(1, len(leading))] or [1]
    # The heads may be folded into the batch; if so, some tensor nearby has an axis of their number.
    nearby = [step.source for step in steps]
    nearby += [stop.value for stop in origins(graph, query)]
    counts = dict.fromkeys(n for value in nearby for n in graph.shape(value) if isinstance(n, int))
    guesses: list[Size] = [n for n in counts if n > 1 and divide(leading[0], n) is not None]
    return [*guesses[:_MAX_HEAD_GUESSES], 1]
