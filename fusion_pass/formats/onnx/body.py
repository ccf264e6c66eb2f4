"""The model-local function that a runtime without our library runs in place of the op.

A model has one body, since some runtimes ignore a function's overload. So nodes that compute
alike form a variant, and the body chooses among the variants' decompositions by an attribute.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fusion_pass.formats.onnx.builder import Builder, outputs_of
from fusion_pass.formats.onnx.op import described, set_inputs
from fusion_pass.formats.onnx.view import standard_opset
from fusion_pass.graph.names import DOMAIN, OP_TYPE, Names
from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.recipes.writer import Writer
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.view import FLOAT32, INT64, DType, static
from fusion_pass.op import stored
from fusion_pass.op.attention import Attention
from fusion_pass.op.decomposition import decomposed, number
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
    variants: dict[_Variant, int] = {}
    meets_interface = False
    for node, call in calls.items():
        given, build = described(node).inputs, Builder(opset, names, node.prepend)
        meets_interface |= any(x.is_graph_input() or x.is_graph_output() for x in given.values())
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
            "variant": float(variants.setdefault(_variant(call), len(variants))),
            "element_type": int(ir.DataType.from_numpy(query.dtype)),
            "cache_type": int(ir.DataType.from_numpy((call.past_key or query).dtype)),
        }
        node.attributes.clear()
        node.attributes.update({x.name: x for x in ir.convenience.convert_attributes(attributes)})
    # With the shapes hidden, a branch that is not taken cannot fail shape inference, and no tensor
    # takes over the names of an input's axes, by which ONNX Runtime would share buffers.
    body = _Body(formal, opset, hides_shapes=meets_interface or len(variants) > 1)
    function = body.function(list(variants))
    model.functions[function.identifier()] = function
    model.opset_imports[DOMAIN] = stored.VERSION


def _type(name: str) -> DType:
    """The type in which the body computes with an input."""
    return np.dtype(spec_of(name).types.partition(",")[0])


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


class _Body:
    def __init__(self, formal: Sequence[str], opset: int, *, hides_shapes: bool) -> None:
        self._opset, self._names, self._hides_shapes = opset, Names(formal), hides_shapes
        values = [ir.Value(name=name) for name in formal]
        self._graph = ir.Graph(values, [], nodes=[], opset_imports={"": opset})
        build = self._build = Builder(opset, self._names, self._graph.append)
        self._one = self._unforeseeable_one(values[0]) if hides_shapes else None
        self._inputs = {
            name: build.cast(self._hidden(build, value), _type(name))
            for name, value in zip(formal, values, strict=True)
        }
        self._inputs["query"] = build("Mul", self._inputs["query"], self._number("scale"))
        self._output_types = ["element_type"] + ["cache_type"] * 2 * ("past_key" in formal)

    def function(self, variants: Sequence[_Variant]) -> ir.Function:
        outputs = self._choice(self._build, variants, 0)
        for output, kind in zip(outputs, self._output_types, strict=True):
            self._graph.outputs.append(self._build("Cast", output, to=_reference("to", kind)))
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
            branch.outputs.extend([self._hidden(inner, output) for output in outputs])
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
        # Opset 9 is the first with Where, so an older source cannot have had a guard either.
        outputs = [
            repacked(facts, op, decomposed(facts, plain, guards=self._opset >= 9)),
            *presents,
        ]
        outputs += [number(0)] * (len(self._output_types) - len(outputs))
        writer = Writer(build, may_be_empty=True)
        return [writer.write(recipe.cast(x, FLOAT32)) for x in outputs]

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
        """The same tensor, of a rank that only the run can tell."""
        if self._one is None:
            return x
        return build("Reshape", x, build("Tile", build("Shape", x), self._one))


def _reference(name: str, attribute: str) -> ir.Attr:
    return ir.RefAttr(name, attribute, _FOR_THE_BODY[attribute])
