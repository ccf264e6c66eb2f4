"""Which features of the op an attention uses, so that nothing takes one that it does not know.

A feature is a field of the description that is not at its default, a term's action or a tensor's
type. So a new field is refused by every target and back end until it is listed. A precision mode is
none: it only bounds the error, so any back end may compute more precisely.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from fusion_pass.errors import ModelError
from fusion_pass.op.attention import STEP_FIELDS, Attention, Term

# Attention with no mask, in any layout, type and mode.
PLAIN = frozenset(
    {"query", "key", "value", "output", "order", "merged_heads", "scale"}
    | {"float32", "float16", "bfloat16"}
)
# All that version 1 of the op had. This set never grows.
VERSION_1 = PLAIN | frozenset(
    {"scales", "softcap", "sinks", "nan_guard", "terms", "add", "replace", "floor", "fill"}
    | {"bias", "mask", "slopes", "absolute", "left", "right", "offset", "from_end", "bool", "int64"}
)
# Terms that would otherwise be Sq × Sk tensors, and a mask after the softmax.
INDEXED = frozenset(
    {"labels", "least", "most", "gains", "keeps", "row_index", "key_index", "regions"}
)
TERMS = VERSION_1 | INDEXED | {"zero"}
# What op/step.py does before the attention.
STEP = STEP_FIELDS | {"first_head", "heads", "int8", "int32"}


def settings(holder: Any) -> dict[str, Any]:
    """The fields of an attention, a term or a layout that are not at their defaults."""
    found = {}
    for field in fields(holder):
        value = getattr(holder, field.name)
        if value is not None and (field.default is None or value != field.default):
            found[field.name] = value
    return found


def term_features(term: Term[Any]) -> set[str]:
    return settings(term).keys() - {"action"} | {term.action.name.lower()}


def features(attention: Attention[Any]) -> set[str]:
    found = settings(attention).keys() - {"precision"}
    found.update(*map(term_features, attention.terms), *map(settings, attention.layouts))
    return found | {x.dtype.name for x in attention.inputs.values() if hasattr(x, "dtype")}


def refusal(attention: Attention[Any], accepted: Collection[str], taker: str) -> str | None:
    """Why `taker`, such as "the CUDA kernel", cannot take the attention, if it cannot."""
    unknown = sorted(x for x in features(attention) if x not in accepted)
    return f"{taker} does not take its {', '.join(unknown)}" if unknown else None


def require(attention: Attention[Any], accepted: Collection[str], taker: str) -> None:
    if reason := refusal(attention, accepted, taker):
        raise ModelError(f"a fused op cannot run: {reason}")
