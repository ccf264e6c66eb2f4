"""The elementwise ops, and their results on constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fusion_pass.graph.view import BOOL, Array, DType


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind in "iu":  # ONNX truncates
        return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))
    return a / b


COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "NotEqual": np.not_equal,  # OpenVINO's, as is FloorDiv
}

ELEMENTWISE: dict[str, Callable[..., Any]] = COMPARISONS | {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x: x,
    "Ceil": np.ceil,
    "Div": _divide,
    "Floor": np.floor,
    "FloorDiv": np.floor_divide,
    "Log": np.log,
    "Max": lambda *xs: reduce(np.maximum, xs),
    "Min": lambda *xs: reduce(np.minimum, xs),
    "Mod": np.mod,  # on integers, with the divisor's sign
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": lambda a, b: np.power(a.astype(np.float64), b.astype(np.float64)),
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": lambda *xs: reduce(np.add, xs),
    "Where": np.where,
    "Xor": np.logical_xor,
}


def result_type(op: str, operands: Sequence[DType | None]) -> DType | None:
    """For any op but Cast."""
    alike = operands[1:] if op == "Where" else operands[:1] if op == "Pow" else operands
    return BOOL if op in COMPARISONS else next((x for x in alike if x is not None), None)


def compute(op: str, operands: Sequence[Array], dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(ELEMENTWISE[op](*operands)).astype(dtype)
