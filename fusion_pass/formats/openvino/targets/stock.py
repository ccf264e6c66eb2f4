"""The `openvino` target: the stock ScaledDotProductAttention, with one additive mask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.editor import Editor
from fusion_pass.formats.openvino.layouts import plain_operands, stored, with_four_axes
from fusion_pass.formats.openvino.package import Port
from fusion_pass.formats.openvino.targets.pinning import pinned_op
from fusion_pass.formats.openvino.types import dimensions
from fusion_pass.graph.kinds import comes_from_state
from fusion_pass.graph.recipes.expressions import Algebra, is_quadratic
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Size
from fusion_pass.graph.view import FLOAT32
from fusion_pass.lower.additive import ADDITIVE, cannot_be_added, wants_zeros
from fusion_pass.match.site import Site
from fusion_pass.op.attention import Attention, Term
from fusion_pass.op.decomposition import LOWEST, lower_bound, number, with_terms
from fusion_pass.op.features import refusal

_OP = "ScaledDotProductAttention"
_INSTEAD = "the target openvino-gpu can fuse it"


def reads_stored_cache(site: Site) -> bool:
    op = site.attention
    tensors = filter(None, (op.key.tensor, op.value.tensor, op.past_key, op.past_value))
    return any(comes_from_state(value) for x in tensors for value in x.values())


def obstacle(site: Site) -> str | None:
    """Why this target cannot take a site, if it cannot."""
    attention = site.attention
    if site.anchor.kind == _OP and reads_stored_cache(site):
        return (
            "it is the stock op already, over a stored cache, and OpenVINO GenAI needs its mask "
            "spelled as it is to turn it into paged attention"
        )
    if attention.softcap:
        return f"OpenVINO's stock op has no soft cap; {_INSTEAD}"
    if unknown := refusal(attention, ADDITIVE, "the target openvino"):
        return unknown
    if what := cannot_be_added(attention.terms):
        return f"{what}, and OpenVINO's stock op can only add; {_INSTEAD}"
    return None


def lower(editor: Editor, site: Site) -> None:
    """Adds the op beside the nodes that it is to replace. It computes in float32."""
    writer, build = editor.writer(site.anchor), editor.builder(site.anchor)
    attention = _scaled_early(build, site.attention.map(writer.write))
    query, key, value = plain_operands(build, attention)
    if reads_stored_cache(site):
        # GenAI's paged attention would drop our mask. It does not match across a Convert, so
        # it fails as it did on the source, and GenAI runs the model as it is.
        key, value = (build("Convert", x, destination_type="f32") for x in (key, value))
    own_rows, keys, rows = _lengths(site)
    if attention.scales is not None:
        query = build("Mul", query, build.cast(attention.scales, FLOAT32))
    if own_rows != rows:
        query = build("Expand", query, writer.sizes([rows, 1]))

    causal = rows == keys and _is_plainly_causal(site.attention.terms)
    terms, algebra = () if causal else site.attention.terms, Algebra(site.anchor.graph.facts)
    mask = writer.write(with_terms(algebra, number(0), terms, rows, keys))
    zero = build.constant(0, FLOAT32)
    if not causal and not isinstance(keys, int) and (dimensions(mask) or [1])[-1] == 1:
        # Unless a mask spans the keys, the CPU plugin goes wrong once it has run on a single key.
        mask = build("Expand", mask, writer.sizes([keys]))
    mask, dead = mask if mask == zero else with_four_axes(build, mask), None
    if lower_bound(terms) < LOWEST:
        # The op gives NaN for a row of -inf, which then spreads to the real tokens.
        lowest = build.constant(LOWEST, FLOAT32)
        # A ReduceMax would not do: on the CPU it never gives less than the lowest finite number.
        dead = build.with_axes("ReduceLogicalAnd", build("Less", mask, lowest), [3])
        mask = build("Where", dead, zero, mask)
    inputs = [query, key, value, mask, build.constant(attention.scale, FLOAT32)]
    if attention.sinks is not None:
        sinks = with_four_axes(build, build.cast(attention.sinks, FLOAT32))
        inputs.append(
            build("Expand", sinks, build.join(build.size(query, 1), build.constant([1, 1])))
        )
    if attention.precision == "fp32":
        output = build.named(pinned_op(inputs, causal=causal), _OP)
    else:
        output = build(_OP, *inputs, causal=causal)
    writer.bind(site.result, _finished(build, site, output, dead))


def _finished(build: Builder, site: Site, output: Port, dead: Port | None) -> Port:
    """With zeros where the source has them, and in the source's type and layout."""
    attention = site.attention
    zeroes = wants_zeros(attention.terms, safe=site.safe)  # if not, the row attends to every key
    blanks = [dead] if dead is not None and zeroes else []
    if attention.nan_guard:
        blanks.append(build("IsNaN", output))
    if blanks:
        # The CPU plugin crashes on two Selects in a row, and rejects a zero that the mask shares.
        zero = build.constant(np.zeros((1, 1, 1, 1)), FLOAT32)
        output = build("Where", reduce(partial(build, "Or"), blanks), zero, output)
    return stored(build, build.cast(output, site.result.dtype), attention.output)


def _scaled_early(build: Builder, attention: Attention[Port]) -> Attention[Port]:
    """A query that still has its heads merged comes from a projection, which the plugins scale
    for free. The CPU plugin would give the op's own scale a pass to itself."""
    query = attention.query
    if not query.layout.merged_heads or attention.scale == 1:
        return attention
    scaled = build(
        "Mul", build.cast(query.tensor, FLOAT32), build.constant(attention.scale, FLOAT32)
    )
    return replace(attention, query=replace(query, tensor=scaled), scale=1.0)


def _lengths(site: Site) -> tuple[Size, ...]:
    """Of the query, the key and the output."""
    attention = site.attention
    tensors = attention.query.tensor, attention.key.tensor, site.result
    layouts = attention.query.layout, attention.key.layout, attention.output
    return tuple(x.shape[y.order.index("s")] for x, y in zip(tensors, layouts, strict=True))


def _is_plainly_causal(terms: Sequence[Term[Recipe]]) -> bool:
    """The op's own flag makes it ignore its mask. It counts from the top left, unless the keys come
    from a variable, so it is only for square scores."""
    if len(terms) != 1 or not terms[0].hides:
        return False
    return terms[0] == Term(right=0, action=terms[0].action, fill=terms[0].fill)


def is_dense(site: Site) -> bool:
    """Whether the op gets a mask of Sq × Sk."""
    (_, keys, rows), terms = _lengths(site), site.attention.terms
    if rows == keys and _is_plainly_causal(terms):
        return False
    return is_quadratic(with_terms(Algebra(site.anchor.graph.facts), number(0), terms, rows, keys))
