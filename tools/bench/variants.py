"""Times several conversions of one model on the CPU: each ONNX target, and each order of tools."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import fusion_pass
from fusion_pass.cli.timing import medians
from fusion_pass.formats.onnx.load import load
from fusion_pass.formats.onnx.sessions import Runner
from fusion_pass.graph.view import Feed
from fusion_pass.verify.compare import difference
from models.full_sized import decoder
from tools import published
from tools.bench.tables import milliseconds, print_table
from tools.bench.whole import sentences

TARGETS = {
    "native": ("native", False),
    "onnx": ("onnx", False),
    "onnx, padding unspecified": ("onnx", True),
    "ort": ("ort", False),
    "ort, padding unspecified": ("ort", True),
}
_ORDERS = (
    *("", "optimise", "fuse", "optimise fuse", "fuse optimise", "fuse optimise0"),
    "fuse optimise fuse",
    *("quantise", "optimise quantise", "fuse quantise", "quantise fuse"),
    *("optimise fuse quantise", "fuse optimise0 quantise"),
)


def conversions(model: onnx.ModelProto, mode: str = "fp32") -> Iterator[onnx.ModelProto]:
    """The original, and then one for each of TARGETS."""
    yield model
    for target, loose in TARGETS.values():
        own = "fp32" if target == "native" else mode
        result = fusion_pass.fuse(model, target, own, verify=False, unspecified_padding=loose)
        assert all(site.fused for site in result.report.sites)
        yield result.model


def _time(runners: list[Runner], feed: Feed, rounds: int) -> tuple[list[float], list[float]]:
    """Each one's seconds, and its difference from the first at the real tokens."""
    real = feed["attention_mask"].astype(bool)
    outputs = [next(iter(run(feed).values()))[real] for run in runners]
    seconds = medians([partial(run, feed) for run in runners], rounds)
    return seconds, [difference(output, outputs[0]) for output in outputs]


def targets(threads: int, rounds: int) -> None:
    prompt = {name: x for name, x in sentences(2, 1024).items() if name != "token_type_ids"}
    prompt["input_ids"] %= 1000
    cases = [
        ("MiniLM, 8 × 512, padded", load(published.minilm()), sentences(8, 512)),
        ("Decoder, 2 × 1,024, padded", decoder(np.float32, 4, 512, 8, 2), prompt),
    ]

    def row(name: str, model: onnx.ModelProto, feed: Feed) -> list[str]:
        runners = [Runner(x, optimize=True, threads=threads) for x in conversions(model)]
        (before, *others), errors = _time(runners, feed, rounds)
        assert max(errors) < 1e-4
        return [name, milliseconds(before), *(f"{before / after:.2f}×" for after in others)]

    print_table(["Model", "Original, ms", *TARGETS], (row(*case) for case in cases))


def orders(threads: int, rounds: int) -> None:
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    def optimise(source: Path, output: Path, level: int | None = None) -> None:
        optimize_model(str(source), "bert", 12, 384, opt_level=level).save_model_to_file(
            str(output)
        )

    steps: dict[str, Callable[[Path, Path], None]] = {
        "fuse": lambda source, output: fusion_pass.fuse(source).save(output),
        "optimise": optimise,
        "optimise0": partial(optimise, level=0),
        "quantise": partial(quantize_dynamic, extra_options={"DefaultTensorType": 1}),
    }
    logging.disable(logging.WARNING)
    runners = []
    with tempfile.TemporaryDirectory() as folder:
        for order in _ORDERS:
            onnx.save(load(published.minilm()), path := Path(folder, "source.onnx"))
            for step in order.split():
                steps[step](path, path := Path(folder, f"{step}.onnx"))
            runners.append(Runner(load(path), optimize=True, threads=threads))
    long, errors = _time(runners, sentences(8, 512), rounds)
    short, _ = _time(runners, sentences(1, 16), 30 * rounds)
    assert all(x < 1e-4 for x, order in zip(errors, _ORDERS, strict=True) if "quant" not in order)
    rows = (
        [order.replace(" ", ", ") or "none", milliseconds(a), milliseconds(b)]
        for order, a, b in zip(_ORDERS, long, short, strict=True)
    )
    print_table(["Steps", "8 × 512, padded", "1 × 16"], rows)
