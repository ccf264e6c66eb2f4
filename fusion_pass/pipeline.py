"""The flow: load, view, match, lower, verify."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import cast

import onnx
import onnx_ir as ir

from fusion_pass import precision
from fusion_pass.attention import Precision
from fusion_pass.describe import describe
from fusion_pass.errors import MissingRuntimeError, OptionError
from fusion_pass.graph.onnx_convert import to_ir, to_proto
from fusion_pass.graph.onnx_editor import Editor
from fusion_pass.graph.onnx_load import ModelSource, load, name_of
from fusion_pass.graph.onnx_view import read_view
from fusion_pass.graph.view import Graph
from fusion_pass.lower import native
from fusion_pass.lower.native_op import precisions
from fusion_pass.match.site import Miss, Site
from fusion_pass.match.sites import find_sites
from fusion_pass.progress import Progress, silent
from fusion_pass.report import Report, SiteReport
from fusion_pass.runtime.library import has_bf16_products
from fusion_pass.runtime.ort import onnxruntime
from fusion_pass.verify.excerpt import Excerpts
from fusion_pass.verify.given import Inputs, read_inputs
from fusion_pass.verify.verifier import Verifier

DEFAULT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Options:
    target: str | None = None
    softmax_precision: precision.Request = "fp32"
    inputs: Inputs | None = None
    verify: bool = True
    tolerance: float = DEFAULT_TOLERANCE

    def __post_init__(self) -> None:
        if self.target not in (None, "native"):
            raise OptionError(
                f'the target "{self.target}" is not available; the only one is native'
            )
        precision.validate(self.softmax_precision)
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise OptionError("the tolerance must be a number that is not negative")


@dataclass(frozen=True)
class Analysis:
    """A model that has been read and matched, but not changed."""

    proto: onnx.ModelProto
    model: ir.Model
    view: Graph
    sites: list[Site]
    report: Report


def analyse(source: ModelSource, progress: Progress = silent) -> Analysis:
    progress("Reading", 0, 0)
    proto = load(source)
    model = to_ir(proto, name_of(source))
    progress("Matching", 0, 0)
    view = read_view(model)
    found = find_sites(
        view, partial(native.obstacle, model=model), name_masks=native.takes_named_masks(model)
    )
    report = Report(name_of(source), "native", [_entry(site) for site in found])
    if count := len(precisions(proto)):
        report.notes.append(f"the {count} fused ops that it has already are left as they are")
    return Analysis(proto, model, view, [site for site in found if isinstance(site, Site)], report)


def _entry(site: Site | Miss) -> SiteReport:
    if isinstance(site, Miss):
        return SiteReport(site.anchor.name, fused=False, reason=site.reason)
    return SiteReport(
        site.anchor.name, fused=True, description=describe(site.attention), notes=[*site.notes]
    )


def run(
    source: ModelSource, options: Options, progress: Progress = silent
) -> tuple[onnx.ModelProto, Report]:
    analysis = analyse(source, progress)
    model, view, report = analysis.model, analysis.view, analysis.report
    entries = [entry for entry in report.sites if entry.fused]
    modes = precision.assign(options.softmax_precision, [entry.name for entry in entries])
    given = None if options.inputs is None else read_inputs(options.inputs, view)
    report.verification.unchecked = (
        _why_not_verify(options, modes) if entries else "nothing changed"
    )
    if not entries:
        return analysis.proto, report
    verify = report.verification.unchecked is None
    before = to_proto(model, analysis.proto) if verify else None

    progress("Rewriting", 0, 0)
    editor, lowered = Editor(model, view), []
    for site, entry, mode in zip(analysis.sites, entries, modes, strict=True):
        entry.precision = mode
        stored = cast(Precision, "fp32" if mode == precision.AUTO else mode)
        op = native.lower(
            editor, replace(site, attention=replace(site.attention, precision=stored))
        )
        lowered.append((site, op, [editor.replace(*pair) for pair in site.replacements]))
    native.define_op(editor)
    excerpts = list(starmap(Excerpts(model, view).cut, lowered)) if verify else []
    editor.commit()
    fused = to_proto(model, analysis.proto)

    for site, entry in zip(analysis.sites, entries, strict=True):
        if site.anchor.handle.graph is not None:
            entry.notes.append("the source's own nodes stay too, as other nodes need them")
    if before is not None:
        sites = list(zip(excerpts, entries, strict=True))
        fused = Verifier(before, view, sites, given, options.tolerance, progress).verify(
            fused, report
        )
    report.notes += _precision_notes({entry.precision for entry in entries})
    return fused, report


def _why_not_verify(options: Options, modes: list[str]) -> str | None:
    if not options.verify:
        if precision.AUTO in modes:
            raise OptionError("auto chooses by measuring, so it needs verification to be on")
        return "verification was turned off"
    try:
        onnxruntime()
    except MissingRuntimeError as error:
        if precision.AUTO in modes:
            raise MissingRuntimeError(f"auto chooses by measuring, but {error}") from error
        return str(error)
    return None


def _precision_notes(modes: set[str | None]) -> list[str]:
    """Where the kernel computes more precisely than it was asked to."""
    notes = []
    if "fp16" in modes:
        notes.append("on CPUs, fp16 rounds only the probabilities; the products stay in fp32")
    with suppress(MissingRuntimeError):
        if "bf16" in modes and not has_bf16_products():
            notes.append(
                "this CPU has no AVX-512 bf16 instructions, so here bf16 rounds only the "
                "probabilities; the products stay in fp32"
            )
    return notes
