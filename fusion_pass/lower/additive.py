"""What the stock ops of every format have in common: their one mask is added to the scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_pass.op.attention import ABSORBING, Action, Term

LOWEST = float(np.finfo(np.float32).min)


def cannot_be_added(terms: Sequence[Term[Any]]) -> str | None:
    """What the first such term does."""
    for term in terms:
        if term.action is not Action.ADD and term.fill > ABSORBING:
            what = "raises low" if term.action is Action.FLOOR else "sets masked"
            return f"it {what} scores to {term.fill:g}"
    return None


def lower_bound(terms: Sequence[Term[Any]]) -> float:
    """On the mask. Below LOWEST, it may hold -inf."""
    least = 0.0
    for term in terms:
        if term.action is Action.FLOOR:
            least = max(least, term.fill)
        elif term.bias is not None or term.slopes is not None:
            least = -np.inf
        else:
            least = min(least, term.fill if term.action is Action.REPLACE else least + term.fill)
    return least


def wants_zeros(terms: Sequence[Term[Any]], *, safe: bool) -> bool:
    """For a row of -inf. Zeroing takes a pass over the output, and is not worth that merely in
    case a bias holds -inf, when the source would then give NaN."""
    return safe or any(term.fill == -np.inf for term in terms)
