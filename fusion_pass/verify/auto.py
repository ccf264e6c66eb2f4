"""The `auto` precision: gives each site the fastest mode that keeps the outputs in tolerance."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from fusion_pass.op.precision import BOUNDS

CLEARLY_FASTER = 1.1
_LEAST_ROUNDS, _LEAST_SECONDS = 5, 0.05


class Option(NamedTuple):
    """One mode at one site."""

    error: float
    seconds: float


def timed(runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each one's best time. They take turns, so that a busy machine slows them alike."""
    best, rounds, start = dict.fromkeys(runs, math.inf), 0, time.perf_counter()
    while rounds < _LEAST_ROUNDS or time.perf_counter() - start < _LEAST_SECONDS:
        rounds += 1
        for name, run in runs.items():
            before = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - before)
    return best


def choose(
    modes: Mapping[str, str],
    options: Mapping[str, Mapping[str, Option]],
    acceptable: Callable[[Mapping[str, str]], bool],
) -> dict[str, str]:
    """Moves the sites in `options` to each coarser mode in turn, where that is clearly faster.

    The least affected sites go first, and bisection finds how many the model can bear, so the
    model is run a logarithmic number of times. What is returned has been seen to be acceptable.
    """
    chosen = dict(modes)
    for mode in BOUNDS:
        gaining = [
            site
            for site, own in options.items()
            if mode in own and own[mode].seconds * CLEARLY_FASTER < own[chosen[site]].seconds
        ]
        gaining.sort(key=lambda site: options[site][mode].error)
        good, bad, count = 0, len(gaining) + 1, len(gaining)
        while count > good:
            if acceptable(chosen | dict.fromkeys(gaining[:count], mode)):
                good = count
            else:
                bad = count
            count = (good + bad) // 2
        chosen |= dict.fromkeys(gaining[:good], mode)
    return chosen
