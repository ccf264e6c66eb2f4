"""What fusing would gain on one model, as it is and with each option that may raise that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fusion_pass import folders, pipeline
from fusion_pass.api import fuse_with
from fusion_pass.cli.timing import accepted, medians, shapes_of
from fusion_pass.errors import FusionPassError, ModelError, OptionError
from fusion_pass.formats.onnx.load import load
from fusion_pass.formats.onnx.profile import attention_share
from fusion_pass.formats.onnx.sessions import Runner, names_cuda
from fusion_pass.formats.pair import open_pair
from fusion_pass.formats.sources import folder_of, is_openvino
from fusion_pass.graph.view import Feed
from fusion_pass.kernels.library import faster_modes
from fusion_pass.pipeline import Options
from fusion_pass.progress import Progress
from fusion_pass.verify.compare import difference
from fusion_pass.verify.given import read_inputs
from fusion_pass.verify.samples import Sampler, Trial
from fusion_pass.verify.subject import Run

_USUAL_BATCH = 8
_WORTH_A_MENTION = 1.05  # times the plain fusion's gain; less may be noise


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
class _Job:
    title: str
    feed: Feed
    # For a step of decoding: the same inputs, with room in each past for the new token.
    with_room: Feed | None = None


def forecast(model: Path, request: Request, progress: Progress) -> Iterator[str]:
    """The lines to print."""
    if not folder_of(model):
        yield from _Forecast(model, request, progress).lines()
        return
    names, notes = folders.chosen_models(model, Options())
    if request.inputs and len(names) > 1:
        raise OptionError(f"{model}: holds {len(names)} models, and inputs fit only one")
    yield from (f"Note: {note}." for note in notes)
    for name in names:
        yield from _Forecast(model / name, request, progress).lines()


class _Forecast:
    def __init__(self, model: Path, request: Request, progress: Progress) -> None:
        self._model, self._request, self._progress = model, request, progress
        device = None if names_cuda(request.device) else request.device
        in_openvino = is_openvino(model) or device is not None
        self._plain = Options("openvino" if in_openvino else None, device=device)
        self._in_ort_on_cpu = not in_openvino and request.device is None
        self._analysis = analysis = pipeline.analyse(model, progress, self._plain)
        self._sampler = Sampler(analysis.view, analysis.sites)
        sites = [site for site in analysis.sites if site.caches]
        self._presents = {a.name: b.name for site in sites for a, b in site.caches.items()}
        self._source_shares = all(site.attention.extent for site in sites)

    def lines(self) -> Iterator[str]:
        report = self._analysis.report
        yield f"{self._model}: can fuse {report.fused} of {len(report.sites)} sites."
        yield from (f"Note: {note}." for note in report.notes)
        if report.fused < len(report.sites):
            yield "`fusion-pass inspect` says why a site is left alone."
        for job in self._jobs() if report.fused else ():
            yield from self._lines_of(job)

    def _jobs(self) -> list[_Job]:
        request, sampler, length = self._request, self._sampler, self._request.length
        if request.inputs:
            feed = read_inputs(request.inputs, self._analysis.view)[0]
        elif self._presents and request.batch is None:
            prompt, step, with_room = (
                sampler.feed(sampler.step(*sizes), sampler.inputs)
                for sizes in ((length, 0, 0), (1, length, length), (1, length, length + 1))
            )
            return [
                _Job(f"A prompt of {length} tokens", prompt),
                _Job("The next token", step, with_room),
            ]
        else:
            batch = request.batch or (_USUAL_BATCH if sampler.takes_mask else 1)
            is_padded = request.padded or request.batch is None
            pair = open_pair(self._model, self._model, request.device)
            run, _ = pair.at_full_speed(0, request.threads)
            trial = Trial(batch, length, "right" if is_padded else "none")
            feed = accepted(run, sampler, trial, search=True)
        return [_Job(f"Inputs {shapes_of(feed)}", feed)]

    def _lines_of(self, job: _Job) -> Iterator[str]:
        yield f"{job.title}, medians of {self._request.runs} runs:"
        if self._in_ort_on_cpu:
            unpacked = fuse_with(self._model, Options(verify=False, pack=False)).model
            self._progress("Profiling", 0, 0)
            share = attention_share(load(self._model), unpacked, job.feed, self._request.threads)
            yield f"  Attention takes {share:.0%} of the original's time."
        if padding := self._sampler.padding_share(job.feed):
            yield f"  Padding takes about {padding:.0%} of it, which is its share of the tokens."
        usual, row = self._timed(job, self._plain)
        yield f"  {row}  fused"
        if self._plain.target and "GPU" in (self._plain.device or ""):
            yield from self._gpu_kernels(job, usual)
            return
        for flags, options in self._options(job, has_padding=padding > 0):
            try:
                gain, row = self._timed(job, replace(options, verify=False))
            except FusionPassError as error:
                yield f"  {flags} does not apply: {error}"
                continue
            if gain >= usual * _WORTH_A_MENTION:
                yield f"  {row}  with {flags}"

    def _gpu_kernels(self, job: _Job, stock_gain: float) -> Iterator[str]:
        """Which is fastest depends on the GPU, so each has a row."""
        from fusion_pass.formats.openvino.devices import device_limits
        from fusion_pass.formats.openvino.gpu.device import PORTABLE, SUB_GROUPS, VARIANT, choosing

        gains = {"--target openvino, the stock op": stock_gain * _WORTH_A_MENTION}
        options = replace(self._plain, target="openvino-gpu", verify=False)
        for variant in (PORTABLE, SUB_GROUPS):
            how = "--target openvino-gpu"
            if variant == SUB_GROUPS:
                if not device_limits(self._plain.device or "GPU").sub_groups:
                    yield "  This GPU lacks Intel's sub-groups, so we have no other variant."
                    break
                how += f", and {VARIANT}={variant} set where it is compiled"
            try:
                with choosing(variant):
                    gains[how], row = self._timed(job, options)
                yield f"  {row}  with {how}"
            except FusionPassError as error:
                yield f"  {how} does not apply: {error}"
        yield f"  Choose {max(gains, key=gains.__getitem__)}."

    def _options(self, job: _Job, *, has_padding: bool) -> Iterator[tuple[str, Options]]:
        own, flags = self._plain, ""
        if own.target:
            own = replace(own, target="openvino-cpu")
            flags = f"--target {own.target} "
            yield flags.strip(), own
        if has_padding:
            yield f"{flags}--unspecified-padding", replace(own, unspecified_padding=True)
        if job.with_room and self._in_ort_on_cpu and not self._source_shares:
            yield "--cache in-place", replace(own, cache="in-place")
        is_on_cpu = self._request.device in (None, "CPU")
        for mode in faster_modes() if is_on_cpu and not job.with_room else ():
            yield f"{flags}--softmax-precision {mode}", replace(own, softmax_precision=mode)

    def _timed(self, job: _Job, options: Options) -> tuple[float, str]:
        """The gain and its row. Only two sessions are open at a time, for a large model's sake."""
        request, fused = self._request, fuse_with(self._model, options, self._progress).model
        try:
            pair = open_pair(self._model, fused, request.device)
            (a, _), (b, _) = (pair.at_full_speed(which, request.threads) for which in (0, 1))
            moved = difference(b(job.feed), a(job.feed))
            entrants = [
                self._entrant(a, job, shares=self._source_shares),
                self._entrant(b, job, shares=self._source_shares or bool(options.cache)),
            ]
            before, after = medians(entrants, request.runs, self._progress)
        except ModelError as error:
            raise ModelError(f"{self._model}: {error}") from error
        effect = "changes padding" if options.unspecified_padding else f"differs {moved:.1e}"
        row = f"{before * 1000:9.2f} to {after * 1000:8.2f} ms  {before / after:5.2f}×  {effect:15}"
        return before / after, row

    def _entrant(self, run: Run, job: _Job, *, shares: bool) -> Callable[[], object]:
        if shares and job.with_room and self._in_ort_on_cpu and isinstance(run, Runner):
            return run.in_place(self._presents, job.with_room)
        return partial(run, job.feed)
