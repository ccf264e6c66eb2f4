"""Whole models: the original, ours, ONNX Runtime's transformer optimiser, and OpenVINO."""

from __future__ import annotations

import logging
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import fusion_pass
from fusion_pass.graph.view import Feed
from fusion_pass.verify.compare import difference
from tools import published
from tools.bench.entrants import session_options
from tools.bench.memory import peak_megabytes
from tools.bench.tables import milliseconds, print_table
from tools.bench.turns import burst

ENTRANTS = ("Original", "Fused", "ORT optimiser", "OpenVINO")
_LEAST_SECONDS = 4  # on each row with each set of sessions, since short runs are the noisiest
_TOLERANCE = 1e-3  # of the largest output
_QUANTISED_MARGIN = 1.1  # how much farther from the float model than the original an entrant may be
_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Subject:
    name: str
    path: Callable[[], Path]
    optimiser: tuple[str, int, int]  # the model type, heads and width that ORT's optimiser asks for
    feeds: dict[str, Feed]
    unquantised: Callable[[], Path] | None = None  # the float model that it was quantised from


def sentences(batch: int, length: int) -> Feed:
    """The lengths run evenly from all of `length` to an eighth of it."""
    real = np.arange(length) < np.linspace(length, length / 8, batch).round()[:, None]
    ids = _rng.integers(1000, 30000, real.shape) * real
    return {"input_ids": ids, "attention_mask": real.astype(np.int64), "token_type_ids": 0 * ids}


def prompt(new: int, past: int) -> Feed:
    feed = {
        "input_ids": _rng.integers(0, 50000, (1, new)),
        "attention_mask": np.ones((1, past + new), np.int64),
        "position_ids": np.arange(past, past + new)[None],
    }
    names = (f"past_key_values.{layer}.{part}" for layer in range(6) for part in ("key", "value"))
    return feed | {name: _rng.standard_normal((1, 12, past, 64), np.float32) for name in names}


def subjects() -> list[Subject]:
    text = {"8 × 512, padded": sentences(8, 512), "1 × 16": sentences(1, 16)}
    image = {"1 image": {"pixel_values": _rng.standard_normal((1, 3, 224, 224), np.float32)}}
    audio = {"30 s": {"input_features": _rng.standard_normal((1, 80, 3000), np.float32) / 2}}
    steps = {
        "prefill 1,024": prompt(1024, 0),
        "prefill 16": prompt(16, 0),
        "decode after 1,000": prompt(1, 1000),
    }
    int8 = partial(published.minilm, "onnx/model_quantized.onnx")
    return [
        Subject("MiniLM", published.minilm, ("bert", 12, 384), text),
        Subject("MiniLM int8", int8, ("bert", 12, 384), text, unquantised=published.minilm),
        Subject(
            "ViT-base",
            lambda: published.export("vit-base-patch16-224") / "model.onnx",
            ("vit", 12, 768),
            image,
        ),
        Subject(
            "Whisper-tiny encoder",
            lambda: published.export("whisper-tiny") / "encoder_model.onnx",
            ("bart", 6, 384),
            audio,
        ),
        Subject(
            "distilgpt2",
            lambda: published.export("distilgpt2") / "model.onnx",
            ("gpt2", 12, 768),
            steps,
        ),
    ]


def _files(subject: Subject, folder: Path) -> dict[str, Path]:
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable(logging.WARNING)
    source, fused, optimised = subject.path(), folder / "fused.onnx", folder / "optimised.onnx"
    fusion_pass.fuse(source).save(fused)
    optimize_model(str(source), *subject.optimiser).save_model_to_file(str(optimised))
    return dict(zip(ENTRANTS, (source, fused, optimised, source), strict=True))


def runner(entrant: str, path: Path, threads: int) -> Callable[[Feed], np.ndarray]:
    if entrant == "OpenVINO":
        from fusion_pass.formats.openvino.package import ov

        config = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
        }
        request = ov.Core().compile_model(path, "CPU", config).create_infer_request()
        return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]
    options = session_options(threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs only
    session = fusion_pass.ort_session(path, options=options)
    return lambda feed: session.run(None, feed)[0]


def distance(got: np.ndarray, want: np.ndarray) -> float:
    """As a root mean square, since quantisation's largest error is mostly chance."""
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def _time(
    subject: Subject, files: dict[str, Path], threads: int, rounds: int
) -> tuple[dict[tuple[str, str], list[float]], dict[tuple[str, str], bool]]:
    """The times and whether the output is right, for each feed and entrant.

    Two sessions of one file can differ by several percent, for as long as they live. So all are
    opened once for each entrant, which then goes first.
    """
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    right, measure = {}, distance if subject.unquantised else difference
    for first in range(len(ENTRANTS)):
        order = ENTRANTS[first:] + ENTRANTS[:first]
        runners = {name: runner(name, files[name], threads) for name in order}
        for label, feed in subject.feeds.items():
            want, allowed = runners["Original"](feed), _TOLERANCE
            if subject.unquantised:
                truth = runner("Original", subject.unquantised(), threads)(feed)
                want, allowed = truth, _QUANTISED_MARGIN * distance(want, truth)
            for name, run in runners.items():
                right[label, name] = measure(run(feed), want) <= allowed
            start, done = time.monotonic(), 0
            while done < rounds or time.monotonic() - start < _LEAST_SECONDS:
                done += len(ENTRANTS)
                for name, run in runners.items():
                    times[label, name] += burst([partial(run, feed)])
        del runners, run
    return times, right


def _rows(
    subject: Subject, threads: int, rounds: int
) -> Iterator[tuple[list[str], dict[str, float]]]:
    """Each row's cells, and each entrant's speed as a multiple of the original's."""
    with tempfile.TemporaryDirectory() as folder:
        files = _files(subject, Path(folder))
        times, right = _time(subject, files, threads, rounds)
        for label, feed in subject.feeds.items():
            assert right[label, "Fused"]
            seconds = {name: statistics.median(times[label, name]) for name in files}
            cells = []
            for name, path in files.items():
                library = fusion_pass.library_path() if name == "Fused" else None
                job = "openvino" if name == "OpenVINO" else "ort"
                peak = peak_megabytes(job, path, feed=feed, threads=threads, library=library)
                remark = "" if right[label, name] else ", differs"
                cells.append(f"{milliseconds(seconds[name])} ({peak:.0f}){remark}")
            speeds = {name: seconds["Original"] / own for name, own in seconds.items()}
            yield [f"{subject.name}, {label}", *cells, f"{speeds['Fused']:.2f}×"], speeds


def report(threads: int, rounds: int, only: list[str], chart: Path | None = None) -> None:
    chosen = [s for s in subjects() if not only or s.name in only]
    rows = [row for subject in chosen for row in _rows(subject, threads, rounds)]
    print_table(["ms (peak MB)", *ENTRANTS, "Original ÷ fused"], (cells for cells, _ in rows))
    if chart:
        from tools.bench.chart import draw

        bars = {
            cells[0].replace(", ", "\n").replace(" after", "\nafter").replace(" enc", "\nenc"): (
                {name: speeds[name] for name in ENTRANTS[2:]} | {"fusion-pass": speeds["Fused"]}
            )
            for cells, speeds in rows
        }
        draw(bars, f"Whole models, {threads} threads", "speed ÷ ONNX Runtime's", chart)
