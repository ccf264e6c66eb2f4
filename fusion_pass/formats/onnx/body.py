"""The model-local function that a runtime without our library runs in place of the op.

A model has one body, since some runtimes ignore a function's overload. So nodes that compute
alike form a variant, and the body chooses among the variants' decompositions by an attribute.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion_pass.formats.onnx.builder import Builder, outputs_of
from fusion_pass.formats.onnx.op import described, set_inputs
from fusion_pass.formats.onnx.variants import OUTPUTS, Variant, disputed_shapes, variants_of
from fusion_pass.formats.onnx.view import standard_opset
from fusion_pass.graph.names import DOMAIN, INLINED, OP_TYPE, Names
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.measuring import MeasuringWriter
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.view import FLOAT32, INT64, DType
from fusion_pass.op import stored
from fusion_pass.op.attention import Attention, Layout
from fusion_pass.op.decomposition import decomposed
from fusion_pass.op.packed import repacked
from fusion_pass.op.schema import spec_of
from fusion_pass.op.step import unfolded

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
    own = variants_of(calls)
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
    # ONNX Runtime cannot inline a body into a model that has its names from an earlier inlining.
    taken = " ".join(ir.convenience.create_value_mapping(model.graph))
    prefix = next(x for n in count() if (x := f"{INLINED}{n}_") not in taken)
    function = _Body(formal, variants, opset, outer, prefix, is_float32=is_float32).function()
    model.functions[function.identifier()] = function
    model.opset_imports[DOMAIN] = stored.VERSION


def _type(name: str) -> DType:
    """The type in which the body computes with an input."""
    return np.dtype(spec_of(name).types.partition(",")[0])


class _Body:
    """It hides a tensor's shape from the runtime's inference where that would do harm.

    A branch that is not taken must not fail on inputs that are meant for another. And no tensor may
    take over the names of the model's own axes, by which ONNX Runtime would share buffers.
    """

    def __init__(
        self,
        formal: Sequence[str],
        variants: Sequence[Variant],
        opset: int,
        outer: Collection[str],
        prefix: str,
        *,
        is_float32: bool,
    ) -> None:
        self._variants, self._opset, self._names = variants, opset, Names(formal, prefix=prefix)
        self._is_float32 = is_float32
        values = [ir.Value(name=name) for name in formal]
        self._graph = ir.Graph(values, [], nodes=[], opset_imports={"": opset})
        build = self._build = Builder(opset, self._names, self._graph.append)
        disputed = self._disputed = disputed_shapes(variants, opset)
        self._one = self._unforeseeable_one(values[0]) if disputed else None
        if is_float32 and all(x.attention.cache == Layout() for x in variants):
            outer = set(outer) - {"past_key", "past_value"}  # only a Concat reads them
        self._inputs = {}
        for name, x in zip(formal, values, strict=True):
            if name in disputed or name in outer:
                x = self._hidden(build, x, rank=name in disputed)
            self._inputs[name] = build.cast(x, _type(name))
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
        self, build: Builder, variants: Sequence[Variant], first: int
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
            if OUTPUTS in self._disputed:
                outputs = [self._hidden(inner, x, rank=True) for x in outputs]
            branch.outputs.extend(outputs)
        is_early = build(
            "Less", self._number("variant", build), build.constant(first + half, FLOAT32)
        )
        return outputs_of(build("If", is_early, output_count=len(self._output_types), **branches))

    def _decomposed(self, build: Builder, variant: Variant) -> list[ir.Value]:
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
        writer, written = MeasuringWriter(build), []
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

    def _hidden(self, build: Builder, x: ir.Value, *, rank: bool = False) -> ir.Value:
        """The same tensor, of sizes, or even a rank, that only the run can tell."""
        sizes = build("Shape", x)
        sizes = build("Tile", sizes, self._one) if rank else build("Abs", sizes)
        return build("Reshape", x, sizes)


def _reference(name: str, attribute: str) -> ir.Attr:
    return ir.RefAttr(name, attribute, _FOR_THE_BODY[attribute])
