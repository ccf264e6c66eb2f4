"""Puts a matched attention into a few words, for the report."""

from __future__ import annotations

from collections.abc import Iterator

from fusion_pass.graph.recipes.expressions import KEY, equals, is_quadratic, varies
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size, divide
from fusion_pass.op.attention import Action, Attention, Operand, Term


def describe(attention: Attention[Recipe]) -> str:
    heads, depth = _heads_and_features(attention.query)
    kv_heads, _ = _heads_and_features(attention.key)
    _, width = _heads_and_features(attention.value)
    parts = [f"{heads} head{'s' * (heads != '1')} of {depth}"]
    parts += [f"{kv_heads} KV head{'s' * (kv_heads != '1')}"] * (kv_heads not in (heads, "?"))
    parts += [f"values of {width}"] * (width != depth)
    parts += ["run-time scale"] * (attention.scales is not None)
    parts += [f"soft cap {attention.softcap:g}"] * bool(attention.softcap)
    parts += dict.fromkeys(word for term in attention.terms for word in _words(term))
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


def _words(term: Term[Recipe]) -> Iterator[str]:
    if term.action is Action.FLOOR:
        yield "floor"
    if term.right == 0:
        yield "causal"
    if term.left is not None and term.right is not None:
        yield f"window {term.left + term.right + 1}"
    elif term.left is not None or term.right:
        yield "band"
    if term.slopes is not None:
        yield "ALiBi"
    for tensor, noun in ((term.mask, "mask"), (term.bias, "bias")):
        if tensor is None or tensor.op == "SameLength":
            continue
        if is_quadratic(tensor):
            yield f"dense {noun}"
        elif varies(tensor, KEY):
            yield f"key {noun}"
        elif not (tensor.op == "Expand" and equals(tensor.inputs[0], 0)):
            yield f"row {noun}"
