"""Times two models against each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusion_pass.errors import ModelError
from fusion_pass.formats.pair import open_pair
from fusion_pass.formats.sources import ModelSource, name_of
from fusion_pass.graph.view import Feed, Unknown
from fusion_pass.progress import Progress, silent
from fusion_pass.verify.compare import difference
from fusion_pass.verify.given import Inputs, read_inputs
from fusion_pass.verify.samples import Sampler, Trial
from fusion_pass.verify.subject import Run


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    difference: float
    inputs: str
    platform: str


def medians(
    entrants: Sequence[Callable[[], object]], runs: int, progress: Progress = silent
) -> list[float]:
    """The entrants take turns, so that a noisy machine slows them all alike."""
    times: list[list[float]] = [[] for _ in entrants]
    for run in range(-1, runs):  # the first is a warm-up
        progress("Timing", run + 1, runs + 1)
        for entrant, own in zip(entrants, times, strict=True):
            start = time.perf_counter()
            entrant()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def time_models(
    a: ModelSource,
    b: ModelSource,
    inputs: Inputs | None,
    trial: Trial,
    threads: int,
    runs: int,
    progress: Progress,
    device: str | None,
) -> Timing:
    progress("Loading", 0, 0)
    pair = open_pair(a, b, device)
    view = pair.view
    given = None if inputs is None else read_inputs(inputs, view)[0]
    runners, outputs, feed = [], [], given
    for which, source in enumerate((a, b)):
        try:
            run, platform = pair.at_full_speed(which, threads)
            runners.append(run)
            feed = accepted(run, Sampler(view), trial) if feed is None else feed
            outputs.append(run(feed))
        except ModelError as error:
            raise ModelError(f"{name_of(source)}: {error}") from error
    assert feed is not None
    seconds = medians([partial(run, feed) for run in runners], runs, progress)
    return Timing(seconds, difference(outputs[1], outputs[0]), shapes_of(feed), platform)


def shapes_of(feed: Feed) -> str:
    shapes = [f"{name} {'×'.join(map(str, np.shape(array)))}" for name, array in feed.items()]
    return ", ".join(shapes[:4]) + ", ..." * (len(shapes) > 4)


def accepted(run: Run, sampler: Sampler, trial: Trial, *, search: bool = False) -> Feed:
    """With `search` it tries other lengths too, for a model that takes only one."""
    failure = None
    for sample in sampler.samples(trial, search=search):
        try:
            run(feed := sampler.feed(sample, sampler.inputs))
        except (ModelError, Unknown) as error:
            failure = failure or error
        else:
            return feed
    raise ModelError(f"generated inputs do not fit; try another --length, or --inputs ({failure})")
