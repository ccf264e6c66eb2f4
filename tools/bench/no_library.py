"""Times fused files in a session that lacks our library, and so runs the op's function body."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import fusion_pass
from fusion_pass import pipeline
from fusion_pass.formats.onnx.load import load
from fusion_pass.formats.onnx.sessions import Runner
from fusion_pass.graph.view import Feed
from fusion_pass.verify.compare import difference
from fusion_pass.verify.samples import Sampler
from tools import published
from tools.bench.tables import milliseconds, print_table
from tools.bench.turns import medians
from tools.bench.whole import sentences

_OPENINGS = 2  # two sessions of one file can differ by several percent


def _rows(
    name: str, path: Path, feeds: dict[str, Feed], rounds: int, threads: int
) -> Iterator[list[str]]:
    models = [load(path), fusion_pass.fuse(path, verify=False).model]
    totals, errors = {title: [0.0, 0.0] for title in feeds}, {}
    for opening in range(_OPENINGS):
        order = [opening % 2, 1 - opening % 2]
        runs = [Runner(models[n], optimize=True, threads=threads, library=False) for n in order]
        for title, feed in feeds.items():
            errors[title] = difference(*(run(feed) for run in runs))
            times = medians([[partial(run, feed)] for run in runs], rounds)
            for n, seconds in zip(order, times, strict=True):
                totals[title][n] += seconds / _OPENINGS
        del runs
    for title, (before, after) in totals.items():
        ratio, error = f"{before / after:.2f}×", f"{errors[title]:.0e}"
        yield [f"{name}, {title}", milliseconds(before), milliseconds(after), ratio, error]


def report(rounds: int, threads: int) -> None:
    texts = {"8 × 512, padded": sentences(8, 512), "1 × 16": sentences(1, 16)}
    analysis = pipeline.analyse(decoder := published.export("SmolLM2-135M-Instruct") / "model.onnx")
    sampler = Sampler(analysis.view, analysis.sites)
    sizes = {
        "a prompt of 512": (512, 0, 0),
        "a token after 64": (1, 64, 64),
        "a token after 1,024": (1, 1024, 1024),
    }
    steps = {title: sampler.feed(sampler.step(*x), sampler.inputs) for title, x in sizes.items()}
    cases = ("MiniLM", published.minilm(), texts), ("SmolLM2", decoder, steps)
    rows = (row for case in cases for row in _rows(*case, rounds, threads))
    print_table(["Model", "Original", "Fused, no library", "Original ÷ fused", "Difference"], rows)
