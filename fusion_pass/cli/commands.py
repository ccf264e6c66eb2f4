"""Each command's arguments and help. The work is done elsewhere."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fusion_pass import folders, pipeline
from fusion_pass.api import fuse_with
from fusion_pass.bundle import make_bundle
from fusion_pass.cli.comparison import verify_pair
from fusion_pass.cli.doctor import examine
from fusion_pass.cli.forecast import forecast
from fusion_pass.cli.jobs import Request
from fusion_pass.cli.parameters import (
    Cache,
    Device,
    First,
    Inputs,
    Model,
    ModelOrFolder,
    Pack,
    Padding,
    PairDevice,
    Precision,
    ReportFile,
    Second,
    SitePrecisions,
    Target,
    Tolerance,
    Verify,
    precision_request,
)
from fusion_pass.cli.terminal import (
    NOT_ALL_FUSED,
    failure,
    is_standard_output,
    progress_bar,
    say,
    short_errors,
    show,
)
from fusion_pass.cli.timing import time_models
from fusion_pass.errors import MissingRuntimeError, OptionError
from fusion_pass.formats.choice import ONNX_TARGETS
from fusion_pass.formats.files import atomically
from fusion_pass.formats.onnx.demo import demo_model
from fusion_pass.formats.onnx.load import source_weights
from fusion_pass.formats.onnx.save import require_onnx_name
from fusion_pass.formats.sources import ModelSource, folder_of, weights_file
from fusion_pass.releases import own_release
from fusion_pass.report import Report, render
from fusion_pass.verify.samples import Trial

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"fusion-pass {own_release()}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fuse MatMul-Softmax-MatMul attention into one op that runs on a flash-attention kernel.

    Start with `fusion-pass demo`, or with `fusion-pass fuse model.onnx -o fused.onnx`.

    The exit status is 0 on success, 1 if results differ, 2 for bad input, and 3 if
    `fuse --require-all` finds a site that is left alone.
    """


@app.command()
def fuse(
    model: ModelOrFolder,
    output: Annotated[
        str,
        Option(
            "--output", "-o", metavar="OUT", help="The file or folder to write. It may be MODEL."
        ),
    ],
    target: Target = None,
    softmax_precision: Precision = "fp32",
    site_precision: SitePrecisions = None,
    tolerance: Tolerance = pipeline.DEFAULT_TOLERANCE,
    inputs: Inputs = None,
    report: ReportFile = None,
    verify: Verify = True,
    device: Device = None,
    unspecified_padding: Padding = False,
    cache: Cache = None,
    pack: Pack = True,
    require_all: Annotated[
        bool,
        Option("--require-all", help="If a site is left alone, write nothing and exit with 3."),
    ] = False,
) -> None:
    """Rewrite each attention into one fused op, check the result, and save it.

    If the check finds a real difference, nothing is written. A `native` output runs in any ONNX
    Runtime, and on our kernel once the session registers `fusion_pass.library_path()`. An
    `openvino-cpu` or `openvino-gpu` output needs `fusion_pass.compile_openvino`.
    """
    with short_errors():
        _protect(report, model, output, inputs)
        if folder_of(model):
            _require_outside(report, Path(output), "folder")
            folders.require_writable(model, Path(output))
        else:
            require_onnx_name(Path(output))
        precisions = precision_request(softmax_precision, site_precision)
        options = pipeline.Options(
            target, precisions, inputs, verify, tolerance, device, unspecified_padding, cache, pack
        )
        with progress_bar() as progress:
            result = fuse_with(model, options, progress)
        if require_all:
            _require_all(model, options, result.report)
        with progress_bar() as progress:
            progress("Saving", 0, 0)
            result.save(output)
        if output.endswith(".xml") and result.report.target in ONNX_TARGETS:
            result.report.notes.append(
                "the file is ONNX despite its name; --target openvino writes IR"
            )
        _publish(result.report, report, wrote=output)


