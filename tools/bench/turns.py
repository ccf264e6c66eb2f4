"""Entrants take turns, so that a noisy machine slows them all alike."""

from __future__ import annotations

import time
from collections.abc import Sequence

SETTLE = 0.03  # seconds for the last entrant's threads to stop spinning
_BURST = 0.06  # seconds of timed calls in each turn


def burst(runs: Sequence) -> list[float]:
    """One turn: a warm-up call that wakes the threads, then timed ones."""
    time.sleep(SETTLE)
    runs[-1]()
    times: list[float] = []
    while len(times) < max(2, len(runs)) or sum(times) < _BURST:
        start = time.perf_counter()
        runs[len(times) % len(runs)]()
        times.append(time.perf_counter() - start)
    return times
