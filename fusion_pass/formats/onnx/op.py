"""fusion_pass::SDPA as a stored format: its attributes, and the order of its inputs.

docs/op.md is the specification, and kernels/ort/attributes.cpp the other reader. Numbers that the
function body computes with are tensor attributes, as those alone become tensors in every opset.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fusion_pass.errors import ModelError
from fusion_pass.formats.onnx.proto import all_nodes, copy
from fusion_pass.graph.names import DOMAIN, OP_TYPE
from fusion_pass.graph.view import DType
from fusion_pass.op.attention import Action, Attention, Layout, Operand, Term

VERSION = 1
UNBOUNDED = 2**60

OPERANDS = ("query", "key", "value")
TERM_INPUTS = ("bias", "mask", "slopes", "offset")
TERM_COLUMNS = ("action", "left", "right", "from_end", "absolute")


def input_names(terms: int) -> list[str]:
    per_term = [f"{name}{index}" for index in range(terms) for name in TERM_INPUTS]
    return [*OPERANDS, "scales", "sinks", *per_term]


def attributes(attention: Attention[Any], dtype: DType) -> dict[str, Any]:
    layouts = attention.layouts[:3]
    rows = [
        [term.action, _bound(term.left), _bound(term.right), term.from_end, term.absolute]
        for term in attention.terms
    ]
    merged = [layout.merged_heads for layout in attention.layouts]
    return {
        **{f"{name}_axes": x.to_logical for name, x in zip(OPERANDS, layouts, strict=True)},
        "output_axes": attention.output.to_stored,
        "merged_heads": ir.tensor(np.array(merged, np.int64)),
        "element_type": int(ir.DataType.from_numpy(dtype)),
        "scale": float(attention.scale),
        "softcap": float(attention.softcap),
        "terms": ir.tensor(np.array(rows, np.int64).reshape(-1, len(TERM_COLUMNS))),
        "fills": ir.tensor(np.array([term.fill for term in attention.terms], np.float32)),
        "nan_guard": ir.tensor(np.array(attention.nan_guard, np.int64)),
        "softmax_precision": attention.precision,
    }


def _bound(bound: int | None) -> int:
    return UNBOUNDED if bound is None else bound


def described(node: onnx.NodeProto, proto: onnx.ModelProto) -> Attention[str]:
    """The inverse of `attributes`, with the names of the node's inputs for tensors."""
    if any(x.domain == DOMAIN and x.version != VERSION for x in proto.opset_import):
        raise ModelError("the model was fused by a newer release of fusion-pass")
    try:
        stored = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        heads, table, fills, guard = (
            onnx.numpy_helper.to_array(stored[name]).tolist()
            for name in ("merged_heads", "terms", "fills", "nan_guard")
        )
        given = (name or None for name in node.input)
        inputs = dict(zip(input_names(len(table)), given, strict=False))
        orders = ["".join("bhsd"[stored[f"{x}_axes"].index(i)] for i in range(4)) for x in OPERANDS]
        layouts = map(Layout, orders, heads)
        query, key, value = map(Operand, node.input[:3], layouts)
        terms = [
            Term(
                bias=inputs.get(f"bias{index}"),
                mask=inputs.get(f"mask{index}"),
                slopes=inputs.get(f"slopes{index}"),
                offset=inputs.get(f"offset{index}"),
                left=None if left == UNBOUNDED else left,
                right=None if right == UNBOUNDED else right,
                from_end=bool(from_end),
                absolute=bool(absolute),
                action=Action(action),
                fill=fills[index],
            )
            for index, (action, left, right, from_end, absolute) in enumerate(table)
        ]
        return Attention(
            *(query, key, value),
            output=Layout("".join("bhsd"[axis] for axis in stored["output_axes"]), heads[3]),
            scale=stored["scale"],
            scales=inputs.get("scales"),
            softcap=stored["softcap"],
            terms=tuple(terms),
            sinks=inputs.get("sinks"),
            nan_guard=bool(guard),
            precision=stored["softmax_precision"].decode(),
        )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f'the fused op "{node.name}" is malformed') from error


def precisions(proto: onnx.ModelProto) -> list[str]:
    """The mode of each fused op in a model."""
    return [attribute.s.decode(errors="replace") for _, attribute in _precision_attributes(proto)]


def with_precisions(proto: onnx.ModelProto, modes: Mapping[str, str]) -> onnx.ModelProto:
    """A copy in which the named ops have these modes."""
    proto = copy(proto)
    for name, attribute in _precision_attributes(proto):
        if name in modes:
            attribute.s = modes[name].encode()
    return proto


def _precision_attributes(proto: onnx.ModelProto) -> Iterator[tuple[str, onnx.AttributeProto]]:
    for node in all_nodes(proto):
        if (node.domain, node.op_type) == (DOMAIN, OP_TYPE):
            yield from ((node.name, a) for a in node.attribute if a.name == "softmax_precision")
