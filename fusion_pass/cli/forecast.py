"""What fusing would gain on one model, as it is and with each option that may raise that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from fusion_pass import folders, pipeline
from fusion_pass.api import Result, fuse_with
from fusion_pass.cli.jobs import Job, Request, jobs_for
from fusion_pass.cli.timing import medians
from fusion_pass.errors import FusionPassError, ModelError, OptionError
from fusion_pass.formats.onnx.load import load
from fusion_pass.formats.onnx.profile import attention_share
from fusion_pass.formats.onnx.sessions import Runner, names_cuda
from fusion_pass.formats.pair import open_pair
from fusion_pass.formats.sources import ModelSource, folder_of, is_openvino
from fusion_pass.kernels.library import faster_modes
from fusion_pass.pipeline import Options
from fusion_pass.progress import Progress
from fusion_pass.verify.compare import difference
from fusion_pass.verify.subject import Run

_WORTH_A_MENTION = 1.05  # times the plain fusion's gain; less may be noise


class _Choice(NamedTuple):
    flags: str
    options: Options
    setting: Callable[[], AbstractContextManager[None]] = nullcontext


class _Row(NamedTuple):
    before: float
    after: float
    effect: str

    def __str__(self) -> str:
        times = f"{self.before * 1000:9.2f} to {self.after * 1000:8.2f} ms"
        return f"{times}  {self.gain:5.2f}×  {self.effect:15}"

    @property
    def gain(self) -> float:
        return self.before / self.after

    def beats(self, other: _Row) -> bool:
        """Noise in the original's time alone must not recommend an option."""
        return self.gain >= other.gain * _WORTH_A_MENTION and self.after < other.after


def forecast(model: Path, request: Request, progress: Progress) -> Iterator[str]:
    """The lines to print. In a folder, a model that fails does not stop the others."""
    if not folder_of(model):
        yield from _Forecast(model, request, progress).lines()
        return
    names, notes = folders.chosen_models(model, Options())
    if request.inputs and len(names) > 1:
        raise OptionError(f"{model}: holds {len(names)} models, and inputs fit only one")
    yield from (f"Note: {note}." for note in notes)
    failures = []
    for name in names:
        try:
            yield from _Forecast(model / name, request, progress).lines()
        except ModelError as error:
            failures.append(str(error))
    if failures:
        raise ModelError("; ".join(failures))


