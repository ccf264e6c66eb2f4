"""OpenVINO's element types, shapes and tensors, in NumPy's terms."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusion_pass.formats.openvino.package import Port, ov
from fusion_pass.graph.view import BFLOAT16, BOOL, Array, DType

_TYPES: dict[str, DType] = {
    "boolean": BOOL,
    "bf16": BFLOAT16,
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def numpy_type(element: Any) -> DType | None:
    """None for strings, and for types of under 8 bits."""
    return _TYPES.get(element.to_string())


def element_type(dtype: DType) -> Any:
    return getattr(ov.Type, _NAMES[dtype])


def dimensions(port: Port) -> tuple[int | None, ...] | None:
    shape = port.get_partial_shape()
    if shape.rank.is_dynamic:
        return None
    return tuple(n.get_length() if n.is_static else None for n in shape)


def to_array(tensor: Any) -> Array:
    """A view of an ov.Tensor's or a Constant's data."""
    data: Array = tensor.data
    return data.view(BFLOAT16) if tensor.get_element_type() == ov.Type.bf16 else data


def fill(tensor: Any, array: Array) -> None:
    """Copies into a request's own tensor. Handing it a new one for each run corrupts the CPU
    plugin's heap, if that input is also an output."""
    if tensor.get_element_type() == ov.Type.string:
        ov.Tensor(np.array(array, order="C")).copy_to(tensor)
        return
    tensor.shape = ov.Shape(array.shape)
    to_array(tensor)[...] = array
