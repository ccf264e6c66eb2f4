"""Cuts one site out of a model, as two small models with the same inputs: before and after."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx import helper

from fusion_pass.graph.contraction import PRODUCTS
from fusion_pass.graph.onnx_convert import DOMAIN
from fusion_pass.graph.onnx_load import external_tensors, inline
from fusion_pass.graph.sizes import product
from fusion_pass.graph.view import Graph, Node, Value
from fusion_pass.match.site import Site
from fusion_pass.verify.whole import draws_random_numbers

_COSTLY = PRODUCTS | {"Attention", "Conv", "ConvInteger", "MatMulInteger", "Softmax"}
_LARGE = 1 << 22  # elements; a larger constant is a weight, not a stored mask


@dataclass(frozen=True)
class Excerpt:
    """The fused model has the source's outputs in order, and then the op's query and key."""

    site: Site
    inputs: list[Value]
    operands: set[Value]  # the inputs that Q, K and V come from
    source: onnx.ModelProto
    fused: onnx.ModelProto
    op_name: str
    needs_more: bool  # the op reads sizes from tensors that the source's subgraph does not


class Excerpts:
    """Mask construction is kept, back to the model's inputs. The rest of the network is not."""

    def __init__(self, model: ir.Model, view: Graph) -> None:
        self._model = model
        self._values: dict[ir.Value, Value] = {value.handle: value for value in view.inputs}
        self._costly: set[Value] = set()
        for node in view.all_nodes():
            self._values |= {v.handle: v for v in (*node.operands, *node.outputs)}
            if node.op != "Shape" and self._is_costly(node):
                self._costly.update(node.outputs)

    def _is_costly(self, node: Node) -> bool:
        if node.op in _COSTLY or "." in node.op or node.subgraphs or draws_random_numbers(node):
            return True
        sizes = [product(value.shape or ()) for value in node.operands if value.load]
        if node.op == "Gather" and any(isinstance(size, int) and size > _LARGE for size in sizes):
            return True
        return any(value in self._costly for value in node.operands)

    def cut(self, site: Site, op: ir.Node, replacements: Sequence[ir.Value]) -> Excerpt:
        operands = {v for x in site.attention.tensors[:3] if x for v in x.values() if not v.load}
        own = _own_values(site)
        inputs: dict[Value, None] = {}
        source = self._extract([old.handle for old, _ in site.replacements], operands, own, inputs)
        shared = len(inputs)
        fused = self._extract([*replacements, *op.inputs[:2]], operands, own, inputs)
        for proto in (source, fused):
            for value in inputs:
                element = helper.np_dtype_to_tensor_dtype(value.dtype) if value.dtype else 0
                proto.graph.input.append(helper.make_tensor_value_info(value.name, element, None))
        function = self._model.functions[op.op_identifier()]
        fused.functions.append(ir.serde.serialize_function(function))
        return Excerpt(
            site, list(inputs), operands, source, fused, op.name or "", len(inputs) > shared
        )

    def _extract(
        self,
        outputs: Iterable[ir.Value | None],
        operands: set[Value],
        own: set[Value],
        inputs: dict[Value, None],
    ) -> onnx.ModelProto:
        graph = onnx.GraphProto(name="site")
        results = [value for value in outputs if value is not None]
        seen: set[ir.Value | ir.Node] = set()
        stack: list[ir.Value | ir.Node] = list(results)
        while stack:
            item = stack.pop()
            if isinstance(item, ir.Node):  # its inputs have been dealt with
                graph.node.append(ir.serde.serialize_node(item))
                continue
            node, value = item.producer(), self._values.get(item)
            if item in seen or node in seen:
                continue
            seen.add(item)
            if node is None and item.const_value is not None and (value is None or value.load):
                graph.initializer.append(ir.serde.serialize_tensor(item.const_value))
                graph.initializer[-1].name = item.name or ""
            elif value and (
                node is None or value in operands or (value in self._costly and value not in own)
            ):
                inputs[value] = None
            elif node is not None:
                seen.add(node)
                stack += [node, *(v for v in node.inputs if v is not None)]
        # A node's other outputs may be inputs here, and an output may be one too.
        taken = {value.name for value in operands}
        for proto in graph.node:
            proto.output[:] = [f"{DOMAIN}/unused/{n}" if n in taken else n for n in proto.output]
        for index, result in enumerate(results):
            graph.node.append(
                helper.make_node("Identity", [result.name or ""], [f"{DOMAIN}/out{index}"])
            )
            graph.output.add(name=f"{DOMAIN}/out{index}")
        opsets = [helper.make_opsetid(*item) for item in self._model.opset_imports.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self._model.ir_version)
        for tensor in list(external_tensors(model)):
            inline(tensor)
        return model


def _own_values(site: Site) -> set[Value]:
    """What the source computes between the tensors that the op reads and those that it replaces."""
    read = {value for x in site.attention.tensors if x for value in x.values()}
    own: set[Value] = set()
    stack = [old for old, _ in site.replacements]
    while stack:
        value = stack.pop()
        if value not in own and value not in read and value.producer:
            own.add(value)
            node = value.producer
            stack += node.operands if node.op != "Shape" else []
    return own
