"""Frees the tensors, such as masks, that only their shape or their type would keep alive."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from fusion_pass.graph.recipes.writer import Writer
from fusion_pass.graph.shapes.sizes import sources
from fusion_pass.graph.view import DATA_INPUTS, Graph, Node

T = TypeVar("T")


def detached(
    view: Graph, is_last_reader: Callable[[Node], bool], writer: Callable[[Node], Writer[T]]
) -> Iterator[tuple[Node, T]]:
    """Each Shape or CastLike node that alone needs its last input, with a value that does not."""
    for node in view.all_nodes():
        if node.op not in DATA_INPUTS or node.output.dtype is None or not is_last_reader(node):
            continue
        own = writer(node)
        if node.op == "CastLike":
            yield node, own.build.cast(own.current(node[0]), node.output.dtype)
        elif node.output.content is not None:
            sizes = node.graph.elements(node.output)
            if not any(node[0] in sources(size) for size in sizes):
                yield node, own.build.cast(own.sizes(sizes), node.output.dtype)
