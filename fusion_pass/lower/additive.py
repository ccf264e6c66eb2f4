"""What the stock ops of every format have in common: their one mask is added to the scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_pass.op.attention import ABSORBING, Action, Term
from fusion_pass.op.features import VERSION_1

# What can be said with Q, K, V, a scale and one mask, unless `cannot_be_added` objects.
ADDITIVE = VERSION_1 - {"softcap"}


def cannot_be_added(terms: Sequence[Term[Any]]) -> str | None:
    """Why no added mask can stand for the terms, such as "it sets masked scores to -100"."""
    for term in terms:
        if term.action is not Action.ADD and term.fill > ABSORBING:
            what = "raises low" if term.action is Action.FLOOR else "sets masked"
            return f"it {what} scores to {term.fill:g}"
    return None


def wants_zeros(terms: Sequence[Term[Any]], *, safe: bool) -> bool:
    """Whether a row of -inf must give zeros. `safe` says that it does in the source.

    Zeroing takes a pass over the output. That is spared if only a bias tensor could hold -inf, and
    the source would then give NaN.
    """
    return safe or any(term.fill == -np.inf for term in terms)
