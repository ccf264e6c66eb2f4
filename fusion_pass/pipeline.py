"""The flow: load, view, match, lower, verify."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from fusion_pass.errors import MismatchError, MissingRuntimeError, ModelError, OptionError
from fusion_pass.formats.choice import TARGETS, open_draft
from fusion_pass.formats.draft import Draft, Evidence, PackingFailure, SiteFailure
from fusion_pass.formats.sources import ModelSource, name_of
from fusion_pass.graph.names import INLINED
from fusion_pass.graph.view import Graph
from fusion_pass.match.describe import dense_notes, describe
from fusion_pass.match.site import Miss, Site
from fusion_pass.match.sites import find_sites
from fusion_pass.op import precision
from fusion_pass.op.attention import Precision
from fusion_pass.passes.in_place import in_place
from fusion_pass.passes.quantised import with_whole_numbers
from fusion_pass.progress import Progress, silent
from fusion_pass.report import Report, SiteReport
from fusion_pass.verify.given import Inputs, read_inputs
from fusion_pass.verify.verifier import Verifier

T = TypeVar("T")

DEFAULT_TOLERANCE = 1e-3
_CPU_KERNEL = ("native", "openvino-cpu")  # the targets that run it
_UNROUNDED = "the source rounds its scores or probabilities to integers, and the op does not"


@dataclass(frozen=True)
class Options:
    target: str | None = None
    softmax_precision: precision.Request = "fp32"
    inputs: Inputs | None = None
    verify: bool = True
    tolerance: float = DEFAULT_TOLERANCE
    device: str | None = None
    unspecified_padding: bool = False
    cache: str | None = None
    pack: bool = True

    def __post_init__(self) -> None:
        if self.target not in (None, *TARGETS):
            raise OptionError(
                f'the target "{self.target}" is not available; choose from {", ".join(TARGETS)}'
            )
        if self.cache not in (None, "in-place"):
            raise OptionError(f'the cache "{self.cache}" is not available; choose in-place')
        if self.cache and self.target not in (None, "native"):
            raise OptionError("only the target native can keep a cache in place")
        precision.validate(self.softmax_precision)
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise OptionError("the tolerance must be a number that is not negative")


@dataclass(frozen=True)
class Analysis:
    """A model that has been read and matched, but not changed."""

    draft: Draft
    sites: list[Site]
    report: Report

    @property
    def view(self) -> Graph:
        return self.draft.view


def analyse(
    source: ModelSource,
    progress: Progress = silent,
    options: Options | None = None,
    failed: Mapping[int, str] | None = None,
) -> Analysis:
    """`failed` gives the reasons to leave some sites alone, by their places in the report."""
    options = options or Options()
    progress("Reading", 0, 0)
    draft, found = _matched(source, options, progress, failed or {})
    report = Report(name_of(source), draft.target, [_entry(site, draft) for site in found])
    if count := draft.fused_already:
        report.notes.append(
            f"the {count} fused ops that it has already are left as they are, precision too"
        )
        if options.unspecified_padding and not any(isinstance(site, Site) for site in found):
            report.notes.append("to gain from unspecified padding, fuse the original")
    if count := sum(INLINED in x.name for site in found for x in site.anchor.outputs):
        report.notes.append(
            f"{count} sites are the body of our op, which a tool without our library has inlined; "
            "the kernel runs only once they are fused again"
        )
    return Analysis(draft, [site for site in found if isinstance(site, Site)], report)


def _matched(
    source: ModelSource, options: Options, progress: Progress, failed: Mapping[int, str]
) -> tuple[Draft, list[Site | Miss]]:
    """A site that is left alone must keep its rounding, so that takes another start."""
    failed, rounded = dict(failed), set[str]()

    def is_int8(name: str) -> bool:
        return name not in rounded and precision.mode_of(options.softmax_precision, name) == "int8"

    while True:
        draft = open_draft(
            source, options.target, options.device, options.unspecified_padding, options.pack
        )
        unrounded = draft.unround(is_int8)
        progress("Matching", 0, 0)
        found = find_sites(draft.view, draft.obstacle, draft.masks)
        found = [site for site in found if not draft.is_settled(site.anchor)]
        count = len(rounded)
        for index, site in enumerate(found):
            site = found[index] = Miss(site.anchor, failed[index]) if index in failed else site
            if site.anchor.name not in unrounded:
                continue
            if isinstance(site, Miss):
                failed[index] = site.reason
                rounded.add(site.anchor.name)
            else:
                found[index] = replace(site, notes=(*site.notes, _UNROUNDED))
        if len(rounded) == count:
            return draft, found


def _entry(site: Site | Miss, draft: Draft) -> SiteReport:
    if isinstance(site, Miss):
        return SiteReport(site.anchor.name, fused=False, reason=site.reason)
    notes, dense = [*site.notes, *dense_notes(site)], draft.is_dense(site)
    if dense and not site.is_dense:
        notes.append("its masks become one tensor of Sq × Sk, as the stock op takes no other form")
    return SiteReport(site.anchor.name, True, description=describe(site), notes=notes, dense=dense)


def run(source: ModelSource, options: Options, progress: Progress = silent) -> tuple[Any, Report]:
    """The fused model is an onnx.ModelProto or an ov.Model, as the target has it."""
    return _until_it_works(_rewrite, source, options, progress)


def inspect(source: ModelSource, options: Options, progress: Progress = silent) -> Report:
    """What `run` would do. Packing is decided on the fused graph, so that is built if need be."""
    return _until_it_works(_foresee, source, options, progress)


def _foresee(analysis: Analysis, options: Options, progress: Progress) -> Report:
    draft, report = analysis.draft, analysis.report
    if analysis.sites and draft.may_pack(analysis.sites):
        draft.rewrite(analysis.sites, evidence=False)
        for site, entry in zip(analysis.sites, (x for x in report.sites if x.fused), strict=True):
            entry.packed = draft.is_packed(site.anchor)
        report.notes += draft.model_notes(())
    return report


def _until_it_works(
    step: Callable[[Analysis, Options, Progress], T],
    source: ModelSource,
    options: Options,
    progress: Progress,
) -> T:
    """Starts again without whatever a bug of ours has struck."""
    failed: dict[int, str] = {}
    notes: list[str] = []
    while True:
        analysis = analyse(source, progress, options, failed)
        analysis.report.notes += notes
        try:
            return step(analysis, options, progress)
        except PackingFailure as failure:
            options = replace(options, pack=False)
            notes = [f"the tokens are not packed: {failure}"]
        except SiteFailure as failure:
            places = (i for i, entry in enumerate(analysis.report.sites) if entry.fused)
            pairs = zip(places, analysis.sites, strict=True)
            failed |= {i: str(failure) for i, site in pairs if site.anchor is failure.site.anchor}


def _rewrite(analysis: Analysis, options: Options, progress: Progress) -> tuple[Any, Report]:
    draft, view, report = analysis.draft, analysis.view, analysis.report
    entries = [entry for entry in report.sites if entry.fused]
    modes = precision.assign(options.softmax_precision, [entry.name for entry in entries])
    given = None if options.inputs is None else read_inputs(options.inputs, view)
    sites, plan = list(map(_with_precision, analysis.sites, modes)), None
    if draft.target in _CPU_KERNEL:
        sites = [with_whole_numbers(x) if x.attention.precision == "int8" else x for x in sites]
    if options.cache:
        sites, plan = in_place(view, sites)
        report.notes += [plan.note] if plan else []
    if not entries:
        report.verification.unchecked = "nothing changed"
        return draft.finish({}), report
    report.verification.unchecked = _why_not_verify(draft, options, modes)

    progress("Rewriting", 0, 0)
    evidence = draft.rewrite(sites, evidence=report.verification.unchecked is None, in_place=plan)
    for site, entry, mode in zip(sites, entries, modes, strict=True):
        entry.precision, entry.packed = mode, draft.is_packed(site.anchor)
        entry.notes += draft.site_notes(site.anchor)
        if draft.still_holds(site.anchor):
            entry.notes.append("the source's own nodes stay too, as other nodes need them")
    if options.unspecified_padding and draft.target not in _CPU_KERNEL:
        report.notes.append("the outputs at padded positions are unspecified, and were not checked")
    chosen = {}
    if evidence:
        report.notes += evidence.notes
        if precision.AUTO in modes and not evidence.faster_modes:
            report.notes.append("auto keeps fp32, as no faster mode can be measured here")

        def verify(own: Evidence) -> dict[str, str]:
            pairs = list(zip(own.excerpts, entries, strict=True))
            verifier = Verifier(
                own.source, view, pairs, given, own.faster_modes, options.tolerance, progress
            )
            return verifier.verify(own.fused, report, own.rounded, requantises=own.requantises)

        chosen = _with_the_cause(verify, evidence)
    report.notes += draft.model_notes({entry.precision for entry in entries})
    return draft.finish(chosen), report


def _with_the_cause(verify: Callable[[Evidence], T], evidence: Evidence) -> T:
    """Where it can tell what a mismatch comes from, it raises an error that says so."""
    try:
        return verify(evidence)
    except MismatchError as error:
        if evidence.checks_sizes:
            raise PackingFailure("the model takes inputs that differ in batch or length") from error
        if evidence.suspect is None:
            raise
        without, verdict = evidence.suspect
        try:
            verify(without(evidence))
        except (MismatchError, ModelError):
            raise error from None
        raise MismatchError(f"{str(error).rstrip('.')}. {verdict}") from error


def _with_precision(site: Site, mode: str) -> Site:
    stored = cast(Precision, "fp32" if mode == precision.AUTO else mode)
    return replace(site, attention=replace(site.attention, precision=stored))


def _why_not_verify(draft: Draft, options: Options, modes: list[str]) -> str | None:
    if not options.verify:
        if precision.AUTO in modes:
            raise OptionError("auto chooses by measuring, so it needs verification to be on")
        return "verification was turned off"
    try:
        draft.require_runtime()
    except MissingRuntimeError as error:
        if precision.AUTO in modes:
            raise MissingRuntimeError(f"auto chooses by measuring, but {error}") from error
        return str(error)
    return None
