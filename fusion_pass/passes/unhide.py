"""Takes out the Reshapes by which an inlined body of our op hides shapes from the runtime."""

from __future__ import annotations

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.view import Graph, Node, Value


def unhidden(graph: Graph) -> list[tuple[Value, Recipe]]:
    """Each such node's output, and what is to take its place."""
    found: dict[Value, Recipe] = {}
    for node in filter(_only_hides, graph.all_nodes()):
        found[node.output] = found.get(node[0]) or recipe.existing(node.graph, node[0])
    return list(found.items())


def _only_hides(node: Node) -> bool:
    sizes = node.op == "Reshape" and len(node.operands) == 2 and node[1].producer
    if not sizes or sizes.op not in ("Abs", "Tile") or node[0].dtype is None:
        return False
    shape = sizes[0].producer
    is_own = shape is not None and shape.op == "Shape" and shape[0] is node[0]
    return is_own and node[0].shape is not None and node.output.shape == node[0].shape
