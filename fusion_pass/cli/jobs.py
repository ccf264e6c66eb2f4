"""The inputs on which `bench` times one model: what such a model is mostly used for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fusion_pass.cli.timing import accepted, shapes_of
from fusion_pass.errors import ModelError
from fusion_pass.graph.view import Feed, Unknown
from fusion_pass.pipeline import Analysis
from fusion_pass.verify.given import read_inputs
from fusion_pass.verify.samples import Sampler, Trial
from fusion_pass.verify.subject import Run

_USUAL_BATCH = 8
_SHORTEST = 8  # tokens


@dataclass(frozen=True)
class Request:
    inputs: Path | None
    batch: int | None  # None: a padded batch for a model that takes a mask, or else 1
    length: int
    padded: bool
    threads: int
    runs: int
    device: str | None


@dataclass(frozen=True)
class Job:
    title: str
    feed: Feed
    padding: float = 0  # its share of the tokens
    # For a step of decoding: the same inputs, with room in each past for the new token.
    with_room: Feed | None = None


def jobs_for(analysis: Analysis, run: Run, request: Request) -> tuple[list[Job], str | None]:
    """With a note, if the original's `run` rejects the length that was asked for."""
    sampler, length = Sampler(analysis.view, analysis.sites), request.length
    if request.inputs:
        return [_job(sampler, read_inputs(request.inputs, analysis.view)[0])], None
    has_cache = any(site.caches for site in analysis.sites)
    generates = has_cache and request.batch is None and not request.padded
    note = f"the model rejects --length {length}, so it gets other sizes"
    failures = []
    for n in (length >> k for k in range(max((length // _SHORTEST).bit_length(), 1))):
        try:
            jobs = _generation(sampler, run, n) if generates else _batch(sampler, run, request, n)
        except (ModelError, Unknown) as error:
            failures.append(error)
        else:
            return jobs, note if failures else None
    if generates:
        raise ModelError(f"generated inputs do not fit; try --batch or --inputs ({failures[0]})")
    return _batch(sampler, run, request, length, search=True), note  # it may take only one size


def _generation(sampler: Sampler, run: Run, length: int) -> list[Job]:
    prompt, step, with_room = (
        sampler.feed(sampler.step(*sizes, others=length), sampler.inputs)
        for sizes in ((length, 0, 0), (1, length, length), (1, length, length + 1))
    )
    run(step)  # which reaches the furthest position
    return [Job(f"A prompt of {length} tokens", prompt), Job("The next token", step, 0, with_room)]


def _batch(
    sampler: Sampler, run: Run, request: Request, length: int, *, search: bool = False
) -> list[Job]:
    batch = request.batch or (_USUAL_BATCH if sampler.takes_mask else 1)
    trial = Trial(batch, length, "right" if request.padded or request.batch is None else "none")
    return [_job(sampler, accepted(run, sampler, trial, search=search))]


def _job(sampler: Sampler, feed: Feed) -> Job:
    return Job(f"Inputs {shapes_of(feed)}", feed, sampler.padding_share(feed))
