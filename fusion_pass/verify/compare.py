"""One measure of how far a result lies from the source's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

_FILL = -9000  # a lower value is likely a mask's fill, which must not set the scale


def difference(got: Any, want: Any) -> float:
    """The largest difference, relative to the largest value, wherever `want` is finite."""
    if isinstance(want, Mapping):
        if not isinstance(got, Mapping) or not want.keys() <= got.keys():
            return math.inf
        return max((difference(got[key], want[key]) for key in want), default=0.0)
    if isinstance(want, list):
        same_length = isinstance(got, list) and len(got) == len(want)
        return max(map(difference, got, want), default=0.0) if same_length else math.inf
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape:
        return math.inf
    if want.dtype.kind in "OUS":
        return 0.0 if np.array_equal(got, want) else math.inf
    with np.errstate(all="ignore"):
        want = want.astype(np.float64)
        finite = np.isfinite(want)
        got, want = got[finite].astype(np.float64), want[finite]
        size = np.abs(want)
        scale = size[(want > _FILL) & (size < 1e30)].max(initial=0.0) or 1.0
        error = float((np.abs(got - want) / np.maximum(size, scale)).max(initial=0.0))
    return math.inf if math.isnan(error) else error


def is_telling(want: Any) -> bool:
    """Whether a result has any element that `difference` would compare."""
    if isinstance(want, Mapping | list):
        return any(map(is_telling, want.values() if isinstance(want, Mapping) else want))
    array = np.asarray(want)
    return bool(array.size if array.dtype.kind in "OUS" else np.isfinite(array).any())
