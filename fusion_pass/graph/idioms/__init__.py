"""Shows as one op what some exporters spell as several. Only the view changes, never the model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from fusion_pass.graph.idioms.choice import join_choice, join_never_infinite
from fusion_pass.graph.idioms.softmax import join_logarithmic, join_quotient, join_renormalising
from fusion_pass.graph.shapes.slicing import cuts
from fusion_pass.graph.view import Graph, Node, Unknown, Value


def join_idioms(graph: Graph) -> None:
    rules: dict[str, list[Callable[[Node], None]]] = {
        "Add": [join_choice],
        "Div": [join_quotient, join_renormalising],
        "Exp": [join_logarithmic],
        "Mul": [join_quotient],
        "ScatterND": [_join_assignment],
        "Where": [join_never_infinite],
    }
    for node in list(graph.all_nodes()):
        for join in rules.get(op := node.op, ()):
            with suppress(Unknown):
                if node.op == op:
                    join(node)


def _join_assignment(scatter: Node) -> None:
    """OpenVINO spells x[:] = y as a scatter of all of y, flattened, to 0, 1, 2, ..."""
    graph = scatter.graph
    shape = graph.shape(scatter[0])
    whole = graph.shape(scatter[2]) == shape and graph.shape(scatter[1]) == (*shape, 1)
    if len(shape) != 1 or not whole or scatter.attributes.get("reduction", "none") != "none":
        return
    if _counts_up(scatter[1]):
        for value in (scatter[0], scatter[1]):
            value.consumers.remove(scatter)
        scatter.op, scatter.inputs = "Identity", [scatter[2]]


def _counts_up(value: Value) -> bool:
    while (node := value.producer) and node.op in ("Reshape", "Slice"):
        if node.op == "Slice":
            same = node.graph.shape(node[0]) == node.graph.shape(value)
            if not same or any(cut.step != 1 for cut in cuts(node).values()):
                return False
        value = node[0]
    return node is not None and node.op == "Range" and (node[0].number, node[2].number) == (0, 1)
