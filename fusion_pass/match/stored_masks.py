"""Recognises a band in a stored matrix, such as a causal triangle, by reading all of it."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusion_pass.graph.view import Array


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
