"""Runs the checks for one fusion, and writes what they find into the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusion_pass.errors import ModelError
from fusion_pass.graph.kinds import reads_state
from fusion_pass.graph.names import PREFIX
from fusion_pass.graph.view import Feed, Graph
from fusion_pass.op.precision import AUTO, BOUNDS, FP16_MAX
from fusion_pass.progress import Progress
from fusion_pass.report import Report, SiteReport, Verification
from fusion_pass.verify import auto
from fusion_pass.verify.compare import difference
from fusion_pass.verify.excerpt import Excerpt
from fusion_pass.verify.generation import STEPS, Generation
from fusion_pass.verify.samples import Sampler
from fusion_pass.verify.sites import ROUNDING, Measurement, SiteCheck
from fusion_pass.verify.subject import Subject
from fusion_pass.verify.whole import Baseline, Uncheckable


@dataclass
class Verifier:
    source: Subject
    view: Graph
    sites: Sequence[tuple[Excerpt, SiteReport]]
    given: Sequence[Feed] | None
    faster_modes: Sequence[str]  # those that `auto` may try, slowest first
    tolerance: float
    progress: Progress

    def verify(self, fused: Subject, report: Report, *, requantises: bool) -> dict[str, str]:
        """Returns the mode that each op with `auto` is to get. Raises MismatchError.

        With `requantises`, the fused model may differ by as much as a step of 8 bits explains.
        """
        sites = [excerpt.site for excerpt, _ in self.sites]
        sampler = Sampler(self.view, sites)
        generation = Generation(self.view, sites, sampler)
        baseline, unchecked = None, None
        self.progress("Running the source", 0, 0)
        try:
            baseline = Baseline(
                self.source, self.view, sampler, self.given, self._captures(), generation
            )
            baseline.require_repeatable()
        except Uncheckable as reason:
            unchecked = str(reason)
        except ModelError as error:
            raise ModelError(f"{report.model}: the inputs do not fit it: {error}") from error

        measured = self._check_sites(baseline, sampler)
        whole = None if unchecked else baseline
        modes = self._settle(fused, measured, whole)
        chosen = {x.op_name: modes[x.op_name] for x, entry in self.sites if entry.precision == AUTO}
        fused = fused.with_precisions(chosen) if chosen else fused
        for excerpt, entry in self.sites:
            entry.precision = modes[excerpt.op_name]
            if found := measured[excerpt.op_name].get(entry.precision):
                entry.error, entry.largest_score = found.error, found.largest_score
                if found.largest_score > FP16_MAX:
                    entry.notes.append(
                        f"its scores reach {found.largest_score:.3g}, which overflows float16"
                    )
        report.verification = (
            self._compare(whole, fused, requantises / 255) if whole else Verification(unchecked)
        )
        if report.verification.steps == STEPS:
            report.verification.shared_cache = generation.check_shared(fused)
        return chosen

    def _compare(self, baseline: Baseline, fused: Subject, least: float) -> Verification:
        self.progress("Running the fused model", 0, 0)
        outputs = [excerpt.site.output for excerpt, _ in self.sites]
        # The nudge is one ulp, unless a lossy mode or an ill-conditioned site has shown more.
        lossy = [e for _, e in self.sites if e.precision != "fp32" or (e.error or 0) > ROUNDING]
        nudge = max((e.error or BOUNDS[_first_mode(e)].weights for e in lossy), default=0.0)
        try:
            return baseline.compare(fused, outputs, max(nudge, least))
        except Uncheckable as reason:
            return Verification(str(reason))

    def _captures(self) -> set[str]:
        """Only the main graph's tensors can be made outputs, and only the source's own."""
        inputs = (value for excerpt, _ in self.sites for value in excerpt.inputs)
        return {
            v.name
            for v in inputs
            if v.has_default
            or (
                v.producer
                and v.producer.graph is self.view
                and not v.producer.name.startswith(PREFIX)
            )
        }

    def _check_sites(
        self, baseline: Baseline | None, sampler: Sampler
    ) -> dict[str, dict[str, Measurement]]:
        """For each op, a measurement in every mode that it may get."""
        measured: dict[str, dict[str, Measurement]] = {}
        # Each run starts from the initial state, so only generated tensors can fill a KV cache.
        stateful = any(map(reads_state, self.view.nodes))
        tensors = baseline.tensors if baseline and not stateful else []
        for index, (excerpt, entry) in enumerate(self.sites):
            self.progress("Checking sites", index, len(self.sites))
            measured[excerpt.op_name] = results = {}
            # A branch may be invalid for the inputs of a run that did not take it.
            captured = tensors if excerpt.site.anchor.graph is self.view else []
            mode = _first_mode(entry)
            try:
                check = SiteCheck(excerpt, captured, sampler)
                results[mode] = check.measure(mode)
            except ModelError as error:
                entry.notes.append(f"not checked: {error}")
                continue
            entry.checked_on = "captured" if check.captured else "generated"
            if entry.precision == AUTO and results[mode].largest_score <= FP16_MAX:
                results |= {faster: check.measure(faster) for faster in self.faster_modes}
        return measured

    def _settle(
        self,
        fused: Subject,
        measured: Mapping[str, Mapping[str, Measurement]],
        baseline: Baseline | None,
    ) -> dict[str, str]:
        modes = {excerpt.op_name: _first_mode(entry) for excerpt, entry in self.sites}
        errors = {
            op: {mode: found.error for mode, found in results.items()}
            for op, results in measured.items()
            if len(results) > 1
        }
        if not errors:
            return modes
        self.progress("Choosing precisions", 0, 0)
        if baseline is None:
            return auto.choose(
                modes,
                errors,
                lambda trial: all(errors[op][trial[op]] <= self.tolerance for op in errors),
            )
        want = baseline.run(fused.with_precisions(dict.fromkeys(modes, "fp32")))
        return auto.choose(
            modes,
            errors,
            lambda trial: (
                difference(baseline.run(fused.with_precisions(trial)), want) <= self.tolerance
            ),
        )


def _first_mode(entry: SiteReport) -> str:
    return "fp32" if entry.precision in (AUTO, None) else str(entry.precision)
