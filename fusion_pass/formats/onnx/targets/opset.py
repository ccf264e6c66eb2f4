"""Raises a model to opset 23, the first with Attention, if every node keeps its meaning there.

ONNX's own converter drops local functions, and each converter that was tried changed some results.
The releases of the ops between opsets 9 and 23 are final, so `_STEPS` lists every one that does
more than add a type, an optional input or an attribute whose default is the old behaviour.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from fusion_pass.formats.onnx.builder import Builder
from fusion_pass.formats.onnx.editor import fresh_names, raise_ir_version
from fusion_pass.formats.onnx.view import live_nodes, standard_opset
from fusion_pass.graph.view import FLOAT32, INT64, DType

OPSET = 23
_IR_VERSION = 11
# We and ONNX Runtime's optimiser write these into any opset, with today's meaning.
_TIMELESS = ("Attention", "LayerNormalization", "SimplifiedLayerNormalization")


@dataclass(frozen=True)
class _Step:
    """One release of an op. `convert` gets a builder that writes just before the node."""

    convert: Callable[[ir.Node, Builder], None] = lambda *_: None
    suits: Callable[[ir.Node], bool] = lambda _: True
    otherwise: str = "would change its meaning there"


def why_not_raise(model: ir.Model) -> str | None:
    opset = standard_opset(model)
    if opset >= OPSET:
        return None
    if function := next(iter(model.functions.values()), None):
        return f'its function "{function.name}" cannot be moved there'
    live = live_nodes(model.graph)
    for node in filter(live.__contains__, model.graph.all_nodes()):
        for step in _steps(node, opset):
            if not step.suits(node):
                return f'{node.op_type} "{node.name or node.outputs[0].name}" {step.otherwise}'
    return None


def raise_opset(model: ir.Model) -> None:
    """Only if `why_not_raise` has nothing against it."""
    opset, names = standard_opset(model), fresh_names(model)
    if opset >= OPSET:
        return
    for node in list(model.graph.all_nodes()):
        for step in _steps(node, opset):
            step.convert(node, Builder(OPSET, names, node.prepend))
    model.opset_imports.pop("ai.onnx", None)
    model.opset_imports[""] = OPSET
    raise_ir_version(model, _IR_VERSION)


def _steps(node: ir.Node, opset: int) -> Iterator[_Step]:
    op = node.op_type
    if node.domain:
        return
    if not onnx.defs.has(op, opset):
        yield _Step(suits=lambda _: op in _TIMELESS, otherwise="is no standard op")
        return
    yield from (step for version, step in _STEPS.get(op, {}).items() if version > opset)


def _get(node: ir.Node, name: str, default: object = None) -> object:
    return node.attributes[name].value if name in node.attributes else default


def _set_input(node: ir.Node, index: int, value: ir.Value) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def _to_inputs(*names: str, dtype: DType = INT64, **defaults: object) -> _Step:
    """These attributes became the inputs from 1 on."""

    def convert(node: ir.Node, build: Builder) -> None:
        for index, name in enumerate(names, 1):
            if (value := _get(node, name, defaults.get(name))) is not None:
                _set_input(node, index, build.constant(value, dtype))
            node.attributes.pop(name, None)

    return _Step(convert)


def _to_numbers(**indices: int) -> Callable[[ir.Node, Builder], None]:
    """These float attributes became inputs of the data's own type."""

    def convert(node: ir.Node, build: Builder) -> None:
        for name, index in indices.items():
            if name in node.attributes:
                number = build.constant(node.attributes.pop(name).value, FLOAT32)
                _set_input(node, index, build("CastLike", number, node.inputs[0]))

    return convert


def _clip(node: ir.Node, build: Builder) -> None:
    for name, default in (("min", np.finfo(FLOAT32).min), ("max", np.finfo(FLOAT32).max)):
        node.attributes.setdefault(name, ir.AttrFloat32(name, float(default)))
    _to_numbers(min=1, max=2)(node, build)


def _pad(node: ir.Node, build: Builder) -> None:
    _to_inputs("pads").convert(node, build)
    _to_numbers(value=2)(node, build)


def _top_k(node: ir.Node, build: Builder) -> None:
    _set_input(node, 1, build.constant([node.attributes.pop("k").value]))


