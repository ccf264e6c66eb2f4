"""Where a tensor has its tokens, and where a node's other tensors then have theirs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from fusion_pass.graph.shapes.sizes import Shape, Size, product
from fusion_pass.graph.view import Node, Unknown, Value, static
from fusion_pass.match.layouts.axes import RESHAPES
from fusion_pass.passes.packing.links import LINKS, Labels, Links


@dataclass(frozen=True)
class Tokens:
    """The axes of the sequence and of the batch, which may be one. A tensor that broadcasts has
    smaller sizes than the model's batch. All its other sizes are fixed."""

    axis: int
    length: Size
    batch_axis: int | None = None  # None if the batch is fixed at 1
    batch: Size = 1
    batch_first: bool = True  # within an axis that holds both

    @property
    def is_merged(self) -> bool:
        return self.axis == self.batch_axis

    def others(self, shape: Shape) -> list[int]:
        return [static(n) for i, n in enumerate(shape) if i not in (self.axis, self.batch_axis)]

    def resized(self, shape: Shape, count: Size) -> Shape:
        """The packed shape: one sequence of so many tokens."""
        sizes = {self.batch_axis: 1, self.axis: count}
        return tuple(sizes.get(i, n) for i, n in enumerate(shape))


class Placement(NamedTuple):
    """The tokens in one node's tensors. An input that is not listed is the same for every token."""

    inputs: dict[int, Tokens]
    outputs: dict[Value, Tokens]


def place(node: Node, value: Value, tokens: Tokens) -> Placement:
    """From one input or output. Raises Unknown unless the node treats each token by itself."""
    if node.op in RESHAPES:
        before, after = (_reshaped(node, value, tokens, x) for x in (node[0], node.output))
        return Placement({0: before}, {node.output: after})
    if node.op not in LINKS:
        raise Unknown
    found = LINKS[node.op](node)
    if value.producer is node:
        return linked(node, found, found.output, tokens)
    for index, labels in found.inputs.items():
        if node[index] is value:
            return linked(node, found, labels, tokens)
    raise Unknown


def linked(node: Node, found: Links, labels: Labels, tokens: Tokens) -> Placement:
    """From the tokens of a tensor whose axes have these labels."""
    axes = {labels[i] for i in (tokens.axis, tokens.batch_axis) if i is not None}
    if None in axes or not axes <= set(found.output):
        raise Unknown
    inputs = {i: by_label(node, node[i], own, labels, tokens) for i, own in found.inputs.items()}
    used = [x for x in node.outputs if (x.consumers or x.is_output) and x.shape != ()]
    outputs = {x: by_label(node, x, found.output, labels, tokens) for x in used}
    placement = Placement(
        {i: x for i, x in inputs.items() if x}, {k: x for k, x in outputs.items() if x}
    )
    if not placement.inputs or len(placement.outputs) < len(used):
        raise Unknown
    return placement


def by_label(node: Node, value: Value, own: Labels, labels: Labels, like: Tokens) -> Tokens | None:
    """Those of a tensor whose axes are labelled `own`; None if it is the same for every token."""
    shape = node.graph.shape(value)
    if len(shape) != len(own):
        raise Unknown
    axis, batch_axis = (
        own.index(labels[i]) if i is not None and labels[i] in own else None
        for i in (like.axis, like.batch_axis)
    )
    length, batch = (1 if i is None else shape[i] for i in (axis, batch_axis))
    if length == batch == 1:
        return None
    if axis is None or (like.is_merged and length != like.batch * like.length):
        raise Unknown
    if like.is_merged:
        found = replace(like, axis=axis, batch_axis=axis)
    else:
        found = Tokens(axis, length, None if batch == 1 else batch_axis, batch)
    found.others(shape)
    return found


def _reshaped(node: Node, value: Value, tokens: Tokens, other: Value) -> Tokens:
    """A reshape keeps each element's place in memory, and so the distance between two tokens."""
    before, after = node.graph.shape(value), node.graph.shape(other)
    if other is value:
        return tokens
    found = _with_strides(after, tokens, *_strides(before, tokens))
    if product(found.others(after)) != product(tokens.others(before)):
        raise Unknown
    return found


def _strides(shape: Shape, tokens: Tokens) -> tuple[Size, Size | None]:
    """From one token to the next, and from one sequence to the next."""
    step = product(shape[tokens.axis + 1 :])
    if tokens.batch_axis is None:
        return step, None
    if not tokens.is_merged:
        return step, product(shape[tokens.batch_axis + 1 :])
    return (step, step * tokens.length) if tokens.batch_first else (step * tokens.batch, step)


def _with_strides(shape: Shape, like: Tokens, step: Size, batch_step: Size | None) -> Tokens:
    axes = {(size, product(shape[i + 1 :])): i for i, size in enumerate(shape)}
    axis, batch_axis = axes.get((like.length, step)), axes.get((like.batch, batch_step or 0))
    if axis is not None and (batch_axis is not None or batch_step is None):
        return Tokens(axis, like.length, batch_axis, like.batch)
    for batch_first, inner in ((True, step), (False, batch_step)):
        if (axis := axes.get((like.batch * like.length, inner or 0))) is not None:
            merged = Tokens(axis, like.length, axis, like.batch, batch_first)
            if _strides(shape, merged) == (step, batch_step):
                return merged
    raise Unknown