class _Forecast:
    def __init__(self, model: Path, request: Request, progress: Progress) -> None:
        self._model, self._request, self._progress = model, request, progress
        device = None if names_cuda(request.device) else request.device
        in_openvino = is_openvino(model) or device is not None
        self._plain = Options("openvino" if in_openvino else None, device=device)
        self._in_ort_on_cpu = not in_openvino and request.device is None
        # Our own op takes the most sites, and tells which inputs are a cache.
        own = Options("openvino-cpu" if in_openvino else None)
        self._analysis = pipeline.analyse(model, progress, own)
        sites = [site for site in self._analysis.sites if site.caches]
        self._presents = {a.name: b.name for site in sites for a, b in site.caches.items()}
        self._source_shares = all(site.attention.extent for site in sites)

    def lines(self) -> Iterator[str]:
        report = self._analysis.report
        yield f"{self._model}: can fuse {report.fused} of {len(report.sites)} sites."
        yield from (f"Note: {note}." for note in report.notes)
        if report.fused < len(report.sites):
            yield "`fusion-pass inspect` says why a site is left alone."
        if self._analysis.draft.fused_already:
            yield "`fusion-pass bench ORIGINAL FUSED` times a fused model against its original."
        if not report.fused:
            return
        try:
            run, platform = self._original
            jobs, note = jobs_for(self._analysis, run, self._request)
        except ModelError as error:
            raise ModelError(f"{self._model}: {error}") from error
        yield from [f"Note: {note}."] if note else []
        yield f"{platform}. Medians of {self._request.runs} runs."
        for job in jobs:
            yield from self._lines_of(job)

    @cached_property
    def _original(self) -> tuple[Run, str]:
        """Only one other session is open at a time, for a large model's sake."""
        pair = open_pair(self._model, self._model, self._request.device)
        return pair.at_full_speed(0, self._request.threads)

    @cached_property
    def _fused(self) -> Result:
        return fuse_with(self._model, self._plain, self._progress)

    def _lines_of(self, job: Job) -> Iterator[str]:
        yield f"{job.title}:"
        if self._in_ort_on_cpu:
            unpacked = fuse_with(self._model, Options(verify=False, pack=False)).model
            self._progress("Profiling", 0, 0)
            share = attention_share(load(self._model), unpacked, job.feed, self._request.threads)
            yield f"  Attention takes {share:.0%} of the original's time."
        if job.padding:
            yield f"  Padding takes about {job.padding:.0%} of it, its share of the tokens."
        usual = self._timed(job, self._fused.model, self._plain)
        count = self._fused.report.fused
        yield f"  {usual}  fused" + f", at {count} sites" * (count < self._analysis.report.fused)
        # Which kernel is fastest depends on the GPU, so there each has a row.
        on_gpu = bool(self._plain.target) and "GPU" in (self._plain.device or "")
        better = {}
        for choice in self._gpu_kernels() if on_gpu else self._options(job):
            if isinstance(choice, str):
                yield f"  {choice}"
                continue
            try:
                with choice.setting():
                    options = replace(choice.options, verify=False)
                    fused = fuse_with(self._model, options, self._progress).model
                    row = self._timed(job, fused, options)
            except FusionPassError as error:
                yield f"  {choice.flags} does not apply: {error}"
                continue
            if row.beats(usual):
                better[choice.flags] = row.gain
            if on_gpu or row.beats(usual):
                yield f"  {row}  with {choice.flags}"
        if on_gpu:
            stock = "--target openvino, the stock op"
            yield f"  Choose {max(better, key=better.__getitem__, default=stock)}."

    def _gpu_kernels(self) -> Iterator[_Choice | str]:
        from fusion_pass.formats.openvino.devices import device_limits
        from fusion_pass.formats.openvino.gpu.device import PORTABLE, SUB_GROUPS, VARIANT, choosing

        flags, options = "--target openvino-gpu", replace(self._plain, target="openvino-gpu")
        yield _Choice(flags, options, partial(choosing, PORTABLE))
        if device_limits(self._plain.device or "GPU").sub_groups:
            flags += f", and {VARIANT}={SUB_GROUPS} set where it is compiled"
            yield _Choice(flags, options, partial(choosing, SUB_GROUPS))
        else:
            yield "This GPU lacks Intel's sub-groups, so we have no other variant."

    def _options(self, job: Job) -> Iterator[_Choice]:
        own, flags = self._plain, ""
        if own.target:
            own = replace(own, target="openvino-cpu")
            flags = f"--target {own.target} "
            yield _Choice(flags.strip(), own)
        if job.padding:
            yield _Choice(f"{flags}--unspecified-padding", replace(own, unspecified_padding=True))
        if job.with_room and self._in_ort_on_cpu and not self._source_shares:
            yield _Choice("--cache in-place", replace(own, cache="in-place"))
        is_on_cpu = self._request.device in (None, "CPU")
        for mode in faster_modes() if is_on_cpu and not job.with_room else ():
            yield _Choice(
                f"{flags}--softmax-precision {mode}", replace(own, softmax_precision=mode)
            )

    def _timed(self, job: Job, fused: ModelSource, options: Options) -> _Row:
        request = self._request
        try:
            a, _ = self._original
            b, _ = open_pair(self._model, fused, request.device).at_full_speed(1, request.threads)
            moved = difference(b(job.feed), a(job.feed))
            entrants = [
                self._entrant(a, job, shares=self._source_shares),
                self._entrant(b, job, shares=self._source_shares or bool(options.cache)),
            ]
            before, after = medians(entrants, request.runs, self._progress)
        except ModelError as error:
            raise ModelError(f"{self._model}: {error}") from error
        effect = "changes padding" if options.unspecified_padding else f"differs {moved:.1e}"
        return _Row(before, after, effect)

    def _entrant(self, run: Run, job: Job, *, shares: bool) -> Callable[[], object]:
        if shares and job.with_room and self._in_ort_on_cpu and isinstance(run, Runner):
            return run.in_place(self._presents, job.with_room)
        return partial(run, job.feed)
