"""Writes ONNX nodes in the spelling of a model's own opset."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion_pass.graph.names import Names
from fusion_pass.graph.view import INT64, DType, is_float


def outputs_of(value: ir.Value) -> Sequence[ir.Value]:
    """All those of the node that made it."""
    node = value.producer()
    assert node is not None
    return node.outputs


class Builder:
    """`build("Add", a, b)` makes a node, passes it to `place`, and returns its first output."""

    def __init__(self, opset: int, names: Names, place: Callable[[ir.Node], None]) -> None:
        self.opset, self._names, self._place = opset, names, place
        self._constants: dict[tuple[Any, ...], ir.Value] = {}

    def __call__(
        self,
        op: str,
        *inputs: ir.Value | None,
        domain: str = "",
        label: str | None = None,
        output_count: int = 1,
        **attributes: Any,
    ) -> ir.Value:
        name = self._names.fresh(label or op)
        node = ir.node(op, inputs, attributes, domain=domain, name=name, num_outputs=output_count)
        for index, output in enumerate(node.outputs):
            output.name = self._names.fresh("unused") if index else name
        self._place(node)
        return node.outputs[0]

    def constant(self, data: Any, dtype: DType = INT64) -> ir.Value:
        array = np.array(data, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants and self.opset < 9 and not is_float(array.dtype):
            self._constants[key] = self.cast(self.constant(array, np.dtype(np.float64)), dtype)
        elif key not in self._constants:
            self._constants[key] = self("Constant", value=ir.tensor(array))
        return self._constants[key]

    def cast(self, x: ir.Value, dtype: DType) -> ir.Value:
        return self("Cast", x, to=int(ir.DataType.from_numpy(dtype)))

    def with_axes(self, op: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """An op whose axes were once an attribute."""
        since = 18 if op in ("ReduceMax", "ReduceMin") else 13
        return self(op, x, self.constant(axes)) if self.opset >= since else self(op, x, axes=axes)

    def pick(self, x: ir.Value, indices: int | Sequence[int]) -> ir.Value:
        return self("Gather", x, self.constant(indices))

    def join(self, *parts: ir.Value) -> ir.Value:
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=0)

    def all_true(self, shape: ir.Value, length: ir.Value, label: str) -> ir.Value:
        ones = self("ConstantOfShape", length, value=ir.tensor(np.ones(1, np.bool_)))
        # Without the Abs, ONNX Runtime would turn the length into -1, which always fits.
        return self("Reshape", ones, self("Abs", shape), label=label)

    def arange(self, count: ir.Value) -> ir.Value:
        """0 to count - 1, given count as a list of one."""
        if self.opset >= 11:
            return self("Range", self.constant(0), self.pick(count, 0), self.constant(1))
        ones = self("ConstantOfShape", count, value=ir.tensor(np.ones(1, np.float32)))
        return self.pick(self("NonZero", ones), 0)
