"""Says what each OpenVINO op is in the view, whose ops have ONNX's names and meanings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fusion_pass.formats.openvino.package import OvNode, ov
from fusion_pass.formats.openvino.types import dimensions, numpy_type
from fusion_pass.graph.rule_table import RuleTable
from fusion_pass.graph.view import BOOL, Unknown

# These take the same inputs and attributes, and differ at most in name.
SAME_OPS = {
    "Ceiling": "Ceil",
    "Clamp": "Clip",
    "ConvertLike": "CastLike",
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalNot": "Not",
    "LogicalOr": "Or",
    "LogicalXor": "Xor",
    "Maximum": "Max",
    "Minimum": "Min",
    "Multiply": "Mul",
    "Negative": "Neg",
    "Power": "Pow",
    "Select": "Where",
    "ShapeOf": "Shape",
    "Subtract": "Sub",
} | {
    name: name
    for name in (
        *("Abs", "Add", "Concat", "Cos", "CumSum", "Einsum", "Equal", "Erf", "Exp", "Floor"),
        *("GatherND", "Gelu", "Greater", "Identity", "IsNaN", "Less", "Log", "NotEqual", "Relu"),
        "GatherElements",
        *("Sigmoid", "Sin", "Softmax", "Sqrt", "Tanh", "Transpose", "Unsqueeze", "IsInf"),
    )
}


@dataclass(frozen=True)
class Reading:
    op: str
    attributes: dict[str, Any] = field(default_factory=dict)
    inputs: tuple[int | None, ...] | None = None  # which of the node's, if not all in order


Rule = Callable[[OvNode, dict[str, Any]], Reading]
_RULES = RuleTable[Rule]()
translates = _RULES.add


def reading(node: OvNode) -> Reading:
    """An op that ONNX has no twin for is named "openvino.Type"."""
    kind = node.get_type_name()
    try:
        attributes = node.get_attributes()
    except (RuntimeError, TypeError):  # such as a body, which Python cannot be given
        attributes = {}
    is_stock = node.get_type_info().version_id.startswith("opset")
    if is_stock and attributes.get("auto_broadcast", "numpy") in ("numpy", "none"):
        try:
            if kind in _RULES:
                return _RULES[kind](node, attributes)
            if kind in SAME_OPS:
                return Reading(SAME_OPS[kind], attributes)
        except Unknown:
            pass
    return Reading(f"{'openvino' if is_stock else 'extension'}.{kind}", attributes)


def _require(condition: object) -> None:
    if not condition:
        raise Unknown


def _integers(node: OvNode, index: int) -> list[int]:
    source = node.input_value(index).get_node()
    _require(isinstance(source, ov.op.Constant))
    return [int(number) for number in source.data.flat]


def _rank(port: Any) -> int:
    sizes = dimensions(port)
    _require(sizes is not None)
    return len(sizes or ())


@translates("Convert")
def _convert(node: OvNode, attributes: dict[str, Any]) -> Reading:
    return Reading("Cast", {"to": numpy_type(node.get_output_element_type(0))})


@translates("Divide")
def _divide(node: OvNode, attributes: dict[str, Any]) -> Reading:
    floors = attributes["m_pythondiv"] and node.get_output_element_type(0).is_integral()
    return Reading("FloorDiv" if floors else "Div")


@translates("FloorMod")
def _remainder(node: OvNode, attributes: dict[str, Any]) -> Reading:
    return Reading("Mod")


@translates("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
def _bitwise(node: OvNode, attributes: dict[str, Any]) -> Reading:
    _require(numpy_type(node.get_output_element_type(0)) == BOOL)
    return Reading(node.get_type_name().removeprefix("Bitwise"))


@translates("MatMul")
def _product(node: OvNode, attributes: dict[str, Any]) -> Reading:
    flags = {"transA": attributes["transpose_a"], "transB": attributes["transpose_b"]}
    return Reading("MatMul", flags)


@translates("Reshape")
def _reshape(node: OvNode, attributes: dict[str, Any]) -> Reading:
    return Reading("Reshape", {"allowzero": not attributes["special_zero"]})


@translates("Squeeze")
def _squeeze(node: OvNode, attributes: dict[str, Any]) -> Reading:
    """OpenVINO lets an axis stay that is not 1."""
    if node.get_input_size() > 1:
        dropped = _rank(node.input(0)) - _rank(node.output(0))
        _require(dropped == len(_integers(node, 1)))
    return Reading("Squeeze")


@translates("Broadcast")
def _broadcast(node: OvNode, attributes: dict[str, Any]) -> Reading:
    _require(attributes["mode"] in ("numpy", "bidirectional"))
    return Reading("Expand", {"exact": attributes["mode"] == "numpy"}, (0, 1))


@translates("Tile")
def _tile(node: OvNode, attributes: dict[str, Any]) -> Reading:
    _require(dimensions(node.input(1)) == (_rank(node.input(0)),))
    return Reading("Tile")


@translates("Range")
def _range(node: OvNode, attributes: dict[str, Any]) -> Reading:
    return Reading("Range")


@translates("Gather")
def _gather(node: OvNode, attributes: dict[str, Any]) -> Reading:
    _require(not attributes.get("batch_dims"))
    return Reading("Gather", {"axis": _integers(node, 2)[0], "zeros_outside": True}, (0, 1))


@translates("Slice")
def _slice(node: OvNode, attributes: dict[str, Any]) -> Reading:
    return Reading("Slice", {}, (0, 1, 2, 4 if node.get_input_size() > 4 else None, 3))


@translates("StridedSlice")
def _strided_slice(node: OvNode, attributes: dict[str, Any]) -> Reading:
    _require(not any(any(attributes[f"{x}_mask"]) for x in ("new_axis", "shrink_axis", "ellipsis")))
    _require(node.get_input_size() == 4 and min(_integers(node, 3), default=1) > 0)
    ends = {"open_starts": attributes["begin_mask"], "open_ends": attributes["end_mask"]}
    return Reading("Slice", ends, (0, 1, 2, None, 3))


@translates("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
def _reduction(node: OvNode, attributes: dict[str, Any]) -> Reading:
    return Reading(node.get_type_name(), {"keepdims": attributes["keep_dims"]})


@translates("ReduceLogicalAnd", "ReduceLogicalOr")
def _logical_reduction(node: OvNode, attributes: dict[str, Any]) -> Reading:
    op = "ReduceMin" if node.get_type_name().endswith("And") else "ReduceMax"
    return Reading(op, {"keepdims": attributes["keep_dims"]})


@translates("ScatterNDUpdate")
def _scatter(node: OvNode, attributes: dict[str, Any]) -> Reading:
    return Reading("ScatterND", attributes)


@translates("Convolution")
def _convolution(node: OvNode, attributes: dict[str, Any]) -> Reading:
    _require(attributes["auto_pad"] in ("explicit", "valid"))
    pads = [*attributes["pads_begin"], *attributes["pads_end"]]
    return Reading("Conv", attributes | {"auto_pad": "NOTSET", "pads": pads})
