"""Makes up the inputs that count a cache's tokens, which must agree with the tensors' shapes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fusion_pass.graph.kinds import GROUPED
from fusion_pass.graph.view import Array, Node, Value

SCATTER = "TensorScatter"
_COUNTS = {
    (GROUPED, 5): "last",
    (GROUPED, 6): "total",
    (GROUPED, 16): "new",
    (SCATTER, 2): "start",
    ("Attention", 6): "length",
}


def pasts_of(node: Node) -> list[Value]:
    """The caches of a node that is told their lengths."""
    places = {GROUPED: (3, 4), SCATTER: (0,)}.get(node.op, ())
    return [value for index in places if (value := node.optional(index))]


def counted(
    copies: list[Value], shape: Callable[[Value], tuple[int, ...]], before: int | None
) -> Array | None:
    """Data for an input, given with its `copies`, if it is such a count.

    `before` is how many tokens each sequence has had. Without it they get different numbers.
    """
    uses = ((node, x) for x in copies for node in x.readers)
    found = (
        (node, kind)
        for node, x in uses
        for (op, i), kind in _COUNTS.items()
        if node.op == op and node.optional(i) is x
    )
    node, kind = next(found, (None, ""))
    if node and node.op == "Attention":
        node = node[1].producer
    if node is None or node.op not in (GROUPED, SCATTER):
        return None
    axis = node.attributes.get("axis", -2) if node.op == SCATTER else 1
    batch, new = shape(node[0])[0], shape(node[1 if node.op == SCATTER else 0])[axis]
    past = next(iter(pasts_of(node)), None)
    rows = shape(past)[axis if node.op == SCATTER else 2] if past else 0
    grows = node.op == GROUPED and past and not isinstance(node.graph.shape(past)[2], int)
    most = before if before is not None else rows if grows else max(rows - new, 0)
    if node.op == GROUPED and batch > 1 and new > 1:
        most = 0  # it takes such a call only as a first prompt, which may be padded
    shortest = most + new if before is not None else new if most or node.op == SCATTER else 1
    lengths = np.linspace(most + new, shortest, batch).round()
    numbers = {"last": lengths - 1, "start": lengths - new, "new": np.minimum(lengths, new)}
    result = most + new if kind == "total" else numbers.get(kind, lengths)
    return np.resize(result, shape(copies[0]))
