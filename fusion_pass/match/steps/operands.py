"""Follows a matrix further back, once the step before it has been taken into the op."""

from __future__ import annotations

from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import sources
from fusion_pass.graph.view import Node, Value
from fusion_pass.match.layouts.access import ways_to_read
from fusion_pass.match.layouts.axes import Axes, Piece
from fusion_pass.match.scope import Scope
from fusion_pass.op.attention import Attention, Layout, Operand
from fusion_pass.op.layouts import sizes_of


def farthest(scope: Scope, x: Operand[Recipe], roles: str) -> Operand[Recipe]:
    """The same matrix, read from as far back as the op can stride over it."""
    x = _unsplit(x)
    if x.tensor.value is None:
        return x
    sizes = sizes_of(scope.graph.facts, x)
    pieces = [Piece(roles[axis], sizes[axis]) for axis in x.layout.to_stored]
    axes: Axes = tuple((piece,) for piece in pieces)
    if x.layout.merged_heads:
        axes = (*axes[:2], tuple(pieces[2:]))
    ways = ways_to_read(scope, x.tensor.value, axes, roles, x.tensor.dtype, scales=False)
    return next((way.operand for way in ways[:-1] if way.sizes == sizes), x)


def _unsplit(x: Operand[Recipe]) -> Operand[Recipe]:
    """Undoes a recipe that splits the heads of [batch, sequence, heads × features]."""
    tensor = x.tensor
    if x.layout != Layout() or tensor.op not in ("Transpose", "Reshape"):
        return x
    inner, (batch, heads, rows, width) = tensor.inputs[0], tensor.shape
    if tensor.op == "Transpose":
        if tensor.order != (0, 2, 1, 3) or inner.op != "Reshape":
            return x
        inner = inner.inputs[0]
    elif 1 not in (heads, rows):
        return x
    fits = isinstance(heads, int) and inner.shape == (batch, rows, heads * width)
    return Operand(inner, Layout("bshd", heads)) if fits and isinstance(heads, int) else x


def depends_on(attention: Attention[Recipe], values: list[Value]) -> bool:
    """Whether any of the op's inputs is computed from one of these, or from its shape."""
    stack: list[Value] = []
    for part in (part for tensor in attention.inputs.values() for part in tensor.walk()):
        sizes = () if part.value else (part.amount, *part.shape)
        stack += [x for size in sizes for x in sources(size) if isinstance(x, Value)]
        stack += [part.value] if part.value else []
    graph = next(value.producer.graph for value in values if value.producer)
    first = min(graph.place(value.producer) for value in values if value.producer)
    seen: set[Node] = set()
    while stack:
        if (value := stack.pop()) in values:
            return True
        node = value.producer
        if node and node.graph is graph and node not in seen and graph.place(node) >= first:
            seen.add(node)
            stack += _read_by(node)
    return False


def _read_by(node: Node) -> list[Value]:
    inner = (x for body in node.subgraphs for x in body.all_nodes())
    results = [value for body in node.subgraphs for value in body.outputs]
    return [*node.operands, *results, *(value for x in inner for value in x.operands)]
