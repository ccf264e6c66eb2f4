"""Along which axes each op treats every position by itself.

A rule labels the axes of a node's tensors, as an Einsum does. The op is pointwise along a label
that its outputs have: an input with that label gives the element at the same position, or its only
one. An axis that the op mixes, cuts or joins has None. An input that is not listed is a setting.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from fusion_pass.graph.elementwise import ELEMENTWISE
from fusion_pass.graph.kinds import draws_random_numbers
from fusion_pass.graph.rule_table import RuleTable
from fusion_pass.graph.shapes.contraction import PRODUCTS, contraction
from fusion_pass.graph.shapes.rules import permutation, shape_of
from fusion_pass.graph.shapes.sizes import product
from fusion_pass.graph.shapes.slicing import cuts
from fusion_pass.graph.view import Node, Unknown, normal_axis

Labels: TypeAlias = Sequence[Hashable]


class Links(NamedTuple):
    inputs: dict[int, Labels]
    output: Labels  # of every output that is more than one number


LINKS = RuleTable[Callable[[Node], Links]]()
links = LINKS.add


def _contributed(*ops: str) -> list[str]:
    return [f"com.microsoft.{op}" for op in ops]


# These take one range from all of a tensor, so leaving tokens out changes their rounding.
DYNAMIC_RANGE = frozenset({"DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul"})
# Products with a stored matrix: which input that is, and those that must be one number.
_PROJECTIONS = {
    "MatMulInteger": (1, [2]),
    "QLinearMatMul": (3, [1, 2, 6, 7]),
    "com.microsoft.DynamicQuantizeMatMul": (1, []),
    "com.microsoft.MatMulIntegerToFloat": (1, [2, 4]),
    "com.microsoft.MatMulNBits": (None, []),
}
ALL_PRODUCTS = PRODUCTS | _PROJECTIONS.keys() | {"Conv"}


def _rank(node: Node, index: int = 0) -> int:
    return len(shape_of(node, index))


def _from_the_end(rank: int, mixed: Collection[int] = ()) -> Labels:
    """As broadcasting aligns axes. `mixed` counts from the end too."""
    return [None if axis in mixed else axis for axis in range(-rank, 0)]


def aligned(node: Node, inputs: Iterable[int] | None = None, mixed: Iterable[int] = ()) -> Links:
    """For an op that keeps the rank. The default is all its inputs."""
    rank = len(node.graph.shape(node.output))
    mixed = {normal_axis(axis, rank) - rank for axis in mixed}
    given = [i for i in inputs or range(len(node.inputs)) if node.optional(i)]
    return Links(
        {i: _from_the_end(_rank(node, i), mixed) for i in given}, _from_the_end(rank, mixed)
    )


@links(
    *ELEMENTWISE,
    *("Celu", "Clip", "Cos", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "IsInf"),
    *("IsNaN", "LeakyRelu", "Mean", "Mish", "PRelu", "Relu", "Round", "Selu", "Sigmoid"),
    *("Sign", "Sin", "Softplus", "Softsign", "Swish", "Tanh", "ThresholdedRelu"),
    *_contributed("BiasGelu", "FastGelu", "Gelu", "QuickGelu"),
    *_contributed("QLinearAdd", "QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid"),
)
def _elementwise(node: Node) -> Links:
    return aligned(node)


@links("CastLike", "Dropout", "DynamicQuantizeLinear", "Expand", "Identity")
def _of_the_first(node: Node) -> Links:
    if draws_random_numbers(node):
        raise Unknown
    return aligned(node, [0])


@links("QuantizeLinear", "DequantizeLinear", *_contributed("QuantizeLinear", "DequantizeLinear"))
def _quantiser(node: Node) -> Links:
    if _rank(node, 1) > 1:
        raise Unknown
    per_axis = product(shape_of(node, 1)) != 1
    return aligned(node, [0], [node.attributes.get("axis", 1)] * per_axis)


@links("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _norm(node: Node) -> Links:
    first = normal_axis(node.attributes.get("axis", -1), _rank(node))
    return aligned(node, mixed=range(first, _rank(node)))


@links(*_contributed("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def _skip_norm(node: Node) -> Links:
    return aligned(node, mixed=[-1])


@links("Concat")
def _concat(node: Node) -> Links:
    if any(node.graph.shape(x).count(0) for x in node.operands):
        raise Unknown
    return aligned(node, mixed=[node.attributes["axis"]])


@links("Split")
def _split(node: Node) -> Links:
    return aligned(node, [0], [node.attributes.get("axis", 0)])


@links("LpNormalization", "TopK")
def _along_one_axis(node: Node) -> Links:
    return aligned(node, [0], [node.attributes.get("axis", -1)])


@links("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Links:
    first = normal_axis(node.attributes.get("axis", -1), _rank(node))
    return aligned(
        node, [0], range(first, _rank(node)) if "flattens" in node.attributes else [first]
    )


def cut_axes(node: Node) -> list[int]:
    """Those of which a Slice does not take every element in order."""
    shape = shape_of(node)
    return [i for i, x in cuts(node).items() if (x.start, x.length, x.step) != (0, shape[i], 1)]


@links("Slice")
def _slice(node: Node) -> Links:
    return aligned(node, [0], cut_axes(node))


@links("Tile")
def _tile(node: Node) -> Links:
    return aligned(node, [0], [i for i, n in enumerate(node.graph.elements(node[1])) if n != 1])


@links("Transpose")
def _transpose(node: Node) -> Links:
    return Links({0: range(_rank(node))}, permutation(node))


@links(
    *("ArgMax", "ArgMin", "ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
def _reduction(node: Node) -> Links:
    axes = [node.attributes.get("axis", 0)] if "Arg" in node.op else node.integers("axes", 1)
    if not axes:
        raise Unknown
    mixed = {normal_axis(axis, _rank(node)) for axis in axes}
    labels = [None if axis in mixed else axis for axis in range(_rank(node))]
    keeps = node.attributes.get("keepdims", 1)
    return Links({0: labels}, [x for x in labels if keeps or x is not None])


@links("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Links:
    return aligned(node, mixed=range(2, _rank(node)))


@links("Gather")
def _gather(node: Node) -> Links:
    axis = normal_axis(node.attributes.get("axis", 0), _rank(node))
    before, after = range(axis), range(axis + 1, _rank(node))
    own = _from_the_end(_rank(node, 1))
    return Links({0: [*before, None, *after], 1: own}, [*before, *own, *after])


@links("com.microsoft.GatherBlockQuantized")
def _quantised_gather(node: Node) -> Links:
    axis = normal_axis(node.attributes.get("gather_axis", 0), _rank(node))
    own = _from_the_end(_rank(node, 1))
    return Links({1: own}, [*[None] * axis, *own, *[None] * (_rank(node) - axis - 1)])


@links(*PRODUCTS)
def _product(node: Node) -> Links:
    found = contraction(node)
    inputs: dict[int, Labels] = dict(enumerate(found.labels))
    if node.optional(2):  # a Gemm's addend
        inputs[2] = found.result[len(found.result) - _rank(node, 2) :]
    return Links(inputs, found.result)


@links(*_PROJECTIONS)
def _projection(node: Node) -> Links:
    matrix, numbers = _PROJECTIONS[node.op]
    if matrix and _rank(node, matrix) != 2:
        raise Unknown
    if any(node.optional(i) and product(shape_of(node, i)) != 1 for i in numbers):
        raise Unknown
    return aligned(node, [0], [-1])


@links("Conv")
def _convolution(node: Node) -> Links:
    kernel, get = shape_of(node, 1)[2:], node.attributes.get
    if set(kernel) != {1} or any(get("pads", ())) or set(get("strides", [1])) != {1}:
        raise Unknown
    return aligned(node, [0], [1])
