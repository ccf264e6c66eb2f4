"""Which elements a Slice takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import Shape, Size
from fusion_pass.graph.view import Node, Unknown, normal_axis

_FAR = 10**9  # exporters write this, or more, for an open end


@dataclass(frozen=True)
class Cut:
    """One sliced axis. A field is None if the graph does not decide it."""

    start: Size | None
    length: Size | None
    step: int


def cuts(node: Node) -> dict[int, Cut]:
    shape = node.graph.shape(node[0])
    starts, ends = node.sizes("starts", 1), node.sizes("ends", 2)
    if starts is None or ends is None:
        raise Unknown(f"{node} has no bounds")
    starts = _opened(starts, node.attributes.get("open_starts", ()), 0)
    ends = _opened(ends, node.attributes.get("open_ends", ()), _FAR)
    axes = node.integers("axes", 3) or range(len(starts))
    steps = node.integers("steps", 4) or [1] * len(starts)
    return {
        normal_axis(axis, len(shape)): _cut(node.graph.facts, shape[axis], start, end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }


def _opened(bounds: Shape, flags: Sequence[int], end: int) -> Shape:
    """OpenVINO's StridedSlice has a flag for each bound that it ignores."""
    return tuple(end if i < len(flags) and flags[i] else bound for i, bound in enumerate(bounds))


def _cut(facts: Facts, size: Size, start: Size, end: Size, step: int) -> Cut:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        if step < 0 and (start < -size or end >= _FAR):
            return Cut(None, None, step)  # Python, ONNX and its runtimes clamp these differently
        taken = range(size)[start:end:step]
        return Cut(taken.start, len(taken), step)
    first, last = _position(facts, size, start), _position(facts, size, end)
    if step < 1:
        return Cut(None, None, step)
    length = facts.minimum(facts.maximum(last - first, 0), facts.maximum(size - first, 0))
    return Cut(first, facts.quotient(length + (step - 1), step, exact=False), step)


def _position(facts: Facts, size: Size, index: Size) -> Size:
    """An index counted from the front. It may lie past the end."""
    if isinstance(index, int) and abs(index) >= _FAR:
        return size if index > 0 else 0
    if facts.at_least(index, 0):
        return index
    surely = size + index == 0 or facts.at_least(-1, index)
    from_end = 1 if surely else facts.minimum(facts.maximum(-index, 0), 1)
    return facts.maximum(index + size * from_end, 0)
