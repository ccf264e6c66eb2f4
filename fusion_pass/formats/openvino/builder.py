"""Writes OpenVINO nodes, given ONNX's names for them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fusion_pass.formats.openvino.package import OvNode, Port, ov
from fusion_pass.formats.openvino.types import element_type, numpy_type
from fusion_pass.formats.openvino.view.ops import SAME_OPS
from fusion_pass.graph.names import PREFIX, Names
from fusion_pass.graph.view import BFLOAT16, BOOL, FLOAT32, INT64, DType

_FAR = 2**30  # the plugins compute int64 in 32 bits, where this still leaves room for a position
_TYPES = {ours: theirs for theirs, ours in SAME_OPS.items()} | {
    "Div": "Divide",
    "Expand": "Broadcast",
    "FloorDiv": "Divide",
    "Mod": "FloorMod",
    "ScatterElements": "ScatterElementsUpdate",
}
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "Div": {"m_pythondiv": False},
    "Expand": {"mode": "bidirectional"},
    "FloorDiv": {"m_pythondiv": True},
    "NonZero": {"output_type": "i64"},
    "Round": {"mode": "half_to_even"},
    "Shape": {"output_type": "i64"},
}


class Builder:
    """`build("Add", a, b)` returns a node's output. Nodes that are built alike are built once."""

    opset = 18

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._names = Names(taken, prefix=PREFIX)
        self._factory = ov.utils.node_factory.NodeFactory("opset13")
        self._built: dict[tuple[Any, ...], Port] = {}

    def another(self) -> Builder:
        """One that shares no node with this, and no name."""
        other = Builder()
        other._names = self._names
        return other

    def __call__(self, op: str, *inputs: Port, **attributes: Any) -> Port:
        """An op that ONNX lacks goes by OpenVINO's name. A `label` becomes part of the node's."""
        key = (op, inputs, repr(attributes))
        if key not in self._built:
            label = attributes.pop("label", op)
            self._built[key] = self.named(self._node(op, [*inputs], attributes), label)
        return self._built[key]

    def _node(self, op: str, inputs: list[Port], attributes: dict[str, Any]) -> OvNode:
        if op == "Reshape":
            attributes = {"special_zero": not attributes.get("allowzero")}
        elif op == "Transpose":
            inputs.append(self.constant(attributes.pop("perm")))
        elif op == "ReduceMin" and len(inputs) == 1:  # over every axis
            inputs.append(self.constant(range(len(inputs[0].get_partial_shape()))))
            attributes = {"keep_dims": True}
        elif op == "Slice":
            inputs.insert(3, self.constant([1]))
        elif op in ("Gather", "ScatterElements"):
            inputs.append(self.constant(attributes.pop("axis", 0)))
        elif op == "CumSum":
            attributes = {"exclusive": bool(attributes.get("exclusive")), "reverse": False}
        elif op == "Reciprocal":
            op, inputs = "Div", [self.like(1, inputs[0]), *inputs]
        return self._factory.create(_TYPES.get(op, op), inputs, _ATTRIBUTES.get(op, attributes))

    def named(self, node: OvNode, label: str) -> Port:
        node.set_friendly_name(self._names.fresh(label))
        return node.output(0)

    def constant(self, data: Any, dtype: DType = INT64) -> Port:
        if dtype == BFLOAT16:  # OpenVINO does not know NumPy's stand-in for bfloat16
            return self.cast(self.constant(data, FLOAT32), dtype)
        array = np.array(data, dtype)
        if dtype == INT64:
            array = np.where(np.abs(array) < 2**31, array, np.sign(array) * _FAR)
        key = ("Constant", dtype, array.shape, array.tobytes())
        if key not in self._built:
            self._built[key] = self.named(ov.op.Constant(array), "Constant")
        return self._built[key]

    def like(self, number: float, x: Port) -> Port:
        dtype = numpy_type(x.get_element_type())
        assert dtype is not None
        return self.constant(number, dtype)

    def cast(self, x: Port, dtype: DType) -> Port:
        wanted = element_type(dtype)
        if x.get_element_type() == wanted:
            return x
        return self("Convert", x, destination_type=wanted.to_string())

    def with_axes(self, op: str, x: Port, axes: Sequence[int]) -> Port:
        keeps = {"keep_dims": True} if op.startswith("Reduce") else {}
        return self(op, x, self.constant(axes), **keeps) if axes else x

    def pick(self, x: Port, indices: int | Sequence[int]) -> Port:
        return self("Gather", x, self.constant(indices))

    def size(self, x: Port, axis: int) -> Port:
        """As a list of one."""
        known = x.get_partial_shape()[axis]
        if known.is_static:
            return self.constant([known.get_length()])
        return self.pick(self("Shape", x), [axis])

    def join(self, *parts: Port) -> Port:
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=0)

    def gap(self, a: Port, b: Port) -> Port:
        """|a - b|. OpenVINO drops an Abs of anything that is made from sizes."""
        return self("Max", self("Sub", a, b), self("Sub", b, a))

    def unless(self, fault: Port, x: Port, shape: Sequence[int], label: str) -> Port:
        """`x` with this shape; but if `fault` is not 0, the run fails and names the label."""
        return self("Reshape", x, self("Add", self.constant(shape), fault), label=label)

    def all_true(self, shape: Port, length: Port, label: str) -> Port:
        """It is made from a size, as a constant would be folded away together with the check."""
        positive = self("Add", length, self.constant(1))
        fault = self.gap(self.pick(shape, [3]), length)
        return self.cast(self.unless(fault, positive, [1, 1, 1, 1], label), BOOL)

    def arange(self, count: Port) -> Port:
        """0 to count - 1, given count as a list of one."""
        bounds = self.constant(0), self.pick(count, 0), self.constant(1)
        return self("Range", *bounds, output_type="i64")
