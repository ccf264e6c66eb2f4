"""Version 2 of the op's attributes, which are the same strings in ONNX and in IR.

docs/op.md is the specification, and kernels/binding/attributes.cpp the other reader. Whatever is
not at its default is stored under its own name, and a reader refuses a name that it does not know.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from fusion_pass.op.attention import (
    MAX_INDEXED,
    MAX_TERMS,
    Action,
    Attention,
    Layout,
    Operand,
    Term,
)
from fusion_pass.op.features import settings
from fusion_pass.op.precision import BOUNDS
from fusion_pass.op.schema import SCHEMA

T = TypeVar("T")

VERSION = 2
NAMES = ("inputs", "outputs", "layouts", "settings", "terms", "softmax_precision")
UNUSED = "-"  # in `inputs`: a placeholder, which the op does not read
NEWER = "the model was fused by a newer release of fusion-pass"
_OWN_PLACES = {"order", "action", "terms", "precision", "cache"}  # not stored as pairs


def encode(attention: Attention[Any]) -> dict[str, str]:
    """The attributes. A causal mask in `terms` is "add,right=0,fill=-inf", for example."""
    return {
        "inputs": " ".join(attention.inputs),
        "outputs": " ".join(attention.outputs),
        "layouts": " ".join(_pairs(x, x.order) for x in attention.layouts),
        "settings": _pairs(attention),
        "terms": " ".join(_pairs(x, x.action.name.lower()) for x in attention.terms),
        "softmax_precision": attention.precision,
    }


def decode(stored: Mapping[str, str], inputs: Sequence[T]) -> Attention[T]:
    """The inverse of `encode`. Raises ValueError, which names what is malformed or unknown."""
    names = stored["inputs"].split()
    if len(names) != len(inputs):
        raise ValueError("its inputs do not fit their names")
    tensors = {name: x for name, x in zip(names, inputs, strict=True) if name != UNUSED}
    query, key, value, output, *cache = map(_layout, stored["layouts"].split())
    attention: Attention[Any] = Attention(
        Operand(None, query),
        Operand(None, key),
        Operand(None, value),
        output,
        cache=cache[0] if cache else Layout(),
        terms=tuple(map(_term, stored["terms"].split())),
        precision=stored["softmax_precision"],  # type: ignore[arg-type]
        **_numbers(Attention, filter(None, stored["settings"].split(","))),
    ).with_inputs(tensors)
    if misfits := tensors.keys() ^ attention.inputs.keys():
        raise ValueError(f'its input "{min(misfits)}" is missing, or unknown to this release')
    if stored["outputs"].split() != attention.outputs or len(cache) != attention.has_cache:
        raise ValueError("its outputs or its layouts do not fit its inputs")
    pairs = ("past_key", "past_value"), ("cos", "sin"), ("key_scales", "value_scales")
    if any((a in tensors) != (b in tensors) for a, b in pairs):
        raise ValueError("it has only one of a pair of inputs")
    if attention.has_cache and "slots" in tensors:
        raise ValueError("it has both a cache and packed tokens")
    if attention.rotated % 2 or (attention.rotated > 0) != ("cos" in tensors):
        raise ValueError("its rotation is invalid")
    if attention.precision not in BOUNDS or attention.softcap < 0:
        raise ValueError("its precision or its cap is invalid")
    if len(attention.terms) > MAX_TERMS or sum(x.is_indexed for x in attention.terms) > MAX_INDEXED:
        raise ValueError("it has too many terms")
    if not all(map(_is_complete, attention.terms)):
        raise ValueError("the inputs of one of its terms do not fit together")
    return attention


def _is_complete(x: Term[Any]) -> bool:
    names = settings(x).keys()
    tables, indices = names & {"gains", "keeps"}, names & {"row_index", "key_index", "regions"}
    return (
        (len(tables) == 1 and "row_index" in indices if tables else not indices)
        and ("labels" in names) == bool(names & {"least", "most"})
        and not (x.action is Action.ZERO and names & {"bias", "gains", "slopes", "fill"})
    )


def _pairs(holder: object, *first: str) -> str:
    own = {k: x for k, x in settings(holder).items() if k not in _OWN_PLACES and k not in SCHEMA}
    texts = (f"{k}={float(x) if isinstance(x, float) else int(x)}" for k, x in own.items())
    return ",".join([*first, *texts])


def _numbers(holder: type, pairs: Iterable[str]) -> dict[str, Any]:
    defaults: dict[str, Any] = {x.name: x.default for x in fields(holder)}
    found: dict[str, Any] = {}
    for name, _, text in (pair.partition("=") for pair in pairs):
        if name not in defaults or name in _OWN_PLACES or name in SCHEMA:
            raise ValueError(f'its setting "{name}" is unknown to this release')
        kind = int if defaults[name] is None else type(defaults[name])
        found[name] = float(text) if kind is float else kind(int(text))
        if math.isnan(found[name]):
            raise ValueError(f"its {name} is NaN")
    return found


def _layout(text: str) -> Layout:
    order, *pairs = text.split(",")
    layout = Layout(order, **_numbers(Layout, pairs))
    is_order = re.fullmatch("[bhs]{3}d", order) and len(set(order)) == 4
    is_inside = 0 <= layout.first_head <= layout.first_head + layout.heads <= layout.merged_heads
    if not is_order or not is_inside or (layout.merged_heads and order[2] != "h"):
        raise ValueError("a layout is invalid")
    return layout


def _term(text: str) -> Term[Any]:
    action, *pairs = text.split(",")
    if action.upper() not in Action.__members__:
        raise ValueError(f'the action "{action}" is unknown to this release')
    return Term(action=Action[action.upper()], **_numbers(Term, pairs))


def from_version_1(
    inputs: str, layouts: Sequence[tuple[str, Any]], terms: Iterable[Sequence[Any]], **numbers: Any
) -> dict[str, str]:
    """The attributes of version 2, but for the precision, from the parts of a version 1 op.

    A layout is its order and its merged heads. A term is its action, left and right bound (or an
    empty string), from_end, absolute and fill.
    """
    columns = ("left", "right", "from_end", "absolute", "fill")
    rows = (
        [action, *(f"{k}={x}" for k, x in zip(columns, rest, strict=True) if x != "")]
        for action, *rest in terms
    )
    return {
        "inputs": inputs,
        "outputs": "output",
        "layouts": " ".join(f"{order},merged_heads={heads or 0}" for order, heads in layouts),
        "settings": ",".join(f"{name}={x}" for name, x in numbers.items()),
        "terms": " ".join(",".join(row) for row in rows),
    }
