"""Edits an onnx-ir model: turns recipes into nodes, swaps values, and removes what that frees."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from fusion_pass.graph.onnx_builder import Builder, Names
from fusion_pass.graph.onnx_view import live_nodes, standard_opset
from fusion_pass.graph.recipe import Recipe
from fusion_pass.graph.sizes import Shape, Size, Symbol, size_of, sources, symbol_of, terms_of
from fusion_pass.graph.view import BOOL, DATA_INPUTS, INT64, Graph, Node, Value


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield model.graph
    yield from model.graph.subgraphs()


class Editor:
    """New nodes sit beside the old ones, so that the two can be compared, until `commit`."""

    def __init__(self, model: ir.Model, view: Graph) -> None:
        self.model, self._view = model, view
        taken = [node.name for node in model.graph.all_nodes()]
        for graph in all_graphs(model):
            outputs = (value for node in graph for value in node.outputs)
            taken += [v.name for v in (*graph.inputs, *graph.initializers.values(), *outputs)]
        self._names = Names(taken, prefix="fusion_pass/")
        self._writers: dict[Graph, Writer] = {}
        self._builders: dict[ir.Graph, Builder] = {}
        self._swaps: list[tuple[ir.Value, ir.Value]] = []

    def writer(self, node: Node) -> Writer:
        """Writes into the graph that holds `node`."""
        if node.graph not in self._writers:
            self._writers[node.graph] = Writer(self.builder(node.handle))
        return self._writers[node.graph]

    def builder(self, node: ir.Node) -> Builder:
        graph = node.graph
        assert graph is not None
        if graph not in self._builders:
            self._builders[graph] = Builder(standard_opset(self.model), self._names, graph.append)
        return self._builders[graph]

    def replace(self, old: Value, new: Recipe) -> ir.Value:
        assert old.producer is not None
        writer = self.writer(old.producer)
        value = writer.write(new)
        if not any(part.op == "Result" for part in new.walk()):
            value = writer.build("Identity", value)  # it may be shared, and is about to be renamed
        _describe(value, new)
        self._swaps.append((old.handle, value))
        return value

    def commit(self) -> None:
        self._swap()
        self._detach_shapes()
        self._swap()
        live = live_nodes(self.model.graph)
        graphs = list(all_graphs(self.model))
        dead = [(graph, [node for node in graph if node not in live]) for graph in graphs]
        for _, nodes in dead:
            for node in nodes:
                node.resize_inputs(0)
        for graph, nodes in dead:
            graph.remove(nodes)
            for name, weight in list(graph.initializers.items()):
                if not (weight.uses() or weight.is_graph_input() or weight.is_graph_output()):
                    del graph.initializers[name]
        self.model.graph.sort()

    def _swap(self) -> None:
        for old, new in self._swaps:
            is_interface = old.is_graph_output() and old.graph is self.model.graph
            if old.type is not None and (is_interface or new.type is None):
                new.type, new.shape = old.type, old.shape
            new.doc_string = old.doc_string
            new.metadata_props.update(old.metadata_props)
            ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
            name, old.name = old.name, self._names.fresh("replaced")
            new.name = name
            for writer in self._writers.values():
                writer.moved[old] = new
        self._swaps.clear()

    def _detach_shapes(self) -> None:
        """Frees each tensor, such as a mask, that only its shape or its type would keep alive."""
        needed = live_nodes(self.model.graph, data_only=True)
        for node in self._view.all_nodes():
            if node.op not in DATA_INPUTS or node.handle not in needed:
                continue
            source, output = node.handle.inputs[-1].producer(), node.output
            if source is None or source in needed:
                continue
            writer = self.writer(node)
            if node.op == "CastLike" and output.dtype is not None:
                new = writer.build.cast(node.handle.inputs[0], output.dtype)
                self._swaps.append((output.handle, new))
            elif node.op == "Shape" and output.content is not None:
                sizes = node.graph.elements(output)
                if not any(node[0] in sources(size) for size in sizes):
                    self._swaps.append(
                        (output.handle, writer.build("Identity", writer.sizes(sizes)))
                    )


class Writer:
    """Writes each recipe and each size once in its graph."""

    def __init__(self, build: Builder) -> None:
        self.build = build
        self.moved: dict[ir.Value, ir.Value] = {}
        self._written: dict[Recipe, ir.Value] = {}
        self._sizes: dict[Shape, ir.Value] = {}

    def bind(self, recipe: Recipe, value: ir.Value) -> None:
        _describe(value, recipe)
        self._written[recipe] = value

    def write(self, recipe: Recipe) -> ir.Value:
        if recipe not in self._written:
            self._written[recipe] = self._write(recipe, [self.write(x) for x in recipe.inputs])
        return self._written[recipe]

    def _write(self, recipe: Recipe, inputs: list[ir.Value]) -> ir.Value:
        build, detail = self.build, recipe.detail
        match recipe.op:
            case "Value":
                return self._current(detail)
            case "Constant":
                return build.constant(detail, recipe.dtype)
            case "Size":
                return build.pick(self.sizes([detail]), 0)
            case "Positions":
                count = build.arange(self.sizes([recipe.shape[detail]]))
                return build.with_axes("Unsqueeze", count, [i for i in range(4) if i != detail])
            case "SameLength":
                true = ir.tensor(np.ones(1, BOOL))
                ones = build("ConstantOfShape", self.sizes([detail]), value=true)
                label = "the_mask_must_be_as_long_as_the_keys"
                # Without the Abs, ONNX Runtime would turn the length into -1, which always fits.
                return build("Reshape", ones, build("Abs", self.sizes(recipe.shape)), label=label)
            case "Reshape":
                return self._reshape(inputs[0], recipe.inputs[0].shape, recipe.shape)
            case "Expand":
                return build("Expand", inputs[0], self.sizes(recipe.shape))
            case "Transpose":
                return build("Transpose", inputs[0], perm=detail)
            case "Concat":
                return build("Concat", *inputs, axis=detail)
            case "Slice":
                return self._slice(inputs[0], detail[0], detail[1], recipe.shape[detail[0]])
            case "Cast":
                return build.cast(inputs[0], recipe.dtype)
        return build(recipe.op, *inputs)

    def _current(self, value: Value) -> ir.Value:
        handle: ir.Value = value.handle
        return self.moved.get(handle, handle)

    def _reshape(self, x: ir.Value, before: Shape, after: Shape) -> ir.Value:
        rest, added = list(before), []
        for axis, size in enumerate(after):
            if rest and rest[0] == size:
                rest.pop(0)
            else:
                added.append(axis)
        if not rest and all(after[axis] == 1 for axis in added):
            return self.build.with_axes("Unsqueeze", x, added)
        if sum(not isinstance(size, int) for size in after) == 1 and 0 not in after:
            after = tuple(size if isinstance(size, int) else -1 for size in after)
        keep_zeros = {"allowzero": 1} if self.build.opset >= 14 and -1 not in after else {}
        return self.build("Reshape", x, self.sizes(after), **keep_zeros)  # type: ignore[arg-type]

    def _slice(self, x: ir.Value, axis: int, start: Size, length: Size) -> ir.Value:
        build = self.build
        if build.opset >= 10:
            return build("Slice", x, *(self.sizes([n]) for n in (start, start + length, axis)))
        indices = build("Add", build.arange(self.sizes([length])), self.sizes([start]))
        return build("Gather", x, indices, axis=axis)

    def sizes(self, sizes: Sequence[Size]) -> ir.Value:
        """A list of sizes, as an int64 tensor."""
        sizes = tuple(sizes)
        if all(isinstance(size, int) for size in sizes):
            return self.build.constant(sizes)
        if sizes not in self._sizes:
            if len(sizes) > 1:
                value = self.build.join(*(self.sizes([size]) for size in sizes))
            elif symbol := symbol_of(sizes[0]):
                value = self._symbol(symbol)
            else:
                value = self._fold("Add", [self._monomial(*term) for term in terms_of(sizes[0])])
            self._sizes[sizes] = value
        return self._sizes[sizes]

    def _fold(self, op: str, values: list[ir.Value]) -> ir.Value:
        return reduce(lambda a, b: self.build(op, a, b), values)

    def _monomial(self, symbols: Sequence[Symbol], coefficient: int) -> ir.Value:
        factors: list[Size] = [size_of(symbol) for symbol in symbols]
        factors += [coefficient] * (coefficient != 1 or not symbols)
        return self._fold("Mul", [self.sizes([factor]) for factor in factors])

    def _symbol(self, symbol: Symbol) -> ir.Value:
        build = self.build
        if not symbol.depth:
            value, index = symbol.arguments
            if symbol.kind == "axis":
                return build.pick(build("Shape", self._current(value)), [index])
            flat = build("Reshape", self._current(value), build.constant([-1]))
            return build.cast(build.pick(flat, [index]), INT64)
        arguments = [self.sizes([argument]) for argument in symbol.arguments]
        if symbol.kind in ("quotient", "floor"):
            # An empty batch can make the divisor 0.
            zero = build("Not", build.cast(arguments[1], BOOL))
            return build("Div", arguments[0], build("Add", arguments[1], build.cast(zero, INT64)))
        return reduce(lambda a, b: self._choose(symbol.kind, a, b), arguments)

    def _choose(self, kind: str, a: ir.Value, b: ir.Value) -> ir.Value:
        """Min and Max take integers only from opset 12 on."""
        build = self.build
        if kind == "broadcast":
            return build("Where", build.cast(build("Sub", a, build.constant([1])), BOOL), a, b)
        return build("Where", build("Less" if kind == "min" else "Greater", a, b), a, b)


def _describe(value: ir.Value, recipe: Recipe) -> None:
    """ONNX Runtime cannot infer shapes through a custom op, and its own fusions need them."""
    value.type = ir.TensorType(ir.DataType.from_numpy(recipe.dtype))
    symbols = map(symbol_of, recipe.shape)
    value.shape = ir.Shape(
        [
            size if isinstance(size, int) else symbol.label if symbol else None
            for size, symbol in zip(recipe.shape, symbols, strict=True)
        ]
    )