@app.command()
def inspect(
    model: ModelOrFolder,
    report: ReportFile = None,
    target: Target = None,
    unspecified_padding: Padding = False,
    softmax_precision: Precision = "fp32",
) -> None:
    """List every attention site: what it is, or why it would be left alone.

    This neither runs nor changes the model.
    """
    with short_errors():
        _protect(report, model)
        options = pipeline.Options(
            target, softmax_precision, unspecified_padding=unspecified_padding
        )
        with progress_bar() as progress:
            if folder_of(model):
                found = folders.inspect(model, options, progress)
            else:
                found = pipeline.inspect(model, options, progress)
        for part in (found, *found.models):
            part.verification.unchecked = "the model was only inspected"
        _publish(found, report)


@app.command()
def verify(a: First, b: Second, inputs: Inputs = None, device: PairDevice = None) -> None:
    """Check that two models give the same outputs.

    A difference counts only if it is more than rounding in A's attention explains. `fuse` runs
    this check too, along with a stricter one of each site. With --device, A runs on the CPU and B
    on the device. IR, and any device but CUDA, means OpenVINO, in float32.
    """
    with short_errors():
        with progress_bar() as progress:
            summary = verify_pair(a, b, inputs, progress, device)
        say(str(summary))


@app.command()
def bench(
    context: typer.Context,
    a: Annotated[
        Path,
        Argument(
            metavar="A", help="The original model. Alone, it may be a folder.", readable=False
        ),
    ],
    b: Annotated[
        Path | None, Argument(metavar="[B]", help="The fused model.", readable=False)
    ] = None,
    inputs: Inputs = None,
    batch: Annotated[
        int,
        Option(
            min=1,
            max=2**31,
            help="The batch size of generated inputs. Unless it is given, A alone gets 8 padded "
            "sequences if it takes a mask, or a prompt and one more token if it has a cache.",
        ),
    ] = 1,
    length: Annotated[int, Option(min=1, max=2**31, help="Their sequence length.")] = 256,
    padded: Annotated[
        bool,
        Option("--padded", help="Pad them, to lengths from an eighth of --length to all of it."),
    ] = False,
    threads: Annotated[
        int, Option(min=0, max=4096, help="Threads for each model; 0 is one a core.")
    ] = 0,
    runs: Annotated[int, Option(min=1, help="Timed runs of each model.")] = 15,
    device: PairDevice = None,
) -> None:
    """Show what fusing one model would gain, or time two models in turn. Nothing is written.

    The runtime has all its optimisations on. It is ONNX Runtime, unless either model is IR or
    --device is one of OpenVINO's.
    """
    with short_errors():
        if b is not None:
            trial = Trial(batch, length, "right" if padded else "none")
            _time(a, b, inputs, trial, threads, runs, device)
            return
        source = context.get_parameter_source("batch")
        given = None if source and source.name == "DEFAULT" else batch
        request = Request(inputs, given, length, padded, threads, runs, device)
        lines: list[str] = []
        try:
            with progress_bar() as progress:
                lines.extend(forecast(a, request, progress))
        finally:  # what was measured before a failure still counts
            for line in lines:
                say(line)


@app.command()
def bundle(
    model: Model,
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="DIR", help="A new or empty folder, or an older bundle."),
    ],
    target: Annotated[
        str | None,
        Option(metavar="T", help="As for `fuse`, but the default for IR is `openvino-gpu`."),
    ] = None,
    cuda_arch: Annotated[
        list[str] | None,
        Option(metavar="SM", help="Compile the CUDA kernel ahead for these, such as sm_80,sm_90."),
    ] = None,
    device: Annotated[
        str | None,
        Option(metavar="D", help="The OpenVINO GPU to check on, and to fit the kernel to."),
    ] = None,
    softmax_precision: Precision = "fp32",
    site_precision: SitePrecisions = None,
    tolerance: Tolerance = pipeline.DEFAULT_TOLERANCE,
    inputs: Inputs = None,
    report: ReportFile = None,
    verify: Verify = True,
    unspecified_padding: Padding = False,
    pack: Pack = True,
) -> None:
    """Write a folder that runs the fused model from C++, with no Python, wherever it is moved.

    It holds the model, our kernels, a manifest, and a short program with its CMake file and sample
    inputs. MODEL is fused first, unless it is already.
    """
    with short_errors():
        _protect(report, model, None, inputs)
        _require_outside(report, output, "bundle")
        precisions = precision_request(softmax_precision, site_precision)
        options = pipeline.Options(
            target, precisions, inputs, verify, tolerance, device, unspecified_padding, pack=pack
        )
        with progress_bar() as progress:
            found = make_bundle(model, output, options, cuda_arch or (), progress)
        _publish(found, report, wrote=f"{output}. Its README.md says how to build and run it.")


