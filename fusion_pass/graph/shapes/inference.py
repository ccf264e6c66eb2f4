"""Gives every value in a view its type, its symbolic shape and, if it is small, its content.

The libraries that do this guess where two symbolic axes broadcast, and lose the ranks of most
TorchScript exports. A fuser needs proofs, so the rules are our own; see facts.py.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest

import numpy as np

from fusion_pass.graph.shapes.facts import Facts, vanishes_with
from fusion_pass.graph.shapes.rules import RULES, Inferred, small
from fusion_pass.graph.shapes.sizes import Size, product, sources, symbols_in, terms_of
from fusion_pass.graph.view import Graph, Node, Unknown, Value, normal_axis, static

Fallback = Callable[[Node], list[Inferred]]  # the format's own inference, for other ops

# What a rule may raise on a malformed node. The runtime will report that node better than we can.
UNDECIDED = (Unknown, LookupError, ValueError, TypeError, OverflowError, AttributeError)


def infer(graph: Graph, fallback: Fallback) -> None:
    for value in graph.inputs:
        if value.declared is not None:
            value.shape = tuple(
                size if isinstance(size, int) else graph.facts.axis(value, axis, size or "")
                for axis, size in enumerate(value.declared)
            )
        _name_elements(graph, value)
    _infer_nodes(graph, fallback)


def _infer_nodes(graph: Graph, fallback: Fallback) -> None:
    for node in graph.nodes:
        results = _control_flow(node, fallback) if node.subgraphs else _plain(node, fallback)
        for value, result in zip_longest(node.outputs, results[: len(node.outputs)]):
            if value.load is None:
                _record(graph, value, result or Inferred(None, None))


def _plain(node: Node, fallback: Fallback) -> list[Inferred]:
    if node.op in RULES:
        with suppress(*UNDECIDED):
            result = RULES[node.op](node)
            return result if isinstance(result, list) else [result]
    return [] if node.op == "Constant" else fallback(node)


def _control_flow(node: Node, fallback: Fallback) -> list[Inferred]:
    for body in node.subgraphs:
        body.facts = Facts(node.graph.facts)
        for index, value in enumerate(body.inputs):
            _record(body, value, _body_input(node, index))
        _infer_nodes(body, fallback)
    if node.op == "Loop":
        carried = node.subgraphs[0].outputs[1 : len(node.inputs) - 1]
        return [_either(node, *pair) for pair in zip(node.inputs[2:], carried, strict=False)]
    if node.op == "If" and len(node.subgraphs) == 2:
        if node.operands and (condition := node[0].number) is not None:
            taken = node.subgraphs[0 if condition else 1]
            return [Inferred(v.dtype, _outside(node, v)) for v in taken.outputs]
        return [
            _either(node, *pair) for pair in zip(*(b.outputs for b in node.subgraphs), strict=False)
        ]
    return []


def _body_input(node: Node, index: int) -> Inferred:
    """A carried value may change its sizes at each iteration, whatever the body declares."""
    given = node.optional(index)
    if node.op == "Loop" and index < 2:
        return Inferred(None, None)  # the counter and the condition
    if node.op not in ("Loop", "Scan") or given is None or given.shape is None:
        return Inferred(None, None)
    scanned = index - (len(node.inputs) - node.attributes.get("num_scan_inputs", 0))
    if scanned < 0:
        return Inferred(given.dtype, [None] * len(given.shape))
    axis = [*node.attributes.get("scan_input_axes", ()), *[0] * (scanned + 1)][scanned]
    rank = len(given.shape)
    return Inferred(given.dtype, [n for i, n in enumerate(given.shape) if i != axis % rank])


def _outside(node: Node, value: Value | None) -> list[Size | None] | None:
    """A shape, without the sizes that can be computed only inside one of the node's subgraphs."""
    if value is None or value.shape is None:
        return None
    inner = {v for body in node.subgraphs for v in body.inputs}
    inner |= {v for body in node.subgraphs for n in body.all_nodes() for v in n.outputs}
    return [None if sources(size) & inner else size for size in value.shape]


