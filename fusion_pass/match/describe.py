"""Puts a matched attention into a few words, for the report."""

from __future__ import annotations

from collections.abc import Container, Iterator
from functools import partial

from fusion_pass.graph.elementwise import ELEMENTWISE
from fusion_pass.graph.recipes.expressions import KEY, equals, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size, divide
from fusion_pass.graph.view import Graph, Value
from fusion_pass.match.layouts.axes import RESHAPES
from fusion_pass.match.site import Site
from fusion_pass.op.attention import Action, Operand, Term

_PLAIN = RESHAPES | ELEMENTWISE.keys() | {"Expand", "Slice", "Transpose"}


def describe(site: Site) -> str:
    attention = site.attention
    heads, depth = _heads_and_features(attention.query)
    kv_heads, _ = _heads_and_features(attention.key)
    _, width = _heads_and_features(attention.value)
    parts = [f"{heads} head{'s' * (heads != '1')} of {depth}"]
    parts += [f"{kv_heads} KV head{'s' * (kv_heads != '1')}"] * (kv_heads not in (heads, "?"))
    parts += [f"values of {width}"] * (width != depth)
    parts += ["run-time scale"] * (attention.scales is not None)
    parts += [f"soft cap {attention.softcap:g}"] * bool(attention.softcap)
    parts += dict.fromkeys(
        word for term in attention.terms for word in _words(term, site.dense_tensors)
    )
    parts += ["sinks"] * (attention.sinks is not None)
    parts += ["rotary"] * bool(attention.rotated)
    if past := attention.past_key:
        parts += ["cache" if past.dtype == attention.query.tensor.dtype else f"{past.dtype} cache"]
    return ", ".join(parts)


def _heads_and_features(operand: Operand[Recipe]) -> tuple[str, str]:
    _, heads, _, features = operand.layout.logical(operand.tensor.shape, divide)
    return _text(heads), _text(features)


def _text(size: Size | None) -> str:
    return str(size) if isinstance(size, int) else "?"


def _words(term: Term[Recipe], dense: Container[Recipe]) -> Iterator[str]:
    if term.action is Action.FLOOR:
        yield "floor"
    if term.action is Action.ZERO:
        yield "mask after the softmax"
        return
    if term.regions:
        yield "band with exceptions"
    elif term.right == 0:
        yield "causal"
    if term.left is not None and term.right is not None and not term.regions:
        yield f"window {term.left + term.right + 1}"
    elif (term.left is not None or term.right) and not term.regions:
        yield "band"
    if term.slopes is not None:
        yield "ALiBi"
    if term.labels:
        yield "segments" if term.labels.shape else "query mask"
    if term.table and not term.regions:
        yield "bias table" if term.gains else "mask table"
    for tensor, noun in ((term.mask, "mask"), (term.bias, "bias")):
        if tensor is None or tensor.op == "SameLength":
            continue
        if tensor in dense:
            yield f"dense {noun}"
        elif varies(tensor, KEY):
            yield f"key {noun}"
        elif not (tensor.op == "Expand" and equals(tensor.inputs[0], 0)):
            yield f"row {noun}"


def dense_notes(site: Site) -> list[str]:
    """Names each tensor of Sq × Sk that the op reads, and says why it does."""
    graph = site.anchor.graph
    found = []
    for tensor in site.dense_tensors:
        largest = max(tensor.values(), key=partial(_axes, graph), default=None)
        name = f'"{largest.name}"' if largest else "a mask"
        found.append(f"{name} grows as Sq × Sk, since {_why_dense(graph, largest)}")
    return found


def _axes(graph: Graph, value: Value) -> int:
    """How many long axes it has, beside a batch."""
    return sum(size != 1 for size in graph.facts.resolve_all(value.shape or ())[-2:])


def _why_dense(graph: Graph, value: Value | None) -> str:
    """By the first node back that does more than combine or move such tensors."""
    while value and (node := value.producer) and node.op in _PLAIN:
        value = next((x for x in node.operands if _axes(graph, x) > 1), None)
    if value is None:
        return "it combines the query and the key in a way that the op has no form for"
    if value.load:
        return f'"{value.name}" is stored whole'
    return f"it comes from {value.producer}" if value.producer else f'"{value.name}" is an input'