@app.command()
def doctor() -> None:
    """Show the runtimes, instruction set and devices found, and what to install for the rest."""
    with short_errors():
        for finding in examine():
            state, style = ("ok", "") if finding.is_ready else ("--", "yellow")
            say(f"{state}  {finding.topic:16} {finding.text}", style)


@app.command()
def demo() -> None:
    """Build a small transformer, fuse it, check it and time it. This needs no network."""
    with short_errors():
        say("A 2-layer causal transformer with 8 heads of 32, as PyTorch would export it:")
        model = demo_model()
        with progress_bar() as progress:
            fused, report = pipeline.run(model, pipeline.Options(), progress)
        show(render(report))
        try:
            _time(model, fused, None, Trial(4, 768, "right"), threads=0, runs=7)
        except MissingRuntimeError as error:
            say(f"Nothing was timed: {error}.")


def _time(
    a: ModelSource,
    b: ModelSource,
    inputs: Path | None,
    trial: Trial,
    threads: int,
    runs: int,
    device: str | None = None,
) -> None:
    with progress_bar() as progress:
        timing = time_models(a, b, inputs, trial, threads, runs, progress, device)
    names = [os.fspath(m) if isinstance(m, Path) else n for m, n in ((a, "original"), (b, "fused"))]
    say(f"Inputs: {timing.inputs}. {timing.platform}. Medians of {runs} runs:")
    for name, seconds in zip(names, timing.seconds, strict=True):
        say(f"  {seconds * 1000:9.2f} ms  {name}")
    say(f"{names[1]} is {timing.seconds[0] / timing.seconds[1]:.2f}× as fast.", "bold")
    say(f"Their outputs differ by {timing.difference:.1e} of the largest value.")


def _require_all(model: Path, options: pipeline.Options, report: Report) -> None:
    """A model that a folder keeps as it is counts too."""
    causes = [
        f"{site.name} in {part.model} is left alone: {site.reason}"
        for part in report.models or [report]
        for site in part.sites
        if not site.fused
    ]
    causes += folders.chosen_models(model, options)[1] if folder_of(model) else []
    if causes:
        command = "fusion-pass inspect" + f" --target {options.target}" * bool(options.target)
        more = f" (and {len(causes) - 1} more; `{command}` lists them)" * (len(causes) > 1)
        raise failure(f"nothing was written, since {causes[0]}{more}", NOT_ALL_FUSED)


def _protect(
    report: Path | None, model: Path, output: str | None = None, inputs: Path | None = None
) -> None:
    """Refuses to write over a file that the command reads, or has just written."""
    real = os.path.realpath
    if output and inputs and real(output) == real(inputs):
        raise OptionError(f"{output}: holds the inputs; choose another name")
    if report and folder_of(model) and os.path.exists(report):  # noqa: PTH110
        _require_outside(report, model, "model's folder")
    elif report:
        taken = [model, inputs, output, output and f"{output}.data"]
        taken += [weights_file(Path(output))] if output and output.endswith(".xml") else []
        taken += source_weights(model) if os.path.exists(report) else []  # noqa: PTH110
        if real(report) in {real(path) for path in taken if path}:
            raise OptionError(f"{report}: the report needs a file of its own")


def _require_outside(report: Path | None, folder: Path, noun: str) -> None:
    if (
        report
        and not is_standard_output(report)
        and Path(os.path.realpath(report)).is_relative_to(os.path.realpath(folder))
    ):
        raise OptionError(f"{report}: the report must lie outside the {noun}")


def _publish(report: Report, path: Path | None, *, wrote: str | None = None) -> None:
    """The file comes first, so that a closed pipe cannot lose it."""
    if path and is_standard_output(path):
        sys.stdout.write(report.to_json())
        return
    if path:
        with atomically(path) as file:
            file.write(report.to_json().encode())
    show(render(report, done=wrote is not None))
    if wrote:
        say(f"Wrote {wrote}")
