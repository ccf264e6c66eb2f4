"""Runs the checks for one fusion, and writes what they find into the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusion_pass.errors import ModelError
from fusion_pass.graph.kinds import reads_state
from fusion_pass.graph.view import HALVES, Feed, Graph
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

_LONG = (AUTO, "bf16", "int8")


@dataclass
class Verifier:
    source: Subject
    view: Graph
    sites: Sequence[tuple[Excerpt, SiteReport]]
    given: Sequence[Feed] | None
    faster_modes: Sequence[str]  # those that `auto` may try
    tolerance: float
    progress: Progress

    def verify(
        self, fused: Subject, report: Report, rounded: Subject | None, *, requantises: bool
    ) -> dict[str, str]:
        """Returns the mode that each op with `auto` is to get. Raises MismatchError.

        With `requantises`, the fused model may differ by as much as a step of 8 bits explains.
        `rounded` is the source with its quantised scores, if those have been taken out of it.
        """
        sites = [excerpt.site for excerpt, _ in self.sites]
        sampler = Sampler(self.view, sites, long=any(x.precision in _LONG for _, x in self.sites))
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
            entry.precision, own = modes[excerpt.op_name], measured[excerpt.op_name]
            if found := own.get(entry.precision):
                entry.gain = own["fp32"].seconds / found.seconds if found.seconds else None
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
        if rounded and whole:
            moved = difference(whole.run(fused), whole.run(rounded))
            report.notes.append(
                "the check is against the source without its rounding of scores and "
                f"probabilities; from the source itself, the outputs differ by {moved:.1e}"
            )
        report.notes += _notes_on_auto(measured, modes)
        return chosen

    def _compare(self, baseline: Baseline, fused: Subject, least: float) -> Verification:
        self.progress("Running the fused model", 0, 0)
        sites = [excerpt.site for excerpt, _ in self.sites]
        outputs = [site.output for site in sites]
        # A 16-bit query means that the source rounds its scores, even if the output is float32.
        queries = (site.attention.query.tensor for site in sites if site.output.dtype not in HALVES)
        outputs += [x for query in queries for x in query.values() if x.dtype in HALVES]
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
        own = self.source.computed_names()
        return {v.name for v in inputs if v.has_default or (v.producer and v.name in own)}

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
                for name, seconds in check.seconds().items() if self.faster_modes else ():
                    results[name] = replace(results[name], seconds=seconds)
        return measured

    def _settle(
        self,
        fused: Subject,
        measured: Mapping[str, Mapping[str, Measurement]],
        baseline: Baseline | None,
    ) -> dict[str, str]:
        modes = {excerpt.op_name: _first_mode(entry) for excerpt, entry in self.sites}
        options = {
            op: {mode: auto.Option(found.error, found.seconds) for mode, found in results.items()}
            for op, results in measured.items()
            if len(results) > 1
        }
        if not options:
            return modes
        self.progress("Choosing precisions", 0, 0)
        if baseline is None:
            return auto.choose(
                modes,
                options,
                lambda trial: all(options[op][trial[op]].error <= self.tolerance for op in options),
            )
        want = baseline.run(fused.with_precisions(dict.fromkeys(modes, "fp32")))
        return auto.choose(
            modes,
            options,
            lambda trial: (
                difference(baseline.run(fused.with_precisions(trial)), want) <= self.tolerance
            ),
        )


def _notes_on_auto(
    measured: Mapping[str, Mapping[str, Measurement]], modes: Mapping[str, str]
) -> list[str]:
    timed = {op: own for op, own in measured.items() if len(own) > 1}
    if not timed:
        return []
    if any(modes[op] != "fp32" for op in timed):
        before = sum(own["fp32"].seconds for own in timed.values())
        after = sum(own[modes[op]].seconds for op, own in timed.items())
        gain = before / after
        return [f"auto's choice makes attention {gain:.2f}× as fast as in fp32, as measured here"]
    gains = (own["fp32"].seconds / x.seconds for own in timed.values() for x in own.values())
    if (best := max(gains)) <= auto.CLEARLY_FASTER:
        return ["auto keeps fp32, as no mode is clearly faster on this machine and these inputs"]
    return [
        f"auto keeps fp32; with a larger tolerance, attention could be up to {best:.2f}× as fast"
    ]


def _first_mode(entry: SiteReport) -> str:
    return "fp32" if entry.precision in (AUTO, None) else str(entry.precision)
