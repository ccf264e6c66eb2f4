"""Entrants take turns, so that a noisy machine slows them all alike."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Sequence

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


def medians(
    entrants: Sequence[Sequence], rounds: int, after_round: Callable[[], object] = lambda: None
) -> list[float]:
    """Each entrant's seconds. They depend on who ran before, so each round has another order."""
    times: list[list[float]] = [[] for _ in entrants]
    for turn in range(rounds):
        for index in random.Random(turn).sample(range(len(entrants)), len(entrants)):
            times[index] += burst(entrants[index])
        time.sleep(SETTLE)
        after_round()
    return [statistics.median(own) for own in times]
