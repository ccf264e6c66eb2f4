"""Each op's output shapes, and the contents of the small tensors that shapes are computed from.

A rule raises `Unknown` when it cannot tell. A None in a shape is an axis of unknown size.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from fusion_pass.graph.elementwise import COMPARISONS, ELEMENTWISE, compute, result_type
from fusion_pass.graph.rule_table import RuleTable
from fusion_pass.graph.shapes.contraction import PRODUCTS, contraction
from fusion_pass.graph.shapes.facts import Facts
from fusion_pass.graph.shapes.sizes import Shape, Size, product
from fusion_pass.graph.shapes.slicing import cuts
from fusion_pass.graph.view import (
    FLOAT32,
    INT64,
    SMALL,
    Array,
    DType,
    Node,
    Unknown,
    normal_axis,
    static,
)


@dataclass(frozen=True)
class Inferred:
    dtype: DType | None
    shape: Sequence[Size | None] | None
    content: Callable[[], Any] | None = None  # called only if the output is small


Rule = Callable[[Node], Inferred | list[Inferred]]
RULES = RuleTable[Rule]()
infers = RULES.add


def shape_of(node: Node, index: int = 0) -> Shape:
    return node.graph.shape(node[index])


def _content(node: Node, index: int = 0) -> Array:
    content = node[index].content
    if content is None:
        raise Unknown
    return content


def broadcast(facts: Facts, shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(reduce(facts.broadcast, sizes) for sizes in zip(*padded, strict=True))


def _reshaped(node: Node, shape: Sequence[Size | None]) -> Inferred:
    return Inferred(node[0].dtype, shape, lambda: _content(node))


@infers(*ELEMENTWISE)
def elementwise(node: Node) -> Inferred:
    types = [value.dtype for value in node.operands]
    dtype = node.attributes["to"] if node.op == "Cast" else result_type(node.op, types)
    if any(value.shape is None for value in node.operands):
        return Inferred(dtype, None)

    def content() -> Any:
        operands = [_content(node, i) for i in range(len(node.inputs))]
        if dtype is None:
            raise Unknown
        truncates = node.attributes.get("fmod")  # which matters only for negative numbers
        if not truncates and not any(operand.dtype == object for operand in operands):
            return compute(node.op, operands, dtype)
        if node.op == "Cast" and not (dtype.kind == "i" and dtype.itemsize >= 4):
            raise Unknown
        if any(operand.dtype.kind not in "ibO" for operand in operands):
            raise Unknown
        facts, op = node.graph.facts, "Rem" if truncates else node.op
        rule = np.frompyfunc(
            lambda *sizes: _on_sizes(facts, op, *facts.resolve_all(sizes)), len(operands), 1
        )
        return rule(*operands)

    shapes = [node.graph.shape(value) for value in node.operands]
    return Inferred(dtype, broadcast(node.graph.facts, shapes), content)


def _on_sizes(facts: Facts, op: str, *sizes: Size) -> Size:
    if op in ("Max", "Min"):
        return reduce(facts.maximum if op == "Max" else facts.minimum, sizes)
    if op == "Where":
        return sizes[1] if static(sizes[0]) else sizes[2]
    a, b = sizes[0], sizes[-1]
    if op in COMPARISONS:
        below, above = facts.at_least(b - 1, a), facts.at_least(a - 1, b)
        signs = [-1] * (not facts.at_least(a, b)) + [1] * (not facts.at_least(b, a))
        answers = {bool(COMPARISONS[op](s, 0)) for s in signs + [0] * (not below and not above)}
        if len(answers) == 1:
            return answers.pop()
    if op in ("Div", "FloorDiv", "Mod", "Rem") and facts.at_least(a, 0) and facts.at_least(b, 0):
        quotient = facts.quotient(a, b, exact=False)
        return a - b * quotient if op in ("Mod", "Rem") else quotient
    if op == "Mod" and facts.at_least(0, a) and facts.at_least(b, 1):  # the padding to a multiple
        return a + b * facts.quotient(b - 1 - a, b, exact=False)
    results: dict[str, Callable[[], Size]] = {
        "Abs": lambda: facts.maximum(a, -a),
        "Add": lambda: a + b,
        "Cast": lambda: a,
        "Mul": lambda: a * b,
        "Neg": lambda: -a,
        "Sub": lambda: a - b,
    }
    if op not in results:
        raise Unknown
    return results[op]()


@infers("Identity")
def identity(node: Node) -> Inferred:
    return _reshaped(node, shape_of(node))


@infers("CastLike")
def cast_like(node: Node) -> Inferred:
    def content() -> Array:
        if node[0].constant is None or node[1].dtype is None:
            raise Unknown
        return compute("Cast", [node[0].constant], node[1].dtype)

    return Inferred(node[1].dtype, node[0].shape, content)


@infers(
    *("Clip", "Cos", "CumSum", "Erf", "Gelu", "LayerNormalization", "Relu", "ScatterND"),
    *("Sigmoid", "Sin", "Softmax", "Tanh", "Trilu"),
)
def same_shape(node: Node) -> Inferred:
    return Inferred(node[0].dtype, node[0].shape)


@infers("RMSNormalization", "SimplifiedLayerNormalization")
def typed_like_its_scale(node: Node) -> Inferred:
    return Inferred(node[1].dtype, node[0].shape)


@infers("Shape")
def shape_op(node: Node) -> Inferred:
    sizes = shape_of(node)[node.attributes.get("start") : node.attributes.get("end")]
    return Inferred(INT64, [len(sizes)], lambda: np.array(sizes, object))


@infers("ConstantOfShape")
def constant_of_shape(node: Node) -> Inferred:
    fill = node.attributes.get("value", np.zeros(1, FLOAT32))
    shape = node.graph.elements(node[0])
    return Inferred(fill.dtype, _natural(node, shape), lambda: np.resize(fill, _count(shape)))


def _count(shape: Shape) -> int:
    return static(product(shape))


def _natural(node: Node, sizes: Shape) -> list[Size]:
    """Sizes that the node needs to be natural, in a form that shows it."""
    return [node.graph.facts.maximum(size, 0) for size in sizes]


@infers("Range")
def arange(node: Node) -> Inferred:
    if node[0].dtype is None or node[0].dtype.kind != "i":
        # Exporters write arange(n, dtype=float) as a Range up to Cast(n).
        cast = node[1].producer
        if (node[0].number, node[2].number) != (0, 1):
            raise Unknown
        limit_value = cast[0] if cast and cast.op == "Cast" else node[1]
        return Inferred(node[0].dtype, _natural(node, node.graph.elements(limit_value)))
    (start,), (limit,), (step,) = (node.graph.elements(node[i]) for i in range(3))
    facts, stride = node.graph.facts, abs(static(step))
    span = facts.maximum(limit - start if static(step) > 0 else start - limit, 0)
    length = facts.quotient(span + (stride - 1), stride, exact=False)
    return Inferred(
        node[0].dtype,
        [length],
        lambda: np.array([start + i * step for i in range(static(length))], object),
    )


@infers("NonZero")
def non_zero(node: Node) -> Inferred:
    """Before Range existed, arange(n) was exported as the indices of n ones."""
    filled = node[0].producer
    if not filled or filled.op != "ConstantOfShape" or not filled.attributes["value"].all():
        raise Unknown
    (count,) = shape_of(node)
    return Inferred(INT64, [1, count])


@infers("Reshape")
def reshape(node: Node) -> Inferred:
    facts, wanted = node.graph.facts, node.graph.elements(node[1])
    before = None if node[0].shape is None else shape_of(node)
    sizes: list[Size | None] = []
    for axis, size in enumerate(wanted):
        if size == 0 and not node.attributes.get("allowzero"):
            sizes.append(None if before is None else before[axis])
        else:
            sizes.append(size if facts.at_least(size, 0) else None)
    if before is not None:
        known = product(size for size in sizes if size is not None)
        if None not in sizes:
            facts.require_equal(product(before), known)
        elif sizes.count(None) == 1:
            sizes[sizes.index(None)] = facts.quotient(product(before), known, exact=True)
    return _reshaped(node, sizes)


@infers("Flatten")
def flatten(node: Node) -> Inferred:
    shape, axis = shape_of(node), node.attributes.get("axis", 1)
    return _reshaped(node, [product(shape[:axis]), product(shape[axis:])])


@infers("Unsqueeze")
def unsqueeze(node: Node) -> Inferred:
    shape, axes = list(shape_of(node)), node.integers("axes", 1) or ()
    for axis in sorted(normal_axis(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return _reshaped(node, shape)


@infers("Squeeze")
def squeeze(node: Node) -> Inferred:
    shape, axes = shape_of(node), node.integers("axes", 1)
    if not axes:
        return _reshaped(node, [size for size in shape if static(size) != 1])
    dropped = {normal_axis(axis, len(shape)) for axis in axes}
    for axis in dropped:
        node.graph.facts.require_equal(shape[axis], 1)
    return _reshaped(node, [size for axis, size in enumerate(shape) if axis not in dropped])


def permutation(node: Node) -> tuple[int, ...]:
    return tuple(node.integers("perm", 1) or reversed(range(len(shape_of(node)))))


@infers("Transpose")
def transpose(node: Node) -> Inferred:
    shape, order = shape_of(node), permutation(node)
    if sorted(order) != list(range(len(shape))):
        raise Unknown
    return Inferred(
        node[0].dtype, [shape[i] for i in order], lambda: _content(node).transpose(order)
    )


@infers("Expand")
def expand(node: Node) -> Inferred:
    wanted = tuple(_natural(node, node.graph.elements(node[1])))
    shape = broadcast(node.graph.facts, [shape_of(node), wanted])
    shape = wanted if node.attributes.get("exact") else shape  # OpenVINO's one-way broadcast
    return Inferred(
        node[0].dtype, shape, lambda: np.broadcast_to(_content(node), tuple(map(static, shape)))
    )


@infers("Tile")
def tile(node: Node) -> Inferred:
    repeats = _natural(node, node.graph.elements(node[1]))
    shape = [a * b for a, b in zip(shape_of(node), repeats, strict=True)]
    return Inferred(node[0].dtype, shape, lambda: np.tile(_content(node), [*map(static, repeats)]))


@infers("Concat")
def concat(node: Node) -> Inferred:
    """ONNX Runtime does not check the shape of an empty input. So a cache of no tokens may have
    any batch size, and an input that may be empty proves nothing of the other axes."""
    facts, shapes = node.graph.facts, [node.graph.shape(value) for value in node.operands]
    # Old exporters concatenate with an empty list of any rank.
    shapes = [shape for shape in shapes if shape != (0,)] or shapes
    axis = normal_axis(node.attributes["axis"], len(shapes[0]))
    checked = shapes
    if node.attributes.get("skips_empty"):
        shapes = [shape for shape in shapes if 0 not in shape] or shapes
        checked = [shape for shape in shapes if facts.at_least(shape[axis], 1)]
    result: list[Size | None] = []
    for index, sizes in enumerate(zip(*shapes, strict=True)):
        if index == axis:
            result.append(sum(sizes))
            continue
        for a, b in pairwise(shape[index] for shape in checked):
            facts.require_equal(a, b)
        for a, b in pairwise(sizes):
            facts.hint(a, b)
        candidates = [shape[index] for shape in checked[:1] or shapes]
        result.append(candidates[0] if len(set(candidates)) == 1 else None)
    return Inferred(
        node[0].dtype,
        result,
        lambda: np.concatenate([_content(node, i) for i in range(len(node.inputs))], axis),
    )


@infers("Split")
def split(node: Node) -> list[Inferred]:
    shape = shape_of(node)
    axis, count = normal_axis(node.attributes.get("axis", 0), len(shape)), len(node.outputs)
    sizes = node.sizes("split", 1)
    if sizes is None:
        part = node.graph.facts.quotient(shape[axis] + (count - 1), count, exact=False)
        sizes = (part,) * (count - 1) + (shape[axis] - part * (count - 1),)
    return [Inferred(node[0].dtype, (*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]


@infers("Slice")
def slice_(node: Node) -> Inferred:
    taken = cuts(node)

    def content() -> Array:
        if 0 in shape:
            return np.zeros(0)
        result = _content(node)
        for axis, cut in taken.items():
            if cut.start is None or cut.length is None:
                raise Unknown
            result = result.take(static(cut.start) + cut.step * np.arange(static(cut.length)), axis)
        return result

    shape = [taken[i].length if i in taken else size for i, size in enumerate(shape_of(node))]
    return Inferred(node[0].dtype, shape, content)


@infers("Gather")
def gather(node: Node) -> Inferred:
    shape = shape_of(node)
    axis = normal_axis(node.attributes.get("axis", 0), len(shape))

    def content() -> Any:
        if node[1].constant is None:
            raise Unknown
        return _content(node).take(node[1].constant, axis)

    return Inferred(node[0].dtype, (*shape[:axis], *shape_of(node, 1), *shape[axis + 1 :]), content)


@infers("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum")
def reduction(node: Node) -> Inferred:
    shape, axes = shape_of(node), node.integers("axes", 1)
    if not axes and (node.attributes.get("noop_with_empty_axes") or "keep_dims" in node.attributes):
        raise Unknown
    gone = {normal_axis(axis, len(shape)) for axis in axes or range(len(shape))}
    facts, keeps = node.graph.facts, node.attributes.get("keepdims", 1)
    combine: dict[str, Callable[[Size, Size], Size]] = {
        "ReduceMax": facts.maximum,
        "ReduceMin": facts.minimum,
        "ReduceProd": operator.mul,
        "ReduceSum": operator.add,
    }

    def content() -> Size:
        sizes = node.graph.elements(node[0])  # only one result is computed, so others do not fit
        return reduce(combine[node.op], sizes) if sizes or node.op != "ReduceProd" else 1

    sizes = [1 if i in gone else n for i, n in enumerate(shape) if keeps or i not in gone]
    return Inferred(node[0].dtype, sizes, content)


@infers("Pad")
def pad(node: Node) -> Inferred:
    shape, pads = shape_of(node), node.sizes("pads", 1)
    if pads is None or node.optional(3):
        raise Unknown
    return Inferred(
        node[0].dtype, [n + pads[i] + pads[i + len(shape)] for i, n in enumerate(shape)]
    )


@infers(*PRODUCTS)
def matrix_product(node: Node) -> Inferred:
    found, facts = contraction(node), node.graph.facts
    sizes: dict[str, Size] = {}
    for operand, labels in zip(found.operands, found.labels, strict=True):
        for label, size in zip(labels, node.graph.shape(operand), strict=True):
            if label in sizes and label in found.summed and node.op != "Einsum":
                facts.require_equal(sizes[label], size)
            sizes[label] = facts.broadcast(sizes.get(label, 1), size)
    dtype = node[1].dtype if node[0].dtype is None else node[0].dtype
    return Inferred(dtype, [sizes[label] for label in found.result])


@infers("Conv")
def convolution(node: Node) -> Inferred:
    (batch, channels, *sizes), (filters, depth, *kernel) = shape_of(node), shape_of(node, 1)
    facts, count, get = node.graph.facts, len(sizes), node.attributes.get
    if get("auto_pad", "NOTSET") != "NOTSET":
        raise Unknown
    facts.require_equal(channels, depth * get("group", 1))
    pads, shape = get("pads", [0] * 2 * count), [batch, filters]
    for i, size in enumerate(sizes):
        stride, dilation = get("strides", [1] * count)[i], get("dilations", [1] * count)[i]
        reach = size + pads[i] + pads[i + count] - (kernel[i] - 1) * dilation - 1
        shape.append(facts.quotient(reach + stride, stride, exact=False))
    return Inferred(node[0].dtype, shape)


def small(shape: Shape | None) -> bool:
    count = None if shape is None else product(shape)
    return isinstance(count, int) and count <= SMALL
