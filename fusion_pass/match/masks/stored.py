"""Recognises what a stored tensor is, such as a causal triangle, by reading all of it."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusion_pass.graph.view import Array


def without_repeats(array: Array) -> Array:
    """With size 1 on each axis along which it is the same."""
    for axis, size in enumerate(array.shape):
        slices = np.moveaxis(array, axis, 0)
        if size > 1 and all(np.array_equal(slices[0], other) for other in slices[1:]):
            array = array.take([0], axis)
    return array


def stored_range(vector: Array) -> int | None:
    """The first element, if it counts up in ones from a whole number."""
    exact = vector.dtype.kind in "if" and vector.dtype.itemsize >= 4
    if not exact or not vector.size or not abs(float(vector[0])) < 2**23:
        return None
    first = int(vector[0])
    return first if np.array_equal(vector, first + np.arange(vector.size)) else None


def stored_band(matrix: Array) -> list[tuple[int, Any]] | None:
    """Up to three runs of diagonals, each as (its last column - row, its value), if that is all
    that the matrix holds."""
    rows, columns = matrix.shape
    if not matrix.size:
        return None
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])
    ends = [*np.flatnonzero(diagonals[1:] != diagonals[:-1]), len(diagonals) - 1]
    if len(ends) > 3:
        return None
    for row in range(rows):
        first = rows - 1 - row
        if not np.array_equal(matrix[row], diagonals[first : first + columns]):
            return None
    return [(int(end) - (rows - 1), diagonals[end]) for end in ends]
