"""Edits an onnx-ir model: swaps values for new ones, and removes what that frees."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from fusion_pass.formats.onnx.builder import Builder
from fusion_pass.formats.onnx.convert import defined_in
from fusion_pass.formats.onnx.view import live_nodes, standard_opset
from fusion_pass.graph.names import PREFIX, Names
from fusion_pass.graph.recipes.detach import detached
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.recipes.writer import Writer
from fusion_pass.graph.view import Graph, Node, Value


def fresh_names(model: ir.Model) -> Names:
    taken = [node.name for node in model.graph.all_nodes()]
    taken += [value.name for graph in model.graphs() for value in defined_in(graph)]
    return Names(taken, prefix=PREFIX)


def raise_ir_version(model: ir.Model, least: int) -> None:
    if model.ir_version < 4:  # its weights would turn into inputs that a caller may override
        for value in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, least)


def remove_dead(model: ir.Model, keep: Collection[ir.Value] = ()) -> None:
    """Removes the nodes and weights that neither the outputs nor `keep` need."""
    live = live_nodes(model.graph, keep)
    dead = [(graph, [node for node in graph if node not in live]) for graph in model.graphs()]
    for _, nodes in dead:
        for node in nodes:
            node.resize_inputs(0)
    for graph, nodes in dead:
        graph.remove(nodes)
        for name, weight in list(graph.initializers.items()):
            if not (weight.uses() or weight.is_graph_input() or weight.is_graph_output()):
                del graph.initializers[name]
    model.graph.sort()


class Editor:
    """New nodes sit beside the old ones, so that the two can be compared, until `commit`."""

    def __init__(self, model: ir.Model, view: Graph) -> None:
        self.model, self.view, self.names = model, view, fresh_names(model)
        self._writers: dict[Graph, Writer[ir.Value]] = {}
        self._builders: dict[ir.Graph, Builder] = {}
        self._moved: dict[ir.Value, ir.Value] = {}
        self._swaps: list[tuple[ir.Value, ir.Value]] = []

    def writer(self, node: Node) -> Writer[ir.Value]:
        """Writes into the graph that holds `node`."""
        if node.graph not in self._writers:
            self._writers[node.graph] = Writer(self.builder(node.handle))
            self._writers[node.graph].moved = self._moved
        return self._writers[node.graph]

    def builder(self, node: ir.Node) -> Builder:
        graph = node.graph
        assert graph is not None
        if graph not in self._builders:
            self._builders[graph] = Builder(standard_opset(self.model), self.names, graph.append)
        return self._builders[graph]

    def replace(self, old: Value, new: Recipe) -> ir.Value:
        assert old.producer is not None
        writer = self.writer(old.producer)
        value = writer.write(new)
        if not any(part.op == "Result" for part in new.walk()):
            value = writer.build("Identity", value)  # it may be shared, and is about to be renamed
        self.swap(old.handle, value)
        return value

    def swap(self, old: ir.Value, new: ir.Value) -> None:
        """At the next commit."""
        self._swaps.append((old, new))

    def current(self, value: Value) -> ir.Value:
        """The model's own tensor, or what a commit has put in its place."""
        handle: ir.Value = value.handle
        return self._moved.get(handle, handle)

    def commit(self, keep: Collection[ir.Value] = ()) -> None:
        self._swap()
        self._detach_shapes()
        self.finish(keep)

    def finish(self, keep: Collection[ir.Value] = ()) -> None:
        """Makes the swaps that are pending, and removes what they free."""
        self._swap()
        self.remove_dead(keep)

    def remove_dead(self, keep: Collection[ir.Value] = ()) -> None:
        remove_dead(self.model, keep)
        self._writers.clear()  # they remember nodes that may be gone now
        self._builders.clear()

    def _swap(self) -> None:
        for old, new in self._swaps:
            new.type, new.shape = old.type, old.shape
            new.doc_string = old.doc_string
            new.metadata_props.update(old.metadata_props)
            ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
            name, old.name = old.name, self.names.fresh("replaced")
            new.name = name
            self._moved[old] = new
        self._swaps.clear()

    def _detach_shapes(self) -> None:
        needed = live_nodes(self.model.graph, data_only=True)

        def is_last_reader(node: Node) -> bool:
            source = node.handle.inputs[-1].producer() if node.handle in needed else None
            return source is not None and source not in needed

        found = detached(self.view, is_last_reader, self.writer)
        self._swaps += [(node.output.handle, new) for node, new in found]
