"""Shows as one op what some exporters spell as several. Only the view changes, never the model."""

from __future__ import annotations

from contextlib import suppress

from fusion_pass.graph.shapes.slicing import cuts
from fusion_pass.graph.view import Graph, Node, Unknown, Value


def join_idioms(graph: Graph) -> None:
    for node in list(graph.all_nodes()):
        if node.op == "Div":
            _join_softmax(node)
        elif node.op == "ScatterND":
            with suppress(Unknown):
                _join_assignment(node)


def _join_softmax(division: Node) -> None:
    """exp(x) / sum(exp(x)) == softmax(x)"""
    power, total = division[0].producer, division[1].producer
    if not power or not total or (power.op, total.op) != ("Exp", "ReduceSum"):
        return
    private = set(power.output.consumers) == {division, total} and total.output.consumers == [
        division
    ]
    if not private or power.output.is_output or total.output.is_output:
        return
    try:
        axes = total.integers("axes", 1) or ()
    except Unknown:
        return
    if len(axes) == 1 and total.attributes.get("keepdims", 1):
        division.op, division.inputs, division.attributes = "Softmax", [power[0]], {"axis": axes[0]}
        power[0].consumers[power[0].consumers.index(power)] = division
        for node in (power, total):
            node.graph.nodes.remove(node)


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
