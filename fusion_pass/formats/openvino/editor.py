"""Edits an ov.Model: swaps values for new ones. What no output needs then drops out by itself."""

from __future__ import annotations

from collections.abc import Callable, Container

from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.package import OvModel, Port
from fusion_pass.formats.openvino.walk import all_nodes, bodies, redirect
from fusion_pass.graph.recipes.detach import detached
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.recipes.writer import Writer
from fusion_pass.graph.view import Graph, Node, Value

_DATA_INPUTS = {"ShapeOf": 0, "ConvertLike": 1}


class Editor:
    """New nodes sit beside the old ones, so that the two can be compared, until `commit`."""

    def __init__(self, model: OvModel, view: Graph) -> None:
        self.model, self._view = model, view
        self._first = Builder(node.get_friendly_name() for node in all_nodes(model))
        self._builders: dict[Graph, Builder] = {}
        self._writers: dict[Graph, Writer[Port]] = {}
        self._swaps: list[tuple[Port, Port]] = []

    def builder(self, node: Node) -> Builder:
        """For the graph that holds `node`. Two bodies must not share even a constant."""
        if node.graph not in self._builders:
            self._builders[node.graph] = self._first.another()
        return self._builders[node.graph]

    def writer(self, node: Node) -> Writer[Port]:
        if node.graph not in self._writers:
            self._writers[node.graph] = Writer(self.builder(node))
        return self._writers[node.graph]

    def replace(self, old: Value, new: Recipe) -> Port:
        assert old.producer is not None
        self._swaps.append((old.handle, self.writer(old.producer).write(new)))
        return self._swaps[-1][1]

    def detach(self, nodes: Container[Node]) -> None:
        """These Shape and ConvertLike nodes then do without their last input."""
        self._detach(nodes.__contains__)
        self._swap()

    def commit(self) -> None:
        self._swap()
        self._detach_shapes()
        self._swap()
        self.model.validate_nodes_and_infer_types()

    def _swap(self) -> None:
        for old, new in self._swaps:
            redirect(old, new)
            for writer in self._writers.values():
                writer.moved[old] = new
        self._swaps.clear()

    def _detach_shapes(self) -> None:
        needed = _needed(self.model)

        def is_last_reader(node: Node) -> bool:
            is_computed = node.output.handle in needed and node.operands[-1].producer is not None
            return is_computed and node.handle.input_values()[-1] not in needed

        self._detach(is_last_reader)

    def _detach(self, is_chosen: Callable[[Node], bool]) -> None:
        found = detached(self._view, is_chosen, self.writer)
        self._swaps += [(node.output.handle, new) for node, new in found]


def _needed(model: OvModel) -> set[Port]:
    """The tensors, at any depth, whose data the outputs and the state depend on."""
    needed: set[Port] = set()
    stack = [*model.get_results(), *model.get_sinks()]
    while stack:
        node = stack.pop()
        for port in node.input_values()[: _DATA_INPUTS.get(node.get_type_name())]:
            if port not in needed:
                needed.add(port)
                stack.append(port.get_node())
        stack += [result for body in bodies(node) for result in body.get_results()]
    return needed
