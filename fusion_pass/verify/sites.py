"""The gate: each fused op against the subgraph that it replaced, both computed in float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusion_pass.errors import MismatchError, ModelError
from fusion_pass.graph.view import HALVES, Array, Feed, Unknown
from fusion_pass.op import reference
from fusion_pass.op.attention import Layout, Operand
from fusion_pass.op.precision import BOUNDS
from fusion_pass.op.step import unfolded
from fusion_pass.verify import auto, memory
from fusion_pass.verify.compare import difference, is_telling
from fusion_pass.verify.excerpt import Excerpt, output_name
from fusion_pass.verify.feeds import nudged_inputs, widened_feed
from fusion_pass.verify.samples import Sampler
from fusion_pass.verify.subject import Run

ROUNDING = 2e-5  # two orders of summation in float32, relative to the largest output
_LEAST_NUDGE = 2**-15  # enough to flip the rounding of a score that -10000 is added to


@dataclass(frozen=True)
class Measurement:
    error: float
    largest_score: float
    seconds: float = 0.0  # if `auto` has timed it


class SiteCheck:
    """Raises ModelError if the source's subgraph cannot be run."""

    def __init__(self, excerpt: Excerpt, captured: Sequence[Feed], sampler: Sampler) -> None:
        self._excerpt = excerpt
        self._source = excerpt.source.widened().runner()
        self._fused: dict[str, Run] = {}
        self._runs: list[tuple[Feed, dict[str, Array]]] = []
        names = [value.name for value in excerpt.inputs]
        self.captured = bool(captured) and all(name in captured[0] for name in names)
        if self.captured:
            for tensors in captured:
                self._add({name: tensors[name] for name in names})
        if not self._runs:
            self.captured = False
            self._generate(sampler)

    def _add(self, feed: Feed) -> None:
        feed = widened_feed(feed)
        if is_telling(want := self._source(feed)):
            self._runs.append((feed, want))

    def _generate(self, sampler: Sampler) -> None:
        anchor = self._excerpt.site.anchor
        failure = "its tensors are too large for this machine, or hold no finite result"
        for trial in sampler.trials:
            for sample in sampler.samples(trial, anchor.graph.facts):
                try:
                    if memory.fits(
                        memory.largest_tensor([*self._excerpt.inputs, anchor.output], sample)
                    ):
                        self._add(sampler.feed(sample, self._excerpt.inputs))
                        break
                except (ModelError, Unknown) as error:
                    failure = str(error)
        if not self._runs:
            raise ModelError(failure)

    def measure(self, mode: str) -> Measurement:
        """Raises MismatchError if the error is more than the mode and rounding explain."""
        excerpt, name = self._excerpt, self._excerpt.site.anchor.name
        worst = largest = 0.0
        try:
            fused = excerpt.fused.widened().with_precisions({excerpt.op_name: mode})
            self._fused[mode] = fused.runner()
            results = self._run_fused(mode)
        except ModelError as error:
            if excerpt.needs_more and not self.captured:
                raise  # nothing has shown that the generated tensors fit together
            raise MismatchError(f'site "{name}" fails once fused: {error}') from error
        for (feed, want), got in zip(self._runs, results, strict=True):
            found, allowed = difference(got, want), ROUNDING + BOUNDS[mode].weights
            if found > allowed and found > allowed + 4 * self._sensitivity(feed, want, mode):
                raise MismatchError(f'site "{name}" differs from its source by {found:.1e}')
            worst = max(worst, found)
            query, key = (got[output_name(len(want) + index)] for index in range(2))
            largest = max(largest, self._largest_score(query, key))
        return Measurement(worst, largest)

    def seconds(self) -> dict[str, float]:
        """What the site takes on its inputs, in each mode that has been measured."""
        return auto.timed({mode: partial(self._run_fused, mode) for mode in self._fused})

    def _run_fused(self, mode: str) -> list[dict[str, Array]]:
        return [self._fused[mode](feed) for feed, _ in self._runs]

    def _sensitivity(self, feed: Feed, want: dict[str, Array], mode: str) -> float:
        """How far the source's own output moves when Q, K and V are rounded another way."""
        rng = np.random.default_rng(0)
        size = max(_LEAST_NUDGE, BOUNDS[mode].operands)
        if self._excerpt.site.result.dtype in HALVES:  # its constants were rounded to 16 bits
            size = max(size, 2**-8)
        feeds = (nudged_inputs(feed, self._excerpt.operands, size, rng) for _ in range(4))
        movements = [difference(self._source(moved), want) for moved in feeds]
        return max(filter(np.isfinite, movements), default=0.0)

    def _largest_score(self, query: Array, key: Array) -> float:
        """In magnitude, before or after the scale, whichever is larger in the source."""
        site = self._excerpt.site
        plain, _ = unfolded(site.anchor.graph.facts, site.attention)
        q, k = (
            reference.logical(
                Operand(x, Layout(layout.order, layout.merged_heads * (x.ndim == 3)))
            ).astype(np.float32)
            for x, layout in ((query, plain.query.layout), (key, plain.key.layout))
        )
        group, largest = q.shape[1] // k.shape[1], 0.0
        with np.errstate(all="ignore"):
            for head in range(q.shape[1]):
                scores = np.abs(q[:, head] @ k[:, head // group].swapaxes(1, 2))
                largest = max(largest, float(scores[np.isfinite(scores)].max(initial=0.0)))
        return largest * max(abs(site.early_scale), abs(site.attention.scale))
