"""Shows as one op what some exporters spell as several. Only the view changes, never the model."""

from __future__ import annotations

from fusion_pass.graph.view import Graph, Node, Unknown


def join_idioms(graph: Graph) -> None:
    for node in list(graph.all_nodes()):
        if node.op == "Div":
            _join_softmax(node)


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
