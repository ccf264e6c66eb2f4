"""Shapes for the OpenVINO ops that the shared rules leave to the format."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from fusion_pass.formats.openvino.op import in_view
from fusion_pass.graph.names import IR_OP
from fusion_pass.graph.rule_table import RuleTable
from fusion_pass.graph.shapes.inference import UNDECIDED
from fusion_pass.graph.shapes.rules import Inferred
from fusion_pass.graph.shapes.sizes import Size, product
from fusion_pass.graph.view import Node, Unknown, normal_axis, static
from fusion_pass.op.step import output_shapes

Rule = Callable[[Node], list[Inferred]]
_RULES = RuleTable[Rule]()
_infers = _RULES.add


def infer_openvino(node: Node) -> list[Inferred]:
    """Whatever this leaves open still gets the sizes that OpenVINO itself has worked out."""
    if rule := _RULES.get(node.op.removeprefix("openvino.")):
        with suppress(*UNDECIDED):
            return rule(node)
    return []


@_infers(
    *("Assign", "BatchNormInference", "Elu", "Exp", "FakeConvert", "FakeQuantize"),
    *("GroupNormalization", "HSigmoid", "HSwish", "IsFinite", "IsInf", "IsNaN", "LogSoftmax"),
    *("MVN", "Mish", "NormalizeL2", "PRelu", "Roll", "Round", "ScatterElementsUpdate"),
    *("ScatterUpdate", "Sign", "SliceScatter", "SoftPlus", "Swish"),
)
def _same_shape(node: Node) -> list[Inferred]:
    return [Inferred(None, node[0].shape)]


@_infers(IR_OP)
def _fused(node: Node) -> list[Inferred]:
    shapes = output_shapes(node.graph.facts, in_view(node).map(node.graph.shape))
    return [Inferred(None, shape) for shape in shapes]


@_infers("GatherElements")
def _like_indices(node: Node) -> list[Inferred]:
    return [Inferred(None, node[1].shape)]


@_infers("GatherND")
def _gather_nd(node: Node) -> list[Inferred]:
    data, (*outer, depth) = node.graph.shape(node[0]), node.graph.shape(node[1])
    if node.attributes.get("batch_dims"):
        raise Unknown
    return [Inferred(None, [*outer, *data[static(depth) :]])]


@_infers("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceL2")
def _reduction(node: Node) -> list[Inferred]:
    shape = node.graph.shape(node[0])
    axes = {normal_axis(axis, len(shape)) for axis in node.integers("axes", 1) or ()}
    keeps = node.attributes.get("keepdims", node.attributes.get("keep_dims"))
    kept = [1 if i in axes else n for i, n in enumerate(shape) if keeps or i not in axes]

    def content() -> Any:
        if node.op != "ReduceProd" or len(axes) != len(shape):
            raise Unknown
        return np.array(product(node.graph.elements(node[0])), object)

    return [Inferred(None, kept, content)]


@_infers("Split", "VariadicSplit")
def _split(node: Node) -> list[Inferred]:
    shape, count = node.graph.shape(node[0]), len(node.outputs)
    axis = normal_axis(static(node.graph.elements(node[1])[0]), len(shape))
    sizes = node.sizes("lengths", 2)
    if sizes is None:
        sizes = (node.graph.facts.quotient(shape[axis], count, exact=True),) * count
    elif not all(size == -1 or node.graph.facts.at_least(size, 0) for size in sizes):
        raise Unknown
    rest = shape[axis] - sum(size for size in sizes if size != -1)
    sizes = tuple(rest if size == -1 else size for size in sizes)

    def content(start: Size, size: Size) -> Any:
        if node[0].content is None:
            raise Unknown
        return node[0].content.take(range(static(start), static(start + size)), axis)

    return [
        Inferred(None, (*shape[:axis], size, *shape[axis + 1 :]), partial(content, start, size))
        for start, size in zip(accumulate((0, *sizes)), sizes, strict=False)
    ]


@_infers("Pad")
def _pad(node: Node) -> list[Inferred]:
    parts = node.graph.shape(node[0]), node.graph.elements(node[1]), node.graph.elements(node[2])
    return [Inferred(None, [sum(sizes) for sizes in zip(*parts, strict=True)])]


@_infers("AvgPool", "Convolution", "GroupConvolution", "MaxPool")
def _keeping_batch(node: Node) -> list[Inferred]:
    batch, *rest = node.graph.shape(node[0])
    return [Inferred(None, [batch, *[None] * len(rest)])]