def _split(node: ir.Node, build: Builder) -> None:
    if not any(node.inputs[1:]):
        node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))


def _flattening(node: ir.Node, build: Builder) -> None:
    """Before opset 13, these ops spanned their axis and all the later ones."""
    x, axis = node.inputs[0], _get(node, "axis", 1)
    node.attributes.add(ir.AttrInt64("axis", -1))
    assert x is not None
    if axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        return
    flat = build(node.op_type, build("Flatten", x, axis=axis), axis=-1)
    node.op_type = "Reshape"
    node.attributes.clear()
    node.attributes.add(ir.AttrInt64("allowzero", 1))
    _set_input(node, 1, build("Shape", x))
    node.replace_input_with(0, flat)


def _grid_sample(node: ir.Node, build: Builder) -> None:
    mode = str(_get(node, "mode", "bilinear"))
    node.attributes.add(ir.AttrString("mode", mode.removeprefix("bi")))


def _dft(node: ir.Node, build: Builder) -> None:
    _set_input(node, 2, build.constant(_get(node, "axis", 1)))
    node.attributes.pop("axis", None)


def _has_one_output(node: ir.Node) -> bool:
    return not any(value.name for value in node.outputs[1:])


def _resize(node: ir.Node, build: Builder) -> None:
    """Beside sizes, the scales were an empty tensor, and are now left out."""
    if any(node.inputs[3:]):
        node.replace_input_with(2, None)


def _is_unsigned(node: ir.Node) -> bool:
    zero = node.inputs[2] if len(node.inputs) > 2 else None
    stored = zero and ir.convenience.get_const_tensor(zero)
    return zero is None or (zero.dtype if stored is None else stored.dtype) == ir.DataType.UINT8


def _has_lasting_mode(node: ir.Node) -> bool:
    return _get(node, "coordinate_transformation_mode") != "tf_half_pixel_for_nn"


_NEVER = _Step(suits=lambda _: False)
_FLOOR_MODE = _Step(suits=lambda node: not _get(node, "ceil_mode"))  # the last window may go
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_NO_KERNEL = _Step(suits=lambda _: False, otherwise="has no kernel there in ONNX Runtime")
_SIGNED = "is int8, which ONNX Runtime's optimiser mishandles there"
_STEPS: dict[str, dict[int, _Step]] = {
    **{op: {22: _NO_KERNEL} for op in ("GlobalLpPool", "MaxRoiPool", "Multinomial", "RoiAlign")},
    **{f"Random{x}{y}": {22: _NO_KERNEL} for x in ("Normal", "Uniform") for y in ("", "Like")},
    "Bernoulli": {22: _NO_KERNEL},  # it is spelled with RandomUniformLike
    **{f"Reduce{name}": {18: _to_inputs("axes")} for name in _REDUCTIONS},
    **{op: {13: _to_inputs("axes")} for op in ("ReduceSum", "Squeeze", "Unsqueeze")},
    **{op: {13: _Step(_flattening)} for op in ("Hardmax", "LogSoftmax", "Softmax")},
    "AveragePool": {22: _FLOOR_MODE},
    "BatchNormalization": {14: _Step(suits=_has_one_output)},
    "Clip": {11: _Step(_clip)},
    "ConvTranspose": {11: _Step(suits=lambda node: "SAME" not in str(_get(node, "auto_pad")))},
    "DFT": {20: _Step(_dft)},
    "Dropout": {12: replace(_to_inputs("ratio", dtype=FLOAT32), suits=_has_one_output)},
    "GridSample": {20: _Step(_grid_sample)},
    "GroupNormalization": {21: _NEVER},  # its scale went from each group to each channel
    "MaxPool": {22: _FLOOR_MODE},
    "OneHot": {11: _NEVER},  # a negative index came to count from the end
    "Pad": {11: _Step(_pad)},
    "QuantizeLinear": {21: _Step(suits=_is_unsigned, otherwise=_SIGNED)},
    "Resize": {11: _NEVER, 13: _Step(_resize, _has_lasting_mode)},
    "Scatter": {11: _NEVER},
    "Slice": {10: _to_inputs("starts", "ends", "axes")},
    "Split": {13: _to_inputs("split"), 18: _Step(_split)},
    "TopK": {10: _Step(_top_k)},
    "Upsample": {10: _NEVER},
}
