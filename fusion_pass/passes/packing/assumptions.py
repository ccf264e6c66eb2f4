"""Sizes that the graph does not prove equal, though they nearly always are.

If a Reshape takes its sizes from another tensor than its own, no size after it can be proved. A run
in which they differ nearly always fails in the source too. So where it lets more be packed, the
sizes are taken to be equal, and the packed model checks that in each run.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size, symbol_of
from fusion_pass.graph.view import Graph, Node, Unknown, Value
from fusion_pass.op.attention import Attention


def assume(graph: Graph, ops: Mapping[Node, Attention[Value]], named_axes: int) -> list[Recipe]:
    """Adds to the graph's facts, and gives the checks.

    No mask is to stretch its Q. Among the inputs' first `named_axes`, one name is to mean one size.
    """
    checks = []
    for pairs in (_named_alike(graph, named_axes), _stretched(graph, ops)):
        for a, b in pairs:
            if (a := graph.facts.resolve(a)) != (b := graph.facts.resolve(b)):
                checks.append(check(a, b))
                graph.facts.require_equal(a, b)
    return checks


def check(a: Size, b: Size) -> Recipe:
    return recipe.same_length(1, a - b + 1, "the_inputs_must_agree_in_batch_and_length")


def _named_alike(graph: Graph, count: int) -> Iterator[tuple[Size, Size]]:
    first: dict[tuple[int, str], Size] = {}
    for value in graph.inputs:
        for axis, size in enumerate((value.shape or ())[:count]):
            if (symbol := symbol_of(size)) and symbol.label:
                yield size, first.setdefault((axis, symbol.label), size)


def _stretched(graph: Graph, ops: Mapping[Node, Attention[Value]]) -> Iterator[tuple[Size, Size]]:
    for node, attention in ops.items():
        query = attention.query
        for axis in "bs" if node.graph is graph else ():
            with suppress(Unknown):
                if (own := graph.shape(query.tensor)[query.layout.order.index(axis)]) != 1:
                    yield graph.shape(node.output)[attention.output.order.index(axis)], own
