"""A terse way to write ONNX graphs: `net.MatMul(a, b)` adds a node, and names its output."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

MIN = float(np.finfo(np.float32).min)


class Net:
    """Python floats become constants of `dtype`, and ints of int64."""

    def __init__(self, opset: int = 18, dtype: Any = np.float32, outer: Net | None = None) -> None:
        self.opset, self.dtype = opset, np.dtype(dtype)
        self.graph = onnx.GraphProto(name="net")
        self.functions: list[onnx.FunctionProto] = []
        self._count: Any = outer._count if outer else itertools.count()
        self._domains: set[str] = outer._domains if outer else set()

    def body(self) -> Net:
        """For a subgraph, which may use this net's tensors."""
        return Net(self.opset, self.dtype, self)

    def input(self, name: str, shape: Sequence[int | str | None], dtype: Any = None) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, self.code(dtype), shape))
        return name

    def weight(self, array: np.ndarray) -> str:
        name = f"weight_{next(self._count)}"
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def constant(self, data: Any) -> str:
        array = np.asarray(data)
        if array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic):
            array = array.astype(self.dtype)
        return self.weight(array)

    def code(self, dtype: Any = None) -> int:
        return helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype if dtype is None else dtype))

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def add(*inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any) -> Any:
            names = [
                "" if x is None else x if isinstance(x, str) else self.constant(x) for x in inputs
            ]
            name = f"{op}_{next(self._count)}"
            results = [f"{name}_out{index}" for index in range(outputs)]
            self.graph.node.append(
                helper.make_node(op, names, results, name, domain=domain, **attributes)
            )
            self._domains.add(domain)
            return results[0] if outputs == 1 else results

        if not op[0].isupper():
            raise AttributeError(op)
        return add

    def cast(self, x: str, dtype: Any = None) -> str:
        return self.Cast(x, to=self.code(dtype))

    def unsqueeze(self, x: str, *axes: int) -> str:
        return self.Unsqueeze(x, axes) if self.opset >= 13 else self.Unsqueeze(x, axes=axes)

    def size(self, x: str, axis: int) -> str:
        return self.Gather(self.Shape(x), axis)

    def shape(self, *sizes: str | int) -> str:
        parts = [self.unsqueeze(size, 0) if isinstance(size, str) else [size] for size in sizes]
        return self.Concat(*parts, axis=0)

    def arange(self, x: str, axis: int) -> str:
        return self.Range(0, self.size(x, axis), 1)

    def repeat_heads(self, x: str, heads: int, group: int) -> str:
        """[B, heads, S, D] to [B, heads * group, S, D], as transformers spells it."""
        if group == 1:
            return x
        batch, length, depth = (self.size(x, axis) for axis in (0, 2, 3))
        x = self.Expand(self.unsqueeze(x, 2), self.shape(batch, heads, group, length, depth))
        return self.Reshape(x, self.shape(batch, heads * group, length, depth))

    def distance(self, q: str, k: str) -> str:
        """key - query as [Sq, Sk], with the last query on the last key."""
        last = self.Add(self.arange(q, 2), self.Sub(self.size(k, 2), self.size(q, 2)))
        return self.Sub(self.arange(k, 2), self.unsqueeze(last, 1))

    def attention(
        self,
        q: str,
        k: str,
        v: str,
        scores: Callable[[str], str] = lambda x: x,
        probabilities: Callable[[str], str] = lambda x: x,
    ) -> str:
        """On [B, H, S, D] tensors, with hooks on either side of the Softmax."""
        product = self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2]))
        return self.MatMul(probabilities(self.Softmax(scores(product), axis=3)), v)

    def nan_guard(self, p: str) -> str:
        return self.Where(self.IsNaN(p), 0.0, p)

    def finish(self, *outputs: str) -> onnx.GraphProto:
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return self.graph

    def model(self, *outputs: str) -> onnx.ModelProto:
        opsets = [
            helper.make_opsetid(d, 1 if d else self.opset) for d in sorted(self._domains | {""})
        ]
        version = max(4, helper.find_min_ir_version_for(opsets[:1]), 8 * bool(self.functions))
        model = helper.make_model(
            self.finish(*outputs),
            opset_imports=opsets,
            ir_version=version,
            functions=self.functions,
        )
        typed = onnx.shape_inference.infer_shapes(model).graph.output
        for output, inferred in zip(model.graph.output, typed, strict=True):
            output.type.tensor_type.elem_type = inferred.type.tensor_type.elem_type or self.code()
        return model
