"""Compares whole models' outputs, and judges them against the source's own sensitivity."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from fusion_pass.errors import MismatchError, ModelError
from fusion_pass.graph.kinds import draws_random_numbers
from fusion_pass.graph.view import BFLOAT16, FLOAT16, Feed, Graph, Unknown, Value
from fusion_pass.report import Verification
from fusion_pass.verify import memory
from fusion_pass.verify.compare import difference, is_telling
from fusion_pass.verify.feeds import nudged_inputs, widened_feed
from fusion_pass.verify.generation import Generation
from fusion_pass.verify.samples import Sample, Sampler
from fusion_pass.verify.subject import NUDGE, Run, Subject

TOLERANCE = 1e-4  # a difference that needs no explaining, relative to an output's largest value
_UNEVEN_TRIES = 12  # each costs a run of the source, if only up to a node that fails
_ONE_ULP = {np.dtype(np.float32): 2**-23, FLOAT16: 2**-10, BFLOAT16: 2**-7}


class Uncheckable(Exception):
    """The whole model cannot be compared. The message says why."""


class Baseline:
    """The source's results on the given inputs, or on generated ones that it accepts."""

    def __init__(
        self,
        source: Subject,
        view: Graph,
        sampler: Sampler,
        given: Sequence[Feed] | None,
        capture: Iterable[str] = (),
        generation: Generation | None = None,
    ) -> None:
        if not memory.fits(source.weight_bytes()):
            raise Uncheckable("its weights are too large to run in this machine's memory")
        self._source, self._view, self._outputs = source, view, source.output_names()
        self.feeds: list[Feed] = []
        self.tensors: list[dict[str, Any]] = []  # for each feed: it, the outputs and the captured
        try:
            run = source.exposing(capture).runner()
        except ModelError as error:
            raise Uncheckable(str(error)) from error
        for feed in given or ():
            self._add(run, feed)
        samples = [] if given else self._generate(run, sampler)
        self._summary = Verification(None, "given" if given else "generated", len(self.feeds))
        if samples:
            self._add_uneven(run, sampler, samples[0])
        with suppress(ModelError, Unknown):  # the source may need other inputs than were guessed
            for feed, outputs in generation.apart(run) if generation and samples else ():
                self.feeds.append(feed)
                self.tensors.append({**feed, **outputs})
                self._summary.steps += 1
        # For each output, by whether it is widened and by the ulp: how far nudges have moved it.
        self._moved: dict[tuple[bool, float], dict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )

    def _add(self, run: Run, feed: Feed) -> None:
        self.tensors.append({**feed, **run(feed)})
        self.feeds.append(feed)

    def _generate(self, run: Run, sampler: Sampler) -> list[Sample]:
        """Adds a feed for each trial that the source accepts, and returns their sizes."""
        values = [value for node in self._view.nodes for value in node.outputs]
        failure, accepted = None, []
        for trial in sampler.trials:
            for sample in sampler.samples(trial):
                try:
                    if not memory.fits(memory.largest_tensor(values, sample)):
                        raise ModelError("its tensors are too large for this machine's memory")
                    self._add(run, sampler.feed(sample, sampler.inputs))
                    accepted.append(sample)
                    break
                except (ModelError, Unknown) as error:
                    failure = failure or error
        if not self.feeds:
            raise Uncheckable(
                f"no valid inputs could be made, so pass some with --inputs ({failure})"
            )
        return accepted

    def _add_uneven(self, run: Run, sampler: Sampler, usual: Sample) -> None:
        """Adds feeds in which axes of one name differ in length, where the source accepts that."""
        samples = list(sampler.uneven(usual))
        for index in np.random.default_rng(0).permutation(len(samples))[:_UNEVEN_TRIES]:
            feed = sampler.feed(samples[index], sampler.inputs)
            if self._source.may_try(feed):
                with suppress(ModelError):
                    self._add(run, feed)
                    self._summary.uneven_sets += 1

    def require_repeatable(self) -> None:
        if node := next(filter(draws_random_numbers, self._view.all_nodes()), None):
            raise Uncheckable(f"it draws random numbers in {node}")

    def run(self, other: Subject, *, wide: bool = False) -> list[dict[str, Any]]:
        """Another model's outputs on the same inputs."""
        try:
            run = other.runner()
            got = [run(widened_feed(feed) if wide else feed) for feed in self.feeds]
        except ModelError as error:
            raise MismatchError(f"it fails where the source runs: {error}") from error
        if missing := [name for name in self._outputs if name not in got[0]]:
            raise MismatchError(f'it lacks the output "{missing[0]}"')
        return got

    def compare(self, fused: Subject, tensors: Sequence[Value], nudge: float) -> Verification:
        """Compares a model as it is written, and then in each way that users run it.

        `nudge` is the error that the source's `tensors` may have picked up, beyond one ulp.
        """
        self.require_repeatable()
        summary = self._judge(fused, tensors, nudge)
        for way, deployed in fused.as_deployed().items():
            try:
                self._judge(deployed, tensors, nudge)
            except MismatchError as error:
                if not self._is_the_optimisers(deployed, summary):
                    raise MismatchError(f"{way}, {error}") from error
        return summary

    def _is_the_optimisers(self, deployed: Subject, summary: Verification) -> bool:
        """Whether the runtime's optimiser breaks or moves the source about as much."""
        try:
            own = next(iter(self._source.as_deployed().values())).runner()
        except ModelError:
            return True
        run = cache(deployed.runner)
        for feed, tensors in zip(self.feeds, self.tensors, strict=True):
            want = {name: tensors[name] for name in self._outputs}
            try:
                moved = difference(own(feed), want)
            except ModelError:
                continue
            try:
                error = difference(run()(feed), want)
            except ModelError:
                return False
            if error > max(TOLERANCE, 4 * moved, 4 * (summary.error or 0)):
                return False
        return True

    def _judge(self, fused: Subject, tensors: Sequence[Value], nudge: float) -> Verification:
        ulp = _ulp(tensors)
        try:
            return self._judge_within(fused, tensors, ulp, nudge)
        except MismatchError:
            coarse = _ulp(value for node in self._view.nodes for value in node.outputs)
            if not (coarse > ulp and fused.rounds_elsewhere() and (truth := self._float32_results)):
                raise
        # It is only the other layers' rounding if the difference is gone in float32.
        errors = self._errors(self.run(fused.widened(), wide=True), truth)
        self._judge_against(tensors, ulp, nudge, truth, errors, TOLERANCE, wide=True)
        return self._judge_within(fused, tensors, coarse, nudge)

    def _judge_within(
        self, fused: Subject, tensors: Sequence[Value], ulp: float, nudge: float
    ) -> Verification:
        """Each output is judged by itself, since one may amplify rounding and another not."""
        got = self.run(fused)
        against = partial(self._judge_against, tensors, ulp, nudge)
        errors, blank = self._errors(got, self.tensors), self._is_blank(self.tensors)
        error = max(errors.values())
        if (blank or error > TOLERANCE) and (truth := self._float32_results):
            # A 16-bit source may itself be far from the truth, and we may be nearer.
            allowed, wide_errors = max(TOLERANCE, 8 * ulp), self._errors(got, truth)
            if blank or max(wide_errors.values()) < error:
                try:
                    return against(truth, wide_errors, allowed, wide=True)
                except MismatchError:
                    # With float32 sites, only the source itself shows how the other layers round.
                    if blank or ulp > 2**-23:
                        raise
            return against(self.tensors, errors, allowed, wide=False)
        return against(self.tensors, errors, TOLERANCE, wide=False)

    def _judge_against(
        self,
        tensors: Sequence[Value],
        ulp: float,
        nudge: float,
        want: Sequence[Feed],
        errors: dict[str, float],
        allowed: float,
        *,
        wide: bool,
    ) -> Verification:
        """`want` holds the source's results, which with `wide` were computed in float32."""
        feeds = list(map(widened_feed, self.feeds)) if wide else self.feeds
        summary = replace(self._summary, error=max(errors.values()), against_float32=wide)
        if self._is_blank(want):
            raise Uncheckable("its outputs hold no finite value on these inputs")
        doubtful = {name: error for name, error in errors.items() if error > allowed}
        if not doubtful:
            return summary
        moved = self._moved[wide, ulp]
        if any(error > 4 * moved[name] for name, error in doubtful.items()):
            nudged = self._source.nudged(tensors)
            run = (nudged.widened() if wide else nudged).runner()
            self._explain(doubtful, moved, run, feeds, want, tensors, max(ulp, nudge))
        return replace(summary, sensitivity=moved[max(doubtful, key=doubtful.__getitem__)])

    def _explain(
        self,
        doubtful: dict[str, float],
        moved: dict[str, float],
        run: Run,
        feeds: Sequence[Feed],
        want: Sequence[Feed],
        tensors: Sequence[Value],
        least: float,
    ) -> None:
        """Records how far nudges move the outputs. Raises if that leaves an error unexplained."""
        rng = np.random.default_rng(0)
        for size in _nudges(least):
            amount = {NUDGE: np.array(size, np.float32)}
            results = [run({**nudged_inputs(f, tensors, size, rng), **amount}) for f in feeds]
            for name, movement in self._errors(results, want).items():
                if np.isfinite(movement):
                    moved[name] = max(moved[name], movement)
            unexplained = [name for name, error in doubtful.items() if error > 4 * moved[name]]
            if not unexplained:
                return
        name = unexplained[0]
        if not np.isfinite(doubtful[name]):
            raise MismatchError(f'the output "{name}" has another shape, or is not finite')
        raise MismatchError(
            f'the output "{name}" differs by {doubtful[name]:.1e}; '
            f"rounding explains only {moved[name]:.1e}"
        )

    def _is_blank(self, results: Sequence[Feed]) -> bool:
        return not any(is_telling(run[name]) for run in results for name in self._outputs)

    def _errors(self, got: Sequence[Feed], want: Sequence[Feed]) -> dict[str, float]:
        return {
            name: difference([run[name] for run in got], [run[name] for run in want])
            for name in self._outputs
        }

    @cached_property
    def _float32_results(self) -> list[dict[str, Any]] | None:
        if not self._source.has_halves() or not memory.fits(2 * self._source.weight_bytes()):
            return None
        try:
            run = self._source.widened().runner()
            return [run(widened_feed(feed)) for feed in self.feeds]
        except ModelError:
            return None


def _ulp(values: Iterable[Value]) -> float:
    return max([2**-23, *(_ONE_ULP.get(value.dtype, 0) for value in values if value.dtype)])


def _nudges(least: float) -> list[float]:
    """A quantiser may hide the least nudge altogether, and yet be tipped by our rounding."""
    factors = (1, 8, 64) if least < 1e-5 else (1, 2)
    return [least * factor * (1 - i / 100) for factor in factors for i in range(4)]
