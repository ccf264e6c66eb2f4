"""The model-local function that a runtime without our library runs in place of the op.

A model has one body, since some runtimes ignore a function's overload. So the body reads each
node's attributes as data, and it covers only the features that some node of the model uses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion_pass.formats.onnx.builder import Builder
from fusion_pass.formats.onnx.op import OPERANDS, TERM_COLUMNS, TERM_INPUTS, UNBOUNDED, input_names
from fusion_pass.graph.names import DOMAIN, OP_TYPE, Names
from fusion_pass.graph.view import BOOL, FLOAT32
from fusion_pass.op.attention import Action


def function_for(nodes: Sequence[ir.Node], opset: int) -> ir.Function:
    """All the nodes must have the same inputs and the same number of terms."""
    return _Body(nodes, opset).function()


class _Body:
    def __init__(self, nodes: Sequence[ir.Node], opset: int) -> None:
        self._nodes = nodes
        self._tables = np.stack([node.attributes["terms"].value.numpy() for node in nodes])
        names = input_names(self._tables.shape[1])
        formal = [ir.Value(name=name) for name in names[: len(nodes[0].inputs)]]
        pairs = zip(formal, nodes[0].inputs, strict=True)
        self._inputs = {value.name: value for value, given in pairs if given is not None}
        self._graph = ir.Graph(formal, [], nodes=[], opset_imports={"": opset})
        self._build = Builder(opset, Names(names), self._graph.append)

    def function(self) -> ir.Function:
        build = self._build
        query, key, value = (self._operand(index) for index in range(3))
        key, value = self._repeat_heads(key, query), self._repeat_heads(value, query)
        query = build("Mul", query, self._number("scale"))
        scores = build("MatMul", query, build("Transpose", key, perm=[0, 1, 3, 2]))
        if "scales" in self._inputs:
            scores = build("Mul", scores, self._inputs["scales"])
        if any(node.attributes["softcap"].value for node in self._nodes):
            scores = self._capped(scores)
        for index in range(self._tables.shape[1]):
            scores = self._term(index, scores)
        output = self._stored(build("MatMul", self._softmax(scores), value))
        output.name = "output"
        self._graph.outputs.append(output)
        declared = [ir.Attr(a.name, a.type, None) for a in self._nodes[0].attributes.values()]
        return ir.Function(DOMAIN, OP_TYPE, graph=self._graph, attributes=declared)

    def _refer(self, op: str, *inputs: ir.Value, **references: str) -> ir.Value:
        """A node whose attributes are those of the calling node."""
        own = self._nodes[0].attributes
        attributes = {
            key: ir.RefAttr(key, name, own[name].type) for key, name in references.items()
        }
        return self._build(op, *inputs, **attributes)  # type: ignore[arg-type]

    def _tensor(self, name: str) -> ir.Value:
        if self._build.opset < 9:  # a Constant holds only floats, and all the nodes agree
            array = self._nodes[0].attributes[name].value.numpy()
            return self._build.constant(array, array.dtype)
        return self._refer("Constant", value=name)

    def _number(self, name: str) -> ir.Value:
        if self._build.opset >= 12:
            return self._refer("Constant", value_float=name)
        return self._build("Neg", self._refer("LeakyRelu", self._float(-1), alpha=name))

    def _float(self, number: Any) -> ir.Value:
        return self._build.constant(number, FLOAT32)

    def _reshape(self, x: ir.Value, *parts: ir.Value) -> ir.Value:
        """Without the Abs, ONNX Runtime turns one part into -1, which fails on an empty batch."""
        return self._build("Reshape", x, self._build("Abs", self._build.join(*parts)))

    def _merged(self, index: int) -> tuple[ir.Value, ir.Value]:
        """An operand's merged_heads, and that as 0 or 1."""
        build = self._build
        heads = build.pick(self._tensor("merged_heads"), [index])
        return heads, build.cast(build.cast(heads, BOOL), np.dtype(np.int64))

    def _operand(self, index: int) -> ir.Value:
        build, name = self._build, OPERANDS[index]
        x = self._inputs[name]
        heads, is_merged = self._merged(index)
        divisor = build("Add", heads, build("Sub", build.constant([1]), is_merged))
        kept = build.join(build.constant([0, 1]), build("Sub", build.constant([3]), is_merged))
        # The Div also hides the names of the input's axes. Exports give one name to axes that
        # differ, and ONNX Runtime would then try to share a buffer between Q and K.
        sizes = build(
            "Div",
            build("Gather", build("Shape", x), kept),
            build.join(build.constant([1, 1]), divisor),
        )
        # If `heads` is 0, the third axis stays as it is.
        x = self._reshape(x, build.pick(sizes, [0, 1]), heads, build.pick(sizes, [2]))
        return self._refer("Transpose", build.cast(x, FLOAT32), perm=f"{name}_axes")

    def _repeat_heads(self, x: ir.Value, query: ir.Value) -> ir.Value:
        build = self._build
        shape, heads = build("Shape", x), build.pick(build("Shape", query), [1])
        group, ones = build("Div", heads, build.pick(shape, [1])), build.constant([1, 1])
        x = build("Tile", build.with_axes("Unsqueeze", x, [2]), build.join(ones, group, ones))
        x = self._reshape(x, build.constant([0]), heads, build.constant([1, 0, 0]))
        return build.with_axes("Squeeze", x, [2])

    def _stored(self, x: ir.Value) -> ir.Value:
        build = self._build
        x = self._refer("Transpose", x, perm="output_axes")
        heads, is_merged = self._merged(3)
        factor = build("Add", heads, build("Sub", build.constant([1]), is_merged))
        zeros = build("Tile", build.constant([0]), build("Sub", build.constant([3]), is_merged))
        last = build("Mul", build.pick(build("Shape", x), [3]), factor)
        return self._refer("Cast", self._reshape(x, zeros, last), to="element_type")

    def _capped(self, scores: ir.Value) -> ir.Value:
        build, cap = self._build, self._number("softcap")
        capped = build("Mul", build("Tanh", build("Div", scores, cap)), cap)
        if all(node.attributes["softcap"].value for node in self._nodes):
            return capped
        return build("Where", build.cast(cap, BOOL), capped, scores)

    def _term(self, index: int, scores: ir.Value) -> ir.Value:
        build = self._build
        bias, mask, slopes, offset = (self._inputs.get(f"{name}{index}") for name in TERM_INPUTS)
        used = dict(zip(TERM_COLUMNS, self._tables[:, index].T, strict=True))
        row = build.pick(self._tensor("terms"), index)
        fill = build.pick(self._tensor("fills"), index)

        def column(name: str) -> ir.Value:
            return build.pick(row, TERM_COLUMNS.index(name))

        def acts(action: Action, result: ir.Value, otherwise: ir.Value) -> ir.Value:
            if (used["action"] == action).all():
                return result
            chosen = build("Equal", column("action"), build.constant(action))
            return build("Where", chosen, result, otherwise)

        gain = None if bias is None else build.cast(bias, FLOAT32)
        sides = [side for side in ("left", "right") if (used[side] != UNBOUNDED).any()]
        if sides or slopes is not None:
            distance = self._distance(scores, column("from_end"), offset)
            for side in sides:
                signed = build("Neg", distance) if side == "left" else distance
                within = build("Not", build("Greater", signed, build.cast(column(side), FLOAT32)))
                mask = within if mask is None else build("And", mask, within)
            if slopes is not None:
                absolute = build.cast(column("absolute"), BOOL)
                ramp = build(
                    "Mul", slopes, build("Where", absolute, build("Abs", distance), distance)
                )
                gain = ramp if gain is None else build("Add", gain, ramp)

        after = scores if gain is None else build("Add", scores, gain)
        if mask is not None and (used["action"] == Action.REPLACE).any():
            after = build(
                "Where", mask, after, acts(Action.REPLACE, fill, build("Add", scores, fill))
            )
        elif mask is not None:
            inside = self._float(0) if gain is None else gain
            after = build("Add", scores, build("Where", mask, inside, fill))
        if (used["action"] == Action.FLOOR).any():
            after = build("Max", after, acts(Action.FLOOR, fill, self._float(-np.inf)))
        return after

    def _distance(self, scores: ir.Value, from_end: ir.Value, offset: ir.Value | None) -> ir.Value:
        build, shape = self._build, self._build("Shape", scores)
        queries, keys, one = build.pick(shape, [2]), build.pick(shape, [3]), build.constant([1])
        for x in list(self._inputs.values())[3:]:  # one query may be broadcast over their rows
            rows = build.pick(build.join(one, one, build("Shape", x)), [-2])
            queries = build("Where", build.cast(build("Sub", rows, one), BOOL), rows, queries)
        diagonal = build("Mul", build("Sub", keys, queries), from_end)
        diagonal = build("Add", build.with_axes("Unsqueeze", build.arange(queries), [1]), diagonal)
        if offset is not None:
            diagonal = build("Add", diagonal, offset)
        return build.cast(build("Sub", build.arange(keys), diagonal), FLOAT32)

    def _softmax(self, scores: ir.Value) -> ir.Value:
        build = self._build
        weights = build("Softmax", scores, axis=3)
        if build.opset < 9:  # which has no Where, so the source cannot have had a guard either
            return weights
        top = build.with_axes("ReduceMax", scores, [3])
        if (sinks := self._inputs.get("sinks")) is not None:
            # A sink only adds to the denominator.
            total = build.with_axes("ReduceSum", build("Exp", build("Sub", scores, top)), [3])
            odds = build("Div", build("Exp", build("Sub", sinks, top)), total)
            weights = build("Div", weights, build("Add", odds, self._float(1)))
        dead = build("Less", top, self._float(np.finfo(FLOAT32).min))
        if any(node.attributes["nan_guard"].value.numpy() for node in self._nodes):
            guard = build.cast(self._tensor("nan_guard"), BOOL)
            dead = build("Or", dead, build("And", build("IsNaN", weights), guard))
        return build("Where", dead, self._float(0), weights)
