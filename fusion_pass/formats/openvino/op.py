"""FusionPassSDPA, our op in OpenVINO IR, as a stored format. docs/op.md is the specification.

Every attribute is a string, as IR keeps only six decimals of a float.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from fusion_pass.errors import ModelError
from fusion_pass.formats.onnx.op import TERM_INPUTS, input_names
from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.package import OvModel, OvNode, Port, ov
from fusion_pass.formats.openvino.types import dimensions
from fusion_pass.formats.openvino.walk import all_nodes, bodies, redirect
from fusion_pass.op.attention import MAX_TERMS, Action, Attention, Layout, Operand, Precision, Term
from fusion_pass.op.precision import BOUNDS

VERSION = "1"
_NAMES = (
    *("op_version", "inputs", "layouts", "scale", "softcap"),
    *("terms", "nan_guard", "softmax_precision"),
)
_LAYOUT = re.compile(r"([bhs]{3}d)(?::([1-9]\d*))?")

Sizes = Sequence[int | None]


class FusionPassSDPA(ov.Op):  # type: ignore[misc]
    """OpenVINO takes the op's type from the name of this class."""

    def __init__(self, ports: Sequence[Port] | None = None, /, **attributes: str) -> None:
        self.stored = dict.fromkeys(_NAMES, "") | attributes
        super().__init__(self, ports and list(ports))

    @classmethod
    def of(cls, attention: Attention[Port]) -> FusionPassSDPA:
        return cls([x for x in attention.tensors if x is not None], **encode(attention))

    @property
    def attention(self) -> Attention[Port]:
        try:
            return _decode(self.stored, self.input_values())
        except (ValueError, KeyError) as error:
            raise ModelError(f"a FusionPassSDPA op is malformed: {error}") from error

    def validate_and_infer_types(self) -> None:
        attention = self.attention
        sizes = [*output_sizes(attention.map(dimensions))]
        if heads := attention.output.merged_heads:
            sizes[2:] = [None if sizes[3] is None else heads * sizes[3]]
        self.set_output_type(0, self.get_input_element_type(0), partial_shape(sizes))

    def clone_with_new_inputs(self, inputs: Sequence[Port]) -> FusionPassSDPA:
        return FusionPassSDPA(inputs, **self.stored)

    def visit_attributes(self, visitor: Any) -> bool:
        visitor.on_attributes(self.stored)
        return True


def fused_ops(model: OvModel) -> Iterator[OvNode]:
    return (node for node in all_nodes(model) if isinstance(node, FusionPassSDPA))


def set_precisions(model: OvModel, modes: Mapping[str, str]) -> None:
    for node in fused_ops(model):
        mode = modes.get(node.get_friendly_name(), node.stored["softmax_precision"])
        node.stored["softmax_precision"] = mode


def expand(model: OvModel, spell: Callable[[Builder, Attention[Port]], Port]) -> None:
    """Puts what `spell` builds in the place of each op."""

    def visit(body: OvModel, build: Builder) -> None:
        for node in body.get_ordered_ops():
            for inner in bodies(node):
                visit(inner, build.another())
            if isinstance(node, FusionPassSDPA):
                redirect(node.output(0), spell(build, node.attention))
                node.set_arguments([])  # it is never freed, and would keep the weights alive

    visit(model, Builder(node.get_friendly_name() for node in all_nodes(model)))
    model.validate_nodes_and_infer_types()


def partial_shape(sizes: Sizes) -> Any:
    return ov.PartialShape([-1 if size is None else size for size in sizes])


