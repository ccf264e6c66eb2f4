"""The model-local function that a runtime without our library runs in place of the op.

A model has one body, since some runtimes ignore a function's overload. So nodes that compute
alike form a variant, and the body chooses among the variants' decompositions by an attribute.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fusion_pass.formats.onnx.builder import Builder, outputs_of
from fusion_pass.formats.onnx.op import described, set_inputs
from fusion_pass.formats.onnx.view import standard_opset
from fusion_pass.graph.names import DOMAIN, INLINED, OP_TYPE, Names
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.recipes.writer import Writer
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import Shape, Size
from fusion_pass.graph.view import FLOAT32, INT64, DType, static
from fusion_pass.op import stored
from fusion_pass.op.attention import Attention, Layout
from fusion_pass.op.decomposition import decomposed
from fusion_pass.op.packed import repacked
from fusion_pass.op.schema import spec_of
from fusion_pass.op.step import unfolded


class _Variant(NamedTuple):
    attention: Attention[tuple[int | None, ...]]  # each tensor is the sizes that the body relies on
    cache_type: DType | None  # if it is not the query's


_FOR_THE_BODY = {
    "scale": ir.AttributeType.FLOAT,
    "variant": ir.AttributeType.FLOAT,
    "element_type": ir.AttributeType.INT,
    "cache_type": ir.AttributeType.INT,
}


def define(model: ir.Model, calls: Mapping[ir.Node, Attention[Recipe]], names: Names) -> None:
    """Gives the model the body for these nodes, and each node the inputs that the body declares.

    A node gets placeholders for the inputs and outputs that only others use.
    """
    opset = standard_opset(model)
    formal = list(dict.fromkeys(name for call in calls.values() for name in call.inputs))
    own = _variants(calls)
    variants = list(dict.fromkeys(own.values()))
    outer: set[str] = set()  # the inputs that are the model's own inputs or outputs
    for node, call in calls.items():
        given, build = described(node).inputs, Builder(opset, names, node.prepend)
        outer |= {name for name, x in given.items() if x.is_graph_input() or x.is_graph_output()}
        set_inputs(node, [given.get(name) or build.constant(0, _type(name)) for name in formal])
        query = call.query.tensor
        if "past_key" in formal and not call.has_cache:  # without our library it must have them
            node.resize_outputs(3)
            for output in node.outputs[1:]:
                output.name, output.dtype = (
                    names.fresh("unused"),
                    ir.DataType.from_numpy(query.dtype),
                )
        attributes: dict[str, Any] = stored.encode(call) | {
            "inputs": " ".join(name if name in given else stored.UNUSED for name in formal),
            "scale": float(call.scale),
            "variant": float(variants.index(own[node])),
            "element_type": int(ir.DataType.from_numpy(query.dtype)),
            "cache_type": int(ir.DataType.from_numpy((call.past_key or query).dtype)),
        }
        node.attributes.clear()
        node.attributes.update({x.name: x for x in ir.convenience.convert_attributes(attributes)})
    is_float32 = all(
        x.dtype == FLOAT32 for op in calls.values() for x in (op.query.tensor, op.past_key) if x
    )
    function = _Body(formal, variants, opset, outer, is_float32=is_float32).function()
    model.functions[function.identifier()] = function
    model.opset_imports[DOMAIN] = stored.VERSION


def _type(name: str) -> DType:
    """The type in which the body computes with an input."""
    return np.dtype(spec_of(name).types.partition(",")[0])


def _variants(calls: Mapping[ir.Node, Attention[Recipe]]) -> dict[ir.Node, _Variant]:
    """Calls share one if they differ only in which axes are known to have one element."""

    def loosened(x: _Variant) -> _Variant:
        loose = x.attention.map(lambda sizes: tuple(None if n == 1 else n for n in sizes))
        return x._replace(attention=loose)

    exact = {node: _variant(call) for node, call in calls.items()}
    groups = defaultdict(list)
    for variant in exact.values():
        groups[loosened(variant)].append(variant.attention.inputs)
    shared = {}
    for loose, members in groups.items():
        axes = {name: zip(*(x[name] for x in members), strict=True) for name in members[0]}
        sizes = {
            name: tuple(x[0] if len(set(x)) == 1 else None for x in own)
            for name, own in axes.items()
        }
        shared[loose] = loose._replace(attention=loose.attention.with_inputs(sizes))
    return {node: shared[loosened(variant)] for node, variant in exact.items()}


def _variant(call: Attention[Recipe]) -> _Variant:
    """The call without what the body takes at run time: its scale, lengths and float types."""
    sizes = {name: tuple(1 if n == 1 else None for n in x.shape) for name, x in call.inputs.items()}
    for name, x in zip(("query", "key", "value"), call.matrices, strict=True):
        pairs = zip(x.layout.order, x.tensor.shape, strict=False)
        sizes[name] = tuple(n if axis in "hd" and isinstance(n, int) else None for axis, n in pairs)
    for name in sizes.keys() & {"cos", "sin"}:
        sizes[name] = (*sizes[name][:-1], static(call.inputs[name].shape[-1]))
    own, cache = call.query.tensor.dtype, (call.past_key or call.query.tensor).dtype
    attention = replace(call.with_inputs(sizes), scale=1.0, precision="fp32")
    return _Variant(attention, None if cache == own else cache)


def _needs(variant: _Variant) -> _Variant:
    """The variant without the settings that no size depends on."""
    op = variant.attention
    terms = tuple(replace(term, left=None, right=None, fill=0.0) for term in op.terms)
    return variant._replace(attention=replace(op, output=Layout(), softcap=0.0, terms=terms))


class _Body:
    """It hides a tensor's shape from the runtime's inference where that would do harm.

    A branch that is not taken must not fail on inputs that are meant for another. And no tensor may
    take over the names of the model's own axes, by which ONNX Runtime would share buffers.
    """

    def __init__(
        self,
        formal: Sequence[str],
        variants: Sequence[_Variant],
        opset: int,
        outer: Collection[str],
        *,
        is_float32: bool,
    ) -> None:
        self._variants, self._opset, self._names = variants, opset, Names(formal)
        self._is_float32 = is_float32
        values = [ir.Value(name=name) for name in formal]
        self._graph = ir.Graph(values, [], nodes=[], opset_imports={"": opset})
        build = self._build = Builder(opset, self._names, self._graph.append)
        # Before opset 11 the branches' outputs must have the same shapes.
        differ = len(set(map(_needs, variants)) if opset >= 11 else variants) > 1
        self._one = self._unforeseeable_one(values[0]) if differ else None
        if is_float32 and all(x.attention.cache == Layout() for x in variants):
            outer = set(outer) - {"past_key", "past_value"}  # only a Concat reads them
        self._inputs = {
            name: build.cast(self._hidden(build, x) if differ or name in outer else x, _type(name))
            for name, x in zip(formal, values, strict=True)
        }
        self._output_types = ["element_type"] + ["cache_type"] * 2 * ("past_key" in formal)

    def function(self) -> ir.Function:
        outputs = self._choice(self._build, self._variants, 0)
        for x, kind in zip(outputs, self._output_types, strict=True):
            # A Cast to the same type would still copy a present.
            own = x if self._is_float32 else self._build("Cast", x, to=_reference("to", kind))
            self._graph.outputs.append(own)
        kinds = dict.fromkeys(stored.NAMES, ir.AttributeType.STRING) | _FOR_THE_BODY
        declared = [ir.Attr(name, kind, None) for name, kind in kinds.items()]
        return ir.Function(DOMAIN, OP_TYPE, graph=self._graph, attributes=declared)

    def _choice(
        self, build: Builder, variants: Sequence[_Variant], first: int
    ) -> Sequence[ir.Value]:
        """The outputs of whichever variant the node names. They are numbered from `first`."""
        if len(variants) == 1:
            return self._decomposed(build, variants[0])
        half = len(variants) // 2
        branches: dict[str, Any] = {}
        for name, start, end in (("then_branch", 0, half), ("else_branch", half, None)):
            branch = branches[name] = ir.Graph([], [], nodes=[], name=self._names.fresh(name))
            inner = Builder(self._opset, self._names, branch.append)
            outputs = self._choice(inner, variants[start:end], first + start)
            branch.outputs.extend([self._hidden(inner, x) if self._one else x for x in outputs])
        is_early = build(
            "Less", self._number("variant", build), build.constant(first + half, FLOAT32)
        )
        return outputs_of(build("If", is_early, output_count=len(self._output_types), **branches))

    def _decomposed(self, build: Builder, variant: _Variant) -> list[ir.Value]:
        """Each output in float32. A variant with no cache gives zeros for the presents."""
        facts = Facts()
        outside = partial(recipe.outside, facts)
        sizes = variant.attention.inputs
        inputs = {name: outside(self._inputs[name], _type(name), x) for name, x in sizes.items()}
        for name in ("past_key", "past_value") if variant.cache_type else ():
            inputs[name] = recipe.cast(inputs[name], variant.cache_type or FLOAT32)
        plain, presents = unfolded(facts, op := variant.attention.with_inputs(inputs))
        scale = outside(self._number("scale", build), FLOAT32, ())
        # Opset 9 is the first with Where, so an older source cannot have had a guard either.
        output = decomposed(facts, plain, guards=self._opset >= 9, scale=scale)
        writer, written = _Measuring(build), []
        for present in presents:
            written.append(writer.write(recipe.cast(present, FLOAT32)))
            writer.bind(present, self._hidden(build, writer.write(present)))
        while len(written) < len(self._output_types) - 1:
            written.append(build("Identity", build.constant(0, FLOAT32)))
        return [writer.write(recipe.cast(repacked(facts, op, output), FLOAT32)), *written]

    def _number(self, name: str, build: Builder | None = None) -> ir.Value:
        """One of the node's float attributes, which a Constant can refer to only from opset 12."""
        build = build or self._build
        if self._opset >= 12:
            return build("Constant", value_float=_reference("value_float", name))
        minus_one = build.constant(-1, FLOAT32)
        return build("Neg", build("LeakyRelu", minus_one, alpha=_reference("alpha", name)))

    def _unforeseeable_one(self, x: ir.Value) -> ir.Value:
        """[1], made from none of a tensor's elements, so that no optimiser can fold it."""
        build = self._build
        flat, none = build("Reshape", x, build.constant([-1])), build.constant([0])
        if self._opset >= 10:
            nothing = build("Slice", flat, none, none)
        else:
            nothing = build("Slice", flat, starts=[0], ends=[0])
        padded = build.join(build.cast(nothing, FLOAT32), build.constant([1], FLOAT32))
        return build.cast(padded, INT64)

    def _hidden(self, build: Builder, x: ir.Value) -> ir.Value:
        """The same tensor, of sizes that only the run can tell; if variants differ, its rank too."""
        sizes = build("Shape", x)
        sizes = build("Tile", sizes, self._one) if self._one else build("Abs", sizes)
        return build("Reshape", x, sizes)


class _Measuring(Writer[ir.Value]):
    """Reads a size off the first tensor that has it, which takes fewer nodes than working it out."""

    def __init__(self, build: Builder) -> None:
        super().__init__(build, may_be_empty=True)
        self._places: dict[Shape, tuple[Recipe, int]] = {}

    def write(self, recipe: Recipe) -> ir.Value:
        value = super().write(recipe)
        for axis, size in enumerate(recipe.shape):
            if not isinstance(size, int):
                self._places.setdefault((size,), (recipe, axis))
        if recipe.op == "Softmax" and INLINED not in (value.name or ""):
            value.name = f"{INLINED}_{value.name}"
        return value

    def sizes(self, sizes: Sequence[Size]) -> ir.Value:
        key = tuple(sizes)
        if key not in self._sizes and key in self._places:
            x, axis = self._places[key]
            self._sizes[key] = self.build.pick(self.build("Shape", self.write(x)), [axis])
        return super().sizes(sizes)


def _reference(name: str, attribute: str) -> ir.Attr:
    return ir.RefAttr(name, attribute, _FOR_THE_BODY[attribute])
