"""What a packed node needs in place of the settings that hold the batch or the length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.shapes.slicing import cuts
from fusion_pass.graph.view import Node
from fusion_pass.passes.packing.tokens import Placement


def new_shape(node: Node, placement: Placement) -> tuple[str, Sequence[Size]] | None:
    """The op that it becomes, with that op's second input, if it names its output's shape."""
    is_vague = node.op == "Squeeze" and not node.integers("axes", 1)
    if node.op not in ("Reshape", "Expand") and not is_vague:
        return None
    op, free = ("Expand", 1) if node.op == "Expand" else ("Reshape", -1)
    return op, placement.outputs[node.output].resized(node.graph.shape(node.output), free)


def new_bounds(node: Node, placement: Placement) -> Iterator[tuple[int, tuple[Size, ...]]]:
    """For a Slice: its starts and its ends, by input, so that it takes all the tokens."""
    if node.op != "Slice":
        return
    tokens = placement.inputs[0]
    whole = [axis in (tokens.axis, tokens.batch_axis) for axis in cuts(node)]
    for index, bound in ((1, 0), (2, 2**31 - 1)) if any(whole) else ():
        given = zip(whole, node.graph.elements(node[index]), strict=True)
        yield index, tuple(bound if is_whole else n for is_whole, n in given)