def _either(node: Node, one: Value | None, other: Value) -> Inferred:
    a, b = _outside(node, one), _outside(node, other)
    if a is None or b is None or len(a) != len(b):
        return Inferred(other.dtype, None)
    return Inferred(other.dtype, [x if x == y else None for x, y in zip(a, b, strict=True)])


def _record(graph: Graph, value: Value, result: Inferred) -> None:
    if result.dtype is not None and not value.is_declared_right:
        value.dtype = result.dtype
    shape = result.shape
    if shape is None and value.declared is not None:
        shape = [None] * len(value.declared)  # declared sizes are often stale; ranks are not
    if shape is None:
        return
    if value.is_declared_right and value.declared is not None:
        shape = _with_declared(graph, shape, value.declared)
    value.shape = graph.facts.resolve_all(
        size if size is not None and _tractable(size) else graph.facts.axis(value, axis)
        for axis, size in enumerate(shape)
    )
    if result.content and value.dtype is not None and small(value.shape):
        with suppress(*UNDECIDED):
            content = np.asarray(result.content()).reshape(tuple(map(static, value.shape)))
            if content.dtype != object or all(isinstance(x, int) for x in content.flat):
                value.content = content.astype(value.dtype)
            elif all(map(_tractable, content.flat)):
                value.content = content
    _name_elements(graph, value)


def _with_declared(
    graph: Graph, shape: Sequence[Size | None], declared: Sequence[int | str | None]
) -> list[Size | None]:
    if len(shape) != len(declared):
        shape = [None] * len(declared)
    for size, fixed in zip(shape, declared, strict=True):
        if isinstance(fixed, int) and size is not None:
            graph.facts.require_equal(size, fixed)
    return [n if isinstance(n, int) else size for size, n in zip(shape, declared, strict=True)]


def _name_elements(graph: Graph, value: Value) -> None:
    """Gives symbols to a short list of integers, which may well be a shape or a length."""
    is_list = value.shape is not None and len(value.shape) <= 1 and small(value.shape)
    if value.content is None and is_list and value.dtype is not None and value.dtype.kind == "i":
        content = np.empty(tuple(map(static, value.shape or ())), object)
        for index in range(content.size):
            content.flat[index] = graph.facts.element(value, index)
        value.content = content


def _tractable(size: Size) -> bool:
    """Expressions can double at each node; one that grows too large becomes a new symbol."""
    if isinstance(size, int):
        return abs(size) < 2**63
    terms = terms_of(size)
    plain = all(len(monomial) <= 8 and abs(c) < 2**63 for monomial, c in terms)
    return plain and len(terms) <= 16 and all(symbol.depth <= 8 for symbol in symbols_in(size))


def assume_attention_runs(graph: Graph) -> None:
    """Learns what holds in every run but those in which all of a graph's attention is empty.

    A Concat has the other sizes of an input that is not empty. The new keys that are joined to a
    cache are such an input, if without them no Softmax would have anything to compute.
    """
    for node in graph.nodes:
        for body in node.subgraphs:
            assume_attention_runs(body)
    facts = graph.facts
    anchors = [x for x in graph.all_nodes() if x.op.endswith(("Softmax", "Attention"))]
    if any(not x.operands or x.operands[0].shape is None for x in anchors):
        return
    counts = {product(graph.shape(x.operands[0])) for x in anchors}
    for node in graph.nodes:
        if not node.attributes.get("skips_empty"):
            continue
        with suppress(Unknown):
            joined = graph.shape(node.output)
            axis = normal_axis(node.attributes["axis"], len(joined))
            for shape in map(graph.shape, node.operands):
                if len(shape) == len(joined) and all(vanishes_with(n, shape[axis]) for n in counts):
                    for index in set(range(len(shape))) - {axis}:
                        facts.require_equal(joined[index], shape[index])