def logical_sizes(operand: Operand[Any]) -> Sizes:
    """Batch, heads, sequence and features, given an operand that holds its stored sizes."""
    sizes, heads = list(operand.tensor or [None] * 4), operand.layout.merged_heads
    if heads:
        sizes[2:] = [heads, None if sizes[-1] is None else sizes[-1] // heads]
    if len(sizes) != 4:
        raise ModelError("a FusionPassSDPA op has an operand of the wrong rank")
    return [sizes[axis] for axis in operand.layout.to_logical]


def output_sizes(attention: Attention[Any], *, padded: bool = False) -> Sizes:
    """In the stored order, with four axes. If `padded`, the inputs' rows need not agree."""
    query, key, value = map(logical_sizes, (attention.query, attention.key, attention.value))
    extras = [(*[1] * 4, *sizes)[-4:] for sizes in attention.extras]
    rows = [sizes[2] for sizes in (query, *extras)]
    if padded:
        rows = [None if None in rows else max(cast(list[int], rows))]
    batch = _broadcast([sizes[0] for sizes in (query, key, value, *extras)])
    size = {"b": batch, "h": query[1], "s": _broadcast(rows), "d": value[3]}
    return [size[axis] for axis in attention.output.order]


def _broadcast(sizes: Sizes) -> int | None:
    known = set(sizes) - {None, 1}
    if len(known) > 1:
        raise ModelError("the inputs of a FusionPassSDPA op do not broadcast together")
    return known.pop() if known else None if None in sizes else 1


def encode(attention: Attention[Any]) -> dict[str, str]:
    names = zip(input_names(len(attention.terms)), attention.tensors, strict=True)
    layouts = (x.order + f":{x.merged_heads}" * bool(x.merged_heads) for x in attention.layouts)
    return {
        "op_version": VERSION,
        "inputs": " ".join(name for name, tensor in names if tensor is not None),
        "layouts": " ".join(layouts),
        "scale": repr(float(attention.scale)),
        "softcap": repr(float(attention.softcap)),
        "terms": " ".join(map(_encode_term, attention.terms)),
        "nan_guard": str(int(attention.nan_guard)),
        "softmax_precision": attention.precision,
    }


def _encode_term(term: Term[Port]) -> str:
    bounds = ("" if bound is None else bound for bound in (term.left, term.right))
    flags = int(term.from_end), int(term.absolute)
    return ",".join(map(str, (term.action.name.lower(), *bounds, *flags, float(term.fill))))


def _decode(stored: Mapping[str, str], inputs: Sequence[Port]) -> Attention[Port]:
    if stored["op_version"] != VERSION:
        raise ModelError("the model was fused by a newer release of fusion-pass")
    ports = dict(zip(stored["inputs"].split(), inputs, strict=True))
    query, key, value, output = map(_decode_layout, stored["layouts"].split())
    terms = [
        _decode_term(text, *(ports.get(f"{name}{n}") for name in TERM_INPUTS))
        for n, text in enumerate(stored["terms"].split())
    ]
    scale, softcap = float(stored["scale"]), float(stored["softcap"])
    if len(terms) > MAX_TERMS or not ports.keys() <= set(input_names(len(terms))):
        raise ValueError("its inputs do not fit its terms")
    if stored["softmax_precision"] not in BOUNDS or softcap < 0 or math.isnan(scale * softcap):
        raise ValueError("its precision, scale or cap is invalid")
    return Attention(
        Operand(ports["query"], query),
        Operand(ports["key"], key),
        Operand(ports["value"], value),
        output,
        scale,
        ports.get("scales"),
        softcap,
        tuple(terms),
        ports.get("sinks"),
        bool(int(stored["nan_guard"])),
        cast(Precision, stored["softmax_precision"]),
    )


def _decode_layout(text: str) -> Layout:
    found = _LAYOUT.fullmatch(text)
    if not found or len(set(found[1])) != 4 or (found[2] and found[1][2] != "h"):
        raise ValueError("a layout is invalid")
    return Layout(found[1], int(found[2] or 0))


def _decode_term(text: str, bias: Port, mask: Port, slopes: Port, offset: Port) -> Term[Port]:
    action, left, right, from_end, absolute, fill = text.split(",")
    if math.isnan(float(fill)):
        raise ValueError("a fill is NaN")
    return Term(
        bias,
        mask,
        slopes,
        offset,
        left=int(left) if left else None,
        right=int(right) if right else None,
        from_end=bool(int(from_end)),
        absolute=bool(int(absolute)),
        action=Action[action.upper()],
        fill=float(fill),
    )
