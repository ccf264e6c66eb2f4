"""Guesses what an input holds from what the graph does with it."""

from __future__ import annotations

import numpy as np

from fusion_pass.graph.view import Value, is_float
from fusion_pass.match.layouts.axes import RESHAPES

_PASSING = RESHAPES | {"Cast", "Concat", "Expand", "Slice", "Tile", "Transpose"}
_TESTS = frozenset({"Equal", "Greater", "Less", "Sub"})
_GATHERS = {"Gather": "axis", "com.microsoft.GatherBlockQuantized": "gather_axis"}


def copies_of(value: Value) -> list[Value]:
    """The value, and the nearest tensors that hold the same numbers."""
    found = [value]
    for current in found:
        if len(found) < 64:
            found += [n.output for n in current.readers if n.op in _PASSING and n[0] is current]
    return found


def table_size(value: Value) -> int | None:
    """The number of rows, if the value picks rows from a table, as token ids do."""
    sizes = [
        node[0].shape[node.attributes.get(_GATHERS[node.op], 0)]
        for copy in copies_of(value)
        for node in copy.readers
        if node.op in _GATHERS and node.optional(1) is copy and node[0].shape
    ]
    return min((size for size in sizes if isinstance(size, int)), default=None)


def looks_like_mask(value: Value) -> bool:
    if len(value.shape or ()) < 2:
        return False
    if not is_float(value.dtype):
        return value.dtype != np.int8 or len(value.shape or ()) == 2
    readers = [
        node for copy in copies_of(value) for node in copy.readers if node.op not in _PASSING
    ]
    return all(n.op in _TESTS and any(v.number is not None for v in n.operands) for n in readers)
