"""Groups a model's fused ops by the padded batch that they work on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fusion_pass.graph.recipes.expressions import KEY, QUERY
from fusion_pass.graph.shapes.sizes import Shape
from fusion_pass.graph.view import Graph, Node, Unknown, Value
from fusion_pass.op.attention import Attention, Layout
from fusion_pass.passes.packing.batch import Batch
from fusion_pass.passes.packing.links import Labels, Links
from fusion_pass.passes.packing.padding import Padding, padding_of
from fusion_pass.passes.packing.tokens import Placement, Tokens, linked


@dataclass
class Family:
    batch: Batch
    inputs: frozenset[Value]  # that its masks come from
    sites: dict[Node, Placement] = field(default_factory=dict)
    paddings: dict[Node, Padding] = field(default_factory=dict)


def families(
    graph: Graph, ops: Mapping[Node, Attention[Value]], level: float
) -> tuple[list[Family], dict[Node, str]]:
    """Also, why each other op that has a mask for its keys is in none."""
    found: list[Family] = []
    refused = {}
    for node, attention in ops.items():
        try:
            if padding := padding_of(node, attention, level):
                if node.graph is not graph:
                    raise Unknown(f"{node} lies inside a subgraph")
                _join(found, node, attention, padding)
        except Unknown as reason:
            refused[node] = str(reason)
    return found, refused


def _join(found: list[Family], node: Node, attention: Attention[Value], padding: Padding) -> None:
    graph, order = node.graph, attention.output.order
    batch, queries = (graph.shape(node.output)[order.index(axis)] for axis in "bs")
    keys = graph.shape(attention.value.tensor)[attention.value.layout.order.index("s")]
    tables = _tables(attention)
    covered = [keys, graph.shape(attention.key.tensor)[attention.key.layout.order.index("s")]]
    covered += [_with_four_axes(graph.shape(x))[QUERY] for x in tables]
    covered += [_with_four_axes(graph.shape(x))[KEY] for x in attention.extras]
    own = Family(Batch(graph.facts, batch, keys, keys), padding.inputs)
    alike = (x for x in found if x.batch.size == batch and x.inputs & own.inputs)
    family = next((x for x in alike if x.batch.has_length(keys)), own)
    wider = replace(family.batch, covered=graph.facts.stretched([family.batch.covered, *covered]))
    if keys == 1 or not wider.has_length(queries):
        raise Unknown(f"in {node}, the queries and the keys may differ in number")

    inputs = {i: _labels(x.layout) for i, x in enumerate(attention.matrices)}
    for index, value in enumerate(node.inputs[3:], 3):
        if value and value in tables:
            if value in attention.extras:
                raise Unknown(f"{node} reads one tensor in two ways")
            inputs[index] = ["b", None, "s", None][4 - len(graph.shape(value)) :]
    labels = _labels(attention.output)
    tokens = Tokens(order.index("s"), queries, None if batch == 1 else order.index("b"), batch)
    try:
        family.sites[node] = linked(node, Links(inputs, labels), labels, tokens)
    except Unknown as error:
        raise Unknown(f"the heads of {node} are not of a fixed number and size") from error
    family.batch, family.paddings[node] = wider, padding
    found += [own] * (family is own)


def _tables(attention: Attention[Value]) -> list[Value]:
    """The rotation's inputs that have a row for each token."""
    given = [attention.positions] if attention.positions else [attention.cos, attention.sin]
    return [x for x in given if x]


def _with_four_axes(shape: Shape) -> Shape:
    return (1, 1, 1, 1, *shape)[-4:]


def _labels(layout: Layout) -> Labels:
    return [
        axis if axis in "bs" else None for axis in layout.order[: 3 if layout.merged_heads else 4]
    ]
